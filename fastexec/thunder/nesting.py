"""Describes the strides of a gradient without its sizes, so that one backward pass serves all sizes."""

import functools
from collections.abc import Sequence
from typing import Any

#: The dimensions from the innermost on, each with how far its stride exceeds the extent of those before it. All of
#: these gaps are 0 in a dense tensor. An expanded dimension, whose stride is 0, is left out.
Nesting = tuple[tuple[int, int], ...]


def contiguous_nesting(rank: int) -> Nesting:
    return tuple((dim, 0) for dim in reversed(range(rank)))


@functools.lru_cache(maxsize=1024)
def nesting_of(sizes: tuple[int, ...], strides: tuple[int, ...]) -> Nesting:
    nesting, extent = [], 1
    for dim in sorted(range(len(sizes)), key=lambda dim: (strides[dim], sizes[dim] > 1, -dim)):
        if strides[dim]:
            nesting.append((dim, strides[dim] - extent))
            extent = strides[dim] * (sizes[dim] or 1)
    return tuple(nesting)


def strides_with(nesting: Nesting, sizes: Sequence[Any]) -> list[Any]:
    """The sizes may be SymInts."""
    strides, extent = [0] * len(sizes), 1
    for dim, gap in nesting:
        strides[dim] = extent + gap
        extent = strides[dim] * (sizes[dim] or 1)
    return strides
