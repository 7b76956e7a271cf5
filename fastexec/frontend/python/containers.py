"""The methods of built-in containers, with reads guarded as narrowly as is safe and writes journalled."""

import dataclasses
import functools
from collections import defaultdict, deque
from typing import TYPE_CHECKING, Any

from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds, weak
from fastexec.frontend.python.contents import MISSING, concrete_key
from fastexec.frontend.python.copies import contents_of
from fastexec.graph.scalars import concrete

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

UNHANDLED = object()
_APPENDS = ("append", "appendleft")
_EXTENDS = ("extend", "extendleft", "__iadd__")
_REARRANGES = ("pop", "popleft", "insert", "clear", "reverse", "rotate", "__setitem__", "__delitem__", "__imul__")
_COMPARES_AND_CHANGES = ("sort", "remove", "add", "discard", "update", "__init__", "__ior__", "__iand__", "__isub__")


def call_method(tracer: "Tracer", method: Any, container: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns UNHANDLED for a method that only reads, and is run like any other built-in."""
    if method.__name__ == "__len__":
        return tracer.contents.read_length(container)
    if not kwargs and weak.is_keyed_access(method.__name__, container, args):
        return weak.access(tracer, method, container, *args)
    if kinds.container_base(container) in kinds.MAPPINGS:
        return _mapping_method(tracer, method, container, args, kwargs)
    return _collection_method(tracer, method, container, args, kwargs)


def pairs_of(tracer: "Tracer", value: Any) -> list[tuple[Any, Any]]:
    """What `dict.update` takes from `value`."""
    base = kinds.container_base(value)
    if base in kinds.MAPPINGS and tracer.class_attribute(type(value), "__iter__") is base.__iter__:
        tracer.contents.read_outline(value)
        return [
            (key, tracer.contents.read_key(value, key)) for key, _ in contents_of(tracer.contents.copies.now(value))
        ]
    keys = tracer.call(getattr, value, "keys", None)
    if keys is not None:
        return [(key, tracer.special(value, "__getitem__", key)) for key in tracer.items(tracer.call(keys))]
    return [(key, item) for key, item in map(tracer.items, tracer.items(value))]


def frozen_copy(tracer: "Tracer", key: Any) -> Any:
    """If `key` is a frozen dataclass of constants, guard its fields and return an equal one. Else return None.

    A guard can look the copy up, so the trace also serves other objects that are equal to `key`.
    """
    cls = type(key)
    if not getattr(tracer.class_attribute(cls, "__dataclass_params__"), "frozen", False):
        return None
    methods = (tracer.class_attribute(cls, name) for name in ("__hash__", "__eq__"))
    if not all(hasattr(each, "__code__") and each.__code__.co_filename == "<string>" for each in methods):
        return None  # they are not those that `dataclass` generates
    copy = object.__new__(cls)
    for field in dataclasses.fields(cls):
        value = concrete_key(tracer.call(getattr, key, field.name))
        if not kinds.is_constant(value) and (value := frozen_copy(tracer, value)) is None:
            return None
        object.__setattr__(copy, field.name, value)
    return copy


def _mapping_method(tracer: "Tracer", method: Any, mapping: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, reads, writes = method.__name__, tracer.reads, tracer.writes
    if args and name in ("__getitem__", "get", "__contains__", "__setitem__", "__delitem__", "pop", "setdefault"):
        key = concrete_key(args[0])
        copy = None
        if not kinds.is_constant(key):
            tracer.check_key(key)
            copy = frozen_copy(tracer, key)
        if name == "__setitem__":
            return writes.set_key(mapping, key, args[1])
        value = reads.contents.read_key(mapping, key if copy is None else copy)
        if name == "__contains__":
            return value is not MISSING
        if value is not MISSING:
            if name in ("pop", "__delitem__"):
                writes.set_key(mapping, key)
            return value
        return _missing_key(tracer, name, mapping, key, (*args[1:], *kwargs.values()))
    if name in ("update", "__ior__") or (name == "__init__" and not isinstance(mapping, defaultdict)):
        # OrderedDict stores through a subclass's `__setitem__`; dict does not.
        direct = method.__objclass__ is dict
        for key, value in (*(pairs_of(tracer, args[0]) if args else ()), *kwargs.items()):
            tracer.check_key(key)
            writes.set_key(mapping, key, value) if direct else tracer.special(mapping, "__setitem__", key, value)
        return mapping if name == "__ior__" else None
    if name == "__missing__":
        return _missing_key(tracer, name, mapping, concrete_key(args[0]), ())
    if name == "__init__" and reads.source_of(mapping) is not None:
        raise Untraceable("it initializes a defaultdict again")
    if name in ("clear", "popitem", "move_to_end", "__init__"):
        return writes.reorder(method, mapping, *concrete_key((*args, *kwargs.values())))
    return UNHANDLED


def _missing_key(tracer: "Tracer", name: str, mapping: Any, key: Any, default: tuple[Any, ...]) -> Any:
    if name == "get" or (name == "pop" and default):
        return next(iter(default), None)
    if name == "setdefault":
        value = next(iter(default), None)
    elif name == "__getitem__" and tracer.class_attribute(type(mapping), "__missing__") is not MISSING:
        return tracer.special(mapping, "__missing__", key)
    elif name == "__missing__" and (factory := tracer.call(getattr, mapping, "default_factory")) is not None:
        value = tracer.call(factory)
    else:
        raise KeyError(key)
    tracer.writes.set_key(mapping, key, value)
    return value


def _collection_method(tracer: "Tracer", method: Any, items: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, reads, writes = method.__name__, tracer.reads, tracer.writes
    is_outside = reads.source_of(items) is not None
    if name == "__getitem__" and type(concrete(args[0])) is int:
        return reads.contents.read_index(items, concrete(args[0]))
    if name == "__getitem__" and type(args[0]) is slice and reads.contents.holds_floats(items):
        return reads.contents.read_slice(items, args[0])
    if (
        name == "__contains__"
        and is_outside
        and (is_member := reads.contents.read_membership(items, args[0])) is not None
    ):
        return is_member
    if name == "__setitem__" and is_outside and type(concrete(args[0])) is int:
        return writes.set_index(method, items, concrete(args[0]), args[1])
    if name in _APPENDS + _EXTENDS and not kwargs:
        is_bounded = isinstance(items, deque) and concrete(tracer.call(getattr, items, "maxlen")) is not None
        args = tuple(map(tracer.items, args)) if name in _EXTENDS else args
        if is_bounded or name.endswith("left"):
            reads.contents.shifted.add(id(items))
        return writes.change(method, items, *args)
    if method is list.insert and len(args) == 2 and type(concrete(args[0])) is int:  # it works at any length
        reads.contents.shifted.add(id(items))
        return writes.change(method, items, concrete(args[0]), args[1])
    changes = name in _REARRANGES + _COMPARES_AND_CHANGES or name.endswith("_update") or name == "__ixor__"
    if not changes or (not is_outside and name not in _REARRANGES):
        return UNHANDLED
    if name not in _REARRANGES:
        takes_iterables = name.endswith("update") or name == "__init__"
        args = tuple(tuple(tracer.items(each)) for each in args) if takes_iterables else args
        reads.contents.read_whole(items)
        contents = reads.contents.copies.now(items)
        compared = map(
            concrete, reads.contents.read_deep(reads.contents.up_to_date((contents, args, tuple(kwargs.values()))))
        )
        if "key" in kwargs or not all(map(kinds.is_constant, compared)):
            raise Untraceable(f"{name}() compares the items of a container that outlives the call")
        # A copy, since a set that the call made might change before the write is replayed.
        args = tuple(map(reads.contents.copies.now, args))
        args = tuple(each.copy() if type(each) in (set, list) else concrete_key(each) for each in args)
        method = functools.partial(method, reverse=bool(kwargs["reverse"])) if kwargs else method
    reads.contents.read_whole(items)
    if name == "pop":
        tracer.portability.note_order(items)
    if name == "__setitem__" and isinstance(args[0], slice):
        args = (args[0], tracer.items(args[1]))
    return writes.change(method, items, *map(concrete, args[:1]), *args[1:])
