"""Turns a list of instructions with labels into a code object, for CPython 3.11 to 3.13."""

import dis
import itertools
import opcode
import sys
import types
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

#: Stands for JUMP_FORWARD or its backward twin, whichever reaches the label. Neither runs signal handlers.
JUMP = "JUMP"
_NO_LOCATION, _FULL_LOCATION = 15, 14  # two of the kinds of row in a line table
_LONGEST_ROW = 8  # in code units


class Catch(NamedTuple):
    """Where the exceptions of an instruction go."""

    label: Hashable
    depth: int
    pushes_offset: bool = False


@dataclass
class _Instruction:
    """One instruction that is yet to be encoded."""

    name: str
    argument: int
    label: Hashable  # that it jumps to, or None
    positions: dis.Positions | None
    catch: Catch | None

    @property
    def prefixes(self) -> int:
        return max(self.argument.bit_length() - 1, 0) // 8

    @property
    def caches(self) -> int:
        """How many empty code units CPython wants after it."""
        counts = opcode._inline_cache_entries  # type: ignore[attr-defined]
        return int(counts.get(self.name, 0) if sys.version_info >= (3, 13) else counts[dis.opmap[self.name]])

    @property
    def units(self) -> int:
        return self.prefixes + 1 + self.caches

    def encoded(self) -> bytes:
        *high, low = self.argument.to_bytes(self.prefixes + 1)
        prefixes = b"".join(bytes((dis.EXTENDED_ARG, each)) for each in high)
        return prefixes + bytes((dis.opmap[self.name], low)) + bytes(2 * self.caches)


class Assembler:
    """Collects the instructions of a variant of the code `like`. Each gets the present `positions` and `catch`."""

    def __init__(self, like: types.CodeType) -> None:
        self.positions: dis.Positions | None = None
        self.catch: Catch | None = None
        self._like = like
        self._constants = list(like.co_consts)
        self._constant_numbers: dict[int, int] = {}
        self._instructions: list[_Instruction] = []
        self._labels: dict[Hashable, int] = {}

    def emit(self, name: str, argument: int = 0) -> None:
        self._instructions.append(_Instruction(name, argument, None, self.positions, self.catch))

    def jump(self, name: str, label: Hashable) -> None:
        self._instructions.append(_Instruction(name, 0, label, self.positions, self.catch))

    def label(self, label: Hashable) -> None:
        self._labels[label] = len(self._instructions)

    def load(self, constant: Any) -> None:
        """The collector does not look into code objects, so `constant` must not lead back to this one."""
        if id(constant) not in self._constant_numbers:
            self._constant_numbers[id(constant)] = len(self._constants)
            self._constants.append(constant)
        self.emit("LOAD_CONST", self._constant_numbers[id(constant)])

    def code(self, **changes: Any) -> types.CodeType:
        starts = self._resolve_jumps()
        return self._like.replace(
            co_code=b"".join(each.encoded() for each in self._instructions),
            co_consts=tuple(self._constants),
            co_linetable=bytes(self._line_table()),
            co_exceptiontable=bytes(self._exception_table(starts)),
            **changes,
        )

    def _resolve_jumps(self) -> list[int]:
        """Give each jump its distance, and return where each instruction starts, in code units."""
        jumps = [(at, each) for at, each in enumerate(self._instructions) if each.label is not None]
        for at, each in jumps:
            if each.name == JUMP:
                each.name = "JUMP_FORWARD" if self._labels[each.label] > at else "JUMP_BACKWARD_NO_INTERRUPT"
        starts: list[int] = []
        # A longer jump may need a prefix, which makes other jumps longer.
        while starts != (starts := [0, *itertools.accumulate(each.units for each in self._instructions)]):
            for at, each in jumps:
                each.argument = abs(starts[self._labels[each.label]] - starts[at + 1])
        return starts

    def _line_table(self) -> Iterator[int]:
        """In the format of CPython's Objects/locations.md."""
        line = self._like.co_firstlineno
        for instruction in self._instructions:
            positions = instruction.positions
            for done in range(0, instruction.units, _LONGEST_ROW):
                length = min(instruction.units - done, _LONGEST_ROW)
                if positions is None or positions.lineno is None:
                    yield 128 | _NO_LOCATION << 3 | length - 1
                    continue
                yield 128 | _FULL_LOCATION << 3 | length - 1
                step, line = positions.lineno - line, positions.lineno
                columns = (0 if each is None else each + 1 for each in positions[2:])
                for number in (2 * abs(step) + (step < 0), (positions.end_lineno or line) - line, *columns):
                    yield from _with_continuation_bits(_groups_of_six_bits(number))

    def _exception_table(self, starts: list[int]) -> Iterator[int]:
        """In the format of CPython's Objects/exception_handling_notes.txt."""
        for catch, run in itertools.groupby(enumerate(self._instructions), lambda pair: pair[1].catch):
            if catch is None:
                continue
            places = [at for at, _ in run]
            start, end = starts[places[0]], starts[places[-1] + 1]
            numbers = start, end - start, starts[self._labels[catch.label]], 2 * catch.depth + catch.pushes_offset
            row = [byte for each in numbers for byte in _with_continuation_bits(_groups_of_six_bits(each)[::-1])]
            yield from (128 | row[0], *row[1:])


def _groups_of_six_bits(number: int) -> list[int]:
    """The lowest comes first."""
    return [number >> shift & 63 for shift in range(0, max(number.bit_length(), 1), 6)]


def _with_continuation_bits(groups: list[int]) -> list[int]:
    return [*(64 | each for each in groups[:-1]), groups[-1]]
