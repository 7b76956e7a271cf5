"""How the linker describes a tensor to the kernels."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Operand:
    """A strided CPU tensor whose shape is known when the C++ is written."""

    pointer: str  # a C++ expression: the typed address of the first element
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: torch.dtype
