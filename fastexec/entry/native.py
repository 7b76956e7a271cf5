"""Encodes an entry for the native library: its guards for guards.h, and its epilogue for epilogue.h."""

import enum
import functools
import gc
import types
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fastexec.compat import dynamo_marks, torch_state
from fastexec.entry.function import JittedFunction
from fastexec.entry.miss import MISS, Handover
from fastexec.entry.module import JittedModule
from fastexec.errors import CompileError, Mismatch, Restart
from fastexec.guards import records
from fastexec.guards.epilogue import Action, Epilogue, Operand, build_dict, build_list, build_tuple
from fastexec.guards.records import Guard
from fastexec.guards.sources import ARGS, BROKEN_PATH, KWARGS, Attribute, Call, Fetch, Fixed, Item, Source, stored_item
from fastexec.runtime import library

Op = enum.IntEnum(
    "Op", "CONSTANT ITEM ATTRIBUTE INSTANCE_DICT GRAD CALL IS TYPE_IS SAME LENGTH LACKS KEYS EQUALS PASSES", start=0
)
_OperandKind = enum.IntEnum("_OperandKind", "CONSTANT FETCHED OUTPUT MADE", start=0)
#: The kinds of the actions that are not called, since that would run Python. A call is of kind 0.
_BUILDERS = {build_tuple: 1, build_list: 2, build_dict: 3}
_ATTRIBUTES = {"__dict__": Op.INSTANCE_DICT, "grad": Op.GRAD}
_DICTS = (dict, OrderedDict, defaultdict)
_LENGTHS = tuple(kind.__len__ for kind in (*_DICTS, list, tuple))
_MEMBERSHIPS = tuple(kind.__contains__ for kind in _DICTS)
_INDEXERS = (list.__getitem__, tuple.__getitem__)


@functools.cache
def extension() -> types.ModuleType | None:
    """None if it cannot be built or loaded."""
    try:
        native = library.extension("entry")
    except CompileError:  # the regions report the cause
        return None
    numbers: dict[Any, int] = {}

    def number_settings() -> int:
        return numbers.setdefault(torch_state.settings(), len(numbers))

    frame_callback = dynamo_marks.frame_callback or (lambda: True)
    has_accelerator = torch.accelerator.current_accelerator() is not None
    native.configure(MISS, Handover, Mismatch, Restart, BROKEN_PATH, number_settings, frame_callback, has_accelerator)
    native.shorten_calls(vars(JittedFunction)["__call__"], vars(JittedModule)["__call__"])
    return native


def from_depth_zero(work: Callable[[], Any]) -> Any:
    """Do `work` with all of the recursion limit ahead of it, however deep the user's call is."""
    return native.from_depth_zero(work) if (native := extension()) else work()


def evaluator(native: types.ModuleType, guards: Sequence[Guard], results: Sequence[Source], fetch: Fetch) -> Any:
    """A callable of `args` and `kwargs` that gives the values at `results`, or None unless `guards` hold as now."""
    program = _GuardEncoder(fetch)
    for guard in guards:
        program.check(guard)
    tensors = [guard.source for guard in guards if isinstance(guard, records.TensorIs)]
    if len(tensors) > 1:
        program.groups.append(program.registers(tensors))
    fetched = program.registers(results)
    return native.Guards(
        tuple(program.steps), tuple(program.tensors), tuple(program.groups), fetched, program.has_state
    )


def runner(
    native: types.ModuleType,
    guards: Any,
    count: "array[int]",
    original: Callable[..., Any],
    *,
    sampler: Callable[..., int] | None,
    computation: Callable[..., Any] | None = None,
    inputs: Sequence[int] = (),
    returns_one: bool = False,
    epilogue: Any = None,
    reruns_on_error: bool = False,
    holds_signals: bool = False,
    decisions: tuple[Any, ...] = (),
    report: Any = None,
    last_report: list[Any] | None = None,
) -> Callable[..., Any]:
    """A callable of `args` and `kwargs` that serves a call if the evaluator `guards` lets it, and adds to `count`.

    It gives `computation` the fetched values at `inputs`, and `epilogue` its outputs. It calls `original` if there is
    no computation, or if that asks for a restart, or with `reruns_on_error` if it raises anything. With
    `holds_signals`, Ctrl-C waits until the epilogue has run.
    """
    cells = count, [] if last_report is None else last_report, report
    work = computation, tuple(inputs), returns_one, epilogue
    return native.Runner(guards, *cells, original, reruns_on_error, holds_signals, *work, decisions, sampler)


def encoded_epilogue(epilogue: Epilogue, fetched: Mapping[Source, int]) -> Any:
    """`fetched` has the place of each source among the guards' results."""
    made = {action: at for at, action in enumerate(epilogue.actions)}

    def encoded(operand: Operand) -> tuple[int, Any]:
        if isinstance(operand, Fixed):
            return _OperandKind.CONSTANT, operand.value
        if isinstance(operand, Source):
            return _OperandKind.FETCHED, fetched[operand]
        if isinstance(operand, Action):
            return _OperandKind.MADE, made[operand]
        return _OperandKind.OUTPUT, operand.position

    actions = [(_kind_of(each), each.function, tuple(map(encoded, each.operands))) for each in epilogue.actions]
    return tuple(actions), encoded(epilogue.result)


