"""Interprets a repeated layer once. A later call like it gets copies of the first one's guards and operations.

A call is kept as a *template* if all that it does is read outside objects and compute new tensors from tensors. It
serves a later call of the same function whose tensors have the same layouts. That call's modules may be other ones, if
they pass the guards that the template has on its own. The trace comes out as if each call had been interpreted.
"""

import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import interpreter
from fastexec.compat import thunder_core as core
from fastexec.frontend.python import kinds
from fastexec.frontend.python.reads import Use
from fastexec.frontend.python.relocation import Relocation
from fastexec.graph.calls import known_layout
from fastexec.graph.repeats import Copy, Result, Unusual, require_closed
from fastexec.graph.sizes import TracedSize
from fastexec.graph.values import Number
from fastexec.guards import records
from fastexec.state import autocast_dtypes

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

#: A function is left alone once this many more of its calls have gained nothing than have been served by a template.
_MOST_FAILURES = 6
#: For one function and one kind of arguments. They differ in their modules, as linear layers do in their widths.
_MOST_TEMPLATES = 6


@dataclass
class _Arguments:
    """The arguments of one call, taken apart."""

    key: Hashable
    modules: list[torch.nn.Module]
    objects: list[Any]  # the other ones from outside, which must be the very same in each call
    operands: list[Any]  # the tensors and sizes


@dataclass
class _Template:
    given: _Arguments
    guards: list[records.Guard]  # all that it relies on, even those that the trace had before
    containers: set[int]  # the ids of the outside objects that it has looked into
    #: The outside tensors that it has used besides its arguments, and the key of all its tensors together.
    tensors: list[torch.Tensor]
    key_of_tensors: Hashable
    proxies: list[core.Proxy]  # of its arguments' tensors and sizes, and then of `tensors`
    sizes: list[core.Proxy]  # the other sizes that its calls take
    calls: list[core.BoundSymbol]
    result: Any  # with `Result`s for tensors
    instructions: int
    relocation: Relocation | None = None


