"""Copies, conversions, and tensors that are filled or counted."""

from typing import Any

import torch

from fastexec.compat.torch_ops import schema_of
from fastexec.graph.values import Number, Size, Value
from fastexec.passes.formulas import Formula, Term, apply, dtype_of, is_constant, pointwise, where
from fastexec.passes.select import Emitter
from fastexec.passes.table import DTYPES, FLOATS, INTEGERS, require, rule


def _is_pinned(emit: Emitter) -> bool:
    names = [each.name for each in schema_of(emit.call.op).arguments]
    return "pin_memory" in names and bool(emit.call.args[names.index("pin_memory")])


def _copy(f: Formula, source: Any, checked: bool = False) -> Term:
    require(not _is_pinned(f.emit))
    f.computes_in(f.out.dtype)
    return f.given(source, f.dtype, checked=checked)


def _enter(names: str, formula: Any) -> None:
    pointwise(names, DTYPES, exact=DTYPES)(formula)


_enter("clone _to_copy lift_fresh_copy", lambda f, source, *_: _copy(f, source))
_enter("copy", lambda f, _, source, __: _copy(f, source))
_enter("zero zeros zeros_like new_zeros", lambda f, *_: _copy(f, 0))
_enter("ones ones_like new_ones", lambda f, *_: _copy(f, 1))
_enter("scalar_tensor", lambda f, value, *_: _copy(f, value, checked=True))
_enter("full full_like fill.Scalar", lambda f, _, value, *__: _copy(f, value, checked=True))
_enter("new_full", lambda f, _, __, value, *___: _copy(f, value, checked=True))


@pointwise("fill.Tensor", DTYPES, exact=DTYPES)
def _fill_with_tensor(f: Formula, _: Value, value: Any) -> Term:
    require(type(value) is Value and not value.sizes)
    return _copy(f, value)


@rule(
    "empty.memory_format empty_like empty_strided empty_permuted new_empty new_empty_strided", dtypes=DTYPES, exact=True
)
def _empty(emit: Emitter, *_: Any) -> None:
    is_filled = torch.are_deterministic_algorithms_enabled()  # with NaN
    require(emit.out.device.type == "cpu" and not _is_pinned(emit) and not is_filled)


def _count(f: Formula, dim: int, start: Size = 0, step: Size = 1) -> Term:
    """The positions along the dimension `dim` of the result, which counts from the end."""
    require(not _is_pinned(f.emit) and not isinstance(start, Number) and not isinstance(step, Number))
    line = Value.fresh((f.out.sizes[dim],), torch.int64)
    f.emit.kernel("count", [line], [], (start, step))
    return f.given(line.window((*line.sizes, *[1] * (-1 - dim)), [1] * -dim), torch.int64)


@pointwise("arange.start_step", FLOATS | INTEGERS, exact=FLOATS | INTEGERS)
def _arange(f: Formula, start: Any, end: Any, step: Any, *_: Any) -> Term | None:
    """Only of whole numbers: how ATen rounds others depends on the width of its vectors."""
    f.computes_in(f.out.dtype)
    start, end, step = (
        int(each) if isinstance(each, float) and each.is_integer() else each for each in (start, end, step)
    )
    require(all(dtype_of(each) is torch.int64 and not isinstance(each, Number) for each in (start, end, step)))
    most = 2**23 if f.dtype in FLOATS else min(torch.iinfo(f.dtype).max, 2**52)
    require(all(abs(each) <= most for each in (start, end, step) if is_constant(each)))
    if f.dtype is torch.int64:
        require(not _is_pinned(f.emit))
        f.emit.kernel("count", [f.out], [], (start, step))
        return None
    if not all(map(is_constant, (start, end, step))):
        f.approximates()
    return _count(f, -1, start, step).to(f.dtype)


pointwise("arange", FLOATS | INTEGERS, exact=FLOATS | INTEGERS)(lambda f, end, *_: _arange(f, 0, end, 1))
pointwise("arange.start", FLOATS | INTEGERS, exact=FLOATS | INTEGERS)(lambda f, a, b, *_: _arange(f, a, b, 1))


@pointwise("linspace", FLOATS)
def _linspace(f: Formula, first: Any, last: Any, steps: Size, *_: Any) -> Term:
    require(is_constant(steps) and 1 < steps < 2**24)
    f.computes_in(f.out.dtype)
    start, end, position = f.scalar(first), f.scalar(last), _count(f, -1).to(f.dtype)
    step = (end - start) / (steps - 1)
    return where(
        position < steps // 2, apply("fma", position, step, start), apply("fma", position - (steps - 1), step, end)
    )


@pointwise("eye eye.m", DTYPES, exact=DTYPES)
def _eye(f: Formula, *_: Any) -> Term:
    f.computes_in(f.out.dtype)
    f.uses_masks()
    return _count(f, -1).equals(_count(f, -2)).to(f.dtype)


def _triangle(f: Formula, x: Value, diagonal: Any, lower: bool) -> Term:
    require(x.ndim >= 2 and (not is_constant(diagonal) or abs(diagonal) < 2**62))
    f.computes_in(x.dtype)
    f.uses_masks()
    column, on_diagonal = _count(f, -1), _count(f, -2, start=diagonal)
    return where(column <= on_diagonal if lower else column >= on_diagonal, f.given(x, x.dtype), 0)


_enter("tril", lambda f, x, diagonal: _triangle(f, x, diagonal, lower=True))
_enter("triu", lambda f, x, diagonal: _triangle(f, x, diagonal, lower=False))
