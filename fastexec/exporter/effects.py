"""What the traces leave behind in Python: their results, and the attributes that they set.

An attribute that one call sets and the next one reads is state. The program keeps it by copying the new tensor over the
old. An attribute that no trace reads does not matter to the program, so setting it is dropped.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fastexec.errors import ExportError
from fastexec.exporter.tracing import Trace, refusal
from fastexec.frontend.python.call import Location
from fastexec.frontend.python.standard_library import is_warning
from fastexec.graph.values import Value
from fastexec.guards import records
from fastexec.guards.epilogue import Action, Operand, Output
from fastexec.guards.sources import BROKEN_PATH, Attribute, Call, Fixed, Item, Source
from fastexec.standalone.structures import CONSTANTS

#: The id of an object, and one of its keys or attributes.
Place = tuple[int, Hashable]
_MISSING, _ANY_KEY = object(), object()
#: The functions in guards that see nothing of what a container holds.
_BLIND = (type, id, len, records.all_distinct)


class Update(NamedTuple):
    """The tensor `old` is replaced, for the next call, by a value of the graph or by another tensor."""

    name: str
    old: torch.Tensor
    new: Value | torch.Tensor
    location: Location


class Reads:
    """The places in Python's objects that any trace has read."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.found: set[Place] = set()
        self.missed: set[Place] = set()  # looked for, and not there
        self.holders: dict[int, set[Place]] = defaultdict(set)  # by the id of what is there
        self._whole: set[int] = set()  # the ids of the containers whose content is read all at once
        for trace in traces:
            self._add(trace)

    def _add(self, trace: Trace) -> None:
        sources, fetch = [*trace.traced.inputs, *trace.traced.epilogue.sources()], trace.fetch
        for guard in trace.guards:
            sources += [guard.source, guard.expected] if type(guard) is records.Same else [guard.source]
            if type(guard) is records.Has:
                self.missed.add((id(fetch(guard.source)), guard.key))
            elif type(guard) is records.Length:
                self.missed.add((id(fetch(guard.source)), _ANY_KEY))
            elif type(guard) is records.Equals:
                self._add_whole(fetch(guard.source))
        seen: set[int] = set()
        for source in (each for last in sources for each in last.lineage(lambda each: id(each) in seen)):
            seen.add(id(source))
            if type(source) is Call and source.function is records.keys_of:
                self.missed.add((id(fetch(source.parents[0])), _ANY_KEY))
            elif type(source) is Call and source.function not in _BLIND and _key_of(source) is _MISSING:
                for parent in source.parents:
                    self._add_whole(fetch(parent))
            if (key := _key_of(source)) is _MISSING:
                continue
            owner = fetch(source.parents[0])
            place = id(_holder_of(owner, key) if type(source) is Attribute else owner), key
            self.found.add(place)
            try:
                self.holders[id(fetch(source))].add(place)
            except BROKEN_PATH:
                self.missed.add(place)

    def _add_whole(self, value: Any) -> None:
        if isinstance(value, (list, dict)):
            self._whole.add(id(value))

    def has_read(self, owner: Any, key: Hashable, is_there: bool) -> bool:
        if id(owner) in self._whole:
            return True
        if isinstance(owner, list) and is_there and isinstance(key, int):
            return not self.found.isdisjoint(
                {(id(owner), key % len(owner)), (id(owner), key % len(owner) - len(owner))}
            )
        was_missed = not self.missed.isdisjoint({(id(owner), key), (id(owner), _ANY_KEY)})
        return (id(owner), key) in self.found or (was_missed and not is_there)


def _holder_of(owner: Any, name: Any) -> Any:
    """An attribute is one place, whether it is reached through its object or through the object's dict."""
    attributes = getattr(owner, "__dict__", None) if type(owner).__dictoffset__ else None
    return attributes if type(attributes) is dict and name in attributes else owner


def _key_of(source: Source) -> Any:
    """By which it is found in its first parent."""
    if type(source) is Item:
        return source.key
    if type(source) is Attribute:
        return source.name
    if type(source) is Call and len(source.parents) == 2 and isinstance(key := source.parents[1], Fixed):
        return key.value if isinstance(key.value, Hashable) and type(key.value) is not slice else _MISSING
    return _MISSING


