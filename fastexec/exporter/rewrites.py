"""Writes calls that no rule takes, for their operator or their dtype, layout or sizes, as others that have kernels.

A jitted function leaves these to ATen, which is faster at them. An exported program is better off without torch.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fastexec.compat import torch_ops
from fastexec.exporter.folding import Memory, add_constant, is_constant
from fastexec.graph.nodes import AtenCall, Graph, Node
from fastexec.graph.values import Size, Value, is_static, simplified
from fastexec.passes.select import lowered
from fastexec.passes.table import Declined, require
from fastexec.passes.windows import unsqueezed

aten = torch.ops.aten
#: The most elements of a square table that a rewrite makes.
_LARGEST_TABLE = 1 << 24


class _Writer:
    """Collects the calls that replace one."""

    def __init__(self, replaced: AtenCall, memory: Memory) -> None:
        self.results, self.out, self.memory = replaced.results, replaced.writes[0], memory
        self.nodes: list[Node] = []

    def call(self, op: Any, sizes: Sequence[Size], *args: Any) -> Value:
        result = Value.fresh(sizes, self.out.dtype)
        self.nodes.append(AtenCall(op, torch_ops.all_arguments(op, args, {}), (result,)))
        return result

    def copy(self, target: Value, source: Value) -> None:
        self.nodes.append(AtenCall(aten.copy_.default, (target, source, False), (target,), (target,)))


def _every(value: Value, dim: int, start: int, step: int, count: Size) -> Value:
    part = value.narrowed(dim, start, count)
    return part.window(
        part.sizes, [simplified(each * step) if at == dim else each for at, each in enumerate(part.strides)]
    )


def _split(value: Value, dim: int, outer: Size, inner: int) -> Value:
    """One dimension as two."""
    sizes, strides = list(value.sizes), list(value.strides)
    sizes[dim : dim + 1], strides[dim : dim + 1] = [outer, inner], [simplified(strides[dim] * inner), strides[dim]]
    return value.window(sizes, strides)


def _convolution(write: _Writer, x: Value, weight: Value, bias: Value | None, *settings: Any) -> None:
    """A transposed one. Its outputs at each remainder of the stride are a plain convolution with some of its taps."""
    *lists, transposed, output_padding, groups = settings
    rank = x.ndim - 2
    require(transposed and rank in (1, 2) and is_constant(weight, write.memory) and is_static(groups))
    strides, paddings, dilations, extras = (list(each) * (rank // len(each)) for each in (*lists, output_padding))
    require(is_static(*strides, *paddings, *extras) and all(each == 1 for each in dilations))
    require(all(taps >= stride for taps, stride in zip(weight.sizes[2:], strides, strict=True)))
    filters = write.memory[weight.buffer].view(weight).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    for firsts in itertools.product(*map(range, strides)):
        taps, target, sizes, starts, pads = filters, write.out, list(write.out.sizes[:2]), [], []
        for dim, first, stride, padding, extra in zip(itertools.count(2), firsts, strides, paddings, extras):
            start, remainder = divmod(first + padding, stride)
            taps = taps.movedim(dim, 0)[remainder::stride].flip(0).movedim(0, dim)
            # There are this many more such outputs than inputs.
            more = math.ceil((weight.sizes[dim] - 2 * padding + extra - first) / stride) - 1
            reach = taps.size(dim) - 1
            pads.append(max(reach - start, start + more, 0))
            starts.append(start - reach + pads[-1])
            sizes.append(simplified(x.sizes[dim] + 2 * pads[-1] - reach))
            target = _every(target, dim, first, stride, simplified(x.sizes[dim] + more))
        if 0 in target.sizes:
            continue
        plain = [1] * rank, pads, [1] * rank, False, [0] * rank, groups
        part = write.call(aten.convolution.default, sizes, x, add_constant(taps, write.memory), bias, *plain)
        for dim, start in enumerate(starts, 2):
            part = part.narrowed(dim, start, target.sizes[dim])
        write.copy(target, part)


def _pad(reflects: bool, write: _Writer, x: Value, pads: Sequence[Size]) -> None:
    require(is_static(*pads) and min(pads) >= 0)
    edges = list(zip(reversed(range(x.ndim)), pads[::2], pads[1::2], strict=False))

    def inside(dims: Sequence[tuple[int, int, int]]) -> Value:
        window = write.out
        for dim, before, _ in dims:
            window = window.narrowed(dim, before, x.sizes[dim])
        return window

    write.copy(inside(edges), x)
    for done, (dim, before, after) in enumerate(edges, 1):
        filled, end = inside(edges[done:]), simplified(before + x.sizes[dim])
        for start, count, mirrored, edge in ((0, before, before + 1, before), (end, after, end - 1 - after, end - 1)):
            if not count:
                continue
            source = filled.narrowed(dim, mirrored, count) if reflects else filled.narrowed(dim, edge, 1)
            copied = write.call(aten.flip.default, source.sizes, source, [dim])
            write.copy(filled.narrowed(dim, start, count), copied)


def _nearest(write: _Writer, x: Value, sizes: Sequence[Size], *scales: float | None) -> None:
    """By a whole factor, it is a copy that reads each element several times."""
    target = write.out
    for dim in reversed(range(2, x.ndim)):
        factor = simplified(
            target.sizes[dim] // x.sizes[dim] if is_static(x.sizes[dim]) else target.sizes[dim] / x.sizes[dim]
        )
        require(is_static(factor) and simplified(factor * x.sizes[dim]) == target.sizes[dim])
        require(scales[dim - 2] in (None, factor))
        target, x = _split(target, dim, x.sizes[dim], factor), unsqueezed(x, dim + 1)
    write.copy(target, x)


def _resampled(op: Any, write: _Writer, x: Value, sizes: Sequence[Size], *settings: Any) -> None:
    """Nearest or linear, between fixed sizes. torch's own operator says which neighbours each output mixes, and how."""
    require(is_static(*x.sizes[2:], *sizes) and x.dtype.is_floating_point)
    rank = x.ndim - 2
    for dim, size, scale in zip(range(2, x.ndim), sizes, settings[-rank:], strict=True):
        require(x.sizes[dim] * max(x.sizes[dim], size) <= _LARGEST_TABLE)
        wide = torch.float64 if x.dtype is torch.float64 else torch.float32
        identity = torch.eye(x.sizes[dim], dtype=wide, device="cpu")[None]
        shares, places = op(identity, [size], *settings[:-rank], scale)[0].T.topk(min(2, x.sizes[dim]))
        resized = [size if at == dim else each for at, each in enumerate(x.sizes)]

        def neighbour(which: torch.Tensor) -> Value:
            return write.call(aten.index_select.default, resized, x, dim, add_constant(which, write.memory))  # noqa: B023

        nearer = neighbour(places[:, 0])
        if (share := shares[:, 1:].sum(1)).any():
            farther = neighbour(torch.where(share > 0, places[:, 1], places[:, 0]))
            weight = add_constant(share.view(-1, *[1] * (x.ndim - 1 - dim)).to(x.dtype), write.memory)
            nearer = write.call(aten.lerp.Tensor, resized, nearer, farther, weight)
        x = nearer
    write.copy(write.out, x)


