"""The counters of a jitted function, in the form in which Thunder reads them."""

from collections import deque
from typing import Any

from fastexec.compat.thunder_core import CompileStats
from fastexec.entry.counters import Counters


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


class Stats(CompileStats):
    """Thunder's statistics of one jitted function, read from the cells that its entries count in."""

    counters: Counters
    jitted: Any  # a weak reference
    miss_reasons: deque[str]
    fallback_reasons: list[str]
    last_traces = _FromLastEntry(lambda report: report.built.traces)
    last_backward_traces = _FromLastEntry(lambda report: report.built.backward_traces)
    last_prologue_traces = _FromLastEntry(lambda report: report.built.prologue_traces)
    last_interpreter_log = _FromLastEntry(lambda report: report.interpreter_log)
    last_computation = _FromLastEntry(lambda report: report.built.function)

    @staticmethod
    def new() -> "Stats":
        return Stats.take_over(CompileStats())

    @staticmethod
    def take_over(stats: CompileStats) -> "Stats":
        stats.counters = Counters()
        stats.miss_reasons, stats.fallback_reasons = deque(maxlen=256), []
        stats.__class__ = Stats
        return stats

    @property
    def cache_hits(self) -> int:
        return self.counters.served - self.counters.first_calls

    @cache_hits.setter
    def cache_hits(self, hits: int) -> None:
        self.counters.served_cell[0] += hits - self.cache_hits

    @property
    def calls(self) -> int:
        return self.cache_hits + self.cache_misses + self.counters.fallbacks

    @calls.setter
    def calls(self, calls: int) -> None:
        """Thunder's own entry counts a hit or a miss too."""
