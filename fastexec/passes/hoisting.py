"""Takes the work that is the same in each trip out of a loop's body."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fastexec.graph.nodes import AtenCall, Graph, Node
from fastexec.graph.observer import is_random
from fastexec.graph.values import Buffer, Value


class Hoisted(NamedTuple):
    """A graph in two parts. `late` takes all of the graph's inputs, and then the outputs of `early`."""

    early: Graph
    early_inputs: list[int]  # their positions among the graph's
    late: Graph


def with_hoisted(graph: Graph, is_steady: Sequence[bool]) -> Hoisted | None:
    """`is_steady` says which inputs are the same in each trip. Returns None if no work is worth taking out."""
    if graph.conditions or not all(each.is_static for each in graph.inputs):
        return None
    writers = Counter(buffer for node in graph.nodes for buffer in {each.buffer for each in node.writes})
    writers.update(each.buffer for each in graph.outputs)  # each trip needs a result of its own
    changing = {each.buffer for each, steady in zip(graph.inputs, is_steady, strict=True) if not steady}
    # A kernel for a quantized layer is faster than a product with its converted weight.
    steady = {each.buffer for each in graph.inputs if each.dtype is not torch.int8} - changing - set(writers)
    early: list[Node] = []
    for node in graph.nodes:
        if _is_steady(node, steady, writers):
            early.append(node)
            steady.update(each.buffer for each in node.writes)
    # A factory stays in both parts, since it costs nothing inside a chain.
    taken = {id(node) for node in early if node.reads}
    late = [node for node in graph.nodes if id(node) not in taken]
    needed = {each.buffer for node in late for each in node.reads}
    results = [each for node in early if id(node) in taken for each in node.writes if each.buffer in needed]
    if not results:
        return None
    read = {each.buffer for node in early for each in node.reads}
    positions = [at for at, each in enumerate(graph.inputs) if each.buffer in read]
    first = Graph([graph.inputs[at] for at in positions], early, results)
    return Hoisted(first, positions, replace(graph, inputs=[*graph.inputs, *results], nodes=late))


def _is_steady(node: Node, steady: set[Buffer], writers: Counter[Buffer]) -> bool:
    if type(node) is not AtenCall or node.written or not node.writes or is_random(node.op, node.args):
        return False

    def is_own(result: Value) -> bool:
        return writers[result.buffer] == 1 and result.is_static and result.is_whole and not result.is_lazy

    reads_steadily = all(each.buffer in steady or each.buffer.constant is not None for each in node.reads)
    return reads_steadily and all(map(is_own, node.writes))
