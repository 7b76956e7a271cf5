"""Comparisons, logic, and the operators that choose among their operands."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fastexec.graph.values import Value
from fastexec.passes.formulas import NUMBERS, REALS, Formula, Term, apply, is_constant, pointwise, result_type, where
from fastexec.passes.table import DTYPES, FLOATS, HALVES, INTEGERS, require

aten = torch.ops.aten
_BITS = INTEGERS | {torch.bool}


def _compare(f: Formula, first: Any, second: Any, *, relation: Callable[..., Term]) -> Term:
    x, y = f.promote(first, second)
    return relation(x.to(torch.uint8), y.to(torch.uint8)) if f.dtype is torch.bool else relation(x, y)


_RELATIONS: dict[str, Callable[..., Term]] = {"eq": Term.equals, "ne": Term.differs_from}
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _formula = functools.partial(_compare, relation=_RELATIONS.get(_name, getattr(operator, _name)))
    pointwise(f"{_name}.Tensor {_name}.Scalar", DTYPES, exact=DTYPES)(_formula)


def _logical(f: Formula, first: Value, second: Value, *, name: str) -> Term:
    return apply(name, *(each.to(torch.bool) for each in f.promote(first, second)))


def _bitwise(f: Formula, first: Any, second: Any, *, name: str) -> Term:
    return apply(name, *f.promote(first, second))


for _name in ("and", "or", "xor"):
    pointwise(f"logical_{_name}", DTYPES, exact=DTYPES)(functools.partial(_logical, name=_name))
    _overloads = f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.Scalar_Tensor"
    pointwise(_overloads, _BITS, exact=_BITS)(functools.partial(_bitwise, name=_name))


@pointwise("logical_not", DTYPES, exact=DTYPES)
def _logical_not(f: Formula, x: Value) -> Term:
    return f.promote(x)[0].to(torch.bool) ^ True


@pointwise("bitwise_not", _BITS, exact=_BITS)
def _bitwise_not(f: Formula, x: Value) -> Term:
    return f.promote(x)[0] ^ -1


@pointwise("isnan", NUMBERS, exact=NUMBERS)
def _isnan(f: Formula, tensor: Value) -> Term:
    (x,) = f.promote(tensor)
    return x.differs_from(x)


pointwise("isinf", REALS, exact=REALS)(lambda f, x: abs(f.promote(x)[0]).equals(math.inf))
pointwise("isposinf", REALS, exact=REALS)(lambda f, x: f.promote(x)[0].equals(math.inf))
pointwise("isneginf", REALS, exact=REALS)(lambda f, x: f.promote(x)[0].equals(-math.inf))


@pointwise("nan_to_num", REALS, exact=FLOATS)
def _nan_to_num(f: Formula, tensor: Value, nan: Any, highest: Any, lowest: Any) -> Term:
    (x,) = f.promote(tensor)
    f.uses_masks()
    most = torch.finfo(f.dtype).max
    nan, highest, lowest = (
        f.scalar(default if given is None else given)
        for given, default in ((nan, 0.0), (highest, most), (lowest, -most))
    )
    return where(x.equals(x), where(x.equals(math.inf), highest, where(x.equals(-math.inf), lowest, x)), nan)


@pointwise("where.self", DTYPES, exact=DTYPES)
def _where(f: Formula, condition: Value, chosen: Any, other: Any) -> Term:
    require(condition.dtype is torch.bool)
    f.computes_in(result_type(chosen, other))
    return where(f.given(condition, torch.bool), f.given(chosen, f.dtype), f.given(other, f.dtype))


@pointwise("masked_fill.Scalar masked_fill.Tensor", DTYPES, exact=DTYPES)
def _masked_fill(f: Formula, x: Value, mask: Value, value: Any) -> Term:
    require(mask.dtype is torch.bool and (type(value) is not Value or (value.dtype is x.dtype and not value.sizes)))
    f.computes_in(x.dtype)
    return where(f.given(mask, torch.bool), f.given(value, x.dtype, checked=True), f.given(x, x.dtype))


def _limited(f: Formula, name: str, x: Term, bound: Any, ignores_nan: bool) -> Term:
    if bound is None:
        return x
    limit = f.widened(bound, checked=True)
    if is_constant(bound) or f.dtype in INTEGERS:
        require(bound == bound)
        return apply(name, x, limit)
    return where(limit.equals(limit), apply(name, x, limit), x if ignores_nan else limit)


def clamp(f: Formula, tensor: Value, low: Any, high: Any, ignores_nan: bool = False) -> Term:
    require(low is not None or high is not None)
    f.computes_in(result_type(tensor, *(each for each in (low, high) if each is not None)))
    require(f.dtype is tensor.dtype or not f.emit.call.written)
    return _limited(f, "at_most", _limited(f, "at_least", f.widened(tensor), low, ignores_nan), high, ignores_nan)


@functools.cache
def _ignores_a_sole_nan() -> bool:
    """As torch 2.9's clamp does, though not its clamp_min and clamp_max."""
    return not torch.zeros((), dtype=torch.float32, device="cpu").clamp(max=torch.nan).isnan()


@pointwise("clamp", NUMBERS, exact=NUMBERS)
def _clamp(f: Formula, tensor: Value, low: Any, high: Any) -> Term:
    return clamp(f, tensor, low, high, (low is None or high is None) and _ignores_a_sole_nan())


pointwise("clamp_min", NUMBERS, exact=NUMBERS)(lambda f, x, low: clamp(f, x, low, None))
pointwise("clamp_max", NUMBERS, exact=NUMBERS)(lambda f, x, high: clamp(f, x, None, high))
pointwise("relu", NUMBERS, exact=NUMBERS)(lambda f, x: clamp(f, x, 0, None))


@pointwise("hardtanh", REALS, exact=REALS)
def _hardtanh(f: Formula, x: Value, low: Any, high: Any) -> Term:
    require(x.dtype in REALS)
    return clamp(f, x, low, high)


def _extreme(f: Formula, first: Any, second: Any, *, largest: bool) -> Term | None:
    x, y = f.promote(first, second)
    if f.dtype is torch.bool:
        return x | y if largest else x & y
    if f.dtype in INTEGERS:
        return apply("at_least" if largest else "at_most", x, y)
    f.alone("maximum" if largest else "minimum", x, y)
    return None


_ORDERED = frozenset(DTYPES) - HALVES
pointwise("maximum", _ORDERED, exact=_ORDERED)(functools.partial(_extreme, largest=True))
pointwise("minimum", _ORDERED, exact=_ORDERED)(functools.partial(_extreme, largest=False))


@pointwise("clamp.Tensor", FLOATS | INTEGERS, exact=INTEGERS)
def _clamp_by_tensors(f: Formula, x: Value, low: Value | None, high: Value | None) -> Term:
    bounds = [(op, each) for op, each in ((aten.maximum, low), (aten.minimum, high)) if each is not None]
    require(bounds)
    if len(bounds) > 1:
        f.uses_masks()
    f.alike(x, *(each for _, each in bounds))
    for op, bound in bounds:
        limited = Value.fresh(f.out.sizes, f.dtype)
        f.emit.aten(op.default, limited, x.expanded(f.out.sizes), bound)
        x = limited
    return f.widened(x)


pointwise("clamp_min.Tensor", FLOATS | INTEGERS, exact=INTEGERS)(lambda f, x, low: _clamp_by_tensors(f, x, low, None))
pointwise("clamp_max.Tensor", FLOATS | INTEGERS, exact=INTEGERS)(lambda f, x, high: _clamp_by_tensors(f, x, None, high))
