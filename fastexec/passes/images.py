"""Gives max pooling, and each float32 convolution with the BatchNorm, residual and clamp that follow, to one kernel.

There are two such kernels for convolutions, for planar images and for those with channels last. This pass names the
first if that can take the call as it is. passes/layouts.py then has the last word, and reorders operands if need be.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch

from fastexec.graph.nodes import AtenCall, Kernel
from fastexec.graph.values import Size, Value, is_static
from fastexec.passes.groups import Finder, Flow, is_dense, name_of, result_of
from fastexec.passes.rules.convolutions import axis_settings, in_two_dimensions
from fastexec.passes.rules.pooling import window_settings
from fastexec.passes.table import Declined, require
from fastexec.passes.windows import has_channels_last, left_out

PLANAR, CHANNELS_LAST = "planar_convolution", "channels_last_convolution"
WEIGHT_GRADIENT = "channels_last_weight_gradient"
#: With channels last, the lanes of a vector run along them. These fill the widest vector.
FEWEST_CHANNELS = 16
#: As in channels_last/geometry.h.
_MOST_TAPS = 1024
#: For fewer outputs of each filter than these, the kernel "convolution" is faster.
_FEWEST_POSITIONS = 48
#: The same where a pass over the outputs is saved too, as for BatchNorm or for pooling's positions.
_FEWEST_IF_SAVING = 16
#: The same for channels last, where the weight is packed once.
_FEWEST_IF_PACKED = 6
_NORMS = ("native_batch_norm", "_native_batch_norm_legit_no_training")
_CLAMPS = ("relu", "hardtanh", "clamp", "clamp_min")
_UNBOUNDED = -math.inf, math.inf


@dataclass(frozen=True)
class Convolution:
    """What decides which kernel suits a convolution: the four sizes of its weight, and the ints of either kernel."""

    weight: tuple[int, ...]
    ints: tuple[int, ...]

    @classmethod
    def of(cls, kernel: Kernel) -> Self:
        return cls(kernel.reads[1].sizes, kernel.ints)

    @property
    def groups(self) -> int:
        return self.ints[6]

    @property
    def is_transposed(self) -> bool:
        return bool(self.ints[7])

    @property
    def has_residual(self) -> bool:
        return not self.ints[8] >> 5 & 1

    @property
    def allows_large_squares(self) -> bool:
        return any(self.ints[9:])

    @property
    def filters(self) -> int:
        """Of one group."""
        return self.weight[1] if self.is_transposed else self.weight[0] // self.groups

    @property
    def takes_planes(self) -> bool:
        return not self.is_transposed or self.ints[:7] == (*self.weight[2:], 0, 0, 1, 1, 1)

    @property
    def takes_channels_last(self) -> bool:
        """Groups of a few filters would leave most lanes idle, unless it is depthwise."""
        is_depthwise = self.weight[:2] == (self.groups, 1) and not self.is_transposed
        fills_lanes = self.groups >= FEWEST_CHANNELS if is_depthwise else self.groups == 1 or self.filters >= 8
        return fills_lanes and math.prod(self.weight[2:]) <= _MOST_TAPS

    @property
    def suits_channels_last(self) -> bool:
        return self.takes_channels_last and self.groups * self.filters >= FEWEST_CHANNELS

    def repays_reordering(self, is_exported: bool) -> bool:
        """Whether channels last is faster even for this one layer.

        Long strides and dilations make the planar kernel's copy of the image large, and it multiplies padding too.
        An exported program has Winograd's large squares.
        """
        strides, dilations, is_wide = self.ints[:2], self.ints[4:6], min(self.filters, self.weight[1]) >= 32
        if self.groups > 1 or self.weight[2] == 1:
            return False
        has_squares = is_exported and self.weight[2:] == (3, 3) and strides == dilations == (1, 1)
        return min(strides) > 4 or (is_wide and (min(dilations) > 2 or has_squares))


@dataclass(frozen=True)
class _Layer:
    """The calls that have been recognised so far, of which the last makes the result, and the kernel's operands."""

    calls: tuple[AtenCall, ...]
    settings: tuple[Size, ...]
    norm: tuple[Value | None, ...] = (None,) * 4  # mean, variance, gain and offset
    eps: float = 0.0
    residual: Value | None = None
    bounds: tuple[float, float] = _UNBOUNDED

    def kernel(self, name: str) -> Kernel:
        x, weight, bias = self.calls[0].args[:3]
        optional = [bias, *self.norm, self.residual and in_two_dimensions(self.residual)]
        reads = in_two_dimensions(x), in_two_dimensions(weight), *filter(None, optional)
        out, ints = in_two_dimensions(result_of(self.calls[-1])), (*self.settings, left_out(optional))
        remark = ", ".join(name_of(call).partition(".")[0] for call in self.calls[1:])
        return Kernel(name, (out,), reads, ints, (self.eps, *self.bounds), remark=remark)


def _is_image(value: Value) -> bool:
    return value.dtype is torch.float32 and value.ndim in (3, 4)


