"""Writes the guards of an entry as a program for guards.cpp, which checks a module ten times faster than Python."""

import enum
import functools
import gc
import types
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from fastexec.compat.torch_state import global_state_check, usual_flags
from fastexec.errors import CompileError
from fastexec.guards import records
from fastexec.guards.emit import GuardWriter, compares_plainly
from fastexec.guards.records import Guard
from fastexec.guards.sources import ARGS, KWARGS, Attribute, Call, Fixed, Item, Source
from fastexec.runtime import library
from fastexec.source import tuple_of

Op = enum.IntEnum(
    "Op", "CONSTANT ITEM ATTRIBUTE INSTANCE_DICT CALL IS TYPE_IS SAME LENGTH LACKS EQUALS PASSES", start=0
)


@functools.cache
def _extension() -> types.ModuleType | None:
    try:
        return library.extension("entry")
    except CompileError:  # a region has reported the cause
        return None


class _Program:
    def __init__(self, fetch: Callable[[Source], Any]) -> None:
        self.steps: list[tuple[int, int, Any, int, int]] = []
        self._registers: dict[Source, int] = {ARGS: 0, KWARGS: 1}
        self._fetch = fetch

    def _step(self, op: Op, source: int = 0, value: Any = None, number: int = -1, slot: int = 0) -> None:
        self.steps.append((op, source, value, number, slot))

    def register(self, source: Source) -> int:
        if source not in self._registers:
            self._load(source, [self.register(parent) for parent in source.parents])
            self._registers[source] = len(self._registers)
        return self._registers[source]

    def _load(self, source: Source, parents: list[int]) -> None:
        if isinstance(source, Fixed):
            self._step(Op.CONSTANT, value=_unwrapped(source))
        elif isinstance(source, Item):
            container, key, slot = self._fetch(source.parents[0]), source.key, 0
            if isinstance(container, (dict, types.MappingProxyType)) and len(container) < 1000:
                # The dict's own key object, and its place, let the look-up skip hashing.
                slot, key = next(pair for pair in enumerate(container) if pair[1] is key or pair[1] == key)
            self._step(Op.ITEM, parents[0], key, key if type(key) is int and abs(key) < 2**31 else -1, slot)
        elif isinstance(source, Attribute):
            self._step(Op.INSTANCE_DICT if source.name == "__dict__" else Op.ATTRIBUTE, parents[0], source.name)
        else:
            assert isinstance(source, Call)
            self._step(Op.CALL, value=(source.function, *parents))

    def check(self, guard: Guard) -> None:
        kind, register, expected = type(guard), self.register(guard.source), guard.expected
        if kind in (records.Is, records.TypeIs):
            self._step(Op.IS if kind is records.Is else Op.TYPE_IS, register, expected)
        elif kind is records.Same:
            self._step(Op.SAME, register, number=self.register(expected))
        elif kind is records.Length:
            self._step(Op.LENGTH, register, number=expected)
        elif isinstance(guard, records.Has) and not expected:
            self._step(Op.LACKS, register, guard.key)
        elif kind is records.Equals and compares_plainly(expected):
            self._step(Op.EQUALS, register, expected)
        else:
            self._step(Op.PASSES, register, lambda value: guard.matches(guard.observe(value)))


def _unwrapped(source: Fixed) -> Any:
    """A class's `__dict__` is a read-only view of a plain dict, which is quicker to ask."""
    if type(source.value) is types.MappingProxyType and source.label.endswith(".__dict__"):
        return gc.get_referents(source.value)[0]
    return source.value


def write_native(
    writer: GuardWriter, guards: Sequence[Guard], needed: Sequence[Source], fetch: Callable[[Source], Any]
) -> bool:
    """Write one call that checks `guards` and fetches `needed`. Returns False if there is no C++ compiler."""
    extension = _extension()
    if extension is None:
        return False
    program, tensors = _Program(fetch), []
    for guard in guards:
        if isinstance(guard, records.TensorIs) and not guard.any_size:
            tensors.append((program.register(guard.source), fetch(guard.source)))
        elif isinstance(guard, records.StateIs) and (state_matches := global_state_check()):
            program.check(records.Is(Call(state_matches), True))  # guards.cpp itself checks inference mode
        else:
            program.check(guard)
    results = [source for source in dict.fromkeys(needed) if not isinstance(source, Fixed)]
    registers = tuple(map(program.register, results))
    check = extension.make(tuple(program.steps), registers, tuple(tensors))
    writer.lines.append(f"fetched = {writer.names.bind(check, 'check_guards')}(args, kwargs)")
    writer.fail_if("fetched is None")
    writer.lines.append(f"{tuple_of(map(writer.fetched_elsewhere, results))} = fetched")
    return True


def native_look_ups() -> ModuleType | None:
    """The module that has `shape_key` and `by_shape`, if there is a compiler."""
    return _extension()


def native_door(hot_function: Callable[..., Any], table: Any, miss: object) -> Callable[..., Any]:
    """`hot_function` again, in C++ for plain hits if there is a compiler."""
    extension, flags = _extension(), usual_flags()
    if extension is None or flags is None:
        return hot_function
    return extension.Door(hot_function, table, "look_up", miss, *flags)
