"""torch.utils.checkpoint. Its function is interpreted once, and is one call of the trace.

On fakes, that call saves nothing for the backward pass, which runs it again. So programs recompute what eager does. The
exception is a random draw: a program cannot rewind the generator, so it keeps what was drawn.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint

from fastexec.compat import torch_autograd, torch_func, torch_ops, torch_state, torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds, operators
from fastexec.frontend.python.excerpts import excerpt_of
from fastexec.frontend.python.leaf_guards import table_of
from fastexec.frontend.python.transforms import with_stand_ins
from fastexec.graph.calls import facts_of, map_leaves, name_of
from fastexec.graph.observer import is_random
from fastexec.state import Modes, entered

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

_WHAT = "the function of a checkpoint"
#: The options that change nothing about a right result.
_IGNORED = ("determinism_check", "early_stop")


class _Draws(torch_tensors.TorchDispatchMode):
    """Keeps the results of random operators in the first run, and hands them out again in later ones."""

    def __init__(self) -> None:
        super().__init__()
        self._kept: list[Any] = []
        self.position = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace != "aten" or not is_random(op, torch_ops.all_arguments(op, args, kwargs)):
            return op(*args, **kwargs)
        self.position += 1
        if self.position <= len(self._kept):
            kept = self._kept[self.position - 1]
            return args[0].copy_(kept) if name_of(op).endswith("_") else map_leaves(_copy, kept)
        result = op(*args, **kwargs)
        self._kept.append(result != 0 if name_of(op) == "bernoulli_" else map_leaves(_copy, result))
        return result


def _copy(value: Any) -> Any:
    return value.clone() if kinds.is_tensor(value) else value


class _Recomputation:
    """One call of a checkpoint's function on fakes. Autograd saves positions in a list that a later run fills."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], draws: bool) -> None:
        self._function, self._inputs, self._draws = function, inputs, _Draws() if draws else None
        self._modes, self._settings = Modes.current(), torch_state.dispatch_settings()
        self._versions = self._versions_now()
        self._count = 0
        self._recomputed: dict[tuple[int, int], torch.Tensor] = {}  # by backward pass and position

    def _versions_now(self) -> list[int]:
        return [torch_tensors.version_of(each) for each in self._inputs if kinds.is_tensor(each)]

    def forward(self) -> Any:
        return self._run(self._pack)

    def _run(self, pack: Callable[[torch.Tensor], Any]) -> Any:
        if self._draws:
            self._draws.position = 0
        with torch_autograd.own_saved_tensor_hooks(pack, self._unpack), self._draws or contextlib.nullcontext():
            return self._function(*self._inputs)

    def _pack(self, tensor: torch.Tensor) -> int:
        self._count += 1
        return self._count - 1

    def _unpack(self, position: int) -> torch.Tensor:
        running = torch_autograd.running_pass()
        if (running, position) not in self._recomputed:
            if self._versions_now() != self._versions:
                raise Untraceable(f"a tensor that {_WHAT} reads is written to before the backward pass")
            saved: list[torch.Tensor] = []
            with entered(self._modes), torch_state.using_dispatch_settings(self._settings):
                self._run(lambda tensor: saved.append(tensor.detach()))
            if len(saved) != self._count:
                raise Untraceable(f"{_WHAT} saves other tensors when it runs again")
            self._recomputed = {(running, at): each for at, each in enumerate(saved)}
        return self._recomputed.pop((running, position))


def _as_library_code(function: Callable[..., Any], draws: bool) -> Callable[..., Any]:
    def checkpointed(*inputs: Any) -> Any:
        if any(isinstance(each, torch_tensors.FakeTensor) for each in inputs):
            return _Recomputation(function, inputs, draws).forward()
        return torch.utils.checkpoint.checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=draws)

    checkpointed.__qualname__ = checkpointed.__name__
    return checkpointed


