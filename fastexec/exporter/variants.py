"""Makes a trace into a variant of the file: a program whose inputs are the arguments and then the file's tensors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import sympy
import torch

from fastexec.codegen.encoding import Encoder
from fastexec.errors import CompileError
from fastexec.exporter.effects import Reads, Update, outcome_of
from fastexec.exporter.examples import Port
from fastexec.exporter.folding import Memory, with_batch_norms_folded, with_constants_folded
from fastexec.exporter.rewrites import with_rewrites
from fastexec.exporter.tracing import Trace, refusal
from fastexec.exporter.weights import Weights, constant_of, value_like
from fastexec.graph.calls import name_of
from fastexec.graph.nodes import Arithmetic, AtenCall, Graph, Kernel, Node
from fastexec.graph.values import NUMBER_DTYPES, Buffer, Number, Size, Value
from fastexec.passes.dead_code import without_dead_code
from fastexec.passes.fuse import fuse
from fastexec.passes.layers import with_image_layers, with_int8_layers
from fastexec.passes.select import select_kernels
from fastexec.passes.table import DTYPES, MOST_DIMENSIONS
from fastexec.standalone.structures import Structure, structure_of

aten = torch.ops.aten
_MOST_CONDITIONS_SHOWN = 8


class Variant:
    """Making one tells `weights` which tensors are state. Only once all have done so can any be encoded."""

    def __init__(self, trace: Trace, ports: list[Port], weights: Weights, reads: Reads) -> None:
        self._trace, self._ports, self._weights = trace, ports, weights
        self._nodes = list(trace.graph.nodes)
        self._values = {id(tensor): value for tensor, value in zip(trace.tensors, trace.graph.inputs, strict=True)}
        self._memory: Memory = {}
        #: The tensors of the model that it uses.
        self.tensors: list[torch.Tensor] = []
        for source, tensor, value in trace.outside:
            self._add_outside(tensor, source.label, value)
        self._made = {each.buffer for node in self._nodes for each in node.writes}
        for buffer in self._made & set(self._memory):
            self._memory[buffer].is_written = True
        #: The name and the value of each output.
        self.outputs: dict[str, Value] = {}
        result, self.updates = outcome_of(trace, reads)
        self.result = structure_of(result, "result", self._add_output)
        self._add_updates()

    def _add_outside(self, tensor: torch.Tensor, label: str, value: Value) -> Value:
        self._memory[value.buffer] = self._weights.of(tensor, label)
        self.tensors.append(tensor)
        return self._values.setdefault(id(tensor), value)

    def _value_of(self, given: Value | torch.Tensor, label: str) -> Value:
        if isinstance(given, Value):
            return given
        return self._values.get(id(given)) or self._add_outside(given, label, value_like(given))

    def _copy(self, target: Value, source: Value) -> Value:
        self._nodes.append(AtenCall(aten.copy_.default, (target, source, False), (target,), (target,)))
        return target

    def _add_output(self, given: Any, name: str) -> Structure:
        """An output is contiguous, and has a buffer to itself."""
        if given is None or type(given) is str:
            return ["constant", given]
        if type(given) is Number or type(given) in NUMBER_DTYPES:
            self.outputs[name] = Value.fresh((), given.dtype if type(given) is Number else NUMBER_DTYPES[type(given)])
            self._nodes.append(Arithmetic("item", self.outputs[name], (given,)))
            return ["number", len(self.outputs) - 1]
        if not isinstance(given, (Value, torch.Tensor)):
            raise refusal(f"its {name} is a {type(given).__name__}", None, "return tensors in tuples, lists and dicts")
        value = self._value_of(given, name)
        if value.dtype not in DTYPES or value.ndim > MOST_DIMENSIONS:
            cause = f"its {name} has the dtype {value.dtype} and {value.ndim} dimensions"
            raise refusal(cause, None, f"return real tensors with up to {MOST_DIMENSIONS} dimensions")
        taken = {each.buffer for each in (*self._trace.graph.inputs, *self.outputs.values())} | set(self._memory)
        is_own = value.buffer in self._made and value.buffer not in taken
        if not (is_own and value.is_whole and value.is_contiguous and value.offset == 0 and not value.is_lazy):
            value = self._copy(Value.fresh(value.sizes, value.dtype), value)
        self.outputs[name] = value
        return ["tensor", len(self.outputs) - 1]

    def _add_updates(self) -> None:
        pairs = []
        for name, old_tensor, given, location in self.updates:
            old, new = self._value_of(old_tensor, name), self._value_of(given, name)
            if (old.sizes, old.dtype) != (new.sizes, new.dtype) or old.repeats_elements:
                before, after = (f"{each.dtype} of shape {tuple(map(self._named, each.sizes))}" for each in (old, new))
                cause = f"it replaces {name}, which is {'expanded ' * old.repeats_elements}{before}, by {after}"
                raise refusal(cause, location, "give that state its full size from the start, or make it an argument")
            self._memory[old.buffer].is_replaced = True
            # Another update may overwrite what this one reads.
            is_state = new.buffer in self._memory
            pairs.append((old, self._copy(Value.fresh(new.sizes, new.dtype), new) if is_state else new))
        for old, new in pairs:
            self._copy(old, new)

    def require_separate_updates(self) -> None:
        """In eager, state that is replaced by a tensor is that tensor, so a later write to either reaches both."""
        buffers = [self._value_of(each.new, each.name).buffer for each in self.updates]
        replaced = {self._value_of(each.old, each.name).buffer for each in self.updates}
        for update, buffer in zip(self.updates, buffers, strict=True):
            lives_on = buffer in self._memory and buffer not in replaced
            is_written = self._is_written(update) or (lives_on and self._memory[buffer].is_written)
            if is_written and (lives_on or buffers.count(buffer) > 1):
                cause = f"it makes {update.name} share memory with another tensor, and writes to one of them"
                raise refusal(cause, update.location, "assign a clone")

    def _is_written(self, update: Update) -> bool:
        return self._weights.of(update.old, update.name).is_written

    def encoded(self) -> dict[str, Any]:
        arguments, memory = self._trace.graph.inputs, dict(self._memory)
        graph = Graph(arguments, self._nodes, list(self.outputs.values()), self._trace.graph.conditions)
        _take_constants(graph, memory)
        graph = _with_layers(with_int8_layers, graph, memory)  # first, or folding would convert their weights
        graph = with_batch_norms_folded(with_constants_folded(graph, memory), memory)
        graph = with_rewrites(_with_layers(partial(with_image_layers, is_exported=True), graph, memory), memory)
        graph = select_kernels(replace(graph, inputs=[*arguments, *map(_whole, memory)]), exact=False, has_rival=False)
        graph = fuse(without_dead_code(replace(graph, nodes=list(map(self._for_the_file, graph.nodes)))))
        used = _take_constants(graph, memory)
        try:
            encoder = Encoder(replace(graph, inputs=[*arguments, *map(_whole, used)]))
        except CompileError as error:
            raise refusal(str(error), None, "compute with sizes only as integers") from None
        if encoder.generators:
            raise refusal("it draws from a torch.Generator of its own", None, "use torch's default generator")
        return {
            "conditions": self._conditions(),
            "branches": [[each.outcome, each.error] for each in self._trace.branches],
            "tensors": [self._weights.name_in_file(memory[each]) for each in used],
            "program": encoder.data,
        }

    def _for_the_file(self, node: Node) -> Node:
        """A draw needs torch's generator. A kernel that refuses its data has no ATen to say why, so its remark does."""
        if type(node) is not Kernel or node.otherwise is None:
            return node
        if node.draws:
            return node.otherwise
        name = name_of(node.otherwise.op)
        if node.name not in ("gather", "scatter", "scatter_add"):
            message = next((each for each in node.otherwise.args if type(each) is str and "assert" in name), "")
            return replace(node, remark=message or f"{name}() has met values that it refuses, or that need torch")
        dense, table = (node.writes[0], node.reads[0]) if node.name == "gather" else (node.reads[0], node.writes[0])
        sizes = [self._named(table.sizes[dim]) for dim in node.ints[1 + dense.ndim :]]
        ranges = " and ".join(f"from {-size if node.ints[0] else 0} to {size - 1}" for size in sizes)
        return replace(node, remark=f"{name}() expected indices {ranges}, and got one out of range")

    def _named(self, size: Size) -> Size:
        """With the names that the ports give to the free sizes."""
        pairs = [
            each
            for value, port in zip(self._trace.graph.inputs, self._ports, strict=True)
            for each in zip(value.sizes, port.sizes, strict=True)
        ]
        names = {symbol: sympy.Symbol(name) for symbol, name in pairs if isinstance(symbol, sympy.Symbol)}
        return size.xreplace(names) if isinstance(size, sympy.Basic) else size

    def sizes_of(self, output: Value) -> tuple[int | str, ...]:
        return tuple(size if type(size) is int else str(self._named(size)) for size in output.sizes)

    def _conditions(self) -> str:
        graph, texts = self._trace.graph, []
        for value, port in zip(graph.inputs, self._ports, strict=True):
            pairs = zip(port.sizes, value.sizes, strict=True)
            texts += [f"{name} == {size}" for name, size in pairs if isinstance(name, str) and type(size) is int]
        for each in graph.conditions:
            if isinstance(each, sympy.Rel):
                texts.append(f"{self._named(each.lhs)} {each.rel_op} {self._named(each.rhs)}")
            else:
                texts.append(str(self._named(each)))
        texts = list(dict.fromkeys(texts))
        return " and ".join(texts[:_MOST_CONDITIONS_SHOWN] + ["more"] * (len(texts) > _MOST_CONDITIONS_SHOWN))


def _whole(buffer: Buffer) -> Value:
    return Value(buffer, torch.uint8, (buffer.nbytes,), (1,))


def _with_layers(find: Callable[[Graph], Graph], graph: Graph, memory: Memory) -> Graph:
    """The pass must know that writes to the file's tensors are seen."""
    return replace(find(replace(graph, inputs=[*graph.inputs, *map(_whole, memory)])), inputs=graph.inputs)


def _take_constants(graph: Graph, memory: Memory) -> list[Buffer]:
    """Move the content of the graph's constant buffers to `memory`. Returns all of `memory` that the graph uses."""
    used: dict[Buffer, None] = {}
    for node in graph.nodes:
        otherwise = node.otherwise.reads if type(node) is Kernel and node.otherwise else ()
        for buffer in (each.buffer for each in (*node.reads, *node.writes, *otherwise)):
            if buffer.constant is not None:
                memory[buffer] = constant_of(buffer)
            if buffer in memory:
                used[buffer] = None
    return list(used)
