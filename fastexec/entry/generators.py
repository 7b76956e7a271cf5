"""Runs a generator as a split function, so that the tensor work between its `yield`s is traced."""

import inspect
import types
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from fastexec.bytecode.flow import Flow, flow_of
from fastexec.bytecode.states import MOVE, UNBOUND, Moved, exit_to
from fastexec.entry.miss import Handover
from fastexec.frontend.python.exits import CodePoint

if TYPE_CHECKING:
    from fastexec.entry.split import SplitFunction, Splits


def can_split(function: Any) -> bool:
    """Whether it is a generator function. One with `yield from` is not split, since CPython needs that in one piece."""
    plain = function.__func__ if type(function) is types.MethodType else function
    if type(plain) is not types.FunctionType or not plain.__code__.co_flags & inspect.CO_GENERATOR:
        return False
    return all(each.name != "SEND" for each in flow_of(plain.__code__).operations.values())


def start(splits: "Splits", function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `function(*args, **kwargs)`."""
    original = function(*args, **kwargs)
    if not can_split(function):
        return original
    flow = flow_of(original.gi_code)
    split = splits.function_of(CodePoint(flow, function.__globals__, flow.start))
    split.give_to_python([flow.start], exit_to(flow.start))
    if split.is_all_host_code:
        return original
    generator: Any = _run(splits.keeper(), split, [_first_frame(flow, original, function.__closure__ or ())])
    generator.__name__, generator.__qualname__ = original.__name__, original.__qualname__
    return generator


def _first_frame(flow: Flow, unstarted: Any, closure: tuple[types.CellType, ...]) -> Moved:
    arguments, slots = inspect.getgeneratorlocals(unstarted), list[Any]()
    for name in flow.slot_names[: len(flow.slot_names) - len(closure)]:
        if name in flow.code.co_cellvars:
            slots.append(types.CellType(arguments[name]) if name in arguments else types.CellType())
        else:
            slots.append(arguments.get(name, UNBOUND))
    return Moved(MOVE, (exit_to(flow.start),), (*slots, *closure))


def _run(splits: "Splits", split: "SplitFunction", parcel: list[Any]) -> Generator[Any, Any, Any]:
    """It holds `splits`, since a generator may outlive its jitted function."""
    rewritten: Callable[[Any], Any] = split.function
    # A rewritten generator returns a Handover where its frame is to move to newer code.
    while type(result := (yield from rewritten(parcel))) is Handover:
        rewritten, parcel = result
    return result
