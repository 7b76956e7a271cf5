"""Drives Thunder's bytecode interpreter with our handlers, for one trace at a time.

The interpreter reports an exception by a signal value. This module turns signals into exceptions and
back, so that handlers are ordinary Python, and it hides what differs between Python versions.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from fastexec.compat import frame_loop
from fastexec.compat import light_interpreter as light

from thunder.core import interpreter as core

Frame = Any  # a core.InterpreterFrame, whose annotations allow for provenance wrappers, which we do not use
#: Returned by an opcode handler that only watched, so that Thunder's handler runs too.
PROCEED = object()
#: The globals of frames that belong to the interpreter itself.
INTERNAL_GLOBALS = light.GLOBALS
#: What an empty slot holds, and the place on the stack beside a callable that is no method.
NULL = core.Py_NULL()
_RAISED = core.INTERPRETER_SIGNALS.EXCEPTION_RAISED
_NULL_COMES_FIRST = sys.version_info < (3, 13)

OpcodeHandler = Callable[[dis.Instruction, Frame], Any]


class Abort(BaseException):
    """Ends a trace. It is no Exception, so that the traced code cannot catch it."""


def _failure(error: Exception) -> Abort:
    return Abort(f"Thunder's interpreter failed ({type(error).__name__}: {error})")


def _checked(result: Any) -> Any:
    if result is _RAISED:
        context = core.get_interpreterruntimectx()
        error, context.curexc = context.curexc, None
        if not isinstance(error, Exception):  # it would pass the handlers of the traced code unseen
            raise Abort(f"it raises {type(error).__name__}")
        raise error
    return result


def _signalling(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (core.InterpreterError, RecursionError) as error:  # eager raises neither, so nothing may catch them
        raise _failure(error) from None
    except Exception as error:
        return core.do_raise(error)


def _or_abort(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The traced code's exceptions are signalled, so one that is raised comes from the interpreter itself."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise _failure(error) from None


def _by_thunder(instruction: dis.Instruction, frame: Frame, context: Any) -> Any:
    """Run Thunder's handler for the instruction."""
    if (handler := light.HANDLERS.get(instruction.opname)) is None:
        raise Abort(f"Thunder's interpreter lacks the opcode {instruction.opname}")
    try:
        return handler(
            instruction,
            inst_ptr=frame.inst_ptr,
            stack=frame.interpreter_stack,
            globals_dict=frame.globals,
            try_stack=frame.try_stack,
            exception_stack=context.exception_stack,
            co=frame.code,
            frame=frame,
        )
    except Exception as error:
        raise _failure(error) from None


def _stops_generator(frame: Frame) -> bool:
    """Thunder's interpreter would end the generator quietly, where Python raises RuntimeError."""
    is_stop = isinstance(core.get_interpreterruntimectx().curexc, StopIteration)
    return is_stop and bool(frame.code.co_flags & inspect.CO_GENERATOR) and not is_inside_except_scope(frame)


