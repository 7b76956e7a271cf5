"""What to run in place of the functions of torch by which data steers Python code."""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import torch_func, torch_ops
from fastexec.errors import DATA_DEPENDENT_REMEDY, Untraceable, require_valid
from fastexec.frontend.python import kinds, operators

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

_LONGEST_LIST = 1024


def _number(tracer: "Tracer", function: Callable[..., Any], tensor: torch.Tensor, kind: type) -> Any:
    tracer.stakes.note()
    return tracer.recorder.number(function, (tensor,), kind)


def truth_as_number(tracer: "Tracer", tensor: torch.Tensor) -> Any:
    """What stands for `bool(tensor)` if that cannot raise, and else the tensor."""
    return _number(tracer, bool, tensor, bool) if tracer.call(torch.numel, tensor) == 1 else tensor


def _truth(tracer: "Tracer", tensor: torch.Tensor) -> bool:
    return _number(tracer, bool, tensor, bool).concrete()


def _index(tracer: "Tracer", tensor: torch.Tensor) -> int:
    if tracer.call(torch.is_floating_point, tensor) or tracer.call(torch.is_complex, tensor):
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return _number(tracer, int, tensor, int).concrete()


def _to_list(tracer: "Tracer", tensor: torch.Tensor) -> Any:
    shape = tracer.call(getattr, tensor, "shape")
    if math.prod(shape) > _LONGEST_LIST:
        raise Untraceable(f"it calls tolist() on more than {_LONGEST_LIST} elements", "return the tensor")
    if not shape:
        return tracer.call(torch.Tensor.item, tensor)
    on_host = tracer.call(torch.Tensor.cpu, tracer.call(torch.Tensor.detach, tensor))  # to wait for a device only once
    rows = tracer.call(torch.Tensor.unbind, on_host) if shape[0] else ()
    return [_to_list(tracer, row) for row in rows]


def _all(tracer: "Tracer", mask: torch.Tensor) -> Any:
    return _number(tracer, bool, tracer.call(torch.all, mask), bool)


def _equal(tracer: "Tracer", input: torch.Tensor, other: torch.Tensor) -> Any:
    same_shape = tracer.call(torch.Tensor.is_same_size, input, other)
    return same_shape and _all(tracer, tracer.call(torch.eq, input, other))


def _all_close(tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
    return _all(tracer, tracer.call(torch.isclose, *args, **kwargs))


def _is_valid(tracer: "Tracer", valid: torch.Tensor) -> bool:
    """A distribution's arguments are as good as always valid, so the trace need not run to find out."""
    if torch_func.is_transforming():  # under vmap, this operator alone speaks for the whole batch
        valid = operators.record(tracer, torch_ops.is_all_true, (valid,), {})
    if tracer.recorder.path.obstacle(is_guessed=True):
        tracer.recorder.number(require_valid, (_all(tracer, valid),), bool)
        return True
    return tracer.recorder.path.decide(_all(tracer, valid), guess=True)


def _all_true(tracer: "Tracer", valid: torch.Tensor) -> Any:
    if tracer.is_inside("torch.distributions."):
        return _is_valid(tracer, valid)
    return operators.record(tracer, torch_ops.is_all_true, (valid,), {})


def _cond(tracer: "Tracer", pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return tracer.call(true_fn if tracer.call(bool, pred) else false_fn, *tracer.items(operands))


def _while_loop(tracer: "Tracer", cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    if type(carried_inputs) not in (tuple, list) or not all(map(kinds.is_tensor, tracer.items(carried_inputs))):
        raise Untraceable("torch.while_loop() carries something other than tensors", DATA_DEPENDENT_REMEDY)
    carried, has_run = carried_inputs, False
    while tracer.call(bool, tracer.call(cond_fn, *tracer.items(carried))):
        carried, has_run = tracer.call(body_fn, *tracer.items(carried)), True
    return carried if has_run else tuple(tracer.call(torch.clone, each) for each in carried)


LOOKASIDES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.Tensor.__bool__, torch.Tensor.is_nonzero, torch.is_nonzero), _truth),
    **dict.fromkeys((torch.equal, torch.Tensor.equal), _equal),
    **dict.fromkeys((torch.allclose, torch.Tensor.allclose), _all_close),
    torch.Tensor.__index__: _index,
    torch.Tensor.__int__: lambda tracer, tensor: _number(tracer, int, tensor, int).concrete(),
    torch.Tensor.tolist: _to_list,
    torch_ops.is_all_true: _all_true,
    torch.cond: _cond,
    torch.while_loop: _while_loop,
    operator.index: lambda tracer, value: (
        _index(tracer, value) if kinds.is_tensor(value) else tracer.native(operator.index, (value,), {})
    ),
}
