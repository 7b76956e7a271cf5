"""Turns what a trace reads in lists, dicts and sets from outside into guards, each on no more than it has seen."""

import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat.torch_tensors import DisableTorchFunction
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds
from fastexec.frontend.python.copies import Copies, contents_of
from fastexec.graph.scalars import concrete
from fastexec.guards import records
from fastexec.guards.records import keys_of
from fastexec.guards.sources import Call, Fixed, Source, item_source, stored_item

if TYPE_CHECKING:
    from fastexec.frontend.python.reads import Reads, Use

MISSING: Any = object()
MOST_ITEMS = 10_000
#: After a rolled loop, a sequence of this many like items is taken to have one for each trip.
_ITEMS_OF_A_LOOP = 100


def filled_by_a_loop(source: Source | None) -> Untraceable:
    return Untraceable(f"it reads all of {source}, which a loop has filled")


class Contents:
    """What the containers from outside hold for one trace, with its own writes to them. Its Reads own this."""

    def __init__(self, reads: "Reads") -> None:
        self._reads = reads
        self.copies = Copies()
        self._named_reads: dict[tuple[int, str], tuple[Any, Any, list[Use]]] = {}  # each value, as seen, and its uses
        self._read_whole: dict[int, list[Use]] = {}
        self._written_keys: dict[int, set[Hashable]] = defaultdict(set)
        #: The sequences in which appending moved or dropped other items.
        self.shifted: set[int] = set()
        #: The lists that a loop has filled before this trace. Guarding each item would cost more than Python does.
        self.growing: set[int] = set()
        #: Whether the trace starts after a rolled loop, whose results may be anywhere.
        self.follows_rolled_loop = False
        #: What each container held before the trace first wrote to it.
        self.originals: dict[int, tuple[Any, list[Any]]] = {}

    def read_key(self, mapping: Any, key: Hashable, label: str | None = None) -> Any:
        """`mapping[key]` as the built-in container stores it, or MISSING."""
        now, key = self.copies.now(mapping), concrete_key(key)
        value = kinds.container_base(now).get(now, key, MISSING)
        if type(key) is not str or id(mapping) in self.originals or self._reads.known_source(mapping) is None:
            return self._guard_key(mapping, key, value, label)
        # Most attributes and globals are read many times, and their guards are made by the first.
        earlier = self._named_reads.get((id(mapping), key))
        if earlier is None or earlier[0] is not value:
            start = len(self._reads.uses)
            seen = self._guard_key(mapping, key, value, label)
            self._named_reads[id(mapping), key] = value, seen, self._reads.uses[start:]
            return seen
        self._reads.uses += earlier[2]
        self._reads.unlogged += earlier[1] is not value  # as for a number that varies
        return earlier[1]

    def _guard_key(self, mapping: Any, key: Hashable, value: Any, label: str | None) -> Any:
        source = self._reads.source_of(mapping)
        if source is None:
            self._reads.compared_by_identity(key)
            return value
        key_source = self._reads.use_as_key(mapping, key)
        if self.has_written(mapping, key) or id(mapping) in self._read_whole:
            self._reads.reads_of_writes += id(mapping) in self.originals
            self._reads.uses += self._read_whole.get(id(mapping), ())
            return value
        if kinds.is_tensor(key):
            label = f"{source.label}[{known.label if (known := self._reads.known_source(key)) else 'a tensor'}]"
        if value is not MISSING and key_source:
            return self._reads.read(value, Call(stored_item, source, key_source, label=label))
        if value is not MISSING:
            return self._reads.read(value, item_source(mapping, source, key, label), kinds.is_scheduled(mapping, key))
        base = kinds.container_base(mapping)
        if type(mapping) is base and not kinds.is_tensor(key):
            self._reads.add(records.Has(source, False, key))
        else:
            self._reads.add(
                records.Is(Call(base.__contains__, source, key_source or Fixed(key, label or repr(key))), False)
            )
        return value

    def read_membership(self, members: Any, item: Any) -> bool | None:
        """Whether a set from outside has a name or an atom, with a guard on just that. None for any other question."""
        base, source = kinds.container_base(members), self._reads.source_of(members)
        is_plain = type(item) is str or (kinds.is_atom(item) and type(item).__hash__ is object.__hash__)
        if base not in (set, frozenset) or source is None or id(members) in self.originals or not is_plain:
            return None
        question = Call(base.__contains__, source, Fixed(item), label=f"'{item!r:.60} in {source.label}'")
        self._reads.add(records.Is(question, answer := base.__contains__(members, item)))
        return bool(answer)

    def _appended(self, container: Any) -> int | None:
        """How many items the trace has added at the end of a container, or None if it made other changes."""
        if id(container) not in self.originals:
            return 0
        self._reads.reads_of_writes += 1
        base = kinds.container_base(container)
        if base not in kinds.SEQUENCES or id(container) in self._read_whole or id(container) in self.shifted:
            return None
        return len(self.copies.now(container)) - len(self._before_writes(container))

    def read_length(self, container: Any) -> Any:
        """A list that grows from call to call has a VaryingNumber for its length."""
        base, source = kinds.container_base(container), self._reads.source_of(container)
        now = self.copies.now(container)
        length = kinds.container_base(now).__len__(now)
        if source is None:
            return length
        appended = self._appended(container)
        if appended is None:
            self.read_whole(container)
            return length
        before = self._reads.read(length - appended, Call(base.__len__, source, label=f"len({source.label})"))
        return before + appended if appended else before

    def read_truth(self, container: Any) -> bool:
        """For a container of a built-in class."""
        source, appended = self._reads.source_of(container), self._appended(container)
        if appended is None:
            self.read_whole(container)
        elif source is not None and not appended:
            self._reads.add(records.Is(Call(bool, source), True) if container else records.Length(source, 0))
        return bool(self.copies.now(container))

    def read_index(self, sequence: Any, index: int) -> Any:
        source, get = self._reads.source_of(sequence), kinds.container_base(sequence).__getitem__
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
        return self._reads.read(value, item_source(sequence, source, index + appended))

    def holds_floats(self, value: Any) -> bool:
        """Whether it is a list from outside whose items are best read one by one, so that they can vary."""
        is_from_outside = type(value) is list and self._reads.known_source(value) is not None
        return is_from_outside and any(isinstance(each, float) for each in self.copies.now(value))

    def read_slice(self, items: list[Any], part: slice) -> list[Any]:
        start, stop, step = map(concrete, (part.start, part.stop, part.step))
        length = self.read_length(items)
        is_tail = type(start) is int and start < 0 and stop is step is None and length >= -start  # of any length
        places = range(start, 0) if is_tail else range(concrete(length))[start:stop:step]
        return [self.read_index(items, at) for at in places]

    def _before_writes(self, container: Any) -> list[Any]:
        return self.originals[id(container)][1] if id(container) in self.originals else contents_of(container)

    def read_whole(self, container: Any) -> None:
        """Guard which items `container` holds, though not what they hold in turn."""
        base, known = kinds.container_base(container), self._reads.known_source(container)
        self._reads.reads_of_writes += id(container) in self.originals
        if base is None or known is None:
            return
        if id(container) in self._read_whole:
            self._reads.uses += self._read_whole[id(container)]
            return
        start, self._read_whole[id(container)] = len(self._reads.uses), []
        self.read_outline(container)
        contents = self._before_writes(container) if base in (*kinds.SEQUENCES, *kinds.MAPPINGS) else []
        for key, item in enumerate(contents) if base in kinds.SEQUENCES else contents:
            self._reads.track(item, item_source(container, known, key))
        self._read_whole[id(container)] = self._reads.uses[start:]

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
        if id(container) in self.growing or (
            self._reads.known_source(container) is not None and self.is_result_of_loop(container)
        ):
            raise filled_by_a_loop(self._reads.source_of(container))
        base, source = kinds.container_base(container), self._reads.source_of(container)
        if source is None:
            return
        contents, is_exact = self._before_writes(container), type(container) is base
        if len(contents) > MOST_ITEMS:
            raise Untraceable(f"it reads all {len(contents)} items of {source.label}", "pass them as a tensor")
        if is_exact and (base in kinds.SEQUENCES or not contents):
            self._reads.add(records.Length(source, len(contents)))
        elif base in kinds.SEQUENCES:
            self._reads.add(records.Equals(Call(base.__len__, source, label=f"len({source.label})"), len(contents)))
        else:
            keys = tuple(key for key, _ in contents) if base in kinds.MAPPINGS else tuple(contents)
            if not all(map(kinds.is_constant, keys)):
                raise Untraceable(f"it reads {source.label}, whose keys are mutable objects")
            getter = tuple if is_exact else keys_of
            self._reads.add(records.Equals(Call(getter, source, label=f"the keys of {source.label}"), keys))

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
            elif issubclass(type(each), kinds.VIEWS) and self._reads.known_source(each) is None:
                pending += each
            else:
                innermost.append(each)
                if compare:
                    self._reads.compared_by_identity(each)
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
            self._reads.compared_by_identity(container)
        if key is not MISSING:
            self._written_keys[id(container)].add(key)
        return copy

    def before_write_at(self, sequence: Any, index: int) -> Any:
        """`before_write`, with a guard that `index` names the same item in each call."""
        length = concrete(self.read_length(sequence))
        return self.before_write(sequence, index % length if -length <= index < length else MISSING)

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


def concrete_key(key: Any) -> Any:
    return tuple(map(concrete_key, key)) if type(key) is tuple else concrete(key)
