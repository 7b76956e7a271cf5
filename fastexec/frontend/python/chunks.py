"""Traces a chunk: several trips of a loop that Python runs, as one segment."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from fastexec.compat import interpreter
from fastexec.errors import Untraceable
from fastexec.frontend.python.exits import CodePoint, OuterFrame
from fastexec.frontend.python.loops import SEQUENCE_ITERATORS
from fastexec.guards.sources import Call, Fixed

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer


class LoopEnds(Untraceable):
    """No chunk can start at this trip, but one may at another."""


class Chunk(NamedTuple):
    """How far a chunk goes."""

    loop: range  # the offsets of its loop
    end: int  # the offset at which a single trip's segment ends
    trips: int


class ChunkFrame(OuterFrame):
    """Passes the end of each trip but the last. Any other exit means that the loop cannot run in chunks."""

    def __init__(self, tracer: "Tracer", is_known_exit: Callable[[CodePoint], bool], chunk: Chunk) -> None:
        super().__init__(tracer, is_known_exit, lambda guard: False, None)
        self._chunk, self._trips = chunk, 0
        #: The real iterator of a `for` loop, by its place on the stack, while the trace takes its items from a copy.
        self._iterators: dict[int, Any] = {}

    def _must_exit(self, place: CodePoint, frame: interpreter.Frame) -> bool:
        if place.offset not in self._chunk.loop:
            raise LoopEnds("the loop ends within the chunk")
        self._trips += place.offset == self._chunk.end
        if self._trips == self._chunk.trips:
            self._advance_iterators(frame.interpreter_stack)
            return True
        if place.flow.operations[place.offset].name == "FOR_ITER":
            self._look_ahead(frame.interpreter_stack)
        elif place.offset != self._chunk.end and super()._must_exit(place, frame):
            raise Untraceable("Python runs a part of each trip")
        return False

    def _look_ahead(self, stack: list[Any]) -> None:
        reads, iterator, count = self._tracer.reads, stack[-1], self._chunk.trips - 1
        if (source := reads.source_of(iterator)) is None:
            return
        try:
            items = upcoming(iterator, count)
        except TypeError as error:
            raise Untraceable(str(error)) from None
        if len(items) < count or self._iterators:
            raise LoopEnds("the loop ends within the chunk")
        self._iterators[len(stack) - 1] = iterator
        stack[-1] = iter(reads.read(items, Call(upcoming, source, Fixed(count), label="the next items"), True))

    def _advance_iterators(self, stack: list[Any]) -> None:
        writes = self._tracer.writes
        if self._iterators and writes.rearranges_a_list:
            raise Untraceable("it may change the list that it iterates over")
        for place, iterator in self._iterators.items():
            taken, stack[place] = self._chunk.trips - 1 - operator.length_hint(stack[place]), iterator
            for _ in range(taken):
                writes.replay((next, (iterator,)))


def upcoming(iterator: Iterator[Any], count: int) -> tuple[Any, ...]:
    """The next items of an iterator, which stays where it is. Raises TypeError if only running it would tell."""
    return tuple(itertools.islice(_copy_of(iterator, {}), count))


def _copy_of(iterator: Any, copies: dict[int, Iterator[Any]]) -> Iterator[Any]:
    """An iterator that occurs twice, as in `zip(it, it)`, gets one copy."""
    if id(iterator) not in copies:
        copies[id(iterator)] = _new_copy(iterator, copies)
    return copies[id(iterator)]


def _new_copy(iterator: Any, copies: dict[int, Iterator[Any]]) -> Iterator[Any]:
    kind = type(iterator)
    if kind not in SEQUENCE_ITERATORS and kind not in (enumerate, zip):
        raise TypeError(f"the items of a {kind.__name__} cannot be seen ahead")
    make, parts, *state = iterator.__reduce__()
    if kind is enumerate:
        return enumerate(_copy_of(parts[0], copies), parts[1])
    if kind is zip:
        return zip(*(_copy_of(each, copies) for each in parts), strict=False)
    if type(parts[0]) not in (range, tuple, list):
        raise TypeError(f"the items of a {type(parts[0]).__name__} cannot be seen ahead")
    copy = make(*parts)
    if state and state[0] is not None:
        copy.__setstate__(state[0])
    return copy
