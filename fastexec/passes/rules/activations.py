"""Activations and their derivatives. relu and hardtanh are clamps, and tanh and sigmoid are plain functions."""

import math
from typing import Any

import torch

from fastexec.graph.values import Value
from fastexec.passes.formulas import REALS, Formula, Term, apply, is_constant, pointwise, where
from fastexec.passes.table import FLOATS, require


def _if_positive(x: Term, chosen: Any, other: Any) -> Term:
    return apply("if_positive", x, chosen, other)


def _times(f: Formula, x: Term, factor: Any) -> Term:
    return x if is_constant(factor, 1) else x * f.scalar(factor)


def _softplus(x: Term) -> Term:
    return apply("log1p", apply("exp", x))


@pointwise("threshold", FLOATS, exact=FLOATS)
def _threshold(f: Formula, tensor: Value, limit: Any, value: Any) -> Term:
    (x,) = f.promote(tensor)
    return where(x <= f.scalar(limit), f.scalar(value), x)


@pointwise("threshold_backward", REALS, exact=REALS)
def _threshold_backward(f: Formula, gradient: Value, x: Value, limit: Any) -> Term:
    return apply("zero_up_to", *f.alike(gradient, x), f.scalar(limit))


@pointwise("hardtanh_backward", FLOATS)  # ATen's vector loop and its tail disagree about NaN
def _hardtanh_backward(f: Formula, gradient: Value, tensor: Value, low: Any, high: Any) -> Term:
    g, x = f.alike(gradient, tensor)
    f.uses_masks()
    return _if_positive(x - f.scalar(low), _if_positive(f.scalar(high) - x, g, 0.0), 0.0)


@pointwise("leaky_relu", REALS, exact=FLOATS)
def _leaky_relu(f: Formula, tensor: Value, slope: Any) -> Term:
    (x,) = f.promote(tensor)
    return _if_positive(x, x, x * f.scalar(slope))


@pointwise("leaky_relu_backward", REALS, exact=FLOATS)
def _leaky_relu_backward(f: Formula, gradient: Value, tensor: Value, slope: Any, is_result: bool) -> Term:
    require(not is_result or (is_constant(slope) and slope >= 0))
    g, x = f.alike(gradient, tensor)
    return _if_positive(x, g, g * f.scalar(slope))


@pointwise("_prelu_kernel", REALS, exact=FLOATS)
def _prelu(f: Formula, tensor: Value, weight: Value) -> Term:
    x, slope = f.alike(tensor, weight)
    return _if_positive(x, x, x * slope)


@pointwise("sigmoid_backward", REALS, exact=FLOATS)
def _sigmoid_backward(f: Formula, gradient: Value, result: Value) -> Term:
    g, y = f.alike(gradient, result)
    return g * (1 - y) * y


@pointwise("silu", REALS)
def _silu(f: Formula, x: Value) -> Term:
    return apply("silu", *f.promote(x))


@pointwise("silu_backward", REALS)
def _silu_backward(f: Formula, gradient: Value, tensor: Value) -> Term:
    g, x = f.alike(gradient, tensor)
    gate = apply("sigmoid", x)
    return apply("fma", 1 - gate, x, 1.0) * gate * g


def _uses_tanh(f: Formula, approximate: str) -> bool:
    require(approximate in ("none", "tanh"))
    if approximate == "none" and f.dtype is torch.float64:
        f.uses_libm()
    return approximate == "tanh"


@pointwise("gelu", REALS)
def _gelu(f: Formula, tensor: Value, approximate: str) -> Term:
    (x,) = f.promote(tensor)
    return apply("gelu_by_tanh" if _uses_tanh(f, approximate) else "gelu", x)


@pointwise("gelu_backward", REALS)
def _gelu_backward(f: Formula, gradient: Value, tensor: Value, approximate: str) -> Term:
    g, x = f.alike(gradient, tensor)
    square = apply("square", x)
    if not _uses_tanh(f, approximate):
        density = apply("exp", square * -0.5) * (2 * math.pi) ** -0.5
        return apply("fma", density, x, apply("normal_cdf", x)) * g
    linear, cubic = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
    gate = apply("sigmoid", apply("fma", square, cubic, linear) * x)
    return apply("fma", (1 - gate) * gate * x, apply("fma", square, 3 * cubic, linear), gate) * g