def _checkpoint(tracer: "Tracer", function: Any, *args: Any, use_reentrant: Any = None, **kwargs: Any) -> Any:
    preserves_draws = kwargs.pop("preserve_rng_state", True)
    kwargs = {name: value for name, value in kwargs.items() if name not in _IGNORED}
    if type(use_reentrant) is not bool:
        raise Untraceable("checkpoint() warns that use_reentrant is missing", "pass use_reentrant=False")
    if "context_fn" in kwargs or kwargs.pop("debug", False) is not False or (use_reentrant and kwargs):
        raise Untraceable("checkpoint() is given options that a trace does not follow")
    if torch_func.is_transforming():
        raise Untraceable("checkpoint() is called inside a torch.func transform")
    if use_reentrant:
        args = _as_reentrant_takes_them(tracer, args)
    if not torch.is_grad_enabled():
        return tracer.call(function, *args, **kwargs)
    recorder, effects = tracer.recorder, len(tracer.writes.effects)
    with recorder.scratch() as scratch:
        result = tracer.call(function, *args, **kwargs)
        with torch_state.without_function_modes():
            items, spec = torch_func.flatten(with_stand_ins(tracer, result, "checkpoint()"))
        proxies = {id(each): recorder.proxy(each) for each in items if kinds.is_tensor(each)}
    with torch_state.without_function_modes():
        if use_reentrant:
            _require_flat_and_differentiable(result)
        if len(tracer.writes.effects) > effects:
            raise Untraceable(f"{_WHAT} changes Python state, as it will again in the backward pass")
        made = list({id(each): each for each in items if kinds.is_tensor(each) and not recorder.knows(each)}.values())
        if not any(each.requires_grad for each in made):
            recorder.keep(scratch)
            return result
        excerpt = excerpt_of(recorder, scratch.calls, (), [proxies[id(each)] for each in made], _WHAT)
        buffers = [recorder.memory.buffer_of(each) for each in made]
        taken = {recorder.memory.buffer_of(each) for each in excerpt.captured if kinds.is_tensor(each)}
        if len(set(buffers) - taken) < len(buffers):
            raise Untraceable(f"{_WHAT} returns a view of an argument, or of another result")
    if use_reentrant:
        _require_one_pass_to_do(tracer, args, excerpt.captured, made)
    draws = any(facts_of(each).random for each in scratch.calls)
    if draws and not preserves_draws:
        raise Untraceable(f"{_WHAT} draws other random numbers in the backward pass", "pass preserve_rng_state=True")
    results = operators.record(tracer, _as_library_code(excerpt.function, draws), tuple(excerpt.captured), {})
    replaced = dict(zip(map(id, made), results, strict=True))
    return torch_func.unflatten([replaced.get(id(each), recorder.original(each)) for each in items], spec)


def _as_reentrant_takes_them(tracer: "Tracer", args: Sequence[Any]) -> tuple[Any, ...]:
    """The reentrant form adds up the gradient of each argument before it hands it on, as a view does."""
    needs_grad = [kinds.is_tensor(each) and tracer.call(getattr, each, "requires_grad") for each in args]
    if not any(needs_grad):
        raise Untraceable("checkpoint() warns that no argument needs a gradient", "pass use_reentrant=False")
    pairs = zip(args, needs_grad, strict=True)
    return tuple(tracer.call(torch.Tensor.view_as, each, each) if flag else each for each, flag in pairs)


def _require_flat_and_differentiable(result: Any) -> None:
    """The reentrant form gives a graph to just the floats that are the result, or items of it, whatever made them."""
    for each in result if type(result) is tuple else (result,):
        is_float = kinds.is_tensor(each) and (each.is_floating_point() or each.is_complex())
        if not (each.grad_fn if is_float else kinds.is_tensor(each) or kinds.is_constant(each)):
            raise Untraceable(f"{_WHAT} returns a constant or a container", "pass use_reentrant=False")


def _require_one_pass_to_do(
    tracer: "Tracer", args: Sequence[Any], captured: Sequence[Any], made: Sequence[Any]
) -> None:
    """The reentrant form starts a backward pass of its own, with zeros for unused results. That must not show."""
    with torch_tensors.DisableTorchFunction():
        if sum(each.requires_grad for each in made) > 1:
            raise Untraceable(f"{_WHAT} has several results with gradients", "pass use_reentrant=False")
        for fake in captured:
            if not kinds.is_tensor(fake) or not fake.requires_grad or any(fake is each for each in args):
                continue
            tensor = tracer.recorder.original(fake)
            is_leaf = operators.ask_outside(tracer, torch.Tensor.is_leaf, "is_leaf", tensor)
            if not is_leaf or any(table_of(tracer.reads, tensor, name) for name in torch_autograd.HOOK_TABLES):
                cause = f"{_WHAT} uses a tensor that is no argument, and has a history or a hook"
                raise Untraceable(cause, "pass use_reentrant=False")


LOOKASIDES: dict[Any, Callable[..., Any]] = {torch.utils.checkpoint.checkpoint: _checkpoint}
