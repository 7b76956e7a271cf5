"""Notices when a trace depends on what differs from one process to the next, so that it is not stored.

That is addresses, the hashes of strings, and with those the order of a set. Libraries often use `id()` only as a key in
a dict of their own, which does no harm. So an address counts only once it is computed with, or ends up in the artifact.
"""

import functools
import types
from collections.abc import Iterable
from typing import Any

from fastexec.frontend.python import kinds
from fastexec.frontend.python.copies import contents_of
from fastexec.frontend.python.reads import Reads
from fastexec.guards import records
from fastexec.guards.sources import Fixed

#: The built-in functions and methods that only store a value, or compare it with others for equality.
_KEEP_ADDRESSES = frozenset(
    (
        *("__getitem__", "__setitem__", "__delitem__", "__contains__", "__eq__", "__ne__", "eq", "ne", "getitem"),
        *("get", "pop", "setdefault", "update", "add", "discard", "remove", "append", "contains", "isinstance"),
    )
)
_BLIND_TO_ORDER = (sorted, min, max, any, all)
_MAKE_TEXT = ("repr", "ascii", "format", "__repr__", "__str__", "__format__")
_SHOW_ORDER = ("__iter__", "__repr__", "pop")
#: The `__repr__` methods that print an address.
_ADDRESS_REPRS = tuple(
    cls.__repr__ for cls in (object, types.FunctionType, types.MethodType, types.CodeType, property, functools.partial)
)


class Portability:
    """Watches one trace, and adds the premises that keep it out of the disk cache."""

    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        #: What `id()` has returned.
        self.addresses: set[int] = set()

    def tie_to_process(self, cause: str) -> None:
        self._reads.add(records.OnlyInThisProcess(Fixed(None, cause), None))

    def note_operands(self, name: str, operands: Iterable[Any]) -> None:
        """The operation of this name is given these values."""
        if name not in _KEEP_ADDRESSES and any(type(each) is int and each in self.addresses for each in operands):
            self.tie_to_process("it computes with an address from id()")

    def note_order(self, value: Any) -> None:
        """The trace depends on the order of the items of `value`. That of a set from outside has a guard."""
        if kinds.container_base(value) not in (set, frozenset) or self._reads.source_of(value) is not None:
            return
        members = contents_of(value)
        if len(members) > 1 and not all(type(each) is int and each not in self.addresses for each in members):
            self.tie_to_process("it depends on the order of a set, which each process picks anew")

    def note_built_in(
        self, function: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], moves: bool
    ) -> None:
        """Before a function written in C runs. `owner` is its class, and `moves` says that it only passes items on."""
        name, given = function.__name__, (*args, *kwargs.values())
        if function is id and len(args) == 1:
            self.addresses.add(address := id(args[0]))
            self._reads.add(records.HasAddress(Fixed(address), address))
        elif function is hash or name == "__hash__":
            self.tie_to_process("it uses a hash")
        elif function is object.__repr__ or ((owner is str or name in _MAKE_TEXT) and _prints_address(given)):
            self.tie_to_process("it turns an object into text, which has its address")
        if self.addresses and not moves and owner not in (set, dict):
            self.note_operands(name, _within(given))
        is_of_sets = owner in (set, frozenset) and name not in _SHOW_ORDER
        if not (is_of_sets or (function in _BLIND_TO_ORDER and not kwargs)):
            for value in args:
                self.note_order(value)


def _prints_address(values: Iterable[Any]) -> bool:
    return any(type(each).__repr__ in _ADDRESS_REPRS for each in _within(values))


def _within(values: Iterable[Any]) -> list[Any]:
    """The innermost items of these values, and the keys of their dicts."""
    innermost, pending, seen = [], list(values), dict[int, Any]()
    while pending:
        if not kinds.container_base(each := pending.pop()):
            innermost.append(each)
        elif id(each) not in seen:
            seen[id(each)] = each
            pending += contents_of(each)
    return innermost
