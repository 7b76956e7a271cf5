"""Drops the instructions whose results nothing reads, unless they can fail or draw random numbers."""

from dataclasses import replace

from fastexec.graph.nodes import Arithmetic, Bump, Graph, Kernel, Primitive


def without_dead_code(graph: Graph) -> Graph:
    visible = {each.buffer for each in (*graph.inputs, *graph.outputs)}
    live, kept = set(visible), []
    for node in reversed(graph.nodes):
        if type(node) is Bump:
            is_needed = node.value.buffer in visible
        else:
            is_pure = type(node) is Primitive or (type(node) is Kernel and not node.may_fail and not node.draws)
            is_pure |= type(node) is Arithmetic and node.name == "item" and not node.reads
            is_needed = not is_pure or any(each.buffer in live for each in node.writes)
        if is_needed:
            kept.append(node)
            live.update([each.buffer for each in node.reads])
    return replace(graph, nodes=kept[::-1])
