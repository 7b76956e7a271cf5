"""Makes Thunder know our executors, and `recipe="fastexec"` and `plugins="fastexec"` for `thunder.compile`.

This is imported right after Thunder. Any other module of ours may be half imported then, so they are used late.
"""

import importlib
from collections.abc import Callable
from typing import Any

from fastexec.compat import thunder_hooks
from fastexec.thunder import executors


class FastexecRecipe(thunder_hooks.Recipe):
    def __init__(self, plugins: list[Any] | None = None, interpreter: str = "thunder.jit") -> None:
        super().__init__(plugins, interpreter)

    def setup_executors(self) -> list[Any]:
        return [executors.executor]


class FastexecPlugin(thunder_hooks.Plugin):
    def setup_executors(self) -> list[Any]:
        return [executors.executor]


def _late(module: str, name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(importlib.import_module(f"fastexec.{module}"), name)(*args, **kwargs)


_is_ours = _late("thunder.executors", "ours_among")
thunder_hooks.wrap_jit(_is_ours, _late("api.jitting", "make_jitted"))
thunder_hooks.wrap_thunderfx(_is_ours, _late("api.jitting", "for_thunderfx"))
thunder_hooks.register_recipe("fastexec", FastexecRecipe, FastexecPlugin)
