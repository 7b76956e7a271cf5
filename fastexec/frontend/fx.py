"""Traces that are valid for any shape, and their specialisation to the shapes of one call."""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fastexec.codegen.lean import write_function
from fastexec.compat import fx_nodes, torch_ops, torch_state
from fastexec.compat import thunder_core as core
from fastexec.compat.torch_autograd import private_saved_tensors
from fastexec.compat.torch_state import default_device, without_function_modes
from fastexec.compat.wrapper_tensors import is_wrapper
from fastexec.errors import Untraceable
from fastexec.frontend import recurrent, wrappers
from fastexec.frontend.script import Script, Slot, call_method
from fastexec.graph.calls import UNKNOWN, TorchCall, leaves, make_call, map_leaves, name_of
from fastexec.graph.facts import is_library_code
from fastexec.graph.repeats import RepeatingRecorder
from fastexec.graph.scalars import Scalar
from fastexec.graph.sizes import SizedRecorder
from fastexec.source import Namespace
from fastexec.state import Modes, Snapshot

#: The facts of a call that nothing has looked into yet.
UNRECORDED = dataclasses.replace(UNKNOWN, obstacle="")
#: Dynamo's functions of sizes, each with Python's own, which a Scalar knows.
_SYMBOLIC_ARITHMETIC: dict[Any, Any] = {
    **{torch.sym_float: float, torch.sym_int: int, torch.sym_max: max, torch.sym_min: min},
    **{torch.sym_not: operator.not_, torch.sym_sum: sum},
}


def from_fx(script: Script) -> core.TraceCtx:
    """One call for each node of the graph, in order. Sizes are ordinary values in it."""
    trace, names = core.TraceCtx(), Namespace(reserved=("torch", "thunder", "prims"))
    proxies = [core.value_proxy(trace, names.fresh(name)) for name in script.names]

    def read(value: Any) -> Any:
        return map_leaves(lambda each: proxies[each.number] if type(each) is Slot else each, value)

    body = [
        make_call(names.bind(function, f"torch_{name_of(function)}"), function, UNRECORDED, *read(parts))
        for function, *parts in script.calls
    ]
    inputs, output = proxies[: script.inputs], read(script.output)
    return core.assemble(trace, "computation", inputs, body, output, "fastexec, from an FX graph")


def specialise(
    generic: core.TraceCtx, inputs: Sequence[Any], varying: Mapping[int, Mapping[Any, Any]], exact: bool
) -> tuple[core.TraceCtx, list[Any], SizedRecorder]:
    """Record `generic` for inputs like these, but for the sizes in `varying`, which is by position.

    Returns the trace, the positions of the inputs that it takes, and the recorder, which knows its conditions.
    The position of a part of a wrapper is a pair: the wrapper's, and the path of the attribute.
    """
    recorder, before = RepeatingRecorder(default_device()), Snapshot()
    values: dict[str, Any] = {}
    positions: list[Any] = []

    def read(each: Any) -> Any:
        return values[each.name] if isinstance(each, core.Proxy) else core.to_torch_value(each)

    try:
        with without_function_modes(), private_saved_tensors(), fx_nodes.closing_transforms():
            tensors = [id(value) for value in inputs if isinstance(value, torch.Tensor)]
            if len(set(tensors)) != len(tensors):
                raise Untraceable("one tensor is passed twice")
            values = {proxy.name: value for proxy, value in zip(generic.args, inputs, strict=True)}
            for at, (proxy, value) in enumerate(zip(generic.args, inputs, strict=True)):
                if is_wrapper(value) and at not in varying:
                    parts = values[proxy.name] = wrappers.Parts.of(value)
                    for path, tensor in zip(parts.blueprint.paths, parts.tensors, strict=True):
                        recorder.add_input(tensor, f"{proxy.name}_{path}")
                        positions.append((at, path))
                elif isinstance(value, torch.Tensor) or (at in varying and type(value) is int):
                    values[proxy.name] = recorder.add_input(value, proxy.name, varying.get(at))
                    positions.append(at)
                elif at in varying:
                    raise Untraceable(f"an input of type {type(value).__name__} changes")
            for bsym in _with_transforms_joined(generic):
                function = bsym.sym.function if isinstance(bsym.sym, TorchCall) else core.implementation_of(bsym)
                args, kwargs = map_leaves(read, (bsym.args, bsym.kwargs))
                _assign(values, bsym.output, _evaluate(recorder, function, args, kwargs, exact))
            if recorder.failure or before.modes != Modes.current():
                raise recorder.failure or Untraceable("it leaves a mode switched")
            if any(type(read(each)) is wrappers.Parts for each in leaves(generic.output)):
                raise Untraceable("it returns a tensor subclass")
            by = f"fastexec, for {'sizes that vary' if varying else 'one set of shapes'}"
            return recorder.finish(map_leaves(read, generic.output), by), positions, recorder
    finally:
        for value in reversed(values.values()):
            torch_state.close_inference_mode(value)
        before.restore()


