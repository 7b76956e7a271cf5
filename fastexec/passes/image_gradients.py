"""Splits the backward pass of a float32 convolution into kernels for channels last, and a sum for the bias.

The gradient of the input is the transposed convolution of the output's gradient.
"""

import math
from dataclasses import replace

import torch

from fastexec.graph.nodes import AtenCall, Graph, Kernel, Node
from fastexec.graph.values import Value, is_static, simplified
from fastexec.passes.groups import name_of
from fastexec.passes.images import (
    CHANNELS_LAST,
    FEWEST_CHANNELS,
    WEIGHT_GRADIENT,
    Convolution,
    checked_settings,
    is_dense_image,
)
from fastexec.passes.rules.convolutions import in_two_dimensions
from fastexec.passes.table import Declined, require
from fastexec.passes.windows import aten, left_out

#: For fewer multiply-adds, the kernel "convolution_backward" is as fast, since it reorders nothing.
_LEAST_WORK = 1 << 21


def _require_sizes_of_a_result(grad: Value, x: Value, weight: Value, settings: list[int]) -> None:
    """Autograd gives no others, but the operator can be called with any."""
    require(grad.sizes[:2] == (x.sizes[0], weight.sizes[0]))
    for at, (inputs, outputs, taps) in enumerate(zip(x.sizes[2:], grad.sizes[2:], weight.sizes[2:], strict=True)):
        stride, padding, dilation = settings[at:6:2]
        room = simplified(inputs + 2 * padding - dilation * (taps - 1) - 1)
        require(not is_static(room, outputs) or outputs == room // stride + 1)


def _parts_of(call: AtenCall) -> list[Node]:
    grad, x, weight, _, *settings, _ = call.args
    x_grad, weight_grad, bias_grad = call.results
    require(call.is_on_host)
    require(all(each.dtype is torch.float32 and not each.is_lazy and 0 not in each.sizes for each in call.reads))
    *ints, is_transposed = checked_settings(x, weight, *settings)
    require(grad.ndim == x.ndim and ints[6] == 1 and weight.sizes[0] >= FEWEST_CHANNELS)
    require(x_grad is None or is_dense_image(x_grad))
    summed = [0, *range(2, grad.ndim)]
    sums = [AtenCall(aten.sum.dim_IntList, (grad, summed, False, None), (bias_grad,))] if bias_grad else []
    grad, x, weight = map(in_two_dimensions, (grad, x, weight))
    # In a transposed convolution, the input and the output have each other's roles.
    coarse, fine = (x, grad) if is_transposed else (grad, x)
    _require_sizes_of_a_result(coarse, fine, weight, ints)
    require(fine.sizes[1] == weight.sizes[1] and Convolution(weight.sizes, (*ints, 0)).takes_channels_last)
    work = simplified(coarse.numel * math.prod(weight.sizes[1:]))
    require(not is_static(work) or work >= _LEAST_WORK)
    parts: list[Node] = [*sums]
    if weight_grad:
        parts.append(Kernel(WEIGHT_GRADIENT, (in_two_dimensions(weight_grad),), (coarse, fine), tuple(ints)))
    if x_grad:
        # No ReLU follows that could tell a rounding error from 0, so Winograd's large squares are allowed.
        own = (*ints, int(not is_transposed), left_out([None] * 6), 1)
        parts.append(
            Kernel(CHANNELS_LAST, (in_two_dimensions(x_grad),), (grad, weight), own, (0.0, -math.inf, math.inf))
        )
    return parts


def with_gradients_split(graph: Graph) -> Graph:
    def parts(node: Node) -> list[Node]:
        try:
            return _parts_of(node) if type(node) is AtenCall and name_of(node) == "convolution_backward" else [node]
        except Declined:
            return [node]

    return replace(graph, nodes=[part for node in graph.nodes for part in parts(node)])
