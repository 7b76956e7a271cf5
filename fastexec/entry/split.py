"""Functions that are split into traced segments and host code, which Python runs between them.

A function starts out whole. When one of its traces ends at an exit, it gets a SplitFunction, which owns the rewritten
code of bytecode/rewrite.py. Each resume point in that code has a cache of its own, a Segment, whose traces may end at
new exits. The code is rewritten for each, and a running frame moves over to the new code.
"""

import dataclasses
import functools
import operator
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from fastexec.bytecode.flow import RETURNS, Flow, flow_of
from fastexec.bytecode.rewrite import Exit, Moved, arguments_at, exit_to, rewrite, state_of
from fastexec.entry import generators, native
from fastexec.entry.function import JittedFunction
from fastexec.entry.jitted import Jitted
from fastexec.entry.miss import Handover
from fastexec.entry.pipeline import Pipeline
from fastexec.entry.stats import Stats
from fastexec.frontend.python.call import Failed, Traced
from fastexec.frontend.python.exits import OPERATIONS_WORTH_TRACING, Departure, Place
from fastexec.frontend.python.loops import LoopHead
from fastexec.guards.sources import ARGS, BROKEN_PATH, Fetch, Item, Source
from fastexec.progress import compiling

#: These only pass a value on or drop it. Python runs them after host code, which spares the next segment a guard.
_PLUMBING = (
    *(*RETURNS, "STORE_FAST", "STORE_DEREF", "POP_TOP", "UNPACK_SEQUENCE", "SWAP", "NOP"),
    *("JUMP_", "POP_JUMP_", "FOR_ITER", "END_FOR", "YIELD_VALUE", "RESUME"),
)
#: A host call with this many operations on tensors gets a warning if no part of it can be traced.
_OPERATIONS_WORTH_A_WARNING = 32
#: How many of a host call's latest times `explain` goes by.
_TIMES_KEPT = 9
_WRONG_TURNS_PER_REVIEW = 16


