"""Remembers, for each kind of tensors that an op was called on, what the dispatcher would do with them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fastexec.compat import dispatcher

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_KEPT = 16

#: The two methods of a context manager.
Switch = tuple[Callable[[], Any], Callable[[None, None, None], Any]]


@dataclass(frozen=True, slots=True)
class Route:
    """The way to a kernel for `count` tensors that pass `matches`. With no kernel, the way is the dispatcher."""

    count: int
    matches: Callable[..., bool]
    kernel: Callable[..., Any] | None = None
    backend: str = ""
    #: Makes the context manager that the dispatcher would run the kernel under.
    scope: Callable[[], Any] | None = None
    bumps: bool = False
    needs_grad: bool = False
    #: Registrations, in the form of `dispatcher.python_kernels`, that would close this route.
    rivals: frozenset[str] = frozenset()
    #: Scopes that no call is inside, as making one costs as much as using it.
    idle: list[Switch] = field(default_factory=list)

    def new_switch(self) -> Switch:
        assert self.scope is not None
        scope = self.scope()
        return scope.__enter__, scope.__exit__


_DISPATCHER = Route(-1, lambda *tensors: False)


class Routes:
    """The routes of one definition of an op. The direct call tries `latest` itself, and calls `find` on a miss."""

    __slots__ = ("_known", "_mutates", "_qualname", "_suspensions", "kernels", "latest")

    def __init__(self, qualname: str, mutates: bool) -> None:
        self._qualname = qualname
        self._mutates = mutates
        self._known: list[Route] = []
        self._suspensions = 0
        self.kernels: dict[str | None, Callable[..., Any]] = {}
        self.latest = _DISPATCHER

    def add_kernel(self, devices: Sequence[str | None], kernel: Callable[..., Any]) -> None:
        """Note the kernel that torch now has for these device types; None stands for all others."""
        self.kernels.update(dict.fromkeys(devices, kernel))
        self._forget()

    def _forget(self) -> None:
        self._known = []
        self.latest = _DISPATCHER

    def suspend(self, change: int) -> None:
        """Add `change` to the number of reasons for sending every call to the dispatcher."""
        self._suspensions += change
        self._forget()

    def find(self, tensors: Sequence[Any]) -> Route:
        """Return the route for `tensors`, none of which is nested."""
        known = self._known
        # A matcher refuses a tensor that it is given twice.
        distinct = list({id(tensor): tensor for tensor in tensors}.values())
        for route in known:
            if route.count == len(distinct) and route.matches(*distinct):
                break
        else:
            if not distinct or any(type(tensor) not in _PLAIN for tensor in distinct):
                return _DISPATCHER
            route = self._plan(distinct)
            known[:] = [route, *known[: _KEPT - 1]]
        if len(distinct) == len(tensors):
            self.latest = route
            if known is not self._known:  # another thread changed the op meanwhile
                self.latest = _DISPATCHER
        return route

    def _plan(self, tensors: Sequence[torch.Tensor]) -> Route:
        closed = Route(len(tensors), dispatcher.matcher(tensors))
        passage = None if self._suspensions else dispatcher.passage_of(tensors)
        if passage is None:
            return closed
        kernel, keys = self.kernels.get(passage.device), passage.open_keys
        if kernel is None:
            kernel = self.kernels.get(None)
            keys += (passage.backend, "CompositeExplicitAutogradNonFunctional")
        if kernel is None or any(dispatcher.has_kernel(self._qualname, key) for key in keys):
            return closed
        bumps = self._mutates and passage.counts_versions
        stops_counting = bumps and not dispatcher.kernels_count_own_writes()
        scope = None
        if passage.through_autograd or stops_counting:
            scope = functools.partial(dispatcher.exclusion, version_counting=stops_counting)
        needs_grad = passage.through_autograd and any(tensor.requires_grad for tensor in tensors)
        rivals = frozenset(dispatcher.kernel_label(self._qualname, key) for key in keys)
        return Route(closed.count, closed.matches, kernel, passage.backend, scope, bumps, needs_grad, rivals)
