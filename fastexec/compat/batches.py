"""Takes batched tensors apart: those of `torch.vmap`, and those of the older vmap behind `is_grads_batched=True`."""

from collections.abc import Callable, Sequence

import torch

from fastexec.compat import torch_func
from fastexec.compat.probe import Needs

Tensors = Sequence[torch.Tensor | None]

_BATCHES = Needs("a batched backward pass cannot create a graph")
_is_batched = _BATCHES("torch._C._functorch:is_batchedtensor")
_level_of = _BATCHES("torch._C._functorch:maybe_get_level")
_remove_dim = _BATCHES("torch._C._functorch:_remove_batch_dim")
_add_dim = _BATCHES("torch._C._functorch:_add_batch_dim")
_is_batched_the_old_way = _BATCHES("torch._C._functorch:is_legacy_batchedtensor")
_remove_old_dim = _BATCHES("torch:_remove_batch_dim")
_add_old_dim = _BATCHES("torch:_add_batch_dim")
_OLD_LEVELS = 64


def row_by_row(function: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
    """`function(tensors)`. If they are batched, it is called with plain tensors, once for each row of the batch."""
    present = [each for each in tensors if each is not None] if _BATCHES.met else []
    if batched := list(filter(_is_batched, present)):
        remove, add, levels = _remove_dim, _add_dim, [max(map(_level_of, batched))]
    elif batched := list(filter(_is_batched_the_old_way, present)):
        remove, add, levels = _remove_old_dim, _add_old_dim, list(reversed(range(_OLD_LEVELS)))
    else:
        with torch_func.outside_transforms():
            return function(tensors)
    # At a level that it lacks, a tensor is repeated as often as it is told to, so asking for no rows finds the levels.
    sizes = ((level, len(remove(each, level, 0, 0))) for level in levels for each in batched)
    level, size = next((level, size) for level, size in sizes if size)
    stacks = [None if each is None else remove(each, level, size, 0) for each in tensors]
    rows = [row_by_row(function, [None if each is None else each[at] for each in stacks]) for at in range(size)]
    return [None if column[0] is None else add(torch.stack(column), 0, level) for column in zip(*rows, strict=True)]
