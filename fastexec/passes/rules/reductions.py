"""Reductions and scans."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fastexec.graph.values import Value, is_static
from fastexec.passes.formulas import REALS
from fastexec.passes.quantities import Quantity
from fastexec.passes.select import Emitter
from fastexec.passes.table import DTYPES, FLOATS, HALVES, require, rule
from fastexec.passes.windows import as_lines, axes, converted, count_of, kept, may_be_within, on_lines, results_of

_COMPUTED = REALS | {torch.int64}
#: The conversions that kernels make as they read.
_WIDENINGS = {(torch.bool, torch.int64), (torch.float32, torch.float64), *((half, torch.float32) for half in HALVES)}
#: Kernels widen elements in a pass of its own, which ATen saves.
_MOST_WIDENED = 1 << 15


def _readable(emit: Emitter, x: Value, dtype: torch.dtype) -> Value:
    return x if (x.dtype, dtype) in _WIDENINGS else converted(emit, x, dtype)


def _total(kernel: str, emit: Emitter, x: Value, *args: Any) -> None:
    out, dims = emit.out, axes(args[0] if len(args) > 1 else None, x.ndim)
    require(out.dtype in (REALS if kernel == "mean" else _COMPUTED))
    require(kernel != "mean" or x.dtype is out.dtype or out.dtype in FLOATS)
    require(x.dtype not in HALVES or not emit.has_rival or may_be_within(x, _MOST_WIDENED))
    # Two terms have one order.
    require(not emit.exact or out.dtype is torch.int64 or (out.dtype in FLOATS and count_of(x, dims) in (1, 2)))
    emit.kernel(kernel, [kept(out, x, dims)], [_readable(emit, x, out.dtype)])


rule("sum sum.dim_IntList", dtypes=DTYPES, exact=True)(partial(_total, "sum"))
rule("mean mean.dim", dtypes=DTYPES, exact=True)(partial(_total, "mean"))
rule("prod prod.dim_int", dtypes=DTYPES, exact=True)(partial(_total, "prod"))


@rule("count_nonzero count_nonzero.dim_IntList", dtypes=DTYPES, exact=True)
def count_nonzero(emit: Emitter, x: Value, dim: Any) -> None:
    emit.kernel("sum", [kept(emit.out, x, axes(dim, x.ndim))], [converted(emit, x, torch.bool)])


@rule("trace", dtypes=_COMPUTED)
def trace(emit: Emitter, x: Value) -> None:
    require(x.ndim == 2 and x.sizes[0] == x.sizes[1] and x.dtype not in HALVES)
    _total("sum", emit, x.window(x.sizes[:1], [sum(x.strides)]))


def _extreme(kernel: str, emit: Emitter, x: Value, dim: Any = None, keepdim: bool = False) -> None:
    require(0 not in x.sizes and (x.dtype not in HALVES or not emit.has_rival or may_be_within(x, _MOST_WIDENED)))
    avoids_ties = emit.exact and x.dtype.is_floating_point
    out = kept(emit.out, x, axes(dim, x.ndim))
    emit.kernel(f"exact_{kernel}" if avoids_ties else kernel, [out], [x], may_decline=avoids_ties)


rule("amax max", dtypes=_COMPUTED | {torch.bool}, exact=True)(partial(_extreme, "amax"))
rule("amin min", dtypes=_COMPUTED | {torch.bool}, exact=True)(partial(_extreme, "amin"))


@rule("aminmax", dtypes=_COMPUTED | {torch.bool})
def aminmax(emit: Emitter, x: Value, dim: int | None, keepdim: bool) -> None:
    require(0 not in x.sizes)
    for kernel, out in zip(("amin", "amax"), results_of(emit), strict=True):
        emit.kernel(kernel, [kept(out, x, axes(dim, x.ndim))], [x])


def _truth(kernel: str, emit: Emitter, x: Value, dim: Any = None, keepdim: bool = False) -> None:
    require(emit.out.dtype is torch.bool and dim not in ([], ()) and 0 not in x.sizes)
    emit.kernel(kernel, [kept(emit.out, x, axes(dim, x.ndim))], [converted(emit, x, torch.bool)])


rule("any any.dim any.dims", dtypes=DTYPES, exact=True)(partial(_truth, "amax"))
rule("all all.dim all.dims", dtypes=DTYPES, exact=True)(partial(_truth, "amin"))
rule("_is_any_true", dtypes={torch.bool}, exact=True)(partial(_truth, "amax"))
rule("_is_all_true", dtypes={torch.bool}, exact=True)(partial(_truth, "amin"))


def _position(kernel: str, emit: Emitter, x: Value, dim: int | None, keepdim: bool) -> None:
    dims = axes(dim, x.ndim)
    *values, positions = (as_lines(kept(out, x, dims), dims) for out in results_of(emit))
    require(values or x.dtype is not torch.bool)
    require(not (values and emit.exact and x.dtype in HALVES))  # the bits of a NaN would change
    lines = as_lines(x, dims, emit)
    if x.dtype in HALVES:  # a float32 cannot count the elements of every line
        require(may_be_within(lines.permuted([-1]), 1 << 24))
    on_lines(emit, kernel, [values[0] if values else None, positions], [lines])


rule("argmax max.dim", dtypes=_COMPUTED | {torch.bool}, exact=True)(partial(_position, "argmax"))
rule("argmin min.dim", dtypes=_COMPUTED | {torch.bool}, exact=True)(partial(_position, "argmin"))


def _spread(kernel: str, emit: Emitter, x: Value, dim: Any, correction: Any, keepdim: bool) -> None:
    dims, correction = axes(dim, x.ndim), 1 if correction is None else correction
    count = count_of(x, dims)
    # With no degrees of freedom, eager warns. A size that changes between calls is at least 2.
    require(isinstance(correction, (int, float)) and correction < (count if is_static(count) else 2))
    dtype = torch.float32 if x.dtype in HALVES else x.dtype
    lines = as_lines(converted(emit, x, dtype), dims, emit)
    require(may_be_within(lines.permuted([-1]), 1 << 22))  # each is copied whole, to be computed in double
    wide = [out if out.dtype is dtype else Value.fresh(out.sizes, dtype) for out in results_of(emit)]
    writes = [as_lines(kept(out, x, dims), dims) for out in wide]
    on_lines(emit, kernel, [*writes, None][:2], [lines], correction)
    for out, computed in zip(results_of(emit), wide, strict=True):
        if out is not computed:
            Quantity(emit, computed).into(out)


rule("var.correction var_mean.correction", dtypes=REALS)(partial(_spread, "var"))
rule("std.correction std_mean.correction", dtypes=REALS)(partial(_spread, "std"))


def _norm(emit: Emitter, out: Value, x: Value, order: Any, dims: Sequence[int]) -> None:
    require(isinstance(order, (int, float)) and order in (1, 2, math.inf, -math.inf) and 0 not in x.sizes)
    require(x.dtype is out.dtype or (x.dtype, out.dtype) in _WIDENINGS)
    if order == 2 and count_of(x, dims) != 1:
        emit.kernel("norm", [kept(out, x, dims)], [x])
    else:
        abs(Quantity.of(emit, x)).reduced({math.inf: "amax", -math.inf: "amin"}.get(order, "sum"), dims, out)


@rule("linalg_vector_norm", dtypes=REALS)
def vector_norm(emit: Emitter, x: Value, order: Any, dim: Any, keepdim: bool, dtype: torch.dtype | None) -> None:
    _norm(emit, emit.out, x, order, axes(dim, x.ndim))


@rule("_foreach_norm.Scalar", dtypes=REALS)
def foreach_norm(emit: Emitter, tensors: Sequence[Value], order: Any, dtype: torch.dtype | None) -> None:
    require(tensors)
    for out, x in zip(results_of(emit), tensors, strict=True):
        _norm(emit, out, x, order, range(x.ndim))


@rule("logsumexp", dtypes=REALS)
def logsumexp(emit: Emitter, x: Value, dim: Sequence[int], keepdim: bool) -> None:
    require(dim)
    dims = axes(dim, x.ndim)
    on_lines(emit, "logsumexp", [as_lines(kept(emit.out, x, dims), dims)], [as_lines(x, dims, emit)])


def _scan(kernel: str, emit: Emitter, x: Value, dim: int, dtype: torch.dtype | None) -> None:
    out, dims = emit.out, axes(dim, x.ndim)
    require(out.dtype in _COMPUTED and x.ndim and (not emit.call.written or dtype in (None, x.dtype)))
    lines = as_lines(_readable(emit, x, out.dtype) if x.dtype is torch.bool else converted(emit, x, out.dtype), dims)
    require(lines.strides[-1] != 1 or not emit.has_rival or may_be_within(x, _MOST_WIDENED // 8))
    on_lines(emit, kernel, [as_lines(out, dims)], [lines])


rule("cumsum cumsum_", dtypes=DTYPES, exact=True)(partial(_scan, "cumsum"))
rule("cumprod cumprod_", dtypes=DTYPES, exact=True)(partial(_scan, "cumprod"))


def _rank(emit: Emitter, x: Value, dim: int, descending: bool, is_stable: bool) -> None:
    dims = axes(dim, x.ndim)
    writes = [as_lines(each, dims) for each in results_of(emit)]
    emit.kernel("rank", writes, [as_lines(x, dims)], [int(descending), int(is_stable)], may_decline=True)


@rule("topk", dtypes=FLOATS | {torch.int64}, exact=True)
def topk(emit: Emitter, x: Value, count: Any, dim: int, largest: bool, is_sorted: bool) -> None:
    require(is_sorted)
    _rank(emit, x, dim, largest, is_stable=False)


@rule("sort", dtypes=FLOATS | {torch.int64}, exact=True)
def sort(emit: Emitter, x: Value, dim: int, descending: bool) -> None:
    _rank(emit, x, dim, descending, is_stable=False)


@rule("sort.stable", dtypes=FLOATS | {torch.int64}, exact=True)
def stable_sort(emit: Emitter, x: Value, is_stable: bool | None, dim: int, descending: bool) -> None:
    require(is_stable is not None)
    _rank(emit, x, dim, descending, bool(is_stable))
