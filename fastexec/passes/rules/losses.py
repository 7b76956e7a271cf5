"""Loss functions and their gradients, checks of values, and sampling from classes."""

from typing import Any

import torch

from fastexec.graph.values import Size, Value, is_static
from fastexec.passes.formulas import REALS
from fastexec.passes.quantities import Quantity
from fastexec.passes.select import Emitter
from fastexec.passes.table import FLOATS, require, rule
from fastexec.passes.windows import aten, broadcast_sizes, results_of, unsqueezed

_NONE, _MEAN, _SUM = range(3)


def _operands(
    emit: Emitter, reduction: int, x: Value, target: Value, *factors: Value | None
) -> tuple[Quantity, Quantity]:
    given = [each for each in (target, *factors) if each is not None]
    require(reduction in (_NONE, _MEAN, _SUM) and 0 not in x.sizes and all(each.dtype is x.dtype for each in given))
    require(target.sizes == x.sizes == broadcast_sizes(x, *given))
    return Quantity.of(emit, x), Quantity.of(emit, target)


def _reduce(emit: Emitter, losses: Quantity, reduction: int, kernels: tuple[str, str] = ("mean", "sum")) -> None:
    if reduction == _NONE:
        losses.into(emit.out)
    else:
        losses.reduced(kernels[reduction == _SUM], range(losses.value.ndim), emit.out)


def _averaged(term: Quantity, factor: float, reduction: int) -> Quantity:
    count = term.value.numel if reduction == _MEAN else 1
    return term * (factor / count) if is_static(count) else term * factor / count


@rule("mse_loss", dtypes=REALS, exact=True)
def mse(emit: Emitter, x: Value, target: Value, reduction: int) -> None:
    require(not emit.exact or (reduction == _NONE and x.dtype in FLOATS))
    first, second = _operands(emit, reduction, x, target)
    error = first - second
    _reduce(emit, error * error if reduction == _NONE else error, reduction, ("mean_square", "sum_of_squares"))


@rule("mse_loss_backward", dtypes=REALS, exact=True)
def mse_backward(emit: Emitter, grad: Value, x: Value, target: Value, reduction: int) -> None:
    require(not emit.exact or (x.is_static and x.dtype in FLOATS))
    first, second = _operands(emit, reduction, x, target, grad)
    (_averaged(first - second, 2, reduction) * grad).into(emit.out)


def _huber(emit: Emitter, x: Value, target: Value, reduction: int, delta: Any) -> Quantity:
    require(isinstance(delta, (int, float)) and delta > 0)
    first, second = _operands(emit, reduction, x, target)
    distance = abs(first - second)
    near = distance.apply(aten.clamp_max.default, delta)
    return near * (distance - near * 0.5)


@rule("huber_loss", dtypes=REALS)
def huber(emit: Emitter, x: Value, target: Value, reduction: int, delta: Any) -> None:
    _reduce(emit, _huber(emit, x, target, reduction, delta), reduction)


@rule("smooth_l1_loss", dtypes=REALS)
def smooth_l1(emit: Emitter, x: Value, target: Value, reduction: int, beta: Any) -> None:
    losses = _huber(emit, x, target, reduction, beta)
    _reduce(emit, losses if beta == 1 else losses / beta, reduction)


@rule("huber_loss_backward smooth_l1_loss_backward", dtypes=REALS)
def huber_backward(emit: Emitter, grad: Value, x: Value, target: Value, reduction: int, delta: Any) -> None:
    require(isinstance(delta, (int, float)) and delta > 0)
    first, second = _operands(emit, reduction, x, target, grad)
    slope = (first - second).apply(aten.clamp.default, -delta, delta)
    factor = 1 if emit.call.op is aten.huber_loss_backward.default else 1 / delta
    (_averaged(slope, factor, reduction) * grad).into(emit.out)


def _expect_between(emit: Emitter, x: Value, low: float, high: float) -> None:
    """Or else the call runs in ATen, which raises its error."""
    emit.kernel("expect_between", [], [x], floats=[low, high], may_fail=True)


@rule("_assert_async _assert_async.msg", dtypes={torch.bool}, exact=True)
def assert_true(emit: Emitter, x: Value, *message: str) -> None:
    require(x.numel == 1)
    _expect_between(emit, x, 1, 1)


@rule("_linalg_check_errors", dtypes={torch.int32}, exact=True)
def check_status(emit: Emitter, status: Value, *for_the_message: Any) -> None:
    require(status.is_contiguous)
    _expect_between(emit, status, 0, 0)


