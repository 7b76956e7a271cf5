"""What an entry may return in place of a result."""

from collections.abc import Callable
from typing import Any

#: Takes `args` and `kwargs`, and returns the result or a Miss.
Serve = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Miss:
    """Nothing has changed. `known` has the first outcomes that the branches on data take in this call."""

    __slots__ = ("known",)

    def __init__(self, assumed: tuple[Any, ...] = (), mismatch: tuple[Any, ...] = (0,)) -> None:
        """`mismatch` has the arguments of the Mismatch that a trace with the decisions `assumed` raised."""
        self.known = assumed[: mismatch[0]] + mismatch[1:]


#: A guard has failed.
MISS = Miss()


class Handover(tuple[Any, Any]):
    """A rewritten function and the list that holds its state, which take the call on from an exit.

    The hot function makes that call, so that no frame of ours stands between the user's.
    """

    __slots__ = ()
