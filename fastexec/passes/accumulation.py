"""Makes a backward pass add its gradients to sums, as that of a loop's trip does."""

from collections import Counter
from dataclasses import replace

import torch

from fastexec.graph.nodes import AtenCall, Graph, Node
from fastexec.graph.values import Value

aten = torch.ops.aten


def adding_to(graph: Graph) -> Graph:
    """The graph without outputs, and with one more input for each: a contiguous tensor to which it adds that output."""
    sums = [Value.fresh(each.sizes, each.dtype) for each in graph.outputs]
    uses = Counter(each.buffer for node in graph.nodes for each in (*node.reads, *node.writes))
    uses.update(each.buffer for each in graph.outputs)
    nodes: list[Node] = list(graph.nodes)
    makers = {node.writes[0].buffer: at for at, node in enumerate(nodes) if _is_product(node)}
    for total, output in zip(sums, graph.outputs, strict=True):
        at = makers.get(output.buffer)
        if at is not None and uses[output.buffer] == 2 and output.is_contiguous and output.is_whole:
            nodes[at] = _product_added(nodes[at], total)
        else:
            nodes.append(AtenCall(aten.add_.Tensor, (total, output, 1), (total,), (total,)))
    return replace(graph, inputs=[*graph.inputs, *sums], nodes=nodes, outputs=[])


def _is_product(node: Node) -> bool:
    return type(node) is AtenCall and node.op is aten.mm.default and node.writes[0].is_whole


def _product_added(product: Node, total: Value) -> AtenCall:
    """The product, added to `total` at once. That must have the layout of its result's buffer."""
    assert type(product) is AtenCall
    out = product.writes[0].on(total.buffer)
    return AtenCall(aten.addmm_.default, (out, *product.args, 1, 1), (out,), (out,))
