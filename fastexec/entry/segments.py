"""The cache of the traces that start at one resume point of a split function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastexec.bytecode.rewrite import arguments_at
from fastexec.bytecode.states import Exit, exit_to, state_of
from fastexec.compat import torch_state
from fastexec.entry import native
from fastexec.entry.entries import Entry
from fastexec.entry.jitted import Jitted
from fastexec.entry.repeat.front import Repeat
from fastexec.entry.stats import Stats
from fastexec.frontend.python.call import Failed, Traced
from fastexec.frontend.python.exits import CodePoint
from fastexec.guards.sources import ARGS, Fetch, Item, Source

if TYPE_CHECKING:
    from fastexec.entry.split import SplitFunction

_WRONG_TURNS_PER_REVIEW = 16


def _go_on_in_python(exit: Exit, depth: int, *arguments: Any) -> tuple[Any, ...]:
    """Stands in for a segment that does nothing."""
    return state_of(exit, (), arguments[:depth])


class Segment(Jitted):
    """The cache of one resume point. Its arguments are the frame's stack and variables, and its result is a state."""

    def __init__(self, split: "SplitFunction", offset: int, place_in_callables: int) -> None:
        flow, depth = split.flow, split.flow.depths[offset]
        super().__init__(
            split.splits.pipeline,
            Stats.new(),
            split.splits,
            start=CodePoint(flow, split.scope, offset),
            slow_path=functools.partial(_go_on_in_python, exit_to(offset, skips_segment=True), depth),
            name=f"{flow.code.co_qualname} from line {flow.location(offset)[1]} on",
            definition=flow.location(offset),
        )
        self.place_in_callables = place_in_callables
        sources = {
            slot: Item(ARGS, at, flow.slot_names[slot]) for at, slot in enumerate(arguments_at(flow, offset), depth)
        }
        self.maker.counters.update(sources[slot] for slot in flow.changed_in_loops.intersection(sources))
        self._loop_variables: list[Source] = [sources[slot] for slot in flow.loop_variables.intersection(sources)]
        self._wrong_turns = self._calls_at_review = 0
        self._split, self._visited = split, {offset}
        self._traces_in_loop: dict[int, Traced] = {}  # by the id of their departure
        self._exit_at_once = exit_to(offset)
        self._skip = functools.partial(_go_on_in_python, self._exit_at_once, depth)

    def before_tracing(self, fetch: Fetch) -> None:
        """A statement that needs the very value of a loop's counter is left to Python."""
        for source in self._loop_variables:
            if type(fetch(source)) in (int, float):
                self._payoff.note_restless(source.label)

    def note_wrong_turn(self) -> None:
        """A wrong guess of a branch costs about ten times what it costs to leave the branch to Python."""
        self._wrong_turns += 1
        if self._wrong_turns % _WRONG_TURNS_PER_REVIEW:
            return
        calls = sum(entry.calls for entry in self.table.entries)
        if calls - self._calls_at_review < 10 * _WRONG_TURNS_PER_REVIEW:
            self.stop_guessing()
        self._calls_at_review = calls

    def stop_guessing(self) -> bool:
        """Leave its branches on data to Python, unless that would cut a backward pass off. Returns whether it has."""
        if self.maker.has_backward_pass or not self._most_branches:
            return False
        if not any(entry.decisions for entry in self.table.entries):
            return False
        self.leave_branches_to_python(self.table)
        return True

    def trace_of(self, entry: Entry) -> Traced:
        """For an entry of a segment that lies in a loop."""
        assert entry.report is not None
        return self._traces_in_loop[id(entry.report.departure)]

    def accepts_exit(self, failed: Failed) -> bool:
        return True  # if it is the user's error, Python raises it

    def without_entry(self, traced: Traced) -> Callable[..., Any] | None:
        departure = traced.departure
        assert departure is not None
        self._visited.update(departure.visited)
        self._tell_repeats(traced)
        if departure.is_worthwhile or self.has_entries:  # with entries, this resume point stays
            return None
        self._split.add_exit(dataclasses.replace(departure, exit=self._exit_at_once))
        return self._skip

    def _tell_repeats(self, traced: Traced) -> None:
        split, offset, extension = self._split, self._exit_at_once.offset, native.extension()
        if not (split.flow.loop_around(offset) and extension and self.options.native and torch_state.usual_flags()):
            return
        self._traces_in_loop[id(traced.departure)] = traced
        for repeat in split.repeats.values():
            repeat.note_trace()
        if traced.departure and traced.departure.is_worthwhile and offset not in split.repeats:
            split.repeats[offset] = Repeat(split, offset, self.place_in_callables, extension)

    def stop_tracing(self) -> Callable[..., Any]:
        """Its calls may still be worth tracing one by one, and what follows it too."""
        self._split.give_to_python(self._visited, self._exit_at_once)
        return self._skip
