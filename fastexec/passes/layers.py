"""The pass that gives a whole layer to one kernel. It runs before the rules, and does not keep eager's very bits."""

from fastexec.graph.nodes import Graph
from fastexec.passes import int8, planar
from fastexec.passes.groups import with_groups


def with_layers(graph: Graph) -> Graph:
    return with_groups(graph, int8.FINDERS | planar.FINDERS)
