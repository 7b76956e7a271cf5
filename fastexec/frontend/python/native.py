"""Runs functions written in C. Only those known to be pure may run, and what they can read is guarded first."""

import builtins
import collections
import functools
import itertools
import math
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterator
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import state_functions, torch_tensors
from fastexec.compat.interpreter import INTERNAL_GLOBALS
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds
from fastexec.frontend.python.contents import MISSING
from fastexec.graph.draft import is_array
from fastexec.graph.scalars import Scalar, TracedNumber, concrete, is_number, total

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

_PURE_MODULES = ("math", "cmath", "_operator", "itertools", "_functools", "_bisect", "_abc", "_typing", "_string")
_PURE_BUILTINS = "abs all any ascii bin callable chr divmod hex issubclass max min oct ord pow round sorted sum"
_PURE_FUNCTIONS = {getattr(builtins, name) for name in _PURE_BUILTINS.split()}
_PURE_FUNCTIONS |= {hash, id, next, iter, repr, format, sys.intern, *state_functions.SETTLED_QUERIES}
_PURE_TYPES = (
    *(int, float, complex, str, bytes, range, slice, zip, map, filter, enumerate, reversed, object, type),
    *kinds.CONTAINERS,
    *(torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo, re.Pattern, re.Match, BaseException),
    *(types.SimpleNamespace, types.GeneratorType, types.MethodType, types.CellType, types.GenericAlias),
    *(types.UnionType, type(None), property, staticmethod, classmethod, functools.partial),
)
#: Methods of those types that read or write the attributes of an object.
_IMPURE_METHODS = ("__reduce__", "__reduce_ex__", "__getstate__", "__dir__", "__subclasses__", "__call__", "throw")
#: They take iterables, and neither compare nor hash the items.
_MOVERS = (list, tuple, zip, enumerate, map, iter, reversed, next, itertools.chain, itertools.islice, collections.deque)
_MOVING_METHODS = (
    *("__iter__", "__reversed__", "__next__", "keys", "values", "items", "copy", "__getitem__"),
    *("__add__", "__mul__", "__rmul__", "send"),
)
_CONSUMERS = (*_MOVERS, set, frozenset, sorted, sum, min, max, any, all, dict.fromkeys, math.prod, math.fsum)
#: The position of the argument that they call.
_CALLBACKS: dict[Any, int] = {
    **dict.fromkeys((map, filter, functools.reduce, itertools.starmap, itertools.filterfalse), 0),
    **{itertools.takewhile: 0, itertools.dropwhile: 0, itertools.accumulate: 1, itertools.groupby: 1},
}
_MATH_ON_OBJECTS = (
    math.prod,
    math.fsum,
    math.dist,
    math.factorial,
    math.gcd,
    math.lcm,
    math.comb,
    math.perm,
    math.isqrt,
)
_STORES_ARGUMENTS = (functools.partial, types.SimpleNamespace, types.MethodType, types.CellType, slice)
#: Their `__new__` does not look into its arguments.
_MADE_UNREAD = (*_STORES_ARGUMENTS, dict, list, set, collections.deque)
#: These read containers inside others, but hand none of them back.
_DEEP_READERS = ("repr", "str", "format", "format_map", "__repr__", "__mod__", "__eq__", "__ne__", "index", "count")
#: The methods of containers whose result does not depend on the class of a subclass.
_BLIND_TO_CLASS = ("__iter__", "__reversed__", "keys", "values", "items", "__getitem__", "__contains__", "__eq__")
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
        changes_operand = function.__name__.startswith(("iconcat", "insort", "_abc_register"))
        in_pure_module = getattr(function, "__module__", None) in _PURE_MODULES and not changes_operand
        return function in _PURE_FUNCTIONS or in_pure_module
    if function.__name__ in _IMPURE_METHODS:
        return False
    if owner in _PURE_TYPES or issubclass(owner, (BaseException, tuple)) or owner.__module__ == "itertools":
        return True
    is_view = owner.__module__ in ("builtins", "collections", "_collections") and re.search(
        "iterator|_keys|_values|_items", owner.__name__
    )
    is_numpy = owner.__module__ == "numpy" and any(base.__name__ in ("generic", "dtype") for base in owner.__mro__)
    return bool(is_view) or is_numpy


def _public_name(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__name__)
    return name.rpartition(".")[2] if name.startswith(("pybind", "PyCapsule")) else name


