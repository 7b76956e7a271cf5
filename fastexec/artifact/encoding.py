"""Writes an artifact as JSON. decoding.py reads it.

The document has *rows*, which are sources and guards in the order in which a call meets them. A source names its
parents by their numbers, counting from `args`, `kwargs`. A guard has the fingerprint of what it expects.
"""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any

from fastexec.artifact.references import References
from fastexec.artifact.schema import Artifact, SizeTest
from fastexec.codegen.packed import Program
from fastexec.errors import NotStorable
from fastexec.guards import records
from fastexec.guards.epilogue import Action, Operand
from fastexec.guards.sources import ARGS, KWARGS, Attribute, Call, Fixed, Item, Source


def encode(artifact: Artifact, roots: Sequence[Any], outline: str) -> str:
    """`roots` are the objects that a trace reaches with no guard, such as its function. Raises NotStorable."""
    text = json.dumps(_document_of(artifact, roots) | {"outline": outline}, separators=(",", ":"))
    addresses = (each.expected for each in artifact.premises if isinstance(each, records.HasAddress))
    long_numbers = " ".join(re.findall(r"[0-9a-fx]{6,}", text))  # the outline has the numbers of its calls
    if any(str(each) in long_numbers or hex(each) in long_numbers for each in addresses):
        raise NotStorable("it keeps an address from id()")
    return text


def _document_of(artifact: Artifact, roots: Sequence[Any]) -> dict[str, Any]:
    computation, epilogue, writer = artifact.computation, artifact.epilogue, _Writer()
    assert computation.program is not None
    if computation.program.generators:
        raise NotStorable("it draws from a generator of its own")
    document: dict[str, Any] = {"roots": writer.references.fingerprints.of(tuple(roots))}
    for guard in (*artifact.guards, *artifact.premises):
        writer.add_guard(guard)
    document["inputs"] = [writer.number_of(each) for each in computation.inputs]
    document["counters"] = [writer.number_of(each) for each in artifact.counters]
    for source in (each for each in epilogue.operands() if isinstance(each, Source)):
        writer.number_of(source)
    made = {action: at for at, action in enumerate(epilogue.actions)}

    def operand(each: Operand) -> list[Any]:
        if isinstance(each, Source):
            return ["source", writer.number_of(each)]
        return ["action", made[each]] if isinstance(each, Action) else ["output", each.position]

    actions = [[writer.references.function_as_data(each.function), *map(operand, each.operands)] for each in made]
    return document | {
        "rows": writer.rows,
        "actions": actions,
        "result": operand(epilogue.result),
        "program": _text_of(computation.program),
        "returns_one": computation.returns_one,
        "decisions": writer.references.as_data(artifact.decisions),
        "reruns_on_error": artifact.reruns_on_error,
        "operations": artifact.operations,
    }


def _text_of(program: Program) -> str:
    return base64.b64encode(program.packed).decode()


class _Writer:
    def __init__(self) -> None:
        self.references, self.rows = References(), list[list[Any]]()
        self._numbers: dict[Source, int] = {ARGS: 0, KWARGS: 1}

    def number_of(self, source: Source) -> int:
        if (number := self._numbers.get(source)) is not None:
            return number
        for each in source.lineage(self._numbers.__contains__):
            self.rows.append(self._row_of(each))
            self._numbers[each] = len(self._numbers)
        return self._numbers[source]

    def _row_of(self, source: Source) -> list[Any]:
        references, parents = self.references, [self._numbers[each] for each in source.parents]
        if isinstance(source, Fixed) and source.view_of is not None:
            return ["view", source.label, references.as_data(source.view_of)]
        if isinstance(source, Fixed):
            return ["fixed", source.label, references.as_data(source.value)]
        if isinstance(source, Item):
            return ["item", source.label, references.as_data(source.key), *parents]
        if isinstance(source, Attribute):
            return ["attribute", source.label, source.name, *parents]
        if isinstance(source, SizeTest):
            return ["sizes", source.label, _text_of(source.program), *parents]
        assert isinstance(source, Call)
        return ["call", source.label, references.function_as_data(source.function), *parents]

    def add_guard(self, guard: records.Guard) -> None:
        if isinstance(guard, records.OnlyInThisProcess):
            raise NotStorable(guard.source.label)
        if isinstance(guard, records.HasAddress):
            return
        number = self.number_of(guard.source)
        if isinstance(guard, records.Same):
            self.rows.append(["Same", number, self.number_of(guard.expected)])
            return
        extra = [self.references.as_data(guard.key)] if isinstance(guard, records.Has) else []
        extra += [guard.any_size] if isinstance(guard, records.TensorIs) else []
        self.rows.append([type(guard).__name__, number, self.references.fingerprints.of(guard.expected), *extra])
