"""The private sides of torch.func: its closures, its wrappers of tensors and its trees."""

import contextlib
import types
from typing import Any

import torch

from fastexec.compat.probe import TRACING, Needs

TRANSFORMS = Needs("torch.func's transforms fall back")
_is_wrapped = TRANSFORMS("torch._C._functorch:is_functorch_wrapped_tensor")
_get_unwrapped = TRANSFORMS("torch._C._functorch:get_unwrapped")
_innermost = TRANSFORMS("torch._C._functorch:peek_interpreter_stack")
_clear_stack = TRANSFORMS("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
without_dispatch_modes = TRACING("torch.utils._python_dispatch:_disable_current_modes")
flatten = TRANSFORMS("torch.utils._pytree:tree_flatten")
unflatten = TRANSFORMS("torch.utils._pytree:tree_unflatten")

#: Each returns a closure, which keeps the function that it transforms in the cell `func`.
FACTORIES = (torch.func.vmap, torch.func.grad, torch.func.grad_and_value, torch.func.jacrev, torch.func.jacfwd)
_made: list[Any] = [factory(abs) for factory in FACTORIES if TRANSFORMS.met]
CLOSURES = {each.__code__: factory for factory, each in zip(FACTORIES, _made, strict=False)}
TRANSFORMS.met &= all("func" in code.co_freevars for code in CLOSURES)


def closure_with(like: Any, cells: dict[str, Any]) -> types.FunctionType:
    closure = tuple(types.CellType(cells[name]) for name in like.__code__.co_freevars)
    return types.FunctionType(like.__code__, like.__globals__, closure=closure)


def is_transforming() -> bool:
    return TRANSFORMS.met and _innermost() is not None


def outside_transforms() -> Any:
    return _clear_stack() if is_transforming() else contextlib.nullcontext()


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds the data of one that transforms have wrapped."""
    while type(tensor) is torch.Tensor and TRANSFORMS.met and _is_wrapped(tensor):
        tensor = _get_unwrapped(tensor)
    return tensor
