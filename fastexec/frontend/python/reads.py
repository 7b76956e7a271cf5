"""Turns what a trace reads from outside into guards.

An object is from outside if it has a source. All others were made by the traced code, from guarded values.
"""

import itertools
import operator
import types
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from fastexec.compat.thunder_core import is_jitted_object
from fastexec.compat.torch_tensors import DisableTorchFunction
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds
from fastexec.frontend.python.copies import Copies, contents_of
from fastexec.frontend.python.varying import VaryingNumber
from fastexec.graph.recorder import Recorder
from fastexec.graph.scalars import NUMBER_TYPES, Scalar, concrete
from fastexec.guards import records
from fastexec.guards.records import Guard, keys_of
from fastexec.guards.sources import Attribute, Call, Fixed, Item, Source, item_source, stored_item

MISSING: Any = object()
_MOST_ITEMS = 10_000
#: After a rolled loop, a sequence of this many like items is taken to have one for each trip.
_ITEMS_OF_A_LOOP = 100
#: Something from outside that a trace has relied on: a guard, a tensor that it has reached, or an object's id.
Use = Guard | torch.Tensor | int


class Reads:
    """The guards of one trace, and the source of each object that it has reached from outside."""

    recorder: Recorder

    def __init__(self, varies: Callable[[Source], bool]) -> None:
        self.guards: dict[Hashable, Guard] = {}
        self.copies = Copies()
        self.varies = varies
        self._known: dict[int, tuple[Any, Source]] = {}
        self._numbers: dict[Source, VaryingNumber] = {}
        self._named_reads: dict[tuple[int, str], tuple[Any, Any, list[Use]]] = {}  # each value, as seen, and its uses
        self._class_dicts: dict[type, Any] = {}
        self._guarded_bases: set[type] = set()
        self._read_whole: dict[int, list[Use]] = {}
        self._identity_matters: set[int] = set()
        self._written_keys: dict[int, set[Hashable]] = defaultdict(set)
        self._value_sources: dict[int, list[tuple[Any, Source]]] = defaultdict(list)
        #: What look-ups on classes have found, with the uses to repeat. None once the trace has written to a class.
        self.class_attributes: dict[tuple[type, str], tuple[Any, list[Use]]] | None = {}
        #: The sequences in which appending moved or dropped other items.
        self.shifted: set[int] = set()
        #: The lists that a loop has filled before this trace. Guarding each item would cost more than Python does.
        self.growing: set[int] = set()
        #: Whether the trace starts after a rolled loop, whose results may be anywhere.
        self.follows_rolled_loop = False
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
        #: What each container held before the trace first wrote to it.
        self.originals: dict[int, tuple[Any, list[Any]]] = {}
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

    def is_result_of_loop(self, value: Any) -> bool:
        """Whether it seems to have an item for each trip, so that reading all would need a trace for each count."""
        if not self.follows_rolled_loop or type(value) not in (list, tuple, deque) or len(value) < _ITEMS_OF_A_LOOP:
            return False
        # A model's layers and parameters are as many in each call, and differ in their classes or shapes.
        items = list(itertools.islice(value, 1, _ITEMS_OF_A_LOOP))  # the first may be an initial value
        if all(type(each) is torch.Tensor for each in items):
            with DisableTorchFunction():
                return len({each.shape for each in items}) == 1
        return all(issubclass(type(each), (int, float, tuple, list, dict)) for each in items)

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
        if source.from_arguments and len(value) <= _MOST_ITEMS:
            self._track_object(value, source)
            self.read_whole(value)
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

    def read_key(self, mapping: Any, key: Hashable, label: str | None = None) -> Any:
        """`mapping[key]` as the built-in container stores it, or MISSING."""
        now, key = self.copies.now(mapping), concrete_key(key)
        value = kinds.container_base(now).get(now, key, MISSING)
        if type(key) is not str or id(mapping) in self.originals or id(mapping) not in self._known:
            return self._guard_key(mapping, key, value, label)
        # Most attributes and globals are read many times, and their guards are made by the first.
        earlier = self._named_reads.get((id(mapping), key))
        if earlier is None or earlier[0] is not value:
            start = len(self.uses)
            seen = self._guard_key(mapping, key, value, label)
            self._named_reads[id(mapping), key] = value, seen, self.uses[start:]
            return seen
        self.uses += earlier[2]
        self.unlogged += earlier[1] is not value  # as for a number that varies
        return earlier[1]

    def _guard_key(self, mapping: Any, key: Hashable, value: Any, label: str | None) -> Any:
        source = self.source_of(mapping)
        if source is None:
            self.compared_by_identity(key)
            return value
        key_source = self.use_as_key(mapping, key)
        if self.has_written(mapping, key) or id(mapping) in self._read_whole:
            self.reads_of_writes += id(mapping) in self.originals
            self.uses += self._read_whole.get(id(mapping), ())
            return value
        if kinds.is_tensor(key):
            label = f"{source.label}[{self._known[id(key)][1].label if id(key) in self._known else 'a tensor'}]"
        if value is not MISSING and key_source:
            return self.read(value, Call(stored_item, source, key_source, label=label))
        if value is not MISSING:
            return self.read(value, item_source(mapping, source, key, label), kinds.is_scheduled(mapping, key))
        base = kinds.container_base(mapping)
        if type(mapping) is base and not kinds.is_tensor(key):
            self.add(records.Has(source, False, key))
        else:
            self.add(records.Is(Call(base.__contains__, source, key_source or Fixed(key, label or repr(key))), False))
        return value

    def read_membership(self, members: Any, item: Any) -> bool | None:
        """Whether a set from outside has a name or an atom, with a guard on just that. None for any other question."""
        base, source = kinds.container_base(members), self.source_of(members)
        is_plain = type(item) is str or (kinds.is_atom(item) and type(item).__hash__ is object.__hash__)
        if base not in (set, frozenset) or source is None or id(members) in self.originals or not is_plain:
            return None
        question = Call(base.__contains__, source, Fixed(item), label=f"'{item!r:.60} in {source.label}'")
        self.add(records.Is(question, answer := base.__contains__(members, item)))
        return bool(answer)

    def _appended(self, container: Any) -> int | None:
        """How many items the trace has added at the end of a container, or None if it made other changes."""
        if id(container) not in self.originals:
            return 0
        self.reads_of_writes += 1
        base = kinds.container_base(container)
        if base not in kinds.SEQUENCES or id(container) in self._read_whole or id(container) in self.shifted:
            return None
        return len(self.copies.now(container)) - len(self._contents(container))

    def read_length(self, container: Any) -> Any:
        """A list that grows from call to call has a VaryingNumber for its length."""
        base, source = kinds.container_base(container), self.source_of(container)
        now = self.copies.now(container)
        length = kinds.container_base(now).__len__(now)
        if source is None:
            return length
        appended = self._appended(container)
        if appended is None:
            self.read_whole(container)
            return length
        before = self.read(length - appended, Call(base.__len__, source, label=f"len({source.label})"))
        return before + appended if appended else before

    def read_truth(self, container: Any) -> bool:
        """For a container of a built-in class."""
        source, appended = self.source_of(container), self._appended(container)
        if appended is None:
            self.read_whole(container)
        elif source is not None and not appended:
            self.add(records.Is(Call(bool, source), True) if container else records.Length(source, 0))
        return bool(self.copies.now(container))

    def read_index(self, sequence: Any, index: int) -> Any:
        source, get = self.source_of(sequence), kinds.container_base(sequence).__getitem__
        appended, now = None if source is None else self._appended(sequence), self.copies.now(sequence)
        if source is None or appended is None or (appended and index >= 0):
            self.read_whole(sequence)
            return get(now, index)
        if -appended <= index < 0:
            return get(now, index)
        try:
            value = get(now, index)
        except IndexError:
            concrete(self.read_length(sequence))
            raise
        written = self._written_keys.get(id(sequence))
        if written and index % len(now) in written:
            return value
        return self.read(value, item_source(sequence, source, index + appended))

    def holds_floats(self, value: Any) -> bool:
        """Whether it is a list from outside whose items are best read one by one, so that they can vary."""
        is_from_outside = type(value) is list and id(value) in self._known
        return is_from_outside and any(isinstance(each, float) for each in self.copies.now(value))

    def read_slice(self, items: list[Any], part: slice) -> list[Any]:
        start, stop, step = map(concrete, (part.start, part.stop, part.step))
        length = self.read_length(items)
        is_tail = type(start) is int and start < 0 and stop is step is None and length >= -start  # of any length
        places = range(start, 0) if is_tail else range(concrete(length))[start:stop:step]
        return [self.read_index(items, at) for at in places]

    def _contents(self, container: Any) -> list[Any]:
        return self.originals[id(container)][1] if id(container) in self.originals else contents_of(container)

    def read_whole(self, container: Any) -> None:
        """Guard which items `container` holds, though not what they hold in turn."""
        base, known = kinds.container_base(container), self._known.get(id(container))
        self.reads_of_writes += id(container) in self.originals
        if base is None or known is None:
            return
        if id(container) in self._read_whole:
            self.uses += self._read_whole[id(container)]
            return
        start, self._read_whole[id(container)] = len(self.uses), []
        self.read_outline(container)
        contents = self._contents(container) if base in (*kinds.SEQUENCES, *kinds.MAPPINGS) else []
        for key, item in enumerate(contents) if base in kinds.SEQUENCES else contents:
            self.track(item, item_source(container, known[1], key))
        self._read_whole[id(container)] = self.uses[start:]

    def read_unchanged(self, container: Any) -> None:
        """`read_whole`, for code that is given the real container, and so does not see what the trace has written."""
        if id(container) in self.originals:
            raise Untraceable(f"built-in code reads a {type(container).__name__} that the function has changed")
        self.read_whole(container)

    def up_to_date(self, value: Any, enclosing: tuple[int, ...] = ()) -> Any:
        """`value` with copies in the place of the containers that the trace has changed, also inside others."""
        kind = type(value)
        if not self.originals or kind not in kinds.CONTAINERS or id(value) in enclosing:
            return value
        now = self.copies.now(value) if id(value) in self.originals else value
        if kind in (list, tuple, dict):
            items = list(now.values() if kind is dict else now)
            fresh = [self.up_to_date(each, (*enclosing, id(value))) for each in items]
            if not all(map(operator.is_, fresh, items)):
                now = kind(zip(now, fresh, strict=True) if kind is dict else fresh)
        if now is not value:
            self.read_whole(value)
        return now

    def read_outline(self, container: Any) -> None:
        """Guard the length that a sequence had, or the keys that a mapping or set had, before any write."""
        if id(container) in self.growing or (id(container) in self._known and self.is_result_of_loop(container)):
            raise Untraceable(f"it reads all of {self.source_of(container)}, which a loop has filled")
        base, source = kinds.container_base(container), self.source_of(container)
        if source is None:
            return
        contents, is_exact = self._contents(container), type(container) is base
        if len(contents) > _MOST_ITEMS:
            raise Untraceable(f"it reads all {len(contents)} items of {source.label}", "pass them as a tensor")
        if is_exact and (base in kinds.SEQUENCES or not contents):
            self.add(records.Length(source, len(contents)))
        elif base in kinds.SEQUENCES:
            self.add(records.Equals(Call(base.__len__, source, label=f"len({source.label})"), len(contents)))
        else:
            keys = tuple(key for key, _ in contents) if base in kinds.MAPPINGS else tuple(contents)
            if not all(map(kinds.is_constant, keys)):
                raise Untraceable(f"it reads {source.label}, whose keys are mutable objects")
            getter = tuple if is_exact else keys_of
            self.add(records.Equals(Call(getter, source, label=f"the keys of {source.label}"), keys))

    def read_deep(self, value: Any, compare: bool = False) -> list[Any]:
        """Guard all that code written in C could learn from `value`, and return the innermost items.

        With `compare`, their identities count too. That code must be given what `up_to_date` makes of `value`.
        """
        innermost, pending, seen = [], [value], {}
        while pending:
            each = pending.pop()
            if id(each) in seen:
                continue
            seen[id(each)] = each
            if kinds.container_base(each):
                self.read_unchanged(each)
                pending += reversed(contents_of(each))
            elif type(each) is slice:
                pending += (each.start, each.stop, each.step)
            elif issubclass(type(each), kinds.VIEWS) and id(each) not in self._known:
                pending += each
            else:
                innermost.append(each)
                if compare:
                    self.compared_by_identity(each)
        return innermost

    def has_written(self, container: Any, key: Hashable) -> bool:
        return key in self._written_keys.get(id(container), ())

    def is_read_whole(self, container: Any) -> bool:
        return id(container) in self._read_whole

    def before_write(self, container: Any, key: Hashable = MISSING) -> Any:
        """Returns the copy that is to be written to."""
        copy = self.copies.own(container)
        if id(container) not in self.originals:
            self.originals[id(container)] = container, contents_of(copy)
            self.compared_by_identity(container)
        if key is not MISSING:
            self._written_keys[id(container)].add(key)
        return copy

    def before_write_at(self, sequence: Any, index: int) -> Any:
        """`before_write`, with a guard that `index` names the same item in each call."""
        length = concrete(self.read_length(sequence))
        return self.before_write(sequence, index % length if -length <= index < length else MISSING)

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


def concrete_key(key: Any) -> Any:
    return tuple(map(concrete_key, key)) if type(key) is tuple else concrete(key)