@contextlib.contextmanager
def interpreting(on_call: Callable[..., Any], on_opcode: OpcodeHandler, log: list[Any] | None) -> Iterator[None]:
    """In this block, each call goes to `on_call(callee, *args, **kwargs)`, and each opcode to `on_opcode`."""

    def lookaside(callee: Any, /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(_signalling, on_call, callee)

    def opcode(instruction: dis.Instruction, frame: Frame) -> Any:
        result = _signalling(on_opcode, instruction, frame)
        if result is PROCEED:
            result = _by_thunder(instruction, frame, context)
        if result is _RAISED and _stops_generator(frame):
            raise Abort("a generator raises StopIteration")
        return result

    compile_context = core.InterpreterCompileCtx(opcode_interpreter=opcode, fn_lookaside=lookaside, callbacks={})
    context = light.new_runtime_context(record_history=log is not None)
    try:
        with core.interpreter_ctx(compile_context, context):
            yield
    finally:
        if log is not None:
            log += context.interp_log


def run_function(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Interpret the body of a Python function."""
    contexts = core.get_interpretercompilectx(), core.get_interpreterruntimectx()
    return _checked(_or_abort(light.run_function, *contexts, function, *args, **kwargs))


def resume_frame(code: types.CodeType, scope: dict[str, Any], offset: int, slots: list[Any], stack: list[Any]) -> Any:
    """Interpret the rest of a function, from the instruction at `offset`."""
    frame = light.new_frame(code, scope, slots)
    frame.interpreter_stack += stack
    frame.inst_ptr = offset // 2
    contexts = core.get_interpretercompilectx(), core.get_interpreterruntimectx()
    return _checked(_or_abort(frame_loop.run_frame, frame, *contexts)[0])


def return_now(frame: Frame, value: Any) -> Any:
    """An opcode handler returns this to end the frame, whatever its instruction."""
    frame.interpreter_stack.append(value)
    return core.INTERPRETER_SIGNALS.RETURN_VALUE


def is_outermost(frame: Frame) -> bool:
    return frames()[0] is frame and frame.globals is not INTERNAL_GLOBALS


def stack_of(frame: Frame) -> list[Any]:
    """The frame's stack, with `operator.call` below each callable that has a NULL beside it."""
    stack: list[Any] = []
    for value in frame.interpreter_stack:
        if value is NULL:
            stack.insert(len(stack) if _NULL_COMES_FIRST else -1, operator.call)
        else:
            stack.append(value)
    return stack


def restore_null(frame: Frame, depth: int) -> None:
    """Undo what `stack_of` does, for the two values from this depth up."""
    stack = frame.interpreter_stack
    if stack[-depth] is not NULL and stack[1 - depth] is not NULL:
        callee = stack[1 - depth]
        stack[-depth], stack[1 - depth] = (NULL, callee) if _NULL_COMES_FIRST else (callee, NULL)


def run_frame_builtin(builtin: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Run a builtin that looks at the running frame, such as `super`."""
    return _checked(light.rebound(core.default_lookaside(builtin))(*args))


def handled_exception() -> BaseException | None:
    """The exception that the traced code is handling."""
    return core.get_interpreterruntimectx().exception_stack[-1]


def frames() -> list[Frame]:
    """The frames being interpreted, outermost first."""
    return core.get_interpreterruntimectx().frame_stack


def push_global(instruction: dis.Instruction, frame: Frame, value: Any) -> None:
    """Finish LOAD_GLOBAL, whose low bit asks for the empty slot that a call expects."""
    pair = (NULL, value) if _NULL_COMES_FIRST else (value, NULL)
    frame.interpreter_stack.extend(pair if (instruction.arg or 0) & 1 else (value,))


def push_attribute(instruction: dis.Instruction, frame: Frame, value: Any) -> None:
    """Finish LOAD_ATTR or LOAD_METHOD. What is about to be called takes two places on the stack."""
    if not (instruction.opname == "LOAD_METHOD" or (sys.version_info >= (3, 12) and (instruction.arg or 0) & 1)):
        frame.interpreter_stack.append(value)
    elif type(value) is types.MethodType:
        frame.interpreter_stack += value.__func__, value.__self__
    else:
        frame.interpreter_stack += (NULL, value) if _NULL_COMES_FIRST else (value, NULL)


def comparison_of(instruction: dis.Instruction) -> tuple[str, bool]:
    """The operator of a COMPARE_OP, and whether its result is to be made a bool."""
    return instruction.argval, sys.version_info >= (3, 13) and bool((instruction.arg or 0) & 16)


@functools.lru_cache(maxsize=1024)
def has_handlers(code: types.CodeType) -> bool:
    """Whether the code has an `except`, `finally` or `with` block."""
    return dis.opmap["PUSH_EXC_INFO"] in code.co_code[::2]


def cleans_up(code: types.CodeType) -> bool:
    """Whether closing a generator with this code might run any of it."""
    instructions = light.instructions_of(code)
    index_at = {each.offset: index for index, each in enumerate(instructions)}
    clauses = [index + 1 for index, each in enumerate(instructions) if each.opname == "PUSH_EXC_INFO"]
    for index in clauses:
        if instructions[index].opname == "RERAISE":
            continue
        load, match, jump = instructions[index : index + 3]
        if match.opname != "CHECK_EXC_MATCH" or load.argval in ("BaseException", "GeneratorExit"):
            return True
        clauses.append(index_at.get(jump.argval, index + 1))
    return False


def open_context_managers(frame: Frame) -> list[types.CodeType]:
    """The `__exit__` methods of the frame's open `with` blocks. A generator's own frame speaks for its manager."""
    methods = (each.__func__ for each in frame.interpreter_stack if type(each) is types.MethodType)
    return [
        each.__code__
        for each in methods
        if getattr(each, "__name__", "") == "__exit__" and each is not contextlib._GeneratorContextManager.__exit__
    ]


def is_about_to_raise(frame: Frame) -> bool:
    """Whether the frame's current instruction is part of a `raise` statement."""
    later = (each.opname for each in light.instructions_of(frame.code) if each.offset >= frame.inst.offset)
    ends = ("RAISE_VARARGS", "RETURN_", "POP_", "STORE_", "JUMP", "FOR_ITER", "YIELD_")
    return next((name for name in later if name.startswith(ends)), "") == "RAISE_VARARGS"


def may_return_true(code: types.CodeType) -> bool:
    instructions = light.instructions_of(code)
    returned = (
        each if each.opname == "RETURN_CONST" else previous
        for previous, each in itertools.pairwise(instructions)
        if each.opname in ("RETURN_VALUE", "RETURN_CONST")
    )
    return any(not each.opname.endswith("_CONST") or each.argval for each in returned)


def is_inside_except_scope(frame: Frame) -> bool:
    """Whether an exception at the frame's current instruction would reach an `except` clause of that frame."""
    table = dis.Bytecode(frame.code).exception_entries  # type: ignore[attr-defined]
    if not table:
        return False
    instructions = light.instructions_of(frame.code)
    offset, visited = frame.inst.offset, set()
    while offset not in visited:
        visited.add(offset)
        handler = next((entry.target for entry in table if entry.start <= offset < entry.end), None)
        if handler is None:
            return False
        # `with` and `finally` handlers reach RERAISE first; a clause that can swallow matches or pops before that.
        for instruction in (each for each in instructions if each.offset >= handler):
            if instruction.opname in ("RERAISE", "WITH_EXCEPT_START"):
                offset = instruction.offset
                break
            if instruction.opname in ("CHECK_EXC_MATCH", "POP_EXCEPT") and not _is_cleanup(instructions, handler):
                return True
    return False


def _is_cleanup(instructions: tuple[dis.Instruction, ...], handler: int) -> bool:
    return next(each.opname for each in instructions if each.offset == handler) != "PUSH_EXC_INFO"
