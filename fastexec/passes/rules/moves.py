"""Operators that only put elements in other places."""

from collections.abc import Sequence
from typing import Any

import torch

from fastexec.graph.values import Size, Value, is_static, simplified
from fastexec.passes.select import Emitter
from fastexec.passes.table import DTYPES, MOST_DIMENSIONS, require, rule
from fastexec.passes.windows import as_lines, aten, axes, axis, converted, copy, unsqueezed


def _join(emit: Emitter, out: Value, pieces: Sequence[Value], dim: int) -> None:
    require(all(each.ndim == out.ndim and each.narrowed(dim, 0, out.sizes[dim]).sizes == out.sizes for each in pieces))
    require(simplified(sum(each.sizes[dim] for each in pieces)) == out.sizes[dim])
    emit.kernel("cat", [out], [converted(emit, each, out.dtype) for each in pieces if 0 not in each.sizes], [dim])


@rule("cat", dtypes=DTYPES, exact=True)
def cat(emit: Emitter, tensors: Sequence[Value], dim: int) -> None:
    require(emit.out.ndim and 0 not in emit.out.sizes)
    _join(emit, emit.out, [each for each in tensors if each.sizes != (0,)], axis(dim, emit.out.ndim))


@rule("stack", dtypes=DTYPES, exact=True)
def stack(emit: Emitter, tensors: Sequence[Value], dim: int) -> None:
    dim = axis(dim, emit.out.ndim)
    require(0 not in emit.out.sizes)
    _join(emit, emit.out, [unsqueezed(each, dim) for each in tensors], dim)


@rule("flip", dtypes=DTYPES, exact=True)
def flip(emit: Emitter, x: Value, dims: Sequence[int]) -> None:
    emit.kernel("flip", [emit.out], [x], [sum(1 << dim for dim in axes(dims, x.ndim)) if dims else 0], may_decline=True)


@rule("roll", dtypes=DTYPES, exact=True)
def roll(emit: Emitter, x: Value, shifts: Sequence[Size], dims: Sequence[int]) -> None:
    out = emit.out
    require(len(shifts) == (len(dims) or 1) and x.ndim and 0 not in x.sizes)
    if not dims:
        out, x, dims = as_lines(out, range(x.ndim)), as_lines(x, range(x.ndim), emit), [0]
    for turn, (shift, dim) in enumerate(zip(shifts, dims, strict=True), 1):
        dim = axis(dim, x.ndim)
        size = x.sizes[dim]
        require(is_static(shift) and (is_static(size) or abs(shift) <= 1))
        split = -shift % size if is_static(size) else simplified(size - 1) if shift == 1 else -shift
        pieces = [x.narrowed(dim, split, simplified(size - split)), x.narrowed(dim, 0, split)]
        x = out if turn == len(dims) else Value.fresh(x.sizes, x.dtype)
        _join(emit, x, pieces, dim)


@rule("repeat", dtypes=DTYPES, exact=True)
def repeat(emit: Emitter, x: Value, repeats: Sequence[Size]) -> None:
    out = emit.out
    require(len(repeats) == out.ndim >= x.ndim and 0 not in out.sizes)
    x = unsqueezed(x, *range(out.ndim - x.ndim))
    loops = []  # each with its size, and its strides in the result and the input
    for times, size, stride, step in zip(repeats, x.sizes, out.strides, x.strides, strict=True):
        loops += [each for each in ((times, simplified(size * stride), 0), (size, stride, step)) if each[0] != 1]
    require(len(loops) <= MOST_DIMENSIONS)
    sizes, strides, steps = ([loop[part] for loop in loops] for part in range(3))
    copy(emit, out.window(sizes, strides), x.window(sizes, steps))


@rule("constant_pad_nd", dtypes=DTYPES, exact=True)
def constant_pad(emit: Emitter, x: Value, pads: Sequence[Size], filling: Any) -> None:
    inside = out = emit.out
    require(is_static(*pads) and len(pads) % 2 == 0 and len(pads) <= 2 * x.ndim and 0 not in (*x.sizes, *out.sizes))
    for dim, before, after in zip(reversed(range(x.ndim)), pads[::2], pads[1::2], strict=False):
        length = simplified(x.sizes[dim] + min(before, 0) + min(after, 0))
        require(length > 0 if is_static(length) else min(before, 0) + min(after, 0) >= -1)
        x, inside = x.narrowed(dim, max(-before, 0), length), inside.narrowed(dim, max(before, 0), length)
    if any(pad > 0 for pad in pads):
        emit.aten(aten.fill_.Scalar, out, out, filling)
    copy(emit, inside, x)


