"""The outline of a stored trace: the names, arguments and shapes of its calls, as JSON.

`explain` and `thunder.last_traces` show a trace that is made of it. Only the program runs: an outline names no
function.
"""

import json
from collections.abc import Sequence
from typing import Any, NoReturn

from fastexec.artifact.references import constant_as_data, constant_from_data
from fastexec.artifact.schema import Computation
from fastexec.compat import thunder_core as core
from fastexec.compat import thunder_passes as passes
from fastexec.errors import NotStorable
from fastexec.frontend.fx import UNRECORDED
from fastexec.graph.calls import leaves, make_call, tensors_in
from fastexec.source import is_plain_name
from fastexec.thunder.build import Built
from fastexec.thunder.fusion import bind_region, regions_in
from fastexec.thunder.partition import Engine
from fastexec.thunder.regions import Region
from fastexec.thunder.settings import Settings


def why_not_one_program(built: Built) -> str:
    if any(each.requires_grad for each in tensors_in(leaves(built.traces[0].output))):
        return "a result needs a gradient"
    return "it is more than one native program and views of its results"


def outline_of(built: Built) -> str:
    """For a trace whose first region is a program, and whose others are views."""
    assert built.fused is not None
    region, *views = regions_in([built.fused])
    proxies: dict[str, Any] = {}

    def data(value: Any) -> Any:
        if isinstance(value, core.Proxy):
            if value.name not in proxies:
                proxies[value.name] = _description_of(value)
            return ["proxy", value.name]
        if isinstance(value, (tuple, list)):
            return ["items" if isinstance(value, tuple) else "list", *map(data, value)]
        if isinstance(value, dict):
            return {str(key): data(each) for key, each in value.items()}
        if isinstance(value, slice):
            return ["span", *map(data, (value.start, value.stop, value.step))]
        try:
            return constant_as_data(value)
        except NotStorable:
            return "..." if value is Ellipsis else type(value).__name__

    def calls(body: Sequence[core.BoundSymbol]) -> list[Any]:
        return [[each.sym.name, *map(data, (each.args, each.kwargs, each.output))] for each in body]

    outline = {
        "trace": [data(built.fused.args), data(built.fused.output)],
        "region": [region.name, data(region.trace.args), data(region.trace.output), calls(region.calls)],
        "views": calls([call for each in views for call in each.calls]),
    }
    return json.dumps(outline | {"proxies": proxies}, separators=(",", ":"))


def _description_of(proxy: core.Proxy) -> Any:
    return (
        constant_as_data((*core.describe_proxy(proxy), proxy.requires_grad))
        if type(proxy) is core.TensorProxy
        else None
    )


def built_from(text: str, computation: Computation, settings: Settings) -> Built:
    outline, like = json.loads(text), core.TraceCtx()
    proxies = {name: _proxy_of(like, _checked(name), each) for name, each in outline["proxies"].items()}

    def value(data: Any) -> Any:
        match data:
            case ["proxy", name]:
                return proxies[name]
            case ["items" | "list" as kind, *items]:
                return (list if kind == "list" else tuple)(map(value, items))
            case ["span", *ends]:
                return slice(*map(value, ends))
            case dict():
                return {key: value(each) for key, each in data.items()}
        return constant_from_data(data)

    def calls(rows: Sequence[Any]) -> list[core.BoundSymbol]:
        return [make_call(_checked(name), _not_stored, UNRECORDED, *map(value, parts)) for name, *parts in rows]

    (inputs, output), (name, taken, made, rows) = map(value, outline["trace"]), outline["region"]
    body, views = calls(rows), calls(outline["views"])
    inner = core.assemble(like, _checked(name), value(taken), body, value(made), "fastexec")
    region = bind_region(_StoredRegion(inner, computation, settings), inner, settings.executor)
    recorded = core.assemble(like, "computation", inputs, [*body, *views], output, "fastexec, from the disk cache")
    fused = core.with_body(recorded, [region, *views], f"the {settings.executor.name} executor")
    return Built(computation.function, [recorded, fused], prologue_traces=[passes.make_prologue(None, inputs, {})])


def _checked(name: str) -> str:
    """Thunder prints names into source."""
    if not is_plain_name(name):
        raise ValueError(f"Expected a name in a stored trace; got {name!r}. Delete fastexec's disk cache.")
    return name


def _proxy_of(trace: core.TraceCtx, name: str, description: Any) -> core.Proxy:
    if description is None:
        return core.value_proxy(trace, name)
    shape, dtype, device, requires_grad = constant_from_data(description)
    return core.tensor_proxy_of(trace, name, shape, dtype, device, requires_grad)


def _not_stored(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "This trace is from the disk cache, which keeps its program but only the names of its calls. "
        "To run them one by one, jit the function with fastexec_disk_cache=False."
    )


class _StoredRegion(Region):
    """A region whose program has been loaded."""

    def __init__(self, trace: core.TraceCtx, computation: Computation, settings: Settings) -> None:
        super().__init__(trace, Engine.NATIVE, None, settings)
        self._function, self.program = computation.function, computation.program

    def _compile(self) -> Any:
        return self._function, self._function, None
