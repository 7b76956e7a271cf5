"""Runs the instructions of one frame of Thunder's interpreter, in place of Thunder's own loop.

That loop indexes the code anew for each call, and takes each instruction through several layers. This one keeps its
index, and itself carries out the instructions that only move a value, which are half of all.
"""

import dis
import enum
import functools
import inspect
import sys
import types
from typing import Any, NamedTuple

from fastexec.compat import light_interpreter as light

from thunder.core import interpreter as core

_NULL, _SIGNALS = core.Py_NULL(), core.INTERPRETER_SIGNALS
_RAISED = _SIGNALS.EXCEPTION_RAISED
#: From Python 3.12 on, Thunder's handlers count a jump from the next instruction.
_JUMPS_ARE_RELATIVE = sys.version_info >= (3, 12)
_MOVES = {
    "LOAD_FAST": "load",
    "LOAD_CONST": "constant",
    "STORE_FAST": "store",
    "POP_TOP": "pop",
    "PUSH_NULL": "null",
    **dict.fromkeys(("NOP", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS"), "nothing"),
}
_MAKERS = {
    inspect.CO_GENERATOR: "make_generator",
    inspect.CO_COROUTINE: "make_coroutine",
    inspect.CO_ASYNC_GENERATOR: "make_async_generator",
}


class _Step(NamedTuple):
    """An instruction. Positions count two-byte units of the code."""

    move: str | None  # what it does, if it only moves a value
    argument: Any
    position: int
    next_position: int
    instruction: dis.Instruction


@functools.lru_cache(maxsize=1024)
def _steps_of(code: types.CodeType) -> list[_Step]:
    """For each position, the instruction that is there, or else the next one."""
    instructions, steps = light.instructions_of(code), list[_Step]()
    ends = [*(each.offset for each in instructions[1:]), len(code.co_code)]
    for each, end in zip(instructions, ends, strict=True):
        step = _Step(_MOVES.get(each.opname), each.arg, each.offset // 2, end // 2, each)
        steps += [step] * (step.position + 1 - len(steps))
    return steps


@functools.cache
def _stack_effect(opcode: int, argument: int | None, has_jumped: bool) -> int:
    if sys.version_info < (3, 12) and dis.opname[opcode] in ("PRECALL", "CALL"):  # Thunder leaves all to the second
        return 0 if dis.opname[opcode] == "PRECALL" else -1 - (argument or 0)
    return dis.stack_effect(opcode, argument, jump=has_jumped)


def run_frame(frame: Any, compile_context: Any, context: Any, *, send_value: Any = _NULL) -> tuple[Any, enum.Enum]:
    """Run until the frame returns, yields or raises. Gives the value, and the signal that says which it was."""
    if send_value is not _NULL:
        frame.interpreter_stack.append(send_value)
    # A trace function may watch what built-in code calls. It has no business here, and would slow every call.
    watcher = sys.gettrace()
    if is_watched := type(watcher) is types.FunctionType:
        sys.settrace(None)
    context.frame_stack.append(frame)
    try:
        run = _run if len(context.frame_stack) > 1 else _run_with_room
        return run(frame, compile_context, context)
    finally:
        context.frame_stack.pop()
        if is_watched:
            sys.settrace(watcher)


def _run_with_room(*args: Any) -> tuple[Any, enum.Enum]:
    """CPython keeps its frames in chunks of 16 KB, and maps and unmaps one each time that a call crosses into it.

    A trace would do so thousands of times. This frame claims just over half a megabyte, so it gets a chunk of a whole
    one, and the frames of the trace fit in the rest.
    """
    return _run(*args)


_run_with_room.__code__ = _run_with_room.__code__.replace(co_stacksize=2**16)


def _run(frame: Any, compile_context: Any, context: Any) -> tuple[Any, enum.Enum]:
    steps, stack, slots = _steps_of(frame.code), frame.interpreter_stack, frame.localsplus
    handle, keeps_history = compile_context._opcode_interpreter, context._record_history
    # A trace may end at any instruction of the outermost frame, so there the handler must see them all.
    takes_moves = len(context.frame_stack) > 1 and not keeps_history
    while True:
        move, argument, position, next_position, instruction = steps[frame.inst_ptr]
        if move and takes_moves and not (move == "load" and slots[argument] is _NULL):
            if move == "load":
                stack.append(slots[argument])
            elif move == "store":
                slots[argument] = stack.pop()
            elif move == "constant":
                stack.append(frame.code.co_consts[argument])
            elif move == "pop":
                stack.pop()
            elif move == "null":
                stack.append(_NULL)
            frame.inst_ptr = next_position
            continue
        frame.inst_ptr = frame.lasti = position
        frame.inst, frame.positions, depth = instruction, instruction.positions, len(stack)
        if keeps_history:
            frame.nexti(instruction)
            context.record_interpreted_instruction(instruction)
        outcome = handle(instruction, frame)
        if outcome is None:
            frame.inst_ptr = next_position
        elif type(outcome) is int:
            frame.inst_ptr = next_position + outcome if _JUMPS_ARE_RELATIVE else outcome
        elif outcome is _RAISED:
            if not _enter_handler(frame, context):
                return _RAISED, _RAISED
            continue
        else:
            frame.inst_ptr = next_position
            return _result(frame, outcome, compile_context, context), outcome
        if len(stack) - depth != _stack_effect(instruction.opcode, argument, outcome not in (None, -1)):
            raise AssertionError(f"{instruction.opname} has changed the depth of the stack by {len(stack) - depth}")


def _enter_handler(frame: Any, context: Any) -> bool:
    """Go to the frame's handler for the exception that has been raised. False if it has none."""
    error, offset = context.curexc, 2 * frame.inst_ptr
    if error.__traceback__ is None:  # an `__exit__` method is given one
        error.__traceback__ = types.TracebackType(None, sys._getframe(), 0, 0)
    table = dis._parse_exception_table(frame.code)  # type: ignore[attr-defined]
    entry = next((each for each in table if each.start <= offset < each.end), None)
    if entry is None:
        return False
    frame.interpreter_stack[entry.depth :] = (frame.lasti, error) if entry.lasti else (error,)
    frame.inst_ptr, context.curexc = entry.target // 2, None
    return True


def _result(frame: Any, signal: enum.Enum, compile_context: Any, context: Any) -> Any:
    if signal in (_SIGNALS.RETURN_VALUE, _SIGNALS.YIELD_VALUE):
        return frame.interpreter_stack.pop()
    if signal is not _SIGNALS.RETURN_GENERATOR:
        raise NotImplementedError(f"{frame.inst.opname} gave {signal}")
    maker = next(name for flag, name in _MAKERS.items() if frame.code.co_flags & flag)
    return light.GLOBALS[maker](frame, compile_context, context)


light.GLOBALS["_run_frame"] = run_frame
