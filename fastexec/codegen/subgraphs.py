"""Finds the parts of a graph on a device that are worth giving to torch.compile, and makes each one call.

We have no kernels for devices, so only Inductor can fuse there. It gets only operations that cannot fail and write to
nothing, and these can be put off. So they are gathered, past other nodes, until one needs their results. The call that
replaces them is an instruction like any other: the step stays one program, which can undo it.
"""

import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from fastexec.codegen import inductor
from fastexec.codegen.compiled_subgraphs import OPERATOR, Step
from fastexec.compat import torch_ops
from fastexec.graph.devices import is_accelerator
from fastexec.graph.nodes import AtenCall, Bump, Graph, Node
from fastexec.graph.values import Buffer, Value

#: How many different subgraphs of a graph are compiled, at seconds each. Equal ones, as in repeated layers, count once.
MOST_SUBGRAPHS = 4


def _outermost_first(value: Value) -> list[int] | None:
    """The dimensions that step through memory, if they cover the buffer once. The others have size 1 or repeat."""
    moving = [dim for dim in range(value.ndim) if value.sizes[dim] != 1 and value.strides[dim]]
    order = sorted(moving, key=lambda dim: -value.strides[dim])
    packed = value.permuted(order)
    return order if value.offset == 0 and packed.is_contiguous and packed.is_whole else None


def _is_rearranged(wanted: Value, made: Value) -> bool:
    """Whether permuting, reshaping and expanding lead from `made` to `wanted`. Inductor mistakes `as_strided`."""
    return wanted.dtype is made.dtype and None not in (_outermost_first(wanted), _outermost_first(made))


class _Group:
    """Calls on one device that have been put off."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls: list[AtenCall] = []
        self.made: dict[Buffer, Value] = {}
        self.read: set[Buffer] = set()

    def can_take(self, call: AtenCall) -> bool:
        inner = [(each, self.made[each.buffer]) for each in call.reads if each.buffer in self.made]
        return call.writes[0].device == self.device and all(a == b or _is_rearranged(a, b) for a, b in inner)

    def add(self, call: AtenCall) -> None:
        self.calls.append(call)
        self.made |= {each.buffer: each for each in call.writes}
        self.read.update(each.buffer for each in call.reads)

    def must_precede(self, node: Node) -> bool:
        changes_operand = any(each.buffer in self.read for each in node.writes)
        return changes_operand or not self.made.keys().isdisjoint(_buffers_of(node))


def _buffers_of(node: Node) -> set[Buffer]:
    return {node.value.buffer} if type(node) is Bump else {each.buffer for each in (*node.reads, *node.writes)}


def _is_candidate(node: Node) -> bool:
    devices = {each.device for each in (*node.reads, *node.writes)}
    return len(devices) == 1 and all(map(is_accelerator, devices)) and inductor.allows([node])


def _scheduled(nodes: list[Node]) -> list[Node | _Group]:
    done: list[Node | _Group] = []
    group: _Group | None = None
    for node in nodes:
        call = node if type(node) is AtenCall and _is_candidate(node) else None
        if group and (not group.can_take(call) if call else group.must_precede(node)):
            done.append(group)
            group = None
        if call:
            group = group or _Group(call.writes[0].device)
            group.add(call)
        else:
            done.append(node)
    return [*done, group] if group else done


class _Describer:
    """Writes a group as the text that compiled_subgraphs.py reads. Its tensors are numbered, the inputs first."""

    def __init__(self, group: _Group, results: list[Value]) -> None:
        self._made = group.made
        reads = (each for call in group.calls for each in call.reads)
        self.inputs = list(dict.fromkeys(each for each in reads if each.buffer not in group.made))
        self._numbers = {each: number for number, each in enumerate(self.inputs)}
        self._count = len(self.inputs)
        self._steps: list[Step] = []
        for call in group.calls:
            first = self._step(
                torch_ops.overload_name(call.op), list(map(self._argument, call.args)), len(call.results)
            )
            self._numbers |= {each: number for number, each in enumerate(call.results, first) if each is not None}
        layouts = [[each.sizes, each.strides, self._argument(each.dtype)] for each in self.inputs]
        outputs = [self._numbers[each] for each in results]
        self.text = json.dumps([str(group.device), layouts, self._steps, outputs])

    def _step(self, name: str, arguments: list[Any], results: int = 1) -> int:
        """Returns the number of the first result."""
        self._steps.append((name, arguments, results))
        self._count += results
        return self._count - results

    def _argument(self, given: Any) -> Any:
        if isinstance(given, Value):
            if given not in self._numbers:
                self._numbers[given] = self._view(given)
            return {"tensor": self._numbers[given]}
        if isinstance(given, torch.device):
            return {"device": str(given)}
        if isinstance(given, (torch.dtype, torch.layout, torch.memory_format)):
            return {"torch": str(given).removeprefix("torch.")}
        return list(map(self._argument, given)) if isinstance(given, (list, tuple)) else given

    def _view(self, wanted: Value) -> int:
        """Lay the dimensions out as they lie in memory, cut that up as `wanted` does, and put those in its order."""
        made = self._made[wanted.buffer]
        before, after = _all_dimensions(made), _all_dimensions(wanted)
        sizes = [wanted.sizes[dim] if wanted.strides[dim] else 1 for dim in after]
        back = [after.index(dim) for dim in range(wanted.ndim)]
        number = self._step("permute", [{"tensor": self._numbers[made]}, before])
        number = self._step("reshape", [{"tensor": number}, sizes])
        number = self._step("permute", [{"tensor": number}, back])
        return self._step("expand", [{"tensor": number}, list(wanted.sizes), False])


def _all_dimensions(value: Value) -> list[int]:
    moving = _outermost_first(value) or []
    return [*moving, *(dim for dim in range(value.ndim) if dim not in moving)]


def with_subgraphs(graph: Graph) -> Graph:
    """The largest groups become calls of OPERATOR, whose last argument describes them. Without any, it is `graph`."""
    items = _scheduled(graph.nodes)
    groups = [each for each in items if type(each) is _Group and inductor.pays_on_a_device(each.calls)]
    groups = [each for each in groups if inductor.supports(each.device)]
    if not groups:
        return graph
    # A buffer leaves its group if anything else uses it.
    leaving = {each.buffer for each in graph.outputs}
    for item in items:
        leaving |= item.read - item.made.keys() if isinstance(item, _Group) else _buffers_of(item)
    calls: dict[Any, AtenCall] = {}
    operations: defaultdict[str, int] = defaultdict(int)
    for group in groups:
        if results := [each for buffer, each in group.made.items() if buffer in leaving]:
            described = _Describer(group, results)
            calls[group] = AtenCall(OPERATOR, (described.inputs, described.text), tuple(results))
            operations[described.text] += len(group.calls)
    chosen = sorted(operations, key=operations.__getitem__, reverse=True)[:MOST_SUBGRAPHS]
    nodes: list[Node] = []
    for item in items:
        if item in calls and calls[item].args[-1] in chosen:
            nodes.append(calls[item])
        else:
            nodes += item.calls if isinstance(item, _Group) else [item]
    return replace(graph, nodes=nodes)


def subgraphs_in(graph: Graph) -> list[str]:
    """The text of each different one."""
    return list(dict.fromkeys(each.args[-1] for each in graph.nodes if type(each) is AtenCall and each.op is OPERATOR))
