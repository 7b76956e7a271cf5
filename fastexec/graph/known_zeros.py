"""Stands in for torch's ZeroTensor, which forward-mode derivatives use as the tangent of a constant.

A ZeroTensor has no memory, and a product with it is zero even where the other factor is infinite. A view of a fake one
is no fake any more, and `vmap` takes such views. So a trace has plain zeros instead, under the same rules.
"""

from collections.abc import Callable
from typing import Any

import torch

from fastexec.compat import torch_ops
from fastexec.graph.calls import leaves, map_leaves, name_of
from fastexec.graph.fakes import Memory

aten = torch.ops.aten
_SUMS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_PRODUCTS = (aten.mul.Tensor, aten.div.Tensor, aten.linalg_cross.default)


def substitute(memory: Memory, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """What to record in the place of a call that makes or takes known zeros. None for any other call."""

    def is_zero(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and memory.buffer_of(value) in memory.zeros

    def known(zeros: torch.Tensor) -> torch.Tensor:
        memory.zeros.add(memory.buffer_of(zeros))
        return zeros

    if name_of(op) == "_efficientzerotensor" and args[0]:  # one without dimensions may stand for a Python number
        return lambda: known(aten.zeros.default(*args, **kwargs))
    if not memory.zeros or torch_ops.declared_view(op).is_view or not any(map(is_zero, leaves(args))):
        return None
    if written := list(leaves(torch_ops.written_arguments(op, args, kwargs))):
        memory.zeros.difference_update(map(memory.buffer_of, written))
    elif (op in _SUMS or op in _PRODUCTS) and all(isinstance(each, (torch.Tensor, int, float)) for each in args):
        first, second = args
        shape = torch.broadcast_shapes(*(each.shape for each in args if isinstance(each, torch.Tensor)))
        options = {"dtype": torch.result_type(first, second), "device": next(filter(is_zero, args)).device}
        other = second if is_zero(first) else first
        if is_zero(other) if op in _SUMS else op is not aten.div.Tensor or not is_zero(second):
            return lambda: known(aten.zeros.default(shape, **options))
        if op in _SUMS and isinstance(other, torch.Tensor):
            factor = _SUMS[op] * kwargs.get("alpha", 1) if other is second else 1
            return lambda: (other if factor == 1 else other * factor).expand(shape).to(**options, copy=True)

    def as_torch_makes_it(value: Any) -> Any:
        if not is_zero(value):
            return value
        return aten.zeros.default((), dtype=value.dtype, device=value.device).expand(value.shape)

    return lambda: op(*map_leaves(as_torch_makes_it, args), **kwargs)
