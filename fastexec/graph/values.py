"""What the operations of a graph read and write: strided windows on buffers. A view is no operation, only a window."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import sympy
import torch

#: An int, or a sympy expression of the sizes that differ between calls. Two are `==` only if they are always equal.
#: Where a recorded value has an expression as a size, that is at least 2 on every call.
Size = Any


def is_static(*sizes: Size) -> bool:
    return all(type(size) is int for size in sizes)


def simplified(size: Size) -> Size:
    """The one form of a computed size, in which equal polynomials are `==`."""
    return size if type(size) is int else _expanded(size)


@functools.lru_cache(maxsize=4096)
def _expanded(size: sympy.Expr) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def contiguous_strides(sizes: Sequence[Size]) -> tuple[Size, ...]:
    strides, step = [], 1
    for size in reversed(sizes):
        strides.append(step)
        step = simplified(step * (size or 1))
    return tuple(reversed(strides))


@dataclass(eq=False, slots=True)
class Buffer:
    """A piece of memory. Buffers are disjoint, except that inputs which nothing writes to may overlap."""

    nbytes: Size
    device: torch.device
    constant: torch.Tensor | None = None  # what it holds, if that is part of the graph


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor. Its strides and its offset count elements."""

    buffer: Buffer
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    #: torch conjugates and negates lazily: such a view shares the memory, and operators apply the change as they read.
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def fresh(cls, sizes: Sequence[Size], dtype: torch.dtype, device: torch.device | None = None) -> Self:
        """A contiguous value that has a buffer to itself."""
        buffer = Buffer(simplified(math.prod(sizes) * dtype.itemsize), device or torch.device("cpu"))
        return cls(buffer, dtype, tuple(sizes), contiguous_strides(sizes))

    @property
    def device(self) -> torch.device:
        return self.buffer.device

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def numel(self) -> Size:
        return simplified(math.prod(self.sizes))

    @property
    def is_static(self) -> bool:
        return is_static(self.offset, *self.sizes, *self.strides)

    @property
    def is_lazy(self) -> bool:
        return self.is_conj or self.is_neg

    @property
    def is_contiguous(self) -> bool:
        wanted = contiguous_strides(self.sizes)
        return all(n == 1 or have == want for n, have, want in zip(self.sizes, self.strides, wanted, strict=True))

    @property
    def repeats_elements(self) -> bool:
        """Whether it is expanded, so that torch refuses to write to it."""
        return any(stride == 0 and size not in (0, 1) for size, stride in zip(self.sizes, self.strides, strict=True))

    @property
    def is_whole(self) -> bool:
        """Whether it covers its buffer exactly once."""
        return simplified(self.numel * self.dtype.itemsize) == self.buffer.nbytes and not self.repeats_elements

    @property
    def span(self) -> tuple[Size, Size]:
        """The first byte of its buffer that it covers, and the one after the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        count = 0 if 0 in self.sizes else last + 1
        return simplified(self.offset * self.dtype.itemsize), simplified((self.offset + count) * self.dtype.itemsize)

    def window(self, sizes: Sequence[Size], strides: Sequence[Size], skip: Size = 0) -> "Value":
        """Another view of the same buffer, which starts `skip` elements after this one."""
        offset = simplified(self.offset + skip)
        return Value(self.buffer, self.dtype, tuple(sizes), tuple(strides), offset, self.is_conj, self.is_neg)

    def expanded(self, sizes: Sequence[Size]) -> "Value":
        """Broadcast to `sizes`, which the caller knows to be possible."""
        kept = [0 if size == 1 else stride for size, stride in zip(self.sizes, self.strides, strict=True)]
        return self if tuple(sizes) == self.sizes else self.window(sizes, [0] * (len(sizes) - self.ndim) + kept)

    def permuted(self, order: Sequence[int]) -> "Value":
        return self.window([self.sizes[dim] for dim in order], [self.strides[dim] for dim in order])

    def squeezed(self) -> "Value":
        """Without its dimensions of size 1."""
        return self.permuted([dim for dim, size in enumerate(self.sizes) if size != 1]) if 1 in self.sizes else self

    def narrowed(self, dim: int, start: Size, length: Size) -> "Value":
        sizes = list(self.sizes)
        sizes[dim] = length
        return self.window(sizes, self.strides, start * self.strides[dim])

    def on(self, buffer: Buffer) -> Self:
        return replace(self, buffer=buffer)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=self.device)


@dataclass(frozen=True, slots=True)
class Number(Value):
    """A Python float, int or bool that is known only when the graph runs. It is stored as a 0-dim value."""

    size: Size | None = None  # what it equals, if it is a size

    @classmethod
    def of_size(cls, size: Size) -> Self:
        return replace(cls.fresh((), torch.int64), size=size)


NUMBER_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool}


def may_overlap(first: Value, second: Value) -> bool:
    if first.buffer is not second.buffer:
        return False
    (start, end), (other_start, other_end) = first.span, second.span
    gaps = simplified(other_start - end), simplified(start - other_end)
    return not any(type(gap) is int and gap >= 0 for gap in gaps)
