"""`thunder.compile(model, recipe="fastexec")` and `plugins="fastexec"`."""

from typing import Any

from fastexec.compat.thunder_jit import Plugin, Recipe
from fastexec.thunder.executors import executor


class FastexecRecipe(Recipe):
    def __init__(self, plugins: list[Any] | None = None, interpreter: str = "thunder.jit") -> None:
        super().__init__(plugins, interpreter)

    def setup_executors(self) -> list[Any]:
        return [executor]


class FastexecPlugin(Plugin):
    def setup_executors(self) -> list[Any]:
        return [executor]
