"""Runs functions written in C. Only those known to be pure may run, and what they can read is guarded first."""

import builtins
import collections
import functools
import itertools
import math
import re
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastexec.capture import kinds
from fastexec.capture.reads import MISSING
from fastexec.compat import torch_tracing as tracing
from fastexec.compat.interpreter import INTERNAL_GLOBALS
from fastexec.errors import Untraceable
from fastexec.recording.scalars import concrete

if TYPE_CHECKING:
    from fastexec.capture.tracer import Tracer

_PURE_MODULES = ("math", "cmath", "_operator", "itertools", "_functools", "_bisect", "_abc", "_typing", "_string")
_PURE_BUILTINS = "abs all any ascii bin callable chr divmod hex issubclass max min oct ord pow round sorted sum"
_PURE_FUNCTIONS = {getattr(builtins, name) for name in _PURE_BUILTINS.split()}
_PURE_FUNCTIONS |= {hash, id, next, iter, repr, format, sys.intern, *tracing.c_functions(tracing.SETTLED_QUERIES)}
_PURE_TYPES = (
    *(
        int,
        float,
        complex,
        str,
        bytes,
        range,
        slice,
        zip,
        map,
        filter,
        enumerate,
        reversed,
        object,
        type,
        *kinds.CONTAINERS,
    ),
    *(torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo, re.Pattern, re.Match, BaseException),
    *(types.SimpleNamespace, types.GeneratorType, types.MethodType, types.CellType, types.GenericAlias),
    *(types.UnionType, type(None), property, staticmethod, classmethod, functools.partial),
)
#: They take iterables, and neither compare nor hash the items.
_MOVERS = (list, tuple, zip, enumerate, map, iter, reversed, next, itertools.chain, itertools.islice, collections.deque)
_MOVING_METHODS = ("__iter__", "__reversed__", "__next__", "keys", "values", "items", "copy", "__add__", "__getitem__")
_CONSUMERS = (*_MOVERS, set, frozenset, sorted, sum, min, max, any, all, filter, functools.reduce, math.prod, math.fsum)
_CALLS_FIRST_ARGUMENT = (map, filter, functools.reduce, itertools.starmap, itertools.takewhile, itertools.dropwhile)
_STORES_ARGUMENTS = (functools.partial, types.SimpleNamespace, types.MethodType, types.CellType, slice)
_TRUSTED_FILES = (INTERNAL_GLOBALS["__file__"], "/enum.py", "<frozen abc>", "/torch/_tensor.py", "/typing.py")
_OURS = __name__.partition(".")[0] + "."


def _owner_of(function: Any) -> Any:
    if isinstance(function, type):
        return function
    bound_to = getattr(function, "__self__", None)
    return getattr(function, "__objclass__", None) or (bound_to if isinstance(bound_to, type) else None)


def _is_pure(function: Any) -> bool:
    owner = _owner_of(function)
    if owner is None:
        changes_operand = function.__name__ in ("setitem", "delitem", "call") or function.__name__.startswith("insort")
        in_pure_module = getattr(function, "__module__", None) in _PURE_MODULES and not changes_operand
        return function in _PURE_FUNCTIONS or in_pure_module or type(function).__name__ == "ufunc"
    if owner in _PURE_TYPES or issubclass(owner, (BaseException, tuple)) or owner.__module__ == "itertools":
        return True
    is_view = owner.__module__ in ("builtins", "collections", "_collections") and re.search(
        "iterator|_keys|_values|_items", owner.__name__
    )
    return bool(is_view) or (owner.__module__ == "numpy" and any(b.__name__ == "generic" for b in owner.__mro__))


def call_native(tracer: "Tracer", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__name__)
    if not _is_pure(function):
        raise Untraceable(f"it calls {name}(), whose effects a trace cannot repeat")
    if function in _STORES_ARGUMENTS or _owner_of(function) in _STORES_ARGUMENTS:
        return function(*args, **kwargs)
    args, kwargs = tuple(map(concrete, args)), {key: concrete(value) for key, value in kwargs.items()}
    if all(map(kinds.is_constant, (*args, *kwargs.values()))):
        with tracing.DisableTorchFunction():
            return function(*args, **kwargs)
    if function in _CONSUMERS or getattr(function, "__module__", None) == "itertools" or name.endswith("join"):
        args = tuple(_as_plain_iterable(tracer, each, function, len(args)) for each in args)
    if function in _CALLS_FIRST_ARGUMENT and args and args[0] is not None:
        args = (_interpreted(tracer, args[0]), *args[1:])
    if function is itertools.accumulate and len(args) > 1:
        args = (args[0], _interpreted(tracer, args[1]))
    kwargs = {
        key: _interpreted(tracer, each) if key in ("key", "func") and each else each for key, each in kwargs.items()
    }
    moves = function in _MOVERS or function.__name__ in _MOVING_METHODS
    for value in (*args, *kwargs.values()):
        _guard_argument(tracer, value, name, compare=not moves)
        if function in (id, hash, repr, format, str) or _owner_of(function) is str:
            tracer.reads.pin(value)
    return _without_unseen_python(tracer, function, args, kwargs)


def _guard_argument(tracer: "Tracer", value: Any, name: str, compare: bool) -> None:
    source = tracer.reads.source_of(value)
    is_opaque = not (kinds.is_constant(value) or kinds.is_tensor(value) or kinds.container_base(value))
    if source is not None and is_opaque and _has_state_in_c(type(value)):
        raise Untraceable(f"{name}() reads {source.label}, a {type(value).__name__}, whose state cannot be guarded")
    tracer.reads.read_whole(value, compare)


def _has_state_in_c(cls: type) -> bool:
    plain = (object, slice, types.FunctionType, types.MethodType, types.BuiltinMethodType)
    return any(not kinds.can_change(base) and base not in plain for base in cls.__mro__)


def _as_plain_iterable(tracer: "Tracer", value: Any, function: Any, count: int) -> Any:
    """Let the interpreter, and not C, run a `__iter__` that is written in Python."""
    if kinds.is_constant(value) or (kinds.is_tensor(value) and count > 1 and function in (min, max, sum, next)):
        return value
    method = tracer.class_attribute(tracer.type_of(value), "__iter__")
    if method is MISSING:
        method = tracer.class_attribute(tracer.type_of(value), "__getitem__")
    return tracer.iterate(value) if isinstance(method, types.FunctionType) and function is not next else value


def _interpreted(tracer: "Tracer", callback: Any) -> Callable[..., Any]:
    def call_back(*args: Any) -> Any:
        result = tracer.call(callback, *args)
        tracer.reads.read_whole(result, compare=True)
        return result

    return call_back


def _without_unseen_python(tracer: "Tracer", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """C code may call a special method that is written in Python, whose reads would go unguarded."""
    here, previous = sys._getframe(), sys.gettrace()

    def watch(frame: types.FrameType, event: str, argument: Any) -> None:
        if frame.f_back is here and not frame.f_code.co_filename.endswith(_TRUSTED_FILES):
            if not frame.f_globals.get("__name__", "").startswith(_OURS):
                tracer.give_up(Untraceable(f"built-in code calls {frame.f_code.co_qualname}()"))

    sys.settrace(watch)
    try:
        return function(*args, **kwargs)
    finally:
        sys.settrace(previous)
