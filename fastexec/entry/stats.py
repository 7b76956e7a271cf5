"""The counters of a jitted function, in the form in which Thunder reads them."""

from array import array
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from fastexec.compat.thunder_core import CompileStats, TraceCtx
from fastexec.frontend.python.exits import Departure
from fastexec.thunder.build import Built


@dataclass
class Report:
    """What one entry is made of. The statistics point to it, so it must not point back."""

    built: Built
    prologue_traces: list[TraceCtx] = field(default_factory=list)
    interpreter_log: list[Any] | None = None
    departure: Departure | None = None  # if it ends at an exit


class _FromLastEntry:
    """A hit notes its entry in one store. Thunder's own entry, where it runs, assigns each field instead."""

    def __init__(self, read: Any) -> None:
        self._read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, stats: "Stats", owner: type) -> Any:
        return vars(stats).get(self._name) if stats.counters.last is None else self._read(stats.counters.last)

    def __set__(self, stats: Any, value: Any) -> None:
        stats.counters.last_cell[0] = None
        vars(stats)[self._name] = value


def new_cell() -> "array[int]":
    """An entry's calls, how many of them it has left to Python after an error, how many it has timed, and their ns."""
    return array("q", [0] * 4)


class Counters:
    """Counts calls in cells, which the entries write, natively or not. Each entry has its own."""

    def __init__(self) -> None:
        #: For the calls that no kept entry counts.
        self.served_cell, self.fallbacks_cell = new_cell(), new_cell()
        self.last_cell: list[Report | None] = [None]
        self._served, self._fallbacks = [self.served_cell], [self.fallbacks_cell]

    def new_cell(self, is_kept: bool) -> "array[int]":
        if not is_kept:
            return self.served_cell
        self._served.append(new_cell())
        return self._served[-1]

    def new_fallback_cell(self) -> "array[int]":
        self._fallbacks.append(new_cell())
        return self._fallbacks[-1]

    served = property(lambda self: sum(cell[0] for cell in self._served))
    fallbacks = property(lambda self: sum(cell[0] for cell in self._fallbacks))
    restarts = property(lambda self: sum(cell[1] for cell in self._served))
    last = property(lambda self: self.last_cell[0])


class Stats(CompileStats):
    """Thunder's statistics of one jitted function, read from the cells that its entries count in."""

    counters: Counters
    jitted: Any  # a weak reference
    first_calls: int  # served by an entry that was built for them
    miss_reasons: deque[str]
    fallback_reasons: list[str]
    last_traces = _FromLastEntry(lambda report: report.built.traces)
    last_backward_traces = _FromLastEntry(lambda report: report.built.backward_traces)
    last_prologue_traces = _FromLastEntry(lambda report: report.prologue_traces)
    last_interpreter_log = _FromLastEntry(lambda report: report.interpreter_log)
    last_computation = _FromLastEntry(lambda report: report.built.function)

    @staticmethod
    def new() -> "Stats":
        return Stats.take_over(CompileStats())

    @staticmethod
    def take_over(stats: CompileStats) -> "Stats":
        stats.counters, stats.first_calls = Counters(), 0
        stats.miss_reasons, stats.fallback_reasons = deque(maxlen=256), []
        stats.__class__ = Stats
        return stats

    @property
    def cache_hits(self) -> int:
        return self.counters.served - self.first_calls

    @cache_hits.setter
    def cache_hits(self, hits: int) -> None:
        self.counters.served_cell[0] += hits - self.cache_hits

    @property
    def calls(self) -> int:
        return self.cache_hits + self.cache_misses + self.counters.fallbacks

    @calls.setter
    def calls(self, calls: int) -> None:
        """Thunder's own entry counts a hit or a miss too."""
