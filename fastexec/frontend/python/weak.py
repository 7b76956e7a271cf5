"""Weak references, and the weak dicts and sets of the standard library, which are built on them.

A guard that held an object would keep it in every weak container. So the guards here hold none: each call makes its own
reference to the object that it was given, and looks that up. One trace therefore serves all keys.
"""

import gc
import types
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds
from fastexec.frontend.python.contents import MISSING
from fastexec.frontend.python.copies import contents_of
from fastexec.guards import records
from fastexec.guards.sources import Call, Fixed, Source

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

_follow = weakref.ref.__call__
#: What leads on to most of the process, and is not dropped by a step.
_LASTING = (type, types.ModuleType, types.FunctionType)
_KEYED_METHODS: dict[type, tuple[str, ...]] = {
    dict: ("__contains__", "__getitem__", "get", "__setitem__", "setdefault", "__delitem__", "pop"),
    set: ("__contains__", "add", "discard", "remove"),
}


class _Key(weakref.ref[Any]):
    """A reference that only serves as a key. Unlike Python's shared one it is new, so no guard needs to identify it."""

    __slots__ = ()


def _refer(tracer: "Tracer", target: Any, callback: Any = None, /) -> Any:
    """Python keeps one reference without a callback for each object, so that one is an object from outside."""
    if callback is not None:
        _allow_callback(tracer, target, callback)
    reference, source = weakref.ref(target, callback), tracer.reads.source_of(target)
    if callback is None and source is not None:
        tracer.reads.register(reference, Call(weakref.ref, source))
    return reference


def _refer_with_key(tracer: "Tracer", target: Any, callback: Any, key: Any, /) -> Any:
    """A value of a WeakValueDictionary."""
    _allow_callback(tracer, target, callback)
    return weakref.KeyedRef(target, callback, key)


def _allow_callback(tracer: "Tracer", target: Any, callback: Any) -> None:
    """The callback of a weak container only removes an item, so it may wait until the call has ended."""
    if type(callback) is not types.FunctionType or callback.__module__ not in ("weakref", "_weakrefset"):
        raise Untraceable("it makes a weak reference that has a callback")
    tracer.reads.pin(callback)
    tracer.writes.on_exit(lambda: target)  # which keeps it alive while the trace lasts


def recipe_of(reference: Any) -> tuple[Any, ...]:
    """The class and the arguments by which each call makes a reference like this one, which the trace has made."""
    kind, target = type(reference), _follow(reference)
    if kind not in (weakref.ref, _Key, weakref.KeyedRef) or target is None:
        raise Untraceable("a weak reference that it makes outlives the call")
    if kind is weakref.KeyedRef:
        return kind, target, reference.__callback__, reference.key
    return weakref.ref, target, reference.__callback__


def is_keyed_access(name: str, container: Any, args: tuple[Any, ...]) -> bool:
    """Whether this is a call of a method of a built-in container that `access` can stand in for."""
    return name in _KEYED_METHODS.get(type(container), ()) and bool(args) and type(args[0]) is weakref.ref


def access(tracer: "Tracer", method: Any, container: Any, reference: Any, *rest: Any) -> Any:
    """Call a method of a dict or a set, with a weak reference for the key."""
    name, target = method.__name__, _referent_of_key(tracer, reference)
    key = reference if reference.__callback__ else _Key(target)
    if tracer.reads.source_of(container) is None:
        return method(container, reference, *rest)
    found = MISSING if name in ("__setitem__", "add", "discard") else _look_up(tracer, container, key, target)
    if name == "__contains__":
        return found is not MISSING
    if found is MISSING and (name in ("__getitem__", "__delitem__", "remove") or (name == "pop" and not rest)):
        raise KeyError(reference)
    if type(container) is set:
        tracer.contents.before_write(container, key)
        return tracer.writes.change(method, container, key)
    if name == "__setitem__":
        return tracer.writes.set_key(container, key, *rest)
    if found is MISSING:
        found = rest[0] if rest else None
        if name == "setdefault":
            tracer.writes.set_key(container, key, found)
    elif name in ("pop", "__delitem__"):
        tracer.writes.set_key(container, key)
    return None if name == "__delitem__" else found


def _referent_of_key(tracer: "Tracer", reference: Any) -> Any:
    """References are equal if their objects are. So those must compare by identity, which the trace then guards."""
    source, target = tracer.reads.source_of(reference), _follow(reference)
    if source is not None:
        target = tracer.reads.read(target, Call(_follow, source))
    cls = tracer.type_of(target)
    is_usual = all(tracer.class_attribute(cls, name) is vars(object)[name] for name in ("__hash__", "__eq__"))
    if target is None or not is_usual:
        raise Untraceable(f"it uses a weak reference to a {cls.__name__} as a key")
    tracer.reads.compared_by_identity(target)
    return target


