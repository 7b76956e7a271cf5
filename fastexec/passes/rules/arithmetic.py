"""Elementwise arithmetic, most of which IEEE 754 defines to the bit."""

import functools
from typing import Any

import torch

from fastexec.compat.torch_modes import plain_eager
from fastexec.graph.values import Value
from fastexec.passes.formulas import NUMBERS, REALS, Formula, Term, apply, dtype_of, is_constant, pointwise
from fastexec.passes.table import DTYPES, FLOATS, HALVES, INTEGERS, require

aten = torch.ops.aten


@functools.cache
def _aten_fuses(dtype: torch.dtype) -> bool:
    """Whether ATen rounds products and sums once, which the compiler of this torch decided, for this processor."""
    tiny = 2.0 ** (-13 if dtype is torch.float32 else -28)
    root, lost = 1 + tiny, tiny * tiny  # rounding the square of `root` loses `lost`
    with plain_eager():
        ones = torch.ones(150, dtype=dtype, device="cpu")
        for part in (slice(None), slice(None, None, 2)):  # its vector loop with a tail, and its strided loop
            one, factor, start, end = ((ones * each)[part] for each in (1, root, -1 - 2 * tiny, 3 + 2 * tiny))
            sums = (
                torch.add(start, factor, alpha=root),
                torch.addcmul(start, factor, factor),
                torch.lerp(start, end, root / 4),
                -aten.tanh_backward(one, factor) - 2 * tiny,
            )
            if not all(each.eq(lost).all() for each in sums):
                return False
    return True


def multiply_add(f: Formula, a: Any, b: Any, c: Any, *tensors: Any) -> Term:
    """a * b + c, as ATen computes it from `tensors`. Its compiler may have hoisted the product of a broadcast one."""
    if f.emit.exact:
        require(all(type(each) is Value and each.sizes == f.out.sizes for each in tensors))
        require(f.dtype in FLOATS and not any(each.repeats_elements for each in tensors) and _aten_fuses(f.dtype))
    return apply("fma", a, b, c)


def _sum(f: Formula, first: Any, second: Any, alpha: Any, subtracts: bool) -> Term:
    x, y = f.promote(first, second)
    require(not subtracts or torch.bool not in (dtype_of(first), dtype_of(second)))
    if f.dtype is torch.bool:
        require(isinstance(alpha, int) and alpha == 1)
        return x | y
    require(dtype_of(alpha) is not torch.bool and (f.dtype in REALS or dtype_of(alpha) is torch.int64))
    if is_constant(alpha, 1):
        return x - y if subtracts else x + y
    factor = f.widened(-alpha if subtracts and is_constant(alpha) else alpha, checked=True)
    factor = -factor if subtracts and not is_constant(alpha) else factor
    return x + y * factor if f.dtype in INTEGERS else multiply_add(f, y, factor, x, first, second)


@pointwise("add.Tensor add.Scalar", DTYPES, exact=DTYPES)
def _add(f: Formula, x: Any, y: Any, alpha: Any) -> Term:
    return _sum(f, x, y, alpha, subtracts=False)


@pointwise("sub.Tensor sub.Scalar", NUMBERS, exact=NUMBERS)
def _sub(f: Formula, x: Any, y: Any, alpha: Any) -> Term:
    return _sum(f, x, y, alpha, subtracts=True)


@pointwise("rsub.Tensor rsub.Scalar", NUMBERS, exact=NUMBERS)
def _rsub(f: Formula, x: Any, y: Any, alpha: Any) -> Term:
    return _sum(f, y, x, alpha, subtracts=True)


def _factors(f: Formula, first: Any, second: Any, floating: bool = False) -> list[Term]:
    """ATen does not round the second to 16 bits if it is one number."""
    x, y = f.promote(first, second, floating=floating)
    if f.dtype in HALVES:
        if type(second) is not Value or not second.sizes:
            return [x, f.given(second, torch.float32)]
        if second.dtype is not f.dtype:
            f.approximates()
    return [x, y]


@functools.cache
def _multiplies_in_place_by_number_first() -> bool:
    """Whether `mul_.Scalar`, which `_foreach_mul_` calls, takes its number as the first factor, and so rounds it."""
    with plain_eager():
        tensor = torch.full((2,), 3.0, dtype=torch.bfloat16, device="cpu")
        unrounded = tensor * 257  # bfloat16 holds 256 and 258
        return not torch.equal(aten.mul_.Scalar(tensor, 257), unrounded)


@pointwise("mul.Tensor mul.Scalar", DTYPES, exact=DTYPES)
def _mul(f: Formula, first: Any, second: Any) -> Term:
    if f.emit.call.op is aten.mul_.Scalar and first.dtype in HALVES and _multiplies_in_place_by_number_first():
        first, second = second, first
    x, y = _factors(f, first, second)
    return x & y if f.dtype is torch.bool else apply("square", x) if first is second else x * y


@pointwise("div.Tensor div.Scalar", REALS, exact=REALS)
def _div(f: Formula, first: Any, second: Any) -> Term:
    x, y = _factors(f, first, second, floating=True)
    return x / y


def _division(f: Formula, name: str, first: Any, second: Any) -> Term | None:
    x, y = f.promote(first, second)
    if f.dtype in FLOATS:
        return apply("trunc", x / y) if name == "trunc_divide" else apply(name, x, y)
    if is_constant(second) and second not in (0, -1):
        return apply(name, x, y)
    f.alone(name, x, y, may_fail=True)
    return None


