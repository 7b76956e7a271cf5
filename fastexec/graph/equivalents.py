"""Some calls read numbers or tensors where the dispatcher does not see it. Fakes run an equivalent in their place.

The trace still has the user's call; the equivalent gives its nodes.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
import torch

from fastexec.compat import thunder_core as core
from fastexec.compat import torch_ops
from fastexec.graph.branches import buffer_of, written_by
from fastexec.graph.calls import facts_of, leaves, map_leaves, name_of
from fastexec.graph.nodes import AtenCall
from fastexec.graph.observer import Observer
from fastexec.graph.scalars import Scalar, example_of
from fastexec.graph.values import Buffer, Number

aten = torch.ops.aten
_LITERALS = (torch.tensor, torch.as_tensor)
_LITERAL_DTYPES = (torch.float32, torch.float64, torch.int64, torch.bool)
_LONGEST_LITERAL = 256


class NeedsViews(Exception):
    """The trace has copied an item, `x[i]`, that must share memory with `x`."""


def _as_tensor(number: Any, dtype: torch.dtype) -> torch.Tensor:
    return number if isinstance(number, torch.Tensor) else torch.scalar_tensor(number, dtype=dtype, device="cpu")


def _real(value: Any) -> Any:
    return torch.zeros(value.shape, dtype=value.dtype) if isinstance(value, torch.Tensor) else example_of(value)


def without_numpy(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """torch takes a scalar of NumPy for Python's number, except when it chooses a tensor's dtype by it."""

    def is_numpys(each: Any) -> bool:
        return isinstance(each, Scalar) and isinstance(each.example, numpy.number)

    def plain(each: Any) -> Any:
        return each.compute(type(each.example.item()), each) if is_numpys(each) else each

    if not any(map(is_numpys, leaves((args, kwargs)))):
        return args, kwargs
    if function in _LITERALS and args and kwargs.get("dtype") is None:
        kwargs = kwargs | {"dtype": function(map_leaves(_real, args[0])).dtype}
    return map_leaves(plain, (args, kwargs))


def with_numbers(name: str, seen: Observer, args: Any, kwargs: dict[str, Any], count: int) -> AtenCall | None:
    """No stand-in passes for a `double`. If the call was just the operator of its name, put the numbers in by hand."""
    if len(seen.ops) != 1 or len(seen.nodes) != 1 or name_of(seen.ops[0]) != name:
        return None
    node, schema = seen.nodes[0], torch_ops.schema_of(seen.ops[0]).arguments
    assert isinstance(node, AtenCall)
    given = [args[at] if at < len(args) else kwargs.get(each.name) for at, each in enumerate(schema)]
    places = [at for at, each in enumerate(given) if isinstance(each, Number) and each.dtype is torch.float64]
    if len(places) != count or any(str(schema[at].type) != "float" for at in places):
        return None
    return replace(node, args=tuple(given[at] if at in places else each for at, each in enumerate(node.args)))


def literal(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """For `torch.tensor` of lists with tensors or changing numbers in them."""
    if function not in _LITERALS or not args or isinstance(args[0], torch.Tensor):
        return None
    items = list(leaves(args[0]))
    tensors = [each for each in items if isinstance(each, torch.Tensor)]
    if not (tensors or any(isinstance(each, Scalar) for each in items)) or len(items) > _LONGEST_LITERAL:
        return None
    if kwargs.get("requires_grad") or any(each.numel() != 1 or not each.is_cpu for each in tensors):
        return None
    like = function(*map_leaves(_real, args), **kwargs)
    floats = [torch.as_tensor(_real(each)).is_floating_point() for each in items]
    # Only these conversions can neither fail nor round otherwise than by way of a Python number.
    if not like.is_cpu or like.dtype not in _LITERAL_DTYPES[: 2 if any(floats) else 4] or like.numel() != len(items):
        return None
    if any(isinstance(each, complex) for each in items) or any(each.is_complex() for each in tensors):
        return None

    def build(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        wide = torch.float64 if like.is_floating_point() else torch.int64
        pieces = [_as_tensor(each, wide).detach().reshape(()) for each in leaves(data)]
        pieces = [(each if each.is_floating_point() else each.to(wide)).to(like.dtype) for each in pieces]
        return torch.stack(pieces).view(like.shape)

    return build


def _is_position(part: Any) -> bool:
    """Whether this part of an index is an int that is known only when the trace runs."""
    if isinstance(part, torch.Tensor):
        return not part.dim() and part.dtype in (torch.int64, torch.int32)
    return isinstance(part, Scalar) and type(part.example) is int


def _parts(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def selects(name: str, args: tuple[Any, ...]) -> bool:
    """Whether this is `x[i]` or `x[i] = v`, where eager takes a view of `x` at a place that is not known yet."""
    if name not in ("__getitem__", "__setitem__") or not any(map(_is_position, _parts(args[1]))):
        return False

    def is_basic(part: Any) -> bool:
        if type(part) is slice:
            return all(each is None or type(each) is int for each in leaves(part))
        return part is None or part is ... or type(part) is int or _is_position(part)

    return all(map(is_basic, _parts(args[1]))) and sum(part is ... for part in _parts(args[1])) <= 1


def some_item(index: Any) -> Callable[..., torch.Tensor]:
    """Takes a view like the one that eager takes."""
    first = tuple(0 if _is_position(part) else part for part in _parts(index))
    return lambda tensor, *_: tensor[first]


def _indexed(tensor: torch.Tensor, index: Any, moving: list[bool]) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
    """The view that the known parts of `index` take, and the rest as the indices that ATen expects."""
    parts, indices = _parts(index), list[torch.Tensor | None]()
    unnamed = tensor.dim() - sum(part is not None and part is not ... for part in parts)
    for part, moves in zip(parts, moving, strict=True):
        if moves:
            indices.append(_as_tensor(part, torch.int64))
        elif type(part) is not int:
            indices += [None] * (unnamed if part is ... else 1)
    while indices[-1] is None:
        indices.pop()
    return tensor[tuple(slice(None) if moves else part for part, moves in zip(parts, moving, strict=True))], indices


def _get_item(like: torch.Tensor, moving: list[bool], tensor: torch.Tensor, index: Any) -> torch.Tensor:
    item = aten.index.Tensor(*_indexed(tensor, index, moving))
    # Some results depend on strides in their last bits.
    return item if item.stride() == like.stride() else item.new_empty_strided(like.shape, like.stride()).copy_(item)


def _set_item(like: torch.Tensor, moving: list[bool], tensor: torch.Tensor, index: Any, value: Any) -> None:
    item = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    item[...] = value if isinstance(value, torch.Tensor) else torch.scalar_tensor(value, dtype=like.dtype)
    aten.index_put_.default(*_indexed(tensor, index, moving), item)


def item_access(name: str, args: tuple[Any, ...]) -> Callable[..., Any] | None:
    """For a call that `selects`. Must be called in the fake mode."""
    like = some_item(args[1])(args[0].detach())
    if not like.numel() or not like.is_cpu or 0 in args[0].stride():
        return None
    return functools.partial(
        _get_item if name == "__getitem__" else _set_item, like, list(map(_is_position, _parts(args[1])))
    )


class CopiedItem(NamedTuple):
    item: Buffer
    whole: Buffer
    position: int  # of the call


def require_unnoticed(
    copies: Sequence[CopiedItem], body: Sequence[core.BoundSymbol], inputs: set[Buffer], outputs: Sequence[Any]
) -> None:
    """Raise NeedsViews unless the trace does the same with each of these copies as with a view."""
    if not copies:
        return
    written, returned = written_by(body), {buffer_of(each) for each in outputs if isinstance(each, core.Proxy)}
    last_use = {buffer_of(proxy): at for at, bsym in enumerate(body) for proxy in bsym.flat_proxy_args}
    unseen = [bsym for bsym in body if facts_of(bsym).opaque or facts_of(bsym).irregular]
    shared = inputs | {buffer_of(proxy) for bsym in unseen for proxy in bsym.flat_proxy_args}
    for item, whole, position in reversed(copies):
        end = len(body) if item in returned else last_use.get(item, position)
        last_use[whole] = max(last_use.get(whole, end), end)  # it may be a copied item itself
        changed = written_by(body[position : end + 1])
        is_stale = whole in changed or (whole in inputs and changed & inputs)
        if is_stale or item in written or item in shared or (item in returned and whole in returned | shared):
            raise NeedsViews
        if item in returned:
            returned.add(whole)
