"""Some calls read numbers or tensors where the dispatcher does not see it. Fakes run an equivalent in their place.

The trace still has the user's call; the equivalent gives its nodes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy
import torch

from fastexec.compat import torch_ops
from fastexec.graph.calls import leaves, map_leaves, name_of
from fastexec.graph.items import as_tensor
from fastexec.graph.nodes import AtenCall
from fastexec.graph.observer import Observer
from fastexec.graph.scalars import Scalar, example_of
from fastexec.graph.values import Number

_LITERALS = (torch.tensor, torch.as_tensor)
_LITERAL_DTYPES = (torch.float32, torch.float64, torch.int64, torch.bool)
_LONGEST_LITERAL = 256


def _real(value: Any) -> Any:
    return torch.zeros(value.shape, dtype=value.dtype) if isinstance(value, torch.Tensor) else example_of(value)


def without_numpy(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """torch takes a scalar of NumPy for Python's number, except when it chooses a tensor's dtype by it."""

    def is_numpys(each: Any) -> bool:
        return isinstance(each, Scalar) and isinstance(each.example, numpy.integer | numpy.floating)

    def plain(each: Any) -> Any:
        return (
            each.compute(int if isinstance(each.example, numpy.integer) else float, each) if is_numpys(each) else each
        )

    if not any(map(is_numpys, leaves((args, kwargs)))):
        return args, kwargs
    if function in _LITERALS and args and kwargs.get("dtype") is None:
        kwargs = kwargs | {"dtype": function(map_leaves(_real, args[0])).dtype}
    return map_leaves(plain, (args, kwargs))


def with_floats(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """A literal of floats takes ints of any size, which the operators of its equivalent do not."""

    def is_int(each: Any) -> bool:
        return isinstance(each, Scalar) and type(each.example) is int

    if function not in _LITERALS or not args or not any(map(is_int, leaves(args[0]))):
        return args
    dtype, has_float = kwargs.get("dtype"), any(isinstance(example_of(each), float) for each in leaves(args[0]))
    if not (dtype.is_floating_point if isinstance(dtype, torch.dtype) else has_float):
        return args
    return map_leaves(lambda each: each.compute(float, each) if is_int(each) else each, args[0]), *args[1:]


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
    if kwargs.get("requires_grad") or any(each.numel() != 1 or each.is_meta for each in tensors):
        return None
    like = function(*map_leaves(_real, args), **kwargs)
    floats = [torch.as_tensor(_real(each)).is_floating_point() for each in items]
    # Only these conversions can neither fail nor round otherwise than by way of a Python number.
    if like.is_meta or like.dtype not in _LITERAL_DTYPES[: 2 if any(floats) else 4] or like.numel() != len(items):
        return None
    if any(isinstance(each, complex) for each in items) or any(each.is_complex() for each in tensors):
        return None

    def build(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        wide = torch.float64 if like.is_floating_point() else torch.int64
        # Eager, too, reads each element on the host, and then copies the whole to its device.
        pieces = [as_tensor(each, wide).detach().cpu().reshape(()) for each in leaves(data)]
        pieces = [(each if each.is_floating_point() else each.to(wide)).to(like.dtype) for each in pieces]
        return torch.stack(pieces).view(like.shape).to(like.device)

    return build
