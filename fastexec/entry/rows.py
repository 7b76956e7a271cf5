"""Gives a rolled loop over a tensor the iterator of runtime/rows.h."""

from typing import Any

import torch

from fastexec.compat import torch_state
from fastexec.runtime import library

_TORCHS_METHODS = torch.Tensor.__iter__, torch.Tensor.unbind
#: For fewer rows, torch's own iterator is as fast.
_FEWEST_ROWS = 32


def lazily_if_tensor(iterable: Any) -> Any:
    """What a `for` in host code iterates over in the place of `iterable`."""
    if type(iterable) is not torch.Tensor or torch_state.interceptor() or torch_state.is_profiling():
        return iterable
    is_patched = (torch.Tensor.__iter__, torch.Tensor.unbind) != _TORCHS_METHODS or vars(iterable)
    is_dense = (
        iterable.is_cpu and iterable.layout is torch.strided and not (iterable.is_nested or iterable.is_quantized)
    )
    if is_patched or not is_dense or iterable.requires_grad or not iterable.dim() or len(iterable) < _FEWEST_ROWS:
        return iterable
    runtime, (first,) = library.runtime()[0], iterable.narrow(0, 0, 1).unbind()
    return runtime.Rows(first, len(iterable), iterable.stride(0)) if runtime.can_move(first) else iterable
