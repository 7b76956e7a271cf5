"""Numbers from outside that are inputs of a trace."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastexec.graph.scalars import Scalar, TracedNumber, concrete, example_of, is_number
from fastexec.guards import records
from fastexec.guards.sources import Call, Fixed, Source

if TYPE_CHECKING:
    from fastexec.frontend.python.reads import Reads

#: The guards compute a number by up to this many steps. The program takes over the rest.
_LONGEST_DERIVATION = 200
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


class VaryingNumber(Scalar):
    """A number from outside that has changed too often to compile for each value. The entry computes it."""

    def __init__(self, reads: "Reads", source: Source, example: Any, steps: int = 0) -> None:
        self._reads, self.source, self.example = reads, source, example
        self.steps = steps  # that fetching it takes
        reads.add(records.TypeIs(source, type(example)))

    def concrete(self) -> Any:
        self._reads.add(records.Equals(self.source, self.example))
        return self.example

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        other = next((each for each in operands if isinstance(each, Scalar) and type(each) is not VaryingNumber), None)
        return self.compute_any(function, *operands) if other is None else other.compute(function, *operands)

    def compute_any(self, function: Callable[..., Any], *operands: Any) -> Any:
        if other := [each for each in operands if isinstance(each, TracedNumber)]:
            return other[0].compute_any(function, *operands)
        steps = 1 + sum(each.steps for each in operands if isinstance(each, VaryingNumber))
        if steps > _LONGEST_DERIVATION and function in _ARITHMETIC:  # the trace takes it over
            return TracedNumber(self._reads.recorder, self.example).compute(function, *operands)
        try:
            example = function(*map(example_of, operands)) if steps <= 2 * _LONGEST_DERIVATION + 20 else None
        except (ArithmeticError, ValueError):
            example = None
        if not is_number(example):
            return function(*map(concrete, operands))
        sources = [each.source if isinstance(each, VaryingNumber) else Fixed(each, repr(each)) for each in operands]
        return self._reads.varying(Call(function, *sources), example, steps)

    def compare(self, function: Callable[..., Any], *operands: Any) -> Any:
        result = self.compute(function, *operands)
        return result.concrete() if isinstance(result, VaryingNumber) else result
