"""Reads and writes at integer indices. indexed.cpp says how its kernels are called."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fastexec.graph.values import Buffer, Number, Size, Value, is_static, may_overlap
from fastexec.passes.select import Emitter
from fastexec.passes.table import DTYPES, FLOATS, require, rule
from fastexec.passes.windows import aten, axis, broadcast_sizes, copy, unsqueezed

_NOT_WALKED = -1


class Selection(NamedTuple):
    """The elements of a table that some indices name."""

    sizes: tuple[Size, ...]
    walked: Sequence[int]  # the table's dimension for each of those
    indices: dict[int, Value]  # by the table's dimension; they broadcast to `sizes`
    wraps: bool = False

    def emit(self, emit: Emitter, kernel: str, *reads: Value) -> None:
        require(all(each.dtype in (torch.int64, torch.int32) for each in self.indices.values()))
        require(0 not in (*self.sizes, *emit.out.sizes))
        reads += tuple(each.expanded(self.sizes) for each in self.indices.values())
        emit.kernel(kernel, [emit.out], reads, [int(self.wraps), *self.walked, *self.indices], may_fail=True)


def _subscript(table: Value, indices: Sequence[Value | None], wraps: bool = True) -> Selection:
    """As `table[indices]`, where None is a colon."""
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    require(given and len(indices) <= table.ndim)
    shared = broadcast_sizes(*given.values())
    others = [dim for dim in range(table.ndim) if dim not in given]
    place = min(given) if max(given) - min(given) + 1 == len(given) else 0
    before, after = others[:place], others[place:]
    return Selection(
        (*table.permuted(before).sizes, *shared, *table.permuted(after).sizes),
        (*before, *[_NOT_WALKED] * len(shared), *after),
        {dim: unsqueezed(each, *range(each.ndim, each.ndim + len(after))) for dim, each in given.items()},
        wraps,
    )


def _slices(table: Value, dim: int, index: Value, wraps: bool = False) -> Selection:
    require(index.ndim <= 1)
    return _subscript(table, [*[None] * axis(dim, table.ndim), index if index.ndim else unsqueezed(index, 0)], wraps)


def _elements(table: Value, dim: int, index: Value) -> Selection:
    """As `gather`. The kernel declines an index that is larger than the table."""
    require(index.ndim == table.ndim > 0 and index.dtype is torch.int64)
    dim = axis(dim, table.ndim)
    return Selection(index.sizes, [_NOT_WALKED if each == dim else each for each in range(table.ndim)], {dim: index})


def _read(emit: Emitter, table: Value, selection: Selection) -> None:
    require(emit.out.sizes == selection.sizes)
    selection.emit(emit, "gather", table)


@rule("index.Tensor _unsafe_index.Tensor", dtypes=DTYPES, exact=True)
def index(emit: Emitter, table: Value, indices: Sequence[Value | None]) -> None:
    _read(emit, table, _subscript(table, indices))


@rule("index_select", dtypes=DTYPES, exact=True)
def index_select(emit: Emitter, table: Value, dim: int, index: Value) -> None:
    _read(emit, table, _slices(table, dim, index))


@rule("gather", dtypes=DTYPES, exact=True)
def gather(emit: Emitter, table: Value, dim: int, index: Value, sparse_grad: bool) -> None:
    _read(emit, table, _elements(table, dim, index))


@rule("embedding", dtypes=DTYPES, exact=True)
def embedding(emit: Emitter, table: Value, index: Value, *for_the_gradient: Any) -> None:
    require(table.ndim == 2)
    _read(emit, table, _subscript(table, [index], wraps=False))


def _write(emit: Emitter, table: Value, selection: Selection, values: Value, adds: bool = False) -> None:
    require(values.dtype is table.dtype and (not adds or table.dtype in FLOATS | {torch.int64}))
    require(not any(may_overlap(emit.out, each) for each in (values, *selection.indices.values())))
    selection.emit(emit, "scatter_add" if adds else "scatter", values.expanded(selection.sizes), table)


def _as_tensor(emit: Emitter, number: Any, dtype: torch.dtype) -> Value:
    """One element, with no instruction that computes it."""
    if isinstance(number, Value):
        require(number.ndim == 0 and number.dtype is dtype)
        return number
    require(isinstance(number, (int, float)) and (dtype.is_floating_point or not isinstance(number, float)))
    constant = torch.tensor(emit.scalar(number, dtype), dtype=dtype, device="cpu")
    return Value(Buffer(dtype.itemsize, constant.device, constant), dtype, (), ())


@rule("scatter.value scatter_.value", dtypes=DTYPES, exact=True)
def scatter_number(emit: Emitter, table: Value, dim: int, index: Value, number: Any) -> None:
    _write(emit, table, _elements(table, dim, index), _as_tensor(emit, number, table.dtype))


@rule("scatter.src scatter_.src", dtypes=DTYPES, exact=True)
def scatter(emit: Emitter, table: Value, dim: int, index: Value, source: Value, adds: bool = False) -> None:
    require(source.ndim == index.ndim)
    for needed, there in zip(index.sizes, source.sizes, strict=True):
        require(needed == there or (is_static(needed, there) and needed < there))
    _write(emit, table, _elements(table, dim, index), source.window(index.sizes, source.strides), adds)


@rule("scatter_add scatter_add_", dtypes=DTYPES, exact=True)
def scatter_add(emit: Emitter, table: Value, dim: int, index: Value, source: Value) -> None:
    scatter(emit, table, dim, index, source, adds=True)


@rule("index_copy index_copy_", dtypes=DTYPES, exact=True)
def index_copy(emit: Emitter, table: Value, dim: int, index: Value, source: Value) -> None:
    selection = _slices(table, dim, index)
    require(source.sizes == selection.sizes and index.dtype is torch.int64)
    _write(emit, table, selection, source)


@rule("index_add index_add_", dtypes=DTYPES, exact=True)
def index_add(emit: Emitter, table: Value, dim: int, index: Value, source: Value, alpha: Any) -> None:
    selection = _slices(table, dim, index)
    require(source.sizes == selection.sizes and type(alpha) is int and alpha == 1)
    _write(emit, table, selection, source, adds=True)


@rule("index_fill.int_Scalar index_fill_.int_Scalar", dtypes=DTYPES, exact=True)
@rule("index_fill.int_Tensor index_fill_.int_Tensor", dtypes=DTYPES, exact=True)
def index_fill(emit: Emitter, table: Value, dim: int, index: Value, filling: Any) -> None:
    require(index.dtype is torch.int64)
    _write(emit, table, _slices(table, dim, index, wraps=True), _as_tensor(emit, filling, table.dtype))


@rule("index_put index_put_ _index_put_impl_ _unsafe_index_put", dtypes=DTYPES, exact=True)
def index_put(emit: Emitter, table: Value, indices: Any, values: Value, adds: bool, unsafe: bool = False) -> None:
    require(not isinstance(values, Number) and indices)
    first = indices[0]
    if len(indices) == 1 and first and first.dtype is torch.bool:
        require(not adds and values.ndim == 0 and values.dtype is table.dtype and not may_overlap(first, emit.out))
        require(first.ndim and first.sizes == table.sizes[: first.ndim])
        mask = unsqueezed(first, *range(first.ndim, table.ndim))
        op = aten.masked_fill_.Tensor if emit.call.written else aten.masked_fill.Tensor
        return emit.aten(op, emit.out, table, mask, values)
    selection = _subscript(table, indices)
    require(broadcast_sizes(values, table.window(selection.sizes, selection.sizes)) == selection.sizes)
    # Where indices repeat, eager's order of writes follows its operands' strides.
    lengths = [size for size, dim in zip(selection.sizes, selection.walked, strict=True) if dim == _NOT_WALKED]
    operands = (values, *selection.indices.values())
    require(sum(size != 1 for size in lengths) <= 1 or all(each.is_contiguous for each in operands))
    _write(emit, table, selection, values, adds)


@rule("embedding_dense_backward", dtypes=FLOATS | {torch.int64, torch.int32}, exact=True)
def embedding_backward(emit: Emitter, grad: Value, index: Value, rows: Size, padding: Size, scales: bool) -> None:
    out = emit.out
    selection = _subscript(out, [index], wraps=False)
    require(not scales and grad.sizes == selection.sizes and grad.dtype in FLOATS and is_static(rows, padding))
    selection.emit(emit, "scatter_add", grad)
    if 0 <= padding < rows:
        copy(emit, out.narrowed(0, padding, 1), 0)