def call_native(tracer: "Tracer", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = _public_name(function)
    if not _is_pure(function):
        raise Untraceable(f"it calls {name}(), whose effects a trace cannot repeat")
    if function in _STORES_ARGUMENTS or (_owner_of(function) in _MADE_UNREAD and function.__name__ == "__new__"):
        return function(*args, **kwargs)
    is_math = getattr(function, "__module__", None) == "math"
    if is_math and function not in _MATH_ON_OBJECTS:
        args = tuple(tracer.call(float, each) if kinds.is_tensor(each) else each for each in args)
    scalar = next((each for each in args if isinstance(each, Scalar)), None)
    is_arithmetic = is_math or function in (min, max, round, divmod)
    if scalar is not None and is_arithmetic and not kwargs and all(map(is_number, args)):
        if any(isinstance(each, TracedNumber) for each in args):
            tracer.stakes.note()
        return scalar.compute_any(function, *args)
    if function is sum and args and not (kinds.is_constant(args[0]) and scalar is None):
        return _sum(tracer, *args, **kwargs)
    if function is getattr(math, "sumprod", None):  # it has more precision for floats than for what stands for them
        args = tuple(list(map(concrete, tracer.items(each))) for each in args)
    args, kwargs = tuple(map(concrete, args)), {key: concrete(value) for key, value in kwargs.items()}
    moves = function in _MOVERS or function is tuple.__new__ or function.__name__ in _MOVING_METHODS
    tracer.portability.note_built_in(function, _owner_of(function), args, kwargs, moves)
    if all(map(kinds.is_constant, (*args, *kwargs.values()))):
        with torch_tensors.DisableTorchFunction():
            return function(*args, **kwargs)
    if function in (str.format, str.format_map) and re.search(r"\{[^}:!]*\.", args[0]):
        raise Untraceable("a format string reads attributes", "use an f-string")
    if function is id:
        tracer.reads.pin(args)
        return function(*args, **kwargs)
    iterated = _iterated_positions(function, len(args))
    args = tuple(_as_plain_iterable(tracer, each) if at in iterated else each for at, each in enumerate(args))
    is_method = getattr(function, "__objclass__", None) in kinds.CONTAINERS
    args = tuple(
        _contents_now(tracer, function, each) if is_method or at in iterated else each for at, each in enumerate(args)
    )
    if function.__name__ in _DEEP_READERS:
        args, kwargs = tracer.contents.up_to_date((args, kwargs))
    for value in (*args, *kwargs.values()):
        guard_argument(tracer, value, name, moves)
        if function in (hash, repr, format, str) or _owner_of(function) is str:
            tracer.reads.pin(value)

    def prepared(value: Any, is_callback: bool) -> Any:
        if is_callback and value is not None:
            return _interpreted(tracer, value, name, moves)
        is_consumed = not moves and _owner_of(function) not in (object, type(value))
        return _guarding(tracer, value, name) if is_consumed and _is_built_in_iterator(value) else value

    args = tuple(prepared(each, at == _CALLBACKS.get(function)) for at, each in enumerate(args))
    if _owner_of(function) not in (str, *kinds.MAPPINGS):  # whose keywords are data
        kwargs = {key: prepared(each, key in ("key", "func")) for key, each in kwargs.items()}
    return _without_unseen_python(tracer, function, args, kwargs)


def _contents_now(tracer: "Tracer", function: Any, value: Any) -> Any:
    """What to give to a function that only looks at the contents of this argument."""
    reads, base = tracer.reads, kinds.container_base(value)
    if base in (None, tuple, frozenset) or reads.source_of(value) is None:
        return reads.contents.copies.now(value)  # which may be a proxy that the trace has made
    if type(value) is not base and hasattr(function, "__objclass__") and function.__name__ not in _BLIND_TO_CLASS:
        reads.contents.read_unchanged(value)
        return value
    reads.contents.read_whole(value)
    # An iterator or a view must show later writes too. A copy of a set may have another order.
    return (
        reads.contents.copies.now(value) if base in (set, types.MappingProxyType) else reads.contents.copies.own(value)
    )


def _sum(tracer: "Tracer", iterable: Any, start: Any = 0) -> Any:
    """Python compensates for rounding as long as it meets numbers. From the first other item on, it just adds."""
    if isinstance(start, (str, bytes)):
        raise TypeError("sum() can't sum strings or bytes")
    items, numbers = tracer.iterate(iterable), []
    if is_number(start):
        while is_number(item := tracer.call(next, items, MISSING)):
            numbers.append(item)
        if any(isinstance(each, TracedNumber) for each in (start, *numbers)):
            tracer.stakes.note()
        start = total(start, numbers)
        if item is MISSING:
            return start
        start = tracer.call(operator.add, start, item)
    while (item := tracer.call(next, items, MISSING)) is not MISSING:
        start = tracer.call(operator.add, start, item)
    return start


def guard_argument(tracer: "Tracer", value: Any, name: str, moves: bool = False) -> None:
    if moves:
        tracer.contents.read_whole(value)
    for each in (value,) if moves else tracer.contents.read_deep(value, compare=True):
        source = tracer.reads.source_of(each)
        is_opaque = not (kinds.is_constant(each) or kinds.is_tensor(each) or kinds.container_base(each))
        if is_opaque and not moves and (type(each).__module__ == "numpy" or type(each) is memoryview):
            raise Untraceable(f"{name}() is given a NumPy array", "use NumPy's or torch's function")
        if issubclass(type(each), weakref.ref) and not moves:
            raise Untraceable(f"{name}() is given a weak reference")
        if kinds.built_in_base(type(each)) in (int, float, str):  # an instance of a subclass keeps its value
            if source is not None:
                tracer.reads.pin(each)
        elif source is not None and is_opaque and _has_state_in_c(type(each)):
            kind = type(each).__name__
            raise Untraceable(f"{name}() reads {source.label}, a {kind}, whose state cannot be guarded")


def _is_built_in_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not isinstance(type(value).__next__, types.FunctionType)


def _guarding(tracer: "Tracer", iterator: Iterator[Any], name: str) -> Iterator[Any]:
    """An iterator hides its items until they are drawn."""

    def guarded(item: Any) -> Any:
        guard_argument(tracer, item, name)
        return item

    return map(guarded, iterator)


def _has_state_in_c(cls: type) -> bool:
    plain = (object, slice, types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)
    return any(not kinds.can_change(base) and base not in plain for base in cls.__mro__)


def _iterated_positions(function: Any, count: int) -> Container[int]:
    if function in (zip, itertools.chain, itertools.product, itertools.zip_longest, itertools.compress):
        return range(count)
    if function is map:
        return range(1, count)
    if function in (str.join, tuple.__new__) or _CALLBACKS.get(function) == 0:
        return (1,)
    if function in (next, itertools.repeat, itertools.count) or (function in (min, max) and count > 1):
        return ()
    return (0,) if function in _CONSUMERS or getattr(function, "__module__", None) == "itertools" else ()


def _as_plain_iterable(tracer: "Tracer", value: Any) -> Any:
    """Let the interpreter, and not C, run a `__iter__` that is written in Python."""
    if kinds.is_value(value):
        return value
    method = tracer.class_attribute(tracer.type_of(value), "__iter__")
    if method is MISSING:
        method = tracer.class_attribute(tracer.type_of(value), "__getitem__")
    if isinstance(method, types.FunctionType) or is_array(value) or tracer.contents.holds_floats(value):
        return tracer.iterate(value)
    if type(value).__module__ == "numpy" or type(value) is memoryview:
        raise Untraceable(f"it iterates over a {type(value).__name__}")
    return value


def _interpreted(tracer: "Tracer", callback: Any, name: str, moves: bool) -> Callable[..., Any]:
    def call_back(*args: Any) -> Any:
        result = tracer.call(callback, *args)
        if not moves:
            guard_argument(tracer, result, name)
        return result

    return call_back


def _without_unseen_python(tracer: "Tracer", function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """C code may call a special method that is written in Python, whose reads would go unguarded.

    A `__hash__` changes nothing, so it may run, and is interpreted afterwards for its guards.
    """
    here, previous, hashed = sys._getframe(), sys.gettrace(), list[Any]()

    def watch(frame: types.FrameType, event: str, argument: Any) -> None:
        is_known = frame.f_back is not here or frame.f_code.co_filename.endswith(_TRUSTED_FILES)
        if is_known or frame.f_globals.get("__name__", "").startswith(_OURS):
            return
        code = frame.f_code
        if code.co_name != "__hash__" or code.co_argcount != 1:
            tracer.give_up(Untraceable(f"built-in code calls {code.co_qualname}()"))
        hashed.append(frame.f_locals[code.co_varnames[0]])

    sys.settrace(watch)
    try:
        return function(*args, **kwargs)
    finally:
        sys.settrace(previous)
        reads_of_writes = tracer.reads.reads_of_writes
        for each in hashed:
            tracer.special(each, "__hash__")
        if tracer.reads.reads_of_writes > reads_of_writes:
            raise Untraceable("a __hash__ reads what the function has changed")
