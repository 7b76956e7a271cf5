"""Writes a graph as a program: plain data, which runtime/core/loader.h reads.

sizes         [kind, a, b]: an expression of earlier ones, or of an input. Any size below is a position here
conditions    sizes that must not be zero
buffers       [bytes, the content in base64 or null], and then its device unless that is the CPU
windows       [buffer, dtype, whether it is a Python number, offset, sizes, strides, is_conj, is_neg]
inputs        windows
outputs       windows
instructions  ["kernel", name, writes, reads, ints, floats, the "aten" that serves if it declines, remark]
              ["aten", name, overload, arguments, results, written, whether it draws random numbers]
              ["arithmetic", name, out, arguments], ["bump", buffer, times]
              ["check", window, expected, label], ["commit"], ["undo", the "aten" that takes back an indexed write]
"""

import base64
import functools
from typing import Any

import sympy
import torch

from fastexec.compat import symbols, torch_ops
from fastexec.errors import CompileError
from fastexec.graph.nodes import Arithmetic, AtenCall, Bump, Check, Commit, Graph, Kernel, Node, Undo
from fastexec.graph.observer import is_random
from fastexec.graph.size_formulas import origins_of_symbols
from fastexec.graph.values import Buffer, Number, Size, Value
from fastexec.ops.twins import twin_of

Data = dict[str, list[Any]]


class _Sizes:
    """Writes a program's table of sizes. Calling it with a size gives that size's row."""

    def __init__(self, inputs: list[Value]) -> None:
        self.rows: list[list[Any]] = []
        self._places: dict[Any, int] = {}
        self._symbols = origins_of_symbols(inputs)
        numbers = {at: each.size for at, each in enumerate(inputs) if type(each) is Number and each.size is not None}
        #: That each input which stands for a size has its value.
        self.conditions = [self._row("==", self._row("number", at, 0), self(size)) for at, size in numbers.items()]

    def __call__(self, size: Size) -> int:
        place = self._places.get(size)
        if place is None:
            place = self._places[size] = self._compute(size)
        return place

    def _row(self, *row: Any) -> int:
        if row not in self._places:
            self._places[row] = len(self.rows)
            self.rows.append(list(row))
        return self._places[row]

    def _compute(self, size: Size) -> int:
        if isinstance(size, (int, sympy.Integer)) and -(2**63) <= size < 2**63:
            return self._row("constant", int(size))
        if origin := self._symbols.get(size):
            return self._row(origin.kind, origin.position, origin.dim)
        kind, operands = symbols.operation_of(size) if isinstance(size, sympy.Basic) else (None, ())
        if kind is None:
            raise CompileError(f"a program cannot compute the size {size}")
        return functools.reduce(lambda a, b: self._row(kind, a, b), map(self, operands))


class Encoder:
    """Writes one graph as `data`. The cache's key and the runtime's loader both read that."""

    def __init__(self, graph: Graph) -> None:
        self._sizes = _Sizes(graph.inputs)
        self._buffers: dict[Buffer, int] = {}
        self._windows: dict[Value, int] = {}
        #: What the program is given when it is loaded, since it is no data.
        self.generators: list[torch.Generator] = []
        self.data: Data = {"sizes": self._sizes.rows, "buffers": [], "windows": []}
        self.data["inputs"] = self._all(graph.inputs)
        self.data["conditions"] = [*self._sizes.conditions, *map(self._sizes, graph.conditions)]
        self.data["instructions"] = list(map(self._instruction, graph.nodes))
        self.data["outputs"] = self._all(graph.outputs)

    def _buffer(self, buffer: Buffer) -> int:
        if buffer not in self._buffers:
            self._buffers[buffer] = len(self._buffers)
            content = None
            if buffer.constant is not None:
                raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(buffer.constant.untyped_storage())
                content = base64.b64encode(raw.numpy().tobytes()).decode()
            device = [] if buffer.device.type == "cpu" else [str(buffer.device)]
            self.data["buffers"].append([self._sizes(buffer.nbytes), content, *device])
        return self._buffers[buffer]

    def _window(self, value: Value) -> int:
        place = self._windows.get(value)
        if place is None:
            place, size = self._windows.setdefault(value, len(self._windows)), self._sizes
            kind = [self._buffer(value.buffer), _name_in_torch(value.dtype), type(value) is Number]
            layout = [size(value.offset), list(map(size, value.sizes)), list(map(size, value.strides))]
            self.data["windows"].append([*kind, *layout, value.is_conj, value.is_neg])
        return place

    def _all(self, values: Any) -> list[int]:
        return list(map(self._window, values))

    def _instruction(self, node: Node) -> list[Any]:
        if type(node) is AtenCall:
            name, _, overload = torch_ops.overload_name(twin_of(node.op)).partition(".")
            arguments = list(map(self._argument, node.args, torch_ops.argument_types(node.op)))
            results = [None if each is None or each in node.written else self._window(each) for each in node.results]
            return ["aten", name, overload, arguments, results, self._all(node.written), is_random(node.op, node.args)]
        if type(node) is Kernel:
            operands = self._all(node.writes), self._all(node.reads)
            numbers = list(map(self._sizes, node.ints)), list(map(float, node.floats))
            otherwise = node.otherwise and self._instruction(node.otherwise)
            return ["kernel", node.name, *operands, *numbers, otherwise, node.remark]
        if type(node) is Arithmetic:
            arguments = [self._argument(each, "number") for each in node.operands]
            return ["arithmetic", node.name, self._window(node.out), arguments]
        if type(node) is Check:
            return ["check", self._window(node.value), int(node.expected), node.label]
        if type(node) is Commit:
            return ["commit"]
        if type(node) is Undo:
            return ["undo", self._instruction(node.call)]
        if type(node) is not Bump:
            raise CompileError("one program cannot have a size that depends on data")
        return ["bump", self._buffer(node.value.buffer), node.times]

    def _argument(self, given: Any, kind: str) -> list[Any]:
        """`kind` is the type that the schema asks for."""
        if given is None:
            return ["none"]
        if kind.startswith("List["):
            item, items = kind[5:-1], given if isinstance(given, (list, tuple)) else [given]
            return ["list", item, [self._argument(each, item) for each in items]]
        if type(given) is Value:
            return ["tensor" if "Tensor" in kind else "number", self._window(given)]
        if "Tensor" in kind:
            return ["wrapped", self._argument(given, "number")]
        if type(given) is Number:
            return ["number", self._window(given)]
        if kind in ("float", "bool") and not isinstance(given, sympy.Basic):
            return [kind, float(given) if kind == "float" else bool(given)]
        if isinstance(given, (bool, float, str)):
            return [type(given).__name__, given]
        if isinstance(given, complex):
            return ["complex", given.real, given.imag]
        if isinstance(given, (int, sympy.Basic)):
            return ["int", self._sizes(given)]
        if isinstance(given, torch.Generator):
            self.generators.append(given)
            return ["generator", len(self.generators) - 1]
        return ["device", str(given)] if isinstance(given, torch.device) else ["torch", _name_in_torch(given)]


@functools.cache
def _name_in_torch(constant: Any) -> str:
    return str(constant).removeprefix("torch.")
