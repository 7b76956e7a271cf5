"""Prints a program, one instruction a line."""

from collections.abc import Sequence
from typing import Any

from fastexec.codegen.encoding import Data
from fastexec.codegen.packed import SUBGRAPH


class _Printer:
    """Turns the rows of one program into text, and names each buffer where it first appears."""

    def __init__(self, data: Data, input_names: Sequence[str]) -> None:
        self._data, self._inputs = data, input_names
        self._stem = "u" if any(name[0] == "t" and name[1:].isdigit() for name in input_names) else "t"
        self._names: dict[int, str] = {}  # by buffer
        self._whole: dict[int, int] = {}  # the window by which each buffer was introduced

    def size(self, place: int) -> str:
        kind, *operands = self._data["sizes"][place]
        if kind == "constant":
            return str(operands[0])
        if kind in ("size", "stride", "number"):
            return self._inputs[operands[0]] + ("" if kind == "number" else f".{kind}({operands[1]})")
        first, second = map(self.size, operands)
        return f"{kind}({first}, {second})" if kind.isalpha() else f"({first} {kind} {second})"

    def sizes(self, places: Sequence[int]) -> str:
        return ", ".join(map(self.size, places))

    def window(self, place: int, name: str | None = None) -> str:
        buffer, dtype, is_number, offset, sizes, strides, is_conj, is_neg = self._data["windows"][place]
        if buffer not in self._names:
            stem = self._stem if self._data["buffers"][buffer][1] is None else "constant"
            self._names[buffer], self._whole[buffer] = name or f"{stem}{buffer - len(self._inputs)}", place
            device = "".join(f" on {each}" for each in self._data["buffers"][buffer][2:])
            return f"{self._names[buffer]}: {dtype}" + ("" if is_number else f"[{self.sizes(sizes)}]{device}")
        if self._whole[buffer] == place:
            return self._names[buffer]
        start = "" if self.size(offset) == "0" else f" from {self.size(offset)}"
        marks = (", conjugated" if is_conj else "") + (", negated" if is_neg else "")
        return f"{self._names[buffer]}[{self.sizes(sizes)} by {self.sizes(strides)}{start}{marks}]"

    def windows(self, places: Sequence[int | None]) -> str:
        return ", ".join(self.window(each) for each in places if each is not None)

    def argument(self, argument: list[Any]) -> str:
        kind, *parts = argument
        if kind == "list":
            return f"[{', '.join(map(self.argument, parts[1]))}]"
        if kind in ("tensor", "number"):
            return self.window(parts[0])
        if kind == "wrapped":
            return self.argument(parts[0])
        return self.size(parts[0]) if kind == "int" else ", ".join(map(str, parts)) or "None"

    def instruction(self, kind: str, *parts: Any) -> str:
        if kind == "kernel":
            name, writes, reads, *_, remark = parts
            call = f"{name}({self.windows(reads)})"
            return f"{self.windows(writes) or '_'} = {call}" + (f"  # {remark}" if remark else "")
        if kind == "aten" and parts[0] == SUBGRAPH:
            call = f"compiled_subgraph({self.argument(parts[2][0])})"
            return f"{self.windows(parts[3])} = {call}"
        if kind == "aten":
            name, overload, arguments, results, written, _ = parts
            operator = f"{name}.{overload}" if overload else name
            operator = operator.replace("::", ".") if "::" in name else f"aten.{operator}"
            call = f"{operator}({', '.join(map(self.argument, arguments))})"
            return f"{self.windows([*written, *results]) or '_'} = {call}"
        if kind == "arithmetic":
            call = f"{parts[0]}({', '.join(map(self.argument, parts[2]))})"
            return f"{self.window(parts[1])} = {call}"
        if kind == "check":
            return f"check {self.window(parts[0])} == {parts[1]}"
        if kind == "commit":
            return kind
        if kind == "undo":
            return f"to undo: {self.instruction(*parts[0])}"
        return f"bump {self._names.get(parts[0], 'an unused tensor')} by {parts[1]}"


def listing(name: str, data: Data, input_names: Sequence[str]) -> str:
    printer = _Printer(data, input_names)
    header = ", ".join(map(printer.window, data["inputs"], input_names))
    lines = [f"require {printer.size(each)}" for each in data["conditions"]]
    lines += [printer.instruction(*each) for each in data["instructions"]]
    return "\n    ".join([f"program {name}({header}):", *lines, f"return {printer.windows(data['outputs'])}".rstrip()])
