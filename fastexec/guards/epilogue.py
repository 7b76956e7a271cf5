"""The epilogue of a trace: the calls that replay its writes to Python objects and build its result.

It is data. entry/epilogue.h runs it without Python's interpreter, so no signal and no other thread comes between the
computation and its writes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastexec.guards.sources import Fixed, Source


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

    def run(self, fetch: Callable[[Source], Any], outputs: Sequence[Any]) -> Any:
        """For use without the native library. `fetch` gives the values that the guards have fetched."""
        made: dict[Action, Any] = {}

        def value_of(operand: Operand) -> Any:
            if isinstance(operand, Source):
                return operand.value if isinstance(operand, Fixed) else fetch(operand)
            return made[operand] if isinstance(operand, Action) else outputs[operand.position]

        for action in self.actions:
            made[action] = action.function(*map(value_of, action.operands))
        return value_of(self.result)

    def describe(self) -> list[str]:
        names = {action: f"made_{number}" for number, action in enumerate(self.actions)}

        def text_of(operand: Operand) -> str:
            if isinstance(operand, Fixed) and type(operand.value) in (bool, int, float, str, type(None)):
                return repr(operand.value)
            if isinstance(operand, Source):
                return operand.label
            return names[operand] if isinstance(operand, Action) else f"outputs[{operand.position}]"

        def call_of(action: Action) -> str:
            return f"{getattr(action.function, '__name__', 'call')}({', '.join(map(text_of, action.operands))})"

        return [*(f"{names[each]} = {call_of(each)}" for each in self.actions), f"return {text_of(self.result)}"]
