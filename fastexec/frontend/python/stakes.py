"""Sees to it that an error loses none of the Python writes and handlers that eager would have reached by then.

A trace replays its writes last, and has no `finally` blocks. So a call that may raise while one of those is *at stake*
must be undone with all before it, for Python to start again. Where that cannot be done, the trace ends before the call.
If it can end right after the writes, and the next one go on from there, that is a *cut*, and needs no host call.
"""

import bisect
import functools
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fastexec.bytecode.flow import flow_of
from fastexec.compat import interpreter
from fastexec.errors import Untraceable
from fastexec.frontend.python.authors import TORCH_AND_THUNDER
from fastexec.graph import branches, restarts
from fastexec.graph.calls import facts_of
from fastexec.graph.paths import Obstacle

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

_REMEDY = "make that write later or outside the function, or leave out strict=True"


class NeedsEarlierWrites(Untraceable):
    """A call has to find the Python writes before it made, or the handlers around it in place."""


class Stake(NamedTuple):
    """What an error would lose, from one call of the trace on."""

    position: int
    effects: int  # how many writes
    has_handler: bool

    @property
    def is_empty(self) -> bool:
        return not (self.effects or self.has_handler)


class Stakes:
    """Owned by a Tracer, which has it `note` the state before each call that it records."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer = tracer
        self._changes = [Stake(0, 0, False)]
        #: Whether a torch call was made in a function of the user's with a `try` or `with`, and one that may catch.
        self.has_handlers = self.catches_errors = False
        #: For each call in turn, the ids of the frames that have a handler around it.
        self.handling: list[int] = []
        self._handled_places: set[tuple[types.CodeType, int]] = set()
        #: Set where NeedsEarlierWrites is raised.
        self.unmet: Stake | None = None

    def note(self) -> None:
        tracer, has_handler = self._tracer, False
        for frame in (*interpreter.frames(), *tracer.suspended.values()):
            if frame.code.co_filename.startswith(TORCH_AND_THUNDER) or not interpreter.has_handlers(frame.code):
                continue
            self.has_handlers = True
            exit_methods = interpreter.open_context_managers(frame)
            users = [each for each in exit_methods if not each.co_filename.startswith(TORCH_AND_THUNDER)]
            self.catches_errors |= any(map(_may_return_true, users))
            if users or flow_of(frame.code).is_inside_try(frame.inst.offset):
                has_handler = True
                self.handling.append(id(frame))
            if (place := (frame.code, frame.inst.offset)) not in self._handled_places:
                self._handled_places.add(place)
                self.catches_errors |= interpreter.is_inside_except_scope(frame)
        stake = Stake(len(tracer.recorder.body), len(tracer.writes.effects), has_handler)
        while self._changes and self._changes[-1].position >= stake.position:
            self._changes.pop()
        if not self._changes or self._changes[-1][1:] != stake[1:]:
            self._changes.append(stake)

    def _at(self, position: int) -> Stake:
        place = bisect.bisect_right(self._changes, position, key=lambda each: each.position)
        return self._changes[place - 1]._replace(position=position)

    def demand_writes(self, cause: str) -> NeedsEarlierWrites:
        """The failure to raise if the call that is about to be made must find the writes so far made."""
        self.unmet = Stake(len(self._tracer.recorder.body), len(self._tracer.writes.effects), False)
        return NeedsEarlierWrites(cause, _REMEDY)

    def require_none_lost(self, risks: Sequence[int], obstacle: Obstacle) -> None:
        """Raise unless nothing is at stake at those of the `risks` that cannot be undone."""
        stakes = (self._at(each) for each in risks if each >= obstacle.position)
        if (stake := next((each for each in stakes if not each.is_empty), None)) is not None:
            self.unmet, self._tracer.location = stake, self._location_of(stake) or self._tracer.location
            lost = "a `try` or `with` block" if stake.has_handler else "a write to a Python object"
            raise NeedsEarlierWrites(f"{lost} comes before a call that cannot start again {obstacle.where}", _REMEDY)

    def _location_of(self, stake: Stake) -> tuple[str, int] | None:
        return facts_of(self._tracer.recorder.body[stake.position]).location

    def positions_at_stake(self, positions: Sequence[int]) -> list[int]:
        return [each for each in positions if not self._at(each).is_empty]

    def costly_copies(self, risks: Sequence[int]) -> Obstacle | None:
        """From where on Python would copy too much in each call, in order to be able to undo the writes."""
        recorder = self._tracer.recorder
        end = max(self.positions_at_stake(risks), default=-1) + 1
        if self._tracer.language.native and restarts.is_one_program(recorder.body, end):
            return None
        position = restarts.end_of_cheap_copies(recorder.body[:end], recorder.memory.inputs)
        return None if position is None else Obstacle(position, "after lean code has written to many or large tensors")

    def marks(self) -> list[int]:
        """The positions of the calls that change something outside the trace."""
        body, inputs = self._tracer.recorder.body, self._tracer.recorder.memory.inputs
        draws = {at for at, facts in enumerate(map(facts_of, body)) if facts.random or facts.opaque}
        return [at for at, bsym in enumerate(body) if at in draws or branches.written_by([bsym]) & inputs]


_may_return_true = functools.lru_cache(maxsize=256)(interpreter.may_return_true)
