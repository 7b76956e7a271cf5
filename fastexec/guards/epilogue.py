"""The epilogue of a trace: the calls that replay its writes to Python objects and build its result.

It is data. entry/epilogue.h runs it without Python's interpreter, so no signal and no other thread comes between the
computation and its writes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastexec.guards.emit import GuardWriter
from fastexec.guards.sources import Fixed, Source
from fastexec.source import tuple_of


class Output(NamedTuple):
    """One of the values that the computation returns."""

    position: int


@dataclass(frozen=True, eq=False)
class Action:
    """One call. As an operand of a later action, it stands for its result."""

    function: Callable[..., Any]
    operands: tuple["Operand", ...]


#: A Source is fetched by the guards, before the computation runs.
Operand = Source | Output | Action


def build_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def build_list(*items: Any) -> list[Any]:
    return list(items)


def build_dict(*keys_and_values: Any) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


@dataclass(frozen=True)
class Epilogue:
    """Its actions are made in order, and then `result` is returned."""

    actions: tuple[Action, ...]
    result: Operand

    def operands(self) -> Iterator[Operand]:
        for action in self.actions:
            yield from action.operands
        yield self.result

    def sources(self) -> list[Source]:
        """What must be fetched for it."""
        found = (each for each in self.operands() if isinstance(each, Source) and not isinstance(each, Fixed))
        return list(dict.fromkeys(found))


def as_python(epilogue: Epilogue, writer: GuardWriter, output_at: Callable[[int], str]) -> list[str]:
    """The lines of a function that does the same. `output_at` gives the expression for an Output."""
    used = {each for each in epilogue.operands() if isinstance(each, Action)}
    variables: dict[Action, str] = {}

    def text_of(operand: Operand) -> str:
        if isinstance(operand, Source):
            return writer.name_for(operand)
        return variables[operand] if isinstance(operand, Action) else output_at(operand.position)

    lines = []
    for action in epilogue.actions:
        expression = _expression(action.function, list(map(text_of, action.operands)), writer)
        if action in used:
            variables[action] = writer.names.fresh("made")
            expression = f"{variables[action]} = {expression}"
        lines.append(expression)
    return [*lines, f"return {text_of(epilogue.result)}"]


def _expression(function: Callable[..., Any], operands: list[str], writer: GuardWriter) -> str:
    if function is build_tuple:
        return tuple_of(operands)
    if function is build_list:
        return f"[{', '.join(operands)}]"
    if function is build_dict:
        return "{" + ", ".join(map("{}: {}".format, operands[::2], operands[1::2])) + "}"
    return f"{writer.names.bind(function, getattr(function, '__name__', 'call'))}({', '.join(operands)})"
