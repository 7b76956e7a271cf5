"""What the compiler is given, and how it describes a tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True)
class Region:
    """A run of deterministic tensor operations with static shapes."""

    function: Callable[..., Any]  # generated, undecorated; positional tensors in, a tuple of tensors out
    source: str  # canonical text: equal for equal regions, covers the bound functions and constants
    schemas: tuple[str, ...]  # of the dispatcher ops that it reaches
    bumps: tuple[tuple[int, int], ...] = ()  # (input position, version bumps) for the inputs that it mutates


class CompileError(Exception):
    """A region or an extension cannot be compiled. The message is the cause."""


def summarize(error: BaseException) -> str:
    """Return the line of `error` that says the most, for the message of a CompileError."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    line = next((line[line.index("error: ") :] for line in lines if "error: " in line), lines[0])
    return f"{type(error).__name__}: {line[:200]}"


class Spec(NamedTuple):
    """The metadata of a strided tensor."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride())), tensor.dtype, tensor.device)

    @classmethod
    def from_data(cls, data: Sequence[Any]) -> "Spec":
        sizes, strides, dtype, device = data
        return cls(tuple(sizes), tuple(strides), getattr(torch, dtype), torch.device(device))

    def to_data(self) -> list[Any]:
        return [self.sizes, self.strides, str(self.dtype).removeprefix("torch."), str(self.device)]

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        if 0 in self.sizes:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def addresses_like(self, strides: Sequence[int]) -> bool:
        """Whether `strides` would put every element where this tensor has it."""
        pairs = zip(self.sizes, self.strides, strides, strict=True)
        return 0 in self.sizes or all(size == 1 or ours == theirs for size, ours, theirs in pairs)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=self.device)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a fresh tensor with this metadata and the values of `tensor`."""
        fresh = self.empty()
        # copy_ refuses to write one address twice, so broadcast dimensions are written once.
        once = tuple(slice(1 if stride == 0 else None) for stride in self.strides)
        fresh[once].copy_(tensor[once])
        return fresh

    def restride(self, tensor: torch.Tensor) -> torch.Tensor:
        """Give `tensor`, which nothing else refers to, these strides in place of equivalent ones."""
        return tensor.as_strided_(self.sizes, self.strides)
