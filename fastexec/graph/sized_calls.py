"""Calls whose C++ reads the very values of sizes. Fakes with symbols run an equivalent, which reads none."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from fastexec.compat import symbols
from fastexec.graph import items
from fastexec.graph.calls import leaves

aten = torch.ops.aten


def has_symbols(*values: Any) -> bool:
    sizes = (each.shape if isinstance(each, torch.Tensor) else each for each in leaves(values))
    return any(isinstance(each, torch.SymInt) for each in leaves(list(sizes)))


def may_fix_sizes(name: str) -> bool:
    """Whether a call of this name may need an `equivalent`, or `symbols.keeping_sizes`."""
    return name.strip("_").startswith(("getitem", "setitem", "max_pool1d", "upsample_")) or name in symbols.FIX_SIZES


def equivalent(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    if name.strip("_") in ("getitem", "setitem") and isinstance(args[0], torch.Tensor):
        parts = items.parts_of(args[1])
        return _at_size if torch.SymInt in map(type, parts) and all(map(_takes_one_dimension, parts)) else None
    if name == "max_pool1d" and not kwargs.get("return_indices") and len(args) < 7 and has_symbols(args):
        return _max_pool1d if args[0].is_floating_point() else None
    if re.fullmatch(r"upsample_\w+\dd", name) and len(args) in (3, 4) and not kwargs and has_symbols(args):
        is_known = args[-1] is None or (type(args[-1]) in (list, tuple) and _can_scale(args[0].shape[2:], args[-1]))
        return functools.partial(_upsample, getattr(aten, name).default) if is_known else None
    return None


def _can_scale(sizes: Any, scales: Any) -> bool:
    """A size that varies stays a formula of integers only under a whole factor."""
    return all(type(size) is int or scale % 1 == 0 for size, scale in zip(sizes, scales, strict=False))


def _takes_one_dimension(part: Any) -> bool:
    """Or it is None or an ellipsis. A mask may take several."""
    if isinstance(part, torch.Tensor):
        return part.dim() > 0 and part.dtype is torch.int64
    return part is None or part is ... or type(part) in (int, slice, torch.SymInt)


def _at_size(tensor: torch.Tensor, index: Any, *value: Any) -> Any:
    """`x[:, n - 1]`, read or written. torch too selects by integers first."""
    parts, dim = items.parts_of(index), 0
    for part, count in zip(parts, items.dimensions(tensor, parts), strict=True):
        if type(part) is torch.SymInt:
            tensor = aten.select.int(tensor, dim, part)
        else:
            dim += count
    rest = tuple(part for part in parts if type(part) is not torch.SymInt)
    return tensor.__setitem__(rest, *value) if value else tensor[rest]


def _max_pool1d(*args: Any, **kwargs: Any) -> torch.Tensor:
    kwargs.pop("return_indices", None)
    return torch.max_pool1d_with_indices(*args, **kwargs)[0].contiguous()


def _upsample(op: Any, tensor: torch.Tensor, sizes: Any, *rest: Any) -> torch.Tensor:
    *align_corners, scales = rest
    if scales is None:
        return op(tensor, sizes, *align_corners)
    pairs = zip(tensor.shape[2:], scales, strict=True)
    sizes = [int(size * scale) if type(size) is int else size * int(scale) for size, scale in pairs]
    return op(tensor, sizes, *align_corners, *scales)
