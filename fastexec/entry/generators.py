"""Runs a generator expression of host code as a split function, so that its tensor work is traced too."""

import inspect
import types
from collections.abc import Callable, Generator, Iterator
from typing import Any

from fastexec.bytecode.flow import Flow
from fastexec.bytecode.rewrite import MOVE, UNBOUND, Moved, exit_to
from fastexec.entry.miss import Handover


def expression_called_at(flow: Flow, offset: int) -> types.CodeType | None:
    """The code of the generator expression that this call starts, if it starts one."""
    earlier = [each for each in flow.operations.values() if each.offset < offset]
    if not earlier or earlier[-1].name != "GET_ITER":
        return None
    # The stack holds the expression's function and its iterator. The first code that was loaded for them is its own.
    start = max(each.offset for each in earlier if flow.depths.get(each.offset) == flow.depths[offset] - 2)
    loaded = (each.instruction.argval for each in earlier if each.offset >= start)
    code = next((each for each in loaded if isinstance(each, types.CodeType)), None)
    return code if code and code.co_flags & inspect.CO_GENERATOR else None


def first_frame(flow: Flow, function: types.FunctionType, iterator: Iterator[Any]) -> Moved:
    """The frame with which `function(iterator)` would start."""
    code = flow.code
    own = flow.slot_names[1 : len(flow.slot_names) - len(code.co_freevars)]
    slots = iterator, *(types.CellType() if name in code.co_cellvars else UNBOUND for name in own)
    return Moved(MOVE, (exit_to(flow.start),), (*slots, *(function.__closure__ or ())))


def resumed(rewritten: Callable[[Any], Any], state: Any) -> Generator[Any, Any, None]:
    """A rewritten generator returns a Handover where its frame is to move to newer code."""
    while type(result := (yield from rewritten(state))) is Handover:
        rewritten, state = result
