"""Ends a trace in a loop that is too long to unroll. Python then runs the loop, and its body is traced once."""

import dis
import operator
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from fastexec.bytecode.flow import flow_of
from fastexec.compat import interpreter
from fastexec.compat.thunder_core import BoundSymbol
from fastexec.errors import LongLoop
from fastexec.frontend.python import protocols
from fastexec.graph import differentiation
from fastexec.graph.calls import facts_of

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

#: A loop, by its code and the offset at which each trip starts.
LoopHead = tuple[types.CodeType, int]
LOOP_OPCODES = frozenset(name for name in dis.opmap if name == "FOR_ITER" or "JUMP_BACKWARD" in name)
#: Interpreting this many instructions takes about as long as recording and building one operation on tensors.
_INSTRUCTIONS_PER_OPERATION = 60
#: An operation that needs a gradient counts this many times, for its share of the backward pass.
_WEIGHT_WITH_GRADIENT = 3
#: A trip that is a whole training step counts this many times, since unrolling such steps gains little.
_WEIGHT_OF_TRAINING = 3
#: Rolling a loop traces its body again, so one with fewer trips is unrolled however long its body.
_FEWEST_TRIPS = 4
SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter(range(0))), type(iter([])), type(iter(())), type(reversed([])))


@dataclass
class _Loop:
    """One run of a loop, as it was at the start of its latest trip."""

    kept: tuple[Any, ...]  # the objects whose ids it is known by
    operations: int  # of the whole trace, as are its instructions
    instructions: int
    trips: int = 0
    work: float = 0  # of those trips, in operations
    weights: set[str] = field(default_factory=set)  # the names of the parameters that it has used
    trips_with_new_weights: int = 0
    trains: bool = False  # whether its body calls `backward()`


class LoopWatch:
    """Measures the loops of one trace. Its Tracer tells it of the jumps in the user's code."""

    def __init__(self, tracer: "Tracer", most_operations: int, long_loops: set[LoopHead]) -> None:
        """It adds to `long_loops`, so that later traces need not measure those again."""
        self._tracer, self._most_operations, self._long_loops = tracer, most_operations, long_loops
        self._loops: dict[tuple[int, int, int], _Loop] = {}

    @property
    def has_rolled(self) -> bool:
        """Whether any trace of this function has met a loop that is too long."""
        return bool(self._long_loops)

    def before(self, instruction: dis.Instruction, frame: interpreter.Frame) -> None:
        """Takes one of LOOP_OPCODES. Raises LongLoop as soon as a loop can be seen to exceed the limit."""
        head = instruction.offset if instruction.opname == "FOR_ITER" else instruction.argval
        if instruction.opname == "FOR_ITER":
            self._before_trip(frame, head, frame.interpreter_stack[-1])
        elif flow_of(frame.code).operations[head].name != "FOR_ITER":  # a `while`
            self._before_trip(frame, head, None)

    def _before_trip(self, frame: interpreter.Frame, head: int, iterator: Any) -> None:
        key, remaining = (id(frame), head, id(iterator)), _remaining_items(iterator)
        if (loop := self._loops.get(key)) is None:
            self._loops[key] = _Loop((frame, iterator), len(self._tracer.recorder.body), self._tracer.instructions)
            is_long = (frame.code, head) in self._long_loops and (remaining is None or remaining >= _FEWEST_TRIPS)
        else:
            self._count_trip(loop)
            is_long = self._is_too_long(loop, remaining)
        if is_long:
            self._long_loops.add((frame.code, head))
            raise LongLoop("its loop is too long to unroll")

    def _is_too_long(self, loop: _Loop, remaining: int | None) -> bool:
        trips = loop.trips + (1 if remaining is None else remaining)
        if remaining == 0 or trips < _FEWEST_TRIPS or loop.work / loop.trips * trips <= self._most_operations:
            return False
        # A loop over layers or parameters has another body in each trip, and is only as long as its model.
        repeats_weights = loop.trips > 1 and 2 * loop.trips_with_new_weights <= loop.trips
        return repeats_weights or loop.trains

    def _count_trip(self, loop: _Loop) -> None:
        recorder, instructions = self._tracer.recorder, self._tracer.instructions
        calls = recorder.body[loop.operations :]
        work = work_of(calls)
        loop.trains |= any(getattr(call.sym, "function", None) is differentiation.backward for call in calls)
        work_of_trip = work + (instructions - loop.instructions) / _INSTRUCTIONS_PER_OPERATION
        loop.work += work_of_trip * (_WEIGHT_OF_TRAINING if loop.trains else 1)
        if used := {proxy.name for call in calls for proxy in call.flat_proxy_args} - loop.weights:
            weights = used & {proxy.name for proxy, value in recorder.inputs if type(value) is torch.nn.Parameter}
            loop.trips_with_new_weights += bool(weights)
            loop.weights |= weights
        loop.trips, loop.operations, loop.instructions = loop.trips + 1, len(recorder.body), instructions


def work_of(calls: Iterable[BoundSymbol]) -> int:
    """What tracing and building these calls costs, in operations."""
    return sum(_WEIGHT_WITH_GRADIENT if facts_of(call).uses_grad else 1 for call in calls)


def _remaining_items(iterator: Any) -> int | None:
    """None if only running it would tell."""
    if type(iterator) in SEQUENCE_ITERATORS:
        return operator.length_hint(iterator)
    if type(iterator) not in (enumerate, zip):
        return protocols.unread_items(iterator)
    known = [count for count in map(_remaining_items, iterator.__reduce__()[1]) if count is not None]
    return min(known, default=None)
