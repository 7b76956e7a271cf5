"""Gives float32 convolutions to the kernel "planar_convolution", with the BatchNorm, residual and clamp that follow.

It keeps torch's usual layout, in which each channel is a plane, so nothing is reordered along a chain of layers.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from fastexec.graph.nodes import AtenCall, Kernel
from fastexec.graph.values import Size, Value, is_static
from fastexec.passes.groups import Finder, Flow, is_dense, name_of, result_of
from fastexec.passes.rules.convolutions import axis_settings, in_two_dimensions
from fastexec.passes.rules.pooling import window_settings
from fastexec.passes.table import Declined, require
from fastexec.passes.windows import left_out

#: The kernel's lanes run along the outputs of an image. For fewer than these, the kernel "convolution" is faster.
_FEWEST_POSITIONS = 48
#: The same where it also saves a pass over the outputs, as for BatchNorm or for pooling's positions.
_FEWEST_IF_SAVING = 16
_NORMS = ("native_batch_norm", "_native_batch_norm_legit_no_training")
_CLAMPS = ("relu", "hardtanh", "clamp", "clamp_min")
_UNBOUNDED = -math.inf, math.inf


@dataclass(frozen=True)
class _Layer:
    """The calls that have been recognised so far, of which the last makes the result, and the kernel's operands."""

    calls: tuple[AtenCall, ...]
    settings: tuple[Size, ...]
    norm: tuple[Value | None, ...] = (None,) * 4  # mean, variance, gain and offset
    eps: float = 0.0
    residual: Value | None = None
    bounds: tuple[float, float] = _UNBOUNDED

    def kernel(self) -> Kernel:
        x, weight, bias = self.calls[0].args[:3]
        optional = [bias, *self.norm, self.residual and in_two_dimensions(self.residual)]
        reads = in_two_dimensions(x), in_two_dimensions(weight), *filter(None, optional)
        out, ints = in_two_dimensions(result_of(self.calls[-1])), (*self.settings, left_out(optional))
        remark = ", ".join(name_of(call).partition(".")[0] for call in self.calls[1:])
        return Kernel("planar_convolution", (out,), reads, ints, (self.eps, *self.bounds), remark=remark)


def _is_image(value: Value) -> bool:
    return value.dtype is torch.float32 and value.ndim in (3, 4) and (value.sizes[-1] == 1 or value.strides[-1] == 1)


def _is_for_each_channel(vector: Value | None, image: Value) -> bool:
    return vector is None or (vector.dtype is torch.float32 and vector.sizes == image.sizes[1:2])


def _convolution_of(call: AtenCall) -> _Layer:
    """The kernel cannot leave a call to ATen, so all that eager would refuse is declined here."""
    x, weight, bias, stride, padding, dilation, transposed, output_padding, groups = call.args
    out, settings = result_of(call), axis_settings(x, weight, stride, padding, dilation, output_padding, groups)
    require(all(map(_is_image, (x, weight, out))) and is_dense(out) and weight.narrowed(0, 0, 1).is_contiguous)
    require(is_static(*settings, *weight.sizes) and _is_for_each_channel(bias, out))
    require(min(*settings[:2], *settings[4:]) > 0 and min(settings[2:4]) >= 0)
    if transposed:
        require(settings == [*in_two_dimensions(weight).sizes[2:], 0, 0, 1, 1, 1] and x.sizes[1] == weight.sizes[0])
    else:
        require(x.sizes[1] == groups * weight.sizes[1] and weight.sizes[0] % groups == 0)
    return _Layer((call,), (*settings, int(transposed)))


def _bounds_of(call: AtenCall) -> tuple[float, float]:
    given: list[Any] = [0] if name_of(call) == "relu" else list(call.args[1:])
    lowest, highest = (
        default if each is None else each for each, default in zip([*given, None], _UNBOUNDED, strict=False)
    )
    require(all(type(each) in (int, float) and (abs(each) < 1e38 or math.isinf(each)) for each in (lowest, highest)))
    require(lowest <= highest)
    return float(lowest), float(highest)


def _with_next(flow: Flow, layer: _Layer) -> _Layer:
    """Take in the call that uses the result, if it is the next of: BatchNorm in evaluation, a residual, a clamp."""
    y, call = result_of(layer.calls[-1]), flow.follower(layer.calls[-1], *_NORMS, "add.Tensor", *_CLAMPS)
    name, out, longer = name_of(call), result_of(call), replace(layer, calls=(*layer.calls, call))

    def is_like_y(value: Any) -> bool:
        return type(value) is Value and value.dtype is y.dtype and value.sizes == y.sizes and value.is_contiguous

    def is_y(value: Any) -> bool:
        return is_like_y(value) and value.buffer is y.buffer

    require(is_like_y(out) and out.is_whole and layer.bounds == _UNBOUNDED)
    if name == "add.Tensor":
        first, second, alpha = call.args
        ours, other = (first, second) if is_y(first) else (second, first)
        is_transposed = layer.settings[-1]
        require(is_y(ours) and is_like_y(other) and type(alpha) in (int, float) and alpha == 1)
        require(layer.residual is None and not is_transposed)
        return replace(longer, residual=other)
    require(is_y(call.args[0]))
    if name in _CLAMPS:
        return replace(longer, bounds=_bounds_of(call))
    _, gain, offset, mean, variance, *_, eps = call.args
    is_training = name == "native_batch_norm" and call.args[5]
    require(len(layer.calls) == 1 and not is_training and mean and variance and type(eps) is float and eps > 0)
    require(all(_is_for_each_channel(each, y) for each in (gain, offset, mean, variance)))
    return replace(longer, norm=(mean, variance, gain, offset), eps=eps)


def _find_convolution(flow: Flow, call: AtenCall) -> None:
    found = [_convolution_of(call)]
    with contextlib.suppress(Declined):
        while True:
            found.append(_with_next(flow, found[-1]))
    x, is_transposed = call.args[0], found[0].settings[-1]
    positions = math.prod((x if is_transposed else result_of(call)).sizes[2:])
    for layer in reversed(found):
        saves = is_transposed or any(layer.norm)
        require(not is_static(positions) or positions >= (_FEWEST_IF_SAVING if saves else _FEWEST_POSITIONS))
        if flow.replace(layer.calls, layer.kernel()):
            return


def _find_max_pool(flow: Flow, call: AtenCall) -> None:
    """Only a backward pass needs the positions of the largest elements. `replace` sees whether anything reads them."""
    x, out = call.args[0], result_of(call)
    require(_is_image(x) and is_dense(out))
    require(not is_static(out.numel) or math.prod(out.sizes[-2:]) >= _FEWEST_IF_SAVING)
    settings = window_settings(*call.args[1:5])
    require(min(settings[1::4] + settings[3::4]) > 0 and min(settings[2::4]) >= 0)
    out, x = (each.expanded((1, *each.sizes)[-4:]) for each in (out, x))
    flow.replace([call], Kernel("planar_max_pool", (out,), (x,), tuple(settings)))


FINDERS: dict[str, Finder] = {"convolution": _find_convolution, "max_pool2d_with_indices": _find_max_pool}
