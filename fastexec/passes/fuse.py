"""Joins elementwise steps into loops.

A step is held back, in an open loop, until a later node needs it to have run. So the steps of several tensors may be
interleaved, as an optimizer's are, and still make one loop for each. Open loops never depend on each other.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

from fastexec.graph.nodes import Arithmetic, AtenCall, Bump, Check, Graph, Kernel, Node, Step
from fastexec.graph.values import Buffer, Size, Value, may_overlap
from fastexec.passes.loops import Window, in_float, loop_of, window_of

_MOST_STEPS = 128
_MOST_WINDOWS = 32  # of one buffer that are compared with a new one, which keeps the pass linear


@dataclass(eq=False, slots=True)
class _Loop:
    sizes: tuple[Size, ...]  # without ones
    steps: list[Step] = field(default_factory=list)
    bumps: list[Bump] = field(default_factory=list)
    joined: "_Loop | None" = None  # the loop that has taken over its steps

    @property
    def current(self) -> "_Loop":
        while self.joined:
            self = self.joined
        return self


_Access = tuple[Window, Value, _Loop]


def _may_fail(node: Node) -> bool:
    if isinstance(node, Kernel):
        return node.may_fail
    return node.name != "item" if isinstance(node, Arithmetic) else isinstance(node, AtenCall)


def _may_clash(first: Value, second: Value) -> bool:
    """Unlike `may_overlap`, this tells the columns of a matrix apart."""
    if first.dtype is second.dtype and first.is_static and second.is_static:
        period = math.gcd(*first.strides, *second.strides)
        if period and (first.offset - second.offset) % period:
            return False
    return may_overlap(first, second)


class _Schedule:
    """Takes a graph's nodes in order, and puts each elementwise one into a group that runs as one kernel."""

    def __init__(self, graph: Graph) -> None:
        self.inputs = {each.buffer for each in graph.inputs}
        self.done: list[Node | _Loop] = []
        self.open: dict[_Loop, None] = {}
        self.writing_inputs: list[_Loop] = []
        # These may name loops that have been closed since.
        self.reads: defaultdict[Buffer, list[_Access]] = defaultdict(list)
        self.writes: defaultdict[Buffer, list[_Access]] = defaultdict(list)

    def close(self, loop: _Loop) -> None:
        if (loop := loop.current) in self.open:
            del self.open[loop]
            self.done += (loop, *loop.bumps)

    def close_all(self) -> None:
        for loop in list(self.open):
            self.close(loop)

    def settle(self, accesses: list[_Access], value: Value, sizes: tuple[Size, ...] | None) -> list[_Loop]:
        """Close the loops whose accesses clash with one to `value`, but return those that a step of `sizes` joins."""
        window, same, kept = window_of(value), [], []
        for access in accesses:
            other_window, other, loop = access
            if (loop := loop.current) not in self.open:
                continue
            if other_window == window and loop.sizes == sizes:
                same.append(loop)
            elif len(accesses) > _MOST_WINDOWS or _may_clash(other, value):
                self.close(loop)
                continue
            kept.append(access)
        accesses[:] = kept
        return same

    def add_step(self, step: Step) -> None:
        out, reads = step.out, [each for each in step.operands if isinstance(each, Value)]
        sizes = tuple(size for size in out.sizes if size != 1) if 1 in out.sizes else out.sizes
        needed = []
        for each in (*reads, out):
            if accesses := self.writes.get(each.buffer):
                needed += self.settle(accesses, each, sizes)
        if accesses := self.reads.get(out.buffer):
            needed += self.settle(accesses, out, sizes)

        loop = None
        for other in needed:
            if (other := other.current) is loop or other not in self.open:
                continue
            if len(other.steps) + (len(loop.steps) if loop else 0) >= _MOST_STEPS:
                self.close(other)
            elif loop is None:
                loop = other
            else:
                del self.open[other]
                loop.steps += other.steps
                loop.bumps += other.bumps
                other.joined = loop
        if loop is None:
            self.open[loop := _Loop(sizes)] = None
        loop.steps.append(step)

        for each in reads:
            self.reads[each.buffer].append((window_of(each), each, loop))
        window = window_of(out)
        for accesses in (self.reads.get(out.buffer), self.writes.get(out.buffer)):
            if accesses:  # this write stands for them
                accesses[:] = [each for each in accesses if each[0] != window or each[2].current is not loop]
        self.writes[out.buffer].append((window, out, loop))
        if out.buffer in self.inputs:
            self.writing_inputs.append(loop)

    def add_bump(self, bump: Bump) -> None:
        writes = self.writes.get(bump.value.buffer)
        if writes and (loop := writes[-1][2].current) in self.open:
            loop.bumps.append(bump)
        else:
            self.done.append(bump)

    def add_other(self, node: Node) -> None:
        if isinstance(node, Check):
            self.close_all()
        elif _may_fail(node):  # an error leaves the inputs as eager does
            for loop in self.writing_inputs:
                self.close(loop)
            self.writing_inputs.clear()
        reads, writes = _accesses(node)
        for table, values in ((self.writes, reads), (self.writes, writes), (self.reads, writes)):
            for each in values:
                if accesses := table.get(each.buffer):
                    self.settle(accesses, each, None)
        self.done.append(node)


def _accesses(node: Node) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    if isinstance(node, Kernel) and node.otherwise:
        return (*node.reads, *node.otherwise.reads), (*node.writes, *node.otherwise.writes)
    return node.reads, node.writes


def _private_buffers(graph: Graph, items: list[Node | _Loop]) -> set[Buffer]:
    """Those that one loop writes, and nothing else uses."""
    shared = {each.buffer for each in (*graph.inputs, *graph.outputs)}
    users: dict[Buffer, _Loop] = {}
    written = set()
    for item in items:
        if isinstance(item, _Loop):
            for step in item.steps:
                written.add(step.out.buffer)
                for each in (step.out, *step.operands):
                    if isinstance(each, Value) and users.setdefault(each.buffer, item) is not item:
                        shared.add(each.buffer)
        else:
            shared.update(each.buffer for values in _accesses(item) for each in values)
    return {each for each in written - shared if each.constant is None}


def fuse(graph: Graph) -> Graph:
    schedule = _Schedule(graph)
    for node in graph.nodes:
        if isinstance(node, Step):
            for step in in_float(node):
                schedule.add_step(step)
        elif isinstance(node, Bump):
            schedule.add_bump(node)
        else:
            schedule.add_other(node)
    schedule.close_all()
    private = _private_buffers(graph, schedule.done)
    nodes = [loop_of(each.steps, private) if isinstance(each, _Loop) else each for each in schedule.done]
    return replace(graph, nodes=[each for each in nodes if not _is_idle(each)])


def _is_idle(node: Node) -> bool:
    return isinstance(node, Kernel) and node.name == "loop" and not node.writes
