"""From a recorded trace to its callable, which is made of regions, and stages that are linked to autograd."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastexec.compat import thunder_core as core
from fastexec.errors import Untraceable
from fastexec.graph.branches import Undone, undoing, undone_by_python
from fastexec.graph.calls import facts_of, leaves
from fastexec.graph.restarts import without_costly_commit
from fastexec.state import Modes
from fastexec.thunder.closure import without_needless_autograd
from fastexec.thunder.fusion import callable_of, fuse, is_compiled_region
from fastexec.thunder.partition import names_in, without_dead_code
from fastexec.thunder.settings import Settings
from fastexec.thunder.stages import Stages

_RECORDED = "torch's autograd records each operation"


@dataclass
class Built:
    """The callable of a trace, with the traces that led to it, which `explain` and Thunder's tools show."""

    function: Callable[..., Any]
    traces: list[core.TraceCtx]
    backward_traces: list[core.TraceCtx] = field(default_factory=list)
    make_profiled: Callable[[], Callable[..., Any]] | None = None
    note: str = ""
    #: Set if `function` does no more than call the regions of this trace, so that a caller can do so itself.
    fused: core.TraceCtx | None = None
    inner_functions: list[Callable[..., Any]] = field(default_factory=list)  # for `explain`
    copies_inputs: bool = False  # in each call, so that it can undo its writes
    prologue_traces: list[core.TraceCtx] = field(default_factory=list)

    @functools.cached_property
    def profiled(self) -> Callable[..., Any]:
        """The same computation, with its regions named for torch.profiler."""
        return self.make_profiled() if self.make_profiled else self.function


def build(
    trace: core.TraceCtx, ambient: Modes, settings: Settings, values: Sequence[Any] = (), is_part: bool = False
) -> Built:
    """Call it in the modes `ambient`, which the callable is for. A trace with symbols needs a call's `values`.

    `is_part` says that more of the user's call may follow it.
    """
    recorded, traces = trace, [trace]
    body = without_dead_code(core.body_of(trace), names_in(leaves(trace.output)))
    trace = without_needless_autograd(core.with_body(trace, body, "fastexec, without dead code"), ambient)
    traces.append(trace)
    trains = any(facts.uses_grad and not facts.is_view for facts in map(facts_of, core.body_of(trace)))
    links = trains and ambient.grad and settings.options.trace_backward
    stages = Stages(trace, values, ambient, settings, is_part) if links else None
    note = _RECORDED if trains else ""
    if trains and settings.options.trace_backward:
        obstacles = stages.obstacles if stages else {"it switches grad mode on": "call it with grad mode on"}
        note = "; ".join(f"{_RECORDED}, because {cause}" for cause in obstacles)
        for cause, remedy in obstacles.items():
            slow_path = f"{_RECORDED} for the backward pass, because {cause}"
            # Unless a trace for fixed sizes has met it too, the symbols may be to blame.
            if stages and stages.has_symbols and slow_path not in settings.slow_paths:
                raise Untraceable(cause, "pad the inputs to a few sizes")
            settings.report_slow_path(slow_path, remedy)
    fused = fuse(core.with_body(trace, stages.body, "fastexec, in stages") if stages else trace, ambient, settings)
    cheaper = without_costly_commit(recorded, [fused.args[at] for at in _undone(fused).written])
    if cheaper is not recorded:
        return build(cheaper, ambient, settings, values, is_part)
    traces += [fused, *settings.post_optimise(fused)]
    make_profiled = functools.partial(callable_of, last := traces[-1], ambient, name_regions=True)
    built = Built(callable_of(last, ambient), traces, [], make_profiled, note, last)
    if stages:
        stages.listing.forward_traces[:0] = built.traces
        built.traces, built.backward_traces = stages.listing.forward_traces, stages.listing.backward_traces
        built.inner_functions = stages.listing.functions
    return _undoing(built, last)


def _undone(trace: core.TraceCtx) -> Undone:
    return undone_by_python(trace.args, core.body_of(trace), spared=is_compiled_region)


def _undoing(built: Built, trace: core.TraceCtx) -> Built:
    """A program undoes its own effects when a check fails, and this does the rest."""
    wrap = functools.partial(undoing, undone=_undone(trace))
    function = wrap(built.function)
    if function is built.function:
        return built
    inner = [built.function, *built.inner_functions]
    changes: Any = {"make_profiled": lambda: wrap(built.profiled), "fused": None, "inner_functions": inner}
    return dataclasses.replace(built, function=function, copies_inputs=bool(_undone(trace).written), **changes)
