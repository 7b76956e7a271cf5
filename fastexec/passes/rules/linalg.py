"""Solves and factorizations of small matrices. solve.cpp says how its kernels are called."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fastexec.graph.values import Value
from fastexec.passes.select import Emitter
from fastexec.passes.table import FLOATS, require, rule
from fastexec.passes.windows import broadcast_sizes, results_of, unsqueezed

_DTYPES = FLOATS | {torch.int32}


def _transposed(x: Value, does: bool = True) -> Value:
    require(x.ndim >= 2)
    return x.permuted([*range(x.ndim - 2), -1, -2]) if does else x


def _padded(x: Value, count: int) -> Value:
    """With `count` more dimensions at the end."""
    return unsqueezed(x, *range(x.ndim, x.ndim + count))


def _row(x: Value) -> Value:
    return unsqueezed(x, x.ndim - 1)


def _call(emit: Emitter, kernel: str, writes: Sequence[Value], reads: Sequence[Value], *flags: bool) -> None:
    """The kernel declines matrices of the wrong sizes."""
    require(all(each.ndim >= 2 for each in (*writes, *reads)) and reads[0].dtype in FLOATS)
    require(len({each.dtype for each in (*writes, *reads)} - {torch.int32}) == 1 and reads[-1].dtype in FLOATS)
    batch = writes[0].sizes[:-2]
    require(broadcast_sizes(*(each.permuted(range(each.ndim - 2)) for each in reads)) == batch)
    expanded = [each.expanded((*batch, *each.sizes[-2:])) for each in reads]
    emit.kernel(kernel, writes, expanded, [int(each) for each in flags], may_fail=True)


@functools.cache
def _transposes_contiguous_matrices(op: Any, operands: int) -> bool:
    """Some versions of torch factor the transpose of a contiguous matrix, which saves a copy."""
    matrix = torch.tensor([[2.0, 0.0], [1.0, 2.0]], dtype=torch.float32, device="cpu")
    return any(each.ndim == 2 and each[0, 1] == 1 for each in op(*[matrix] * operands))


def _factors_the_transpose(emit: Emitter, a: Value, operands: int) -> bool:
    """Whether torch would, for this matrix. Its derivatives count on that, so the rule declines if it cannot tell."""
    if not _transposes_contiguous_matrices(emit.call.op, operands):
        return False
    # Strides that are formulas may be those of a contiguous matrix without showing it.
    require(a.ndim >= 2 and (a.is_contiguous or a.is_static or a.strides[-1] != 1))
    return a.is_contiguous


@rule("_linalg_solve_ex", dtypes=_DTYPES)
def solve(emit: Emitter, a: Value, b: Value, left: bool, checks: bool) -> None:
    out, lu, pivots, status = results_of(emit)
    require(left)
    if b.ndim == 1 or b.sizes == a.sizes[:-1]:
        out, b = _padded(out, 1), _padded(b, 1)
    transposes = _factors_the_transpose(emit, a, 2)
    _call(emit, "solve", [out, lu, _row(pivots), _padded(status, 2)], [_transposed(a, transposes), b], transposes)


@rule("linalg_lu_solve", dtypes=_DTYPES)
def lu_solve(emit: Emitter, lu: Value, pivots: Value, b: Value, left: bool, adjoint: bool) -> None:
    require(pivots.dtype is torch.int32 and pivots.sizes == lu.sizes[:-1] and pivots.ndim)
    reads = [lu, _row(pivots), _transposed(b, not left)]
    _call(emit, "lu_solve", [_transposed(emit.out, not left)], reads, adjoint == left)


@rule("linalg_inv_ex", dtypes=_DTYPES)
def inverse(emit: Emitter, a: Value, checks: bool) -> None:
    out, status = results_of(emit)
    _call(emit, "inverse", [out, _padded(status, 2)], [a])


@rule("_linalg_det _linalg_slogdet", dtypes=_DTYPES)
def determinant(emit: Emitter, a: Value) -> None:
    *numbers, lu, pivots = results_of(emit)
    writes = [*(_padded(each, 2) for each in numbers), lu, _row(pivots)]
    a = _transposed(a, _factors_the_transpose(emit, a, 1))
    _call(emit, "det" if len(numbers) == 1 else "slogdet", writes, [a], len(numbers) == 2)


@rule("linalg_cholesky_ex", dtypes=_DTYPES)
def cholesky(emit: Emitter, a: Value, upper: bool, checks: bool) -> None:
    out, status = results_of(emit)
    _call(emit, "cholesky", [_transposed(out, not upper), _padded(status, 2)], [_transposed(a, not upper)])


@rule("linalg_solve_triangular", dtypes=FLOATS)
def solve_triangular(emit: Emitter, a: Value, b: Value, upper: bool, left: bool, has_unit_diagonal: bool) -> None:
    out, a, b = (_transposed(each, not left) for each in (emit.out, a, b))
    _call(emit, "solve_triangular", [out], [a, b], upper == left, has_unit_diagonal)


@rule("cholesky_solve", dtypes=FLOATS)
def cholesky_solve(emit: Emitter, b: Value, factor: Value, upper: bool) -> None:
    _call(emit, "cholesky_solve", [emit.out], [factor, b], upper)
