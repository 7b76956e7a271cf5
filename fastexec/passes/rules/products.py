"""Products of matrices and vectors. All are one kernel, which takes batches of matrices."""

from typing import Any

from fastexec.graph.values import Value
from fastexec.passes.select import Emitter
from fastexec.passes.table import FLOATS, HALVES, require, rule


def _as_batch(value: Value) -> Value:
    return value.expanded((1,) * (3 - value.ndim) + value.sizes)


def _product(emit: Emitter, out: Value, a: Value, b: Value, bias: Any = None, beta: Any = 0, alpha: Any = 1) -> None:
    """`a` and `b` are matrices, or batches of them, and the bias broadcasts to `out`."""
    require(all(each.dtype is out.dtype for each in emit.call.reads))
    require(out.buffer not in (a.buffer, b.buffer) and all(type(each) in (int, float) for each in (alpha, beta)))
    # Whether a NaN shows through an alpha of 0 depends on the routine that ATen picks.
    require(emit.scalar(alpha, out.dtype) != 0)
    out, a, b = map(_as_batch, (out, a, b))
    require(a.sizes[0] == b.sizes[0] and a.sizes[2] == b.sizes[1] and out.sizes == (*a.sizes[:2], b.sizes[2]))
    reads = [a, b]
    if bias is not None:
        require(bias.ndim <= emit.out.ndim)
        require(all(have in (1, want) for have, want in zip(_as_batch(bias).sizes, out.sizes, strict=True)))
        if emit.scalar(beta, out.dtype) != 0:
            reads.append(bias.expanded(out.sizes))
    emit.kernel("product", [out], reads, floats=(float(alpha), float(beta)), may_decline=True)


@rule("mm", dtypes=FLOATS | HALVES)
def mm(emit: Emitter, a: Value, b: Value) -> None:
    require(a.ndim == b.ndim == 2)
    _product(emit, emit.out, a, b)


@rule("addmm addmm_", dtypes=FLOATS | HALVES)
def addmm(emit: Emitter, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> None:
    require(a.ndim == b.ndim == 2)
    _product(emit, emit.out, a, b, bias, beta, alpha)


@rule("bmm", dtypes=FLOATS | HALVES)
def bmm(emit: Emitter, a: Value, b: Value) -> None:
    require(a.ndim == b.ndim == 3)
    _product(emit, emit.out, a, b)


@rule("baddbmm baddbmm_", dtypes=FLOATS | HALVES)
def baddbmm(emit: Emitter, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> None:
    require(a.ndim == b.ndim == 3)
    _product(emit, emit.out, a, b, bias, beta, alpha)


@rule("mv", dtypes=FLOATS | HALVES)
def mv(emit: Emitter, matrix: Value, vector: Value) -> None:
    require(matrix.ndim == 2 and vector.ndim == 1)
    _product(emit, emit.out, vector, matrix.permuted((1, 0)))


@rule("addmv addmv_", dtypes=FLOATS | HALVES)
def addmv(emit: Emitter, bias: Value, matrix: Value, vector: Value, beta: Any, alpha: Any) -> None:
    require(matrix.ndim == 2 and vector.ndim == 1)
    _product(emit, emit.out, vector, matrix.permuted((1, 0)), bias, beta, alpha)


@rule("dot vdot", dtypes=FLOATS | HALVES)
def dot(emit: Emitter, a: Value, b: Value) -> None:
    require(a.ndim == b.ndim == 1)
    _product(emit, emit.out, a, b.window((*b.sizes, 1), (*b.strides, 0)))
