"""What was built for an FX graph, kept on disk, so that a restart records nothing and does not import Thunder.

An entry is JSON: the program, the positions of its inputs, the views that follow it, and the graph's outputs. Values
are numbered: the graph's inputs, then the program's outputs, then the views.
"""

import base64
import functools
import json
import logging
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fastexec.cache import disk, keys
from fastexec.cache.folder import digest
from fastexec.codegen.packed import Program
from fastexec.compat import torch_ops, torch_state
from fastexec.errors import CompileError
from fastexec.frontend.script import Script, Slot
from fastexec.runtime import library
from fastexec.source import Namespace, define, tuple_of
from fastexec.state import Modes, autocast_dtypes

logger = logging.getLogger("fastexec")

#: Where the functions that may follow a program are found by name.
OWNERS: dict[str, Any] = {"Tensor": torch.Tensor, "torch": torch, "operator": operator, "aten": torch.ops.aten}
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)


class NoData(Exception):
    """Something means more than its name or its text says, so another process could not know it again."""


class Stored:
    """One entry, loaded. Where its program declines, `function` returns `declined(reason, inputs)`."""

    def __init__(self, entry: dict[str, Any], count: int) -> None:
        self.program, self.positions = _unpacked(entry["program"]), entry["inputs"]
        self.size_conditions = entry["size_conditions"] and _unpacked(entry["size_conditions"])
        self._names, self._count = Namespace(("inputs", "made", "stored", "declined")), count
        run = self._names.bind(self.program.bind(lambda reason, inputs: reason, single=False)[0], "program")
        lines = [
            f"made = {run}(*{self._names.bind(picker(self.positions), 'take')}(inputs))",
            "if type(made) is str: return declined(made, inputs)",
            f"{self._text(entry['made'])} = made",
            *(self._statement(getattr(OWNERS[owner], name), *parts) for owner, name, *parts in entry["tail"]),
            f"return {self._text(entry['output'])}",
        ]
        self._source = "def stored(*inputs):\n" + "".join(f"    {line}\n" for line in lines)

    def function(self, declined: Callable[[str, tuple[Any, ...]], Any]) -> Callable[..., Any]:
        return define("stored", self._source, self._names.bindings | {"declined": declined})

    def _statement(self, function: Any, args: Any, kwargs: Any, output: Any) -> str:
        callee = function.__get__ if isinstance(function, types.GetSetDescriptorType) else function
        keywords = f", **{self._text(kwargs)}" if kwargs else ""
        return f"{self._text(output)} = {self._names.bind(callee, function.__name__)}(*{self._text(args)}{keywords})"

    def _text(self, data: Any) -> str:
        """The source of what `as_data` was given."""
        if isinstance(data, dict):
            return "{" + ", ".join(f"{self._text(key)}: {self._text(each)}" for key, each in data.items()) + "}"
        match data:
            case ["value", int(number)]:
                return f"inputs[{number}]" if number < self._count else f"_{number}"
            case ["tuple", *items]:
                return tuple_of(map(self._text, items))
            case ["list", *items]:
                return f"[{', '.join(map(self._text, items))}]"
            case ["slice", *items]:
                return "slice" + tuple_of(map(self._text, items))
            case [kind, *items]:
                makers: Any = {"ellipsis": lambda: ..., "device": torch.device, "torch": vars(torch).__getitem__}
                return self._names.constant(makers[kind](*items))
        return self._names.constant(data)


