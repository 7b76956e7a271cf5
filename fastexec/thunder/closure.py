"""Finds the calls whose autograd graph nobody outside can reach, and lets them run without one."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from fastexec.codegen.cheapen import cheapen
from fastexec.codegen.lean import write_function
from fastexec.compat import thunder_core as core
from fastexec.graph.branches import buffer_of, is_check, written_by
from fastexec.graph.calls import (
    TorchCall,
    facts_of,
    joined,
    layouts_in,
    leaves,
    make_call,
    name_of,
    nodes_of,
    tensors_in,
)
from fastexec.graph.differentiation import BACKWARD_PASSES, set_requires_grad
from fastexec.graph.measures import depends_on_data
from fastexec.state import Modes
from fastexec.thunder.partition import inputs_of, names_in, outputs_of, split_off_views


def _made_with_graph(bsym: core.BoundSymbol) -> set[str]:
    return {each.name for each in tensors_in(bsym.flat_proxy_outs) if each.requires_grad}


def given_a_graph(bsym: core.BoundSymbol) -> set[str]:
    """The arguments whose history the call changes. One that has results writes only the likes of running means."""
    facts = facts_of(bsym)
    if not (facts.uses_grad and facts.writes) or bsym.sym.function in BACKWARD_PASSES:
        return set()
    if _made_with_graph(bsym) and not facts.opaque:
        return set()
    buffers = {buffer for buffer, _ in facts.writes}
    return {each.name for each in bsym.flat_proxy_args if buffer_of(each) in (*buffers, None)}


class Histories:
    """Says which calls autograd would record on the way to a tensor."""

    def __init__(self, body: Sequence[core.BoundSymbol]) -> None:
        self._body = body
        self._bases: dict[str, str] = {}  # writing to a view changes the history of its base, and so of all views
        self._views: set[int] = set()
        self._recorded: dict[str, int] = {}  # from where on a tensor has a history
        self._written: dict[str, int] = {}  # the same for all views of a base
        for at, bsym in enumerate(body):
            if facts_of(bsym).uses_grad and bsym.sym.function is not set_requires_grad:
                self._recorded |= dict.fromkeys(_made_with_graph(bsym), at)
            for name in given_a_graph(bsym):
                self._written.setdefault(self.base(name), at)
            if facts_of(bsym).is_view and name_of(bsym.sym.function) not in ("detach", "data"):
                self._views.add(at)
                base = self.base(bsym.flat_proxy_args[0].name)
                self._bases |= {each.name: base for each in bsym.flat_proxy_outs}

    def base(self, name: str) -> str:
        return self._bases.get(name, name)

    def carries(self, proxy: core.Proxy, before: float = math.inf) -> bool:
        """Whether the calls before this position give it a history."""
        return min(self._recorded.get(proxy.name, before), self._written.get(self.base(proxy.name), before)) < before

    def behind(self, proxies: Iterable[core.Proxy], calls: Iterable[int] = ()) -> set[int]:
        """The positions of the calls in the history of `proxies`, and of `calls`, which are among them."""
        names, found = names_in(proxies), set(calls)
        bases = set(map(self.base, names))
        for at in reversed(range(len(self._body) if names else max(found, default=-1) + 1)):
            bsym = self._body[at]
            is_recorded = facts_of(bsym).uses_grad or at in self._views
            if is_recorded and (names & _made_with_graph(bsym) or bases & set(map(self.base, given_a_graph(bsym)))):
                found.add(at)
            if at in found:
                names |= (given := names_in(bsym.flat_proxy_args))
                bases.update(map(self.base, given))
        return found


def without_needless_autograd(trace: core.TraceCtx, ambient: Modes) -> core.TraceCtx:
    body = core.body_of(trace)
    if not (any(facts_of(bsym).uses_grad for bsym in body) and all(isinstance(bsym.sym, TorchCall) for bsym in body)):
        return trace
    if any(nodes_of(bsym) is None for bsym in body):
        for span in spans_of(body, Histories(body)):
            body[span.start : span.stop] = _forward_pass_last(body[span.start : span.stop], trace.args)
    histories = Histories(body)
    as_they_are = [at for at, bsym in enumerate(body) if facts_of(bsym).uses_grad and nodes_of(bsym) is None]
    visible = [each for each in (*leaves(trace.output), *trace.args) if isinstance(each, core.Proxy)]
    live = histories.behind(visible, as_they_are)
    spans = spans_of(body, histories)
    kept_open = live | {at for at, bsym in enumerate(body) if nodes_of(bsym) is None}
    while blocked := [span for span in spans if not kept_open.isdisjoint(span)]:
        spans = [span for span in spans if span not in blocked]
        live |= histories.behind(
            (), [at for span in blocked for at in span if body[at].sym.function in BACKWARD_PASSES]
        )
        kept_open |= live
    needed, kept, at = names_in(leaves(trace.output)), list[core.BoundSymbol](), len(body)
    ends = {span.stop: span for span in spans}
    while at:
        span = ends.get(at, range(at - 1, at))
        calls = body[span.start : at]
        if at in ends:
            calls, tail = split_off_views(calls, needed, keep_sole_views=False)
            needed = (needed - names_in(outputs_of(tail, needed))) | names_in(inputs_of(tail))
            calls = [_as_one(trace, calls, needed, ambient), *map(_without_grad, tail)]
        elif span.start not in live:
            calls = [_without_grad(calls[0])]
        needed |= names_in(inputs_of(calls))
        kept += reversed(calls)
        at = span.start
    return core.with_body(trace, reversed(kept), "fastexec, without the graphs that no result has")


def spans_of(body: Sequence[core.BoundSymbol], histories: Histories) -> list[range]:
    """From each forward pass to its last backward pass. Those that overlap are one."""
    spans: list[range] = []
    for at, bsym in enumerate(body):
        if getattr(bsym.sym, "function", None) in BACKWARD_PASSES:
            start = min(histories.behind((), [at]))
            while spans and spans[-1].stop > start:
                start = min(start, spans.pop().start)
            spans.append(range(start, at + 1))
    return spans


def _forward_pass_last(calls: list[core.BoundSymbol], inputs: Sequence[core.Proxy]) -> list[core.BoundSymbol]:
    """Delay the start of a forward pass until after calls without nodes, as for a target, if nothing can tell."""
    end = max((at + 1 for at, bsym in enumerate(calls) if nodes_of(bsym) is None), default=0)
    early, late, made = list[core.BoundSymbol](), list[core.BoundSymbol](), set[str]()
    for bsym in calls[:end]:
        is_late = facts_of(bsym).uses_grad or not made.isdisjoint(names_in(bsym.flat_proxy_args))
        (late if is_late else early).append(bsym)
        made |= names_in(bsym.flat_proxy_outs if is_late else ())
    taken = {buffer_of(each) for each in (*inputs, *inputs_of(late))}
    is_hidden = taken.isdisjoint(written_by(calls[:end])) and all(nodes_of(bsym) is not None for bsym in late)
    is_hidden &= not any(facts_of(bsym).opaque or facts_of(bsym).random or is_check(bsym) for bsym in calls[:end])
    is_hidden &= all(bsym.sym.function is not set_requires_grad for bsym in early)
    return [*early, *late, *calls[end:]] if is_hidden else calls


def obstacle_of(bsym: core.BoundSymbol) -> str:
    facts, name = facts_of(bsym), name_of(getattr(bsym.sym, "function", bsym.sym))
    cause = "has a size that depends on data" if depends_on_data(facts.nodes) else facts.obstacle
    return f"{name}() {cause or 'has to run as it is'}" + (
        " at {}:{}".format(*facts.location) if facts.location else ""
    )


def _without_grad(bsym: core.BoundSymbol) -> core.BoundSymbol:
    facts = facts_of(bsym)
    if not facts.uses_grad:
        return bsym
    facts = dataclasses.replace(facts, uses_grad=False)
    return make_call(bsym.sym.name, bsym.sym.function, facts, bsym.args, bsym.kwargs, bsym.output)


def _as_one(like: core.TraceCtx, calls: list[core.BoundSymbol], needed: set[str], ambient: Modes) -> core.BoundSymbol:
    """A backward pass reads what its forward pass has saved, so no region may end between the two."""
    inputs, outputs = tuple(inputs_of(calls)), tuple(outputs_of(calls, needed))
    function = write_function(
        core.assemble(like, "with_autograd", inputs, map(cheapen, calls), outputs, "fastexec"), ambient
    )
    facts = dataclasses.replace(joined(list(map(facts_of, calls)), ambient), layouts=layouts_in(inputs, {}, outputs))
    name = f"forward_and_backward_{(outputs or inputs)[0].name}"
    return make_call(name, function, facts, inputs, {}, outputs).from_bsym(subsymbols=tuple(calls))
