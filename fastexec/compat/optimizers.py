"""What torch's optimizers call that a trace must not look into, and the way to turn version counters back."""

from collections.abc import Sequence
from typing import Any

import torch

from fastexec.compat.probe import TRACING


def _existing(owner: Any, *names: str) -> list[Any]:
    return [getattr(owner, name) for name in names if hasattr(owner, name)]


#: They sort lists of tensors by device and dtype.
GROUPERS = _existing(torch._C, "_group_tensors_by_device_and_dtype")
#: Methods of an optimizer that raise while a CUDA graph is captured, and else do nothing.
CAPTURE_TESTS = _existing(
    torch.optim.Optimizer, "_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"
)
_set_versions = TRACING("torch._C:_autograd._unsafe_set_version_counter")


def set_versions(tensors: Sequence[torch.Tensor], versions: Sequence[int]) -> None:
    for tensor, version in zip(tensors, versions, strict=True):
        if not tensor.is_inference():
            _set_versions((tensor,), (version,))