class DiskEntries:
    """The entries of one graph for inputs like these, which differ in their conditions on the sizes that vary."""

    def __init__(self, script: Script, inputs: Sequence[Any], varying: Mapping[int, Any], exact: bool) -> None:
        self._count = script.inputs
        self._free = ""  # the key of the first place with no entry
        try:
            self._digest = _key(script, inputs, varying, exact)
        except NoData as cause:
            logger.debug("a graph is not kept on disk, because of %s", cause)
            self._digest = ""

    def entries(self, most: int) -> Iterator[Stored]:
        for place in range(most if self._digest else 0):
            self._free = digest(f"{self._digest} {place}")
            if (payload := disk.read(self._free)) is None:
                return
            try:
                yield Stored(json.loads(payload), self._count)
            except (CompileError, ValueError, LookupError, TypeError, AttributeError):
                logger.info("the entry %s of the disk cache is not valid, and is built again", self._free[:12])
                return

    def add(self, describe: Callable[[], tuple[Program, dict[str, Any]]], size_conditions: Program | None) -> None:
        """Keep the program and the rest of an entry, which `describe` gives unless it raises NoData."""
        if not self._free:
            return
        try:
            program, entry = describe()
        except NoData as cause:
            logger.debug("a graph is not kept on disk, because of %s", cause)
            return
        programs = {"program": _packed(program), "size_conditions": size_conditions and _packed(size_conditions)}
        disk.write(self._free, json.dumps(entry | programs).encode())


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda inputs: [inputs[at] for at in positions]


def _packed(program: Program) -> str:
    return base64.b64encode(program.packed).decode()


def _unpacked(text: str) -> Program:
    return Program(base64.b64decode(text), "disk", [])


def as_data(value: Any) -> Any:
    """An argument as JSON."""
    if type(value) is Slot:
        return ["value", value.number]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, (tuple, list)):
        return ["tuple" if isinstance(value, tuple) else "list", *map(as_data, value)]
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: as_data(each) for key, each in value.items()}
    if type(value) is slice:
        return ["slice", *map(as_data, (value.start, value.stop, value.step))]
    if value is Ellipsis:
        return ["ellipsis"]
    if isinstance(value, torch.device):
        return ["device", str(value)]
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return ["torch", str(value).removeprefix("torch.")]
    raise NoData(f"a {type(value).__name__}")


@functools.lru_cache(maxsize=1024)
def _identity(function: Any) -> str:
    """The name of one of torch's or Python's own functions."""
    if isinstance(function, (torch_ops.OpOverload, torch_ops.OpOverloadPacket)) and str(function).startswith("aten."):
        return str(function)
    if isinstance(function, _DESCRIPTORS):
        return function.__qualname__
    module = getattr(function, "__module__", None) or ""
    if isinstance(function, types.FunctionType):
        module = function.__globals__["__name__"]  # which `functools.wraps` does not copy
    elif not isinstance(function, (types.BuiltinFunctionType, type)):
        raise NoData(f"a {type(function).__name__}")
    if module.partition(".")[0] not in ("torch", "fastexec", "_operator", "math", "builtins"):
        raise NoData(f"{function.__name__}()")
    return f"{module} {function.__qualname__} {function.__name__}"


def _metadata(value: Any, varying: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__ if varying else as_data(value)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided or value.is_nested:
        raise NoData(f"a {type(value).__name__}")
    layout = value.ndim if varying else (tuple(value.shape), value.stride())
    flags = value.requires_grad, value.is_leaf, value.is_inference(), value.is_conj(), value.is_neg()
    return layout, str(value.dtype), str(value.device), *flags


def _key(script: Script, inputs: Sequence[Any], varying: Mapping[int, Any], exact: bool) -> str:
    calls = [(_identity(function), as_data(parts)) for function, *parts in script.calls]
    state = Modes.current(), autocast_dtypes(), torch_state.default_device(), torch_state.settings()
    components: Any = {
        "calls": [*calls, as_data(script.output)],
        "tensors": [_metadata(each, varying.get(at)) for at, each in enumerate(inputs)],
        "state": (*state, _recorder_version()),
    }
    return keys.key_of(components, exact, library.instruction_set()).digest


@functools.cache
def _recorder_version() -> str:
    package = Path(__file__).parent.parent
    rooms = ("compat", "frontend", "graph", "thunder")
    return digest(b"".join(file.read_bytes() for room in rooms for file in sorted((package / room).glob("*.py"))))
