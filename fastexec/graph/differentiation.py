"""Autograd inside a trace: the functions that its calls name, and walks over the history of fakes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fastexec.compat import torch_autograd
from fastexec.compat.dispatcher import never_compile_alone

Gradients = Sequence[torch.Tensor | None]


def backward(tensors: Any, given: Any, holders: Sequence[torch.Tensor], old: Gradients, **options: Any) -> Gradients:
    """The `.grad`s that `holders` would have after the pass, if they had `old`. Only those tensors are changed."""
    for holder in holders:
        if not holder.is_leaf:
            holder.retain_grad()
    own = [each.grad for each in holders]
    try:
        for holder, grad in zip(holders, old, strict=True):
            holder.grad = grad
        torch.autograd.backward(tensors, given, **options)
        return [each.grad for each in holders]
    finally:
        for holder, grad in zip(holders, own, strict=True):
            holder.grad = grad


class Hook(NamedTuple):
    """What a backward pass does for a traced hook on an intermediate tensor."""

    tensor: torch.Tensor
    placeholder: torch.Tensor  # gets a copy of the gradient
    function: Callable[..., Any] | None  # of the gradient and `captured`; it returns a list of the new gradient
    captured: Sequence[Any]

    def run(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None:
            return None
        self.placeholder.copy_(grad)
        return self.function(grad, *self.captured)[0] if self.function else None


def gradients(outputs: Any, inputs: Any, given: Any, hooks: Sequence[Any] | None = None, **options: Any) -> Gradients:
    """If there is a list of `hooks`, even an empty one, those of `inputs` do not run: the trace has recorded them."""
    with contextlib.ExitStack() as stack:
        if hooks is not None:
            stack.enter_context(torch_autograd.without_hooks(inputs))
            for hook in map(Hook._make, hooks):
                stack.enter_context(hook.tensor.register_hook(hook.run))
        return torch.autograd.grad(outputs, inputs, given, **options)


def set_requires_grad(tensor: torch.Tensor, flag: bool) -> torch.Tensor:
    return tensor.requires_grad_(flag)


#: The calls that run autograd's engine. They read what earlier calls have saved, which is not among their arguments.
BACKWARD_PASSES = (backward, gradients)


def is_backward_pass(call: Any) -> bool:
    return any(getattr(call.sym, "function", None) is each for each in BACKWARD_PASSES)


class Spent(torch.autograd.Function):
    """Stands for a graph that a backward pass has freed."""

    @staticmethod
    def forward(ctx: Any, held: tuple[torch.Tensor, str], *sources: torch.Tensor) -> torch.Tensor:
        tensor, ctx.message = held
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> None:
        raise RuntimeError(ctx.message)


never_compile_alone(Spent.backward)
_apply_spent = torch_autograd.fast_apply(Spent)


def spent(tensor: torch.Tensor, message: str, *sources: torch.Tensor) -> torch.Tensor:
    return _apply_spent((tensor, message), *sources)


def history(nodes: Iterable[Any]) -> Iterator[Any]:
    """These nodes of autograd and all behind them, each once."""
    seen, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in reversed(node.next_functions)]


def leaves_behind(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    tensors = [each for each in tensors if each.requires_grad]
    nodes = history(each.grad_fn for each in tensors)
    found = [node.variable for node in nodes if torch_autograd.is_accumulator(node)]
    return list({id(each): each for each in (*found, *(each for each in tensors if each.is_leaf))}.values())


def why_spent(tensor: torch.Tensor) -> str | None:
    """Autograd's complaint, if each gradient of `tensor` needs something that was freed or overwritten."""
    complaints = {node: found for node in history([tensor.grad_fn]) if (found := torch_autograd.complaint_of(node))}
    cut_off = {id(node.variable) for node in history(complaints) if torch_autograd.is_accumulator(node)}
    is_spent = complaints and all(id(each) in cut_off for each in leaves_behind([tensor]))
    return next(iter(complaints.values())) if is_spent else None
