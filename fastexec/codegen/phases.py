"""Runs a graph in which sizes depend on data.

A program plans its memory and its kernels for its sizes before it starts. So the graph is cut at each Measure into
*phases*, and each phase is a program that is given the sizes measured so far. The cut may fall anywhere, even between a
forward and a backward pass: what lives across it is handed on as tensors.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch

from fastexec.codegen.listing import listing
from fastexec.codegen.packed import Program
from fastexec.errors import CompileError, Restart
from fastexec.graph.branches import Undone, undoing
from fastexec.graph.calls import leaves, map_leaves
from fastexec.graph.devices import default_generator
from fastexec.graph.nodes import Arithmetic, Assume, AtenCall, Bump, Commit, Graph, Measure, Node
from fastexec.graph.observer import is_random
from fastexec.graph.size_formulas import evaluate, origins_of_symbols, symbols_in
from fastexec.graph.values import Buffer, Number, Size, Value, simplified

Build = Callable[[Graph], Program]
_MOST_SIZES_KEPT, _MOST_VARIANTS = 1024, 16


class _Refused(Restart):
    """A phase does not take its inputs, for the reason that is the argument."""


def _refuse(reason: str, inputs: Any) -> Any:
    raise _Refused(reason)


def _values_of(node: Node) -> tuple[Value, ...]:
    return (node.value,) if type(node) is Bump else (*node.reads, *node.writes)


class _Phase:
    """A graph without Measures, and its programs. `measured` are the symbols that depend on data.

    The passes take a size that is a formula to be at least 2. A smaller one gets a program for just that value.
    """

    def __init__(self, graph: Graph, measured: set[sympy.Symbol], build: Build) -> None:
        self.graph, self._build = graph, build
        self._origins = origins_of_symbols(graph.inputs)
        sizes = {size for node in graph.nodes for each in _values_of(node) for size in each.sizes}
        sizes |= {size for each in graph.inputs for size in each.sizes}
        formulas = {size: size.free_symbols & measured for size in sizes if type(size) is not int}
        self._may_be_small = {size: found for size, found in formulas.items() if found}
        self.program = build(graph)
        self._variants = {frozenset[Any](): self.program.bind(_refuse, single=False)[0]}
        self._by_sizes: dict[tuple[int, ...], Callable[..., Any]] = {}

    def __call__(self, inputs: Sequence[Any]) -> Any:
        sizes = tuple([each.read(inputs) for each in self._origins.values()])
        return (self._by_sizes.get(sizes) or self._function_for(sizes))(*inputs)

    def _function_for(self, sizes: tuple[int, ...]) -> Callable[..., Any]:
        values = dict(zip(self._origins, sizes, strict=True))
        if any(each < 0 for each in sizes) or not all(evaluate(each, values) for each in self.graph.conditions):
            raise _Refused("a size that depends on data is not as torch has assumed")
        small = {each for size, found in self._may_be_small.items() if evaluate(size, values) < 2 for each in found}
        fixed = {each: values[each] for each in small}
        if (key := frozenset(fixed.items())) not in self._variants:
            if len(self._variants) >= _MOST_VARIANTS:
                raise _Refused("sizes that depend on data are 0 or 1 in too many ways")
            try:
                self._variants[key] = self._build(_with_values(self.graph, fixed)).bind(_refuse, single=False)[0]
            except CompileError as error:
                self._variants[key] = functools.partial(lambda reason, *inputs: _refuse(reason, inputs), str(error))
        if len(self._by_sizes) >= _MOST_SIZES_KEPT:
            self._by_sizes.clear()
        self._by_sizes[sizes] = self._variants[key]
        return self._variants[key]


def _with_values(graph: Graph, values: Mapping[sympy.Symbol, int]) -> Graph:
    """The same graph, with numbers for some of its symbols."""
    numbers = {symbol: sympy.Integer(value) for symbol, value in values.items()}

    def size(formula: Size) -> Size:
        return simplified(formula.xreplace(numbers)) if isinstance(formula, sympy.Basic) else formula

    @functools.cache
    def buffer(old: Buffer) -> Buffer:
        nbytes = simplified(sympy.Max(size(old.nbytes), 0))  # torch's formula is for a tensor that is not empty
        return Buffer(nbytes, old.device, old.constant)

    def part(old: Any) -> Any:
        if isinstance(old, Buffer):
            return buffer(old)
        if not isinstance(old, (Value, Node)):
            return size(old)
        return type(old)(*[map_leaves(part, getattr(old, each.name)) for each in dataclasses.fields(old)])

    return Graph(*map_leaves(part, (graph.inputs, graph.nodes, graph.outputs)))


def _cut(graph: Graph) -> list[tuple[list[Node], Measure | None]]:
    """The nodes of each phase, with the Measure that ends it."""
    phases: list[tuple[list[Node], Measure | None]] = []
    known, nodes = set(origins_of_symbols(graph.inputs)), list[Node]()
    uncommitted = any(type(each) is Commit for each in graph.nodes)
    for node in graph.nodes:
        uncommitted &= type(node) is not Commit
        if type(node) is Measure and node.symbol not in known:
            phases.append(([*nodes, Commit()] if uncommitted else nodes, node))
            known, nodes = known | {node.symbol}, []
        elif type(node) not in (Measure, Assume):
            nodes.append(node)
    return [*phases, (nodes, None)]


class PhasedProgram:
    """Has the parts of a Program that a region and `explain` use. Raises CompileError."""

    def __init__(self, graph: Graph, build: Build) -> None:
        self.calls = 0
        assumed = [node for node in graph.nodes if type(node) is Assume]
        measured = {symbol for node in assumed for symbol in node.symbols}
        conditions = list(dict.fromkeys(each for node in assumed for each in node.conditions))
        pieces = _cut(graph)
        #: The inputs, and then the outputs of each phase in turn. A call keeps their tensors and numbers in this order.
        slots = list(graph.inputs)
        with_symbols = {each.position for each in origins_of_symbols(slots).values()}
        self._steps: list[tuple[_Phase, list[int]]] = []
        for at, (nodes, measure) in enumerate(pieces):
            used = _buffers(nodes) | ({measure.count.buffer} if measure else set())
            taken = [slot for slot, each in enumerate(slots) if each.buffer in used or slot in with_symbols]
            inputs = [slots[slot] for slot in taken]
            later = _buffers(node for others, _ in pieces[at + 1 :] for node in others)
            outputs = _handed_on(nodes, {each.buffer for each in slots}, later, graph.outputs)
            slots += outputs
            if measure:
                with_symbols.add(len(slots))
                slots.append(Number.of_size(measure.symbol))
                outputs.append(count := Number.fresh((), torch.int64))
                nodes.append(Arithmetic("item", count, (measure.count,)))
            known = set(origins_of_symbols(inputs))
            testable = [each for each in conditions if each.free_symbols <= known]
            self._steps.append((_Phase(Graph(inputs, nodes, outputs, testable), measured, build), taken))
        if not set(graph.outputs) <= set(slots):
            raise CompileError("a result is a part of a tensor that is used after a size is measured")
        self._results = [slots.index(each) for each in graph.outputs]
        self._undone = _effects(graph.inputs, [node for nodes, _ in pieces[:-1] for node in nodes])

    def bind(self, otherwise: Callable[[str, tuple[Any, ...]], Any], single: bool) -> Sequence[Any]:
        steps, results = self._steps, self._results

        def run_phases(*inputs: Any) -> Any:
            slots = list(inputs)
            for phase, taken in steps:
                slots += phase([slots[at] for at in taken])
            self.calls += 1
            return slots[results[0]] if single else tuple([slots[at] for at in results])

        run = undoing(run_phases, self._undone)

        def phased_program(*inputs: Any) -> Any:
            try:
                return run(*inputs)
            except _Refused as refusal:
                (reason,) = refusal.args
            return otherwise(reason, inputs)

        return phased_program, phased_program, None

    @property
    def origin(self) -> str:
        return self._steps[-1][0].program.origin

    @property
    def seconds(self) -> float:
        return sum(phase.program.seconds for phase, _ in self._steps)

    @property
    def dispatched(self) -> list[str]:
        return [name for phase, _ in self._steps for name in phase.program.dispatched]

    @property
    def kernels(self) -> list[str]:
        return [name for phase, _ in self._steps for name in phase.program.kernels]

    def listing(self, name: str, inputs: Sequence[str]) -> str:
        return "\n".join(
            listing(f"{name}_phase{number}", phase.program.data, [_name_of(at, inputs) for at in taken])
            for number, (phase, taken) in enumerate(self._steps, start=1)
        )


def _name_of(slot: int, inputs: Sequence[str]) -> str:
    return inputs[slot] if slot < len(inputs) else f"carried{slot - len(inputs)}"


def _buffers(nodes: Iterable[Node]) -> set[Buffer]:
    return {each.buffer for node in nodes for each in _values_of(node)}


def _handed_on(nodes: list[Node], earlier: set[Buffer], later: set[Buffer], results: Sequence[Value]) -> list[Value]:
    """A value for each buffer that these nodes make, and that later ones use or that is a result."""
    made = {each.buffer: each for node in reversed(nodes) for each in node.writes if each.buffer not in earlier}
    outputs = {buffer: each for buffer, each in made.items() if buffer in later}
    for each in results:
        if each.buffer in made and (each.is_whole or each.buffer not in later):
            outputs[each.buffer] = each
    return list(outputs.values())


def _effects(inputs: Sequence[Value], nodes: Sequence[Node]) -> Undone:
    """What has to be undone if a phase after these nodes refuses its inputs, or a check in it fails."""
    written = {each.buffer for node in nodes for each in node.writes}
    draws = [node for node in nodes if type(node) is AtenCall and is_random(node.op, node.args)]
    generators = [each for node in draws for each in leaves(node.args) if isinstance(each, torch.Generator)]
    generators += [default_generator(each.device) for node in draws for each in node.writes]
    return Undone([at for at, each in enumerate(inputs) if each.buffer in written], [], list(set(generators)))


def can_be_phased(inputs: Sequence[Value | None], nodes: Sequence[Node]) -> bool:
    """Whether each symbol of these nodes is measured by them, or can be read off an input."""
    known = {*origins_of_symbols(inputs), *(node.symbol for node in nodes if type(node) is Measure)}
    return symbols_in([*inputs, *(each for node in nodes for each in _values_of(node))]) <= known
