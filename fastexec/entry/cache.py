"""The hot function, and the way from a miss to the entry that serves the call."""

import abc
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from fastexec.compat import thunder_marks, torch_state
from fastexec.entry import native
from fastexec.entry.counters import Counters
from fastexec.entry.entries import Entry
from fastexec.entry.function import JittedFunction
from fastexec.entry.miss import MISS, Handover, Miss
from fastexec.entry.table import Decisions, Table
from fastexec.errors import DATA_DEPENDENT_REMEDY, Untraceable
from fastexec.options import Options
from fastexec.source import define

_HOT_FUNCTION = f"""\
def call(*args, **kwargs):
    if {torch_state.UNUSUAL_TEST}:
        result = cache.unusual(args, kwargs)
    elif type(result := cache.table.look_up(args, kwargs)) is Miss:
        result = cache.miss(args, kwargs, result)
    while type(result) is Handover:
        result = result[0](result[1])
    return result
"""


class EntryCache(abc.ABC):
    """Owns the entries of one function. Its hot function calls it only if the look-up has found none.

    A subclass says where new entries come from: Jitted traces them, and WarmStart loads them from disk.
    """

    def __init__(self, name: str, options: Options, counters: Counters, slow_path: Callable[..., Any]) -> None:
        self.name, self.options, self.counters, self._slow_path = name, options, counters, slow_path
        self.table = Table()
        #: By default device.
        self.tables: dict[torch.device | None, Table] = defaultdict(Table, {None: self.table})
        #: Weakly, the function or module that users call, until it has been given the native hot function.
        self.front: Callable[[], Any] | None = None

    @abc.abstractmethod
    def serve_unknown(
        self, additions: int, device: torch.device | None, known: Decisions, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        """Serve a call that fitted no entry when its table had had so many `additions`. A Miss has it tried again."""

    @abc.abstractmethod
    def fall_back(self, cause: Untraceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serve just this call by the slow path, and say why."""

    def note_wrong_turn(self) -> None:  # noqa: B027
        """Called after a call that has had to start again on another path."""

    @property
    def has_entries(self) -> bool:
        return any(table.entries for table in self.tables.values())

    def hot_function(self) -> Callable[..., Any]:
        names = {"cache": self, "Miss": Miss, "Handover": Handover, **torch_state.UNUSUAL_TEST_NAMES}
        return define("call", _HOT_FUNCTION, names)

    def new_front(self) -> JittedFunction:
        """A callable that is served by this cache."""
        front = JittedFunction(hot_function := self.hot_function())
        front.__call__, self.front = hot_function, weakref.ref(front)  # type: ignore[method-assign]
        self.install_native_hot_function()
        return front

    def install_native_hot_function(self) -> None:
        """Give the front the native hot function."""
        front, flags, extension = self.front and self.front(), torch_state.usual_flags(), native.extension()
        if extension and front is not None and flags:
            front.__call__, self.front = extension.HotFunction(front.__call__, self.table.roots, self.miss, flags), None

    def unusual(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a call under a mode, a transform or the profiler."""
        if interceptor := torch_state.interceptor():
            cause = Untraceable(f"it is called under {interceptor}", "jit a function that is called outside it")
            return self.fall_back(cause, args, kwargs)
        return self.miss(args, kwargs)

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any = MISS) -> Any:
        """`result` is what the look-up has given already."""
        if thunder_marks.is_tracing():  # inside a function that is on Thunder's own path
            return self._slow_path(*args, **kwargs)
        device = torch_state.default_device()
        table, profiling, known, turns = self.tables[device], torch_state.is_profiling(), (), 0
        while type(result) is Miss:
            if result is not MISS:
                if len(result.known) <= len(known):
                    cause = Untraceable("a branch on data is so close that rounding decides it", DATA_DEPENDENT_REMEDY)
                    return self.fall_back(cause, args, kwargs)
                known, turns = result.known, turns + 1
            additions = table.additions
            result = table.serve(known, turns, profiling, args, kwargs)
            if result is MISS:
                result = self.serve_unknown(additions, device, known, args, kwargs)
        if turns:
            self.note_wrong_turn()
        return result

    def serve_first_call(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.counters.first_calls += 1
        result = (entry.profiled if torch_state.is_profiling() else entry.serve)(args, kwargs)
        self.counters.first_calls -= type(result) is Miss
        return result
