"""Branches on data. A trace follows one path, checks each outcome, and undoes what it did if one differs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fastexec.compat import thunder_core as core
from fastexec.compat.optimizers import set_versions
from fastexec.compat.torch_tensors import version_of
from fastexec.errors import Mismatch, Restart
from fastexec.graph.calls import TorchCall, facts_of, known_layout, leaves, name_of, tensors_in
from fastexec.graph.devices import default_generator
from fastexec.graph.values import Buffer


def expect(value: int, expected: int, label: int) -> None:
    if value != expected:
        raise Mismatch(label, value)


def commit(is_required: bool) -> None:
    """Marks a place in a trace; see restarts.py."""


def is_commit(bsym: core.BoundSymbol) -> bool:
    return isinstance(bsym.sym, TorchCall) and bsym.sym.function is commit


def is_check(bsym: core.BoundSymbol) -> bool:
    return isinstance(bsym.sym, TorchCall) and bsym.sym.function in (expect, commit)


def calls_in(body: Iterable[core.BoundSymbol]) -> Iterator[core.BoundSymbol]:
    """Our calls, also from inside regions."""
    for bsym in body:
        if bsym.subsymbols:
            yield from calls_in(bsym.subsymbols)
        elif isinstance(bsym.sym, TorchCall):
            yield bsym


def written_by(calls: Iterable[core.BoundSymbol]) -> set[Buffer]:
    return {buffer for bsym in calls for buffer, _ in facts_of(bsym).writes}


def buffer_of(proxy: core.Proxy) -> Buffer | None:
    layout = known_layout(proxy)
    return None if layout is None else layout.buffer


def generators_of(calls: Iterable[core.BoundSymbol]) -> list[torch.Generator]:
    found: list[torch.Generator] = []
    for bsym in (each for each in calls if facts_of(each).random):
        found += [each for each in leaves((bsym.args, bsym.kwargs)) if isinstance(each, torch.Generator)]
        for proxy in tensors_in((*bsym.flat_proxy_args, *bsym.flat_proxy_outs)):
            device = core.describe_proxy(proxy)[2]
            found += [] if device.type == "meta" else [default_generator(device)]
    return list({id(each): each for each in found}.values())


class Undone(NamedTuple):
    """What Python has to save before a callable runs, so that it can undo it. Inputs are given by position."""

    written: list[int]
    switched: list[int]  # whose `requires_grad` changes
    generators: list[torch.Generator]


def undone_by_python(inputs: Sequence[core.Proxy], body: Sequence[core.BoundSymbol], spared: Any = None) -> Undone:
    """`spared` tells the operations that undo their own effects, which is enough for the one with the last check."""
    last = max((at for at, bsym in enumerate(body) if any(map(is_check, calls_in([bsym])))), default=None)
    if last is None:
        return Undone([], [], [])
    calls = [] if spared and spared(body[last]) else list(calls_in([body[last]]))
    while calls and not is_check(calls[-1]):
        calls.pop()
    calls[:0] = calls_in(body[:last])
    buffers = written_by(calls)
    flagged = {bsym.args[0].name for bsym in calls if "requires_grad" in name_of(bsym.sym.function)}
    written = [at for at, proxy in enumerate(inputs) if buffer_of(proxy) in buffers]
    return Undone(written, [at for at, proxy in enumerate(inputs) if proxy.name in flagged], generators_of(calls))


def undoing(function: Callable[..., Any], undone: Undone) -> Callable[..., Any]:
    """Make `function` leave no mark when a check fails, or an operation raises before a commit."""
    written, switched, generators = undone
    if not any(undone):
        return function

    @functools.wraps(function, assigned=(), updated=())
    def undoable(*values: Any) -> Any:
        tensors = [values[at] for at in written]
        copies, versions = [_elements(each).clone() for each in tensors], list(map(version_of, tensors))
        states, flags = [each.get_state() for each in generators], [values[at].requires_grad for at in switched]
        try:
            return function(*values)
        except (Mismatch, Restart):
            for tensor, copy in zip(tensors, copies, strict=True):
                with torch.inference_mode(tensor.is_inference()):
                    _elements(tensor).copy_(copy)
            set_versions(tensors, versions)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            for at, flag in zip(switched, flags, strict=True):
                values[at].requires_grad_(flag)
            raise

    return undoable


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    """A view that can be written to, even if `tensor` is expanded."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor.detach()
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in strides)]
