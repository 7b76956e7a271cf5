"""Moves a graph's commit up to its last instruction that can still raise, now that kernels have been chosen.

A run saves the inputs that it overwrites before the commit, and the state of the generator, which takes as long as
several small kernels do.
"""

from dataclasses import replace

from fastexec.graph.nodes import Commit, Graph, Node, Undo, may_fail
from fastexec.graph.values import is_static

#: There may be no memory for a larger result, and the function may catch that error.
_SURE_BYTES = 1 << 20


def _may_run_out_of_memory(node: Node) -> bool:
    return any(not is_static(each.buffer.nbytes) or each.buffer.nbytes > _SURE_BYTES for each in node.writes)


def with_earliest_commit(graph: Graph) -> Graph:
    commits = [at for at, node in enumerate(graph.nodes) if type(node) is Commit]
    if not commits or any(map(_may_run_out_of_memory, graph.nodes)):
        return graph
    nodes = list(graph.nodes)
    commit = nodes.pop(commits[-1])
    risks = [at for at, node in enumerate(nodes[: commits[-1]]) if may_fail(node) or type(node) is Undo]
    if risks:
        nodes.insert(risks[-1] + 1, commit)
    return replace(graph, nodes=nodes)