def _adaptive_max_pool(write: _Writer, x: Value, sizes: Sequence[Size]) -> None:
    """Where its windows are all alike."""
    require(
        is_static(*x.sizes[-2:], *sizes)
        and not any(have % want for have, want in zip(x.sizes[-2:], sizes, strict=True))
    )
    window = [have // want for have, want in zip(x.sizes[-2:], sizes, strict=True)]
    arguments = x, window, window, [0, 0], [1, 1], False
    write.nodes.append(AtenCall(aten.max_pool2d_with_indices.default, arguments, write.results))


def _one_hot(write: _Writer, x: Value, classes: Size) -> None:
    """Looking each class up in a range first refuses those that eager does."""
    require(is_static(classes) and classes > 0 and x.dtype is torch.int64)
    numbers = add_constant(torch.arange(classes, device="cpu")[:, None], write.memory)
    checked = write.call(aten.embedding.default, (*x.sizes, 1), numbers, x)
    is_hot = Value.fresh(write.out.sizes, torch.bool)
    write.nodes.append(AtenCall(aten.eq.Tensor, (checked, numbers.permuted([0])), (is_hot,)))
    write.copy(write.out, is_hot)


def _copy_within(write: _Writer, target: Value, source: Value, non_blocking: bool) -> None:
    """Between windows of one buffer that may overlap, as circular padding has them."""
    require(isinstance(source, Value) and source.buffer is target.buffer and not target.repeats_elements)
    require(not (source.is_contiguous and target.is_contiguous))  # for those, eager refuses an overlap
    aside = Value.fresh(source.sizes, source.dtype)
    write.copy(aside, source)
    write.copy(target, aside)


#: By operator. The first that does not decline has the call.
_REWRITES: dict[str, list[Callable[..., None]]] = {
    "convolution": [_convolution],
    "adaptive_max_pool2d": [_adaptive_max_pool],
    "copy_": [_copy_within],
    "one_hot": [_one_hot],
    **{f"reflection_pad{rank}d": [partial(_pad, True)] for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": [partial(_pad, False)] for rank in (1, 2, 3)},
    **{f"upsample_nearest{rank}d": [_nearest, partial(_resampled, aten.upsample_nearest1d)] for rank in (1, 2)},
    **{f"upsample_{name}": [partial(_resampled, aten.upsample_linear1d)] for name in ("linear1d", "bilinear2d")},
}


def _rewritten(node: Node, memory: Memory) -> list[Node]:
    if type(node) is not AtenCall or not (rewrites := _REWRITES.get(torch_ops.overload_name(node.op))):
        return [node]
    if lowered(node, exact=False, has_rival=False) != [node] or 0 in node.writes[0].sizes:
        return [node]
    for rewrite in rewrites:
        write = _Writer(node, memory)
        try:
            rewrite(write, *node.args)
        except Declined:
            continue
        return write.nodes
    return [node]


def with_rewrites(graph: Graph, memory: Memory) -> Graph:
    return replace(graph, nodes=[new for node in graph.nodes for new in _rewritten(node, memory)])
