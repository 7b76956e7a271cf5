"""Tells when tracing a function again would be wasted, from how often its earlier traces have been used.

It counts traces and calls and reads no clock, so that a program behaves the same on a busy machine.
"""

from collections import Counter
from dataclasses import dataclass

from fastexec.entry.entries import Entry
from fastexec.guards import records

#: Tracing stops after this many wasted traces, if they are at least this share of all.
MOST_WASTED, _WASTED_SHARE = 48, 0.75
#: A trace counts once more for each so many operations, up to a limit, since large models take seconds.
_OPERATIONS_PER_COUNT, _HIGHEST_COUNT = 100, 3
#: An entry has paid after this many calls. One with fewer is wasted once it has been idle for this many traces.
_CALLS_TO_PAY, _IDLE_TRACES = 100, 16
#: The latest traces have had no time to be used.
_NEWEST = 4
#: A value is restless once it has made this many entries miss that were never used again.
_MISSES_TO_BE_RESTLESS = 8
#: The same for an int in a function with a rolled loop. It is likely the count, and one more host call costs little.
_MISSES_OF_A_COUNT = 2
#: A loop is unrolled up to this many operations, which take about two seconds to trace.
MOST_UNROLLED = 2000
#: Once the traces of a function have this many operations in all, as for many counts, its loops are unrolled less.
_OPERATIONS_OF_MANY_TRACES, _MOST_UNROLLED_LATER = 4000, 200
_ON_ONE_VALUE = (records.Equals, records.Is, records.Length)


@dataclass
class _Record:
    """One trace, and the use of its entry."""

    entry: Entry | None  # None if it left none
    operations: int
    failed_guard: records.Guard | None  # of an earlier entry, for which this trace was made
    calls: int = 0
    idle_traces: int = 0

    @property
    def is_wasted(self) -> bool:
        return self.calls < 2 or (self.calls < _CALLS_TO_PAY and self.idle_traces >= _IDLE_TRACES)


class Payoff:
    """The traces of one function. Its Jitted reports each, and asks before the next."""

    def __init__(self) -> None:
        self._records: list[_Record] = []
        self._restless: set[str] = set()

    def note_trace(self, entry: Entry | None, operations: int, failed_guard: records.Guard | None) -> None:
        self._records.append(_Record(entry, operations, failed_guard))

    def review(self, has_rolled_loop: bool) -> None:
        """Called before each trace."""
        for record in self._records:
            calls = record.entry.calls if record.entry else 0
            record.calls, record.idle_traces = calls, record.idle_traces + 1 if calls == record.calls else 0
        misses: Counter[str] = Counter()
        for guard in (each.failed_guard for each in self._records if each.is_wasted):
            if guard is not None and type(guard) in _ON_ONE_VALUE:
                misses[guard.source.label] += 1
                may_be_count = has_rolled_loop and type(guard.expected) is int
                if misses[guard.source.label] >= (_MISSES_OF_A_COUNT if may_be_count else _MISSES_TO_BE_RESTLESS):
                    self.note_restless(guard.source.label)

    def note_restless(self, label: str) -> None:
        self._restless.add(label)

    def is_restless(self, guard: records.Guard) -> bool:
        return type(guard) in _ON_ONE_VALUE and guard.source.label in self._restless

    @property
    def most_unrolled(self) -> int:
        """How many operations one loop may add to the next trace."""
        operations = sum(each.operations for each in self._records)
        return MOST_UNROLLED if operations < _OPERATIONS_OF_MANY_TRACES else _MOST_UNROLLED_LATER

    @property
    def wasted_traces(self) -> int:
        return sum(each.is_wasted for each in self._records)

    @property
    def is_hopeless(self) -> bool:
        wasted = [each for each in self._records if each.is_wasted]
        count = sum(min(1 + each.operations // _OPERATIONS_PER_COUNT, _HIGHEST_COUNT) for each in wasted)
        return count >= MOST_WASTED and len(wasted) >= _WASTED_SHARE * len(self._records)

    @property
    def is_used_after_all(self) -> bool:
        """Whether half of the entries have served calls since the last review, as they do after a warm-up."""
        used = [each for each in self._records if each.entry and each.entry.calls > each.calls]
        return 2 * len(used) >= len(self._records)

    def wasted_entries(self) -> set[Entry]:
        return {each.entry for each in self._records[:-_NEWEST] if each.entry and each.is_wasted}
