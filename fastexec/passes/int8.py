"""Recognises linear layers with int8 weights, as torchao spells them, and gives them to the kernel "int8_linear".

The product is `mm(x, weight.to(x.dtype))`, or `_int_mm(x, weight)` of an x that has been quantized. The scales and the
bias that follow join it, as far as they fit, and so does quantizing each row of x symmetrically. Whatever does not fit
stays a separate step, so other schemes still get the product.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from fastexec.graph.nodes import AtenCall, Kernel
from fastexec.graph.values import Value
from fastexec.passes.groups import Finder, Flow, is_dense, name_of, result_of
from fastexec.passes.table import HALVES, Declined, require
from fastexec.passes.windows import as_lines, axes, left_out

_REALS = HALVES | {torch.float32}
_CAST = "_to_copy"


@dataclass(frozen=True)
class _Linear:
    """The calls that have been recognised so far, of which the last makes the result, and the kernel's operands."""

    calls: tuple[AtenCall, ...]
    x: Value
    weight: Value  # with a row for each column of the result
    row_scales: Value | None = None
    column_scales: Value | None = None
    bias: Value | None = None
    quantizing: tuple[float, ...] = ()

    def kernel(self) -> Kernel:
        rows, columns = self.x.sizes[0], self.weight.sizes[0]
        out = result_of(self.calls[-1]).window((rows, columns), (columns, 1))
        vectors = [self.row_scales, self.column_scales, self.bias]
        reads = self.x, self.weight, *filter(None, vectors)
        return Kernel("int8_linear", (out,), reads, (left_out(vectors),), self.quantizing)


def _has_dense_rows(matrix: Value) -> bool:
    return matrix.ndim == 2 and (matrix.sizes[1] == 1 or matrix.strides[1] == 1)


def _as_rows(value: Value) -> Value:
    """All dimensions but the last as one."""
    return as_lines(value, range(value.ndim - 1)).permuted((1, 0))


def _product_of(calls: tuple[AtenCall, ...], x: Value, transposed_weight: Value) -> _Linear:
    require(x.ndim == transposed_weight.ndim == 2 and x.sizes[1] == transposed_weight.sizes[0])
    weight, out = transposed_weight.permuted((1, 0)), result_of(calls[-1])
    require(weight.dtype is torch.int8 and _has_dense_rows(weight) and is_dense(out) and out.dtype in _REALS)
    return _Linear(calls, x, weight)


def _with_next(flow: Flow, linear: _Linear) -> _Linear:
    """Take in the call that uses the result, if it is the next of: row scales, column scales, bias; or a narrowing."""
    last = result_of(linear.calls[-1])
    call = flow.follower(linear.calls[-1], _CAST, "mul.Tensor", "add.Tensor")
    y, out, longer = call.args[0], result_of(call), replace(linear, calls=(*linear.calls, call))
    require(type(y) is Value and y.buffer is last.buffer and y.dtype is last.dtype and is_dense(y) and is_dense(out))
    require(out.sizes == y.sizes and y.sizes[-1:] == linear.weight.sizes[:1] and out.dtype in _REALS)
    if name_of(call) == _CAST:
        require(y.dtype is torch.float32 and out.device == y.device)
        return longer
    other = call.args[1]
    require(type(other) is Value and other.dtype in _REALS and linear.bias is None)
    other = _as_rows(other.expanded(y.sizes))
    (rows, columns), (row_stride, column_stride) = other.sizes, other.strides
    by_row = other.window([rows], [row_stride]) if columns == 1 or column_stride == 0 else None
    by_column = other.window([columns], [column_stride]) if rows == 1 or row_stride == 0 else None
    if name_of(call) == "add.Tensor":
        require(by_column and call.args[2] == 1 and out.dtype is y.dtype)
        return replace(longer, bias=by_column)
    require(linear.column_scales is None)
    if by_row and linear.x.dtype is torch.int8 and linear.row_scales is None:
        return replace(longer, row_scales=by_row)
    require(by_column)
    return replace(longer, column_scales=by_column)


def _longest_first(flow: Flow, linear: _Linear) -> Iterator[_Linear]:
    found = [linear]
    with contextlib.suppress(Declined):
        while True:
            found.append(_with_next(flow, found[-1]))
    return reversed(found)


class _Trail:
    """Follows values back to the calls that made them, and keeps those calls."""

    def __init__(self, flow: Flow) -> None:
        self.flow, self.calls = flow, list[AtenCall]()

    def arguments(self, value: Any, *names: str) -> tuple[Any, ...]:
        """Of the call whose very result `value` is, which must be one of these operators."""
        call = self.flow.maker(value, *names)
        made = result_of(call)
        require(is_dense(value) and is_dense(made) and made.sizes == value.sizes and made.dtype is value.dtype)
        self.calls.append(call)
        return call.args

    def past_cast(self, value: Value) -> Value:
        try:
            return self.arguments(value, _CAST)[0]
        except Declined:
            return value

    def require_zeros(self, value: Any, like: Value) -> None:
        name = name_of(self.flow.maker(zeros := self.past_cast(value), "zeros_like", "full_like"))
        arguments = self.arguments(zeros, name)
        require(zeros.sizes == like.sizes and (name == "zeros_like" or _is_number(arguments[1], 0)))

    def require_extreme(self, value: Value, x: Value, bound: str, reduction: str) -> None:
        """`value` is the least or the greatest of 0 and each row of x."""
        extreme, zeros = self.arguments(value, bound)
        self.require_zeros(zeros, extreme)
        rows, dims, keeps = self.arguments(extreme, reduction)
        require(rows == x and keeps and axes(dims, x.ndim) == [x.ndim - 1] and value.dtype is x.dtype)


