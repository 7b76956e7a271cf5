"""Fake tensors that stand in for the user's, and what keeps them out of the user's sight."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fastexec.compat import thunder_core as core
from fastexec.compat import torch_tensors
from fastexec.errors import Untraceable


class NonLeaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def obstacle(real: torch.Tensor) -> Untraceable | None:
    """Why no fake can stand in for `real`, if so."""
    if type(real) not in (torch.Tensor, torch.nn.Parameter):
        return Untraceable(f"{type(real).__name__} is a tensor subclass", "pass a plain tensor")
    if real.layout is not torch.strided or real.is_nested or real.is_quantized or real.is_conj() or real.is_neg():
        return Untraceable("a tensor is sparse, nested, quantized or lazy", "pass a dense tensor")
    return None


def fake_like(real: torch.Tensor, fake_mode: Any) -> torch.Tensor:
    device = core.traced_device(real)
    with torch.inference_mode(real.is_inference()), torch.enable_grad(), fake_mode:
        fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=device)
        fake.requires_grad_(real.requires_grad)
        return fake if real.is_leaf else NonLeaf.apply(fake)


def is_static(fake: torch.Tensor) -> bool:
    return all(type(number) is int for number in (*fake.shape, *fake.stride(), fake.storage_offset()))


@contextlib.contextmanager
def private_saved_tensors() -> Iterator[None]:
    """Keep fakes from the user's saved-tensor hooks, such as those of activation checkpointing."""

    def unpack(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
        # Hooks switch autograd's own test off.
        if torch_tensors.version_of(saved[0]) != saved[1]:
            raise Untraceable("a tensor that backward needs is modified in place")
        return saved[0]

    with torch.autograd.graph.saved_tensors_hooks(lambda each: (each, torch_tensors.version_of(each)), unpack):
        yield
