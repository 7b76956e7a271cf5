"""The code of a Repeat, which runtime/repeat.h runs.

A rolled loop goes round between Python and its segments. A Repeat makes the same round in C++, from the entries that
those segments have already. So it needs no trace of its own, and paths through the body add up instead of multiplying.

Its *registers* start with the frame's slots and stack. A *station* is a resume point or one of Python's operations, and
has *paths* that lead to other stations. A path starts with operations that may fail and change nothing, so it is taken
whole or not at all. Where no path fits, the Repeat *stops*: it hands the frame to Python, which goes on from there.

Most guards are on *steady* values, which the loop does not change. So an entry's path is *armed* once in each call of
the Repeat, by all of the entry's guards. After that it tests only the other values.
"""

import enum
from array import array
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastexec.bytecode.flow import Flow
from fastexec.bytecode.states import Stop
from fastexec.guards.records import exactly
from fastexec.guards.sources import BROKEN_PATH


class Unfit(Exception):
    """A Repeat cannot take this path. The message says why."""


class Op(enum.IntEnum):
    """In the order of runtime/repeat_code.h."""

    MOVE = 0
    CALL = enum.auto()  # of `object`, which changes nothing
    COMPUTE = enum.auto()  # the same for the arithmetic that `setting` names, which as a rule needs no Python
    SUBSCRIPT = enum.auto()  # the same, if the operands are such that no Python code runs
    ITEM = enum.auto()  # the same, of a tensor, by any index
    GRAD = enum.auto()
    DETACH = enum.auto()
    REQUIRE_GRAD = enum.auto()
    SPEND = enum.auto()  # as `spent` does, whose message is `object`
    TUPLE = enum.auto()
    LIST = enum.auto()
    UNPACK = enum.auto()  # the first operand into the others
    NEXT = enum.auto()  # of an iterator that `object` approves of
    RUN = enum.auto()  # the body with the number `setting`
    APPEND = enum.auto()
    WRITE = enum.auto()  # calls `object`. With `setting`, its first operand is from outside
    SET_GRAD = enum.auto()  # the same, where `object` is `setattr` and the name is "grad"
    TYPE_IS = enum.auto()
    IS = enum.auto()
    IS_NOT = enum.auto()
    EQUALS = enum.auto()  # `object` decides unless they are numbers or one object
    IS_NUMBER = enum.auto()
    TRUTH_IS = enum.auto()
    TENSOR_IS = enum.auto()  # as it was when the path was armed, with its type
    DISTINCT = enum.auto()  # each of the first `setting` operands is none of the others


class Operation(NamedTuple):
    """One step of a path. Its operands and `out` are registers."""

    op: Op
    operands: tuple[int, ...] = ()
    out: int = 0
    object: Any = None
    setting: int | str = 0
    harmless_errors: tuple[type[Exception], ...] = BROKEN_PATH  # after which the path is merely not taken


class Body(NamedTuple):
    """A program that a path runs."""

    program: Any  # as the runtime has loaded it
    counted: Any  # the program whose calls it adds to, or None
    operands: tuple[int, ...]  # the registers of its inputs, then of its outputs
    is_steady: tuple[bool, ...]  # for each input
    otherwise: Callable[..., Sequence[Any]] | None  # gives the same outputs by way of Python
    derivatives: tuple[Any, ...] = ()
    only_saved: tuple[int, ...] = ()  # the outputs that only a backward pass reads, which may get no register
    is_hoisted: bool = False  # whether it runs only once, since all of its inputs are steady


class Path(NamedTuple):
    """The fields after `next` are for the path of an entry."""

    operations: tuple[Operation, ...]
    next: int
    guards: Any = None  # the entry's evaluator
    fetch: Any = None  # an evaluator of the steady values that the path needs
    fetched: tuple[int, ...] = ()  # their registers
    calls: "array[int] | None" = None


class Station(NamedTuple):
    paths: tuple[Path, ...]
    is_segment: bool
    arguments: tuple[int, ...]  # the registers that a segment is given
    stop: Stop
    stored: tuple[int, ...]  # the registers of the slots that its stop stores
    stack: tuple[int, ...]


class Constant(NamedTuple):
    register: int
    value: Any


@dataclass(frozen=True)
class Code:
    """It starts at its first station. If it cannot take a single path, it calls `single_trip`."""

    registers: int
    constants: tuple[Constant, ...]
    bodies: tuple[Body, ...]
    stations: tuple[Station, ...]
    single_trip: Callable[..., Any]
    #: How many paths of entries it has taken, how many it has armed, and how many have failed a check.
    counts: "array[int]"


class Registers:
    """Hands out the registers of one Repeat. A slot's register has the slot's number."""

    def __init__(self, flow: Flow) -> None:
        self._slots = len(flow.slot_names)
        #: How many registers stand for the frame.
        self.places = self.count = self._slots + flow.code.co_stacksize + 2
        self._constants: dict[Hashable, Constant] = {}

    @property
    def constants(self) -> tuple[Constant, ...]:
        return tuple(self._constants.values())

    def stack(self, depth: int) -> tuple[int, ...]:
        """Those of a stack of this depth, from the bottom up."""
        return tuple(range(self._slots, self._slots + depth))

    def new(self) -> int:
        self.count += 1
        return self.count - 1

    def constant(self, value: Any) -> int:
        key = exactly(value) if type(value) in (int, float) else id(value)
        if key not in self._constants:
            self._constants[key] = Constant(self.new(), value)
        return self._constants[key].register
