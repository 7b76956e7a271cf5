"""Elementary and special functions. None has eager's very bits: even its square root is not correctly rounded."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from fastexec.graph.values import Value
from fastexec.passes.formulas import REALS, Formula, Term, apply, is_constant, pointwise, where
from fastexec.passes.table import FLOATS, require

_VECTORIZED = ("sqrt", "exp", "expm1", "log", "log1p", "log2", "sin", "cos", "tan", "tanh", "sigmoid")
_FROM_LIBM = ("exp2", "log10", "asinh", "acosh", "erfc", "lgamma")


def _cosine_of_arcsine(x: Term) -> Term:
    return apply("sqrt", (1 - x) * (1 + x))


_FORMULAS: dict[str, Callable[[Term], Term]] = {
    **{name: functools.partial(apply, name) for name in (*_VECTORIZED, *_FROM_LIBM, "erf")},
    "atan": lambda x: apply("atan2", x, 1.0),
    "asin": lambda x: apply("atan2", x, _cosine_of_arcsine(x)),
    "acos": lambda x: apply("atan2", _cosine_of_arcsine(x), x),
    "atanh": lambda x: (apply("log1p", x) - apply("log1p", -x)) * 0.5,
}


def _unary(f: Formula, tensor: Value, *, name: str) -> Term:
    (x,) = f.promote(tensor, floating=True)
    if name in _FROM_LIBM or (name == "erf" and f.dtype is torch.float64):
        f.uses_libm()
    return _FORMULAS[name](x)


for _name in _FORMULAS:
    pointwise(_name, REALS)(functools.partial(_unary, name=_name))


pointwise("sinh", FLOATS)(lambda f, x: f.alone("sinh", *f.promote(x)))
pointwise("cosh", FLOATS)(lambda f, x: f.alone("cosh", *f.promote(x)))


@pointwise("atan2", REALS)
def _atan2(f: Formula, y: Value, x: Value) -> Term:
    return apply("atan2", *f.promote(y, x, floating=True))


@pointwise("hypot", REALS)
def _hypot(f: Formula, first: Value, second: Value) -> Term:
    x, y = f.promote(first, second)
    if x.dtype is torch.float64:
        f.uses_libm()
        return apply("hypot", x, y)
    # The squares cannot overflow in float64. An infinity wins over NaN.
    wide_x, wide_y = x.to(torch.float64), y.to(torch.float64)
    length = apply("sqrt", wide_x * wide_x + wide_y * wide_y).to(x.dtype)
    return where(abs(x).equals(torch.inf) | abs(y).equals(torch.inf), torch.inf, length)


def _times_logarithm(f: Formula, first: Any, second: Any, *, name: str) -> Term:
    x, y = f.promote(first, second, floating=True)
    return where(x.equals(0) & y.equals(y), 0.0, x * apply(name, y))


pointwise("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", FLOATS)(functools.partial(_times_logarithm, name="log"))
pointwise("special_xlog1py", FLOATS)(functools.partial(_times_logarithm, name="log1p"))


@pointwise("logit", FLOATS)
def _logit(f: Formula, tensor: Value, eps: Any) -> Term:
    (x,) = f.promote(tensor, floating=True)
    if eps is not None:
        require(is_constant(eps) and 0 <= eps <= 0.5)
        x = apply("at_most", apply("at_least", x, eps), 1 - f.scalar(eps))
    return apply("log", x / (1 - x))


@pointwise("logaddexp", REALS)
def _logaddexp(f: Formula, first: Value, second: Value) -> Term:
    x, y = f.promote(first, second)
    total = apply("at_least", x, y) + apply("log1p", apply("exp", -abs(x - y)))
    return where(x.equals(y), x + math.log(2), total)  # equal infinities have no difference
