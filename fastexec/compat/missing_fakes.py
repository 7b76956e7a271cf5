"""Fake kernels that torch lacks (optimizers, distributions, filters) or gets wrong (some dtypes)."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _like_first(first: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return first.new_empty(first.shape)


def _norm(name: str, first: torch.Tensor, *args: Any) -> tuple[Any, ...]:
    """With float32 parameters, a CPU gives their gradients and the statistics in float32, whatever the input."""
    result, *others = getattr(torch.ops.aten, name).default(first, *args)
    is_mixed = (
        first.is_cpu and first.itemsize == 2 and any(getattr(each, "dtype", None) is torch.float32 for each in args)
    )
    return result, *(each.float() if is_mixed and each is not None else each for each in others)


_NORMS = [f"native_{kind}_norm{suffix}" for kind in ("batch", "layer", "group") for suffix in ("", "_backward")]


def _attention(query: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """torch 2.9 has the sums in float32 even for float64."""
    result, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(query, *args, **kwargs)
    return result, sums.double() if query.dtype is torch.float64 else sums


def _unique(op: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    """torch 2.9 gives the inverse and the counts the dtype of the values."""
    values, *integers = op(*args, **kwargs)
    return values, *(each.long() for each in integers)


def _covariance(rows: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if rows.dim() > 2 or not rows.is_floating_point():
        raise RuntimeError("cov() is traced only for floating-point tensors of two or fewer dimensions")
    has_weights = any(kwargs.get(name) is not None for name in ("fweights", "aweights"))
    if has_weights and (rows.dim() == 0 or rows.shape[-1] == 1):
        raise RuntimeError("cov() may write zeros into a single observation that has a weight, which no schema tells")
    return rows.new_empty((len(rows),) * 2 if rows.dim() == 2 and len(rows) != 1 else ())


_UNIQUES = ("_unique2", "unique_dim", "unique_consecutive")
_FUSED = ("sgd", "adagrad", "adam", "adamw")
_RESULT_LIKE_FIRST = ("_sample_dirichlet", "_dirichlet_grad", "_standard_gamma", "_standard_gamma_grad", "binomial")

#: By the operator's name.
FAKE_KERNELS: dict[str, Callable[..., Any]] = {
    **{f"aten::_fused_{name}_{overload}": _nothing for name in _FUSED for overload in ("", ".tensor_lr")},
    **{f"aten::{name}": functools.partial(_norm, name) for name in _NORMS},
    **{f"aten::{name}": _like_first for name in _RESULT_LIKE_FIRST},
    "aten::_scaled_dot_product_flash_attention_for_cpu": _attention,
    **{f"aten::{name}": functools.partial(_unique, getattr(torch.ops.aten, name).default) for name in _UNIQUES},
    "aten::cov": _covariance,
}
