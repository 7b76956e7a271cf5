"""Keeps a small tensor that is stacked from columns as those columns, for as long as only elementwise steps read it.

A simulation takes its state apart with `unbind` and puts it together with `stack`, several times in one Runge-Kutta
step. Each `stack` would end a chain. Without them, all of the step is one chain over the columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fastexec.graph.nodes import Graph, Kernel, Node, Primitive
from fastexec.graph.values import Buffer, Value
from fastexec.passes.dead_code import without_dead_code
from fastexec.passes.final_results import final_results

_MOST_COLUMNS, _MOST_ELEMENTS = 8, 1024
#: A stack and the chain that it ends take as long as about this many steps of a chain.
_STEPS_PER_STACK = 24


def with_columns_apart(graph: Graph) -> Graph:
    if not any(map(_joins_columns, graph.nodes)):
        return graph
    candidates = set(_final_nodes(graph))
    stacks = {node for node in candidates if _joins_columns(node)}
    splitter = _Splitter(stacks, _steps_worth_splitting(graph, stacks, candidates))
    nodes = [new for node in graph.nodes for new in splitter.replacements(node)]
    return without_dead_code(replace(graph, nodes=[*nodes, *splitter.stacks_for(graph.outputs)]))


def _joins_columns(node: Node) -> bool:
    if type(node) is not Kernel or node.name != "cat" or node.ints != (node.writes[0].ndim - 1,):
        return False
    return 1 < len(node.reads) <= _MOST_COLUMNS and all(each.sizes[-1] == 1 for each in node.reads)


def _final_nodes(graph: Graph) -> Iterator[Node]:
    """Those that alone write a small contiguous tensor, from values that nothing changes later."""
    small = {each for each in final_results(graph) if 0 < each.numel <= _MOST_ELEMENTS}
    written_later: set[Buffer] = set()
    for node in reversed(graph.nodes):
        has_small_result = len(node.writes) == 1 and node.writes[0] in small
        if has_small_result and written_later.isdisjoint(each.buffer for each in node.reads):
            yield node
        written_later.update(each.buffer for each in node.writes)


@dataclass(eq=False)
class _Family:
    """Some stacks, and the elementwise steps on whole tensors that follow from them and connect them."""

    members: list[Value]
    steps: list[Node]

    @property
    def is_worth_splitting(self) -> bool:
        """One stack remains, for the result. Each step is repeated for each further column."""
        spared_stacks = len(self.members) - len(self.steps) - 1
        return len(self.steps) * (self.members[0].sizes[-1] - 1) <= _STEPS_PER_STACK * spared_stacks


def _steps_worth_splitting(graph: Graph, stacks: set[Node], candidates: set[Node]) -> set[Node]:
    families: dict[Value, _Family] = {}
    for node in graph.nodes:
        if node in stacks:
            families[node.writes[0]] = _Family([node.writes[0]], [])
        found = {families[each] for each in node.reads if each in families}
        if found and type(node) is Primitive and node in candidates:
            family, *others = sorted(found, key=lambda each: -len(each.members))
            for other in (*others, _Family([node.out], [node])):
                family.members += other.members
                family.steps += other.steps
                families |= dict.fromkeys(other.members, family)
    return {step for family in set(families.values()) if family.is_worth_splitting for step in family.steps}


class _Splitter:
    """Is shown the nodes of one graph in their order. It holds each stack back until something needs it whole."""

    def __init__(self, stacks: set[Node], split_steps: set[Node]) -> None:
        self._stacks, self._split_steps = stacks, split_steps
        self._held_back: dict[Buffer, Kernel] = {}
        #: For each column of a stack, the value that has its elements. Neither has a dimension of size 1.
        self._columns: dict[Value, Value] = {}

    def replacements(self, node: Node) -> Iterator[Node]:
        if type(node) is Primitive and node in self._split_steps:
            steps = [self._step_on_column(node, column) for column in range(node.out.sizes[-1])]
            for step in steps:
                yield from self.stacks_for(step.reads)
                yield step
            self._hold_back(Kernel("cat", (node.out,), tuple(each.out for each in steps), (node.out.ndim - 1,)))
        elif type(node) is Kernel and node in self._stacks:
            stack = replace(node, reads=tuple(map(self._source_of, node.reads)))
            yield from self.stacks_for(stack.reads)
            self._hold_back(stack)
        else:
            if type(node) is Primitive:
                node = replace(node, operands=tuple(map(self._source_of, node.operands)))
            yield from self.stacks_for(node.reads)
            yield node

    def stacks_for(self, needed: tuple[Value, ...] | list[Value]) -> list[Kernel]:
        return [stack for each in needed if (stack := self._held_back.pop(each.buffer, None))]

    def _hold_back(self, stack: Kernel) -> None:
        out = stack.writes[0]
        self._held_back[out.buffer] = stack
        for column, piece in enumerate(stack.reads):
            self._columns[out.narrowed(-1, column, 1).squeezed()] = piece.squeezed()

    def _step_on_column(self, step: Primitive, column: int) -> Primitive:
        operands = [each.narrowed(-1, column, 1) if isinstance(each, Value) else each for each in step.operands]
        out = Value.fresh((*step.out.sizes[:-1], 1), step.out.dtype)
        return Primitive(step.name, out, tuple(map(self._source_of, operands)))

    def _source_of(self, operand: Any) -> Any:
        """For a column of a stack, what it was stacked from. Any other operand stays."""
        is_of_stack = isinstance(operand, Value) and operand.buffer in self._held_back
        if not is_of_stack or (source := self._columns.get(operand.squeezed())) is None:
            return operand
        strides = iter(source.strides)
        return source.window(operand.sizes, [0 if size == 1 else next(strides) for size in operand.sizes])
