"""Decides when a segment of a loop gets a Repeat, and when that is linked again or laid aside."""

import weakref
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastexec import interrupts
from fastexec.compat import torch_state
from fastexec.entry import native
from fastexec.entry.counters import Counters
from fastexec.entry.entries import fallback_entry
from fastexec.entry.repeat.code import Code, Unfit
from fastexec.entry.repeat.linker import Linker
from fastexec.entry.table import Table
from fastexec.errors import CompileError
from fastexec.guards.sources import Fetch
from fastexec.progress import LEAST_STACK, compiling, stack_bytes
from fastexec.runtime import library

if TYPE_CHECKING:
    from fastexec.entry.split import SplitFunction

#: A loop is linked after this many single trips, by when its usual paths have entries.
TRIPS_BEFORE_REPEAT = 24
#: The calls between two reviews start at the first of these, and double up to the second.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 4, 256
#: Arming a path costs about as much as this many single trips lose.
_PATHS_TO_PAY = 3
#: Python gets the branches on data once one in this many paths takes a wrong turn.
_PATHS_PER_WRONG_TURN = 16


class Repeat:
    """Stands before one segment of a loop, in the place that the split function calls."""

    def __init__(self, split: "SplitFunction", offset: int, place: int, extension: Any) -> None:
        self._split, self._offset, self._place, self._extension = split, offset, place, extension
        self._single_trip: Callable[..., Any] = split.callables[place]
        #: The native callable, unless it is not linked yet or cannot be.
        self._linked: Callable[..., Any] | None = None
        self.code: Code | None = None
        #: Why it cannot be linked, or why it has been laid aside.
        self.obstacle = ""
        self._counts, self._reviewed = array("q", [0, 0, 0]), (0, 0, 0)
        self._is_stale, self._is_resting = True, False
        self._pause = self._rest = 0
        self._install(self._single_trip, TRIPS_BEFORE_REPEAT)

    @property
    def paths_taken(self) -> int:
        """How many calls of segments it has stood in for."""
        return self._counts[0]

    def note_trace(self) -> None:
        """Called when any segment of the function is traced, since that may open another path."""
        if not self._is_stale:
            self._is_stale = True
            self._install(self._linked or self._single_trip, _SHORTEST_PAUSE if self._linked else TRIPS_BEFORE_REPEAT)

    def _install(self, callee: Callable[..., Any], pause: int) -> None:
        """The hot function gives a usual call to `callee`, and one under a mode or a profiler to the segment."""
        table, fetch, count = Table(), Fetch((), {}), Counters().new_fallback_cell()
        sampler = _Sampler(weakref.ref(self), pause)
        table.add(fallback_entry([], (), fetch, count, callee, sampler), fetch)
        front = self._extension.HotFunction(self._single_trip, table.roots, None, torch_state.usual_flags())
        self._split.callables[self._place], self._pause = front, pause

    def review(self) -> int:
        """Returns how many calls are to pass until the next review."""
        taken, armed, wrong_turns = (now - before for now, before in zip(self._counts, self._reviewed, strict=True))
        self._reviewed = self._counts[0], self._counts[1], self._counts[2]
        if self._is_stale or self._linked is None:
            self._link_if_possible()
        elif self._is_resting:
            self._is_resting, self.obstacle = False, ""
            self._install(self._linked, 4 * _SHORTEST_PAUSE)
        elif wrong_turns * _PATHS_PER_WRONG_TURN > taken and self._leave_branches_to_python():
            self._linked, self._is_stale = None, True
            self._install(self._single_trip, TRIPS_BEFORE_REPEAT)
        elif taken < _PATHS_TO_PAY * max(armed, self._pause // 2):
            self._is_resting, self._rest = True, 2 * self._rest + _LONGEST_PAUSE
            self.obstacle = "its trips are too long, or too few in a row, to gain from a Repeat"
            self._install(self._single_trip, self._rest)
        else:
            self._pause, self._rest = min(2 * self._pause, _LONGEST_PAUSE), 0
        return self._pause

    def _leave_branches_to_python(self) -> bool:
        """In a Repeat, a branch between two programs costs next to nothing. Returns whether there were any to leave."""
        stations = self.code.stations if self.code else ()
        segments = [self._split.segments[each.stop.offset] for each in stations if each.is_segment]
        return sum(each.stop_guessing() for each in segments) > 0

    def _link_if_possible(self) -> None:
        if stack_bytes() < LEAST_STACK:
            return
        with compiling(self._split.flow.code.co_qualname), interrupts.held():
            native.from_depth_zero(self._link)

    def _link(self) -> None:
        self._linked, self._is_stale, self._is_resting = None, False, False
        try:
            code = Linker(self._split, self._offset).code(self._extension, self._single_trip, self._counts)
            linked = library.runtime()[0].new_repeat(code)
        except (Unfit, CompileError) as obstacle:
            self.obstacle = str(obstacle)
            self._split.callables[self._place] = self._single_trip
            return
        self._split.add_stops([each.stop for each in code.stations])
        self._linked, self.code, self.obstacle = linked, code, ""
        self._install(linked, 4 * _SHORTEST_PAUSE)


class _Sampler:
    """An entry shows it its first call, and then one after each pause that it returns."""

    def __init__(self, repeat: weakref.ref[Repeat], pause: int) -> None:
        self._repeat, self._first_pause = repeat, pause

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        pause, self._first_pause = self._first_pause, 0
        repeat = self._repeat()
        return pause or (repeat.review() if repeat else 0)
