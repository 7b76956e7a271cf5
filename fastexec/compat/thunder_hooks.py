"""Takes over `thunder.jit` and `thunderfx` for our executors. Thunder has no hook for its look-up.

Its packages for Dynamo, recipes and plugins are changed when they are imported, which few programs need.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from fastexec.compat.late import once_imported
from fastexec.compat.thunder_core import stock_jit, thunder
from fastexec.compat.thunder_import import quiet

from thunder.core.recipe import Plugin, Recipe

__all__ = ["Plugin", "Recipe"]


def wrap_jit(is_ours: Callable[[Any], Any], our_jit: Callable[..., Any]) -> None:
    @functools.wraps(stock_jit)
    def jit(fn: Any, /, **options: Any) -> Any:
        listed = options.get("executors") or options.get("executors_list")
        return (our_jit if is_ours(listed) else stock_jit)(fn, **options)

    def package(name: str) -> Any:
        if name not in ("dynamo", "plugins", "recipes"):
            raise AttributeError(f"module 'thunder' has no attribute {name!r}")
        return importlib.import_module(f"thunder.{name}")

    thunder.jit, thunder.__getattr__ = jit, package


def wrap_thunderfx(is_ours: Callable[[Any], Any], compile_graph: Callable[..., Any]) -> None:
    """Thunder's splitter would send what Thunder lacks to Inductor, and fails on torch 2.13's graphs."""

    def wrap() -> None:
        from thunder.dynamo import ThunderCompiler
        from thunder.dynamo.utils import SubgraphInfo

        stock_call = ThunderCompiler.__call__

        def call(self: ThunderCompiler, graph: torch.fx.GraphModule, example_inputs: Any) -> Any:
            if not is_ours(self.thunder_options.get("executors")):
                return stock_call(self, graph, example_inputs)
            compiled = compile_graph(graph, self, self.thunder_options)
            self.subgraph_infos.append(SubgraphInfo(graph, None, graph, [compiled], [], {}, []))
            return compiled

        ThunderCompiler.__call__ = call

    once_imported("thunder.dynamo", wrap, quiet)


def register_recipe(name: str, recipe: type, plugin: type) -> None:
    """With our plugin a recipe needs no other fuser, yet asks for nvFuser even on a CPU."""

    def add_recipe() -> None:
        from thunder.recipes import BaseRecipe, register_recipe

        stock_setup = BaseRecipe.setup_executors

        def setup_executors(self: BaseRecipe) -> list[Any]:
            if any(isinstance(each, plugin) for each in self.plugins) and thunder.get_executor("nvfuser") is None:
                self.executor_names = [name for name in self.executor_names if name != "nvfuser"]
            return stock_setup(self)

        BaseRecipe.setup_executors = setup_executors
        register_recipe(name, recipe)

    def add_plugin() -> None:
        from thunder.plugins import register_plugin

        register_plugin(name, plugin)

    once_imported("thunder.recipes", add_recipe, quiet)
    once_imported("thunder.plugins", add_plugin, quiet)
