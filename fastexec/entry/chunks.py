"""Runs a rolled loop with a small body in chunks of several trips, which share one call and one autograd node.

The chunks' cache stands in front of the body's segment. A trip that no chunk fits, such as one of the last, goes on to
that segment, and so does one at which a chunk has taken a wrong branch or has raised.
"""

import dataclasses
import functools
import weakref
from typing import Any

from fastexec import interrupts
from fastexec.bytecode.flow import RETURNS
from fastexec.compat import thunder_core as core
from fastexec.entry import native
from fastexec.entry.counters import Counters
from fastexec.entry.entries import Entry, fallback_entry
from fastexec.entry.jitted import Jitted
from fastexec.entry.miss import MISS
from fastexec.entry.pipeline import Pipeline
from fastexec.entry.stats import Stats
from fastexec.frontend.python.call import ExitRules, Failed, Traced
from fastexec.frontend.python.chunks import Chunk, LoopEnds, upcoming
from fastexec.frontend.python.exits import CodePoint
from fastexec.frontend.python.loops import work_of
from fastexec.graph.calls import facts_of
from fastexec.graph.differentiation import is_backward_pass
from fastexec.guards.sources import Fetch
from fastexec.progress import AMPLE_STACK, compiling, stack_bytes

#: A chunk has up to this many operations and trips. Fewer trips than the least would gain too little.
_MOST_OPERATIONS, MOST_TRIPS, _LEAST_TRIPS = 400, 16, 4
#: The first chunk is traced after this many single trips. Reviews then come a prime apart, to see all phases.
TRIPS_BEFORE_CHUNKS, TRIPS_BETWEEN_REVIEWS = 128, 61
_MOST_TRACES = 6


def chunk_for(start: CodePoint, trip: Traced, pipeline: Pipeline) -> Chunk | None:
    """The chunk that is worth trying for a loop's body, given the trace of one trip."""
    assert trip.departure is not None
    loop, end, body = start.flow.loop_around(start.offset), trip.departure.place.offset, core.body_of(trip.trace)
    if loop is None or end not in loop or not body or pipeline.is_shared or any(facts_of(each).opaque for each in body):
        return None
    if start.flow.operations[end].name in (*RETURNS, "YIELD_VALUE"):
        return None
    # A node for several trips adds up a weight's gradient in another order than eager does.
    keeps_graph = any(facts_of(each).uses_grad for each in body) and not any(map(is_backward_pass, body))
    if keeps_graph and not pipeline.settings.executor.compiles:
        return None
    trips = min(_MOST_OPERATIONS // work_of(body), MOST_TRIPS)
    return Chunk(loop, end, trips) if trips >= _LEAST_TRIPS else None


class Chunks(Jitted):
    """The cache of one loop's chunks. It traces only at its reviews, and a failure there costs the user nothing."""

    def __init__(self, segment: Jitted, start: CodePoint, chunk: Chunk, callables: list[Any], place: int) -> None:
        """The split function calls `callables[place]` at the segment's resume point. This takes that place."""
        single_trip = callables[place]
        super().__init__(
            segment.pipeline,
            Stats.new(),
            segment.splitter,
            start=start,
            slow_path=single_trip,
            name=f"{segment.name}, {chunk.trips} trips at a time",
            definition=start.flow.location(start.offset),
        )
        self.maker.counters = segment.maker.counters
        self._chunk, self._callables, self._place = chunk, callables, place
        self._reviews = self._calls_at_review = 0
        self._traces_left = _MOST_TRACES
        fetch, review = Fetch((), {}), functools.partial(_review, weakref.ref(self))
        count = Counters().new_fallback_cell()  # of no account, since a single trip is no fallback
        self._add(self.table, fallback_entry([], (), fetch, count, single_trip, self.maker.native, review), fetch)
        callables[place] = self.new_front()

    def unusual(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._slow_path(*args)

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any = MISS) -> Any:
        return self._slow_path(*args)

    def exit_rules(self) -> ExitRules:
        return dataclasses.replace(super().exit_rules(), accepts=lambda failed: False, chunk=self._chunk)

    def retire(self) -> None:
        """From now on each trip goes straight to the segment."""
        self._callables[self._place] = self._slow_path

    def review(self, args: tuple[Any, ...]) -> int:
        """Called now and then with a trip that no chunk fits. Returns how many such are to pass until the next time."""
        self._reviews += 1
        if self._reviews == 1:
            return TRIPS_BEFORE_CHUNKS
        calls = sum(entry.calls for entry in self.table.entries)
        trips_in_chunks, self._calls_at_review = (calls - self._calls_at_review) * self._chunk.trips, calls
        newest_is_used = not self.table.entries or self.table.entries[-1].calls > 1
        if trips_in_chunks < 2 * TRIPS_BETWEEN_REVIEWS and self._traces_left and newest_is_used:
            self._traces_left -= 1
            self._trace_chunk(args)
        elif trips_in_chunks < TRIPS_BETWEEN_REVIEWS // 2:
            self.retire()
        return TRIPS_BETWEEN_REVIEWS

    def _has_enough_items(self, args: tuple[Any, ...]) -> bool:
        """Whether a `for` loop is seen to go on for a whole chunk. The arguments start with the frame's stack."""
        assert isinstance(self._start, CodePoint)
        flow, head, count = self._start.flow, self._chunk.loop.start, self._chunk.trips - 1
        if flow.operations[head].name != "FOR_ITER":
            return True
        try:
            return len(upcoming(args[flow.depths[head] - 1], count)) == count
        except TypeError:
            return False

    def _trace_chunk(self, args: tuple[Any, ...]) -> None:
        if stack_bytes() < AMPLE_STACK or not self._has_enough_items(args):
            return
        with compiling(self.name), interrupts.held():
            outcome = native.from_depth_zero(functools.partial(self._trace, self.table, None, (), args, {})).outcome
            self.stats.miss_reasons.clear()  # no call has waited for a reason that the user could change
            if isinstance(outcome, Entry) and outcome.report and outcome.report.built.copies_inputs:
                self.table.remove({outcome})
                self._traces_left = 0
            if isinstance(outcome, Failed) and not isinstance(outcome.error, LoopEnds):
                self._traces_left = 0


def _review(chunks: weakref.ref[Chunks], args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    owner = chunks()
    return owner.review(args) if owner else 0
