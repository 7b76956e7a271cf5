"""From a recorded trace to its callable: chooses between plain, lowered and linked."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fastexec.compat import thunder_core as core
from fastexec.execution.aten import can_lower, lower
from fastexec.execution.lean import write_function
from fastexec.execution.link import Link
from fastexec.execution.partition import inputs_of, names_in, outputs_of, split_off_views, without_dead_code
from fastexec.execution.regions import Settings, callable_of, fuse
from fastexec.recording.calls import UNKNOWN, facts_of, leaves, make_call
from fastexec.state import Modes, no_autocast

logger = logging.getLogger("fastexec")


@dataclass
class Built:
    function: Callable[..., Any]
    traces: list[core.TraceCtx]
    backward_traces: list[core.TraceCtx] = field(default_factory=list)
    make_profiled: Callable[[], Callable[..., Any]] | None = None
    note: str = ""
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
    traces.append(trace)
    facts = [facts_of(bsym) for bsym in body]
    trains = any(each.uses_grad for each in facts)
    casts = settings.executor.compiles and any(each.modes and each.modes.autocast for each in facts)
    note = "torch's autograd records each operation" if trains else ""
    if (trains and ambient.grad and settings.options.trace_backward) or (casts and not trains):
        try:
            if built := _through_dispatcher(trace, ambient, settings, trains):
                return dataclasses.replace(built, traces=traces + built.traces)
        except Exception as error:  # whatever it is, the plain callable will run right or raise eager's error
            logger.debug("not traced at the dispatcher", exc_info=True)
            note = f"{note or 'autocast runs uncompiled'}, because {error}"
    fused = fuse(trace, ambient, settings)
    traces += [fused, *settings.post_optimise(fused)]
    make_profiled = functools.partial(callable_of, traces[-1], ambient, name_regions=True)
    return Built(callable_of(traces[-1], ambient), traces, make_profiled=make_profiled, note=note)


def _through_dispatcher(trace: core.TraceCtx, ambient: Modes, settings: Settings, trains: bool) -> Built | None:
    """Views that the caller sees are made outside, by the user's own calls, so that they alias as in eager."""
    needed = names_in(leaves(trace.output))
    body, tail = split_off_views(core.body_of(trace), needed, keep_sole_views=False)
    needed = (needed - names_in(outputs_of(tail, needed))) | names_in(inputs_of(tail))
    inputs, outputs = inputs_of(body), tuple(outputs_of(body, needed))
    inner = core.assemble(trace, "forward", inputs, body, outputs, "fastexec")
    if not can_lower(inner) or any(
        facts.modes and facts.modes.inference != ambient.inference for facts in map(facts_of, body)
    ):
        return None
    if trains:
        link = Link(inner, ambient, settings, write_function(inner, ambient))
        function, traces, backward_traces = link.function, link.forward_traces, link.backward_traces
        inner_functions = link.passes
    else:
        below = ambient._replace(grad=False, autocast=())
        lowered = lower(inner, ambient).forward
        fused = fuse(lowered, below, settings)
        traces, backward_traces = [lowered, fused, *settings.post_optimise(fused)], []
        inner_functions = [callable_of(traces[-1], below)]
        function = no_autocast(inner_functions[0])
    modes = ambient if trains else ambient._replace(grad=False)
    call = make_call("forward_pass", function, dataclasses.replace(UNKNOWN, modes=modes), tuple(inputs), {}, outputs)
    outer = core.with_body(trace, [call, *tail], "fastexec")

    def make_profiled() -> Callable[..., Any]:
        return callable_of(fuse(outer, ambient, settings), ambient, name_regions=True)

    return Built(
        write_function(outer, ambient), traces, backward_traces, make_profiled, inner_functions=inner_functions
    )