def _selected(x: Value, dim: int, index: Size) -> Value:
    require(x.ndim)
    dim = axis(dim, x.ndim)
    size = x.sizes[dim]
    limit = size if is_static(size) else 2  # a size that changes between calls is at least that
    require(is_static(index) and -limit <= index < limit)
    row = x.narrowed(dim, index if index >= 0 else size + index, 1)
    return row.permuted([other for other in range(x.ndim) if other != dim])


def _sliced(x: Value, dim: int, start: Size, end: Size, step: Size, length: Size) -> Value:
    """For `length` elements, which its caller got from the same slice."""
    size, strides = x.sizes[dim], list(x.strides)
    require(is_static(step) and step > 0 and all(each is None or is_static(each) for each in (start, end)))
    if is_static(size):
        taken = range(size)[start:end:step]
        first, count = taken.start, len(taken)
    else:
        start, end = start or 0, size if end is None or end >= torch.iinfo(torch.int64).max else end
        require(step == 1 and all(each is size or abs(each) <= 2 for each in (start, end)))
        first, last = (each if each is size or each >= 0 else size + each for each in (start, end))
        count = simplified(last - first)
    require(count == length != 0)
    strides[dim] = simplified(strides[dim] * step)
    return x.window(x.narrowed(dim, 0, length).sizes, strides, first * x.strides[dim])


def _diagonal(x: Value, offset: int, first: int, second: int) -> Value:
    first, second = axis(first, x.ndim), axis(second, x.ndim)
    rows, columns = simplified(x.sizes[first] - max(-offset, 0)), simplified(x.sizes[second] - max(offset, 0))
    require(first != second and (min(rows, columns) > 0 if is_static(rows, columns) else rows == columns))
    rest = x.permuted([dim for dim in range(x.ndim) if dim not in (first, second)])
    length, stride = rows if rows == columns else min(rows, columns), simplified(x.strides[first] + x.strides[second])
    skip = offset * x.strides[second] if offset > 0 else -offset * x.strides[first]
    return x.window([*rest.sizes, length], [*rest.strides, stride], skip)


def _embed(emit: Emitter, around: Value | int, window: Value, source: Value) -> None:
    require(window.sizes == source.sizes and window.dtype is source.dtype)
    if window.numel != emit.out.numel:
        copy(emit, emit.out, around)
    copy(emit, window, source)


@rule("select_backward", dtypes=DTYPES, exact=True)
def select_backward(emit: Emitter, grad: Value, sizes: Any, dim: int, index: Size) -> None:
    _embed(emit, 0, _selected(emit.out, dim, index), grad)


@rule("select_scatter", dtypes=DTYPES, exact=True)
def select_scatter(emit: Emitter, x: Value, source: Value, dim: int, index: Size) -> None:
    require(emit.out.is_whole)
    _embed(emit, x, _selected(emit.out, dim, index), source)


@rule("slice_backward", dtypes=DTYPES, exact=True)
def slice_backward(emit: Emitter, grad: Value, sizes: Any, dim: int, *bounds: Size) -> None:
    slice_scatter(emit, 0, grad, dim, *bounds)


@rule("slice_scatter", dtypes=DTYPES, exact=True)
def slice_scatter(emit: Emitter, x: Value | int, source: Value, dim: int, start: Size, end: Size, step: Size) -> None:
    require(source.ndim == emit.out.ndim > 0 and emit.out.is_whole)
    dim = axis(dim, source.ndim)
    _embed(emit, x, _sliced(emit.out, dim, start, end, step, source.sizes[dim]), source)


@rule("diagonal_backward", dtypes=DTYPES, exact=True)
def diagonal_backward(emit: Emitter, grad: Value, sizes: Any, offset: int, first: int, second: int) -> None:
    diag_embed(emit, grad, offset, first, second)


@rule("diag_embed", dtypes=DTYPES, exact=True)
def diag_embed(emit: Emitter, x: Value, offset: int, first: int, second: int) -> None:
    _embed(emit, 0, _diagonal(emit.out, offset, first, second), x)
