"""Tensor subclasses that only wrap other tensors, as torchao's quantized weights do, and can say which."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fastexec.compat.probe import Needs
from fastexec.compat.torch_tensors import FakeTensor, TorchDispatchMode

_WRAPPERS = Needs("a graph with quantized weights runs operation by operation")
_is_wrapper = _WRAPPERS("torch.utils._python_dispatch:is_traceable_wrapper_subclass")
_overrides_are_on = _WRAPPERS("torch._C:_is_torch_function_enabled")
_with_overrides = _WRAPPERS("torch._C:_EnableTorchFunction")


def is_wrapper(value: Any) -> bool:
    return _WRAPPERS.met and _is_wrapper(value) and not value.is_nested and not value.requires_grad


class Blueprint:
    """All of a wrapper but the tensors in it, which are its attributes `names`. Dynamo guards all this."""

    def __init__(self, wrapper: Any) -> None:
        self.kind, self._layout = type(wrapper), (wrapper.shape, wrapper.stride())
        self.names, self._context = wrapper.__tensor_flatten__()
        self.overrides = _overrides_are_on()  # they are off where Dynamo has followed them itself

    def around(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return self.kind.__tensor_unflatten__(dict(zip(self.names, parts, strict=True)), self._context, *self._layout)


class _WrappersFirst(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(each not in (torch.Tensor, FakeTensor) for each in types):
            return NotImplemented
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def unwrapping(overrides: bool) -> Iterator[None]:
    """Let a wrapper's own code run, so that the modes that are on see only what it does to its parts."""
    with _with_overrides() if overrides else contextlib.nullcontext(), _WrappersFirst():
        yield
