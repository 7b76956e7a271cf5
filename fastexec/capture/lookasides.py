"""What to run, in place of certain functions of torch and the standard library, while tracing."""

import contextvars
import functools
import logging
import operator
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastexec.capture import attributes, kinds, operators
from fastexec.capture.reads import MISSING
from fastexec.compat import interpreter
from fastexec.compat import torch_tracing as tracing
from fastexec.errors import Untraceable
from fastexec.guards import records
from fastexec.guards.sources import Call, Fixed, Item
from fastexec.recording.scalars import concrete

if TYPE_CHECKING:
    from fastexec.capture.tracer import Tracer

_MODULE_CALL = torch.nn.Module.__call__


def _call_module(tracer: "Tracer", module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Without hooks a call is just `forward`, which takes far fewer guards to show than interpreting it would."""
    reads, own = tracer.reads, attributes.instance_dict(tracer, module)
    source = reads.source_of(own)
    hooks = [(own[name], source and Item(source, name)) for name in tracing.MODULE_HOOKS]
    hooks += [(table, Fixed(table, name)) for name, table in tracing.global_module_hooks()]
    if any(table for table, _ in hooks) or reads.read_key(own, tracing.MODULE_COMPILED_CALL) not in (None, MISSING):
        return tracer.run_function(_MODULE_CALL, (module, *args), kwargs)
    for _, table in hooks:
        if table is not None:
            reads.add(records.Length(table, 0))
    return tracer.call(attributes.get_attribute(tracer, module, "forward"), *args, **kwargs)


def _module_member(tracer: "Tracer", module: torch.nn.Module, name: str) -> Any:
    own = attributes.instance_dict(tracer, module)
    for table in tracing.MODULE_MEMBERS:
        members = tracer.reads.read_key(own, table)
        if members is not MISSING and (found := tracer.reads.read_key(members, name)) is not MISSING:
            return found
    raise AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}")


def query(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that reads state and changes none: each call of the trace asks it again."""

    def ask(tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(concrete, args))
        sources = [
            Fixed(each, repr(each)) if kinds.is_constant(each) else tracer.reads.source_of(each) for each in args
        ]
        if None in sources or not all(map(kinds.is_constant, kwargs.values())) or any(map(kinds.is_tensor, args)):
            raise Untraceable(f"{function.__name__}() is given a value that the function computed")
        asked = functools.partial(function, **kwargs) if kwargs else function
        try:
            with tracing.DisableTorchFunction():
                answer = asked(*args)
        except Exception as error:
            tracer.give_up(Untraceable(f"{function.__name__}() raised {error!r}"), may_be_users_error=True)
        return tracer.reads.read(answer, Call(asked, *filter(None, sources)))

    return ask


def _for_real(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a switch of modes: each recorded call notes the modes that it ran in."""

    def run(tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
        tracer.reads.pin(args)
        with tracing.DisableTorchFunction():
            return function(*map(concrete, args), **kwargs)

    return run


def _enter_inference_mode(tracer: "Tracer", block: Any) -> None:
    tracer.reads.pin(block)
    block.__enter__()
    tracer.writes.on_exit(lambda: tracing.close_inference_mode(block))


def _warn(tracer: "Tracer", message: Any, category: Any = None, *args: Any, **kwargs: Any) -> None:
    if not kinds.is_constant(message):
        message, category = tracer.call(str, message), type(message)
    tracer.writes.replay((warnings.warn, (message, category)))


def _call_partial(tracer: "Tracer", partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, keywords = (
        attributes.get_attribute(tracer, partial, name) for name in ("func", "args", "keywords")
    )
    tracer.reads.read_whole(keywords)
    return tracer.call(function, *first, *args, **(keywords | kwargs))


def _call_getter(tracer: "Tracer", getter: Any, target: Any) -> Any:
    tracer.reads.pin(getter)
    kind, keys = getter.__reduce__()
    if kind is operator.itemgetter:
        found = [tracer.call(operator.getitem, target, key) for key in keys]
    else:
        found = [functools.reduce(functools.partial(tracer.call, getattr), key.split("."), target) for key in keys]
    return found[0] if len(found) == 1 else tuple(found)


def _call_cached(tracer: "Tracer", cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    tracer.reads.pin(cached)
    return query(cached)(tracer, *args, **kwargs)


def _refuse(cause: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise Untraceable(cause)

    return refuse


def _answer(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _globals(tracer: "Tracer") -> dict[str, Any]:
    scope = interpreter.frames()[-1].globals
    tracer.reads.adopt(scope, "globals")
    return scope


_AUTOCAST = (torch.autocast.__init__, torch.autocast.__enter__, torch.autocast.__exit__)
_STATE_QUERIES = (contextvars.ContextVar.get, logging.Logger.isEnabledFor, torch.cuda.is_available)
_HAS_TORCH_FUNCTION = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")

LOOKASIDES: dict[Any, Callable[..., Any]] = {
    _MODULE_CALL: _call_module,
    torch.nn.Module.__getattr__: _module_member,
    # Tensor subclasses and modes never get this far, so torch's Python wrappers can be traced through.
    **{getattr(torch.overrides, name): _answer(False) for name in _HAS_TORCH_FUNCTION},
    **{each: query(each) for each in (*_STATE_QUERIES, *tracing.c_functions(tracing.STATE_QUERIES))},
    **{each: _for_real(each) for each in (*_AUTOCAST, *tracing.c_functions(tracing.MODE_SETTERS), __import__)},
    **{each: _for_real(each) for each in (operator.itemgetter, operator.attrgetter)},
    torch.inference_mode.__enter__: _enter_inference_mode,
    torch.inference_mode.__exit__: lambda tracer, block, *error: tracing.close_inference_mode(block),
    torch.clear_autocast_cache: _answer(None),
    torch.get_default_device: lambda tracer: tracer.recorder.default_device or torch.device("cpu"),
    torch.Tensor.__hash__: lambda tracer, tensor: tracer.call(id, tensor),
    torch.Tensor.__repr__: _refuse("it turns a tensor into text"),
    torch.Tensor.backward: _refuse("it calls backward()"),
    torch.autograd.grad: _refuse("it calls torch.autograd.grad()"),
    torch.compile: _refuse("it calls torch.compile()"),
    **{each: lambda tracer, *args, each=each: interpreter.run_frame_builtin(each, args) for each in (super, locals)},
    globals: _globals,
    warnings.warn: _warn,
    functools.partial.__call__: _call_partial,
    operator.itemgetter.__call__: _call_getter,
    operator.attrgetter.__call__: _call_getter,
    type(functools.cache(abs)).__call__: _call_cached,
    types.ModuleType.__getattribute__: attributes.default_get,
}
if hasattr(torch.autograd.Function.apply, "__func__"):
    LOOKASIDES[torch.autograd.Function.apply.__func__] = operators.apply_function
