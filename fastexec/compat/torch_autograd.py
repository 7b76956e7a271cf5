"""The private sides of autograd's Functions and nodes."""

from collections.abc import Callable
from typing import Any

import torch

from fastexec.compat.probe import Needs, probe

_EARLY_FREES = Needs("saved tensors are freed later")
_keeps_graph = _EARLY_FREES("torch._C._autograd:_get_current_graph_task_keep_graph")
_EARLY_FREES("torch._C:_FunctionBase.maybe_clear_saved_tensors")
_c_apply = probe("torch._C:_FunctionBase.apply", without="linking to autograd costs more")
_BelowAutograd = probe("torch._C:_AutoDispatchBelowADInplaceOrView", without="backward passes track their views")
probe("torch._C:_functions.MulBackward0._raw_saved_self", without="several outputs are not joined in one backward pass")


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without the Python layer that serves functorch, which the entry has already ruled out."""
    if _c_apply is None or not hasattr(function.apply, "__func__"):  # all of it is in C since torch 2.16
        return function.apply
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def release_saved_tensors(ctx: Any) -> None:
    """Let a backward pass free what was saved as it goes, unless the graph is retained."""
    if _EARLY_FREES.met and not _keeps_graph():
        ctx.maybe_clear_saved_tensors()


def saves_tensors(node: Any) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(node))


def marked_outputs(ctx: Any) -> tuple[Any, ...]:
    return (*getattr(ctx, "non_differentiable", ()), *getattr(ctx, "dirty_tensors", ()))


def has_separate_context_setup(function: type[torch.autograd.Function]) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def below_autograd(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Skip autograd's layers of each operation, for a function that changes no tensor of the user's."""
    if _BelowAutograd is None:
        return function

    def call(argument: Any) -> Any:
        with _BelowAutograd():
            return function(argument)

    return call