def outcome_of(trace: Trace, reads: Reads) -> tuple[Any, list[Update]]:
    """The function's result, with the graph's values for the tensors that it has made, and its updates of state."""
    made: dict[Action, Any] = {}

    def resolved(operand: Operand) -> Any:
        if isinstance(operand, Output):
            return trace.graph.outputs[operand.position]
        return made[operand] if isinstance(operand, Action) else trace.fetch(operand)

    locations, stores = dict(trace.traced.writes), {}
    for action in trace.traced.epilogue.actions:
        operands = list(map(resolved, action.operands))
        if action not in locations:  # it builds a new object
            made[action] = (
                operands[0] if action.function in (torch.Tensor.numpy, torch.Size) else action.function(*operands)
            )
        elif is_warning(action.function):  # it is given now, and not by each call
            action.function(*operands)
        elif store := _store_of(action, operands, locations[action]):
            stores[id(store.owner), store.key] = store
    updates: list[Update] = []
    for owner, key, old, new, location in stores.values():
        if reads.has_read(owner, key, is_there=old is not _MISSING):
            updates += _updates(str(key), old, new, location, reads)
    return resolved(trace.traced.epilogue.result), updates


class _Store(NamedTuple):
    owner: Any
    key: Hashable
    old: Any
    new: Any
    location: Location


def _store_of(action: Action, operands: list[Any], location: Location) -> _Store | None:
    """None for a write that changes nothing. The objects are as they were before the trace."""
    function: Any = action.function
    name, target = getattr(function, "__name__", "a function"), action.operands[0] if operands else None
    label = target.label if isinstance(target, Source) else "a Python object"
    if isinstance(target, Source) and target.from_arguments:
        raise refusal(f"it changes its argument {label}", location, "return the new value instead")
    if name == "__setitem__" and isinstance(owner := operands[0], (dict, list)) and not isinstance(operands[1], slice):
        old = dict.get(owner, operands[1], _MISSING) if isinstance(owner, dict) else owner[operands[1]]
        return _Store(owner, operands[1], old, operands[2], location)
    if name in ("__set__", "setattr") and not isinstance(operands[0], (torch.Tensor, Value, type)):
        key = function.__self__.__name__ if name == "__set__" else operands[1]
        return _Store(_holder_of(operands[0], key), key, getattr(operands[0], key, _MISSING), operands[-1], location)
    # A module does this whenever a buffer is set.
    if function in (set.add, set.discard) and (operands[1] in operands[0]) == (function is set.add):
        return None
    raise refusal(f"it calls {name}() on {label}, which outlives the call", location, "keep state in tensors")


def _updates(name: str, old: Any, new: Any, location: Location, reads: Reads) -> Iterator[Update]:
    if old is new or (type(old) in CONSTANTS and type(new) is type(old) and repr(old) == repr(new)):
        return
    is_tensor = isinstance(old, torch.Tensor) and (type(new) is Value or isinstance(new, torch.Tensor))
    is_sequence = isinstance(old, (tuple, list)) and type(new) is type(old) and len(old) == len(new)
    is_mapping = isinstance(old, dict) and type(new) is type(old) and list(old) == list(new)
    if not (is_tensor or is_sequence or is_mapping):
        raise _not_state(name, old, location)
    if len(reads.holders[id(old)]) > 1:
        raise refusal(f"it replaces {name}, which it also reads by another name", location, f"start {name} as a clone")
    if is_tensor:
        yield Update(name, old, new, location)
        return
    for key in old if is_mapping else range(len(old)):
        yield from _updates(f"{name}[{key!r}]", old[key], new[key], location, reads)


def _not_state(name: str, old: Any, location: Location) -> ExportError:
    what = "is not set yet" if old is _MISSING else "is None" if old is None else f"is a {type(old).__name__}"
    cause = f"it changes {name} for the next call, and {name} {what}"
    return refusal(cause, location, "keep state in tensors that exist before the first call")
