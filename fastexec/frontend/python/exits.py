"""Ends a trace in the middle of the function, so that Python can take the call on from there.

Only the *outer frame* can be left: that of the jitted function, or the one that the trace has resumed. What cannot be
traced further in makes a host call of the outer frame's whole call. A failure shows too late to stop before it, so the
call is traced again, up to a *moment* of the outer frame that `OuterFrame.retreat` chooses.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from fastexec.bytecode.flow import CALLS, RETURNS, Flow, Operation, flow_of
from fastexec.bytecode.rewrite import arguments_at
from fastexec.bytecode.states import UNBOUND, Exit, exit_to
from fastexec.compat import interpreter
from fastexec.errors import Untraceable
from fastexec.frontend.python import control, kinds
from fastexec.frontend.python.contents import filled_by_a_loop
from fastexec.graph.calls import tensors_in
from fastexec.guards.records import Guard
from fastexec.guards.sources import ARGS, Item, Source

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

#: A host call is traced as a function of its own once it is seen to make this many operations on tensors.
OPERATIONS_WORTH_TRACING = 4
#: Interpreting this many instructions is worth a segment even without an operation on tensors.
_INSTRUCTIONS_WORTH_TRACING = 200
#: A statement that builds text goes to Python whole if it has no more operations than this, as in f"{x.mean():.2f}".
_MOST_OPERATIONS_IN_TEXT = 8
#: These need only the truth of the top value, and a program makes a bool much sooner than a tensor.
_TESTS_OF_TRUTH = ("IF_TRUE", "IF_FALSE", "TO_BOOL")
_ENDS_OF_STATEMENTS = ("STORE_", "DELETE_", "POP_TOP", "POP_JUMP", "JUMP_", "NOP")


class CodePoint(NamedTuple):
    """An operation of a function. As the start of a trace, it is a resume point."""

    flow: Flow
    scope: dict[str, Any]  # the function's globals
    offset: int


@dataclass(frozen=True)
class Retreat:
    """Where the next trace is to stop, and why."""

    moment: int
    host_code: tuple[int, ...]  # the offsets that Python must then run
    cause: str
    location: tuple[str, int] | None
    #: The offset of a call that has to be a host call, though it is known to compute with tensors.
    busy_call: int | None = None


@dataclass(frozen=True)
class Departure:
    """How a finished trace leaves its function."""

    place: CodePoint
    exit: Exit
    retreat: Retreat | None  # None if the exit was known before the trace
    visited: tuple[int, ...]  # the offsets that the trace has run
    is_worthwhile: bool  # whether it does enough to be faster than Python


@dataclass(frozen=True)
class Leaving:
    """What the outer frame returns at an exit: the exit, with the values that it needs."""

    departure: Departure
    stored: list[Any]
    stack: list[Any]


@dataclass(frozen=True)
class _Moment:
    """The trace as it was before one operation of the outer frame."""

    frame: interpreter.Frame
    operation: Operation
    can_exit: bool
    recorded: int  # operations on tensors
    effects: int
    guards: int


@dataclass(frozen=True)
class _Unread:
    """A variable of a resumed frame. Most only pass through a segment, so each is guarded when it is first used."""

    value: Any = None
    source: Source | None = None  # None if the segment cannot need it


class OuterFrame:
    """Watches the outer frame of one trace, and makes it return a Leaving where the trace is to end."""

    def __init__(
        self,
        tracer: "Tracer",
        is_known_exit: Callable[[CodePoint], bool],
        is_restless: Callable[[Guard], bool],
        retreat: Retreat | None,
    ) -> None:
        self._is_restless = is_restless
        self._tracer, self._is_known_exit, self._retreat = tracer, is_known_exit, retreat
        self._moments: list[_Moment] = []
        self._resumed_at: CodePoint | None = None
        #: By id, each value that has been on the stack, with the moment whose operation first put it there.
        self._first_pushes: dict[int, tuple[Any, int]] = {}
        #: The ids of the iterators and `__exit__` methods that the trace has made, which Python could not go on with.
        self._open_blocks: set[int] = set()
        #: Set if the stack starts with a loop's results in a tuple. The trace must then end at once.
        self._unread_operand: Source | None = None
        self.leaving: Leaving | None = None

    def resume(self, place: CodePoint, args: Sequence[Any]) -> Any:
        """Interpret from a resume point. `args` are as the rewritten function passes them."""
        flow, depth = place.flow, place.flow.depths[place.offset]
        loops = self._tracer.loops
        self._tracer.contents.follows_rolled_loop = bool(
            loops and loops.has_rolled and not flow.loop_around(place.offset)
        )
        stack = [self._read_operand(args[at], Item(ARGS, at, f"operand {at}")) for at in range(depth)]
        slots = [_Unread() for _ in flow.slot_names]
        for at, slot in enumerate(arguments_at(flow, place.offset), start=depth):
            slots[slot] = _Unread(args[at], Item(ARGS, at, flow.slot_names[slot]))
        self._resumed_at = place
        for slot in flow.always_needed:
            self._read_slot(slots, slot)
        return interpreter.resume_frame(flow.code, place.scope, place.offset, slots, stack)

    def before(self, offset: int, frame: interpreter.Frame) -> Leaving | None:
        """Called before each instruction of the outer frame. The frame must return what this does, if anything."""
        flow = flow_of(frame.code)
        operation = flow.operations.get(offset)
        if operation is None or offset < flow.start or (flow.is_suspendable and not self._resumed_at):
            return None
        self._stop_at_restless_guard()
        place, moment = CodePoint(flow, frame.globals, offset), self._note_moment(frame, flow, operation)
        is_planned = self._retreat is not None and self._retreat.moment == len(self._moments) - 1
        if is_planned or self._must_exit(place, frame):
            if not moment.can_exit:
                raise Untraceable("Python runs a part of this block")
            self.leaving = self._leave(frame, place, self._retreat if is_planned else None)
            return self.leaving
        if self._unread_operand:
            raise filled_by_a_loop(self._unread_operand)
        for slot, overwrites in operation.accesses:
            if not overwrites:
                self._refuse_long_tuple(frame.localsplus[slot])
                self._read_slot(frame.localsplus, slot)
        if operation.name == "LOAD_FAST_AND_CLEAR" and frame.localsplus[operation.argument] is interpreter.NULL:
            frame.localsplus[operation.argument] = UNBOUND  # as the rewritten function keeps it on its stack
        return None

    def _stop_at_restless_guard(self) -> None:
        """A resumed trace can always end before such a guard, so the rest of it would be wasted."""
        guards = self._tracer.reads.guards.values()
        added = len(guards) - self._moments[-1].guards if self._resumed_at and self._moments else 0
        if any(map(self._is_restless, itertools.islice(reversed(guards), added))):
            raise Untraceable("it needs a value that keeps changing")

    def _is_long_tuple(self, value: Any) -> bool:
        """A list's items are guarded when they are used, but a tuple's as soon as it is read."""
        return type(value) is tuple and self._tracer.contents.is_result_of_loop(value)

    def _read_operand(self, value: Any, source: Source) -> Any:
        if not self._is_long_tuple(value):
            return self._tracer.reads.read(value, source)
        self._unread_operand = source
        return self._tracer.reads.stand_in(source)

    def _refuse_long_tuple(self, variable: Any) -> None:
        if type(variable) is _Unread and self._is_long_tuple(variable.value):
            raise filled_by_a_loop(variable.source)

    def _read_slot(self, slots: list[Any], slot: int) -> None:
        if type(unread := slots[slot]) is _Unread and unread.source is not None:
            slots[slot] = self._tracer.reads.read(unread.value, unread.source)
            if self._resumed_at and slot in self._resumed_at.flow.grown_in_loops:
                self._tracer.contents.growing.add(id(unread.value))
            if unread.value is UNBOUND:
                self._tracer.reads.pin(UNBOUND)
        if slots[slot] is UNBOUND:
            slots[slot] = interpreter.NULL

    def _note_moment(self, frame: interpreter.Frame, flow: Flow, operation: Operation) -> _Moment:
        tracer, stack = self._tracer, frame.interpreter_stack
        for value in stack[-2:]:
            self._first_pushes.setdefault(id(value), (value, len(self._moments) - 1))
        previous = self._moments[-1].operation.name if self._moments else ""
        if previous in ("GET_ITER", "BEFORE_WITH") and operation.offset in flow.seams:
            block = stack[-1 if previous == "GET_ITER" else -2] if len(stack) > (previous == "BEFORE_WITH") else None
            if block is not None and tracer.reads.source_of(block) is None:
                self._open_blocks.add(id(block))
        can_exit = operation.offset in flow.seams and self._open_blocks.isdisjoint(map(id, stack))
        counts = len(tracer.recorder.body), len(tracer.writes.effects), len(tracer.reads.guards)
        self._moments.append(_Moment(frame, operation, can_exit and not tracer.has_open_state(), *counts))
        return self._moments[-1]

    def _must_exit(self, place: CodePoint, frame: interpreter.Frame) -> bool:
        """A resumed trace stays inside the block in which it starts, since its errors go to that block's handler."""
        flow, start = place.flow, self._resumed_at
        if self._is_known_exit(place):
            return True
        if start is None:
            return False
        name, handler = flow.operations[place.offset].name, flow.operations[start.offset].handler
        if name == "FOR_ITER" and self._tracer.reads.source_of(frame.interpreter_stack[-1]) is not None:
            return True  # the next trip of a loop that Python runs
        has_left_block = handler is not None and handler not in flow.handlers_around(place.offset)
        return has_left_block or name in (*RETURNS, "YIELD_VALUE")

    def _leave(self, frame: interpreter.Frame, place: CodePoint, retreat: Retreat | None) -> Leaving:
        tracer, needed = self._tracer, place.flow.needed[place.offset]
        is_return = place.flow.operations[place.offset].name in RETURNS
        stack = interpreter.stack_of(frame)
        if place.flow.operations[place.offset].name.endswith(_TESTS_OF_TRUTH) and kinds.is_tensor(stack[-1]):
            stack[-1] = control.truth_as_number(tracer, stack[-1])
        stored, deleted = dict[int, Any](), list[int]()
        for slot, value in enumerate(frame.localsplus):
            if type(value) is _Unread or is_return:
                continue
            if value is interpreter.NULL or value is UNBOUND:
                deleted.append(slot)
            # A variable that is never read again may still keep something alive, such as a temporary folder.
            elif slot in needed or kinds.is_constant(value) or tracer.reads.source_of(value) is not None:
                stored[slot] = value
            else:  # or the frame would keep its old value
                deleted.append(slot)
        exit = exit_to(place.offset, tuple(stored), tuple(deleted) if self._resumed_at else ())
        has_tensors = bool(tracer.recorder.body or tracer.recorder.inputs)
        is_worthwhile = has_tensors or tracer.instructions >= _INSTRUCTIONS_WORTH_TRACING
        visited = tuple(each.operation.offset for each in self._moments[:-1] if each.frame is frame)
        departure = Departure(place, exit, retreat, visited, is_worthwhile)
        return Leaving(departure, list(stored.values()), stack)

    @property
    def last_moment(self) -> int:
        return len(self._moments) - 1

    def moment_of_guard(self, index: int) -> int:
        """The moment whose operation added this guard; -1 if it came before all."""
        return sum(each.guards <= index for each in self._moments) - 1

    def moment_of_call(self, position: int) -> int:
        """The moment whose operation recorded the call at this position."""
        return max(sum(each.recorded <= position for each in self._moments) - 1, 0)

    def cut(self, needy: int, effects: int, cause: str) -> Retreat | None:
        """Plan an exit at which Python runs just one operation, after so many effects and by the moment `needy`.

        It comes as early as it can, so as not to part a forward pass from its backward pass.
        """
        moments = self._moments[: needy + 1]
        for at, moment in enumerate(moments):
            is_usable = moment.can_exit and moment.frame is moments[-1].frame and moment.effects == effects
            if is_usable and at and self._start_of_statement(at) == at:
                return Retreat(self._first_visit(at), (moment.operation.offset,), cause, None)
        return None

    def _first_visit(self, moment: int) -> int:
        """In a loop, later traces will stop at the first trip that comes to an exit, so this one should too."""
        operation = self._moments[moment].operation
        return next(at for at, each in enumerate(self._moments) if each.can_exit and each.operation is operation)

    def moment_to_blame(self, values: Iterable[int], effect: int | None) -> int:
        """For a trace that could not be finished: the moment that made one of these values, by id, or this effect."""
        pushes = [self._first_pushes[each][1] for each in values if each in self._first_pushes]
        if pushes and pushes[-1] >= 0:
            return pushes[-1]
        if effect is not None and (moment := sum(each.effects <= effect for each in self._moments) - 1) >= 0:
            return min(moment, self.last_moment - 1)
        return self._start_of_statement(self.last_moment - 1)

    def retreat(self, failed: int, cause: str, location: tuple[str, int] | None, is_busy: bool) -> Retreat | None:
        """Plan an exit, given the moment whose operation cannot be traced. None if there is no way out before it.

        `is_busy` says that this operation is worth tracing by itself, if it is a call.
        """
        moments = self._moments
        usable = (at for at in range(failed, -1, -1) if moments[at].can_exit and moments[at].frame is moments[-1].frame)
        if (last := next(usable, None)) is None:
            return None
        first = self._start_of_statement(last)
        statement = moments[first : last + 1]
        # Tracing the start of the statement would only add guards, such as on a number that is turned into text.
        has_text = any(each.operation.name.startswith("FORMAT_") for each in statement)
        if statement[-1].recorded - statement[0].recorded > (_MOST_OPERATIONS_IN_TEXT if has_text else 0):
            first = last
        # A Repeat can test `len(kept) < n` or `self.t < end` as a guard, but not as host code.
        is_end_of_while = is_busy and last == failed and "JUMP" in moments[last].operation.name
        if is_end_of_while and any(each.operation.name in (*CALLS, "LOAD_ATTR") for each in statement):
            first = last
        offsets = tuple(each.operation.offset for each in moments[first : last + 1])
        is_busy = (is_busy and last == failed) or self._operations_at(last) >= OPERATIONS_WORTH_TRACING
        busy_call = offsets[-1] if is_busy and moments[last].operation.name in CALLS else None
        return Retreat(self._first_visit(first), offsets, cause, location, busy_call)

    def _operations_at(self, moment: int) -> int:
        end = self._moments[moment + 1].recorded if moment < self.last_moment else None
        recorded = self._tracer.recorder.body[self._moments[moment].recorded : end]
        return sum(bool(tensors_in(each.flat_proxy_outs)) for each in recorded)

    def _start_of_statement(self, moment: int) -> int:
        while moment > 0:
            previous = self._moments[moment - 1]
            is_same_frame = previous.frame is self._moments[moment].frame
            if previous.operation.name.startswith(_ENDS_OF_STATEMENTS) or not (previous.can_exit and is_same_frame):
                break
            moment -= 1
        return moment
