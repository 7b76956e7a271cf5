"""The passes that give a whole layer to one kernel. They run before the rules, and do not keep eager's very bits."""

import torch

from fastexec.graph.nodes import Graph
from fastexec.passes import images, int8
from fastexec.passes.groups import with_groups
from fastexec.passes.image_gradients import with_gradients_split
from fastexec.passes.layouts import with_layouts


def with_int8_layers(graph: Graph) -> Graph:
    return with_groups(graph, int8.FINDERS)


def with_image_layers(graph: Graph, is_exported: bool = False) -> Graph:
    graph = with_gradients_split(with_groups(graph, images.convolution_finders(is_exported)))
    return with_groups(with_layouts(graph, is_exported), images.POOLING_FINDERS)


def image_kernels_rival_aten() -> bool:
    """On other processors, ATen's libraries have kernels of their own, against which ours are not measured."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def with_layers(graph: Graph) -> Graph:
    """For a program that could leave its calls to ATen instead."""
    graph = with_int8_layers(graph)
    return with_image_layers(graph) if image_kernels_rival_aten() else graph
