"""Fourier transforms, and what a spectrogram does with their results. fourier.cpp says how its kernel is called.

The kernels have no complex dtype, so they see a complex tensor as a real one with a last dimension of two.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from fastexec.graph.values import Size, Value, is_static, simplified
from fastexec.passes.quantities import Quantity
from fastexec.passes.select import Emitter
from fastexec.passes.table import FLOATS, require, rule
from fastexec.passes.windows import aten, axis, copy, unsqueezed

_DTYPES = FLOATS | {torch.complex64, torch.complex128}
#: As in fourier.cpp.
_LONGEST_LINE = 1 << 16
#: The kernel's time grows with the prime factors of the length. ATen has another method for large ones.
_LARGEST_FACTOR, _LARGEST_WITHOUT_RIVAL = 13, 1024
#: ATen plans each call anew, and is faster once that is paid for. A line counts as a vector of 8 if it is alone.
_MOST_ELEMENTS = 1 << 10


def _in_parts(value: Value) -> Value:
    """With a last dimension for the real and the imaginary part, or of size 1 if it is real."""
    if not value.dtype.is_complex:
        return unsqueezed(value, value.ndim)
    strides = (*(simplified(2 * each) for each in value.strides), 1)
    return Value(value.buffer, value.dtype.to_real(), (*value.sizes, 2), strides, simplified(2 * value.offset))


def _parts(value: Value) -> list[Value]:
    both = _in_parts(value)
    return [both.narrowed(value.ndim, at, 1).permuted(range(value.ndim)) for at in range(both.sizes[-1])]


def _transform(emit: Emitter, out: Value, x: Value, dim: int, is_inverse: bool, normalization: int) -> None:
    length = (x if out.dtype.is_complex else out).sizes[dim]
    require(is_static(length) and 0 < length <= _LONGEST_LINE and 0 not in x.sizes and normalization in (0, 1, 2))
    largest = _LARGEST_FACTOR if emit.has_rival else _LARGEST_WITHOUT_RIVAL
    require(max(sympy.primefactors(length), default=1) <= largest)
    require(not emit.has_rival or (is_static(x.numel) and max(x.numel, 8 * length) <= _MOST_ELEMENTS))
    order = [*(each for each in range(x.ndim) if each != dim), dim]
    operands = [_in_parts(each.permuted(order)) for each in (out, x)]
    emit.kernel("fourier", operands[:1], operands[1:], [int(is_inverse), normalization])


def _along_each(emit: Emitter, x: Value, dims: Sequence[int], *settings: Any, out: Value | None = None) -> Value:
    """Complex transforms, of which the last writes to `out` if that is given."""
    for turn, dim in enumerate(dims, 1):
        result = out if out and turn == len(dims) else Value.fresh(x.sizes, x.dtype)
        _transform(emit, result, x, dim, *settings)
        x = result
    return x


def _axes_in_order(dims: Sequence[int], x: Value) -> list[int]:
    found = [axis(dim, x.ndim) for dim in dims]
    require(x.ndim and 0 < len(found) == len(set(found)))
    return found


@rule("_fft_c2c", dtypes=_DTYPES)
def complex_transform(emit: Emitter, x: Value, dims: Sequence[int], normalization: int, is_forward: bool) -> None:
    require(x.dtype.is_complex)
    _along_each(emit, x, _axes_in_order(dims, x), not is_forward, normalization, out=emit.out)


@rule("_fft_r2c", dtypes=_DTYPES)
def from_real(emit: Emitter, x: Value, dims: Sequence[int], normalization: int, is_one_sided: bool) -> None:
    require(x.dtype in FLOATS)
    *others, last = _axes_in_order(dims, x)
    spectrum = Value.fresh(emit.out.sizes, emit.out.dtype) if others else emit.out
    _transform(emit, spectrum, x, last, False, normalization)
    _along_each(emit, spectrum, others, False, normalization, out=emit.out)


@rule("_fft_c2r", dtypes=_DTYPES)
def to_real(emit: Emitter, x: Value, dims: Sequence[int], normalization: int, length: Size) -> None:
    *others, last = _axes_in_order(dims, x)
    require(x.dtype.is_complex and is_static(length) and x.sizes[last] == length // 2 + 1)
    _transform(emit, emit.out, _along_each(emit, x, others, True, normalization), last, True, normalization)


@rule("abs", dtypes=_DTYPES)
def magnitude(emit: Emitter, x: Value) -> None:
    require(x.dtype.is_complex)
    emit.aten(aten.hypot.default, emit.out, *_parts(x))


@rule("_to_copy", dtypes=_DTYPES, exact=True)
def as_complex(emit: Emitter, x: Value, *_: Any) -> None:
    """As the transforms in several dimensions do first with a real input."""
    require(x.dtype in FLOATS and emit.out.dtype.is_complex and emit.out.device == x.device)
    require(not emit.has_rival or (is_static(x.numel) and x.numel <= _MOST_ELEMENTS))
    for part, source in zip(_parts(emit.out), (x, 0), strict=True):
        copy(emit, part, source)


@rule("complex", dtypes=_DTYPES, exact=True)
def from_parts(emit: Emitter, real: Value, imaginary: Value) -> None:
    require(real.dtype is imaginary.dtype is emit.out.dtype.to_real() and not emit.has_rival)
    for part, source in zip(_parts(emit.out), (real, imaginary), strict=True):
        copy(emit, part, source)


@rule("mul.Tensor", dtypes=_DTYPES)
def complex_product(emit: Emitter, first: Any, second: Any) -> None:
    """Only for an exported program, since ATen is faster at it."""
    require(emit.out.dtype.is_complex and not emit.has_rival)
    require(all(type(each) is Value and each.dtype.to_real() is emit.out.dtype.to_real() for each in (first, second)))
    # A real operand has an imaginary part of 0, which eager multiplies too.
    (a, b), (c, d) = ([*(Quantity(emit, part) for part in _parts(each)), 0.0][:2] for each in (first, second))
    if not isinstance(b, Quantity):
        (a, b), (c, d) = (c, d), (a, b)
    assert isinstance(a, Quantity) and isinstance(b, Quantity)
    for part, result in zip(_parts(emit.out), [a * c - b * d, a * d + b * c], strict=True):
        result.into(part)
