"""What a trace writes to objects from outside: undone when the trace ends, and replayed by each call."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from fastexec.frontend.python import kinds
from fastexec.frontend.python.reads import MISSING, Reads, concrete_key, contents_of
from fastexec.graph.scalars import NUMBER_TYPES, example_of
from fastexec.guards.records import Equals
from fastexec.guards.sources import Attribute, Source, item_source
from fastexec.state import Invocation


class Writes:
    """The journal of one trace. Its undoing is as narrow as it can be, since other threads may write too."""

    def __init__(self, reads: Reads) -> None:
        self.effects: list[Invocation] = []
        self._reads = reads
        self._undo: list[Callable[[], Any]] = []
        self._rearranged: set[int] = set()  # the ids of the sequences and sets that are restored whole

    def change(self, method: Callable[..., Any], container: Any, *args: Any) -> Any:
        """Call a mutating method of a built-in sequence or set, or one that reorders a dict."""
        if self._reads.source_of(container) is None:
            return method(container, *args)
        self._reads.before_write(container)
        if kinds.container_base(container) not in kinds.MAPPINGS and id(container) not in self._rearranged:
            self._rearranged.add(id(container))
            self._undo.append(_restorer(container, contents_of(container)))
        return self._apply(method, container, *args)

    def _apply(self, method: Callable[..., Any], container: Any, *args: Any) -> Any:
        result = method(container, *args)
        self.effects.append((method, (container, *args)))
        return result

    def append(self, method: Callable[..., Any], sequence: Any, args: tuple[Any, ...]) -> Any:
        """Call a method that adds an item, or a list of items, at the end of a sequence."""
        if self._reads.source_of(sequence) is None:
            return method(sequence, *args)
        self._reads.before_write(sequence)
        result = self._apply(method, sequence, *args)
        self._undo_unless_restored(_take_back, sequence, args if method.__name__ == "append" else args[0])
        return result

    def set_index(self, method: Callable[..., Any], sequence: Any, index: int, value: Any) -> None:
        """Replace one item of a sequence from outside."""
        place = self._reads.before_write_at(sequence, index)
        before = kinds.container_base(sequence).__getitem__(sequence, index) if place is not None else None
        self._apply(method, sequence, index, value)
        self._undo_unless_restored(method, sequence, place, before)

    def _undo_unless_restored(self, undo: Callable[..., Any], sequence: Any, *args: Any) -> None:
        if id(sequence) not in self._rearranged:
            self._undo.append(functools.partial(undo, sequence, *args))

    def set_key(self, mapping: Any, key: Hashable, value: Any = MISSING) -> None:
        """Store `value`, or delete the key if it is MISSING."""
        base, key = OrderedDict if isinstance(mapping, OrderedDict) else dict, concrete_key(key)
        step: Invocation = (
            (base.__delitem__, (mapping, key)) if value is MISSING else (base.__setitem__, (mapping, key, value))
        )
        if self._reads.source_of(mapping) is not None:
            self._reads.pin(key)
            self._reads.before_write(mapping, key)
            self.effects.append(step)
            before = base.get(mapping, key, MISSING)
            if value is MISSING:  # only this keeps the order of the keys
                self._undo.append(_restorer(mapping, contents_of(mapping)))
            else:
                self._undo.append(
                    lambda: base.pop(mapping, key) if before is MISSING else base.__setitem__(mapping, key, before)
                )
        else:
            self._reads.compared_by_identity(key)
        step[0](*step[1])

    def reorder(self, method: Callable[..., Any], mapping: Any, *args: Any) -> Any:
        if self._reads.source_of(mapping) is not None:
            self._reads.read_whole(mapping)
            self._undo.append(_restorer(mapping, contents_of(mapping)))
        return self.change(method, mapping, *args)

    def replay(self, step: Invocation, undo: Callable[[], Any] | None = None) -> None:
        self.effects.append(step)
        if undo is not None:
            self._undo.append(undo)

    @property
    def has_python_writes(self) -> bool:
        """Whether it has written to anything but the attributes of tensors."""
        return any(args and not isinstance(args[0], (torch.Tensor, str)) for _, args in self.effects)

    @property
    def rearranges_a_list(self) -> bool:
        """Whether it changes a list from outside in any other way than at its end."""
        names = (getattr(call, "__name__", "") for call, args in self.effects if args and isinstance(args[0], list))
        return any(name not in ("append", "extend") for name in names)

    def written_numbers(self) -> dict[Source, Any]:
        """The places in objects from outside at which the trace has stored a number, each with the last such."""
        found: dict[Source, Any] = {}
        for function, args in self.effects:
            name, owner = getattr(function, "__name__", ""), args and self._reads.source_of(args[0])
            if not owner or type(number := example_of(args[-1])) not in NUMBER_TYPES:
                continue
            if name == "__set__":
                found[Attribute(owner, function.__self__.__name__)] = number  # type: ignore[attr-defined]
            elif name == "__setitem__" and type(args[1]) in (str, int):
                found[item_source(args[0], owner, args[1], label="item")] = number
        return found

    def counters(self) -> Iterator[Source]:
        """The places of the numbers that the trace is guarded on, and replaces by others."""
        for place, number in self.written_numbers().items():
            guard = self._reads.guards.get((Equals, place))
            if guard is not None and type(guard.expected) in NUMBER_TYPES and guard.expected != number:
                yield guard.source

    def on_exit(self, undo: Callable[[], Any]) -> None:
        self._undo.append(undo)

    def roll_back(self) -> None:
        while self._undo:
            self._undo.pop()()


def _take_back(sequence: Any, appended: Sequence[Any]) -> None:
    """Remove these very items from near the end. What other threads have appended meanwhile stays."""
    base = kinds.container_base(sequence)
    for item in reversed(appended):
        places = range(base.__len__(sequence) - 1, -1, -1)
        if (place := next((at for at in places if base.__getitem__(sequence, at) is item), None)) is not None:
            base.__delitem__(sequence, place)


def _restorer(container: Any, contents: list[Any]) -> Callable[[], None]:
    base = kinds.container_base(container)

    def restore() -> None:
        base.clear(container)
        if base in kinds.MAPPINGS:
            for key, value in contents:
                base.__setitem__(container, key, value)
        else:
            (base.update if base is set else base.extend)(container, contents)

    return restore
