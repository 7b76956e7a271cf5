"""Arithmetic that emits its steps, for decompositions that mix shapes and reductions, as a `Formula` cannot."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.graph.values import Number, Value
from fastexec.passes.select import Emitter
from fastexec.passes.table import HALVES
from fastexec.passes.windows import broadcast_sizes, converted, copy, kept


@dataclass(frozen=True)
class Quantity:
    """A floating tensor. The other operand of an operator may also be a number, a size, or a `Value`."""

    emit: Emitter
    value: Value

    @classmethod
    def of(cls, emit: Emitter, value: Value) -> "Quantity":
        """The 16-bit formats are computed in float32."""
        return cls(emit, converted(emit, value, torch.float32 if value.dtype in HALVES else value.dtype))

    def _operand(self, other: Any) -> Any:
        if isinstance(other, Quantity):
            return other.value
        if isinstance(other, Value) and not isinstance(other, Number):
            return converted(self.emit, other, self.value.dtype)
        return self.emit.scalar(other, self.value.dtype, checked=False)

    def _step(self, name: str, *operands: Any) -> "Quantity":
        given = [self._operand(each) for each in operands]
        sizes = broadcast_sizes(*(each for each in given if isinstance(each, Value)))
        return Quantity(self.emit, self.emit.step(name, Value.fresh(sizes, self.value.dtype), *given))

    def __add__(self, other: Any) -> "Quantity":
        return self._step("add", self, other)

    def __sub__(self, other: Any) -> "Quantity":
        return self._step("sub", self, other)

    def __rsub__(self, other: Any) -> "Quantity":
        return self._step("sub", other, self)

    def __mul__(self, other: Any) -> "Quantity":
        """None, for a weight that is not there, counts as 1."""
        return self if other is None else self._step("mul", self, other)

    def __truediv__(self, other: Any) -> "Quantity":
        return self._step("div", self, other)

    def __neg__(self) -> "Quantity":
        return self._step("neg", self)

    def __abs__(self) -> "Quantity":
        return self._step("abs", self)

    def apply(self, op: Any, *args: Any, dtype: torch.dtype | None = None) -> "Quantity":
        """An elementwise operator."""
        out = Value.fresh(self.value.sizes, dtype or self.value.dtype)
        self.emit.aten(op, out, self.value, *args)
        return Quantity(self.emit, out)

    def reduced(self, kernel: str, dims: Collection[int], out: Value | None = None) -> "Quantity":
        """By a kernel of reduce.cpp, with keepdim."""
        sizes = [1 if dim in dims else size for dim, size in enumerate(self.value.sizes)]
        out = kept(out or Value.fresh(sizes, self.value.dtype), self.value, dims)
        self.emit.kernel(kernel, [out], [self.value])
        return Quantity(self.emit, out)

    def into(self, out: Value | None) -> None:
        if out is not None:
            copy(self.emit, out, self.value)
