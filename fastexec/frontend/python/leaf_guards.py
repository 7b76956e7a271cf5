"""Guards that a backward pass does nothing at the tensors from outside but to hand them their gradients."""

import contextlib
from collections.abc import Sequence

import torch

from fastexec.compat import torch_autograd
from fastexec.errors import CompileError, Untraceable
from fastexec.frontend.python.reads import Reads
from fastexec.guards.sources import Attribute, Call
from fastexec.runtime import library

_REMEDY = "remove the hook, or call backward() outside the function"


def require_plain(reads: Reads, tensors: Sequence[torch.Tensor], native: bool) -> None:
    sources = [source for each in tensors if (source := reads.source_of(each))]
    for tensor, source in zip(tensors, sources, strict=True):
        for name in torch_autograd.HOOK_TABLES:
            table = reads.read(getattr(tensor, name), Attribute(source, name))
            if table is not None and reads.read_truth(table):
                raise Untraceable(f"a backward pass would run a hook of {source.label}", _REMEDY)
        name = "grad_dtype" if tensor.is_leaf else "retains_grad"
        usual = tensor.dtype if tensor.is_leaf else False
        if hasattr(tensor, name) and reads.read(getattr(tensor, name), Attribute(source, name)) is not usual:
            raise Untraceable(f"a backward pass reaches {source.label}, whose {name} is set", "call backward() outside")
    # Only C++ can see the hooks of autograd's nodes. Without it, autograd itself runs the pass, and so the hooks.
    with contextlib.suppress(CompileError):
        ask = library.runtime()[0].have_node_hooks if native and tensors else None
        if ask and reads.read(ask(*tensors), Call(ask, *sources, label="'a leaf has a hook on its node'")):
            raise Untraceable("a backward pass would run hooks, such as those of DistributedDataParallel", _REMEDY)
