"""Spares a call that is wrong in eager too the wait for a trace each time."""

import weakref
from collections.abc import Callable
from typing import Any

from fastexec.entry.entries import Entry
from fastexec.entry.table import Table
from fastexec.progress import compiling


class ExpectedToRaise:
    """The slow path of an entry for wrong calls. It removes that entry if a call turns out to be right."""

    def __init__(self, slow_path: Callable[..., Any], table: Table, name: str) -> None:
        self.entry: Callable[[], Entry | None] = lambda: None
        self._slow_path, self._table, self._name = slow_path, weakref.ref(table), name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._slow_path(*args, **kwargs)
        if (table := self._table()) and (entry := self.entry()):
            with compiling(self._name):
                table.remove({entry})
        return result
