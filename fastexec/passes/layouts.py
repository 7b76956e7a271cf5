"""Chooses one memory layout for a whole chain of convolutions and of the operations between them.

torch's usual layout is planar. Most convolutions are faster with channels last, but not by enough to repay reordering
each one's input and output. So an intermediate image gets a *twin* with its channels last. The convolutions, and the
operations that take any layout, write and read the twins. An image is reordered only where a chain begins, and where
something else needs the planar original, so nothing outside the program sees another layout.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from fastexec.graph.calls import map_leaves
from fastexec.graph.nodes import AtenCall, Bump, Graph, Kernel, Node
from fastexec.graph.observer import is_random
from fastexec.graph.values import Buffer, Size, Value, is_static, simplified
from fastexec.passes.groups import is_dense, name_of
from fastexec.passes.images import CHANNELS_LAST, FEWEST_CHANNELS, PLANAR, WEIGHT_GRADIENT, Convolution
from fastexec.passes.rules.convolutions import in_two_dimensions
from fastexec.passes.windows import aten, has_channels_last

_BACKWARD_POOLS = {"max_pool2d_with_indices_backward", "avg_pool2d_backward", "_adaptive_avg_pool2d_backward"}
#: These are as fast with channels last, and so are all operators that torch tags as pointwise.
_ANY_LAYOUT = _BACKWARD_POOLS | {
    *("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "mean.dim", "sum.dim_IntList"),
    *("upsample_nearest2d", "upsample_bilinear2d", "constant_pad_nd", "reflection_pad2d", "replication_pad2d"),
    *("cat", "copy", "_to_copy", "_native_batch_norm_legit_no_training", "_prelu_kernel"),
    *("hardtanh", "hardtanh_backward", "hardswish", "hardsigmoid", "leaky_relu", "leaky_relu_backward"),
}


def _takes_any_layout(node: Node) -> bool:
    if type(node) is not AtenCall or is_random(node.op, node.args):
        return False
    name = name_of(node)
    is_norm_in_evaluation = name == "native_batch_norm" and not node.args[5]
    return name in _ANY_LAYOUT or is_norm_in_evaluation or torch.Tag.pointwise in node.op.tags


def _fresh_with_channels_last(like: Value) -> Value:
    batch, channels, height, width = like.sizes
    return Value.fresh((batch, height, width, channels), like.dtype).permuted((0, 3, 1, 2))


def _copy(target: Value, source: Value) -> AtenCall:
    return AtenCall(aten.copy_.default, (target, source, False), (target,), (target,))


@dataclass(frozen=True)
class _Twin:
    """A dense planar image, and the same elements with their channels last, on another buffer."""

    planar: Value
    reordered: Value

    def window(self, value: Value) -> Value | None:
        """The twin of a view of the planar image. It may permute, broadcast, join the rows, or take some channels."""
        (batch, channels, height, width), (entry, _, row, pixel) = self.planar.sizes, self.reordered.strides
        area = simplified(height * width)
        first = _quotient(value.offset, area)
        if value.dtype is not self.planar.dtype or value.is_lazy or first is None:
            return None
        # By the size and stride of a dimension: its new stride, and the dimensions of the image that it runs along.
        known = {(batch, entry): (entry, "n"), (height, width): (row, "h"), (width, 1): (pixel, "w")}
        known.setdefault((area, 1), (pixel, "hw"))
        strides, used, count = [], "", 1
        for size, stride in zip(value.sizes, value.strides, strict=True):
            if size == 1 or stride == 0:
                new, along = 0, ""
            elif stride == area and is_static(size):
                new, along, count = 1, "c", size
            elif (size, stride) in known:
                new, along = known[size, stride]
            else:
                return None
            strides.append(new)
            used += along
        fits = len(set(used)) == len(used) and first + count <= channels
        return self.reordered.window(value.sizes, strides, first) if fits else None


def _quotient(offset: Size, area: Size) -> int | None:
    if is_static(offset, area):
        return None if offset % area else offset // area
    found = simplified(offset / area)
    return found if is_static(found) else None


def _may_have_twin(value: Value) -> bool:
    is_image = value.ndim in (3, 4) and is_static(value.sizes[1]) and set(value.sizes[2:]) != {1}
    return is_image and 0 not in value.sizes and is_dense(value) and not value.is_lazy


def _read_by_convolutions(graph: Graph) -> set[Buffer]:
    """The buffers that flow into a convolution which takes channels last, through operations that take any layout."""
    found = set[Buffer]()
    for node in reversed(graph.nodes):
        if type(node) is Kernel and node.name in (PLANAR, CHANNELS_LAST):
            if Convolution.of(node).takes_channels_last:
                found.update(each.buffer for each in node.reads)
        elif (type(node) is Kernel and node.name == WEIGHT_GRADIENT) or (
            _takes_any_layout(node) and any(each.buffer in found and _may_have_twin(each) for each in node.writes)
        ):
            found.update(each.buffer for each in node.reads)
    return found


class _Rewriter:
    """Takes a graph's nodes in order, and knows for each buffer whether it, its twin or both are up to date."""

    def __init__(self, graph: Graph, is_exported: bool) -> None:
        self.nodes: list[Node] = []
        self._is_exported = is_exported
        self._outputs = {each.buffer for each in graph.outputs}
        self._in_chains = _read_by_convolutions(graph)
        self._twins: dict[Buffer, _Twin] = {}  # those that are up to date
        self._stale = set[Buffer]()  # of which only the twin is

    def add(self, node: Node) -> None:
        if type(node) is Kernel and node.name == WEIGHT_GRADIENT:
            self.nodes.append(replace(node, reads=tuple(map(self._with_channels_last, node.reads))))
        elif type(node) is Kernel and node.name in (PLANAR, CHANNELS_LAST) and self._gains_by_channels_last(node):
            self._add_convolution(node)
        elif type(node) is AtenCall and self._can_use_twins(node):
            self._add_on_twins(node)
        else:
            bumped = [node.value] if type(node) is Bump and node.value.buffer in self._outputs else []
            for value in (*node.reads, *node.writes, *bumped):
                self.restore(value.buffer)
            for value in node.writes:
                self._twins.pop(value.buffer, None)
            self.nodes.append(node)

    def restore(self, buffer: Buffer) -> None:
        """Bring the planar original up to date."""
        if buffer in self._stale:
            self._stale.remove(buffer)
            self.nodes.append(_copy(self._twins[buffer].planar, self._twins[buffer].reordered))

    def _on_twin(self, value: Value) -> Value | None:
        return self._twins[value.buffer].window(value) if value.buffer in self._twins else None

    def _readable(self, value: Value) -> Value:
        """On the twin, if that is up to date and has such a view."""
        if moved := self._on_twin(value):
            return moved
        self.restore(value.buffer)
        return value

    def _with_channels_last(self, image: Value) -> Value:
        if has_channels_last(found := self._readable(image)):
            return found
        copy = _fresh_with_channels_last(image)
        self.nodes.append(_copy(copy, found))
        if _may_have_twin(image) and image.buffer not in self._stale:
            self._twins[image.buffer] = _Twin(image, copy)
        return copy

    def _new_twin(self, result: Value) -> Value:
        planar = in_two_dimensions(result)
        twin = self._twins[result.buffer] = _Twin(planar, _fresh_with_channels_last(planar))
        self._stale.add(result.buffer)
        return twin.reordered if result.ndim == 4 else twin.reordered.permuted((0, 1, 3))

    def _gains_by_channels_last(self, kernel: Kernel) -> bool:
        layer, x = Convolution.of(kernel), kernel.reads[0]
        if kernel.name == CHANNELS_LAST or (x.buffer in self._stale and layer.takes_channels_last):
            return True
        begins_chain = kernel.writes[0].buffer in self._in_chains
        return layer.suits_channels_last and (begins_chain or layer.repays_reordering(self._is_exported))

    def _add_convolution(self, kernel: Kernel) -> None:
        layer, (result,) = Convolution.of(kernel), kernel.writes
        x, *others = kernel.reads
        reads = [self._with_channels_last(x), *map(self._readable, others)]
        out = result if has_channels_last(result) else self._new_twin(result)
        if layer.has_residual:
            reads[-1] = self._with_channels_last(others[-1])
            if any(a != b and size != 1 for a, b, size in zip(reads[-1].strides, out.strides, out.sizes, strict=True)):
                self.nodes.append(_copy(like_out := out.on(Value.fresh(out.sizes, out.dtype).buffer), reads[-1]))
                reads[-1] = like_out
        ints = (*kernel.ints[:9], int(self._is_exported or layer.allows_large_squares))
        self.nodes.append(replace(kernel, name=CHANNELS_LAST, writes=(out,), reads=tuple(reads), ints=ints))
        if result.sizes[1] < FEWEST_CHANNELS:
            self.restore(result.buffer)

    def _can_use_twins(self, call: AtenCall) -> bool:
        on_stale = [each for each in call.reads if each.buffer in self._stale]
        if not on_stale or not _takes_any_layout(call) or not all(map(self._on_twin, on_stale)):
            return False
        # Views that lie apart in one layout are interleaved in the other, and torch's check for overlaps would differ.
        return not any(each.buffer is out.buffer and each != out for out in call.written for each in call.reads)

    def _add_on_twins(self, call: AtenCall) -> None:
        for value in call.written:
            if value.buffer not in self._stale:
                self._twins.pop(value.buffer, None)
        on_twins = [self._readable(each) for each in call.reads if each.buffer in self._stale]
        continues_chain = any(each.ndim in (3, 4) and has_channels_last(each) for each in on_twins)

        def argument(given: Any) -> Any:
            return self._readable(given) if type(given) is Value else given

        def result(value: Value | None) -> Value | None:
            if value is None or value in call.written:
                return argument(value)
            is_wide = _may_have_twin(value) and value.sizes[1] >= FEWEST_CHANNELS
            # Where the layouts meet anyway, as at a dropout's mask, the chain ends unless a convolution follows.
            meets_planes = any(each.sizes == value.sizes and each.buffer not in self._twins for each in call.reads)
            ends_chain = meets_planes and value.buffer not in self._in_chains
            return self._new_twin(value) if is_wide and continues_chain and not ends_chain else value

        args = list(map_leaves(argument, call.args))
        if name_of(call) in _BACKWARD_POOLS and continues_chain and args[0].ndim == 4:
            args[0] = self._with_channels_last(call.args[0])
        written = tuple(map(argument, call.written))
        self.nodes.append(AtenCall(call.op, tuple(args), tuple(map(result, call.results)), written))


def with_layouts(graph: Graph, is_exported: bool) -> Graph:
    """Also gives the kernels of passes/images.py the layouts that they need."""
    if not any(type(node) is Kernel and node.name in (PLANAR, CHANNELS_LAST, WEIGHT_GRADIENT) for node in graph.nodes):
        return graph
    rewriter = _Rewriter(graph, is_exported)
    for node in graph.nodes:
        rewriter.add(node)
    for output in graph.outputs:
        rewriter.restore(output.buffer)
    return replace(graph, nodes=rewriter.nodes)
