"""Makes an indexed write to a large tensor undoable by the elements that it changes.

For other writes the runtime saves the whole window, which costs no more than the write does.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from fastexec.compat import torch_ops
from fastexec.graph.nodes import AtenCall, Check, Commit, Graph, Node, Undo
from fastexec.graph.values import Size, Value, is_static

aten = torch.ops.aten
_LARGE_BYTES = 2**15  # less is quicker to copy
_ALONG_ONE_DIMENSION = ("index_copy_", "index_add_", "index_fill_")
_SCATTERS = ("scatter_", "scatter_add_", "scatter_reduce_")


class _Journal(NamedTuple):
    """The nodes that save what a write is about to change, and the call that puts it back."""

    saves: list[AtenCall]
    restores: AtenCall


def _copy_of(index: Value) -> AtenCall:
    """An index may have changed by the time that it is needed again."""
    return AtenCall(aten.clone.default, (index, None), (Value.fresh(index.sizes, index.dtype, index.device),))


def _indexed_sizes(table: Value, indices: list[Value | None]) -> list[Size]:
    """The sizes of `table[indices]`, where None stands for a whole dimension."""
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    broadcast: list[Size] = [1] * max(each.ndim for each in given.values())
    for index in given.values():
        for dim, size in enumerate(index.sizes, start=len(broadcast) - index.ndim):
            broadcast[dim] = broadcast[dim] if size == 1 else size
    others = [size for dim, size in enumerate(table.sizes) if dim not in given]
    place = min(given) if max(given) - min(given) < len(given) else 0  # indices that lie apart come first
    return [*others[:place], *broadcast, *others[place:]]


def _by_indices(table: Value, indices: list[Value | None]) -> _Journal | None:
    if any(each is not None and each.dtype is not torch.int64 for each in indices):
        return None
    copies = [None if each is None else _copy_of(each) for each in indices]
    kept = [None if each is None else each.results[0] for each in copies]
    old = Value.fresh(_indexed_sizes(table, indices), table.dtype, table.device)
    saves = [*filter(None, copies), AtenCall(aten.index.Tensor, (table, kept), (old,))]
    return _Journal(saves, AtenCall(aten.index_put_.default, (table, kept, old, False), (table,), (table,)))


def _by_gathering(table: Value, dim: int, index: Value) -> _Journal:
    copy, old = _copy_of(index), Value.fresh(index.sizes, table.dtype, table.device)
    saves = [copy, AtenCall(aten.gather.default, (table, dim, *copy.results, False), (old,))]
    return _Journal(saves, AtenCall(aten.scatter_.src, (table, dim, *copy.results, old), (table,), (table,)))


def _journal_of(node: Node, restarts_on_error: bool) -> _Journal | None:
    """A bad index fails in the journal first. Only for `index_put_` is that error the same as the write's own."""
    if type(node) is not AtenCall or len(node.written) != 1:
        return None
    table, name = node.written[0], torch_ops.overload_name(node.op).partition(".")[0]
    if is_static(table.buffer.nbytes) and table.buffer.nbytes < _LARGE_BYTES:
        return None
    if name == "index_put_":
        return _by_indices(table, list(node.args[1]))
    if name in _ALONG_ONE_DIMENSION and restarts_on_error and table.ndim:
        return _by_indices(table, [None] * (node.args[1] % table.ndim) + [node.args[2]])
    return _by_gathering(table, *node.args[1:3]) if name in _SCATTERS and restarts_on_error else None


def with_journals(graph: Graph) -> Graph:
    last = max((at for at, node in enumerate(graph.nodes) if type(node) in (Check, Commit)), default=0)
    commit = max((at for at, node in enumerate(graph.nodes) if type(node) is Commit), default=0)
    journals = [(node, _journal_of(node, at < commit)) for at, node in enumerate(graph.nodes[:last])]
    # The runtime saves all of a buffer's writes or none.
    journalled = {each.buffer for each in graph.inputs}
    journalled -= {each.buffer for node, journal in journals if journal is None for each in node.writes}
    nodes: list[Node] = []
    for node, journal in journals:
        if journal and journal.restores.written[0].buffer in journalled:
            nodes += [*journal.saves, Undo(journal.restores)]
        nodes.append(node)
    return replace(graph, nodes=[*nodes, *graph.nodes[last:]])
