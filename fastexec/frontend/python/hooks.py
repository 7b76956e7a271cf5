"""Gradient hooks in a backward pass inside the function.

A hook is the user's Python, so it is interpreted, and autograd never calls it. The hooks of leaves come after the pass,
in the order in which autograd reaches the leaves. A hook that the function puts on an intermediate tensor is
interpreted before the pass, on a placeholder. If it replaces the gradient, the pass runs its recorded calls. One that
branches on the gradient is interpreted after the pass instead, and may only watch.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import thunder_core as core
from fastexec.compat import torch_autograd, torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds, leaf_guards
from fastexec.frontend.python.excerpts import excerpt_of
from fastexec.frontend.python.leaf_guards import HOOK_REMEDY
from fastexec.graph import branches
from fastexec.graph.calls import facts_of
from fastexec.graph.differentiation import Hook, history
from fastexec.graph.values import Buffer

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer


class HookOutlivesTrace(Exception):
    """A result has a graph with a hook that the function has registered. Python must register that hook."""


class Handle:
    """What `register_hook` returns to the traced code, in the place of torch's RemovableHandle."""

    def __init__(self) -> None:
        self.is_removed = False

    def remove(self) -> None:
        self.is_removed = True

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *error: Any) -> None:
        self.remove()


@dataclass
class _Registered:
    fake: torch.Tensor
    node: Any  # which had made it when the hook came
    function: Any
    handle: Handle


