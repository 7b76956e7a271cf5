"""Fake kernels for operators of optimizers and distributions that torch has none for."""

from collections.abc import Callable
from typing import Any

import torch


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _like_first(first: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return first.new_empty(first.shape)


_RESULT_LIKE_FIRST = ("_sample_dirichlet", "_dirichlet_grad", "_standard_gamma_grad", "binomial")

#: By the operator's name.
FAKE_KERNELS: dict[str, Callable[..., Any]] = {
    **{f"aten::_fused_{name}_{overload}": _nothing for name in ("sgd", "adagrad") for overload in ("", ".tensor_lr")},
    **{f"aten::{name}": _like_first for name in _RESULT_LIKE_FIRST},
}