def _with_transforms_joined(generic: core.TraceCtx) -> list[core.BoundSymbol]:
    """Dynamo spells out torch.func's transforms. All from their first step to their last is recorded as one call."""
    body = core.body_of(generic)
    functions = [bsym.sym.function if isinstance(bsym.sym, TorchCall) else None for bsym in body]
    steps = [at for at, function in enumerate(functions) if fx_nodes.is_step_of_transform(function)]
    if not steps:
        return body
    start, stop = steps[0], steps[-1] + 1
    for function in functions[start:stop]:
        if not (fx_nodes.is_step_of_transform(function) or _is_plain(function)):
            raise Untraceable(f"{name_of(function)}() is called between torch.func's steps")
    made = {proxy.name: proxy for bsym in body[start:stop] for proxy in bsym.flat_proxy_outs}
    inputs = {each.name: each for bsym in body[start:stop] for each in bsym.flat_proxy_args if each.name not in made}
    later = leaves([generic.output, *(bsym.flat_proxy_args for bsym in body[stop:])])
    outputs = tuple({each.name: each for each in later if isinstance(each, core.Proxy) and each.name in made}.values())
    inner = core.assemble(generic, "transformed", tuple(inputs.values()), body[start:stop], outputs, "fastexec")
    call = make_call("transform", transform, UNRECORDED, (write_function(inner, None), *inner.args), {}, outputs)
    return [*body[:start], call, *body[stop:]]


def _is_plain(function: Any) -> bool:
    """Whether fake tensors show all that it does. On them, one_hot skips its range check."""
    if function in (getattr, call_method) or fx_nodes.switches_mode(function):
        return True
    return is_library_code(function) and not fx_nodes.changes_dispatch(function) and name_of(function) != "one_hot"


def transform(steps: Callable[..., Any], *inputs: Any) -> Any:
    return steps(*inputs)


def _assign(values: dict[str, Any], output: Any, result: Any) -> None:
    if isinstance(output, core.Proxy):
        values[output.name] = result
    elif isinstance(output, (tuple, list)):
        for each, item in zip(output, result, strict=True):
            _assign(values, each, item)


def _evaluate(
    recorder: SizedRecorder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], exact: bool
) -> Any:
    module = getattr(function, "__module__", None)
    if any(type(each) is wrappers.Parts for each in leaves((args, kwargs))):
        if not _is_plain(function):
            raise Untraceable(f"{name_of(function)}() takes a tensor subclass")
        return wrappers.record(recorder, function, args, kwargs)
    if torch_ops.is_recurrent_layer(function):
        return recurrent.record(recorder, function, args, kwargs, exact)
    has_tensor = any(isinstance(each, torch.Tensor) for each in (*args, *kwargs.values()))
    if function is getattr and has_tensor:
        return recorder.call(getattr(torch.Tensor, args[1]), args[:1], {})
    if function is call_method and isinstance(args[0], torch.Tensor):
        return recorder.call(getattr(torch.Tensor, args[1]), (args[0], *args[2:]), kwargs)
    is_python = module in ("_operator", math.__name__, "builtins") or function in (torch.Size, *_SYMBOLIC_ARITHMETIC)
    if is_python and (scalar := next((each for each in args if isinstance(each, Scalar)), None)) is not None:
        function = _SYMBOLIC_ARITHMETIC.get(function, function)
        if function in (float, int):
            return scalar.compute(function, *args)
        if function in (min, max) or module == math.__name__:
            return scalar.compute_any(function, *args)
    if (is_python and not has_tensor) or isinstance(function, operator.attrgetter) or fx_nodes.switches_mode(function):
        return function(*args, **kwargs)
    if function is call_method or fx_nodes.changes_dispatch(function):
        raise Untraceable(f"{name_of(function)}() cannot be recorded")
    if fx_nodes.is_assertion(function) and not any(isinstance(each, (torch.Tensor, Scalar)) for each in leaves(args)):
        return function(*args, **kwargs)
    is_opaque = isinstance(function, (torch_ops.HigherOrderOperator, torch.nn.Module))
    return recorder.call(function, args, kwargs, run=function if is_opaque else None)
