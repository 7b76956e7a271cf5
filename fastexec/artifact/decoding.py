"""Binds a document of encoding.py to the objects of this process.

It follows the rows as a call would. Where a guard expected one of the old process's objects, it takes the object that
is there now, if that has the same fingerprint. The result has every guard that the trace had.
"""

import base64
from collections.abc import Callable, Sequence
from typing import Any

from fastexec.artifact.references import References, constant_from_data
from fastexec.artifact.schema import Artifact, Computation, SizeTest, fix_layouts
from fastexec.codegen.packed import Program
from fastexec.errors import DoesNotFit, NotStorable
from fastexec.guards import records
from fastexec.guards.epilogue import Action, Epilogue, Operand, Output
from fastexec.guards.sources import ARGS, BROKEN_PATH, KWARGS, Attribute, Call, Fixed, Item, Source

_GUARDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(records.Is, records.TypeIs, records.Equals, records.Length, records.Has),
        *(records.TensorIs, records.StateIs, records.Premise),
    )
}
#: What a program calls in its place, with the reason, if it refuses its inputs.
Otherwise = Callable[[str, tuple[Any, ...]], Any]


def decisions_in(document: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(constant_from_data(document["decisions"]))


def decode(
    document: dict[str, Any], roots: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any], otherwise: Otherwise
) -> Artifact:
    """Raises DoesNotFit unless all its guards hold for this call."""
    reader = _Reader(args, kwargs)
    if reader.references.fingerprints.of(tuple(roots)) != document["roots"]:
        raise DoesNotFit("the function has changed")
    for row in document["rows"]:
        reader.read(row)
    guards = [each for each in reader.guards if not isinstance(each, records.Premise)]
    inputs = [reader.sources[at] for at in document["inputs"]]
    return Artifact(
        guards,
        computation_of(_program_of(document["program"]), guards, inputs, document["returns_one"], otherwise),
        _epilogue_of(document, reader),
        decisions=decisions_in(document),
        reruns_on_error=document["reruns_on_error"],
        counters=[reader.sources[at] for at in document["counters"]],
        operations=document["operations"],
    )


def computation_of(
    program: Program, guards: Sequence[records.Guard], inputs: Sequence[Source], returns_one: bool, otherwise: Otherwise
) -> Computation:
    checked, unchecked, _ = program.bind(otherwise, single=returns_one)
    return Computation(unchecked if fix_layouts(guards, inputs) else checked, inputs, returns_one, program)


def _program_of(text: str) -> Program:
    return Program(base64.b64decode(text), "disk", [])


def _epilogue_of(document: dict[str, Any], reader: "_Reader") -> Epilogue:
    actions: list[Action] = []

    def operand(data: list[Any]) -> Operand:
        kind, number = data
        return Output(number) if kind == "output" else actions[number] if kind == "action" else reader.sources[number]

    for function, *operands in document["actions"]:
        actions.append(Action(reader.references.function_from_data(function), tuple(map(operand, operands))))
    return Epilogue(tuple(actions), operand(document["result"]))


class _Reader:
    """Makes the sources and guards of the rows, and follows the sources in one call."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.references, self.guards = References(), list[records.Guard]()
        self.sources: list[Source] = [ARGS, KWARGS]
        self._values: list[Any] = [args, kwargs]

    def read(self, row: list[Any]) -> None:
        kind = row[0]
        try:
            if kind == "Same":
                self._read_same(*row[1:])
            elif kind in _GUARDS:
                self._read_guard(_GUARDS[kind], *row[1:])
            else:
                self._read_source(*row)
        except (*BROKEN_PATH, NotStorable):
            label = row[1] if type(row[1]) is str else self.sources[row[1]].label
            raise DoesNotFit(f"{label} has changed", len(self.guards)) from None

    def _read_source(self, kind: str, label: str, detail: Any, *numbers: int) -> None:
        references, parents = self.references, [self.sources[at] for at in numbers]
        if kind == "item":
            source: Source = Item(parents[0], references.from_data(detail), label)
        elif kind == "attribute":
            source = Attribute(parents[0], detail, label)
        elif kind == "fixed":
            source = Fixed(references.from_data(detail), label)
        elif kind == "view":
            source = Fixed(vars(cls := references.from_data(detail)), label, view_of=cls)
        elif kind == "sizes":
            source = SizeTest(_program_of(detail), *parents)
        else:
            source = Call(references.function_from_data(detail), *parents, label=label)
        self._values.append(source.step(*[self._values[at] for at in numbers]))
        self.sources.append(source)

    def _read_same(self, number: int, other: int) -> None:
        if self._values[number] is not self._values[other]:
            raise ValueError
        self.guards.append(records.Same(self.sources[number], self.sources[other]))

    def _read_guard(self, kind: Any, number: int, fingerprint: str, *extra: Any) -> None:
        guard = kind(self.sources[number], None, *map(self.references.from_data, extra))
        guard.expected = guard.observe(self._values[number])
        if self.references.fingerprints.of(guard.expected) != fingerprint:
            raise ValueError
        self.guards.append(guard)
