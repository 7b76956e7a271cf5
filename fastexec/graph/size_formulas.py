"""Sizes as formulas of symbols: which symbols a layout has, where their values are found, and what a formula gives."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from fastexec.compat import symbols
from fastexec.errors import Untraceable
from fastexec.graph.values import Number, Size, Value

_OPERATIONS: dict[str | None, Any] = {
    **{"+": operator.add, "*": operator.mul, "//": operator.floordiv, "%": operator.mod},
    **{"max": torch.sym_max, "min": torch.sym_min, "==": operator.eq, "<": operator.lt},
}


def evaluate(formula: Size, values: Mapping[sympy.Symbol, Any]) -> Any:
    """The value of a size or a condition. `values` has an int or a SymInt for each symbol."""
    if isinstance(formula, (int, sympy.Integer)):
        return int(formula)
    if isinstance(formula, sympy.Float):
        return float(formula)
    if formula in values:
        return values[formula]
    kind, operands = symbols.operation_of(formula)
    if kind is not None:
        return functools.reduce(_OPERATIONS[kind], [evaluate(each, values) for each in operands])
    function, operands = symbols.float_operation_of(formula)
    if function is None:
        raise Untraceable(f"a program cannot compute {formula}")
    return function(*[evaluate(each, values) for each in operands])


def size_in(layout: Value | None) -> Size | None:
    """What a number equals, if it is a size."""
    return layout.size if type(layout) is Number else None


def symbols_in(layouts: Iterable[Value | None]) -> set[sympy.Symbol]:
    parts: list[Size] = []
    for each in filter(None, layouts):
        parts += [*each.sizes, *each.strides, each.offset, each.buffer.nbytes, size_in(each)]
    return {symbol for part in parts if isinstance(part, sympy.Basic) for symbol in part.free_symbols}


class Origin(NamedTuple):
    """Where the value of a symbol is found among some inputs."""

    position: int
    kind: str  # "number", "size" or "stride"
    dim: int

    def read(self, inputs: Sequence[Any]) -> int:
        given = inputs[self.position]
        if self.kind == "number":
            return given
        return given.size(self.dim) if self.kind == "size" else given.stride(self.dim)


def origins_of_symbols(inputs: Sequence[Value | None]) -> dict[sympy.Symbol, Origin]:
    """The symbols that can be read off these inputs, since a size, a stride or a number is just that symbol."""
    origins: dict[sympy.Symbol, Origin] = {}
    for at, value in enumerate(inputs):
        parts = {"stride": value.strides, "size": value.sizes, "number": [size_in(value)]} if value else {}
        for kind, sizes in parts.items():
            origins |= {size: Origin(at, kind, dim) for dim, size in enumerate(sizes) if isinstance(size, sympy.Symbol)}
    return origins
