"""Finds groups of ATen calls that one kernel can do, and replaces them.

A graph writes to buffers in place, so a group is more than a pattern. Its kernel runs where its last call stood, and
never writes what the other calls wrote. `Flow.replace` checks that nothing outside the group could tell.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from fastexec.compat import torch_ops
from fastexec.graph.nodes import AtenCall, Graph, Kernel, Node
from fastexec.graph.values import Buffer, Value
from fastexec.passes.table import Declined, require


def name_of(call: AtenCall) -> str:
    """The overload, as in "add.Tensor", which is the same for its in-place form."""
    name, dot, overload = torch_ops.overload_name(call.op).partition(".")
    return name.removesuffix("_") + dot + overload


def result_of(call: AtenCall) -> Value:
    result = call.results[0]
    assert result is not None
    return result


def is_dense(value: Value) -> bool:
    """Whether its buffer holds just its elements, in their order. Two such values on a buffer differ by a reshape."""
    return value.is_contiguous and value.is_whole


class Flow:
    """Which nodes of a graph use each buffer, and the groups that have been replaced so far."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._inputs = {each.buffer for each in graph.inputs}
        self._outputs = {each.buffer for each in graph.outputs}
        self._places = {node: at for at, node in enumerate(graph.nodes)}
        self._users: defaultdict[Buffer, list[Node]] = defaultdict(list)
        self._writers: defaultdict[Buffer, list[Node]] = defaultdict(list)
        self._replaced: dict[Node, Kernel | None] = {}
        for node in graph.nodes:
            for buffer in dict.fromkeys(each.buffer for each in (*node.reads, *node.writes)):
                self._users[buffer].append(node)
            for buffer in dict.fromkeys(each.buffer for each in node.writes):
                self._writers[buffer].append(node)

    def _call(self, node: Node, names: Collection[str]) -> AtenCall:
        require(type(node) is AtenCall and name_of(node) in names and node not in self._replaced)
        assert type(node) is AtenCall
        require(node.is_on_host and not any(each.is_lazy for each in (*node.reads, *node.writes)))
        return node

    def maker(self, value: object, *names: str) -> AtenCall:
        """The only call that writes to the buffer of `value`. Raises Declined unless it is one of these operators."""
        require(type(value) is Value and value.buffer not in self._inputs and len(self._writers[value.buffer]) == 1)
        assert type(value) is Value
        return self._call(self._writers[value.buffer][0], names)

    def follower(self, call: AtenCall, *names: str) -> AtenCall:
        """The next node to use the result of `call`. Raises Declined unless it is a call of one of these operators."""
        users = self._users[result_of(call).buffer]
        require(users[-1] is not call)
        return self._call(users[users.index(call) + 1], names)

    def replace(self, calls: Collection[AtenCall], kernel: Kernel) -> bool:
        """Have `kernel` stand for `calls`, if that changes nothing for the rest of the graph."""
        group, place = set[Node](calls), self._places
        last = max(calls, key=place.__getitem__)
        kept = {each.buffer for each in kernel.writes}
        written = {each.buffer for call in calls for each in call.writes}
        if written & self._inputs or any(each.buffer in written for each in kernel.reads):
            return False
        for buffer in written:
            others = [place[each] for each in self._users[buffer] if each not in group]
            if buffer in kept:
                if others and others[0] < place[last]:
                    return False
            elif others or buffer in self._outputs:
                return False
        for call in calls:
            for each in call.reads:
                writers = (other for other in self._writers[each.buffer] if other not in group)
                if any(place[call] < place[other] < place[last] for other in writers):
                    return False
        self._replaced |= dict.fromkeys(calls)
        self._replaced[last] = kernel
        return True

    def rewritten(self) -> Graph:
        nodes = (self._replaced.get(node, node) for node in self._graph.nodes)
        return replace(self._graph, nodes=[node for node in nodes if node is not None])


#: Is given a call, and may replace a group around it. It raises Declined if it finds none.
Finder = Callable[[Flow, AtenCall], None]


def with_groups(graph: Graph, finders: Mapping[str, Finder]) -> Graph:
    """`finders` are by the operator that they start from."""
    starts = [node for node in graph.nodes if type(node) is AtenCall and name_of(node) in finders and node.is_on_host]
    if not starts:
        return graph
    flow = Flow(graph)
    for call in starts:
        try:
            require(not any(each.is_lazy or 0 in each.sizes for each in (*call.reads, *call.writes)))
            finders[name_of(call)](flow, call)
        except Declined:
            continue
    return flow.rewritten()
