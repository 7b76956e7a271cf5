"""Operands as the views that the headers take."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fastexec.compiler.kernels.operand import Operand

ABSENT = "fastexec::Absent{}"
NOTHING_TO_DO = ";"
# Floats of stack that one kernel may use for scores, patches or rearranged inputs: 64 KB.
SCRATCH = 16384

_ACTIVATION_TYPES = {
    "relu": "Relu",
    "gelu": "Gelu",
    "gelu_tanh": "GeluTanh",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "silu": "Silu",
}
ACTIVATIONS = tuple(_ACTIVATION_TYPES)


def activation_type(name: str | None) -> str:
    if name is not None and name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}: expected one of {ACTIVATIONS}")
    return f"fastexec::{'Absent' if name is None else _ACTIVATION_TYPES[name]}"


def all_float32(*operands: Operand | None) -> bool:
    return all(operand is None or operand.dtype == torch.float32 for operand in operands)


def is_empty(operand: Operand) -> bool:
    return 0 in operand.sizes


def broadcast(operand: Operand, sizes: tuple[int, ...]) -> Operand:
    """The operand expanded to ``sizes``, with a stride of zero where it repeats."""
    missing = len(sizes) - len(operand.sizes)
    own_sizes, own_strides = (1,) * missing + operand.sizes, (0,) * missing + operand.strides
    if missing < 0 or any(own not in (1, size) for own, size in zip(own_sizes, sizes, strict=True)):
        raise ValueError(f"cannot broadcast {operand.sizes} to {sizes}")
    strides = tuple(stride if own != 1 else 0 for own, stride in zip(own_sizes, own_strides, strict=True))
    return replace(operand, sizes=sizes, strides=strides)


def unsqueeze(operand: Operand, dim: int) -> Operand:
    sizes, strides = operand.sizes, operand.strides
    return replace(operand, sizes=(*sizes[:dim], 1, *sizes[dim:]), strides=(*strides[:dim], 0, *strides[dim:]))


def transpose(operand: Operand) -> Operand:
    """The operand with its last two dimensions swapped."""
    sizes, strides = operand.sizes, operand.strides
    return replace(operand, sizes=(*sizes[:-2], *sizes[:-3:-1]), strides=(*strides[:-2], *strides[:-3:-1]))


def split(operand: Operand, dim: int, parts: int) -> Operand:
    """The operand with ``dim`` as two dimensions, the first of size ``parts``."""
    sizes, strides = operand.sizes, operand.strides
    each = sizes[dim] // parts
    return replace(
        operand,
        sizes=(*sizes[:dim], parts, each, *sizes[dim + 1 :]),
        strides=(*strides[:dim], each * strides[dim], *strides[dim:]),
    )


def flatten(operand: Operand, start: int) -> Operand | None:
    """The operand with its dimensions from ``start`` on as one, if a single stride can walk them."""
    size, stride = 1, 1
    for outer_size, outer_stride in reversed(list(zip(operand.sizes[start:], operand.strides[start:], strict=True))):
        if size == 1:
            stride = outer_stride
        elif outer_size != 1 and outer_stride != size * stride:
            return None
        size *= outer_size
    return replace(operand, sizes=(*operand.sizes[:start], size), strides=(*operand.strides[:start], stride))


def matrices(operand: Operand | None, *, writable: bool = False) -> str:
    """A ``fastexec::Matrices`` over an operand of up to four dimensions."""
    if operand is None:
        return ABSENT
    while len(operand.sizes) < 4:
        operand = unsqueeze(operand, 0)
    # The stride of a unit dimension is arbitrary. Calling it 1 opens the contiguous paths and lets calls share code.
    strides = [1 if size == 1 else stride for size, stride in zip(operand.sizes, operand.strides, strict=True)]
    element = "float" if writable else "const float"
    return f"fastexec::Matrices<{element}, {', '.join(map(str, strides))}>{{{operand.pointer}}}"


def float_literal(value: float) -> str:
    if math.isnan(value):
        return "std::numeric_limits<float>::quiet_NaN()"
    if math.isinf(value):
        return f"{'-' if value < 0 else ''}fastexec::kInfinity"
    return f"static_cast<float>({float(value)!r})"


def template(name: str, constants: Sequence[int | str]) -> str:
    spelled = [str(constant).lower() if isinstance(constant, bool) else str(constant) for constant in constants]
    return f"fastexec::{name}<{', '.join(spelled)}>"


def call(function: str, constants: Sequence[int | str], arguments: Sequence[str]) -> str:
    return f"{template(function, constants)}({', '.join(arguments)});"
