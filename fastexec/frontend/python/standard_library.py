"""What to run, in place of certain functions of the standard library, while tracing."""

import collections
import contextvars
import copyreg
import dataclasses
import functools
import logging
import operator
import pickle
import re
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastexec.compat import interpreter, torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import attributes, caches, containers, kinds, weak
from fastexec.frontend.python.contents import MISSING
from fastexec.frontend.python.lookasides import for_real, query
from fastexec.graph.scalars import concrete
from fastexec.guards import records
from fastexec.guards.sources import Call

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer


def _warn(tracer: "Tracer", message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
    """Filters go by the place that a warning names, so the replayed one names the same place."""
    if not kinds.is_constant(message):
        cls = type(message)
        if not issubclass(cls, Warning) or isinstance(tracer.class_attribute(cls, "__init__"), types.FunctionType):
            raise Untraceable(f"it gives warnings.warn() a {tracer.type_of(message).__name__}", "pass a string")
        message, category = tracer.call(str, message), type(message)
    frames = [each for each in interpreter.frames() if each.globals is not interpreter.INTERNAL_GLOBALS]
    frame = frames[-min(max(concrete(stacklevel), 1), len(frames))]
    place = frame.code.co_filename, frame.positions.lineno
    tracer.writes.replay((functools.partial(_warn_at, frame.globals), (message, category or UserWarning, *place)))


def _warn_at(scope: dict[str, Any], message: str, category: type[Warning], filename: str, line: int) -> None:
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, filename, line, scope.get("__name__", "<string>"), registry)


def is_warning(replayed: Any) -> bool:
    """Whether this function of an epilogue only gives a warning."""
    return type(replayed) is functools.partial and replayed.func is _warn_at


