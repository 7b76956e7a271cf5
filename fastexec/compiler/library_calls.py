"""Offers the library calls of a wrapper to fastexec's kernels."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fastexec.compiler import kernels
from fastexec.compiler.kernels.operand import Operand
from fastexec.compiler.steps import NativeStep, View

_CPP_TYPES = {torch.float32: "float", torch.float64: "double", torch.bfloat16: "at::BFloat16", torch.half: "at::Half"}
# A multiply-add in a register tile takes a fraction of the time of an element in a loop.
_MULTIPLY_ADDS_PER_UNIT_OF_WORK = 4

Result = Callable[[int | None], View | None]


class _Declined(Exception):
    """An operand is one that no kernel takes."""


class _Call:
    """Collects the pointer parameters of the C++ function that holds one kernel statement."""

    def __init__(self, result: Result, threads: int) -> None:
        self.result = result  # makes the buffer for a result, if the wrapper uses it
        self.threads = threads
        self._parameters: list[str] = []
        self._arguments: list[tuple[str, View]] = []

    def reads(self, name: str, view: View | None) -> Operand:
        return self._operand(name, view, "const ")

    def writes(self, name: str, view: View | None) -> Operand:
        return self._operand(name, view, "")

    def step(self, label: str, statement: str | None, multiply_adds: int) -> NativeStep | None:
        if statement is None:
            return None
        definition = f"({', '.join(self._parameters)})\n{{\n    {statement}\n}}\n"
        return NativeStep(label, definition, self._arguments, multiply_adds // _MULTIPLY_ADDS_PER_UNIT_OF_WORK)

    def _operand(self, name: str, view: View | None, qualifier: str) -> Operand:
        if view is None or view.spec is None or view.spec.dtype not in _CPP_TYPES:
            raise _Declined
        pointer = f"{qualifier}{_CPP_TYPES[view.spec.dtype]}*"
        self._parameters.append(f"{pointer} {name}")
        self._arguments.append((pointer, view))
        return Operand(name, view.spec.sizes, view.spec.strides, view.spec.dtype)


def replace(
    function: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Result, threads: int
) -> NativeStep | None:
    """Return the step that does the work of a call of `function`, or None to keep the library."""
    replacement, call = REPLACEMENTS[function], _Call(result, threads)
    try:
        inspect.signature(replacement).bind(call, *args, **kwargs)
    except TypeError:
        return None  # an option that the kernels do not know
    try:
        return replacement(call, *args, **kwargs)
    except _Declined:
        return None


def _matmul(
    call: _Call, out: View | None, a: View, b: View, bias: View | None, alpha: float, beta: float, activation: Any
) -> NativeStep | None:
    product, left = call.writes("out", out), call.reads("a", a)
    statement = kernels.matmul(
        product,
        left,
        call.reads("b", b),
        bias=bias and call.reads("bias", bias),
        alpha=alpha,
        beta=beta,
        activation=activation,
        threads=call.threads,
    )
    return call.step("matmul", statement, math.prod(product.sizes) * left.sizes[-1])


def _mm(call: _Call, a: View, b: View, *, out: View) -> NativeStep | None:
    return _matmul(call, out, a, b, None, 1, 1, None)


def _addmm(
    call: _Call, bias: View, a: View, b: View, *, alpha: float = 1, beta: float = 1, out: View
) -> NativeStep | None:
    return _matmul(call, out, a, b, bias, alpha, beta, None)


def _activated_matmul(
    call: _Call, a: View, b: View, bias: View | None, alpha: float, beta: float, activation: str
) -> NativeStep | None:
    return _matmul(call, call.result(None), a, b, bias, alpha, beta, activation)


def _attention(
    call: _Call,
    query: View,
    key: View,
    value: View,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> NativeStep | None:
    if dropout_p:
        return None
    out, logsumexp, keys = call.writes("out", call.result(0)), call.result(1), call.reads("key", key)
    statement = kernels.attention(
        out,
        logsumexp and call.writes("logsumexp", logsumexp),
        call.reads("query", query),
        keys,
        call.reads("value", value),
        mask=attn_mask and call.reads("mask", attn_mask),
        is_causal=is_causal,
        scale=scale,
        threads=call.threads,
    )
    return call.step("attention", statement, 2 * math.prod(out.sizes) * keys.sizes[2])


def _activated_convolution(
    call: _Call,
    x: View,
    weight: View,
    bias: View | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str | None,
) -> NativeStep | None:
    out, filters = call.writes("out", call.result(None)), call.reads("weight", weight)
    statement = kernels.convolution(
        out,
        call.reads("x", x),
        filters,
        bias and call.reads("bias", bias),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        activation=activation,
        threads=call.threads,
    )
    return call.step("convolution", statement, math.prod(out.sizes) * math.prod(filters.sizes[1:]))


def _convolution(
    call: _Call,
    x: View,
    weight: View,
    bias: View | None = None,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> NativeStep | None:
    if transposed:
        return None
    return _activated_convolution(call, x, weight, bias, stride, padding, dilation, groups, None)


#: By the name that a wrapper calls.
REPLACEMENTS: dict[str, Callable[..., NativeStep | None]] = {
    "extern_kernels.addmm": _addmm,
    "extern_kernels.baddbmm": _addmm,
    "extern_kernels.bmm": _mm,
    "extern_kernels.convolution": _convolution,
    "extern_kernels.mm": _mm,
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default": _attention,
    "torch.ops.fastexec_fused.convolution.default": _activated_convolution,
    "torch.ops.fastexec_fused.matmul.default": _activated_matmul,
}