class Hooks:
    """The hooks that one trace has registered on its intermediate tensors."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer, self._registered = tracer, list[_Registered]()

    def register(self, tensor: torch.Tensor, hook: Any) -> Handle:
        recorder, is_outside = self._tracer.recorder, self._tracer.reads.source_of(tensor) is not None
        with torch_tensors.DisableTorchFunction():
            fake = recorder.stand_in(tensor)
            if is_outside or fake.is_leaf or recorder.scratch_depth or not self._tracer.approach.follows_hooks:
                raise Untraceable("it registers a hook that a later backward pass may run")
            self._registered.append(_Registered(fake, fake.grad_fn, hook, Handle()))
        return self._registered[-1].handle

    def behind(self, fakes: Sequence[torch.Tensor]) -> list[_Registered]:
        """Those in the history of these fakes, in the order in which autograd would run them."""
        nodes = set(history(each.grad_fn for each in fakes)) if self._registered else ()
        found = [each for each in self._registered if each.node in nodes and not each.handle.is_removed]
        return sorted(found, key=lambda each: -torch_autograd.age_of(each.node))

    def require_none_left(self, live: Sequence[torch.Tensor]) -> None:
        """As the trace ends. `live` are the fakes whose graphs outlast it."""
        if self.behind(live):
            raise HookOutlivesTrace


class HookedPass:
    """One backward pass from `outputs` to `sources`, with its hooks. `is_needed` tells whether it meets any."""

    def __init__(self, tracer: "Tracer", outputs: Sequence[Any], sources: Sequence[Any], accumulates: bool) -> None:
        self._tracer, self._recorder, self._sources = tracer, tracer.recorder, sources
        with torch_tensors.DisableTorchFunction():
            self._inner = tracer.gradients.hooks.behind(list(map(self._recorder.stand_in, outputs)))
        tables = torch_autograd.HOOK_TABLES[: 2 if accumulates else 1]
        self._has_leaf_hooks = any(self._hooks_of(each, name) for each in sources for name in tables)
        self.is_needed = self._has_leaf_hooks or bool(self._inner)
        self._accumulates = accumulates
        self._read: set[Buffer | None] = set()  # what the pass may read

    def _hooks_of(self, tensor: torch.Tensor, name: str) -> list[Any]:
        with torch_tensors.DisableTorchFunction():
            table = leaf_guards.table_of(self._tracer.reads, tensor, name)
        return [] if table is None else self._tracer.items(self._tracer.special(table, "values"))

    def run(self, record: Callable[[list[Hook]], Sequence[Any]]) -> list[Any]:
        """`record` records the pass with these hooks, and returns the gradient of each source before its own hooks."""
        recorder, hooks, later = self._recorder, list[Hook](), list[core.BoundSymbol]()
        only_watch = self._tracer.approach.hooks_only_watch
        for registered in self._inner:
            hook = Hook(registered.fake, self._placeholder_for(registered), None, ())
            with self._tracer.if_it_branches(hooks_only_watch=True):
                hooks.append(hook if only_watch else self._interpret(registered, hook.placeholder, later))
        with self._noting_order() as order:
            found = list(record(hooks))
        if not all(id(each.fake) in order for each in self._inner):
            raise Untraceable("a tensor with a hook gets no gradient", HOOK_REMEDY)
        if (nodes := facts_of(recorder.body[-1]).nodes) is None:
            self._read = {branches.buffer_of(each) for bsym in recorder.body for each in bsym.flat_proxy_args}
        else:
            self._read = {each.buffer for node in nodes for each in node.reads}
        with self._after_the_pass():
            recorder.body += later
            for registered, hook in zip(self._inner, hooks, strict=True) if only_watch else ():
                self._watch(registered, hook.placeholder)
        turns = {key: at for at, key in enumerate(order)}
        with torch.no_grad():
            for at in sorted(range(len(found)), key=lambda at: turns.get(id(recorder.stand_in(self._sources[at])), 0)):
                with self._after_the_pass(self._sources[at]):
                    found[at] = self._at_leaf(self._sources[at], found[at])
        return found

    @contextlib.contextmanager
    def _noting_order(self) -> Iterator[dict[int, None]]:
        """Yields the ids of the fakes that get a gradient, in order."""
        order: dict[int, None] = {}
        fakes = [*map(self._recorder.stand_in, self._sources), *(each.fake for each in self._inner)]

        def noting(key: int) -> Callable[[Any], None]:
            return lambda grad: None if grad is None else order.setdefault(key)

        with contextlib.ExitStack() as handles:
            with torch_tensors.DisableTorchFunction():
                for fake in (each for each in fakes if each.requires_grad):
                    handles.enter_context(fake.register_hook(noting(id(fake))))
            yield order

    @contextlib.contextmanager
    def _after_the_pass(self, leaf: torch.Tensor | None = None) -> Iterator[None]:
        """In eager, the calls of this block run in the middle of the pass. That must make no difference to it."""
        recorder, start = self._recorder, len(self._recorder.body)
        yield
        written = branches.written_by(recorder.body[start:])
        if leaf is not None:  # autograd has finished with it
            written.discard(branches.buffer_of(recorder.proxy(leaf)))
        if not written.isdisjoint(self._read):
            raise Untraceable("a hook writes to a tensor that the backward pass reads", HOOK_REMEDY)

    def _placeholder_for(self, registered: _Registered) -> torch.Tensor:
        """The tensor that the pass fills with the hook's gradient."""
        with torch_tensors.DisableTorchFunction():
            if registered.fake.grad_fn is not registered.node:
                raise Untraceable("a tensor is written to after it has got a hook", HOOK_REMEDY)
        with torch.no_grad():
            return self._tracer.call(torch.empty_like, registered.fake)

    def _require_harmless(self, calls: Sequence[core.BoundSymbol], placeholder: torch.Tensor, result: Any) -> None:
        if branches.buffer_of(self._recorder.proxy(placeholder)) in branches.written_by(calls):
            raise Untraceable("a hook changes a gradient in place", "return a new tensor")
        if result is placeholder and self._has_leaf_hooks:
            raise Untraceable("a hook watches an intermediate tensor, and the leaves have hooks too", HOOK_REMEDY)

    def _watch(self, registered: _Registered, placeholder: torch.Tensor) -> None:
        start = len(self._recorder.body)
        with torch.no_grad():
            if self._call_hook(registered.function, placeholder) is not placeholder:
                raise Untraceable("one hook branches on data, and one replaces a gradient", HOOK_REMEDY)
        self._require_harmless(self._recorder.body[start:], placeholder, placeholder)

    def _interpret(self, registered: _Registered, placeholder: torch.Tensor, later: list[core.BoundSymbol]) -> Hook:
        """Adds the hook's calls to `later`."""
        recorder = self._recorder
        with torch.no_grad():
            with recorder.scratch() as scratch:
                result = self._call_hook(registered.function, placeholder)
                outputs = [recorder.proxy(result)]
            recorder.keep(scratch)
            del recorder.body[len(recorder.body) - len(scratch.calls) :]
            self._require_harmless(scratch.calls, placeholder, result)
            excerpt = None
            if result is not placeholder:
                excerpt = excerpt_of(recorder, scratch.calls, [recorder.proxy(placeholder)], outputs, "a hook")
                pending = {each.name for bsym in later for each in bsym.flat_proxy_outs}
                if any(facts_of(each).random for each in scratch.calls):
                    raise Untraceable("a hook on an intermediate tensor draws random numbers", HOOK_REMEDY)
                if any(recorder.proxy(each).name in pending for each in excerpt.captured):
                    raise Untraceable("a hook uses what another one has computed", HOOK_REMEDY)
        later += scratch.calls
        return Hook(registered.fake, placeholder, *(excerpt or (None, ())))

    def _call_hook(self, hook: Any, grad: torch.Tensor) -> torch.Tensor:
        result = self._tracer.call(hook, grad)
        if result is None:
            return grad
        with torch_tensors.DisableTorchFunction():
            new = self._recorder.stand_in(result) if kinds.is_tensor(result) else None
            if new is None or (new.shape, new.dtype, new.device) != (grad.shape, grad.dtype, grad.device):
                raise Untraceable("a hook returns something unlike the gradient", HOOK_REMEDY)
        return result

    def _at_leaf(self, leaf: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor | None:
        tracer, (before, after) = self._tracer, torch_autograd.HOOK_TABLES
        if grad is None:
            if self._hooks_of(leaf, before) or (self._accumulates and self._hooks_of(leaf, after)):
                raise Untraceable("a tensor with a hook gets no gradient", HOOK_REMEDY)
            return None
        for hook in self._hooks_of(leaf, before):
            grad = self._call_hook(hook, self._recorder.stand_in(grad))
        if not self._accumulates:
            return grad
        if (old := tracer.gradients.grad_of(leaf)) is None:
            tracer.gradients.set_grad(leaf, tracer.call(torch.Tensor.copy_, tracer.call(torch.empty_like, leaf), grad))
        else:
            tracer.call(torch.Tensor.add_, old, grad)
        for hook in self._hooks_of(leaf, after):
            if tracer.call(hook, leaf) is not None:
                raise Untraceable("a hook that runs after accumulation returns a value", HOOK_REMEDY)
        return grad
