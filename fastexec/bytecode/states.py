"""The states by which a segment or a Repeat hands a call to a rewritten function.

A *state* is a tuple: an Exit, the values of the slots that it stores, and the stack from the top down.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

#: Stands for the value of a variable that has none.
UNBOUND: Any = object()


@dataclass(frozen=True, eq=False)
class Exit:
    """Where a segment hands a call to Python, and which variables it has changed by then."""

    offset: int
    stored: tuple[int, ...] = ()
    deleted: tuple[int, ...] = ()
    #: Whether the segment at this offset has declined the call. Python then runs on up to the next resume point.
    skips_segment: bool = False


@functools.cache
def exit_to(
    offset: int, stored: tuple[int, ...] = (), deleted: tuple[int, ...] = (), skips_segment: bool = False
) -> Exit:
    """The one Exit with these fields. Rewritten code compares exits by identity, and has one stub for each."""
    return Exit(offset, stored, deleted, skips_segment)


@dataclass(frozen=True, eq=False)
class Stop(Exit):
    """Where a Repeat hands a loop back. Its state has one more value on the stack: an error to raise there, or None."""

    resumes: bool = False  # whether a segment at this offset is to get the call


@functools.cache
def stop_at(offset: int, stored: tuple[int, ...], resumes: bool) -> Stop:
    return Stop(offset, stored, resumes=resumes)


class Moved(NamedTuple):
    """A whole frame, which has met an exit that is newer than its code. A newer function takes it as its state."""

    exit: Any  # always MOVE
    state: tuple[Any, ...]
    slots: tuple[Any, ...]


MOVE = Exit(-1)


def state_of(exit: Any, stored: Sequence[Any], stack: Sequence[Any]) -> tuple[Any, ...]:
    return exit, *stored, *reversed(stack)
