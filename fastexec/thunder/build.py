"""From a recorded trace to its callable: chooses between plain and linked."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fastexec.codegen.lean import write_function
from fastexec.compat import thunder_core as core
from fastexec.errors import Untraceable
from fastexec.graph.branches import undoing
from fastexec.graph.calls import UNKNOWN, facts_of, leaves, make_call
from fastexec.state import Modes
from fastexec.thunder.closure import without_needless_autograd
from fastexec.thunder.derivatives import require_lowerable
from fastexec.thunder.fusion import callable_of, fuse, is_compiled_region, sole_region
from fastexec.thunder.link import Link
from fastexec.thunder.partition import inputs_of, names_in, outputs_of, split_off_views, without_dead_code
from fastexec.thunder.regions import Region
from fastexec.thunder.rewrite import numbers_as_tensors
from fastexec.thunder.settings import Settings

logger = logging.getLogger("fastexec")


@dataclass
class Built:
    function: Callable[..., Any]
    traces: list[core.TraceCtx]
    backward_traces: list[core.TraceCtx] = field(default_factory=list)
    make_profiled: Callable[[], Callable[..., Any]] | None = None
    note: str = ""
    #: Set if `function` only calls this region, with the inputs at these positions, so that a caller can do so itself.
    sole_region: tuple[Region, list[int]] | None = None
    inner_functions: list[Callable[..., Any]] = field(default_factory=list)  # for `explain`

    @functools.cached_property
    def profiled(self) -> Callable[..., Any]:
        """The same computation, with its regions named for torch.profiler."""
        return self.make_profiled() if self.make_profiled else self.function


def build(trace: core.TraceCtx, ambient: Modes, settings: Settings) -> Built:
    """Must be called in the modes `ambient`, which the callable is for."""
    traces = [trace]
    body = without_dead_code(core.body_of(trace), names_in(leaves(trace.output)))
    trace = core.with_body(trace, body, "dead code elimination")
    trace, _ = without_needless_autograd(trace, ambient)
    body = core.body_of(trace)
    facts = [facts_of(bsym) for bsym in body]
    trains = any(each.uses_grad for each in facts)
    conversions, body = numbers_as_tensors(trace) if trains else ([], body)
    trace = core.with_body(trace, [*conversions, *body], "fastexec, without dead code")
    traces.append(trace)
    note = "torch's autograd records each operation" if trains else ""
    if trains and ambient.grad and settings.options.trace_backward:
        try:
            built = _through_dispatcher(trace, len(conversions), ambient, settings)
            built.traces[:0] = traces
            return _undoing(built, trace)
        except Warning:  # one that the user made an error
            raise
        except Exception as error:  # whatever it is, the plain callable will run right or raise eager's error
            logger.debug("not traced at the dispatcher", exc_info=True)
            note = f"{note}, because {error}"
    fused = fuse(trace, ambient, settings)
    traces += [fused, *settings.post_optimise(fused)]
    make_profiled = functools.partial(callable_of, traces[-1], ambient, name_regions=True)
    function = callable_of(traces[-1], ambient)
    built = Built(function, traces, make_profiled=make_profiled, note=note, sole_region=sole_region(traces[-1]))
    return _undoing(built, traces[-1])


def _undoing(built: Built, trace: core.TraceCtx) -> Built:
    """A program undoes its own effects when a check fails, and this does the rest."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        return undoing(function, trace.args, core.body_of(trace), spared=is_compiled_region)

    function = wrap(built.function)
    if function is built.function:
        return built
    inner = [built.function, *built.inner_functions]
    changes: Any = {"make_profiled": lambda: wrap(built.profiled), "sole_region": None, "inner_functions": inner}
    return dataclasses.replace(built, function=function, **changes)


def _stages(body: list[core.BoundSymbol], output: Any) -> list[list[core.BoundSymbol]]:
    """Cut after each result that feeds later ones, so that autograd sees the gradient pass through it."""
    used = names_in(proxy for bsym in body if facts_of(bsym).uses_grad for proxy in bsym.flat_proxy_args)
    joints = used & names_in(leaves(output))
    stages: list[list[core.BoundSymbol]] = [[]]
    for bsym in body:
        stages[-1].append(bsym)
        if facts_of(bsym).uses_grad and joints & names_in(bsym.flat_proxy_outs):
            stages.append([])
    return [stage for stage in stages if stage]


def _through_dispatcher(trace: core.TraceCtx, skipped: int, ambient: Modes, settings: Settings) -> Built:
    """Views that the caller sees are made outside, by the user's own calls, so that they alias as in eager.

    The first `skipped` operations stay outside too.
    """
    stages = _stages(core.body_of(trace)[skipped:], trace.output)
    if len(stages) > 1 and any(facts.writes and facts.uses_grad for facts in map(facts_of, core.body_of(trace))):
        raise Untraceable("a result feeds later ones, in a graph with in-place operations")
    needed = names_in(leaves(trace.output))
    parts: list[tuple[core.TraceCtx, list[core.BoundSymbol]]] = []
    order = {proxy.name: position for position, proxy in enumerate(trace.args)}
    for stage in reversed(stages):
        body, tail = split_off_views(stage, needed, keep_sole_views=False)
        needed = (needed - names_in(outputs_of(tail, needed))) | names_in(inputs_of(tail))
        inputs = sorted(inputs_of(body), key=lambda proxy: order.get(proxy.name, len(order)))
        inner = core.assemble(trace, "forward", inputs, body, tuple(outputs_of(body, needed)), "fastexec")
        require_lowerable(inner, ambient)
        needed |= names_in(inner.args)
        parts.insert(0, (inner, tail))
    operations, passes = core.body_of(trace)[:skipped], _Passes(ambient, settings)
    facts = dataclasses.replace(UNKNOWN, modes=ambient)
    for inner, tail in parts:
        if core.body_of(inner):
            function = passes.linked(inner)
            operations.append(make_call("forward_pass", function, facts, inner.args, {}, inner.output))
        operations += tail
    if not passes.traces:
        raise Untraceable("it only makes views")
    outer = core.with_body(trace, operations, "fastexec")
    return Built(
        write_function(outer, ambient),
        passes.traces,
        passes.backward_traces,
        lambda: callable_of(fuse(outer, ambient, settings), ambient, name_regions=True),
        inner_functions=passes.functions,
    )


@dataclass
class _Passes:
    """Builds the callable of each stage, and collects what they are made of."""

    ambient: Modes
    settings: Settings
    traces: list[core.TraceCtx] = field(default_factory=list)
    backward_traces: list[core.TraceCtx] = field(default_factory=list)
    functions: list[Callable[..., Any]] = field(default_factory=list)

    def linked(self, trace: core.TraceCtx) -> Callable[..., Any]:
        link = Link(trace, self.ambient, self.settings, self.functions.append)
        self.traces += link.forward_traces
        self.backward_traces += link.backward_traces
        return link.function
