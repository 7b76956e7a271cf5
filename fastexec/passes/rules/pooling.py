"""Pooling over two dimensions, which torch also uses for one. pooling.cpp says how its kernels are called."""

from collections.abc import Sequence
from typing import Any

import torch

from fastexec.graph.values import Size, Value, is_static
from fastexec.passes.formulas import REALS
from fastexec.passes.select import Emitter
from fastexec.passes.table import FLOATS, require, rule
from fastexec.passes.windows import results_of

_ADAPTIVE = (0, 1, 0, 1) * 2


def window_settings(
    size: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[int]:
    settings = size, stride or size, padding, dilation
    require(all(len(each) in (1, 2) and is_static(*each) for each in settings))
    rows, columns = ([each[place] for each in settings] for place in (0, -1))
    require(all(each[0] > 0 and 2 * each[2] <= each[0] for each in (rows, columns)))
    return rows + columns


def _pool(emit: Emitter, kernel: str, x: Value, *ints: Size) -> None:
    require(x.ndim in (3, 4) and 0 not in (*x.sizes, *emit.out.sizes) and x.dtype is emit.out.dtype)
    require(x.dtype in (FLOATS if emit.exact else REALS))
    emit.kernel(kernel, results_of(emit), [x], ints, may_decline=True)


@rule("max_pool2d_with_indices", dtypes=REALS | {torch.int64}, exact=True)
def max_pool(emit: Emitter, x: Value, *settings: Any) -> None:
    _pool(emit, "max_pool", x, *window_settings(*settings[:4]), 0, 0)


@rule("max_pool2d_with_indices_backward", dtypes=FLOATS | {torch.int64}, exact=True)
def max_pool_backward(emit: Emitter, grad: Value, x: Value, *settings: Any) -> None:
    positions, planes = settings[-1], x.ndim - 2
    require(planes in (1, 2) and positions.sizes == grad.sizes and grad.sizes[:-2] == x.sizes[:-2])
    require(grad.dtype is x.dtype and x.dtype in FLOATS and positions.dtype is torch.int64)
    require(0 not in (*x.sizes, *grad.sizes))
    out, grad, positions = (each.expanded((1, *each.sizes)[-4:]) for each in (emit.out, grad, positions))
    emit.kernel("max_pool_backward", [out], [grad, positions], may_fail=True)


def _mean_pool(emit: Emitter, kernel: str, x: Value, *settings: Any) -> None:
    size, stride, padding, _, counts_padding, divisor = settings
    require(divisor != 0)
    _pool(emit, kernel, x, *window_settings(size, stride, padding, [1]), int(counts_padding), divisor or 0)


@rule("avg_pool2d", dtypes=REALS)
def mean_pool(emit: Emitter, x: Value, *settings: Any) -> None:
    _mean_pool(emit, "mean_pool", x, *settings)


@rule("avg_pool2d_backward", dtypes=REALS)
def mean_pool_backward(emit: Emitter, grad: Value, x: Value, *settings: Any) -> None:
    _mean_pool(emit, "mean_pool_backward", grad, *settings)


@rule("_adaptive_avg_pool2d", dtypes=REALS)
def adaptive_mean_pool(emit: Emitter, x: Value, sizes: Any) -> None:
    _pool(emit, "mean_pool", x, *_ADAPTIVE, 0, 0)


@rule("_adaptive_avg_pool2d_backward", dtypes=REALS)
def adaptive_mean_pool_backward(emit: Emitter, grad: Value, x: Value) -> None:
    _pool(emit, "mean_pool_backward", grad, *_ADAPTIVE, 0, 0)
