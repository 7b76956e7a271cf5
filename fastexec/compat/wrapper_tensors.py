"""Tensor subclasses that only wrap other tensors, as torchao's quantized weights do, and can say which."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastexec.compat import torch_ops
from fastexec.compat.probe import Needs
from fastexec.compat.torch_tensors import DisableTorchFunction, FakeTensor, TorchDispatchMode
from fastexec.errors import Pervasive

_WRAPPERS = Needs("a function with quantized weights runs operation by operation")
_is_wrapper = _WRAPPERS("torch.utils._python_dispatch:is_traceable_wrapper_subclass")
#: Whether `__torch_function__` is in force. It is not where Dynamo has followed the overrides itself.
overrides_are_on = _WRAPPERS("torch._C:_is_torch_function_enabled")
_with_overrides = _WRAPPERS("torch._C:_EnableTorchFunction")

Block = Callable[[], contextlib.AbstractContextManager[Any]]


def is_wrapper(value: Any) -> bool:
    if type(value) in (torch.Tensor, torch.nn.Parameter, FakeTensor) or not issubclass(type(value), torch.Tensor):
        return False
    with DisableTorchFunction():
        return _WRAPPERS.met and _is_wrapper(value) and not value.is_nested and not value.requires_grad


class Blueprint:
    """All of a wrapper but the plain tensors in it, its *parts*. Those may lie in wrappers that it wraps in turn.

    It has what `__tensor_flatten__` gives, which Dynamo guards. With `is_whole`, it has the other attributes too.
    """

    def __init__(self, wrapper: Any, is_whole: bool = False) -> None:
        with DisableTorchFunction():
            self.kind, self._layout = type(wrapper), (wrapper.shape, wrapper.stride())
            names, self._context = wrapper.__tensor_flatten__()
        inside = {name: getattr(wrapper, name) for name in names}
        #: By attribute, the blueprint of a wrapper, or None for a part.
        self.inner = {name: Blueprint(each, is_whole) if is_wrapper(each) else None for name, each in inside.items()}
        self._others = {name: each for name, each in vars(wrapper).items() if is_whole and name not in inside}

    @property
    def paths(self) -> list[str]:
        """The attribute of each part, with dots where it lies deeper."""
        deeper = {name: [f".{path}" for path in inner.paths] for name, inner in self.inner.items() if inner}
        return [name + rest for name in self.inner for rest in deeper.get(name, [""])]

    @property
    def has_fixed_sizes(self) -> bool:
        is_fixed = all(type(each) is int for numbers in self._layout for each in numbers)
        return is_fixed and all(inner.has_fixed_sizes for inner in self.inner.values() if inner)

    def parts_of(self, wrapper: Any) -> list[torch.Tensor]:
        return [operator.attrgetter(path)(wrapper) for path in self.paths]

    def around(self, parts: Iterator[torch.Tensor]) -> torch.Tensor:
        """A new wrapper, which takes as many of `parts` as it needs."""
        inside = {name: inner.around(parts) if inner else next(parts) for name, inner in self.inner.items()}
        wrapper = self.kind.__tensor_unflatten__(inside, self._context, *self._layout)
        vars(wrapper).update(self._others)
        return wrapper

    def make_private(self, copy: Callable[[Any], Any]) -> None:
        """Replace the objects that it shares with the wrapper, which someone may change later."""
        self._context, self._others = copy(self._context), copy(self._others)
        for inner in filter(None, self.inner.values()):
            inner.make_private(copy)


class _WrappersFirst(TorchDispatchMode):
    def __init__(self, on_parts: Block) -> None:
        super().__init__()
        self._on_parts = on_parts

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(each not in (torch.Tensor, FakeTensor) for each in types):
            if torch.is_grad_enabled() and any(map(_needs_gradient, (*args, *(kwargs or {}).values()))):
                # Autograd would keep the wrapper, and run its code in the backward pass.
                raise Pervasive(f"a gradient passes through {op} of a tensor subclass", "call it under torch.no_grad()")
            return NotImplemented
        if op.namespace not in ("aten", "prim") and (composite := torch_ops.composite_kernel(op, of_any_library=True)):
            with self:  # in inference mode it arrives whole
                return composite(*args, **(kwargs or {}))
        with self._on_parts():
            return op(*args, **(kwargs or {}))


def _needs_gradient(given: Any) -> bool:
    if isinstance(given, (list, tuple)):
        return any(map(_needs_gradient, given))
    return type(given) is FakeTensor and given.requires_grad


@contextlib.contextmanager
def unwrapping(overrides: bool, on_parts: Block) -> Iterator[None]:
    """Let a wrapper's own code run, so that the modes that are on see only what it does to its parts.

    Each operator on plain tensors runs inside an `on_parts()` block.
    """
    with _with_overrides() if overrides else contextlib.nullcontext(), _WrappersFirst(on_parts):
        yield
