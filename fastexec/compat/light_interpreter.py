"""The functions of Thunder's interpreter, on a copy of their globals that leaves out what we do not use.

Thunder notes the provenance of every value, and interprets helpers of its own. That would be most of the time of a
trace. Its own module stays as it is.
"""

import contextlib
import dis
import functools
import sys
import types
from typing import Any

from fastexec.compat import thunder_core  # noqa: F401  (imports Thunder)

from thunder.core import interpreter as core

GLOBALS: dict[str, Any] = dict(vars(core))
_NOTHING = contextlib.nullcontext()


def rebound(function: Any) -> Any:
    if type(function) is not types.FunctionType or function.__globals__ is not vars(core):
        return function
    copy = types.FunctionType(function.__code__, GLOBALS, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Stack(list[Any]):
    push, pop_wrapped, getitem_wrapped = list.append, list.pop, list.__getitem__

    def set_cur_instruction(self, instruction: Any) -> Any:
        return _NOTHING


class _Frame(core.InterpreterFrame):
    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts, interpreter_stack=_Stack(), _locals={})

    def get_or_make_python_frame(self) -> types.FrameType:
        """For each frame that an exception leaves, Thunder would start a thread to forge a traceback entry."""
        return sys._getframe()


def _same(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    return value


#: These handlers define a function only to have it interpreted, and all that it does is make this call.
_SHORTCUTS = {"_for_iter_handler": next, "_list_append_handler": list.append, "_list_extend_handler": list.extend}


def _interpret_call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Our lookaside takes every call, so only a history needs Thunder's own way to it."""
    if core.get_interpreterruntimectx()._record_history:
        return core._interpret_call(function, *args, **kwargs)
    if type(function) is types.FunctionType and function.__globals__ is GLOBALS:
        creator = function.__qualname__.partition(".")[0]
        if creator == "_setup_frame_and_run_python_function":  # it takes a cell from a closure, which is guarded
            return args[0][args[1]]
        if creator == "_super_lookaside":
            function, args = getattr, (*args, "cell_contents")
        else:
            function = _SHORTCUTS.get(creator, function)
    return core.get_interpretercompilectx()._fn_lookaside(function)(*args, **kwargs)


GLOBALS |= {name: rebound(value) for name, value in GLOBALS.items()}
GLOBALS |= dict.fromkeys(("wrap", "wrap_const", "unwrap", "const_callback"), _same)
GLOBALS |= dict.fromkeys(("load_fast_callback", "store_fast_callback"), _same)
GLOBALS |= dict.fromkeys(("local_callback", "freevar_callback"), lambda name, value, /, **details: value)
GLOBALS |= {"InterpreterFrame": _Frame, "_interpret_call": _interpret_call}
instructions_of = functools.lru_cache(maxsize=1024)(lambda code: tuple(dis.get_instructions(code)))
HANDLERS = {name: rebound(handler) for name, handler in core._default_opcode_handler_map.items()}
run_function = GLOBALS["_setup_frame_and_run_python_function"]


def new_frame(code: types.CodeType, scope: dict[str, Any], slots: list[Any]) -> Any:
    module = scope.get("__name__")
    return _Frame(code=code, localsplus=slots, globals=scope, names={}, qualname=code.co_qualname, module=module)


def new_runtime_context(record_history: bool) -> Any:
    """Only a history needs the caller's frame, to find which Thunder reads the source of all frames."""
    if record_history:
        return core.InterpreterRuntimeCtx(record_history=True, debug_log=None)
    context = object.__new__(core.InterpreterRuntimeCtx)
    scope = {"inspect": types.SimpleNamespace(stack=lambda: [None] * 3)}
    types.FunctionType(core.InterpreterRuntimeCtx.__init__.__code__, scope)(context, False, None)
    return context
