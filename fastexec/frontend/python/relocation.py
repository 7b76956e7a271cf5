"""Moves the guards that a template has on its own modules over to other modules; see layers.py."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from fastexec.compat.torch_tensors import DisableTorchFunction
from fastexec.frontend.python.reads import Reads
from fastexec.graph.scalars import NUMBER_TYPES
from fastexec.guards import records
from fastexec.guards.sources import BROKEN_PATH, Attribute, Call, Fixed, Item, Source


class Relocation:
    """Holds those of a template's guards whose paths start at its modules. `objects` are its other arguments."""

    def __init__(
        self, reads: Reads, modules: Sequence[torch.nn.Module], objects: Sequence[Any], guards: Sequence[records.Guard]
    ) -> None:
        self.reads, self.modules = reads, modules
        self.roots: list[Any] = [reads.source_of(each) for each in modules]
        #: For each source, the position of the module at which it starts, if any.
        self._starts: dict[Source, int | None] = {root: at for at, root in enumerate(self.roots)}
        self._moving = [each for each in guards if self._must_move(each)]
        self._staying = [each for each in guards if not self._must_move(each)]
        # If the call has reached a module, or a part of one, other than by that argument, the two may part company.
        has_other_path = any(guard.source in self.roots for guard in self._moving)
        # No guard shows that the call has relied on which object a fixed module is.
        is_fixed = any(isinstance(root, Fixed) for root in self.roots)
        self._is_possible = not (has_other_path or is_fixed or any(map(self._lies_in_a_module, objects)))

    def start_of(self, source: Source) -> int | None:
        for each in source.lineage(self._starts.__contains__):
            starts = (self._starts[parent] for parent in each.parents)
            self._starts[each] = next((start for start in starts if start is not None), None)
        return self._starts[source]

    def _must_move(self, guard: records.Guard) -> bool:
        sources = (guard.source, guard.expected) if type(guard) is records.Same else (guard.source,)
        return any(self.start_of(each) is not None for each in sources)

    def _lies_in_a_module(self, value: Any) -> bool:
        source = self.reads.source_of(value)
        return source is not None and self.start_of(source) is not None

    def apply(self, modules: Sequence[torch.nn.Module], tensors: Sequence[Any], written: set[int]) -> list[Any] | None:
        """If `modules` pass the guards, add these for them, and return what they have in the place of `tensors`.

        `written` has the ids of the objects that the trace has changed, which a guard would see as they were.
        """
        if not self._is_possible:
            return None
        reads, paths = self.reads, _Paths(self, modules, written)
        try:
            with DisableTorchFunction():  # or the trace would record what the guards ask of tensors
                guards = list(map(paths.moved, self._moving))
            found = [paths.tensor_for(each) if self._lies_in_a_module(each) else each for each in tensors]
        except (_DoesNotFit, *BROKEN_PATH):
            return None
        for guard in guards:
            reads.add(guard)
        for step in paths.steps.values():
            if step.is_registered:
                reads.register(step.new, step.source)
                reads.uses.append(id(step.new))
        reads.uses += self._staying
        return found


class _DoesNotFit(Exception):
    """The new modules differ from the template's in something that it has read."""


@dataclasses.dataclass(slots=True)
class _Step:
    """One source of the template, moved."""

    source: Source
    old: Any  # the value at the template's source
    new: Any
    is_registered: bool = False  # whether the trace knows the old value by that source


class _Paths:
    """Follows the sources of a Relocation from the old and the new modules at once."""

    def __init__(self, relocation: Relocation, modules: Sequence[torch.nn.Module], written: set[int]) -> None:
        self._relocation, self._reads, self._written = relocation, relocation.reads, written
        self._roots: list[Any] = [self._reads.source_of(each) for each in modules]
        rows = zip(relocation.roots, self._roots, relocation.modules, modules, strict=True)
        self.steps = {root: _Step(source, old, new) for root, source, old, new in rows}

    def follow(self, source: Source) -> _Step:
        if (step := self.steps.get(source)) is not None:
            return step
        if (start := self._relocation.start_of(source)) is None:
            return _fixed(source)
        parents = list(map(self.follow, source.parents))
        if any(id(each.new) in self._written for each in parents):
            raise _DoesNotFit
        label = source.label.replace(self._relocation.roots[start].label, self._roots[start].label, 1)
        moved = _with_parents(source, [each.source for each in parents], label)
        old, new = source.step(*[each.old for each in parents]), source.step(*[each.new for each in parents])
        self.steps[source] = step = _Step(moved, old, new, self._reads.is_known_as(old, source))
        return step

    def tensor_for(self, tensor: torch.Tensor) -> Any:
        source = self._reads.source_of(tensor)
        assert source is not None
        if not (step := self.follow(source)).is_registered or type(step.new) is not type(tensor):
            raise _DoesNotFit
        return step.new

    def moved(self, guard: records.Guard) -> records.Guard:
        if type(guard) is records.Same:
            return self._moved_pair(guard)
        step = self.follow(guard.source)
        varies = type(step.new) in NUMBER_TYPES and self._reads.varies(step.source)
        if varies or id(step.new) in self._written or not guard.matches(guard.observe(step.new)):
            raise _DoesNotFit
        return dataclasses.replace(guard, source=step.source)

    def _moved_pair(self, guard: records.Guard) -> records.Guard:
        """Both paths must start at the modules, or else the second must be where the trace knows the object."""
        start_of = self._relocation.start_of
        if start_of(guard.source) is None:
            raise _DoesNotFit
        step = self.follow(guard.source)
        other = (
            _Step(guard.expected, step.old, step.old)
            if start_of(guard.expected) is None
            else self.follow(guard.expected)
        )
        if step.new is not other.new:
            raise _DoesNotFit
        return records.Same(step.source, other.source)


def _fixed(source: Source) -> _Step:
    """A parent that does not start at a module can be followed only if it is a constant."""
    if not isinstance(source, Fixed):
        raise _DoesNotFit
    return _Step(source, source.value, source.value)


def _with_parents(source: Source, parents: list[Source], label: str) -> Source:
    if type(source) is Item:
        return Item(parents[0], source.key, label)
    if type(source) is Attribute:
        return Attribute(parents[0], source.name, label)
    assert type(source) is Call
    return Call(source.function, *parents, label=label)
