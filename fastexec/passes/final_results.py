"""Finds the results that never change once they are made, which other passes may share or take apart."""

from collections import Counter

from fastexec.graph.nodes import Graph
from fastexec.graph.values import Value


def final_results(graph: Graph) -> set[Value]:
    """The contiguous values of fixed sizes that fill a buffer of the graph's own, to which only one node writes."""
    written = [each for node in graph.nodes for each in node.writes]
    writes = Counter(each.buffer for each in (*graph.inputs, *written))
    return {
        each for each in written if writes[each.buffer] == 1 and each.is_static and each.is_whole and each.is_contiguous
    }
