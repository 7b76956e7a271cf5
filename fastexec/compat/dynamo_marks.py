"""Tells Dynamo what to do with our functions, in case it comes to run. It does not import Dynamo."""

from collections.abc import Callable
from typing import Any, TypeVar

from fastexec.compat.dispatcher import never_compile_alone
from fastexec.compat.probe import probe

#: Returns None unless Dynamo is waiting for this thread's frames.
frame_callback = probe(
    "torch._C:_dynamo.eval_frame.get_eval_frame_callback", without="calls can be slower after an error"
)
#: Dynamo traces the function in this attribute instead of the one that has it.
INLINE_AS = "_torchdynamo_inline"

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_traced(function: _Function) -> _Function:
    """Keep Dynamo out of `function` and all that it calls. Unlike `torch.compiler.disable`, it adds no wrapper."""
    never_compile_alone(function)
    vars(function)["_torchdynamo_disable"] = True  # or a caller's graph would inline it
    return function


def pass_for_method(call: Callable[..., Any]) -> None:
    """Dynamo in torch 2.9 fails on a module whose `__call__` has no `__func__`, which it compares with Module's."""
    vars(call)["__func__"] = None
