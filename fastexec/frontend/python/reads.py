"""Turns what a trace reads from outside into guards.

An object is from outside if it has a source. All others were made by the traced code, from guarded values.
"""

import operator
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from fastexec.compat.thunder_core import is_jitted_object
from fastexec.frontend.python import kinds
from fastexec.frontend.python.contents import MOST_ITEMS, Contents
from fastexec.frontend.python.varying import VaryingNumber
from fastexec.graph.recorder import Recorder
from fastexec.graph.scalars import NUMBER_TYPES, Scalar
from fastexec.guards import records
from fastexec.guards.records import Guard
from fastexec.guards.sources import Attribute, Fixed, Item, Source

#: Something from outside that a trace has relied on: a guard, a tensor that it has reached, or an object's id.
Use = Guard | torch.Tensor | int


class Reads:
    """The guards of one trace, and the source of each object that it has reached from outside."""

    recorder: Recorder

    def __init__(self, varies: Callable[[Source], bool]) -> None:
        self.guards: dict[Hashable, Guard] = {}
        self.contents = Contents(self)
        self.varies = varies
        self._known: dict[int, tuple[Any, Source]] = {}
        self._numbers: dict[Source, VaryingNumber] = {}
        self._class_dicts: dict[type, Any] = {}
        self._guarded_bases: set[type] = set()
        self._identity_matters: set[int] = set()
        self._value_sources: dict[int, list[tuple[Any, Source]]] = defaultdict(list)
        #: What look-ups on classes have found, with the uses to repeat. None once the trace has written to a class.
        self.class_attributes: dict[tuple[type, str], tuple[Any, list[Use]]] | None = {}
        #: Whether a tensor that is a dict's key may be another in the next call, as with a new optimizer in each.
        self.tensor_keys_vary = False
        #: How often the trace has read what it wrote itself to an object from outside.
        self.reads_of_writes = 0
        #: For a trace that ends before its first operation: tells the guards on values that it can do without.
        self.only_passes_on: Callable[[Guard], bool] | None = None
        #: The values that the trace has replaced in slots and cells of objects from outside.
        self.overwritten_in_slots: list[Any] = []
        #: Where the tensor subclasses are whose shapes have a guard.
        self.guarded_wrappers: set[Source] = set()
        #: For layers.py: each use in turn, even if its guard was there already.
        self.uses: list[Use] = []
        #: How often the trace has relied on something that `uses` cannot show.
        self.unlogged = 0

    def add(self, guard: Guard) -> None:
        self.uses.append(self.guards.setdefault(guard.question, guard))

    def source_of(self, value: Any) -> Source | None:
        if (known := self._known.get(id(value))) is not None:
            self.uses.append(id(value))
            return known[1]
        return self.adopt(value, value.__name__) if issubclass(type(value), (type, types.ModuleType)) else None

    def known_source(self, value: Any) -> Source | None:
        """Unlike `source_of`, this does not count as a use."""
        known = self._known.get(id(value))
        return known[1] if known else None

    def is_known_as(self, value: Any, source: Source) -> bool:
        return id(value) in self._known and self._known[id(value)][1] == source

    def adopt(self, value: Any, label: str) -> Source:
        """Note that the trace reached this very object, by a path that needs no guard."""
        if id(value) not in self._known:
            self._known[id(value)] = value, Fixed(value, label)
        source = self._known[id(value)][1]
        if type(source) is not Fixed:
            self.add(records.Is(source, value))
        return source

    def register(self, value: Any, source: Source) -> None:
        """Give `value` a source. If it has one, both must lead to the same object."""
        first = self._known.setdefault(id(value), (value, source))[1]
        if first != source:
            self.add(records.Same(source, first))

    def varying(self, source: Source, example: Any, steps: int = 0) -> VaryingNumber:
        self.unlogged += 1
        if source not in self._numbers:
            self._numbers[source] = VaryingNumber(self, source, example, steps)
        return self._numbers[source]

    def read(self, value: Any, source: Source, will_vary: bool = False) -> Any:
        """Guard `value`, and return what the traced code is to see of it."""
        if type(value) in NUMBER_TYPES and (will_vary or self.varies(source)):
            return self.varying(source, value)
        if self.only_passes_on and kinds.is_value(value) and self.only_passes_on(records.Equals(source, value)):
            return self.stand_in(source)
        if type(value) is not tuple:
            self.track(value, source)
            return value
        self._guard_tuple(value, source)
        items = tuple(self.read(item, Item(source, index), will_vary) for index, item in enumerate(value))
        return value if all(map(operator.is_, items, value)) else items

    def stand_in(self, source: Source) -> object:
        """Takes the place of a value that has no guard. The trace may pass it on, but not look at it."""
        self.unlogged += 1
        self.register(stand_in := object(), source)
        return stand_in

    def _guard_tuple(self, value: tuple[Any, ...], source: Source) -> None:
        self.add(records.TypeIs(source, tuple))
        self.add(records.Length(source, len(value)))
        self._value_sources[id(value)].append((value, source))

    def track(self, value: Any, source: Source) -> None:
        kind = type(value)
        # A lambda that is passed in is a new object on each call, and is known by its code instead.
        by_identity = kind is types.FunctionType and not (source.from_arguments and "<" in value.__code__.co_qualname)
        if by_identity or kinds.is_atom(value) or is_jitted_object(value):
            self.add(records.Is(source, value))
            self.adopt(value, source.label)
        elif kinds.is_value(value):
            self.add(records.Equals(source, value))
            self._value_sources[id(value)].append((value, source))
        elif kind is tuple:
            self._guard_tuple(value, source)
            for index, item in enumerate(value):
                self.track(item, Item(source, index))
        elif kind is frozenset and kinds.is_constant(value):
            self._track_frozenset(value, source)
        else:
            self._track_object(value, source)

    def _track_frozenset(self, value: frozenset[Any], source: Source) -> None:
        """It counts as a constant from here on, so its members are guarded now. An argument may be new each time."""
        if source.from_arguments and len(value) <= MOST_ITEMS:
            self._track_object(value, source)
            self.contents.read_whole(value)
        else:
            self.add(records.Is(source, value))
            self.adopt(value, source.label)

    def _track_object(self, value: Any, source: Source) -> None:
        kind, is_new = type(value), id(value) not in self._known
        if is_new:
            self.add(records.TypeIs(source, kind))
        elif on_type := self.guards.get((records.TypeIs, self._known[id(value)][1])):
            self.uses.append(on_type)
        self.register(value, source)
        for name in kinds.PARTS.get(kind, ()):
            if is_new:
                self.track(getattr(value, name), Attribute(source, name))
            self.unlogged += not is_new
        if kinds.is_tensor(value):
            self.uses.append(value)

    def pin(self, value: Any) -> None:
        """The trace depends on which object `value` is."""
        if type(value) is tuple:
            for item in value:
                self.pin(item)
        elif isinstance(value, Scalar):
            value.concrete()
        elif id(value) in self._known:
            self.adopt(value, "object")

    def use_as_key(self, mapping: Any, key: Hashable) -> Source | None:
        """Returns the key's source if each call is to fetch it from there. Any other key is pinned."""
        source = self.source_of(key) if self.tensor_keys_vary and kinds.is_tensor(key) else None
        if source is None or type(source) is Fixed or not issubclass(type(mapping), dict):
            self.pin(key)
            return None
        self.compared_by_identity(key)
        return source

    def pin_value(self, value: Any) -> None:
        """The trace depends on which of several equal numbers, strings or tuples `value` is."""
        self.unlogged += 1
        for _, source in self._value_sources.get(id(value), ()):
            self.add(records.Is(source, value))
            cause = f"it asks whether {source.label} is the very same object as an equal value"
            self.add(records.OnlyInThisProcess(Fixed(None, cause), None))

    def source_of_tuple(self, value: tuple[Any, ...]) -> Source | None:
        found = self._value_sources.get(id(value))
        return found[0][1] if found and len({source for _, source in found}) == 1 else None

    def compared_by_identity(self, value: Any) -> None:
        """The trace depends on `value` being none of the other objects from outside."""
        if type(value) is tuple:
            for item in value:
                self.compared_by_identity(item)
        elif id(value) in self._known and not kinds.is_atom(value):
            self._identity_matters.add(id(value))
            self.unlogged += 1

    def mro_of(self, cls: type) -> tuple[type, ...]:
        """The class and its bases, which an assignment to any `__bases__` among them would change."""
        if kinds.can_change(cls) and cls not in self._guarded_bases:
            self._guarded_bases.add(cls)
            self.add(records.Is(Attribute(Fixed(cls, cls.__name__), "__mro__"), cls.__mro__))
        return cls.__mro__

    def class_dict(self, cls: type) -> Any:
        if cls not in self._class_dicts:
            self._class_dicts[cls] = vars(cls)
            if kinds.is_assignable(cls):
                view = self._class_dicts[cls]
                self.register(view, Fixed(view, f"{cls.__name__}.__dict__", view_of=cls))
        return self._class_dicts[cls]

    def distinctness(self) -> Iterator[Guard]:
        """Objects that are distinct now might be one object in a later call."""
        groups: dict[type, list[tuple[Any, Source]]] = defaultdict(list)
        for value, source in self._known.values():
            groups[type(value)].append((value, source))
        for kind, group in groups.items():
            if not any(id(value) in self._identity_matters for value, _ in group):
                continue
            if issubclass(kind, torch.Tensor):  # there may be thousands, and only a few are compared
                group = [each for each in group if id(each[0]) in self._identity_matters]
            if len(group) > 1 and not all(isinstance(source, Fixed) for _, source in group):
                yield records.distinct([source for _, source in group])