def _call_partial(tracer: "Tracer", partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The call uses what `partial` itself stores, whatever a subclass has under these names."""
    function, first, keywords = (
        attributes.bind(tracer, vars(functools.partial)[name], partial, type(partial), name)
        for name in ("func", "args", "keywords")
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


def _cached_property(tracer: "Tracer", descriptor: Any, instance: Any, cls: Any = None) -> Any:
    """Before Python 3.12 it takes a lock, which a trace cannot."""
    if instance is None:
        return descriptor
    cache, name = tracer.call(vars, instance), tracer.call(getattr, descriptor, "attrname")
    if type(cache) is not dict or name is None:
        raise Untraceable("a cached_property has no dict or no name to keep its value under")
    if (value := tracer.contents.read_key(cache, name)) is MISSING:
        value = tracer.call(tracer.call(getattr, descriptor, "func"), instance)
        tracer.writes.set_key(cache, name, value)
    return value


def _reduce(tracer: "Tracer", instance: Any, protocol: int) -> Any:
    """`object.__reduce_ex__`, on which `copy` rests, for an object whose state is its `__dict__`."""
    cls = type(instance)
    if tracer.class_attribute(cls, "__reduce__") is not object.__reduce__:
        return tracer.special(instance, "__reduce__")
    is_special = any(
        tracer.class_attribute(cls, name) is not MISSING for name in ("__getnewargs__", "__getnewargs_ex__")
    )
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    if is_special or has_slots or kinds.built_in_base(cls) is not object or protocol < 2:
        raise Untraceable(f"it copies a {cls.__name__}")
    if tracer.class_attribute(cls, "__getstate__") is not object.__getstate__:
        state = tracer.special(instance, "__getstate__")
    else:
        state = tracer.call(dict, tracer.call(getattr, instance, "__dict__", {})) or None
    return copyreg.__newobj__, (cls,), state, None, None  # type: ignore[attr-defined]


@dataclasses.dataclass(eq=False)
class _Token(kinds.StandIn):
    imitates = contextvars.Token
    var: Any
    previous: Any  # what the call had set the variable to, or MISSING
    is_used: bool = False


def _get_variable(tracer: "Tracer", variable: Any, *default: Any) -> Any:
    tracer.reads.pin(variable)
    if variable in tracer.context_values:
        tracer.reads.reads_of_writes += 1
        return tracer.context_values[variable]
    return query(contextvars.ContextVar.get)(tracer, variable, *default)


def _set_variable(tracer: "Tracer", variable: Any, value: Any) -> _Token:
    """The real variable stays as it is. The epilogue sets it, unless the call has reset it."""
    tracer.reads.pin(variable)
    token = _Token(variable, tracer.context_values.get(variable, MISSING))
    tracer.context_values[variable] = value
    return token


def _reset_variable(tracer: "Tracer", variable: Any, token: Any) -> None:
    if type(token) is not _Token or variable not in tracer.context_values:
        raise Untraceable("it resets a context variable that was set outside it")
    if token.var is not variable or token.is_used:
        tracer.give_up(Untraceable("it resets a context variable with the wrong token"), may_be_users_error=True)
    tracer.reads.pin(variable)
    token.is_used = True
    tracer.context_values[variable] = token.previous
    if token.previous is MISSING:
        del tracer.context_values[variable]


def _count(tracer: "Tracer", counter: Any, iterable: Any) -> None:
    for item in tracer.iterate(iterable):
        count = tracer.call(tracer.call(getattr, counter, "get"), item, 0)
        tracer.special(counter, "__setitem__", item, tracer.call(operator.add, count, 1))


def _import(
    tracer: "Tracer", name: str, scope: Any = None, names: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    """A module is imported once, while tracing. After that an import is a look-up in `sys.modules`."""
    if level:
        raise Untraceable("it calls __import__() with a relative name", "use an import statement")
    tracer.reads.adopt(sys.modules, "sys.modules")
    try:
        with torch_tensors.DisableTorchFunction():
            return __import__(name, fromlist=tuple(tracer.items(fromlist or ())))
    finally:
        for each in (name, name.partition(".")[0]):
            tracer.contents.read_key(sys.modules, each)


def _exception(tracer: "Tracer") -> BaseException | None:
    """Outside the traced code's own handlers, Python gives the exception that the caller is handling."""
    error = interpreter.handled_exception()
    if error is None:
        outer = sys.exception()
        tracer.reads.add(records.TypeIs(Call(sys.exception, label="sys.exception()"), type(outer)))
        if outer is not None:
            raise Untraceable("it asks for the exception that its caller is handling")
    return error


def _exception_info(tracer: "Tracer") -> tuple[Any, ...]:
    error = _exception(tracer)
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


@dataclasses.dataclass(eq=False)
class _Frame(kinds.StandIn):
    """Has what messages need of a frame."""

    imitates = types.FrameType
    f_code: types.CodeType
    f_lineno: int


def _get_frame(tracer: "Tracer", depth: Any = 0) -> _Frame:
    *outer_lookasides, _ = tracer.lookaside_depths
    own = interpreter.frames()[max(outer_lookasides, default=0) :]
    frames, depth = [each for each in own if each.globals is not interpreter.INTERNAL_GLOBALS], max(concrete(depth), 0)
    if depth >= len(frames):
        raise Untraceable("it looks at a frame that the trace does not have")
    tracer.portability.tie_to_process("it looks at a frame, whose line an edit may change")
    return _Frame(frames[-1 - depth].code, frames[-1 - depth].positions.lineno)


def _globals(tracer: "Tracer") -> dict[str, Any]:
    scope = interpreter.frames()[-1].globals
    tracer.reads.adopt(scope, "globals")
    return scope


def _of_frame(builtin: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tracer, *args: interpreter.run_frame_builtin(builtin, args)


def _pickled(tracer: "Tracer", value: Any, *args: Any, **kwargs: Any) -> bytes:
    """Caches make their keys in this way. Of two equal strings, the bytes tell whether they are one object."""
    pairs = containers.pairs_of(tracer, value) if type(value) is dict else [(None, value)]
    items = [concrete(each) for pair in pairs for each in pair]
    strings = [each for each in items if type(each) is str]
    is_plain = all(type(each) in (type(None), bool, int, float, str) for each in items)
    if args or kwargs or not is_plain or len(set(strings)) < len(strings):
        raise Untraceable("it calls pickle.dumps() on more than a dict of numbers and names")
    return pickle.dumps(dict(zip(items[::2], items[1::2], strict=True)) if type(value) is dict else items[1])


def _compile_pattern(tracer: "Tracer", pattern: Any, flags: Any) -> Any:
    """Interpreting it would guard, and write to, the cache of the `re` module."""
    return re.compile(pattern, concrete(flags))


def _is_enabled(tracer: "Tracer", logger: logging.Logger, *args: Any, **kwargs: Any) -> Any:
    if id(vars(logger)) in tracer.contents.originals:
        raise Untraceable("it uses a logger that it has changed")
    return query(logging.Logger.isEnabledFor)(tracer, logger, *args, **kwargs)


_QUERIES: tuple[Any, ...] = (logging.getLogger, threading.get_ident, sys.getrecursionlimit)
#: The code of closures that are queries too. Interpreting this one would guard a cache of weak references.
QUERY_CLOSURES = (functools.singledispatch(abs).dispatch.__code__,)

LOOKASIDES: dict[Any, Callable[..., Any]] = {
    **{each: query(each) for each in _QUERIES},
    vars(collections).get("_count_elements"): _count,
    logging.Logger.isEnabledFor: _is_enabled,
    __import__: _import,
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
    sys._getframe: _get_frame,
    sys.exc_info: _exception_info,
    sys.exception: _exception,
    **weak.LOOKASIDES,
    warnings.warn: _warn,
    pickle.dumps: _pickled,
    vars(re).get("_compile"): _compile_pattern,
    object.__reduce_ex__: _reduce,
    functools.partial.__call__: _call_partial,
    functools.cached_property.__get__: _cached_property,
    type(functools.cache(abs)).__call__: caches.call_cached,
}
