"""Joins elementwise steps into chains.

A step is held back, in an open chain, until a later node needs it to have run. So the steps of several tensors may be
interleaved, as an optimizer's are, and still make one chain for each. Open chains never depend on each other.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

from fastexec.graph.nodes import AtenCall, Bump, Check, Graph, Kernel, Node, Primitive, may_fail
from fastexec.graph.values import Buffer, Size, Value, may_overlap
from fastexec.passes.chains import Window, chain_of, in_float, window_of

_MOST_STEPS = 128
_MOST_WINDOWS = 32  # of one buffer that are compared with a new one, which keeps the pass linear


@dataclass(eq=False, slots=True)
class _Chain:
    sizes: tuple[Size, ...]  # without ones
    steps: list[Primitive] = field(default_factory=list)
    bumps: list[Bump] = field(default_factory=list)
    joined: "_Chain | None" = None  # the chain that has taken over its steps

    @property
    def current(self) -> "_Chain":
        while self.joined:
            self = self.joined
        return self


_Access = tuple[Window, Value, _Chain]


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
        self.done: list[Node | _Chain] = []
        self.open: dict[_Chain, None] = {}
        self.writing_inputs: list[_Chain] = []
        # These may name chains that have been closed since.
        self.reads: defaultdict[Buffer, list[_Access]] = defaultdict(list)
        self.writes: defaultdict[Buffer, list[_Access]] = defaultdict(list)

    def close(self, chain: _Chain) -> None:
        if (chain := chain.current) in self.open:
            del self.open[chain]
            self.done += (chain, *chain.bumps)

    def close_all(self) -> None:
        for chain in list(self.open):
            self.close(chain)

    def close_clashing(self, accesses: list[_Access], value: Value, sizes: tuple[Size, ...] | None) -> list[_Chain]:
        """Close the chains whose accesses clash with one to `value`, but return those that a step of `sizes` joins."""
        window, same, kept = window_of(value), [], []
        for access in accesses:
            other_window, other, chain = access
            if (chain := chain.current) not in self.open:
                continue
            if other_window == window and chain.sizes == sizes:
                same.append(chain)
            elif len(accesses) > _MOST_WINDOWS or _may_clash(other, value):
                self.close(chain)
                continue
            kept.append(access)
        accesses[:] = kept
        return same

    def add_step(self, step: Primitive) -> None:
        out, reads = step.out, [each for each in step.operands if isinstance(each, Value)]
        sizes = tuple(size for size in out.sizes if size != 1) if 1 in out.sizes else out.sizes
        needed = []
        for each in (*reads, out):
            if accesses := self.writes.get(each.buffer):
                needed += self.close_clashing(accesses, each, sizes)
        if accesses := self.reads.get(out.buffer):
            needed += self.close_clashing(accesses, out, sizes)

        chain = None
        for other in needed:
            if (other := other.current) is chain or other not in self.open:
                continue
            if len(other.steps) + (len(chain.steps) if chain else 0) >= _MOST_STEPS:
                self.close(other)
            elif chain is None:
                chain = other
            else:
                del self.open[other]
                chain.steps += other.steps
                chain.bumps += other.bumps
                other.joined = chain
        if chain is None:
            self.open[chain := _Chain(sizes)] = None
        chain.steps.append(step)

        for each in reads:
            self.reads[each.buffer].append((window_of(each), each, chain))
        window = window_of(out)
        for accesses in (self.reads.get(out.buffer), self.writes.get(out.buffer)):
            if accesses:  # this write stands for them
                accesses[:] = [each for each in accesses if each[0] != window or each[2].current is not chain]
        self.writes[out.buffer].append((window, out, chain))
        if out.buffer in self.inputs:
            self.writing_inputs.append(chain)

    def add_bump(self, bump: Bump) -> None:
        writes = self.writes.get(bump.value.buffer)
        if writes and (chain := writes[-1][2].current) in self.open:
            chain.bumps.append(bump)
        else:
            self.done.append(bump)

    def add_other(self, node: Node) -> None:
        if isinstance(node, Check) or (
            isinstance(node, AtenCall) and node.op.namespace != "aten"
        ):  # it may read anything
            self.close_all()
        elif may_fail(node):  # an error leaves the inputs as eager does
            for chain in self.writing_inputs:
                self.close(chain)
            self.writing_inputs.clear()
        reads, writes = _accesses(node)
        for table, values in ((self.writes, reads), (self.writes, writes), (self.reads, writes)):
            for each in values:
                if accesses := table.get(each.buffer):
                    self.close_clashing(accesses, each, None)
        self.done.append(node)


def _accesses(node: Node) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    if isinstance(node, Kernel) and node.otherwise:
        return (*node.reads, *node.otherwise.reads), (*node.writes, *node.otherwise.writes)
    return node.reads, node.writes


def _private_buffers(graph: Graph, items: list[Node | _Chain]) -> set[Buffer]:
    """Those that one chain writes, and nothing else uses."""
    shared = {each.buffer for each in (*graph.inputs, *graph.outputs)}
    users: dict[Buffer, _Chain] = {}
    written = set()
    for item in items:
        if isinstance(item, _Chain):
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
        if isinstance(node, Primitive):
            for step in in_float(node):
                schedule.add_step(step)
        elif isinstance(node, Bump):
            schedule.add_bump(node)
        else:
            schedule.add_other(node)
    schedule.close_all()
    private = _private_buffers(graph, schedule.done)
    nodes = [chain_of(each.steps, private) if isinstance(each, _Chain) else each for each in schedule.done]
    return replace(graph, nodes=[each for each in nodes if not _is_idle(each)])


def _is_idle(node: Node) -> bool:
    return isinstance(node, Kernel) and node.name == "chain" and not node.writes
