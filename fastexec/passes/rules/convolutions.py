"""Convolutions in one and two dimensions that are not transposed. The kernels check the sizes, and take small ones."""

from collections.abc import Sequence
from typing import Any

from fastexec.graph.values import Size, Value
from fastexec.passes.select import Emitter
from fastexec.passes.table import FLOATS, HALVES, require, rule


def in_two_dimensions(value: Value) -> Value:
    if value.ndim != 3:
        return value
    return value.window((*value.sizes[:2], 1, value.sizes[2]), (*value.strides[:2], 0, value.strides[2]))


def axis_settings(x: Value, weight: Value, *settings: Any) -> list[Size]:
    """Stride, padding and dilation, each down and across, and the number of groups."""
    stride, padding, dilation, output_padding, groups = settings
    require(x.ndim == weight.ndim and x.ndim in (3, 4) and all(each == 0 for each in output_padding))

    def pair(setting: Sequence[Size], neutral: int) -> Sequence[Size]:
        require(len(setting) in (1, x.ndim - 2))
        return (neutral if x.ndim == 3 else setting[0], setting[-1])

    require(len(output_padding) in (1, x.ndim - 2))
    return [*pair(stride, 1), *pair(padding, 0), *pair(dilation, 1), groups]


def _settings(x: Value, weight: Value, *settings: Any) -> list[Size]:
    stride, padding, dilation, transposed, *others = settings
    require(not transposed)
    return axis_settings(x, weight, stride, padding, dilation, *others)


@rule("convolution", dtypes=FLOATS | HALVES)
def convolution(emit: Emitter, x: Value, weight: Value, bias: Value | None, *settings: Any) -> None:
    reads = [in_two_dimensions(x), in_two_dimensions(weight), *([] if bias is None else [bias])]
    emit.kernel("convolution", [in_two_dimensions(emit.out)], reads, _settings(x, weight, *settings), may_decline=True)


@rule("convolution_backward", dtypes=FLOATS)
def convolution_backward(emit: Emitter, grad: Value, x: Value, weight: Value, _: Any, *settings: Any) -> None:
    require(grad.ndim == x.ndim)
    writes = [in_two_dimensions(each) for each in emit.call.writes]
    reads = [in_two_dimensions(each) for each in (grad, x, weight)]
    ints = [*_settings(x, weight, *settings[:-1]), *(int(each is not None) for each in emit.call.results)]
    emit.kernel("convolution_backward", writes, reads, ints, may_decline=True)
