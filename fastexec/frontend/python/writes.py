"""What a trace writes to objects from outside: made on copies while it is traced, and replayed by each call."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from fastexec.frontend.python import kinds
from fastexec.frontend.python.contents import MISSING, concrete_key
from fastexec.frontend.python.copies import contents_of
from fastexec.frontend.python.reads import Reads
from fastexec.graph.scalars import NUMBER_TYPES, example_of
from fastexec.guards.records import Equals
from fastexec.guards.sources import Attribute, Source, item_source
from fastexec.state import Invocation

_STORES = (dict.__setitem__, OrderedDict.__setitem__)


class Writes:
    """The journal of one trace. Objects that the trace has made are simply written to."""

    def __init__(self, reads: Reads) -> None:
        self.effects: list[Invocation] = []
        self._reads = reads
        self._at_the_end: list[Callable[[], Any]] = []

    def change(self, method: Callable[..., Any], container: Any, *args: Any) -> Any:
        """Call a mutating method of a built-in sequence or set, or one that reorders a dict."""
        if self._reads.source_of(container) is None:
            return method(container, *args)
        copy = self._reads.contents.before_write(container)
        result = method(copy, *args)
        self.effects.append((method, (container, *args)))
        return container if result is copy else result

    def set_index(self, method: Callable[..., Any], sequence: Any, index: int, value: Any) -> None:
        """Replace one item of a sequence from outside."""
        method(self._reads.contents.before_write_at(sequence, index), index, value)
        self.effects.append((method, (sequence, index, value)))

    def set_key(self, mapping: Any, key: Hashable, value: Any = MISSING) -> None:
        """Store `value`, or delete the key if it is MISSING."""
        base, key = OrderedDict if isinstance(mapping, OrderedDict) else dict, concrete_key(key)
        method: Any = base.__delitem__ if value is MISSING else base.__setitem__
        args = (key,) if value is MISSING else (key, value)
        if self._reads.source_of(mapping) is None:
            self._reads.compared_by_identity(key)
            method(mapping, *args)
            return
        self._reads.use_as_key(mapping, key)
        method(self._reads.contents.before_write(mapping, key), *args)
        self.effects.append((method, (mapping, *args)))

    def reorder(self, method: Callable[..., Any], mapping: Any, *args: Any) -> Any:
        self._reads.contents.read_whole(mapping)
        return self.change(method, mapping, *args)

    def replay(self, step: Invocation) -> None:
        self.effects.append(step)

    def lasting_effects(self) -> dict[int, Invocation]:
        """The effects that leave a mark, by their places among all.

        What is pushed and popped again, or overwritten, need not be made by each call, nor the tensors in it.
        """
        owners = {id(args[0]): args[0] for _, args in self.effects if args}
        unchanged = {key for key, owner in owners.items() if self._is_as_it_was(owner)}
        rearranged = {id(args[0]) for function, args in self.effects if args and function not in _STORES}
        lasting, first_stores = dict[int, Invocation](), dict[Hashable, int]()
        for at, (function, args) in enumerate(self.effects):
            if function in _STORES and id(args[0]) not in rearranged and type(args[1]) is str:
                at = first_stores.setdefault((id(args[0]), args[1]), at)  # which decides the order of the keys
            if not args or id(args[0]) not in unchanged:
                lasting[at] = function, args
        return lasting

    def _is_as_it_was(self, container: Any) -> bool:
        """Whether the writes to a container are sure to cancel out in each call."""
        reads = self._reads
        if not (reads.contents.is_read_whole(container) and id(container) in reads.contents.originals):
            return False
        before, now = reads.contents.originals[id(container)][1], contents_of(reads.contents.copies.now(container))
        if kinds.container_base(container) in kinds.MAPPINGS:
            before, now = ([part for pair in pairs for part in pair] for pairs in (before, now))
        return len(before) == len(now) and all(map(operator.is_, before, now))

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

    def on_exit(self, clean_up: Callable[[], Any]) -> None:
        self._at_the_end.append(clean_up)

    def close(self) -> None:
        while self._at_the_end:
            self._at_the_end.pop()()
