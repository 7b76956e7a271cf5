"""Finds the entry for a call by a key made of just the values in which the entries differ."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fastexec.codegen.lean import indent
from fastexec.entry.entries import MISS, Entry, new_writer
from fastexec.guards import records
from fastexec.guards.emit import GuardWriter
from fastexec.guards.sources import ARGS, BROKEN_PATH, PLAIN_CONTAINERS, Item, Source
from fastexec.source import define, tuple_of

Native = ModuleType | None  # from `native_look_ups`
LookUp = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Question(NamedTuple):
    """Something that a call answers cheaply. A wrong answer costs only time, since each entry has its guards."""

    source: Source
    template: str


_SHAPE_KEY = "shape_key({})"
_TENSOR_TEMPLATES = {
    "shape": "{}.shape",
    "strides": "{}.stride()",
    "dtype": "{}.dtype",
    "requires_grad": "{}.requires_grad",
}


def _answers(entry: Entry, native: Native) -> dict[Question, Hashable]:
    answers: dict[Question, Any] = {}
    for guard in entry.guards:
        kind, source, expected = type(guard), guard.source, guard.expected
        if kind is records.TypeIs:
            answers[Question(source, "type({})")] = expected
        elif kind is records.Length:
            answers[Question(source, "len({})")] = expected
        elif kind is records.Is:
            answers[Question(source, "id({})")] = id(expected)
            answers[Question(source, "type({})")] = type(expected)
        elif kind is records.Equals:
            answers[Question(source, "type({})")] = type(expected)
            if type(expected) in (int, float, str, tuple, torch.Size) and expected == expected:
                answers[Question(source, "{}")] = expected
        elif isinstance(guard, records.TensorIs) and not guard.any_size:
            if native is not None:  # it comes first, so it is the one that is chosen
                answers[Question(source, _SHAPE_KEY)] = native.shape_key(torch.empty(expected.shape, device="meta"))
            answers |= {Question(source, text): getattr(expected, name) for name, text in _TENSOR_TEMPLATES.items()}
    return answers


def _always_miss(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


def in_turn(functions: Sequence[LookUp]) -> LookUp:
    if len(functions) < 2:
        return functions[0] if functions else _always_miss

    def try_each(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for function in functions:
            result = function(args, kwargs)
            if result is not MISS:
                return result
        return MISS

    return try_each


def make_look_up(entries: Sequence[Entry], native: Native) -> LookUp:
    return _look_up([(entry, _answers(entry, native)) for entry in reversed(entries)], native)


def _look_up(answered: list[tuple[Entry, dict[Question, Hashable]]], native: Native) -> LookUp:
    questions = _telling_questions([answers for _, answers in answered])
    if not questions:
        return in_turn([entry.function for entry, _ in answered])
    groups: dict[Hashable, list[tuple[Entry, dict[Question, Hashable]]]] = defaultdict(list)
    for entry, answers in answered:
        key = tuple(answers[question] for question in questions)
        groups[key[0] if len(key) == 1 else key].append((entry, answers))
    table = {key: _look_up(group, native) for key, group in groups.items()}
    source, template = questions[0]
    if native and len(questions) == 1 and template == _SHAPE_KEY and type(source) is Item and source.parents == (ARGS,):
        return functools.partial(native.by_shape, table, source.key, MISS)
    writer = new_writer()
    for question in questions:
        _protect(writer, question.source)
    parts = [question.template.format(writer.variable(question.source)) for question in questions]
    find = f"entry = {writer.names.bind(table, 'entries')}[{parts[0] if len(parts) == 1 else tuple_of(parts)}]"
    lines = [
        "try:",
        *indent([*writer.lines, find]),
        "except BROKEN_PATH:",
        "    return MISS",
        "return entry(args, kwargs)",
    ]
    # A nested tensor has no shape to give.
    bindings = writer.names.bindings | {
        "MISS": MISS,
        "shape_key": native and native.shape_key,
        "BROKEN_PATH": (*BROKEN_PATH, RuntimeError),
    }
    return define("look_up", "\n".join(["def look_up(args, kwargs):", *indent(lines), ""]), bindings)


def _protect(writer: GuardWriter, source: Source) -> None:
    """No guard has checked types yet, and indexing a defaultdict, say, would change it."""
    for parent in source.parents:
        _protect(writer, parent)
        if isinstance(source, Item) and parent.parents:
            plain = writer.names.bind(PLAIN_CONTAINERS, "PLAIN_CONTAINERS")
            writer.fail_if(f"type({writer.variable(parent)}) not in {plain}")


def _telling_questions(answered: Sequence[dict[Question, Hashable]]) -> list[Question]:
    """The fewest questions that all entries answer, and that tell as many of them apart as any can."""
    chosen: list[Question] = []
    keys: list[tuple[Hashable, ...]] = [()] * len(answered)
    for question in answered[0] if answered else ():
        if len(set(keys)) == len(answered):
            break
        if all(question in answers for answers in answered):
            longer = [(*key, answers[question]) for key, answers in zip(keys, answered, strict=True)]
            if len(set(longer)) > len(set(keys)):
                chosen.append(question)
                keys = longer
    return chosen
