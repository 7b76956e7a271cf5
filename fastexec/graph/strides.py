"""Gives fake results the strides that eager's have.

Fake tensors often predict others when an operand is not contiguous. Strides decide what is a view, in which order a
sum is taken and where random numbers go, so the real kernel is asked, on tensors of ones.
"""

import functools
from typing import Any, NamedTuple

import torch

from fastexec.compat import symbols, torch_ops, torch_state
from fastexec.graph.calls import leaves, map_leaves, name_of
from fastexec.graph.values import contiguous_strides

#: These are predicted well, and would take long.
_TRUSTED = ("mm", "addmm", "bmm", "baddbmm", "clone", "_to_copy", "convolution", "convolution_backward")
#: Other operators may rely on their integers being pivots or offsets.
_TAKE_ANY_INTEGERS = ("floor_divide", "index_fill", "max_unpool", "one_hot", "cat", "masked_fill", "nll_loss")


class _Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _now(size: Any) -> Any:
    return symbols.hint_of(size) if isinstance(size, torch.SymInt) else size


def _described(given: Any) -> Any:
    if isinstance(given, torch.Tensor):
        return _Layout(tuple(map(_now, given.shape)), tuple(map(_now, given.stride())), given.dtype)
    return tuple(map(_described, given)) if isinstance(given, (list, tuple)) else _now(given)


def _made(described: Any) -> Any:
    if type(described) is _Layout:
        sizes, strides, dtype = described
        extent = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True) if size)
        return torch.ones(extent, dtype=dtype, device="cpu").as_strided(sizes, strides)
    return list(map(_made, described)) if type(described) is tuple else described


@functools.lru_cache(maxsize=1024, typed=True)
def _real_layouts(op: Any, /, *args: Any, **kwargs: Any) -> list[Any] | None:
    with torch_state.without_dispatch_modes():
        given = {key: torch.Generator() if key == "generator" else _made(each) for key, each in kwargs.items()}
        try:
            return list(map(_described, leaves(op(*map(_made, args), **given))))
        except (RuntimeError, LookupError, ValueError):  # ones are bad data for it, or the real call will raise too
            return None


def _relaid(fake: Any, real: Any) -> Any:
    predicted = _described(fake)
    if fake is None or real is None or predicted == real or predicted._replace(strides=real.strides) != real:
        return fake
    if all(type(size) is int for size in fake.shape):
        return fake.new_empty_strided(fake.shape, real.strides)
    if all(size <= 1 or a == b for size, a, b in zip(real.sizes, real.strides, predicted.strides, strict=True)):
        return fake
    strides, step = [1] * fake.ndim, 1
    for dim in sorted(range(fake.ndim), key=lambda dim: (real.strides[dim], real.sizes[dim], -dim)):
        strides[dim], step = step, step * fake.shape[dim]
    return fake.new_empty_strided(fake.shape, strides)


def with_eagers_strides(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, draws: bool) -> Any:
    """`result` is what `op` has made of these fakes, in new memory."""
    name, tensors = name_of(op), [each for each in leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if name in _TRUSTED or "attention" in name or "rnn" in name:
        return result
    layouts = list(map(_described, tensors))
    is_fourier = name.startswith("_fft_")  # for which torch 2.9 predicts wrong strides from any operand
    if not is_fourier and all(each.strides == contiguous_strides(each.sizes) for each in layouts):
        return result
    is_harmless = is_fourier or torch.Tag.pointwise in op.tags or name.startswith(_TAKE_ANY_INTEGERS)
    is_harmless |= all(each.dtype.is_floating_point or each.dtype in (torch.bool, torch.complex64) for each in layouts)
    if draws:
        is_harmless &= any(each.name == "generator" and each.kwarg_only for each in torch_ops.schema_of(op).arguments)
        kwargs = kwargs | {"generator": None}
    # Pointwise operators lay out their results by one rule on all devices. Others may differ from the CPU's.
    types = {each.device.type for each in (*tensors, *leaves(result)) if each is not None}
    if not is_harmless or "meta" in types or (types != {"cpu"} and torch.Tag.pointwise not in op.tags):
        return result
    found = _real_layouts(op, *map(_described, args), **{key: _described(each) for key, each in kwargs.items()})
    real = iter(found or ())
    return map_leaves(lambda fake: _relaid(fake, next(real, None)), result)
