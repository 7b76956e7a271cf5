"""`x[i]`, `x[i] = v` and `x[i : i + n]` where `i` is known only when the trace runs.

Eager takes a view there, which a program cannot. Fakes gather and scatter instead, as long as nobody can tell.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fastexec.compat import thunder_core as core
from fastexec.graph.branches import buffer_of, written_by
from fastexec.graph.calls import facts_of, known_layout, leaves, make_call, map_leaves, name_of
from fastexec.graph.devices import has_programs
from fastexec.graph.fakes import has_known_sizes
from fastexec.graph.scalars import Scalar, TracedNumber, concrete, example_of
from fastexec.graph.values import Buffer

aten = torch.ops.aten
GET, SET = "__getitem__", "__setitem__"


class NeedsViews(Exception):
    """The trace has copied items that must share memory with their tensors. Its arguments are the calls' positions."""


def as_tensor(number: Any, dtype: torch.dtype) -> torch.Tensor:
    return number if isinstance(number, torch.Tensor) else torch.scalar_tensor(number, dtype=dtype, device="cpu")


def parts_of(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _moves(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return not part.dim() and part.dtype in (torch.int64, torch.int32)
    place = part.start if type(part) is slice else part
    return isinstance(place, Scalar) and type(place.example) is int


def _is_known(part: Any) -> bool:
    if type(part) is slice:
        return all(each is None or type(each) is int for each in leaves(part))
    return part is None or part is ... or type(part) is int


def selects(name: str, args: tuple[Any, ...]) -> bool:
    parts = parts_of(args[1]) if name in (GET, SET) else ()
    is_basic = all(_is_known(part) or _moves(part) for part in parts) and sum(part is ... for part in parts) <= 1
    return is_basic and any(map(_moves, parts))


def dimensions(tensor: torch.Tensor, parts: Sequence[Any]) -> list[int]:
    """How many of the tensor's dimensions each part takes."""
    unnamed = tensor.dim() - sum(part is not None and part is not ... for part in parts)
    return [unnamed if part is ... else part is not None for part in parts]


def slides(name: str, args: tuple[Any, ...]) -> bool:
    """Whether the index is a slice of one length, at a place from outside. If so, the trace is guarded on that."""
    parts = parts_of(args[1]) if selects(name, args) else ()
    moving = [at for at, part in enumerate(parts) if _moves(part)]
    if len(moving) != 1 or type(window := parts[moving[0]]) is not slice or window.step is not None:
        return False
    if type(example_of(window.stop)) is not int or any(isinstance(each, TracedNumber) for each in leaves(window)):
        return False
    dim = sum(dimensions(args[0], parts)[: moving[0]])
    size = args[0].shape[dim] if 0 <= dim < args[0].dim() else None
    is_inside = type(size) is int and window.start >= 0 and window.stop <= size
    return is_inside and concrete(window.stop - window.start) > 0


def ends_of_slices(index: Any) -> list[Any]:
    """The numbers that an equivalent does not need."""
    return [part.stop for part in parts_of(index) if type(part) is slice]


def some_item(index: Any) -> Callable[..., torch.Tensor]:
    """Takes a view like the one that eager takes."""

    def first(part: Any) -> Any:
        return slice(example_of(part.stop) - example_of(part.start)) if type(part) is slice else 0

    known = tuple(first(part) if _moves(part) else part for part in parts_of(index))
    return lambda tensor, *_: tensor[known]


def _indexed(tensor: torch.Tensor, index: Any, original: Any) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
    """The view that the known parts of `index` take, and the rest as the indices that ATen expects."""
    parts, indices = parts_of(original), list[torch.Tensor | None]()
    view = tensor[tuple(slice(None) if _moves(part) else part for part in parts)]
    for part, given, count in zip(parts, parts_of(index), dimensions(tensor, parts), strict=True):
        if not _moves(part):
            indices += [None] * (count if part is ... else type(part) is not int)
        elif type(part) is slice:
            length = example_of(part.stop) - example_of(part.start)
            indices.append(torch.arange(length, device=tensor.device) + as_tensor(given.start, torch.int64))
        else:
            indices.append(_index_into(view, len(indices), as_tensor(given, torch.int64)))
    while indices[-1] is None:
        indices.pop()
    return view, indices


def _index_into(tensor: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """For a tensor on a device, the host tests the index, as in eager. A bad one would end a GPU's whole context."""
    if tensor.is_cpu:
        return index.cpu()
    on_host = index.cpu()
    aten.index.Tensor(torch.zeros((), device="cpu").expand(tensor.shape[: dim + 1]), [*[None] * dim, on_host])
    return torch.empty((), dtype=torch.int64, device=tensor.device).fill_(on_host)


def _get(like: torch.Tensor, original: Any, tensor: torch.Tensor, index: Any) -> torch.Tensor:
    item = aten.index.Tensor(*_indexed(tensor, index, original))
    # Some results depend on strides in their last bits.
    return item if item.stride() == like.stride() else item.new_empty_strided(like.shape, like.stride()).copy_(item)


def _set(like: torch.Tensor, original: Any, tensor: torch.Tensor, index: Any, value: Any) -> None:
    item = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    given = as_tensor(value, like.dtype)
    if given.device != item.device and not given.dim():
        item.fill_(given)  # a copy from the host would wait for the device
    else:
        item[...] = given
    aten.index_put_.default(*_indexed(tensor, index, original), item)


def can_copy(tensor: torch.Tensor) -> bool:
    return has_programs(tensor.device) and has_known_sizes(tensor) and 0 not in (*tensor.stride(), *tensor.shape)


def equivalent(name: str, args: tuple[Any, ...]) -> Callable[..., Any]:
    """For a call that `selects`. Must be called in the fake mode."""
    return functools.partial(_get if name == GET else _set, some_item(args[1])(args[0].detach()), args[1])


class CopiedItem(NamedTuple):
    item: Buffer
    whole: Buffer
    position: int  # of the call


def _is_stored_back(body: Sequence[core.BoundSymbol], position: int, end: int) -> bool:
    """Whether these calls end as `x[i] += v` does, which writes to the item and then assigns it to its place."""

    def names(*values: Any) -> Any:
        return map_leaves(lambda each: each.name if isinstance(each, core.Proxy) else each, values)

    read, store, item = body[position], body[end], buffer_of(body[position].output)
    if name_of(getattr(store.sym, "function", None)) != SET or names(*store.args) != names(*read.args, read.output):
        return False
    index = {buffer_of(each) for each in read.flat_proxy_args[1:]}
    is_last_write = dict(facts_of(body[end - 1]).writes) == {item: 1} and not facts_of(body[end - 1]).uses_grad
    return is_last_write and written_by(body[position : end - 1]).isdisjoint((item, *index))


def require_copies_unseen(
    copies: Sequence[CopiedItem], body: list[core.BoundSymbol], inputs: set[Buffer], outputs: Sequence[Any]
) -> None:
    """Raise NeedsViews unless the trace does the same with each of these copies as with a view."""
    if not copies:
        return
    written, returned = written_by(body), {buffer_of(each) for each in outputs if isinstance(each, core.Proxy)}
    last_use = {buffer_of(proxy): at for at, bsym in enumerate(body) for proxy in bsym.flat_proxy_args}
    unseen = [bsym for bsym in body if facts_of(bsym).opaque or facts_of(bsym).irregular]
    shared = inputs | {buffer_of(proxy) for bsym in unseen for proxy in bsym.flat_proxy_args}
    seen = set[Buffer]()  # the tensors of which an item must be a view
    for item, whole, position in reversed(copies):
        end = len(body) if item in returned else last_use.get(item, position)
        last_use[whole] = max(last_use.get(whole, end), end)  # it may be a copied item itself
        is_stored_back = position + 1 < end < len(body) and _is_stored_back(body, position, end)
        changed = written_by(body[position : end + (not is_stored_back and not _stores_item(body, position, end))])
        may_change = whole in changed or (whole in inputs and changed & inputs) or item in shared
        shows = (item in written and not is_stored_back) or (item in returned and whole in returned | shared)
        if may_change or shows or (is_stored_back and any(each.item is whole for each in copies)):
            seen.add(whole)
        elif is_stored_back:
            store = body[end]  # it also counts the write to the item
            facts = replace(facts_of(store), writes=tuple((each, n + 1) for each, n in facts_of(store).writes))
            body[end] = make_call(store.sym.name, store.sym.function, facts, store.args, store.kwargs, store.output)
        if item in returned:
            returned.add(whole)
    if seen:
        # A program cannot take both a tensor and a view of it that moves.
        raise NeedsViews(*(each.position for each in copies if each.whole in seen))


def _stores_item(body: Sequence[core.BoundSymbol], position: int, end: int) -> bool:
    """Whether the last use is `y[j] = item`, with a row that is either the item's own or apart from it."""
    read, store = body[position], body[min(end, len(body) - 1)]
    if name_of(getattr(store.sym, "function", None)) != SET or store.args[2] is not read.output:
        return False
    are_rows = all(isinstance(each.args[1], core.Proxy) for each in (read, store))
    return are_rows and store.args[0] is read.args[0] and not known_layout(store.args[1]).ndim  # type: ignore[union-attr]