def _kind_of(action: Action) -> int:
    return next((kind for builder, kind in _BUILDERS.items() if action.function is builder), 0)


def _is_call_of(source: Source, *functions: Any) -> bool:
    return type(source) is Call and any(source.function is each for each in functions)


def _key_of(source: Source) -> Fixed | None:
    """The second argument of a call of two, if it is a constant."""
    return source.parents[1] if len(source.parents) == 2 and isinstance(source.parents[1], Fixed) else None


class _GuardEncoder:
    """Turns guards into the steps and tensor checks that steps.h runs."""

    def __init__(self, fetch: Fetch) -> None:
        self.steps: list[tuple[int, tuple[int, ...], Any, int, Any]] = []
        self.tensors: list[tuple[tuple[int, ...], list[torch.Tensor], bool]] = []
        self.groups: list[tuple[int, ...]] = []
        self.has_state = False
        self._registers: dict[Source, int] = {ARGS: 0, KWARGS: 1}
        self._fetch = fetch

    def _step(self, op: Op, sources: Sequence[Source], value: Any = None, number: int = 0, test: Any = None) -> None:
        self.steps.append((op, self.registers(sources), value, number, test))

    def _keyed_step(self, op: Op, container: Source, key: Any) -> None:
        if isinstance(container, Fixed) and type(container.value) is types.MappingProxyType:
            (viewed,) = gc.get_referents(container.value)  # a class's own dict, which has a version
            container = Fixed(viewed) if type(viewed) is dict else container
        self._step(op, [container], key, -1 if type(key) is int and key == -1 else hash(key))

    def registers(self, sources: Sequence[Source]) -> tuple[int, ...]:
        return tuple([self._registers.get(source) or self._register_of(source) for source in sources])

    def _register_of(self, source: Source) -> int:
        for each in source.lineage(self._registers.__contains__):
            self._load(each)
            self._registers[each] = len(self._registers)
        return self._registers[source]

    def _load(self, source: Source) -> None:
        key = _key_of(source)
        if isinstance(source, Fixed):
            self._step(Op.CONSTANT, (), source.value)
        elif type(source) is Item:
            self._keyed_step(Op.ITEM, source.parents[0], source.key)
        elif type(source) is Attribute:
            self._step(_ATTRIBUTES.get(source.name, Op.ATTRIBUTE), source.parents, source.name)
        elif key and (_is_call_of(source, stored_item) or (_is_call_of(source, *_INDEXERS) and type(key.value) is int)):
            self._keyed_step(Op.ITEM, source.parents[0], key.value)
        else:
            self._step(Op.CALL, source.parents, source.function if isinstance(source, Call) else source.step)

    def check(self, guard: Guard) -> None:
        kind, source, expected = type(guard), guard.source, guard.expected
        if kind is records.StateIs:
            self.has_state = True
        elif kind is records.Is:
            self._check_identity(source, expected)
        elif kind is records.TypeIs:
            self._step(Op.TYPE_IS, [source], expected)
        elif kind is records.Same:
            self._step(Op.SAME, [source, expected])
        elif kind is records.Length:
            self._step(Op.LENGTH, [source], number=expected)
        elif type(guard) is records.Has and not expected:
            self._keyed_step(Op.LACKS, source, guard.key)
        elif kind is records.Equals:
            self._check_value(guard)
        elif type(guard) is records.TensorIs and _is_plain_example(example := self._fetch(source), guard):
            self.tensors.append((self.registers([source]), [example], guard.any_size))
        else:
            self._step(Op.PASSES, [source], test=lambda value: guard.matches(guard.observe(value)))

    def _check_identity(self, source: Source, expected: Any) -> None:
        if expected is True and _is_call_of(source, records.all_distinct):
            self.groups.append(self.registers(source.parents))
        elif expected is False and _is_call_of(source, *_MEMBERSHIPS) and (key := _key_of(source)):
            self._keyed_step(Op.LACKS, source.parents[0], key.value)
        else:
            self._step(Op.IS, [source], expected)

    def _check_value(self, guard: Guard) -> None:
        source, expected = guard.source, guard.expected
        if _is_call_of(source, *_LENGTHS):
            self._step(Op.LENGTH, source.parents, number=expected)
        elif _is_call_of(source, tuple, records.keys_of) and _is_unordered_dict(self._fetch(source.parents[0])):
            self._step(Op.KEYS, source.parents, expected, test=lambda value: guard.matches(source.step(value)))
        elif records.compares_plainly(expected):
            self._step(Op.TYPE_IS, [source], type(expected))
            self._step(Op.EQUALS, [source], expected, test=expected.__eq__)
        else:
            self._step(Op.EQUALS, [source], expected, test=guard.matches)


def _is_unordered_dict(value: Any) -> bool:
    return issubclass(type(value), dict) and not issubclass(type(value), OrderedDict)


def _is_plain_example(tensor: Any, guard: records.TensorIs) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and guard.expected.layout is torch.strided
    return is_plain and not guard.expected.own_methods and guard.matches(guard.observe(tensor))
