"""Turns what a trace reads from outside into guards.

An object is from outside if it has a source. All others were made by the traced code, from guarded values.
"""

import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from fastexec.capture import kinds
from fastexec.compat.torch_tracing import MODULE_HOOKS, MODULE_MEMBERS
from fastexec.errors import Untraceable
from fastexec.guards import records
from fastexec.guards.records import Guard, keys_of
from fastexec.guards.sources import Attribute, Call, Fixed, Item, Source, item_source
from fastexec.recording.scalars import Scalar, concrete, example_of

MISSING: Any = object()
_LONGEST_DERIVATION = 24
_MOST_ITEMS = 10_000


class VaryingNumber(Scalar):
    """A number from outside that has changed too often to compile for each value. The entry computes it."""

    def __init__(self, reads: "Reads", source: Source, example: Any) -> None:
        self._reads, self.source, self.example = reads, source, example
        reads.add(records.TypeIs(source, type(example)))

    def concrete(self) -> Any:
        self._reads.add(records.Equals(self.source, self.example))
        return self.example

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        other = next((each for each in operands if isinstance(each, Scalar) and type(each) is not VaryingNumber), None)
        if other is not None:
            return other.compute(function, *operands)
        if self.source.depth > _LONGEST_DERIVATION:
            return function(*map(concrete, operands))
        try:
            example = function(*map(example_of, operands))
        except ArithmeticError:
            return function(*map(concrete, operands))
        sources = [each.source if isinstance(each, VaryingNumber) else Fixed(each, repr(each)) for each in operands]
        return VaryingNumber(self._reads, Call(function, *sources), example)

    def compare(self, function: Callable[..., Any], *operands: Any) -> Any:
        result = self.compute(function, *operands)
        return result.concrete() if isinstance(result, VaryingNumber) else result


