"""Shares a trace with other executors and with transforms, which know Thunder's symbols only.

Our calls are lifted to those symbols. The ones that nobody takes or changes become our calls again.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from fastexec.compat import thunder_core as core
from fastexec.compat import thunder_passes as passes
from fastexec.graph.calls import UNKNOWN, TorchCall, facts_of, layout_of, leaves, make_call, set_layout, tensors_in
from fastexec.thunder.partition import inputs_of, names_in, outputs_of

#: For the first output of each lifted operation: that operation, and our call that it stands for.
Lifted = dict[str, tuple[core.BoundSymbol, core.BoundSymbol]]


def other_executors_in(executors: Sequence[Any], ours: Any) -> list[Any]:
    """Operator executors are asked wherever they stand in the list; other fusers only if they come first."""
    position = list(executors).index(ours)
    return [
        each
        for at, each in enumerate(executors)
        if passes.is_optional(each) and (at < position or isinstance(each, passes.OperatorExecutor))
    ]


def _is_wanted(bsym: core.BoundSymbol, others: Sequence[Any]) -> bool:
    for other in others:
        if other.can_execute(bsym) if isinstance(other, passes.OperatorExecutor) else other.can_fuse(bsym):
            return True
    # An executor may implement the primitive that an operation comes down to.
    return len(bsym.subsymbols) == 1 and _is_wanted(bsym.subsymbols[0], others)


def _lift(trace: core.TraceCtx, bsym: core.BoundSymbol, written: set[Any]) -> core.BoundSymbol | None:
    facts, tensors = facts_of(bsym), tensors_in((*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
    symbol = passes.symbol_for(bsym.sym.function) if isinstance(bsym.sym, TorchCall) else None
    if symbol is None or facts.opaque or facts.irregular or facts.random or facts.writes:
        return None
    # Thunder's operations may copy where torch's make a view, and the other way round.
    if any(layout_of(each).buffer in written for each in tensors_in(bsym.flat_proxy_outs)):
        return None
    if len(tensors) != len(bsym.flat_proxy_args) + len(bsym.flat_proxy_outs):
        return None
    try:
        _, (lifted,) = core.trace_symbol(trace, symbol, bsym.args, bsym.kwargs)
        pairs = list(zip(lifted.flat_proxy_outs, bsym.flat_proxy_outs, strict=True))
    except Exception:  # Thunder's symbols reject many calls that torch accepts
        return None
    if not pairs or any(core.describe_proxy(theirs) != core.describe_proxy(ours) for theirs, ours in pairs):
        return None
    return core.swap_proxies(lifted, pairs)


def lift(trace: core.TraceCtx) -> tuple[core.TraceCtx, Lifted]:
    body, lifted = core.body_of(trace), Lifted()
    written = {storage for bsym in body for storage, _ in facts_of(bsym).writes}
    for position, bsym in enumerate(body):
        if (theirs := _lift(trace, bsym, written)) is not None:
            body[position] = theirs
            lifted[theirs.flat_proxy_outs[0].name] = theirs, bsym
    return core.with_body(trace, body, "fastexec, in Thunder's symbols"), lifted


def _take_back(bsym: core.BoundSymbol, lifted: Lifted) -> core.BoundSymbol:
    before, ours = lifted.get(next((each.name for each in bsym.flat_proxy_outs), ""), (None, None))
    if before is None or ours is None or bsym.sym is not before.sym or len(bsym.flat_args) != len(before.flat_args):
        return bsym
    swaps: dict[str, tuple[core.Proxy, core.Proxy]] = {}
    for old, new in zip(before.flat_args, bsym.flat_args, strict=True):
        if not isinstance(old, core.TensorProxy):
            if isinstance(new, core.Proxy) or type(old) is not type(new) or old != new:
                return bsym
        elif not isinstance(new, core.TensorProxy) or swaps.setdefault(old.name, (old, new))[1].name != new.name:
            return bsym
        elif old.name != new.name:
            if core.describe_proxy(new)[:2] != (layout_of(old).sizes, layout_of(old).dtype):
                return bsym
            set_layout(new, layout_of(old))
    return core.swap_proxies(ours, swaps.values())


def hand_out(
    trace: core.TraceCtx,
    lifted: Lifted,
    others: Sequence[Any],
    executors: Sequence[Any],
    post_optimise: Callable[[core.TraceCtx], list[core.TraceCtx]],
    grad_enabled: bool,
) -> tuple[core.TraceCtx, list[core.TraceCtx]]:
    """Give each of Thunder's operations to an executor. Returns the trace, and the backward traces of those."""
    body = [bsym if _is_wanted(bsym, others) else _take_back(bsym, lifted) for bsym in core.body_of(trace)]
    runs = [list(run) for _, run in itertools.groupby(body, lambda bsym: isinstance(bsym.sym, TorchCall))]
    later = [names_in(leaves(trace.output))]
    for run in reversed(runs[1:]):
        later.insert(0, later[0] | names_in(inputs_of(run)))
    handed_out, backward_traces = [], []
    for run, needed in zip(runs, later, strict=False):
        if isinstance(run[0].sym, TorchCall):
            handed_out += run
            continue
        inputs, outputs = inputs_of(run), tuple(outputs_of(run, needed))
        part = core.assemble(trace, "computation", inputs, run, outputs, "fastexec")
        if not ((grad_enabled and _spread_requires_grad(run, lifted)) or any(map(passes.needs_autodiff, run))):
            part = passes.for_execution(part, executors)
            handed_out += [
                core.swap_proxies(bsym, zip(part.output, outputs, strict=True)) for bsym in core.body_of(part)
            ]
            continue
        function, forward, backwards = passes.differentiate(part, executors, post_optimise)
        facts = dataclasses.replace(UNKNOWN, uses_grad=grad_enabled)
        call = make_call(f"thunder_autograd{len(handed_out)}", function, facts, tuple(inputs), {}, outputs)
        handed_out.append(call.from_bsym(subsymbols=tuple(core.body_of(forward))))
        backward_traces += backwards
    return core.with_body(trace, handed_out, "the other executors"), backward_traces


def _spread_requires_grad(run: Sequence[core.BoundSymbol], lifted: Lifted) -> bool:
    """Thunder's symbols leave `requires_grad` unset on their results. Returns whether any result needs it."""
    for bsym in run:
        needs_grad = any(proxy.requires_grad for proxy in tensors_in(bsym.flat_proxy_args))
        for proxy in tensors_in(bsym.flat_proxy_outs):
            if proxy.name not in lifted and not core.is_detached(proxy):
                core.set_requires_grad(proxy, needs_grad and core.describe_proxy(proxy)[1].is_floating_point)
    return any(proxy.requires_grad for bsym in run for proxy in tensors_in(bsym.flat_proxy_outs))
