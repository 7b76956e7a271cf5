"""Where entries count their calls, and note which of them has served last."""

import functools
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastexec.frontend.python.exits import Departure
    from fastexec.thunder.build import Built


@dataclass(eq=False)
class Report:
    """What one entry is made of, for `explain` and Thunder's tools. Counters point to it, so it must not point back."""

    #: For an entry from disk it imports Thunder, so it is called only if someone asks.
    describe: "Callable[[], Built]"
    interpreter_log: list[Any] | None = None
    departure: "Departure | None" = None  # if it ends at an exit

    @functools.cached_property
    def built(self) -> "Built":
        return self.describe()


def new_cell() -> "array[int]":
    """An entry's calls, how many of them it has left to Python after an error, how many it has timed, and their ns."""
    return array("q", [0] * 4)


class Counters:
    """Counts calls in cells, which the entries write, natively or not. Each entry has its own."""

    def __init__(self) -> None:
        #: For the calls that no kept entry counts.
        self.served_cell, self.fallbacks_cell = new_cell(), new_cell()
        self.last_cell: list[Report | None] = [None]
        #: How many of the served calls were misses, which the entry that was made for them has served.
        self.first_calls = 0
        self._served, self._fallbacks = [self.served_cell], [self.fallbacks_cell]

    def new_cell(self, is_kept: bool) -> "array[int]":
        if not is_kept:
            return self.served_cell
        self._served.append(new_cell())
        return self._served[-1]

    def new_fallback_cell(self) -> "array[int]":
        self._fallbacks.append(new_cell())
        return self._fallbacks[-1]

    served = property(lambda self: sum(cell[0] for cell in self._served))
    fallbacks = property(lambda self: sum(cell[0] for cell in self._fallbacks))
    restarts = property(lambda self: sum(cell[1] for cell in self._served))
    last = property(lambda self: self.last_cell[0])
