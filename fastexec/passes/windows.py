"""Other views of a rule's operands, as kernels want them."""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import torch

from fastexec.graph.values import Size, Value, is_static, simplified
from fastexec.passes.select import Emitter
from fastexec.passes.table import require

aten = torch.ops.aten


def axis(dim: int, ndim: int) -> int:
    """`dim` counted from the front. A tensor with no dimensions takes 0 and -1."""
    ndim = max(ndim, 1)
    require(type(dim) is int and -ndim <= dim < ndim)
    return dim % ndim


def axes(dims: int | Sequence[int] | None, ndim: int) -> list[int]:
    """The dimensions that a reduction names, in order. Naming none means all."""
    named = [dims] if isinstance(dims, int) else dims or range(ndim)
    found = sorted({axis(dim, ndim) for dim in named})
    require(len(found) == len(named))
    return found if ndim else []


def may_be_within(x: Value, count: int) -> bool:
    """For a rule that ATen beats on more elements than that."""
    return not is_static(x.numel) or x.numel <= count


def broadcast_sizes(*values: Value) -> tuple[Size, ...]:
    sizes = []
    for dim in range(-max(each.ndim for each in values), 0):
        found = {each.sizes[dim] for each in values if each.ndim >= -dim} - {1}
        require(len(found) <= 1)
        sizes.append(found.pop() if found else 1)
    return tuple(sizes)


def unsqueezed(value: Value, *dims: int) -> Value:
    sizes, strides = list(value.sizes), list(value.strides)
    for dim in sorted(dims):
        sizes.insert(dim, 1)
        strides.insert(dim, 0)
    return value.window(sizes, strides)


def kept(out: Value, x: Value, dims: Collection[int]) -> Value:
    """The result of reducing `x`, as it is with keepdim."""
    out = out if out.ndim == x.ndim else unsqueezed(out, *dims)
    require(out.sizes == tuple(1 if dim in dims else size for dim, size in enumerate(x.sizes)))
    return out


def count_of(x: Value, dims: Collection[int]) -> Size:
    return simplified(math.prod(x.sizes[dim] for dim in dims))


def as_lines(x: Value, dims: Sequence[int], emit: Emitter | None = None) -> Value:
    """`dims` as one last dimension. Where that is no view, it is a copy if `emit` is given, and else declined."""
    dims = dims if x.ndim else ()
    others = [dim for dim in range(x.ndim) if dim not in dims]
    long = [dim for dim in dims if x.sizes[dim] != 1]
    require(0 not in x.sizes)
    if any(x.strides[a] != simplified(x.strides[b] * x.sizes[b]) for a, b in pairwise(long)):
        require(emit)
        assert emit is not None
        moved = x.permuted([*others, *dims])
        return as_lines(copy(emit, Value.fresh(moved.sizes, x.dtype), moved), range(len(others), x.ndim))
    outer = x.permuted(others)
    return x.window([*outer.sizes, count_of(x, dims)], [*outer.strides, x.strides[long[-1]] if long else 1])


def copy(emit: Emitter, out: Value, source: Any) -> Value:
    """Writes a tensor, which is broadcast and converted, or a Python number."""
    emit.aten(aten.copy_.default if isinstance(source, Value) else aten.fill_.Scalar, out, out, source)
    return out


def converted(emit: Emitter, x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype is dtype else copy(emit, Value.fresh(x.sizes, dtype), x)


def has_channels_last(image: Value) -> bool:
    """Whether the channels of each pixel are adjacent."""
    return image.sizes[1] == 1 or image.strides[1] == 1


def left_out(operands: Sequence[Value | None]) -> int:
    """A bit for each operand that is not there."""
    return sum(1 << place for place, each in enumerate(operands) if each is None)


def on_lines(
    emit: Emitter, name: str, writes: Sequence[Value | None], reads: Sequence[Value | None], parameter: float = 0.0
) -> None:
    """A kernel of lines.h."""
    given = [[each for each in part if each is not None] for part in (writes, reads)]
    emit.kernel(name, given[0], given[1], [left_out([*writes, *reads])], [parameter])


def results_of(emit: Emitter) -> list[Value]:
    return [each for each in emit.call.results if each is not None]
