"""Calls of functions under `functools.cache`, which the guards of a trace make, before its computation."""

from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import torch_ops, torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python.lookasides import query
from fastexec.graph.branches import buffer_of, written_by
from fastexec.graph.calls import facts_of, leaves
from fastexec.graph.observer import is_random

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer


class OutOfTurn(Exception):
    """A cached function's first call depends on an earlier operation of the trace, which has not really run."""


class _InTurn(torch_tensors.TorchDispatchMode):
    """Stops the cached function before such an operation. Python then makes this call, which fills the cache."""

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        recorder, written = tracer.recorder, written_by(tracer.recorder.body)
        self._has_drawn = any(facts_of(bsym).random for bsym in recorder.body)
        self._written = {_storage(value) for proxy, value in recorder.inputs if buffer_of(proxy) in written}

    @property
    def is_needed(self) -> bool:
        return self._has_drawn or bool(self._written)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._has_drawn and is_random(op, torch_ops.all_arguments(op, args, kwargs)):
            raise OutOfTurn("its first call draws random numbers after the function has")
        tensors = [each for each in leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(each.layout is torch.strided and _storage(each) in self._written for each in tensors):
            raise OutOfTurn("its first call reads a tensor that the function has written to")
        return op(*args, **kwargs)


def _storage(tensor: torch.Tensor) -> int:
    with torch_tensors.DisableTorchFunction():
        return torch_tensors.storage_id(tensor)


def call_cached(tracer: "Tracer", cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    if tracer.reads.source_of(cached) is None:
        raise Untraceable("it makes a functools cache")
    tracer.reads.pin(cached)
    in_turn = _InTurn(tracer)
    if not in_turn.is_needed:
        return query(cached)(tracer, *args, **kwargs)
    with in_turn:
        return query(cached)(tracer, *args, **kwargs)