class Reads:
    def __init__(self, varies: Callable[[Source], bool]) -> None:
        self.guards: dict[Hashable, Guard] = {}
        self._varies = varies
        self._known: dict[int, tuple[Any, Source]] = {}
        self._class_dicts: dict[type, Any] = {}
        self._read_whole: set[int] = set()
        self._identity_matters: set[int] = set()
        self._written_keys: dict[int, set[Hashable]] = defaultdict(set)
        #: What each container held before the trace first wrote to it.
        self.originals: dict[int, tuple[Any, list[Any]]] = {}

    def add(self, guard: Guard) -> None:
        self.guards.setdefault(guard.question, guard)

    def source_of(self, value: Any) -> Source | None:
        known = self._known.get(id(value))
        if known is None and issubclass(type(value), (type, types.ModuleType)):
            return self.adopt(value, value.__name__)
        return known and known[1]

    def adopt(self, value: Any, label: str) -> Source:
        """Note that the trace reached this very object, by a path that needs no guard."""
        source = self._known.setdefault(id(value), (value, Fixed(value, label)))[1]
        if not isinstance(source, Fixed):
            self.add(records.Is(source, value))
        return source

    def register(self, value: Any, source: Source) -> bool:
        """Give `value` a source. Returns False if it had one, which must then lead to the same object."""
        first = self._known.setdefault(id(value), (value, source))[1]
        if first != source:
            self.add(records.Same(source, first))
        return first is source

    def read(self, value: Any, source: Source) -> Any:
        """Guard `value`, and return what the traced code is to see of it."""
        if type(value) in (int, float) and self._varies(source):
            return VaryingNumber(self, source, value)
        self.track(value, source)
        return value

    def track(self, value: Any, source: Source) -> None:
        kind = type(value)
        # A lambda that is passed in is a new object on each call, and is known by its code instead.
        by_identity = kind is types.FunctionType and not (source.from_arguments and "<" in value.__qualname__)
        if by_identity or kinds.is_atom(value):
            self.add(records.Is(source, value))
            self.adopt(value, source.label)
        elif kinds.is_value(value):
            self.add(records.Equals(source, value))
        elif kind is tuple:
            self.add(records.TypeIs(source, tuple))
            self.add(records.Length(source, len(value)))
            for index, item in enumerate(value):
                self.track(item, Item(source, index))
        elif id(value) in self._known:
            self.register(value, source)
        else:
            self.add(records.TypeIs(source, kind))
            self.register(value, source)
            for name in _PARTS.get(kind, ()):
                self.track(getattr(value, name), Attribute(source, name))

    def pin(self, value: Any) -> None:
        """The trace depends on which object `value` is."""
        if type(value) is tuple:
            for item in value:
                self.pin(item)
        elif isinstance(value, Scalar):
            value.concrete()
        elif id(value) in self._known:
            self.adopt(value, "object")

    def compared_by_identity(self, value: Any) -> None:
        """The trace depends on `value` being none of the other objects from outside."""
        if type(value) is tuple:
            for item in value:
                self.compared_by_identity(item)
        elif id(value) in self._known and not kinds.is_atom(value):
            self._identity_matters.add(id(value))

    def class_dict(self, cls: type) -> Any:
        if cls not in self._class_dicts:
            self._class_dicts[cls] = vars(cls)
            if kinds.can_change(cls):
                self.adopt(self._class_dicts[cls], f"{cls.__name__}.__dict__")
        return self._class_dicts[cls]

    def read_key(self, mapping: Any, key: Hashable, label: str | None = None) -> Any:
        """`mapping[key]` as the built-in container stores it, or MISSING."""
        base, key = kinds.container_base(mapping), concrete(key)
        value = base.get(mapping, key, MISSING)
        source = self.source_of(mapping)
        if source is None:
            self.compared_by_identity(key)
            return value
        if key in self._written_keys.get(id(mapping), ()) or id(mapping) in self._read_whole:
            return value
        self.pin(key)
        if value is not MISSING:
            return self.read(value, item_source(mapping, source, key, label))
        if type(mapping) is base:
            self.add(records.Has(source, False, key))
        else:
            self.add(records.Is(Call(base.__contains__, source, Fixed(key, repr(key))), False))
        return value

    def read_length(self, container: Any) -> int:
        base, source = kinds.container_base(container), self.source_of(container)
        if source is not None and id(container) in self.originals and base not in kinds.SEQUENCES:
            self.read_whole(container)
        elif source is not None:
            length = len(self._contents(container)) if id(container) in self.originals else base.__len__(container)
            exact = type(container) is base
            self.add(records.Length(source, length) if exact else records.Equals(Call(base.__len__, source), length))
        return base.__len__(container)

    def read_index(self, sequence: Any, index: int) -> Any:
        source = self.source_of(sequence)
        if source is None or id(sequence) in self.originals:
            if source is not None:
                self.read_whole(sequence)
            return kinds.container_base(sequence).__getitem__(sequence, index)
        try:
            value = kinds.container_base(sequence).__getitem__(sequence, index)
        except IndexError:
            self.read_length(sequence)
            raise
        return self.read(value, item_source(sequence, source, index))

    def _contents(self, container: Any) -> list[Any]:
        return self.originals[id(container)][1] if id(container) in self.originals else contents_of(container)

    def read_whole(self, value: Any, compare: bool = False, _seen: set[int] | None = None) -> None:
        """Guard all that code written in C could learn from `value`. With `compare`, identities count too."""
        base, seen = kinds.container_base(value), set() if _seen is None else _seen
        if base is None and type(value) is not slice:
            if compare:
                self.compared_by_identity(value)
            return
        if id(value) in seen:
            return
        seen.add(id(value))
        if id(value) in self._known and id(value) not in self._read_whole and base is not None:
            self._read_whole.add(id(value))
            self._guard_contents(value, base, self._known[id(value)][1])
        for item in (value.start, value.stop, value.step) if base is None else contents_of(value):
            self.read_whole(item, compare, seen)

    def _guard_contents(self, container: Any, base: type, source: Source) -> None:
        contents = self._contents(container)
        if len(contents) > _MOST_ITEMS:
            raise Untraceable(f"it reads all {len(contents)} items of {source.label}", "pass them as a tensor")
        if base in kinds.SEQUENCES:
            self.read_length(container)
            items = list(enumerate(contents))
        else:
            items = contents if base in kinds.MAPPINGS else []
            keys = tuple(key for key, _ in items) if base in kinds.MAPPINGS else tuple(contents)
            if not all(map(kinds.is_constant, keys)):
                raise Untraceable(f"it reads {source.label}, whose keys are mutable objects")
            if not keys and type(container) is base:
                self.add(records.Length(source, 0))
            else:
                getter = tuple if type(container) is base else keys_of
                self.add(records.Equals(Call(getter, source, label=f"the keys of {source.label}"), keys))
        for key, item in items:
            self.track(item, item_source(container, source, key))

    def before_write(self, container: Any, key: Hashable = MISSING) -> None:
        if id(container) not in self.originals:
            self.originals[id(container)] = container, contents_of(container)
            self.compared_by_identity(container)
        if key is not MISSING:
            self._written_keys[id(container)].add(key)

    def distinctness(self) -> Iterator[Guard]:
        """Objects that are distinct now might be one object in a later call."""
        groups: dict[type, list[tuple[Any, Source]]] = defaultdict(list)
        for value, source in self._known.values():
            if not _is_part_of_owner(source):
                groups[type(value)].append((value, source))
        for kind, group in groups.items():
            if not any(id(value) in self._identity_matters for value, _ in group):
                continue
            if issubclass(kind, torch.Tensor):  # there may be thousands, and only a few are compared
                group = [each for each in group if id(each[0]) in self._identity_matters]
            if len(group) > 1 and not all(isinstance(source, Fixed) for _, source in group):
                yield records.distinct([source for _, source in group])


_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    slice: ("start", "stop", "step"),
}


def contents_of(container: Any) -> list[Any]:
    """The items of a container, or the pairs of a mapping, past any method of a subclass."""
    base = kinds.container_base(container)
    if base in kinds.MAPPINGS:
        return [(key, base.get(container, key)) for key in keys_of(container)]
    return list(base.__iter__(container))


def _is_part_of_owner(source: Source) -> bool:
    return source.label.endswith("__dict__") or (
        isinstance(source, Item) and source.key in MODULE_MEMBERS + MODULE_HOOKS
    )
