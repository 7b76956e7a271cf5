"""Has an elementwise call on a device write over its first operand, if nothing needs that afterwards.

That spares the host the making of a tensor, and the in-place form runs the same kernel.
On the CPU, chains and the workspace do this job.
"""

from dataclasses import replace

import torch

from fastexec.graph.nodes import AtenCall, Bump, Graph, Undo, map_values
from fastexec.graph.values import Buffer, Value

aten = torch.ops.aten
_UNARY = ("neg", "abs", "reciprocal", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid", "relu", "clamp")
_IN_PLACE = {
    **{getattr(aten, name).default: getattr(aten, f"{name}_").default for name in _UNARY},
    **{getattr(aten, name).Tensor: getattr(aten, f"{name}_").Tensor for name in ("add", "sub", "mul", "div")},
    aten.pow.Tensor_Scalar: aten.pow_.Scalar,
}


def _fits_its_operand(call: AtenCall) -> bool:
    """Whether the result has the first operand's layout, and no other operand is another window on that memory."""
    first, result = call.args[0], call.writes[0]
    if type(first) is not Value or result.device.type == "cpu" or not result.dtype.is_floating_point:
        return False
    is_alike = first.is_whole and first.device == result.device and first == result.on(first.buffer)
    return is_alike and all(each == first or each.buffer is not first.buffer for each in call.reads)


def with_operands_reused(graph: Graph) -> Graph:
    calls = [
        each for each in graph.nodes if type(each) is AtenCall and each.op in _IN_PLACE and _fits_its_operand(each)
    ]
    if not calls:
        return graph
    last_users = {each.buffer: node for node in graph.nodes for each in (*node.reads, *node.writes)}
    kept = {each.buffer for each in (*graph.inputs, *graph.outputs)}
    kept |= {node.value.buffer for node in graph.nodes if type(node) is Bump}  # which would count for the result
    kept |= {each.buffer for node in graph.nodes if type(node) is Undo for each in node.reads}
    reusing = {each for each in calls if last_users[each.args[0].buffer] is each and each.args[0].buffer not in kept}
    moved: dict[Buffer, Buffer] = {}

    def relocated(value: Value) -> Value:
        return value.on(moved[value.buffer]) if value.buffer in moved else value

    nodes = []
    for node in graph.nodes:
        new = map_values(relocated, node)
        if node in reusing:
            target = new.args[0]
            moved[node.writes[0].buffer] = target.buffer
            new = AtenCall(_IN_PLACE[new.op], new.args, (target,), (target,))
        nodes.append(new)
    return replace(graph, nodes=nodes, outputs=map_values(relocated, graph.outputs))
