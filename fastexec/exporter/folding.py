"""Computes at the export what depends on weights alone, and folds batch norm into the convolution before it."""

from collections import Counter
from dataclasses import replace
from typing import Any

import sympy
import torch

from fastexec.compat import torch_ops
from fastexec.exporter.tracing import refusal
from fastexec.exporter.weights import Stored, blank, copy_of
from fastexec.graph.calls import leaves, map_leaves, name_of
from fastexec.graph.nodes import AtenCall, Graph, Node
from fastexec.graph.observer import is_random
from fastexec.graph.values import Buffer, Number, Value, is_static

aten = torch.ops.aten
#: The content of the buffers that the file provides.
Memory = dict[Buffer, Stored]
#: A result may be this large, or twice as large as its operands. A larger one is cheaper to compute than to store.
_SMALL_BYTES = 1 << 18


def is_constant(value: Value | None, memory: Memory) -> bool:
    """A tensor that is left out counts as one."""
    return value is None or (value.buffer in memory and not memory[value.buffer].is_state and value.is_static)


def add_constant(tensor: torch.Tensor, memory: Memory) -> Value:
    value = Value.fresh(tuple(tensor.shape), tensor.dtype)
    memory[value.buffer] = copy_of(tensor, value)
    return value


def _is_foldable(node: Node) -> bool:
    if type(node) is not AtenCall or not node.writes or "empty" in name_of(node.op) or is_random(node.op, node.args):
        return False
    values = (*node.reads, *node.writes)
    if any(
        type(each) is Number or each.is_lazy or not each.is_static or not is_static(each.buffer.nbytes)
        for each in values
    ):
        return False
    read, written = (sum(each.buffer.nbytes for each in part) for part in (node.reads, node.writes))
    return written <= max(_SMALL_BYTES, 2 * read) and not any(
        isinstance(each, sympy.Basic) for each in leaves(node.args)
    )


def _constant_nodes(graph: Graph, memory: Memory) -> list[Node]:
    """A buffer is folded with all of its writes or none, and only if nothing that stays reads it before the last."""
    candidates = set(filter(_is_foldable, graph.nodes))
    varying = {each.buffer for each in (*graph.inputs, *graph.outputs)} | set(memory)  # as targets of a write
    while True:
        known = {buffer for buffer, stored in memory.items() if not stored.is_state}
        used, spoiled, found = set[Buffer](), set[Buffer](), []
        for node in graph.nodes:
            reads, writes = {each.buffer for each in node.reads}, {each.buffer for each in node.writes}
            if node in candidates and reads <= known and writes.isdisjoint(varying) and writes.isdisjoint(used):
                known |= writes
                found.append(node)
            else:
                spoiled |= writes & known
                used |= reads | writes
        if spoiled <= varying:
            return found
        varying |= spoiled


def with_constants_folded(graph: Graph, memory: Memory) -> Graph:
    """Adds the results to `memory`."""

    def real(given: Any) -> Any:
        return memory[given.buffer].view(given) if isinstance(given, Value) else given

    folded = _constant_nodes(graph, memory)
    for node in folded:
        assert type(node) is AtenCall
        try:
            results = leaves(torch_ops.call_with_all(node.op, map_leaves(real, node.args)))
        except (RuntimeError, IndexError) as error:
            raise refusal(
                f"{name_of(node.op)}() raises on its weights: {error}", None, "see first that it runs"
            ) from error
        for value, result in zip(node.results, results, strict=False):
            if value is not None and value not in node.written:
                memory.setdefault(value.buffer, blank(value))
                if value.numel:
                    real(value).copy_(result)
    gone = set(folded)
    return replace(graph, nodes=[node for node in graph.nodes if node not in gone])


def _settings_in_evaluation(node: Node) -> tuple[Any, ...] | None:
    """The input, weight, bias, mean, variance and epsilon, if this is a batch norm that does not train."""
    if type(node) is not AtenCall:
        return None
    name = torch_ops.overload_name(node.op)
    is_plain = name in ("native_batch_norm", "_native_batch_norm_legit") and not node.args[5]
    return (*node.args[:5], node.args[-1]) if is_plain or name == "_native_batch_norm_legit_no_training" else None


def with_batch_norms_folded(graph: Graph, memory: Memory) -> Graph:
    uses = Counter(each.buffer for node in graph.nodes for each in (*node.reads, *node.writes))
    uses.update(each.buffer for each in graph.outputs)
    convolutions: dict[Value | None, int] = {}  # their places among the nodes, by their results
    nodes: list[Any] = []
    for node in graph.nodes:
        if (settings := _settings_in_evaluation(node)) and settings[0] in convolutions:
            x, *parameters, epsilon = settings
            out, convolution = node.writes[0], nodes[convolutions[x]]
            is_private = uses[x.buffer] == 2 and all(uses[each.buffer] == 1 for each in node.writes[1:])
            is_fixed = all(is_constant(each, memory) for each in (*parameters, *convolution.args[1:3]))
            if is_private and is_fixed and x.on(out.buffer) == out and x.dtype in (torch.float32, torch.float64):
                nodes[convolutions[x]] = _scaled(convolution, out, parameters, epsilon, memory)
                continue
        if type(node) is AtenCall and node.op is aten.convolution.default and not node.args[6]:
            convolutions[node.results[0]] = len(nodes)
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _scaled(convolution: AtenCall, out: Value, parameters: list[Any], epsilon: float, memory: Memory) -> AtenCall:
    def real(value: Value | None, default: float = 0.0) -> Any:
        return default if value is None else memory[value.buffer].view(value).double()

    x, weight, bias, *settings = convolution.args
    gain, shift, mean, variance = parameters
    scale = real(gain, 1.0) * (real(variance) + epsilon).rsqrt()
    new_weight = real(weight) * scale.view(-1, *[1] * (weight.ndim - 1))
    new_bias = (real(bias) - real(mean)) * scale + real(shift)
    constants = [add_constant(each.to(out.dtype), memory) for each in (new_weight, new_bias)]
    return AtenCall(convolution.op, (x, *constants, *settings), (out,))
