"""Spares small instructions that only repeat an earlier one, or only copy a value that stays as it is.

Each `x[t]` in a loop's body converts the counter and copies it, and formulas often take the same sine twice. Later
instructions are made to read the original, which leaves the repeat or the copy to `without_dead_code`.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

from fastexec.graph.nodes import Arithmetic, Graph, Kernel, Node, Primitive, map_values
from fastexec.graph.values import Buffer, Number, Value
from fastexec.passes.final_results import final_results

#: Sharing a larger result could keep its memory alive for much longer.
_MOST_BYTES = 4096


def without_redundancy(graph: Graph) -> Graph:
    finder = _Finder(graph)
    return replace(graph, nodes=[finder.simplified(node) for node in graph.nodes])


class _Finder:
    """Is shown the nodes of one graph in their order."""

    def __init__(self, graph: Graph) -> None:
        written = [each for node in graph.nodes for each in node.writes]
        self._writes_to_come = Counter(each.buffer for each in written)
        self._final_results = {
            each for each in final_results(graph) if type(each) is Value and each.buffer.nbytes <= _MOST_BYTES
        }
        self._numbers = {each.buffer for each in (*graph.inputs, *written) if type(each) is Number}
        #: For each buffer that holds a copy, the contiguous value that has the same elements.
        self._originals: dict[Buffer, Value] = {}
        #: By what was computed.
        self._results: dict[tuple[Any, ...], Value] = {}

    def simplified(self, node: Node) -> Node:
        # The dispatcher keeps its operands, since the last bits of a library's result can depend on their addresses.
        if self._originals and type(node) in (Primitive, Kernel):
            node = map_values(self._original_of, node)  # no node writes to a copy again, so only its reads change
        writes = node.writes
        if len(writes) == 1 and (out := writes[0]) in self._final_results:
            work = self._work_of(node)
            if work is not None and (earlier := self._results.setdefault(work, out)) is not out:
                node = Primitive("copy", out, (earlier,))
            if type(node) is Primitive and node.name == "copy" and self._can_stand_in(node.operands[0], out):
                self._originals[out.buffer] = node.reads[0]
        self._writes_to_come.subtract(each.buffer for each in writes)
        return node

    def _original_of(self, value: Value) -> Value:
        original = self._originals.get(value.buffer)
        if original is None or original.dtype is not value.dtype:
            return value
        return replace(value, buffer=original.buffer, offset=original.offset + value.offset)

    def _can_stand_in(self, source: Any, copy: Value) -> bool:
        if type(source) is not Value or source.buffer in self._numbers or self._writes_to_come[source.buffer]:
            return False
        return source.dtype is copy.dtype and source.is_static and source.is_contiguous

    def _work_of(self, node: Node) -> tuple[Any, ...] | None:
        """Equal for two nodes that give the same result. None for a node that is always to run."""
        if type(node) is Primitive or type(node) is Arithmetic:
            operands = node.operands
        elif type(node) is Kernel and node.name == "gather":
            operands = (*node.reads, *node.ints)
        else:
            return None
        if not node.reads:  # a constant costs nothing inside a chain
            return None
        # As numbers, 0.0 equals -0.0 and 1 equals True.
        parts = [
            (each, self._writes_to_come[each.buffer]) if isinstance(each, Value) else repr(each) for each in operands
        ]
        return type(node), node.name, node.writes[0].dtype, node.writes[0].sizes, *parts