class Layers:
    """The templates of one trace. Its Tracer hands it each call of a Python function from outside."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer, self._reads, self._recorder = tracer, tracer.reads, tracer.recorder
        self._templates: dict[Hashable, deque[_Template]] = defaultdict(lambda: deque(maxlen=_MOST_TEMPLATES))
        self._failures: Counter[Any] = Counter()
        #: How many calls a template has served.
        self.repeated = 0

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], interpret: Callable[[], Any]) -> Any:
        if self._failures[function] >= _MOST_FAILURES or self._reads.class_attributes is None:
            return interpret()
        try:
            given = self._taken_apart(function, args, kwargs)
        except Unusual:
            given = None
        if given is None:
            self._failures[function] += 1
            return interpret()
        for template in (templates := self._templates[given.key]):
            if (operands := self._fit(template, given)) is not None:
                self._failures[function] -= 1
                return self._repeat(template, operands)
        self._failures[function] += bool(templates)
        return self._record(function, given, interpret)

    def _taken_apart(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        """Raises Unusual for an argument that the trace has made and that could change."""
        modules: list[torch.nn.Module] = []
        objects, tensors = list[Any](), list[Any]()

        def describe(value: Any) -> Hashable:
            kind = type(value)
            if kind in (tuple, torch.Size):
                return kind, *map(describe, value)
            if kind is TracedSize or issubclass(kind, torch.Tensor):
                tensors.append(value)
                return self._class_of_plain(value)
            if kinds.is_value(value):
                return records.exactly(value)
            if kinds.is_atom(value):
                return "atom", _Identity(value)
            if self._reads.source_of(value) is None:
                raise Unusual
            if not issubclass(kind, torch.nn.Module):
                objects.append(value)
                return "object", id(value)
            if not any(each is value for each in modules):
                modules.append(value)
            return "module", id(kind), next(at for at, each in enumerate(modules) if each is value)

        shape = describe(args), tuple(kwargs), describe(tuple(kwargs.values()))
        key = function, shape, tuple(autocast_dtypes().values()), self._recorder.key_of(tensors, [])
        return _Arguments(key, modules, objects, tensors)

    def _class_of_plain(self, value: Any) -> type:
        """Raises Unusual for a tensor that has attributes."""
        cls = self._tracer.type_of(value)
        is_from_outside = kinds.is_tensor(value) and self._reads.source_of(value) is not None
        if id(value) in self._tracer.tensor_attributes or (is_from_outside and records.own_methods(value)):
            raise Unusual
        return cls

    def _progress(self) -> tuple[int, ...]:
        """Counts of all that a template could not repeat."""
        tracer, reads = self._tracer, self._reads
        return len(tracer.writes.effects), len(self._recorder.path.decisions), reads.reads_of_writes, reads.unlogged

    def _record(self, function: Any, given: _Arguments, interpret: Callable[[], Any]) -> Any:
        tracer, recorder, uses = self._tracer, self._recorder, self._reads.uses
        before, proxies = self._progress(), list(map(recorder.proxy, given.operands))
        first_use, first_call, first_instruction = len(uses), len(recorder.body), tracer.instructions
        first_handler, outer = len(tracer.stakes.handling), (*interpreter.frames(), *tracer.suspended.values())
        result = interpret()
        try:
            has_own_handler = not set(map(id, outer)).issuperset(tracer.stakes.handling[first_handler:])
            if self._progress() != before or recorder.failure or has_own_handler:
                raise Unusual
            template = self._template(given, proxies, uses[first_use:], recorder.body[first_call:], result)
        except Unusual:
            self._failures[function] += 1
            return result
        template.instructions = tracer.instructions - first_instruction
        self._templates[given.key].append(template)
        return result

    def _template(
        self, given: _Arguments, proxies: list[core.Proxy], uses: list[Use], calls: list[core.BoundSymbol], result: Any
    ) -> _Template:
        recorder, arguments = self._recorder, set(map(id, given.operands))
        containers = {each for each in uses if type(each) is int}
        others = {id(each): each for each in uses if type(each) is not int}.values()
        # A tensor gets its TensorIs when it becomes an input, by whichever path it is known.
        guards = [each for each in others if isinstance(each, records.Guard) and type(each) is not records.TensorIs]
        if not containers.isdisjoint(self._written()):
            raise Unusual
        tensors: list[Any] = [each for each in others if kinds.is_tensor(each)]
        if any(id(each) in arguments for each in tensors):  # which it may have used by either path
            raise Unusual
        tensors = list(filter(recorder.knows, tensors))
        operands = [*given.operands, *tensors]
        key_of_tensors, proxies = self._key_of(operands), [*proxies, *map(recorder.proxy, tensors)]
        # A size is the same wherever it is computed, so the copies use the template's own.
        calls, names = [each for each in calls if not _gives_sizes(each)], {each.name for each in proxies}
        used = {each.name: each for call in calls for each in call.flat_proxy_args if each.name not in names}
        sizes = [each for each in used.values() if _is_size(each)]
        require_closed(calls, [*proxies, *sizes])
        made = {each.name for call in calls for each in call.flat_proxy_outs}
        describe = recorder.describer_of_results(operands, proxies, made, may_have_views=False)
        result = _map_tuples(lambda each: describe(each) if kinds.is_tensor(each) else _constant(each), result)
        return _Template(given, guards, containers, tensors, key_of_tensors, proxies, sizes, calls, result, 0)

    def _key_of(self, operands: list[Any]) -> Hashable:
        return tuple(map(self._class_of_plain, operands)), self._recorder.key_of(operands, [])

    def _written(self) -> Iterable[int]:
        """The ids of the objects from outside that the trace has changed."""
        yield from self._reads.contents.originals
        yield from (owner for owner, _ in self._reads.contents.copies.slots)
        yield from map(id, self._tracer.context_values)

    def _fit(self, template: _Template, given: _Arguments) -> list[Any] | None:
        """If the template serves this call, add its guards, and return the tensors and sizes for its operations."""
        written = set(self._written())
        if not template.containers.isdisjoint(written):
            return None
        first = template.given
        if all(map(operator.is_, first.modules, given.modules)):
            tensors: list[Any] | None = template.tensors
            self._reads.uses += template.guards
        else:
            if template.relocation is None:
                template.relocation = Relocation(self._reads, first.modules, first.objects, template.guards)
            tensors = template.relocation.apply(given.modules, template.tensors, written)
        if tensors is None:
            return None
        self._reads.uses += (*template.containers, *tensors)
        for tensor in tensors:
            self._recorder.peek(tensor)  # which makes it an input
        try:
            return (
                operands if self._key_of(operands := [*given.operands, *tensors]) == template.key_of_tensors else None
            )
        except Unusual:
            return None

    def _repeat(self, template: _Template, operands: list[Any]) -> Any:
        self.repeated += 1
        self._tracer.instructions += template.instructions
        if template.calls:
            self._tracer.stakes.note()
        copy = Copy(self._recorder, template.proxies, operands, kept=template.sizes)
        for call in template.calls:
            copy.append(call)
        return _map_tuples(lambda each: copy.tensor_for(each) if type(each) is Result else each, template.result)


class _Identity:
    """As a part of a key, it equals only what holds the same object, whatever that object's own `__eq__` says."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and other._value is self._value


def _is_size(proxy: core.Proxy) -> bool:
    return type(layout := known_layout(proxy)) is Number and layout.size is not None


def _gives_sizes(call: core.BoundSymbol) -> bool:
    return bool(call.flat_proxy_outs) and all(map(_is_size, call.flat_proxy_outs))


def _constant(value: Any) -> Any:
    if not (kinds.is_constant(value) or type(value) is TracedSize):
        raise Unusual
    return value


def _map_tuples(function: Callable[[Any], Any], value: Any) -> Any:
    return tuple([_map_tuples(function, each) for each in value]) if type(value) is tuple else function(value)
