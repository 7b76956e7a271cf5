"""Operators that move or blend the pixels of images: upsampling, padding from the image itself, and pixel shuffles."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fastexec.graph.values import Size, Value, is_static, simplified
from fastexec.passes.select import Emitter
from fastexec.passes.table import DTYPES, require, rule
from fastexec.passes.windows import copy, has_channels_last, unsqueezed

_FLOAT32 = frozenset((torch.float32,))
#: ATen finds the nearest pixel in float, which gives the exact quotient for factors up to this.
_LARGEST_FACTOR = 8


def _resample(emit: Emitter, kernel: str, x: Value, rank: int, ints: Sequence[Size]) -> None:
    """`rank` says how many of the last dimensions are those of the image."""
    require(x.ndim == emit.out.ndim and x.ndim - rank in (1, 2) and 0 not in (*x.sizes, *emit.out.sizes))
    has_dense_rows = all(each.sizes[-1] == 1 or each.strides[-1] == 1 for each in (x, emit.out))
    is_wide = x.ndim == 4 and is_static(x.sizes[1]) and x.sizes[1] >= 16  # its channels fill a vector
    require(has_dense_rows or (is_wide and has_channels_last(x) and has_channels_last(emit.out)))
    missing = [dim for dim, is_missing in ((0, x.ndim - rank == 1), (2, rank == 1)) if is_missing]
    emit.kernel(kernel, [unsqueezed(emit.out, *missing)], [unsqueezed(x, *missing)], ints, may_decline=True)


def _require_ratios_of_sizes(x: Value, out: Value, scales: Sequence[Any]) -> None:
    """ATen goes by a given scale, which must therefore be what the sizes say."""
    for size, wanted, scale in zip(x.sizes[2:], out.sizes[2:], scales, strict=True):
        if scale is not None:
            require(type(scale) is float)
            numerator, denominator = scale.as_integer_ratio()
            require(simplified(size * numerator) == simplified(wanted * denominator))


@rule("upsample_nearest1d upsample_nearest2d", dtypes=_FLOAT32, exact=True)
def upsample_nearest(emit: Emitter, x: Value, sizes: Any, *scales: Any) -> None:
    _require_ratios_of_sizes(x, emit.out, scales)
    for size, wanted in zip(x.sizes[2:], emit.out.sizes[2:], strict=True):
        require(any(simplified(size * factor) == wanted for factor in range(1, _LARGEST_FACTOR + 1)))
        require(wanted < 2**20 if is_static(wanted) else any(wanted == simplified(size * 2**n) for n in range(4)))
    _resample(emit, "upsample_nearest", x, len(scales), ())


@rule("upsample_linear1d upsample_bilinear2d", dtypes=_FLOAT32)
def upsample_linear(emit: Emitter, x: Value, sizes: Any, aligns_corners: bool, *scales: Any) -> None:
    _require_ratios_of_sizes(x, emit.out, scales)
    _resample(emit, "upsample_linear", x, len(scales), [int(aligns_corners)])


def _pad(kernel: str, emit: Emitter, x: Value, pads: Sequence[Size]) -> None:
    """The kernel declines a reflection that is longer than the image, for which eager raises."""
    require(len(pads) in (2, 4) and is_static(*pads) and min(pads) >= 0)
    _resample(emit, kernel, x, len(pads) // 2, [pads[2] if len(pads) == 4 else 0, pads[0]])


rule("reflection_pad1d reflection_pad2d", dtypes=_FLOAT32, exact=True)(partial(_pad, "pad_reflecting"))
rule("replication_pad1d replication_pad2d", dtypes=_FLOAT32, exact=True)(partial(_pad, "pad_replicating"))


def _matching_parts(fine: Value, coarse: Value, factor: int) -> list[tuple[Value, Value]]:
    """For each column of a block of `fine`, the view of its pixels, and that of the channels of `coarse` with them."""
    require(fine.ndim == coarse.ndim >= 3 and is_static(factor) and 0 < factor <= _LARGEST_FACTOR)
    require(0 not in fine.sizes and fine.ndim < 8)
    sizes = (*fine.sizes[:-2], factor, *coarse.sizes[-2:])
    *outer, channel, row, column = fine.strides
    fine_strides = [*outer, channel, row, simplified(row * factor), simplified(column * factor)]
    *outer, channel, row, across = coarse.strides
    coarse_strides = [*outer, simplified(channel * factor**2), simplified(channel * factor), row, across]
    return [
        (fine.window(sizes, fine_strides, at * column), coarse.window(sizes, coarse_strides, at * channel))
        for at in range(factor)
    ]


@rule("pixel_shuffle", dtypes=DTYPES, exact=True)
def pixel_shuffle(emit: Emitter, x: Value, factor: int) -> None:
    for fine, coarse in _matching_parts(emit.out, x, factor):
        copy(emit, fine, coarse)


@rule("pixel_unshuffle", dtypes=DTYPES, exact=True)
def pixel_unshuffle(emit: Emitter, x: Value, factor: int) -> None:
    for fine, coarse in _matching_parts(x, emit.out, factor):
        copy(emit, coarse, fine)
