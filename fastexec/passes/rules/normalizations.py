"""Softmax, and layer, group and batch norm, with their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fastexec.graph.values import Size, Value, contiguous_strides, is_static, simplified
from fastexec.passes.formulas import REALS
from fastexec.passes.quantities import Quantity
from fastexec.passes.select import Emitter
from fastexec.passes.table import FLOATS, HALVES, require, rule
from fastexec.passes.windows import as_lines, aten, axes, count_of, may_be_within, on_lines, results_of, unsqueezed

#: ATen makes fewer passes over memory than these decompositions, which wins once its call is paid for.
_MOST_DECOMPOSED = 1 << 13


def _require_few(x: Value, times: int = 1) -> None:
    require(is_static(x.numel) and x.numel <= _MOST_DECOMPOSED * (times if x.is_contiguous else 1))


def _softmax(kernel: str, emit: Emitter, x: Value, dim: int, half_to_float: bool) -> None:
    require(not half_to_float)
    dims = axes(dim, x.ndim)
    on_lines(emit, kernel, [as_lines(emit.out, dims)], [as_lines(x, dims)])


rule("_softmax", dtypes=REALS)(partial(_softmax, "softmax"))
rule("_log_softmax", dtypes=REALS)(partial(_softmax, "log_softmax"))


@rule("_safe_softmax", dtypes=REALS)
def safe_softmax(emit: Emitter, x: Value, dim: int, dtype: torch.dtype | None) -> None:
    require(dtype in (None, x.dtype))
    dims = axes(dim, x.ndim)
    on_lines(emit, "softmax", [as_lines(emit.out, dims)], [as_lines(x, dims)], 1.0)


def _softmax_backward(kernel: str, emit: Emitter, grad: Value, y: Value, dim: int, dtype: torch.dtype) -> None:
    require(
        grad.sizes == y.sizes and grad.dtype is y.dtype is dtype and (dtype not in HALVES or may_be_within(y, 1 << 15))
    )
    dims = axes(dim, y.ndim)
    on_lines(emit, kernel, [as_lines(emit.out, dims)], [as_lines(grad, dims), as_lines(y, dims)])


rule("_softmax_backward_data", dtypes=REALS)(partial(_softmax_backward, "softmax_backward"))
rule("_log_softmax_backward_data", dtypes=REALS)(partial(_softmax_backward, "log_softmax_backward"))


def _require_parameters(x: Value, sizes: Sequence[Size], *parameters: Value | None) -> None:
    """They share the input's dtype, or are all float32 beside 16 bits."""
    given = [each for each in parameters if each is not None]
    require(all(each.sizes == tuple(sizes) for each in given) and 0 not in x.sizes)
    dtypes = {each.dtype for each in given}
    require(dtypes <= {x.dtype} or (x.dtype in HALVES and dtypes == {torch.float32}))


def _last_dims(x: Value, shape: Sequence[Size]) -> range:
    require(shape and x.sizes[-len(shape) :] == tuple(shape))
    return range(x.ndim - len(shape), x.ndim)


def _for_each_line(emit: Emitter, parameter: Value | None, lines: Value) -> Value | None:
    return parameter and as_lines(parameter, range(parameter.ndim), emit).expanded(lines.sizes)


@rule("native_layer_norm", dtypes=REALS)
def layer_norm(emit: Emitter, x: Value, shape: Any, weight: Value | None, bias: Value | None, eps: Any) -> None:
    _require_parameters(x, shape, weight, bias)
    require(isinstance(eps, (int, float)))
    dims = _last_dims(x, shape)
    lines = as_lines(x, dims, emit)
    reads = [lines, _for_each_line(emit, weight, lines), _for_each_line(emit, bias, lines)]
    on_lines(emit, "layer_norm", [as_lines(each, dims) for each in results_of(emit)], reads, eps)


@rule("native_layer_norm_backward", dtypes=REALS)
def layer_norm_backward(
    emit: Emitter, grad: Value, x: Value, shape: Any, mean: Value, scale: Value, weight: Any, bias: Any, wanted: Any
) -> None:
    _require_parameters(x, shape, weight, bias)
    dims = _last_dims(x, shape)
    outer = range(dims[0])
    _require_parameters(x, (*x.sizes[: dims[0]], *[1] * len(dims)), mean, scale)
    require(grad.sizes == x.sizes and grad.dtype is x.dtype)
    x_grad, weight_grad, bias_grad = emit.call.results
    require(not weight_grad or may_be_within(x, 1 << 18))  # its terms must stay in the cache
    terms = weight_grad and Value.fresh(x.sizes, torch.float32 if x.dtype in HALVES else x.dtype)
    if x_grad or terms:
        reads = [as_lines(each, dims, emit) for each in (grad, x, mean, scale)]
        writes = [each and as_lines(each, dims) for each in (x_grad, terms)]
        on_lines(emit, "layer_norm_backward", writes, [*reads, _for_each_line(emit, weight, reads[1])])
    for out, summed in ((weight_grad, terms), (bias_grad, grad)):
        if out and summed:
            Quantity(emit, summed).reduced("sum", outer, out)