@rule("binary_cross_entropy", dtypes=FLOATS)
def binary_cross_entropy(emit: Emitter, x: Value, target: Value, weight: Value | None, reduction: int) -> None:
    p, y = _operands(emit, reduction, x, target, weight)
    _expect_between(emit, x, 0, 1)
    _expect_between(emit, target, 0, 1)
    logs = p.apply(aten.log.default), (-p).apply(aten.log1p.default)
    if_true, if_false = (each.apply(aten.clamp_min.default, -100) for each in logs)
    _reduce(emit, ((y - 1) * if_false - y * if_true) * weight, reduction)


@rule("binary_cross_entropy_backward", dtypes=FLOATS)
def binary_cross_entropy_backward(
    emit: Emitter, grad: Value, x: Value, target: Value, weight: Value | None, reduction: int
) -> None:
    p, y = _operands(emit, reduction, x, target, weight, grad)
    slope = (p - y) * grad / ((1 - p) * p).apply(aten.clamp_min.default, 1e-12)
    _averaged(slope * weight, 1, reduction).into(emit.out)


@rule("binary_cross_entropy_with_logits", dtypes=REALS)
def binary_cross_entropy_with_logits(
    emit: Emitter, x: Value, target: Value, weight: Value | None, positive_weight: Value | None, reduction: int
) -> None:
    logit, y = _operands(emit, reduction, x, target, weight, positive_weight)
    log_p = logit.apply(aten.clamp_max.default, 0) - (-abs(logit)).apply(aten.exp.default).apply(aten.log1p.default)
    if positive_weight:
        log_p *= (Quantity.of(emit, positive_weight) - 1) * y + 1
    _reduce(emit, ((1 - y) * logit - log_p) * weight, reduction)


def _likelihood(
    x: Value, target: Value, weight: Value | None, reduction: int, loss: Value, total_weight: Value
) -> list[Value]:
    """The operands of likelihood.cpp, in the order of its forward kernel."""
    require(x.ndim == 2 and 0 not in x.sizes and target.sizes == x.sizes[:1] and target.dtype is torch.int64)
    require(reduction in (_NONE, _MEAN, _SUM) and loss.sizes == (target.sizes if reduction == _NONE else ()))
    require(x.dtype in REALS and x.dtype is loss.dtype is total_weight.dtype and total_weight.ndim == 0)
    require(weight is None or (weight.sizes == x.sizes[1:] and weight.dtype is x.dtype))
    return [loss if loss.ndim else unsqueezed(loss, 0), unsqueezed(total_weight, 0), x, target, *filter(None, [weight])]


@rule("nll_loss_forward", dtypes=REALS | {torch.int64})
def nll(emit: Emitter, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Size) -> None:
    require(is_static(ignored))
    operands = _likelihood(x, target, weight, reduction, *results_of(emit))
    emit.kernel("nll_loss", operands[:2], operands[2:], [reduction, ignored], may_fail=True)


@rule("nll_loss_backward", dtypes=REALS | {torch.int64}, exact=True)
def nll_backward(emit: Emitter, grad: Value, x: Value, target: Value, *args: Any) -> None:
    weight, reduction, ignored, total_weight = args
    require(is_static(ignored) and (not emit.exact or x.dtype in FLOATS))
    operands = _likelihood(emit.out, target, weight, reduction, grad, total_weight)
    emit.kernel("nll_loss_backward", [operands.pop(2)], operands, [reduction, ignored], may_fail=True)


@rule("multinomial", dtypes=FLOATS | {torch.int64}, exact=True)
def multinomial(emit: Emitter, weights: Value, samples: Size, replaces: bool, generator: Any) -> None:
    """Eager's own method for one sample: each class waits an exponential time at its rate, and the first wins."""
    require(samples == 1 and weights.ndim in (1, 2) and weights.dtype in FLOATS and weights.is_contiguous)
    require(is_static(weights.sizes[-1]) and weights.sizes[-1] <= 1 << 24 and 0 not in weights.sizes)
    limits = torch.finfo(weights.dtype)
    _expect_between(emit, weights, 0, limits.max)
    largest = Quantity(emit, weights).reduced("amax", [weights.ndim - 1])
    _expect_between(emit, largest.value, limits.tiny * limits.eps, limits.max)
    waits = Value.fresh(weights.sizes, weights.dtype)
    emit.aten(aten.exponential_.default, waits, waits, generator=generator)
    emit.aten(aten.argmax.default, emit.out, (Quantity(emit, weights) / waits).value, -1, True)