class Splits:
    """The split functions behind one jitted function, which owns this. Their segments refer to it weakly."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.functions: dict[tuple[int, int], SplitFunction] = {}
        self.long_loops: set[LoopHead] = set()

    def is_known_exit(self, place: Place) -> bool:
        split = self.functions.get(_key(place))
        return split is not None and place.offset in split.causes

    def split_at(self, departure: Departure) -> "SplitFunction":
        split = self.function_of(departure.place)
        split.add_exit(departure)
        return split

    def function_of(self, place: Place) -> "SplitFunction":
        if _key(place) not in self.functions:
            self.functions[_key(place)] = SplitFunction(weakref.proxy(self), place.flow, place.scope)
        return self.functions[_key(place)]

    def parts(self) -> list[Jitted]:
        """The caches of the segments after the first, and of the host calls that are traced by themselves."""
        parts: list[Jitted] = []
        for split in self.functions.values():
            parts += split.segments.values()
            parts += [call.callee for call in split.host_calls.values() if call.callee and call.is_traced]
        return parts


def _key(place: Place) -> tuple[int, int]:
    return id(place.flow.code), id(place.scope)


class _Callables(list[Any]):
    """Unlike a list, it can be referred to weakly, as the constants of a code object must."""


class SplitFunction:
    """One function's host code, segments and host calls. It is the `Plan` by which that function is rewritten."""

    def __init__(self, splits: Splits, flow: Flow, scope: dict[str, Any]) -> None:
        self.splits, self.flow, self.scope = splits, flow, scope
        #: For each operation at which traces stop, why they do.
        self.causes: dict[int, str] = {}
        self.segments: dict[int, Segment] = {}
        self.host_calls: dict[int, HostCall] = {}
        #: The latest rewritten function.
        self.function: Callable[[Any], Any]
        self._host_code: set[int] = set()
        self._exits: dict[Exit, None] = {}
        self._owned = _Callables([functools.partial(_hand_over, weakref.proxy(self))])
        self.callables = weakref.proxy(self._owned)

    def add_exit(self, departure: Departure) -> None:
        offset, retreat = departure.place.offset, departure.retreat
        if retreat is not None:
            is_elsewhere = retreat.location not in (None, self.flow.location(offset))
            place = ", at {}:{}".format(*retreat.location) if retreat.location and is_elsewhere else ""
            self.causes.setdefault(offset, retreat.cause + place)
            if retreat.busy_call is not None:
                self._host_call(retreat.busy_call).trace_callee()
        host_code = (
            offset,
            *(retreat.host_code if retreat else ()),
            *(() if departure.is_worthwhile else departure.visited),
        )
        self.give_to_python(host_code, departure.exit)

    def give_to_python(self, offsets: Iterable[int], exit: Exit) -> None:
        """Make these operations host code, and `exit` a way into it."""
        before = len(self._host_code), len(self._exits)
        self._host_code.update(offsets)
        self._exits[exit] = None
        if before != (len(self._host_code), len(self._exits)):
            self.function = rewrite(self.flow, self.scope, self._exits, self)
            vars(self).pop("function_to_the_end", None)

    @functools.cached_property
    def function_to_the_end(self) -> Callable[[Any], Any]:
        """The variant without segments, to which a call moves where one of them falls back."""
        with compiling(self.flow.code.co_qualname):
            return rewrite(self.flow, self.scope, [exit_to(each, is_final=True) for each in self.segments], None)

    @property
    def is_all_host_code(self) -> bool:
        """Whether tracing has found nothing in it that is worth a segment."""
        has_callees = any(call.callee for call in self.host_calls.values())
        return not has_callees and all(self.segment_at(offset) is None for offset in list(self.segments))

    def segment_at(self, offset: int) -> int | None:
        segment = self.segments.get(offset)
        is_in_use = segment is not None and segment.has_entries and not segment.has_stopped
        if not is_in_use and (offset in self._host_code or self._is_plumbing(offset)):
            return None
        if segment is None:
            segment = self.segments[offset] = Segment(weakref.proxy(self), offset, len(self._owned))
            self._owned.append(_front_of(segment))
        return segment.place_in_callables

    def _is_plumbing(self, offset: int) -> bool:
        """Besides `_PLUMBING`, that is the call of `__exit__` at the end of a block that Python began."""
        name = self.flow.operations[offset].name
        return (name.startswith(_PLUMBING) and "LOAD" not in name) or offset in self.flow.block_ends

    def host_call_at(self, offset: int) -> int:
        return self._host_call(offset).place_in_callables

    def _host_call(self, offset: int) -> "HostCall":
        if offset not in self.host_calls:
            call = self.host_calls[offset] = HostCall(self.splits, self.flow.location(offset), len(self._owned))
            self._owned.append(call.make_caller())
            if code := generators.expression_called_at(self.flow, offset):
                call.split_expression(Place(flow := flow_of(code), self.scope, flow.start))
        return self.host_calls[offset]


def _hand_over(split: SplitFunction, moved: Moved) -> Handover:
    return Handover((split.function_to_the_end if moved.state[0].is_final else split.function, moved))


def _front_of(jitted: Jitted) -> JittedFunction:
    front = JittedFunction(hot_function := jitted.hot_function())
    front.__call__, jitted.front = hot_function, weakref.ref(front)  # type: ignore[method-assign]
    jitted.install_door()
    return front


def _go_on_in_python(exit: Exit, depth: int, *arguments: Any) -> tuple[Any, ...]:
    """Stands in for a segment that does nothing."""
    return state_of(exit, (), arguments[:depth])


