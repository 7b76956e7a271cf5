"""Rewrites single calls into cheaper ones with the same result, for the lean callable."""

import dataclasses
import functools
import operator
from typing import Any

import torch

from fastexec.compat import thunder_core as core
from fastexec.compat.torch_ops import OpOverload, is_op_object, is_operator, python_binding
from fastexec.graph.calls import TorchCall, layout_of, name_of
from fastexec.ops import direct_call

ARITHMETIC = frozenset(("add", "sub", "mul", "div", "truediv", "rsub", "radd", "rmul", "iadd", "isub", "imul", "idiv"))
_EXACT_IN_FLOAT32 = 2**24


@functools.lru_cache(maxsize=4096)
def _ready_tensor(hexadecimal: str, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):  # autograd may save it
        return torch.tensor(float.fromhex(hexadecimal), dtype=dtype, device="cpu")


def _with_ready_scalar(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch wraps a Python number in a new tensor, and converts that, on every call.

    Half types compute with the unrounded number and integer types promote by it, so they are left alone.
    """
    if name.strip("_") not in ARITHMETIC or len(args) != 2:
        return args
    for position in (0, 1):
        number, tensor = args[position], args[1 - position]
        exact = type(number) is float or (type(number) is int and abs(number) <= _EXACT_IN_FLOAT32)
        if exact and isinstance(tensor, core.TensorProxy):
            layout = layout_of(tensor)
            if layout.dtype in (torch.float32, torch.float64) and layout.device.type in ("cpu", "cuda"):
                ready = _ready_tensor(float(number).hex(), layout.dtype)
                return (ready, tensor) if position == 0 else (tensor, ready)
    return args


def _is_matrix(value: Any) -> bool:
    return isinstance(value, core.TensorProxy) and value.ndim == 2


def cheapen(bsym: core.BoundSymbol) -> core.BoundSymbol:
    if not isinstance(bsym.sym, TorchCall):
        return bsym
    function, args, kwargs = bsym.sym.function, bsym.args, bsym.kwargs
    if isinstance(function, OpOverload):
        function = direct_call(function) or python_binding(function)
    if (
        not bsym.sym.facts.opaque
        and (function is bsym.sym.function or is_operator(function))
        and not is_op_object(function)
    ):
        name = name_of(bsym.sym.function)
        if name.strip("_") in ("add", "sub") and type(kwargs.get("alpha")) is int and kwargs["alpha"] == 1:
            kwargs = {key: value for key, value in kwargs.items() if key != "alpha"}
        if name.strip("_") == "matmul" and not kwargs and all(_is_matrix(each) for each in args):
            function = torch.mm
        # `number / tensor` multiplies by the reciprocal, which rounds differently.
        if not kwargs and not (function is operator.truediv and not isinstance(args[0], core.Proxy)):
            args = _with_ready_scalar(name, args)
    symbol = dataclasses.replace(bsym.sym, function=function)
    return core.BoundSymbol(symbol, args, kwargs, bsym.output, subsymbols=bsym.subsymbols)
