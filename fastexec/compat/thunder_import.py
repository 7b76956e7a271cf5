"""Imports Thunder 0.2.6 on a torch that is newer than it knows."""

import importlib
import importlib.util
import logging
import sys
import types
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import optree
import torch

# torch 2.13 dropped named tensors, whose methods Thunder registers while it is imported.
_NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")


def _stand_in(name: str) -> Callable[..., NoReturn]:
    def removed(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"torch {torch.__version__} has no {name}")

    removed.__name__ = name
    return removed


def _loaded_on_use(name: str) -> types.ModuleType:
    module = types.ModuleType(name)
    module.__spec__ = importlib.util.find_spec(name)

    def attribute(key: str) -> Any:
        if key.startswith("__") and key != "__version__":
            raise AttributeError(key)
        if sys.modules.get(name) is module:
            del sys.modules[name]
        return getattr(importlib.import_module(name), key)

    vars(module)["__getattr__"] = attribute
    return module


def import_thunder() -> None:
    if "thunder" in sys.modules:
        return
    # A failed `import thunder` leaves half of its modules behind, and their registrations.
    for name in [name for name in sys.modules if name.startswith("thunder.")]:
        del sys.modules[name]
    registry: Any = optree.register_pytree_node
    for kind, node in registry.get(namespace="thunder").items():
        if node.namespace == "thunder":
            optree.unregister_pytree_node(kind, namespace="thunder")
    with ExitStack() as cleanup, warnings.catch_warnings():
        # Thunder warns about GPU libraries that a CPU machine lacks, and about a file that it leaves open.
        warnings.simplefilter("ignore")
        # It also imports torch's extension builder, which logs in a CUDA build that finds no GPU.
        builder = logging.getLogger("torch.utils.cpp_extension")
        cleanup.callback(setattr, builder, "disabled", builder.disabled)
        builder.disabled = True
        for name in _NAMED_TENSOR_METHODS:
            if not hasattr(torch.Tensor, name):
                setattr(torch.Tensor, name, _stand_in(name))
                cleanup.callback(delattr, torch.Tensor, name)
        if "networkx" not in sys.modules:  # a quarter of Thunder's import, for a pass that our executors never run
            stand_in = sys.modules["networkx"] = _loaded_on_use("networkx")
            cleanup.callback(lambda: sys.modules.get("networkx") is stand_in and sys.modules.pop("networkx"))
        function = torch.autograd.Function
        if not hasattr(function.apply, "__func__"):  # written in C since torch 2.16
            cleanup.callback(setattr, function, "apply", vars(function)["apply"])
            function.apply = classmethod(_stand_in("apply"))  # type: ignore[method-assign, assignment]
        importlib.import_module("thunder").get_all_executors()
        for package in ("thunder.dynamo", "thunder.plugins", "thunder.recipes"):
            importlib.import_module(package)