class Segment(Jitted):
    """The cache of one resume point. Its arguments are the frame's stack and variables, and its result is a state."""

    def __init__(self, split: SplitFunction, offset: int, place_in_callables: int) -> None:
        flow, depth = split.flow, split.flow.depths[offset]
        super().__init__(
            split.splits.pipeline,
            Stats.new(),
            split.splits,
            start=Place(flow, split.scope, offset),
            slow_path=functools.partial(_go_on_in_python, exit_to(offset, is_final=True), depth),
            name=f"{flow.code.co_qualname} from line {flow.location(offset)[1]} on",
            definition=flow.location(offset),
        )
        self.place_in_callables = place_in_callables
        self.maker.values_before_varying = 2
        sources = {
            slot: Item(ARGS, at, flow.slot_names[slot]) for at, slot in enumerate(arguments_at(flow, offset), depth)
        }
        self.maker.counters.update(sources[slot] for slot in flow.changed_in_loops.intersection(sources))
        self._loop_variables: list[Source] = [sources[slot] for slot in flow.loop_variables.intersection(sources)]
        self._wrong_turns = self._calls_at_review = 0
        self._split, self._visited = split, {offset}
        self._exit_at_once = exit_to(offset)
        self._skip = functools.partial(_go_on_in_python, self._exit_at_once, depth)

    def before_tracing(self, fetch: Fetch) -> None:
        """Host calls give new numbers all the time, so a number becomes an input at its second value."""
        for source in self._loop_variables:
            if type(fetch(source)) in (int, float):
                self._payoff.note_restless(source.label)
        for source in list(self.maker.numbers_seen):
            try:
                self.maker.note_number(source, fetch(source))
            except BROKEN_PATH:
                continue

    def note_wrong_turn(self) -> None:
        """A wrong guess of a branch costs about ten times what it costs to leave the branch to Python."""
        self._wrong_turns += 1
        if self._wrong_turns % _WRONG_TURNS_PER_REVIEW:
            return
        calls = sum(entry.calls for entry in self.table.entries)
        if calls - self._calls_at_review < 10 * _WRONG_TURNS_PER_REVIEW and not self.maker.has_backward_pass:
            self.leave_branches_to_python(self.table)
        self._calls_at_review = calls

    def accepts_exit(self, failed: Failed) -> bool:
        return True  # if it is the user's error, Python raises it

    def without_entry(self, traced: Traced) -> Callable[..., Any] | None:
        departure = traced.departure
        assert departure is not None
        self._visited.update(departure.visited)
        if departure.is_worthwhile or self.has_entries:  # with entries, this resume point stays
            return None
        self._split.add_exit(dataclasses.replace(departure, exit=self._exit_at_once))
        return self._skip

    def stop_tracing(self) -> Callable[..., Any]:
        """Its calls may still be worth tracing one by one, and what follows it too."""
        self._split.give_to_python(self._visited, self._exit_at_once)
        return self._skip


class HostCall:
    """One call in host code. It is watched now and then, and traced by itself if it computes with tensors."""

    def __init__(self, splits: Splits, location: tuple[str, int], place_in_callables: int) -> None:
        self.location, self.place_in_callables = location, place_in_callables
        #: The most operations on tensors that a watched call has made.
        self.operations = 0
        self.seconds = deque[float](maxlen=_TIMES_KEPT)
        self.callee: Callee | None = None
        #: Holds what makes the call in the place of Python, or None.
        self.replacement: list[Any] = [None]
        self._splits = splits

    @property
    def is_traced(self) -> bool:
        return self.callee is not None and self.replacement[0] is not None

    def make_caller(self) -> Callable[..., Any]:
        extension = native.extension()
        return extension.HostCall(self.replacement, self._note_work, operator.call) if extension else operator.call

    def _note_work(self, callee: Any, operations: int, seconds: float) -> None:
        self.operations = max(self.operations, operations)
        self.seconds.append(seconds)
        if operations >= OPERATIONS_WORTH_TRACING and not isinstance(callee, types.BuiltinFunctionType):
            self.trace_callee()

    def split_expression(self, start: Place) -> None:
        """For the call that starts a generator expression."""
        split = self._splits.function_of(start)
        split.give_to_python([start.offset], exit_to(start.offset))
        self.replacement[0] = functools.partial(_start_expression, weakref.proxy(split), weakref.proxy(self))

    def trace_callee(self) -> None:
        if self.callee is None:
            self.callee = Callee(self._splits, weakref.proxy(self))
            self.replacement[0] = _front_of(self.callee)


def _start_expression(split: SplitFunction, call: HostCall, function: types.FunctionType, iterator: Any) -> Any:
    if split.is_all_host_code:
        call.replacement[0] = None
        return function(iterator)
    return generators.resumed(split.function, generators.first_frame(split.flow, function, iterator))


class Callee(Jitted):
    """The cache of one host call that computes with tensors. Its arguments are the callable and that one's own."""

    def __init__(self, splits: Splits, call: HostCall) -> None:
        name, definition = f"the call in line {call.location[1]}", call.location
        pipeline, stats = splits.pipeline, Stats.new()
        super().__init__(
            pipeline, stats, splits, start=operator.call, slow_path=operator.call, name=name, definition=definition
        )
        self._call = call

    def accepts_exit(self, failed: Failed) -> bool:
        return True

    def report(self, failed: Failed) -> None:
        """Where it falls back, it is the host call that it was."""
        if not failed.has_entered_python and not self.has_entries:
            self._call.replacement[0] = None
        elif failed.has_entered_python and self._call.operations >= _OPERATIONS_WORTH_A_WARNING:
            super().report(failed)
