"""Fake tensors, and what a trace must know of any tensor: its storage and its version."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fastexec.compat.probe import TRACING
from fastexec.errors import DATA_DEPENDENT_REMEDY, Untraceable

FakeTensor = TRACING.class_at("torch._subclasses.fake_tensor:FakeTensor")
TorchDispatchMode = TRACING.class_at("torch.utils._python_dispatch:TorchDispatchMode")
DisableTorchFunction = TRACING("torch._C:DisableTorchFunction")
TensorBase: Any = TRACING("torch._C:TensorBase") or torch.Tensor
_FakeTensorMode = TRACING("torch._subclasses.fake_tensor:FakeTensorMode")
TRACING("torch:Tensor._version")
TRACING("torch:UntypedStorage._cdata")

#: A tensor's private attributes that tell of its history, which a fake does not share.
HISTORY = ("_base", "_version", "_backward_hooks")


def new_fake_mode() -> Any:
    """A mode in which a size that depends on data becomes a SymInt instead of an error."""
    return _FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_fallback_kernels=False)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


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
