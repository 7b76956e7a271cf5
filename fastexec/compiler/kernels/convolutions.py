"""The C++ statement for a convolution."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fastexec.compiler.kernels import rule, statements, views
from fastexec.compiler.kernels.operand import Operand

# Floats of patches that leave room in L1 for the weights.
_PATCHES_IN_L1 = 6144
# Patches come in multiples of a tile's width where they can.
_TILE_WIDTH = 64
# The depthwise kernel holds a vector for each tap on the stack.
_MOST_DEPTHWISE_TAPS = views.SCRATCH // 16


class _Axis(NamedTuple):
    """The first arguments of ``fastexec::Axis``."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def is_pointwise(self) -> bool:
        return self.taps == 1 and self.padding == 0 and self.inputs == self.outputs


def convolution(
    out: Operand,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str | None = None,
    threads: int,
    force: bool = False,
) -> str | None:
    """A 1-D or 2-D convolution that is not transposed, or None to keep the library."""
    activation_type = views.activation_type(activation)
    if not views.all_float32(out, x, weight, bias) or len(x.sizes) not in (3, 4):
        return None
    if views.is_empty(out):
        return views.NOTHING_TO_DO
    if views.is_empty(x):
        return None
    axes = _axes(out, x, weight, stride, padding, dilation)
    if len(axes) == 1:
        axes.insert(0, _Axis(1, 1, 1, 1, 0, 1))
        out, x, weight = (views.unsqueeze(operand, 2) for operand in (out, x, weight))
    elif axes[1].outputs == 1:  # The kernels copy along the last axis, so it should be the long one.
        axes.reverse()
        out, x, weight = map(views.transpose, (out, x, weight))

    flat_out, flat_weight = views.flatten(out, 2), _flatten_filters(weight)
    if flat_out is None or flat_weight is None:
        return None
    out, (filters, steps) = flat_out, flat_weight
    batch, all_filters, positions = out.sizes
    channels, depth = weight.sizes[1], filters.sizes[1]
    if not force:
        if not rule.convolution_wins(batch, groups, all_filters // groups, positions, depth):
            return None
        threads = rule.threads_for(batch * groups * rule.effort(all_filters // groups, positions, depth), threads)
    if bias is not None:
        bias = views.broadcast(views.unsqueeze(bias, 1), (all_filters, positions))

    pixels = views.flatten(x, 2)
    if groups == 1 and pixels is not None and all(axis.is_pointwise for axis in axes):
        repeated = views.broadcast(filters, (batch, all_filters, depth))
        return statements.matmul(out, repeated, pixels, bias=bias, activation=activation, threads=threads, force=True)

    axis_types = [views.template("Axis", [*axis, step]) for axis, step in zip(axes, steps[1:], strict=True)]
    window = views.template("Window", [*axis_types, channels, steps[0]])
    channels_last = x.sizes[1] > 1 and x.strides[1] == 1
    if channels_last and channels == 1 and all_filters == groups and depth <= _MOST_DEPTHWISE_TAPS:
        return views.call(
            "depthwise_convolution",
            [batch, groups, window, activation_type, threads],
            [views.matrices(views.unsqueeze(out, 1), writable=True), *map(views.matrices, (x, filters, bias))],
        )
    if depth > views.SCRATCH:
        return None
    channels_last = (channels_last and channels > 1) or (out.strides[1] == 1 and all_filters > groups)
    block = _patch_block(positions, depth)
    return views.call(
        "convolution",
        [batch, groups, all_filters // groups, window, block, channels_last, activation_type, threads],
        [
            views.matrices(views.split(out, 1, groups), writable=True),
            views.matrices(x),
            views.matrices(views.split(filters, 0, groups)),
            views.matrices(None if bias is None else views.split(bias, 0, groups)),
        ],
    )


def _axes(out: Operand, x: Operand, weight: Operand, *settings: Sequence[int]) -> list[_Axis]:
    rank = len(x.sizes) - 2
    # As in ATen, a setting with one value applies to every axis.
    per_axis = [list(setting) * rank if len(setting) == 1 else setting for setting in settings]
    return [_Axis(*axis) for axis in zip(x.sizes[2:], out.sizes[2:], weight.sizes[2:], *per_axis, strict=True)]


def _flatten_filters(weight: Operand) -> tuple[Operand, list[int]] | None:
    """The weight with a row for each filter in the order of memory, and the steps of its dimensions along a row."""
    order = sorted((1, 2, 3), key=lambda dim: -weight.strides[dim])
    sizes = tuple(weight.sizes[dim] for dim in order)
    strides = tuple(weight.strides[dim] for dim in order)
    filters = views.flatten(replace(weight, sizes=(weight.sizes[0], *sizes), strides=(weight.strides[0], *strides)), 1)
    if filters is None:
        return None
    return filters, [math.prod(sizes[order.index(dim) + 1 :]) for dim in (1, 2, 3)]


def _patch_block(positions: int, depth: int) -> int:
    """How many output positions to gather at a time."""
    block = max(_TILE_WIDTH, _PATCHES_IN_L1 // depth // _TILE_WIDTH * _TILE_WIDTH)
    while block * depth > views.SCRATCH:
        block //= 2
    return min(block, positions)