@pointwise("div.Tensor_mode div.Scalar_mode", FLOATS | INTEGERS, exact=INTEGERS)
def _div_with_mode(f: Formula, x: Any, y: Any, mode: str | None) -> Term | None:
    require(mode in (None, "floor", "trunc"))
    if mode is None:
        return _div(f, x, y)
    return _division(f, f"{mode}_divide", x, y)


for _name, _overloads in (
    ("floor_divide", "floor_divide floor_divide.Tensor floor_divide.Scalar"),
    ("remainder", "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor"),
    ("fmod", "fmod.Tensor fmod.Scalar"),
):
    pointwise(_overloads, FLOATS | INTEGERS, exact=INTEGERS)(lambda f, x, y, name=_name: _division(f, name, x, y))


@pointwise("addcmul", REALS, exact=FLOATS)
def _addcmul(f: Formula, start: Value, first: Value, second: Value, value: Any) -> Term:
    x, a, b = f.promote(start, first, second)
    return multiply_add(f, a if is_constant(value, 1) else a * f.scalar(value), b, x, start, first, second)


@pointwise("addcdiv", REALS, exact=FLOATS)
def _addcdiv(f: Formula, start: Value, first: Value, second: Value, value: Any) -> Term:
    require(first.dtype in REALS or second.dtype in REALS)
    x, a, b = f.promote(start, first, second)
    return x + a * f.scalar(value) / b


@pointwise("lerp.Scalar lerp.Tensor", REALS, exact=FLOATS)
def _lerp(f: Formula, first: Value, last: Value, weight: Any) -> Term:
    start, end = f.alike(first, last)
    if type(weight) is Value:
        f.approximates()
        f.uses_masks()
        require(weight.dtype is f.dtype)
    share = f.widened(weight) if type(weight) is Value else f.scalar(weight)
    # It is measured from the nearer end. Rounding to float32 could carry a weight just below one half to it.
    if is_constant(weight) and abs(weight) < 0.499:
        return multiply_add(f, end - start, share, start, first, last)
    nearness = 0.5 - abs(share)
    share, base = apply("if_positive", nearness, share, share - 1), apply("if_positive", nearness, start, end)
    return multiply_add(f, end - start, share, base, first, last)


@pointwise("tanh_backward", REALS, exact=FLOATS)
def _tanh_backward(f: Formula, gradient: Value, result: Value) -> Term:
    g, y = f.alike(gradient, result)
    return multiply_add(f, -y, y, 1.0, gradient, result) * g


@pointwise("neg", NUMBERS, exact=NUMBERS)
def _neg(f: Formula, x: Value) -> Term:
    return -f.promote(x)[0]


@pointwise("abs", NUMBERS, exact=NUMBERS)
def _abs(f: Formula, x: Value) -> Term:
    return abs(f.promote(x)[0])


@pointwise("sign sgn", NUMBERS, exact=FLOATS | INTEGERS)
def _sign(f: Formula, tensor: Value) -> Term:
    (x,) = f.promote(tensor)
    if f.dtype in INTEGERS:
        return (x > 0).to(f.dtype) - (x < 0).to(f.dtype)
    return apply("if_positive", x, 1.0, apply("if_positive", -x, -1.0, 0.0))


def _round(f: Formula, tensor: Value, *, name: str) -> Term:
    (x,) = f.promote(tensor)
    return x if f.dtype in INTEGERS else apply(name, x)


for _name in ("floor", "ceil", "trunc", "round"):
    pointwise(_name, NUMBERS, exact=NUMBERS)(functools.partial(_round, name=_name))


@pointwise("frac", REALS, exact=FLOATS)
def _frac(f: Formula, tensor: Value) -> Term:
    (x,) = f.promote(tensor)
    return x - apply("trunc", x)


@pointwise("reciprocal", REALS, exact=FLOATS)
def _reciprocal(f: Formula, x: Value) -> Term:
    return 1 / f.promote(x, floating=True)[0]


@pointwise("rsqrt", REALS, exact=FLOATS)
def _rsqrt(f: Formula, x: Value) -> Term:
    return 1 / apply("sqrt", *f.promote(x, floating=True))


@pointwise("pow.Tensor_Scalar pow.Scalar", NUMBERS, exact=FLOATS | INTEGERS)
def _power_by_number(f: Formula, base: Any, exponent: Any) -> Term:
    require(type(base) is Value and is_constant(exponent) and not isinstance(exponent, bool))
    x, _ = f.promote(base, exponent)
    square = apply("square", x)
    if exponent in (0, 1, 2, 3):
        return (f.scalar(1), x, square, square * x)[int(exponent)]
    require(f.dtype in REALS)
    if exponent in (-0.5, -1, -2):
        return 1 / {-0.5: apply("sqrt", x), -1: x, -2: square}[exponent]
    f.approximates()
    if exponent in (0.5, 4):
        return apply("sqrt", x) if exponent == 0.5 else apply("square", square)
    return _power(f, x, f.widened(exponent, checked=True))


@pointwise("pow.Tensor_Tensor pow.Tensor pow.Scalar", REALS)
def _power_by_tensor(f: Formula, base: Any, exponent: Any) -> Term:
    require(type(exponent) is Value)
    return _power(f, *f.promote(base, exponent))


def _power(f: Formula, base: Term, exponent: Term) -> Term:
    if f.dtype is torch.float64:
        f.uses_libm()
    return apply("pow", base, exponent)