@pointwise("glu", REALS)
def _glu(f: Formula, tensor: Value, dim: int) -> Term:
    require(tensor.sizes and tensor.sizes[dim] == 2 * (half := f.out.sizes[dim]))
    x, gate = f.promote(tensor.narrowed(dim, 0, half), tensor.narrowed(dim, half, half))
    return apply("sigmoid", gate) * x


@pointwise("softplus", REALS)
def _softplus_with_threshold(f: Formula, tensor: Value, beta: Any, limit: Any) -> Term:
    (x,) = f.promote(tensor)
    scaled = _times(f, x, beta)
    smooth = _softplus(scaled) if is_constant(beta, 1) else _softplus(scaled) / f.scalar(beta)
    return _if_positive(scaled - f.scalar(limit), x, smooth)


@pointwise("softplus_backward", REALS)
def _softplus_backward(f: Formula, gradient: Value, tensor: Value, beta: Any, limit: Any) -> Term:
    g, x = f.alike(gradient, tensor)
    scaled = _times(f, x, beta)
    power = apply("exp", scaled)
    return _if_positive(scaled - f.scalar(limit), g, g * power / (power + 1))


@pointwise("elu", REALS)
def _elu(f: Formula, tensor: Value, alpha: Any, scale: Any, input_scale: Any) -> Term:
    (x,) = f.promote(tensor)
    return _times(f, _if_positive(-x, _times(f, apply("expm1", _times(f, x, input_scale)), alpha), x), scale)


@pointwise("celu", REALS)
def _celu(f: Formula, x: Value, alpha: Any) -> Term:
    require(is_constant(alpha) and alpha)
    return _elu(f, x, alpha, 1, 1 / alpha)


@pointwise("elu_backward", REALS)
def _elu_backward(
    f: Formula, gradient: Value, alpha: Any, scale: Any, input_scale: Any, is_result: bool, tensor: Value
) -> Term:
    require(all(map(is_constant, (alpha, scale))) and (alpha >= 0 or not is_result))
    g, x = f.alike(gradient, tensor)
    slope = (
        x + f.scalar(alpha * scale) if is_result else _times(f, apply("exp", _times(f, x, input_scale)), alpha * scale)
    )
    return _if_positive(x, _times(f, g, scale), _times(f, slope, input_scale) * g)


@pointwise("mish", REALS)
def _mish(f: Formula, tensor: Value) -> Term:
    (x,) = f.promote(tensor)
    return apply("tanh", _softplus(x)) * x


@pointwise("mish_backward", REALS)
def _mish_backward(f: Formula, gradient: Value, tensor: Value) -> Term:
    g, x = f.alike(gradient, tensor)
    gate = apply("tanh", _softplus(x))
    return (apply("sigmoid", x) * x * (1 - apply("square", gate)) + gate) * g


@pointwise("log_sigmoid_forward", FLOATS)
def _log_sigmoid(f: Formula, tensor: Value) -> Term:
    (x,) = f.promote(tensor)
    buffer = f.emit.call.results[1]
    assert buffer is not None
    require(buffer.sizes == tensor.sizes)
    f.store(apply("exp", -abs(x)), buffer)
    return apply("at_most", x, 0.0) - apply("log1p", f.widened(buffer))


@pointwise("log_sigmoid_backward", FLOATS)
def _log_sigmoid_backward(f: Formula, gradient: Value, tensor: Value, buffer: Value) -> Term:
    g, x, power = f.alike(gradient, tensor, buffer)
    share = power / (1 + power)
    return _if_positive(-x, 1 - share, share) * g


def _relu6_of_shifted(x: Term) -> Term:
    return apply("at_most", apply("at_least", x + 3, 0.0), 6.0)


@pointwise("hardsigmoid", REALS)
def _hardsigmoid(f: Formula, x: Value) -> Term:
    return _relu6_of_shifted(*f.promote(x)) / 6


@pointwise("hardsigmoid_backward", REALS)
def _hardsigmoid_backward(f: Formula, gradient: Value, tensor: Value) -> Term:
    g, x = f.alike(gradient, tensor)
    return _if_positive(3 - abs(x), g * (1 / 6), 0.0)


@pointwise("hardswish", REALS)
def _hardswish(f: Formula, tensor: Value) -> Term:
    (x,) = f.promote(tensor)
    return _relu6_of_shifted(x) * x / 6


@pointwise("native_dropout_backward", FLOATS, exact=FLOATS)
def _dropout_backward(f: Formula, gradient: Value, mask: Value, scale: Any) -> Term:
    g, kept = f.promote(gradient, mask)
    return g * kept * f.scalar(scale)
