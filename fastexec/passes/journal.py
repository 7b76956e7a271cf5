"""Lets a check undo an indexed write by the rows that it changed. For other writes, the runtime saves the tensor."""

from dataclasses import replace

import torch

from fastexec.graph.nodes import AtenCall, Check, Graph, Node
from fastexec.graph.values import Value, is_static

aten = torch.ops.aten
_LARGE_BYTES = 2**15  # less is quicker to copy


def _rows_of(node: Node) -> tuple[int, ...] | None:
    """The sizes of what `node` overwrites, if it is an indexed write along the leading dimensions of a large tensor."""
    if type(node) is not AtenCall or node.op is not aten.index_put_.default:
        return None
    table, indices = node.args[:2]
    if not all(each is not None and each.dtype is torch.int64 and each.is_static for each in indices):
        return None
    if not (table.is_static and is_static(table.buffer.nbytes) and table.buffer.nbytes >= _LARGE_BYTES):
        return None
    return (*torch.broadcast_shapes(*(each.sizes for each in indices)), *table.sizes[len(indices) :])


def with_journals(graph: Graph) -> Graph:
    last = max((at for at, node in enumerate(graph.nodes) if type(node) is Check), default=0)
    journalled = {each.buffer for each in graph.inputs}
    journalled -= {each.buffer for node in graph.nodes[:last] if _rows_of(node) is None for each in node.writes}
    nodes: list[Node] = []
    undo: tuple[AtenCall, ...] = ()
    for node in graph.nodes[:last]:
        if type(node) is AtenCall and (sizes := _rows_of(node)) is not None and node.args[0].buffer in journalled:
            table, indices = node.args[:2]
            # Copies, since the indices may change before the check.
            kept, rows = [Value.fresh(each.sizes, each.dtype) for each in indices], Value.fresh(sizes, table.dtype)
            nodes += [AtenCall(aten.clone.default, (old, None), (new,)) for old, new in zip(indices, kept, strict=True)]
            nodes.append(AtenCall(aten.index.Tensor, (table, kept), (rows,)))
            undo = (AtenCall(aten.index_put_.default, (table, kept, rows, False), (table,), (table,)), *undo)
        nodes.append(node)
        if type(node) is Check:
            nodes[-1] = replace(node, undo=undo)
    rest = [replace(node, undo=undo) if type(node) is Check else node for node in graph.nodes[last:]]
    return replace(graph, nodes=nodes + rest)
