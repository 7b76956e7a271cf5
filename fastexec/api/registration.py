"""Makes Thunder know our executors, and `recipe="fastexec"` and `plugins="fastexec"` for `thunder.compile`.

This is imported right after Thunder. Any other module of ours may be half imported then, so they are used late.
"""

import importlib
from collections.abc import Callable
from typing import Any

from fastexec.compat import thunder_hooks
from fastexec.compat.thunder_core import ThunderModule
from fastexec.entry import executors
from fastexec.entry.module import JittedModule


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


# Jitted modules may have been made before Thunder was imported. From now on, Thunder knows all of them as its own.
JittedModule.__bases__ = (ThunderModule,)
_is_ours = _late("entry.executors", "ours_among")
thunder_hooks.wrap_jit(_is_ours, _late("api.jitting", "make_jitted"))
thunder_hooks.wrap_thunderfx(_is_ours, _late("api.with_thunder", "for_thunderfx"))
thunder_hooks.register_recipe("fastexec", FastexecRecipe, FastexecPlugin)
