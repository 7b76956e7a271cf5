"""Composite operators that take another path under a dispatch mode. Recorded as one call, each takes eager's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.compat import torch_autograd, torch_ops
from fastexec.compat.torch_tensors import TorchDispatchMode

#: one_hot would skip its check of the range. The others would compute vectors too, by a method that rounds otherwise.
KEPT_WHOLE = frozenset(("one_hot", "linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals"))
KEPT_WHOLE |= {"cov"}  # which reads its own intermediate results
_LEAD_TO_THEM = KEPT_WHOLE | {"norm", "nuclear_norm", "linalg_norm", "linalg_matrix_norm", "linalg_cond", "corrcoef"}
_SPREAD_OVER_TIES = ("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0")
#: These read a tensor in order to raise if it is true. Each has the message.
_SELF_CHECKING = {"istft": "istft(): the windows leave a gap, as their squares add up to 0 (window overlap add min: 1)"}


class _CheckingLater(TorchDispatchMode):
    """Turns a composite's test of its own intermediate result into an operator that raises, which fakes can pass."""

    def __init__(self, message: str) -> None:
        super().__init__()
        self._message = message

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.equal.default:
            torch_ops.assert_later(torch.ne(*args), self._message)
            return False
        if torch_ops.overload_name(op) in _SELF_CHECKING:  # without autograd, it arrives whole
            with self:
                return torch_ops.composite_kernel(op)(*args, **(kwargs or {}))  # type: ignore[misc]
        return op(*args, **(kwargs or {}))


def checking_later(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """What fakes run in the place of `function`, which has this name."""
    if name not in _SELF_CHECKING:
        return function

    def with_check_as_operator(*args: Any, **kwargs: Any) -> Any:
        with _CheckingLater(_SELF_CHECKING[name]):
            return function(*args, **kwargs)

    return with_check_as_operator


def arriving_whole(name: str, function: Callable[..., Any], operands: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """Autograd takes composites apart before a mode sees them, so it is left out where it has nothing to do."""
    if name not in _LEAD_TO_THEM or any(map(torch_ops.may_be_differentiated, operands)):
        return function

    def below_autograd(*args: Any, **kwargs: Any) -> Any:
        with torch_ops.below_autograd():
            return function(*args, **kwargs)

    return below_autograd


def is_kept_whole(op: Any, args: tuple[Any, ...]) -> bool:
    """Without a number of classes, the size of one_hot's result depends on data."""
    name = torch_ops.overload_name(op)
    return name in KEPT_WHOLE and (name != "one_hot" or len(args) > 1)


def as_in_eager(op: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Under a mode, an extreme's derivative multiplies by its mask, which spreads NaN. Off CUDA, eager selects."""
    is_masking = op is torch.ops.aten.mul.Tensor and getattr(args[0], "dtype", None) is torch.bool
    node = torch_autograd.running_node() if is_masking and not args[0].is_cuda else None
    if node is not None and node.name() in _SPREAD_OVER_TIES:
        return torch.ops.aten.where.ScalarOther, (*args, 0)
    return op, args
