"""Fake tensors, and what a trace must know of any tensor: its storage and its version."""

import functools
import inspect
import threading
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fastexec.compat import public_names
from fastexec.compat.probe import TRACING
from fastexec.errors import DATA_DEPENDENT_REMEDY, Untraceable

FakeTensor = TRACING.class_at("torch._subclasses.fake_tensor:FakeTensor")
TorchDispatchMode = TRACING.class_at("torch.utils._python_dispatch:TorchDispatchMode")
_set_conj, _set_neg = TRACING("torch._C:_set_conj"), TRACING("torch._C:_set_neg")
DisableTorchFunction = TRACING("torch._C:DisableTorchFunction")
TensorBase = public_names.TensorBase
_FakeTensorMode = TRACING("torch._subclasses.fake_tensor:FakeTensorMode")
_as_meta_tensors = TRACING("torch._subclasses.fake_tensor:in_kernel_invocation_manager")
_swap_tensor_impl = TRACING("torch._C:_swap_tensor_impl")
is_view = TRACING("torch._C:TensorBase._is_view")
TRACING("torch:Tensor._version")
TRACING("torch:UntypedStorage._cdata")

#: A tensor's private attributes that tell of its history, which a fake does not share.
HISTORY = ("_base", "_backward_hooks")
BASE = "_base"
VERSION = "_version"


@functools.cache
def _start_autograd_without_gpus() -> None:
    """In a CUDA build that has no GPU, a fake mode makes up eight, for good (torch 2.13 and 2.16).

    Autograd would start a thread for each, and then refuse to run in forked workers. It counts devices only once.
    """
    if not torch.backends.cuda.is_built() or torch.cuda.is_available():
        return
    try:
        torch.Stream(device="cuda")
    except torch.AcceleratorError:  # the real driver still answers
        # A new thread has none of the caller's modes.
        thread = threading.Thread(target=lambda: torch.zeros((), device="cpu", requires_grad=True).backward())
        thread.start()
        thread.join()
    except RuntimeError:
        pass  # someone else's fake mode came first


class _ShapeEnv(ShapeEnv):
    def _get_user_frame(self) -> Any:
        """torch notes where each symbol comes from, for its logs. To find that line, it imports about 90 modules."""
        return inspect.currentframe()


def new_fake_mode() -> Any:
    """A mode in which a size that depends on data becomes a SymInt instead of an error."""
    _start_autograd_without_gpus()
    return _FakeTensorMode(shape_env=_ShapeEnv(), static_shapes=True, allow_fallback_kernels=False)


def pattern_of(fake: Any) -> torch.Tensor:
    """A meta tensor with the sizes, strides and dtype of a fake."""
    with DisableTorchFunction(), _as_meta_tensors(fake.fake_mode):
        return fake.detach()


def fake_of_pattern(fake_mode: Any, pattern: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A fake that shares the pattern's memory. Unlike any other way to make one, it computes nothing with its sizes."""
    with DisableTorchFunction():
        return FakeTensor(fake_mode, pattern, device)


def become(fake: torch.Tensor, other: torch.Tensor) -> None:
    """Make the Python object `fake` the tensor that `other` was."""
    _swap_tensor_impl(fake, other)


def is_plain_fake(tensor: Any) -> bool:
    """A fake that is made of a few Python numbers also keeps their values, which a skipped write would leave stale."""
    return type(tensor) is FakeTensor and tensor.constant is None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes this one to be a view of, or else itself, as after `detach()`."""
    with DisableTorchFunction():
        return tensor if tensor._base is None else tensor._base


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values as they are."""
    return tensor.is_conj() or tensor.is_neg() or tensor.is_quantized


def with_lazy_bits(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> torch.Tensor:
    """Mark a new tensor as lazily conjugated or negated, without making it a view."""
    if is_conj:
        _set_conj(tensor, True)
    if is_neg:
        _set_neg(tensor, True)
    return tensor


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def limit_of_fakes(error: Exception, name: str) -> Untraceable | None:
    """If a call failed only because its tensors are fake: why, in the user's terms."""
    text, kind = str(error), type(error).__name__
    if kind == "UnsupportedOperatorException" or "no fake impl" in text or "attempted to run this operator" in text:
        op = getattr(error, "func", name)
        return Untraceable(f"the op {op} has no fake kernel", "give it one with torch.library.register_fake")
    if "DataDependent" in kind or kind == "DynamicOutputShapeException" or "for tensor subclasses" in text:
        return Untraceable(f"{name}() makes Python code depend on the value of a tensor", DATA_DEPENDENT_REMEDY)
    return None
