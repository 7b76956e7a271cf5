"""Names for torch's operators, by which another process finds them again. It imports nothing that torch has not."""

from typing import Any

import torch

from fastexec.compat.probe import TRACING
from fastexec.errors import NotStorable

TensorBase: Any = TRACING("torch._C:TensorBase") or torch.Tensor
_variable_functions = TRACING("torch._C:_VariableFunctions")
_OPERATORS = TRACING.class_at("torch._ops:OperatorBase"), TRACING.class_at("torch._ops:OpOverloadPacket")


def operator_functions() -> dict[str, Any]:
    """The functions of the package `torch` that are written in C++, by name."""
    names = (name for name in dir(_variable_functions) if not name.startswith("__"))
    return {name: vars(torch)[name] for name in names if name in vars(torch)}


def name_of_operator(value: Any) -> str | None:
    """None unless it is from `torch.ops`. Raises NotStorable for any but ATen's, whose meaning a version fixes."""
    if not issubclass(type(value), _OPERATORS):
        return None
    if not str(value).startswith("aten."):
        raise NotStorable(f"it calls the operator {value}, whose kernels another process may define otherwise")
    return str(value)


def operator_named(name: str) -> Any:
    _, packet, *overload = name.split(".")
    found = getattr(torch.ops.aten, packet)
    found = getattr(found, *overload) if overload else found
    if not issubclass(type(found), _OPERATORS):
        raise LookupError(name)
    return found