def _shaped(x: Value, *sizes: Size) -> Value:
    require(x.is_contiguous and x.numel == count_of(x.window(sizes, sizes), range(len(sizes))))
    return x.window(sizes, contiguous_strides(sizes))


def _require_groups(x: Value, batch: Size, channels: Size, groups: int) -> None:
    require(x.ndim >= 2 and x.sizes[:2] == (batch, channels) and is_static(channels) and groups > 0)
    require(channels % groups == 0)


@rule("native_group_norm", dtypes=REALS)
def group_norm(
    emit: Emitter, x: Value, weight: Any, bias: Any, batch: Size, channels: Size, area: Size, groups: int, eps: Any
) -> None:
    _require_groups(x, batch, channels, groups)
    _require_parameters(x, [channels], weight, bias)
    require(isinstance(eps, (int, float)))
    if emit.has_rival:
        _require_few(x, 16)
    out, mean, scale = results_of(emit)
    plain = Value.fresh((batch, channels, area), torch.float32 if x.dtype in HALVES else x.dtype)
    grouped = (batch, groups, simplified(channels // groups * area))
    writes = [_shaped(plain, *grouped), unsqueezed(mean, 2), unsqueezed(scale, 2)]
    on_lines(emit, "layer_norm", writes, [_shaped(x, *grouped), None, None], eps)
    scaled = Quantity(emit, plain) * (weight and unsqueezed(weight, 1))
    (scaled + unsqueezed(bias, 1) if bias else scaled).into(_shaped(out, *plain.sizes))


@rule("native_group_norm_backward", dtypes=REALS)
def group_norm_backward(emit: Emitter, grad: Value, x: Value, mean: Value, scale: Value, *args: Any) -> None:
    weight, batch, channels, area, groups, _ = args
    _require_groups(x, batch, channels, groups)
    _require_parameters(x, [channels], weight)
    _require_parameters(x, [batch, groups], mean, scale)
    require(grad.sizes == x.sizes and grad.dtype is x.dtype)
    x_grad, weight_grad, bias_grad = emit.call.results
    _require_few(x, 2)
    split = (batch, groups, channels // groups, area)
    incoming = Quantity.of(emit, _shaped(grad, *split))
    x, mean, scale = _shaped(x, *split), unsqueezed(mean, 2, 3), unsqueezed(scale, 2, 3)
    if x_grad:
        weighted = incoming * (weight and _shaped(weight, *split[1:3], 1))
        reads = [as_lines(each, (2, 3)) for each in (weighted.value, x, mean, scale)]
        on_lines(emit, "layer_norm_backward", [as_lines(_shaped(x_grad, *split), (2, 3)), None], [*reads, None])
    if weight_grad:
        ((Quantity.of(emit, x) - mean) * scale * incoming).reduced("sum", (0, 3), _shaped(weight_grad, *split[1:3]))
    if bias_grad:
        incoming.reduced("sum", (0, 3), _shaped(bias_grad, *split[1:3]))


def _by_channel(x: Value, *parameters: Value | None) -> tuple[list[int], list[Any]]:
    """The dimensions that batch norm reduces, and its parameters as they broadcast."""
    require(x.ndim >= 2)
    _require_parameters(x, x.sizes[1:2], *parameters)
    dims = [0, *range(2, x.ndim)]
    return dims, [each and unsqueezed(each, *dims) for each in parameters]


@rule("native_batch_norm _native_batch_norm_legit", dtypes=REALS)
def batch_norm(emit: Emitter, x: Value, *args: Any) -> None:
    *parameters, training, momentum, eps = args
    dims, (weight, bias, running_mean, running_var) = _by_channel(x, *parameters)
    require(isinstance(eps, (int, float)) and eps > 0 and bool(running_mean) == bool(running_var))
    if emit.has_rival:
        _require_few(x, 128 if training else 4)
    out, saved_mean, saved_scale = results_of(emit)
    wide, count = Quantity.of(emit, x), count_of(x, dims)
    if training:
        require(count != 1 and isinstance(momentum, (int, float)))
        mean = wide.reduced("mean", dims)
        centered = wide - mean
        squares = centered.reduced("sum_of_squares", dims)
        scale = (squares / count + eps).apply(aten.rsqrt.default)
        mean.into(unsqueezed(saved_mean, *dims))
        scale.into(unsqueezed(saved_scale, *dims))
        if running_mean:
            for running, seen in ((running_mean, mean), (running_var, squares / simplified(count - 1))):
                (seen * momentum + Quantity.of(emit, running) * (1 - momentum)).into(running)
    else:
        require(running_mean and saved_mean.numel == saved_scale.numel == 0)
        centered, scale = wide - running_mean, (Quantity.of(emit, running_var) + eps).apply(aten.rsqrt.default)
    scaled = centered * (scale * weight)
    (scaled + bias if bias else scaled).into(out)


@rule("_native_batch_norm_legit.no_stats", dtypes=REALS)
def batch_norm_without_statistics(emit: Emitter, x: Value, weight: Any, bias: Any, *args: Any) -> None:
    batch_norm(emit, x, weight, bias, None, None, *args)


@rule("_native_batch_norm_legit_no_training", dtypes=REALS)
def batch_norm_in_evaluation(emit: Emitter, x: Value, *args: Any) -> None:
    batch_norm(emit, x, *args[:4], False, *args[4:])


@rule("native_batch_norm_backward", dtypes=REALS)
def batch_norm_backward(emit: Emitter, grad: Value, x: Value, weight: Any, *args: Any) -> None:
    *statistics, training, eps, _ = args
    dims, (weight, mean, spread) = _by_channel(x, weight, *(statistics[2:] if training else statistics[:2]))
    require(mean and spread and grad.sizes == x.sizes and grad.dtype is x.dtype)
    x_grad, weight_grad, bias_grad = emit.call.results
    _require_few(x)
    scale = Quantity.of(emit, spread) if training else (Quantity.of(emit, spread) + eps).apply(aten.rsqrt.default)
    incoming, centered, count = Quantity.of(emit, grad), Quantity.of(emit, x) - mean, count_of(x, dims)
    total, product = incoming.reduced("sum", dims), (centered * incoming).reduced("sum", dims) * scale
    total.into(bias_grad and unsqueezed(bias_grad, *dims))
    product.into(weight_grad and unsqueezed(weight_grad, *dims))
    level, slope, factor = total / count, product * scale / count, scale * weight
    ((incoming - level - centered * slope if training else incoming) * factor).into(x_grad)


def _beside_rows(direction: Value, dim: int, *vectors: Value) -> tuple[list[int], list[Value]]:
    """The dimensions that weight norm reduces, and the vectors along the one that is left as they broadcast."""
    require(direction.ndim >= 2 and dim in (0, direction.ndim - 1) and 0 not in direction.sizes)
    require(direction.is_contiguous and all(each.dtype is direction.dtype for each in vectors))
    sizes = [size if at == dim else 1 for at, size in enumerate(direction.sizes)]
    return [at for at in range(direction.ndim) if at != dim], [_shaped(each, *sizes) for each in vectors]


@rule("_weight_norm_interface", dtypes=FLOATS)
def weight_norm(emit: Emitter, direction: Value, gain: Value, dim: int) -> None:
    out, saved_norms = results_of(emit)
    dims, (gain, saved_norms) = _beside_rows(direction, dim, gain, saved_norms)
    norms = Quantity(emit, direction).reduced("sum_of_squares", dims).apply(aten.sqrt.default)
    norms.into(saved_norms)
    (Quantity(emit, direction) * (Quantity(emit, gain) / norms)).into(out)


@rule("_weight_norm_interface_backward", dtypes=FLOATS)
def weight_norm_backward(emit: Emitter, grad: Value, direction: Value, gain: Value, norms: Value, dim: int) -> None:
    direction_grad, gain_grad = results_of(emit)
    dims, (gain, norms, gain_grad) = _beside_rows(direction, dim, gain, norms, gain_grad)
    require(grad.sizes == direction.sizes and grad.dtype is direction.dtype and grad.is_contiguous)
    along = (Quantity(emit, grad) * direction).reduced("sum", dims) / norms
    along.into(gain_grad)
    across = Quantity(emit, grad) - Quantity(emit, direction) * (along / norms)
    (across * (Quantity(emit, gain) / norms)).into(direction_grad)
