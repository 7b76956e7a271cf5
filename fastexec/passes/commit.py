"""Moves a graph's commit up to its last instruction that can still raise, now that kernels have been chosen.

A run saves the inputs that it overwrites before the commit, and the state of the generator, which takes as long as
several small kernels do.
"""

from dataclasses import replace

from fastexec.graph.nodes import Commit, Graph, Undo, may_fail


def with_earliest_commit(graph: Graph) -> Graph:
    commits = [at for at, node in enumerate(graph.nodes) if type(node) is Commit]
    if not commits:
        return graph
    nodes = list(graph.nodes)
    commit = nodes.pop(commits[-1])
    risks = [at for at, node in enumerate(nodes[: commits[-1]]) if may_fail(node) or type(node) is Undo]
    if risks:
        nodes.insert(risks[-1] + 1, commit)
    return replace(graph, nodes=nodes)
