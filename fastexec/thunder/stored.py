"""What was built for an FX graph, kept on disk, so that after a restart nothing is recorded again.

An entry is JSON: the program, the positions of its inputs, the views that follow it, and the graph's outputs.
"""

import base64
import functools
import json
import logging
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastexec.cache import disk, keys
from fastexec.cache.folder import digest
from fastexec.codegen.lean import write_function
from fastexec.codegen.program import Program
from fastexec.compat import thunder_core as core
from fastexec.compat import torch_ops, torch_state
from fastexec.errors import CompileError
from fastexec.frontend.fx import UNRECORDED
from fastexec.graph.branches import is_check
from fastexec.graph.calls import facts_of, leaves, make_call, name_of
from fastexec.runtime import library
from fastexec.state import Modes, autocast_dtypes
from fastexec.thunder.build import Built
from fastexec.thunder.fusion import RegionSymbol, bind_region, callable_of
from fastexec.thunder.partition import Engine
from fastexec.thunder.regions import Region
from fastexec.thunder.settings import Settings

logger = logging.getLogger("fastexec")

#: Where the functions that may follow a program are found by name.
_OWNERS: dict[str, Any] = {"Tensor": torch.Tensor, "torch": torch, "operator": operator}
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)


class _NoData(Exception):
    """Something means more than its name or its text says, so another process could not know it again."""


@dataclass
class Stored:
    built: Built
    admission: Program | None


class Shelf:
    """The entries of one graph for inputs like these, which differ in their conditions on the sizes that vary."""

    def __init__(
        self, generic: core.TraceCtx, inputs: Sequence[Any], varying: Mapping[int, Any], settings: Settings
    ) -> None:
        self._generic, self._settings = generic, settings
        self._free = ""  # the key of the first place with no entry
        try:
            self._digest = _key(generic, inputs, varying, exact=not settings.executor.compiles)
        except _NoData as cause:
            logger.debug("a graph is not kept on disk, because of %s", cause)
            self._digest = ""

    def entries(self, most: int) -> Iterator[Stored]:
        for place in range(most if self._digest else 0):
            self._free = digest(f"{self._digest} {place}")
            if (payload := disk.read(self._free)) is None:
                return
            try:
                entry = json.loads(payload)
                yield Stored(self._load(entry), entry["admission"] and _unpacked(entry["admission"]))
            except (CompileError, ValueError, LookupError, TypeError, AttributeError):
                logger.info("the entry %s of the disk cache is not valid, and is built again", self._free[:12])
                return

    def add(self, built: Built, positions: Sequence[int], admission: Program | None) -> None:
        """Keep `built`, which takes the inputs at `positions`, if it is one program and views of its results."""
        if not self._free:
            return
        try:
            entry = _entry(built, positions, len(self._generic.args))
        except _NoData as cause:
            logger.debug("a graph is not kept on disk, because of %s", cause)
            return
        disk.write(self._free, json.dumps(entry | {"admission": admission and _packed(admission)}).encode())

    def _load(self, entry: dict[str, Any]) -> Built:
        generic, settings, modes = self._generic, self._settings, Modes.current()
        name = f"{settings.executor.name}0"
        inner = core.assemble(generic, name, generic.args, core.body_of(generic), generic.output, "fastexec")
        region = _StoredRegion(inner, entry, modes, settings)
        fused = core.with_body(
            generic, [bind_region(region, inner, settings.executor)], "fastexec, from the disk cache"
        )
        return Built(region.function, [generic, fused], [], lambda: callable_of(fused, modes, name_regions=True))


class _StoredRegion(Region):
    """Its calls are the whole graph's, unrecorded. They run when the program declines."""

    def __init__(self, trace: core.TraceCtx, entry: dict[str, Any], ambient: Modes, settings: Settings) -> None:
        super().__init__(trace, Engine.NATIVE, ambient, settings)
        self._entry, self.program = entry, _unpacked(entry["program"])

    @property
    def source(self) -> str:
        assert self.program is not None
        return self.program.listing(self.name, [self.trace.args[at].name for at in self._entry["inputs"]])

    def _compile(self) -> Any:
        assert self.program is not None
        run, declined = self.program.bind(lambda reason, inputs: reason, single=False)[0], self.declined
        take = picker(self._entry["inputs"])
        finish, used = _tail(self._entry, len(self.trace.args))
        also = picker(used)

        def stored(*inputs: Any) -> Any:
            made = run(*take(inputs))
            return declined(made, inputs) if type(made) is str else finish(*also(inputs), *made)

        return stored, stored, None


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda inputs: [inputs[at] for at in positions]


def _packed(program: Program) -> str:
    return base64.b64encode(program.packed).decode()


def _unpacked(text: str) -> Program:
    return Program(base64.b64decode(text), "disk", [])


