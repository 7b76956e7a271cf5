"""The passes that give a whole layer to one kernel. They run before the rules, and do not keep eager's very bits."""

import torch

from fastexec.graph.nodes import Graph
from fastexec.passes import int8, planar
from fastexec.passes.groups import with_groups


def with_int8_layers(graph: Graph) -> Graph:
    return with_groups(graph, int8.FINDERS)


def with_planar_layers(graph: Graph) -> Graph:
    return with_groups(graph, planar.FINDERS)


def planar_kernels_rival_aten() -> bool:
    """On other processors, ATen's libraries have kernels of their own, against which ours are not measured."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def with_layers(graph: Graph) -> Graph:
    """For a program that could leave its calls to ATen instead."""
    graph = with_int8_layers(graph)
    return with_planar_layers(graph) if planar_kernels_rival_aten() else graph