def _has_dense_rows(image: Value) -> bool:
    return image.sizes[-1] == 1 or image.strides[-1] == 1


def _has_dense_pixels(image: Value) -> bool:
    return image.permuted([0, *range(2, image.ndim), 1]).is_contiguous


def is_dense_image(image: Value) -> bool:
    """Whether its buffer holds just its elements, as planes or with channels last."""
    return image.is_whole and (image.is_contiguous or _has_dense_pixels(image))


def _is_for_each_channel(vector: Value | None, image: Value) -> bool:
    return vector is None or (vector.dtype is torch.float32 and vector.sizes == image.sizes[1:2])


def checked_settings(x: Value, weight: Value, *settings: Any) -> tuple[int, ...]:
    """The first eight ints of the kernels. They cannot leave a call to ATen, so this declines what eager refuses."""
    stride, padding, dilation, transposed, output_padding, groups = settings
    require(_is_image(x) and _is_image(weight) and is_static(*output_padding))
    no_extra = [0] * len(output_padding) if transposed else output_padding
    ints = axis_settings(x, weight, stride, padding, dilation, no_extra, groups)
    require(is_static(*ints, *weight.sizes) and min(*ints[:2], *ints[4:]) > 0 and min(ints[2:4]) >= 0)
    require(weight.sizes[0] % groups == 0)
    require(x.sizes[1] == (weight.sizes[0] if transposed else groups * weight.sizes[1]))
    extras = output_padding[0] if x.ndim == 4 else 0, output_padding[-1]
    require(all(0 <= extra < step for extra, step in zip(extras, ints[:2], strict=True)))
    return (*ints, int(transposed))


def _convolution_of(call: AtenCall) -> _Layer:
    (x, weight, bias, *settings), out = call.args, result_of(call)
    require(_is_image(out) and is_dense_image(out) and _is_for_each_channel(bias, out))
    return _Layer((call,), checked_settings(x, weight, *settings))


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
        is_alike = type(value) is Value and value.dtype is y.dtype and value.sizes == y.sizes
        return is_alike and (value.is_contiguous if y.is_contiguous else _has_dense_pixels(value))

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


def _kernel_for(layer: _Layer, is_exported: bool) -> str:
    call = layer.calls[0]
    (x, weight), out = call.args[:2], result_of(call)
    kind = Convolution(in_two_dimensions(weight).sizes, layer.settings)
    positions = math.prod((x if kind.is_transposed else out).sizes[2:])
    fewest = _FEWEST_IF_SAVING if kind.is_transposed or any(layer.norm) else _FEWEST_POSITIONS
    has_planes = _has_dense_rows(x) and out.is_contiguous and weight.narrowed(0, 0, 1).is_contiguous
    has_extra_outputs = any(call.args[7])
    if has_planes and kind.takes_planes and not has_extra_outputs and (not is_static(positions) or positions >= fewest):
        return PLANAR
    pixels = x.sizes[0] * positions
    require(not is_static(pixels) or pixels >= (min(fewest, _FEWEST_IF_PACKED) if is_exported else fewest))
    require(kind.takes_channels_last and (kind.is_transposed or max(x.sizes[1], out.sizes[1]) >= FEWEST_CHANNELS))
    return CHANNELS_LAST


def _find_convolution(is_exported: bool, flow: Flow, call: AtenCall) -> None:
    found = [_convolution_of(call)]
    with contextlib.suppress(Declined):
        while True:
            found.append(_with_next(flow, found[-1]))
    for layer in reversed(found):
        if flow.replace(layer.calls, layer.kernel(_kernel_for(layer, is_exported))):
            return


def _find_max_pool(flow: Flow, call: AtenCall) -> None:
    """Only a backward pass needs the positions of the largest elements. `replace` sees whether anything reads them."""
    x, out = call.args[0], result_of(call)
    settings = window_settings(*call.args[1:5])
    require(_is_image(x) and out.is_whole and min(settings[1::4] + settings[3::4]) > 0 and min(settings[2::4]) >= 0)
    if x.ndim == 4 and is_static(x.sizes[1]) and x.sizes[1] >= FEWEST_CHANNELS and has_channels_last(x):
        require(has_channels_last(out) and settings[3::4] == [1, 1])  # without dilation, no window is all padding
        flow.replace([call], Kernel("max_pool", (out,), (x,), (*settings, 0, 0)))
        return
    require(_has_dense_rows(x) and is_dense(out))
    require(not is_static(out.numel) or math.prod(out.sizes[-2:]) >= _FEWEST_IF_SAVING)
    out, x = (each.expanded((1, *each.sizes)[-4:]) for each in (out, x))
    flow.replace([call], Kernel("planar_max_pool", (out,), (x,), tuple(settings)))


def convolution_finders(is_exported: bool) -> dict[str, Finder]:
    return {"convolution": partial(_find_convolution, is_exported)}


POOLING_FINDERS: dict[str, Finder] = {"max_pool2d_with_indices": _find_max_pool}
