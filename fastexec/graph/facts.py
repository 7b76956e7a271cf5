"""Sums up what one call did to fake tensors, as the facts that later passes go by."""

import types
from typing import Any

import torch

from fastexec.compat import torch_ops, torch_tensors
from fastexec.graph.calls import Facts, leaves, name_of
from fastexec.graph.fakes import is_static
from fastexec.graph.observer import Observer
from fastexec.state import Modes

_LITERALS = (type(None), type(...), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def describe(
    function: Any,
    arguments: tuple[Any, Any],
    operands: list[torch.Tensor],
    versions: list[int],
    results: list[torch.Tensor],
    seen: Observer,
    opaque: bool,
) -> Facts:
    name, modes = name_of(function), Modes.current()
    storages = [torch_tensors.storage_id(each) for each in operands]
    written = {torch_tensors.storage_id(each) for each in seen.written}
    bumps = {
        storage: torch_tensors.version_of(each) - version
        for each, storage, version in zip(operands, storages, versions, strict=True)
        if storage in written
    }
    is_view = not bumps and any(torch_tensors.storage_id(each) in storages for each in results)
    opaque |= seen.opaque or not _is_library_code(function)
    # Eager reads a 0-dim index and returns a view, where a fake tensor is copied.
    selects = name.strip("_") == "getitem" and any(not each.dim() for each in operands[1:])
    resizes = "out" in arguments[1]
    unexplained = not seen.ops or name == "data"
    static = all(map(is_static, operands + results))
    # On fake tensors one_hot skips its range check.
    irregular = name == "one_hot" or seen.irregular or selects or resizes or unexplained or not static
    touched = results + [each for each, storage in zip(operands, storages, strict=True) if storage in written]
    uses_grad = any(each.requires_grad for each in touched) and (modes.grad or not (is_view or bumps))
    compilable = (
        not (opaque or irregular or seen.random or seen.eager_only)
        and all(isinstance(each, (torch.Tensor, *_LITERALS)) for each in leaves(arguments))
        and all(each.device.type != "meta" and not each.is_complex() for each in operands + results)
        and not (name in ("tensor", "as_tensor") and operands)
    )
    schemas = tuple(dict.fromkeys(str(torch_ops.schema_of(op)) for op in seen.ops))
    return Facts(
        modes,
        tuple(bumps.items()),
        is_view,
        seen.random,
        opaque,
        irregular,
        seen.may_fail,
        uses_grad,
        compilable,
        schemas,
    )


def _is_library_code(function: Any) -> bool:
    """Whether the function's name alone says what it computes."""
    if isinstance(function, (torch_ops.OpOverload, torch_ops.OpOverloadPacket)):
        return str(function).startswith("aten.")
    if isinstance(function, types.FunctionType):
        package = function.__module__.partition(".")[0]
        named = "<" not in function.__qualname__ or function.__module__ == "torch.nn.functional"
        return package in ("torch", "thunder") and named
    descriptors = (types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType)
    return isinstance(function, (types.BuiltinFunctionType, *descriptors))
