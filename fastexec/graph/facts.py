"""Sums up what one call did to fake tensors, as the facts that later passes go by."""

import math
import operator
import types
from typing import Any

import torch

from fastexec.compat import torch_ops, torch_tensors
from fastexec.compat.thunder_core import Proxy
from fastexec.errors import require_valid
from fastexec.graph.calls import Facts, known_layout, name_of
from fastexec.graph.nodes import Arithmetic
from fastexec.graph.observer import Observer
from fastexec.graph.scalars import sum_of
from fastexec.graph.values import Number
from fastexec.state import Modes

#: The functions of numbers that a program computes itself, by their names in runtime/arithmetic.h.
_ARITHMETIC: dict[Any, str] = {
    require_valid: "require_valid",
    **{getattr(operator, name): name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg")},
    **{getattr(operator, name): name for name in ("abs", "lt", "le", "eq", "ne", "gt", "ge")},
    **{getattr(operator, name): name for name in ("and_", "or_", "xor", "lshift", "rshift")},
    **{getattr(math, name): name for name in ("sqrt", "exp", "log", "sin", "cos")},
    **dict.fromkeys((torch.Tensor.item, float, int, bool, operator.truth), "item"),
    **{pow: "pow", abs: "abs", min: "min", max: "max", sum_of: "sum"},
}
_NUMERIC = (torch.bool, torch.int64, torch.int32, torch.float32, torch.float64)


def describe(
    function: Any,
    operands: list[torch.Tensor],
    versions: list[tuple[torch.Tensor, int]],
    results: list[torch.Tensor],
    seen: Observer,
    opaque: bool,
) -> Facts:
    name, modes, memory = name_of(function), Modes.current(), seen.memory
    buffers = [memory.buffer_of(each) for each in operands]
    bumps = {buffer: 0 for buffer in buffers if buffer in seen.written}
    for each, version in versions if bumps else ():
        if (buffer := memory.buffer_of(each)) in bumps:
            bumps[buffer] = max(bumps[buffer], torch_tensors.version_of(each) - version)
    is_view = not bumps and any(memory.buffer_of(each) in buffers for each in results)
    is_alias = is_view and any(_is_no_view_of(each, operands) for each in results)
    is_just_the_op = bool(seen.custom_op) and len(seen.ops) == 1 and torch_ops.is_op_object(function)
    opaque |= seen.opaque or not (is_library_code(function) or is_just_the_op)
    unexplained = not seen.ops and name != "data"
    layouts = [memory.value_of(each) for each in (results if seen.ops else operands)]
    irregular = seen.irregular or unexplained
    irregular |= any(each is None for each in layouts)
    touched = results + [each for each, buffer in zip(operands, buffers, strict=True) if buffer in seen.written]
    uses_grad = any(each.requires_grad for each in touched) and (modes.grad or not (is_view or bumps))
    obstacle = seen.obstacle
    if opaque or irregular:
        obstacle = "runs code of its own" if opaque else obstacle or "does more than fake tensors show"
    nodes = None if obstacle else tuple(seen.nodes)
    flags = seen.random, opaque or bool(seen.custom_op), irregular, seen.may_fail, uses_grad
    return Facts(
        modes, tuple(bumps.items()), is_view, *flags, nodes, obstacle, custom_op=seen.custom_op, is_alias=is_alias
    )


def _is_no_view_of(result: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    return torch_tensors.base_of(result) is result and not any(result is each for each in operands)


def arithmetic(function: Any, operands: tuple[Any, ...], output: Proxy) -> Facts:
    """The facts of a call that computes a Python number from numbers, or reads one from a tensor."""
    name, out = _ARITHMETIC.get(function), known_layout(output)
    values = [known_layout(each) if isinstance(each, Proxy) else each for each in operands]

    def is_plain(value: Any) -> bool:
        if hasattr(value, "sizes"):
            is_readable = value.dtype in _NUMERIC and value.numel == 1 and not value.is_lazy
            return is_readable and (isinstance(value, Number) or name == "item")
        return type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63)

    most = {"item": 1, "log": 1, "sum": len(values)}.get(name or "", 2)
    if name is None or out is None or len(values) > most or not all(map(is_plain, values)):
        return Facts(may_fail=True, obstacle="computes with Python's numbers")
    if name == "item" and isinstance(values[0], Number) and values[0].dtype is torch.int64:
        name = "cast"  # which takes an int of any size
    return Facts(may_fail=True, nodes=(Arithmetic(name, out, tuple(values)),))


def is_library_code(function: Any) -> bool:
    """Whether the function's name alone says what it computes."""
    if isinstance(function, (torch_ops.OpOverload, torch_ops.OpOverloadPacket)):
        return str(function).startswith("aten.")
    if isinstance(function, types.FunctionType):
        package = function.__module__.partition(".")[0]
        named = "<" not in function.__qualname__ or function.__module__ == "torch.nn.functional"
        return package in ("torch", "thunder", "fastexec") and named
    descriptors = (types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType)
    return isinstance(function, (types.BuiltinFunctionType, *descriptors))