def _look_up(tracer: "Tracer", container: Any, key: Any, target: Any) -> Any:
    """The value under `key`, True for a member of a set, or MISSING."""
    reads, is_set = tracer.reads, type(container) is set
    now = reads.contents.copies.now(container)
    found = (key in now or MISSING) if is_set else now.get(key, MISSING)
    source, target_source = reads.source_of(container), reads.source_of(target)
    if source is None or target_source is None or reads.contents.has_written(container, key):
        reads.reads_of_writes += 1
        return found
    key_source, label = Call(weakref.ref, target_source), f"{source.label}[{target_source.label}]"
    if is_set or found is MISSING:
        question = Call(type(container).__contains__, source, key_source, label=f"whether there is a {label}")
        reads.add(records.Is(question, found is not MISSING))
        return found
    return reads.read(found, Call(dict.__getitem__, source, key_source, label=label))


def _referent(tracer: "Tracer", reference: Any) -> Any:
    source, target = tracer.reads.source_of(reference), _follow(reference)
    if source is not None:
        target = tracer.reads.read(target, Call(_follow, source))
    elif tracer.reads.source_of(target) is None:  # the interpreter keeps objects longer than Python would
        raise Untraceable("it follows a weak reference to an object that it has made")
    _require_alive(tracer, [target])
    return target


def _require_alive(tracer: "Tracer", targets: list[Any]) -> None:
    """The trace keeps what the traced code has let go of, so it cannot tell whether that would have died by now."""
    wanted = {id(each) for each in targets if each is not None}
    pending, seen = list(_let_go(tracer)) if wanted else [], set()
    while pending:
        each = pending.pop()
        if id(each) in wanted:
            raise Untraceable(f"it asks whether a {type(each).__name__} that it has let go of is still alive")
        if id(each) not in seen and not issubclass(type(each), _LASTING):
            seen.add(id(each))
            pending += gc.get_referents(each)


def _let_go(tracer: "Tracer") -> Iterator[Any]:
    """What the trace has overwritten in objects from outside, or removed from them."""
    yield from tracer.reads.overwritten_in_slots
    for container, before in tracer.contents.originals.values():
        now = contents_of(tracer.contents.copies.now(container))
        if kinds.container_base(container) in kinds.MAPPINGS:
            before, now = ([part for pair in pairs for part in pair] for pairs in (before, now))
        kept = set(map(id, now))
        yield from (each for each in before if id(each) not in kept)


def _listed(method: Callable[..., Any], container: Any) -> tuple[Any, ...]:
    return tuple(method(container))


def _source_of_unchanged(tracer: "Tracer", container: Any) -> Source:
    """The source of a weak container, which must hold now what it held when the call began."""
    source, data = tracer.reads.source_of(container), tracer.call(getattr, container, "data")
    if source is None or type(data) not in (dict, set) or id(data) in tracer.contents.originals:
        raise Untraceable(f"it counts or lists the items of a {type(container).__name__} that it has made or changed")
    parts = contents_of(data) if type(data) is set else [part for pair in contents_of(data) for part in pair]
    _require_alive(tracer, [_follow(each) for each in parts if issubclass(type(each), weakref.ref)])
    return source


def _iterating(method: Callable[..., Any]) -> Callable[..., Any]:
    def iterate(tracer: "Tracer", container: Any) -> Iterator[Any]:
        source = _source_of_unchanged(tracer, container)
        listing = Call(_listed, Fixed(method), source, label=f"the items of {source.label}")
        for item in tracer.reads.read(_listed(method, container), listing):
            yield item
            _source_of_unchanged(tracer, container)

    return iterate


def _counting(method: Callable[..., Any]) -> Callable[..., Any]:
    def count(tracer: "Tracer", container: Any) -> Any:
        source = _source_of_unchanged(tracer, container)
        return tracer.reads.read(method(container), Call(method, source, label=f"len({source.label})"))

    return count


_DICTS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_ITERATIONS = [getattr(cls, name) for cls in _DICTS for name in ("keys", "values", "items")]

LOOKASIDES: dict[Any, Callable[..., Any]] = {
    weakref.ref: _refer,
    weakref.KeyedRef: _refer_with_key,
    _follow: _referent,
    **{each: _iterating(each) for each in (*_ITERATIONS, weakref.WeakSet.__iter__)},
    **{cls.__len__: _counting(cls.__len__) for cls in (*_DICTS, weakref.WeakSet)},
}
