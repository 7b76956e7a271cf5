"""Calls of functions under `functools.cache`, which the guards of a trace make, before its computation.

If the trace has changed something by then, the guards only fetch a result that the cache holds already.
"""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import torch_ops, torch_tensors
from fastexec.compat.function_caches import Cache, cache_of
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds
from fastexec.frontend.python.authors import is_own_code, is_users
from fastexec.frontend.python.lookasides import query
from fastexec.graph.branches import buffer_of, written_by
from fastexec.graph.calls import facts_of, leaves
from fastexec.graph.observer import is_random
from fastexec.graph.scalars import concrete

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
    in_turn, has_written = _InTurn(tracer), bool(tracer.writes.effects)
    if not ((has_written or in_turn.is_needed) and _can_reach_the_step(cached, args)):
        with in_turn if in_turn.is_needed else contextlib.nullcontext():
            return query(cached)(tracer, *args, **kwargs)
    cache, args = cache_of(cached), tuple(map(concrete, args))
    if cache is None or (has_written and not cache.holds(args, kwargs)):
        # As a rule Python then makes this one call, which fills the cache.
        failure = tracer.stakes.demand_writes("the first call of a cached function comes after a write")
        tracer.give_up(failure, may_be_users_error=True)
    remembered = functools.update_wrapper(functools.partial(_remembered, cached, cache), cached, updated=())
    with in_turn:
        return query(remembered, first_call=cached)(tracer, *args, **kwargs)


def _can_reach_the_step(cached: Any, args: tuple[Any, ...]) -> bool:
    """Whether it may use the objects that a step changes. A package's function of constants has no way to them."""
    code = getattr(cached.__wrapped__, "__code__", None)
    if code is None or is_own_code(code.co_filename):
        return True
    return is_users(code.co_filename) and not kinds.is_constant(tuple(map(concrete, args)))


def _remembered(cached: Any, cache: Cache, /, *args: Any, **kwargs: Any) -> Any:
    """What a guard calls, since the function's body must not run before the segment."""
    if not cache.holds(args, kwargs):
        raise KeyError(args)
    return cached(*args, **kwargs)
