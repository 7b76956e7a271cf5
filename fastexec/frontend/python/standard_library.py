"""What to run, in place of certain functions of the standard library, while tracing."""

import collections
import contextvars
import copyreg
import functools
import logging
import operator
import re
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from fastexec.compat import interpreter
from fastexec.errors import Untraceable
from fastexec.frontend.python import attributes, containers, kinds
from fastexec.frontend.python.lookasides import for_real, query
from fastexec.frontend.python.reads import MISSING
from fastexec.graph.scalars import concrete

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer


def _warn(tracer: "Tracer", message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
    """Filters go by the place that a warning names, so the replayed one names the same place."""
    if not kinds.is_constant(message):
        message, category = tracer.call(str, message), type(message)
    frames = [each for each in interpreter.frames() if each.globals is not interpreter.INTERNAL_GLOBALS]
    frame = frames[-min(max(concrete(stacklevel), 1), len(frames))]
    place = frame.code.co_filename, frame.positions.lineno
    tracer.writes.replay((functools.partial(_warn_at, frame.globals), (message, category or UserWarning, *place)))


def _warn_at(scope: dict[str, Any], message: str, category: type[Warning], filename: str, line: int) -> None:
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, filename, line, scope.get("__name__", "<string>"), registry)


def _call_partial(tracer: "Tracer", partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, first, keywords = (
        attributes.get_attribute(tracer, partial, name) for name in ("func", "args", "keywords")
    )
    return tracer.call(function, *first, *args, **(dict(containers.pairs_of(tracer, keywords)) | kwargs))


def _call_getter(tracer: "Tracer", getter: Any, target: Any) -> Any:
    tracer.reads.pin(getter)
    kind, keys = getter.__reduce__()
    if kind is operator.itemgetter:
        found = [tracer.call(operator.getitem, target, key) for key in keys]
    else:
        found = [functools.reduce(functools.partial(tracer.call, getattr), key.split("."), target) for key in keys]
    return found[0] if len(found) == 1 else tuple(found)


def _call_cached(tracer: "Tracer", cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    if tracer.reads.source_of(cached) is None:
        raise Untraceable("it makes a functools cache")
    tracer.reads.pin(cached)
    return query(cached)(tracer, *args, **kwargs)


def _cached_property(tracer: "Tracer", descriptor: Any, instance: Any, cls: Any = None) -> Any:
    """Before Python 3.12 it takes a lock, which a trace cannot."""
    if instance is None:
        return descriptor
    value = tracer.call(tracer.call(getattr, descriptor, "func"), instance)
    tracer.writes.set_key(tracer.call(vars, instance), tracer.call(getattr, descriptor, "attrname"), value)
    return value


def _reduce(tracer: "Tracer", instance: Any, protocol: int) -> Any:
    """`object.__reduce_ex__`, on which `copy` rests, for an object whose state is its `__dict__`."""
    cls = type(instance)
    if tracer.class_attribute(cls, "__reduce__") is not object.__reduce__:
        return tracer.special(instance, "__reduce__")
    is_special = any(hasattr(cls, name) for name in ("__getnewargs__", "__getnewargs_ex__"))
    if is_special or kinds.built_in_base(cls) is not object or getattr(cls, "__slots__", None):
        raise Untraceable(f"it copies a {cls.__name__}")
    if tracer.class_attribute(cls, "__getstate__") is not object.__getstate__:
        state = tracer.special(instance, "__getstate__")
    else:
        state = tracer.call(dict, tracer.call(getattr, instance, "__dict__", {})) or None
    return copyreg.__newobj__, (cls,), state, None, None  # type: ignore[attr-defined]


class _Token(NamedTuple):
    """Stands in for a `contextvars.Token`."""

    previous: Any


def _get_variable(tracer: "Tracer", variable: Any, *default: Any) -> Any:
    tracer.reads.pin(variable)
    if variable in tracer.context_values:
        tracer.reads.reads_of_writes += 1
        return tracer.context_values[variable]
    return query(contextvars.ContextVar.get)(tracer, variable, *default)


def _set_variable(tracer: "Tracer", variable: Any, value: Any) -> _Token:
    """The real variable stays as it is, so the call must reset it before it returns."""
    tracer.reads.pin(variable)
    token = _Token(tracer.context_values.get(variable, MISSING))
    tracer.context_values[variable] = value
    return token


def _reset_variable(tracer: "Tracer", variable: Any, token: Any) -> None:
    if type(token) is not _Token or variable not in tracer.context_values:
        raise Untraceable("it resets a context variable that was set outside it")
    tracer.reads.pin(variable)
    tracer.context_values[variable] = token.previous
    if token.previous is MISSING:
        del tracer.context_values[variable]


def _refer(tracer: "Tracer", target: Any, callback: Any = None) -> Any:
    """A reference to an object that the call made has no source, so following it ends the trace."""
    if callback is not None:
        raise Untraceable("it makes a weak reference that has a callback")
    reference = weakref.ref(target)
    if tracer.reads.source_of(target) is not None:
        tracer.reads.pin(target)
        tracer.reads.adopt(reference, "reference")
    return reference


def _count(tracer: "Tracer", counter: Any, iterable: Any) -> None:
    for item in tracer.iterate(iterable):
        tracer.special(counter, "__setitem__", item, tracer.special(counter, "get", item, 0) + 1)


def _exception_info(tracer: "Tracer") -> tuple[Any, ...]:
    error = interpreter.handled_exception()
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


def _globals(tracer: "Tracer") -> dict[str, Any]:
    scope = interpreter.frames()[-1].globals
    tracer.reads.adopt(scope, "globals")
    return scope


def _of_frame(builtin: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tracer, *args: interpreter.run_frame_builtin(builtin, args)


def _compile_pattern(tracer: "Tracer", pattern: Any, flags: Any) -> Any:
    """Interpreting it would guard, and write to, the cache of the `re` module."""
    return re.compile(pattern, concrete(flags))


_QUERIES: tuple[Any, ...] = (
    *(logging.getLogger, logging.Logger.isEnabledFor),
    *(weakref.ref.__call__, threading.get_ident, sys.getrecursionlimit),
)
#: The code of closures that are queries too. Interpreting this one would guard a cache of weak references.
QUERY_CLOSURES = (functools.singledispatch(abs).dispatch.__code__,)

LOOKASIDES: dict[Any, Callable[..., Any]] = {
    **{each: query(each) for each in _QUERIES},
    vars(collections).get("_count_elements"): _count,
    __import__: for_real(__import__),
    operator.itemgetter: for_real(operator.itemgetter),
    operator.attrgetter: for_real(operator.attrgetter),
    operator.itemgetter.__call__: _call_getter,
    operator.attrgetter.__call__: _call_getter,
    contextvars.ContextVar.get: _get_variable,
    contextvars.ContextVar.set: _set_variable,
    contextvars.ContextVar.reset: _reset_variable,
    super: _of_frame(super),
    locals: _of_frame(locals),
    globals: _globals,
    sys.exc_info: _exception_info,
    sys.exception: lambda tracer: interpreter.handled_exception(),
    weakref.ref: _refer,
    warnings.warn: _warn,
    vars(re).get("_compile"): _compile_pattern,
    object.__reduce_ex__: _reduce,
    functools.partial.__call__: _call_partial,
    functools.cached_property.__get__: _cached_property,
    type(functools.cache(abs)).__call__: _call_cached,
}