def _is_number(given: Any, *among: float) -> bool:
    return type(given) in (int, float) and (not among or given in among)


def _with_quantizing(flow: Flow, linear: _Linear) -> _Linear:
    """Take in `x = clamp(round(real * (1 / step)) + 0, ...)`, where `step = clamp(largest magnitude / steps, ...)`."""
    trail, whole = _Trail(flow), result_of(flow.maker(linear.x, _CAST))
    require(is_dense(linear.x) and whole.dtype is torch.int8 and whole.sizes[-1:] == linear.x.sizes[1:])
    shifted, lowest, highest = trail.arguments(trail.arguments(whole, _CAST)[0], "clamp")
    rounded, zero_points, _ = trail.arguments(shifted, "add.Tensor")
    (scaled,) = trail.arguments(rounded, "round")
    real, inverse = trail.arguments(scaled, "mul.Tensor")
    reciprocal, one = trail.arguments(inverse, "mul.Tensor")
    (step,) = trail.arguments(reciprocal, "reciprocal")
    quotient, smallest, largest = trail.arguments(trail.past_cast(step), "clamp")
    magnitude, steps = trail.arguments(quotient, "div.Tensor")
    negated, greatest = trail.arguments(magnitude, "maximum")
    require(type(real) is Value and real.dtype in _REALS and real.sizes == whole.sizes)
    trail.require_extreme(trail.arguments(negated, "neg")[0], real, "minimum", "amin")
    trail.require_extreme(greatest, real, "maximum", "amax")
    trail.require_zeros(zero_points, step)

    require(all(map(_is_number, (steps, smallest))) and _is_number(one, 1) and largest is None)
    require(type(lowest) is type(highest) is int and -128 <= lowest <= 0 <= highest <= 127)
    require(steps > 0 and 0 < smallest <= 1 and step.dtype is torch.float32)
    scales = linear.row_scales
    require(scales and scales.buffer is step.buffer and scales.dtype is step.dtype and is_dense(scales))
    quantizing = float(steps), float(smallest), float(lowest), float(highest)
    calls = (*trail.calls, *linear.calls)
    return replace(linear, calls=calls, x=_as_rows(real), row_scales=None, quantizing=quantizing)


def _replace_longest(flow: Flow, product: _Linear) -> None:
    for linear in _longest_first(flow, product):
        with contextlib.suppress(Declined):
            quantizing = _with_quantizing(flow, linear)
            if flow.replace(quantizing.calls, quantizing.kernel()):
                return
        if flow.replace(linear.calls, linear.kernel()):
            return


def _find_weight_only(flow: Flow, product: AtenCall) -> None:
    x, real_weight = product.args
    cast = flow.maker(real_weight, _CAST)
    stored, converted = cast.args[0], result_of(cast)
    require(x.dtype is real_weight.dtype is converted.dtype and stored.device == converted.device)
    weight = stored
    if real_weight != converted:  # a view, such as its transpose
        require(stored.strides == converted.strides)
        weight = stored.window(real_weight.sizes, real_weight.strides, real_weight.offset)
    _replace_longest(flow, _product_of((cast, product), x, weight))


def _as_signed(flow: Flow, product: AtenCall) -> tuple[Value, tuple[AtenCall, ...]]:
    """Where the processor has VNNI, torchao adds 128 to x and takes 128 times the weight's sums off the result."""
    (unsigned, weight), trail = product.args, _Trail(flow)
    wide, offset, alpha = trail.arguments(trail.arguments(unsigned, _CAST)[0], "add.Tensor")
    x = trail.arguments(wide, _CAST)[0]
    correction = flow.follower(product, "sub.Tensor")
    sums, excess, factor = correction.args
    totals, times = trail.arguments(excess, "mul.Tensor")
    summed, dims, *_ = trail.arguments(totals, "sum.dim_IntList")
    require(sums == result_of(product) and summed == weight and axes(dims, 2) == [0])
    require(wide.dtype is excess.dtype is totals.dtype is torch.int32 and is_dense(result_of(correction)))
    require(
        all(_is_number(each, 128) for each in (offset, times)) and all(_is_number(each, 1) for each in (alpha, factor))
    )
    return x, (*trail.calls, product, correction)


def _find_integer_product(flow: Flow, product: AtenCall) -> None:
    x, weight = product.args
    x, calls = _as_signed(flow, product) if x.dtype is torch.uint8 else (x, (product,))
    cast = flow.follower(calls[-1], _CAST)
    require(x.dtype is torch.int8 and _has_dense_rows(x) and is_dense(result_of(product)))
    require(cast.args[0] == result_of(calls[-1]) and result_of(cast).device == x.device)
    _replace_longest(flow, _product_of((*calls, cast), x, weight))


FINDERS: dict[str, Finder] = {"mm": _find_weight_only, "_int_mm": _find_integer_product}
