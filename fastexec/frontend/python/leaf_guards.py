"""Guards that a backward pass does nothing at the tensors from outside that a trace cannot follow."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from fastexec.compat import torch_autograd, torch_tensors
from fastexec.errors import CompileError, Untraceable
from fastexec.frontend.python.reads import Reads
from fastexec.guards.sources import Attribute, Call
from fastexec.runtime import library

HOOK_REMEDY = "remove the hook, or call backward() outside the function"
VIEW_REMEDY = "detach() the view"


def table_of(reads: Reads, tensor: torch.Tensor, name: str) -> Any:
    """One of the `HOOK_TABLES` of a tensor from outside, or None if it has no such hooks."""
    source = reads.source_of(tensor)
    table = source and reads.read(getattr(tensor, name), Attribute(source, name))
    return table if table is not None and reads.contents.read_truth(table) else None


def inherits_requires_grad(reads: Reads, tensor: torch.Tensor) -> bool:
    """Whether a tensor from outside is a leaf, and a view of one that needs a gradient, as if taken under `no_grad`.

    Such a view reports its base's `requires_grad`. It gets no `.grad` unless it has the flag itself, which no
    attribute shows.
    """
    source = reads.source_of(tensor)
    if source is None or type(tensor) is not torch.Tensor or not tensor.requires_grad:
        return False
    with torch_tensors.DisableTorchFunction():
        if not reads.read(tensor.is_leaf, Attribute(source, "is_leaf")):
            return False
        if not reads.read(torch_tensors.is_view(tensor), Call(torch_tensors.is_view, source)):
            return False
        of_base = Attribute(Attribute(source, torch_tensors.BASE), "requires_grad")
        return reads.read(torch_tensors.base_of(tensor).requires_grad, of_base)


def require_plain(reads: Reads, tensors: Sequence[torch.Tensor], native: bool) -> None:
    sources = [source for each in tensors if (source := reads.source_of(each))]
    for tensor, source in zip(tensors, sources, strict=True):
        if not tensor.is_leaf and table_of(reads, tensor, torch_autograd.HOOK_TABLES[0]):
            raise Untraceable(f"a backward pass would run a hook of {source.label}, which is no leaf", HOOK_REMEDY)
        if inherits_requires_grad(reads, tensor):
            raise Untraceable(f"a backward pass reaches {source.label}, a view taken under no_grad", VIEW_REMEDY)
        name = "grad_dtype" if tensor.is_leaf else "retains_grad"
        usual = tensor.dtype if tensor.is_leaf else False
        if hasattr(tensor, name) and reads.read(getattr(tensor, name), Attribute(source, name)) is not usual:
            raise Untraceable(f"a backward pass reaches {source.label}, whose {name} is set", "call backward() outside")
    # Only C++ can see the hooks of autograd's nodes. Without it, autograd itself runs the pass, and so the hooks.
    with contextlib.suppress(CompileError):
        ask = library.runtime()[0].have_node_hooks if native and tensors else None
        if ask and reads.read(ask(*tensors), Call(ask, *sources, label="'a leaf has a hook on its node'")):
            raise Untraceable("a backward pass would run hooks, such as those of DistributedDataParallel", HOOK_REMEDY)