def _data(value: Any, numbers: dict[str, int]) -> Any:
    """An argument as JSON. A proxy is its number, and gets the next if it has none."""
    if isinstance(value, core.Proxy):
        return ["value", numbers.setdefault(value.name, len(numbers))]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, (tuple, list)):
        return ["tuple" if isinstance(value, tuple) else "list", *(_data(each, numbers) for each in value)]
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _data(each, numbers) for key, each in value.items()}
    if type(value) is slice:
        return ["slice", *(_data(each, numbers) for each in (value.start, value.stop, value.step))]
    if value is Ellipsis:
        return ["ellipsis"]
    if isinstance(value, torch.device):
        return ["device", str(value)]
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return ["torch", str(value).removeprefix("torch.")]
    raise _NoData(f"a {type(value).__name__}")


def _value(data: Any, proxy: Callable[[int], core.Proxy]) -> Any:
    if isinstance(data, dict):
        return {key: _value(each, proxy) for key, each in data.items()}
    if not isinstance(data, list):
        return data
    kind, items = data[0], [_value(each, proxy) for each in data[1:]]
    makers: dict[str, Any] = {"value": proxy, "slice": slice, "ellipsis": lambda: ..., "device": torch.device}
    makers |= {"tuple": lambda *items: items, "list": lambda *items: list(items), "torch": vars(torch).__getitem__}
    return makers[kind](*items)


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
        raise _NoData(f"a {type(function).__name__}")
    if module.partition(".")[0] not in ("torch", "fastexec", "_operator", "math", "builtins"):
        raise _NoData(f"{name_of(function)}()")
    return f"{module} {function.__qualname__} {function.__name__}"


def _metadata(value: Any, varying: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__ if varying else _data(value, {})
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided or value.is_nested:
        raise _NoData(f"a {type(value).__name__}")
    layout = value.ndim if varying else (tuple(value.shape), value.stride())
    return layout, str(value.dtype), str(value.device), value.requires_grad, value.is_leaf, value.is_inference()


def _key(generic: core.TraceCtx, inputs: Sequence[Any], varying: Mapping[int, Any], exact: bool) -> str:
    numbers = {proxy.name: at for at, proxy in enumerate(generic.args)}
    calls = [
        (_identity(bsym.sym.function), _data((bsym.args, bsym.kwargs, bsym.output), numbers))
        for bsym in core.body_of(generic)
    ]
    state = Modes.current(), autocast_dtypes(), torch_state.default_device(), torch_state.settings()
    components: Any = {
        "calls": [*calls, _data(generic.output, numbers)],
        "tensors": [_metadata(each, varying.get(at)) for at, each in enumerate(inputs)],
        "state": (*state, _recorder_version()),
    }
    return keys.key_of(components, exact, library.instruction_set()).digest


@functools.cache
def _recorder_version() -> str:
    package = Path(__file__).parent.parent
    rooms = ("compat", "frontend", "graph", "thunder")
    return digest(b"".join(file.read_bytes() for room in rooms for file in sorted((package / room).glob("*.py"))))


def _entry(built: Built, positions: Sequence[int], count: int) -> dict[str, Any]:
    """Values are numbered: the graph's `count` inputs, then the program's outputs, then the views."""
    fused = built.traces[-1]
    regions = [bsym.sym.region for bsym in core.body_of(fused) if isinstance(bsym.sym, RegionSymbol)]
    if built.note or built.backward_traces or not regions or len(regions) != len(core.body_of(fused)):
        raise _NoData("autograd")
    first, views = regions[0], [bsym for region in regions[1:] for bsym in region.calls]
    if first.program is None or any(map(is_check, first.calls)):
        raise _NoData("a region that is no plain program")
    numbers = {f"#{at}": at for at in set(range(count)) - set(positions)}
    numbers |= {proxy.name: at for proxy, at in zip(fused.args, positions, strict=True)}
    inputs, made = [numbers[proxy.name] for proxy in first.trace.args], _data(list(leaves(first.trace.output)), numbers)
    tail = []
    for bsym in views:
        facts, name = facts_of(bsym), name_of(bsym.sym.function)
        owner = next((key for key, each in _OWNERS.items() if getattr(each, name, None) is bsym.sym.function), None)
        if not facts.is_view or facts.must_run or facts.modes != Modes.current() or owner is None:
            raise _NoData(f"{name}(), which follows the program")
        tail.append([owner, name, _data((bsym.args, bsym.kwargs, bsym.output), numbers)])
    output = _data(fused.output, numbers)
    return {"program": _packed(first.program), "inputs": inputs, "made": made, "tail": tail, "output": output}


def _tail(entry: dict[str, Any], count: int) -> tuple[Callable[..., Any], list[int]]:
    """A function from some of the inputs, and the program's outputs, to the graph's outputs; and those inputs."""
    trace, proxies = core.TraceCtx(), {}

    def proxy(number: int) -> core.Proxy:
        if number not in proxies:
            proxies[number] = core.value_proxy(trace)
        return proxies[number]

    made, output = _value(entry["made"], proxy), _value(entry["output"], proxy)
    body = [
        make_call(f"torch_{name}", getattr(_OWNERS[owner], name), UNRECORDED, *_value(parts, proxy))
        for owner, name, parts in entry["tail"]
    ]
    used = [at for at in proxies if at < count]
    inputs = [*map(proxy, used), *made]
    return write_function(core.assemble(trace, "results", inputs, body, output, "fastexec"), None), used
