"""What the backends make of a graph: Dynamo captures and guards, our executors run."""

import itertools
import weakref
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import torch

from fastexec.compat import dynamo, fx_nodes
from fastexec.compat.probe import TRACING
from fastexec.entry.shapes import ShapeCache
from fastexec.frontend.script import script_of
from fastexec.graph.scalars import fix_shaping_scalars
from fastexec.options import PREFIX, Policy, parse_options
from fastexec.progress import timed
from fastexec.thunder.settings import Settings

#: For how many lengths of a sequence Dynamo may trace the recurrent layers of one function.
MOST_SEQUENCE_LENGTHS = 3


class Graph(ShapeCache):
    """One graph from Dynamo. It answers for its own statistics, as Thunder's functions ask for them."""

    def __init__(self, graph: torch.fx.GraphModule, settings: Settings, owner: Any) -> None:
        varying = fx_nodes.varying_inputs(graph)
        # Dynamo holds its lock here. Ours must not be taken, since a region takes the two in the other order.
        with timed(settings.seconds, "tracing"):
            super().__init__(script_of(graph), settings, varying, at_once=not varying)
        self.code, self.owner = dynamo.code_being_compiled(), owner
        self.graph_break = dynamo.break_after(graph)
        self.fixed_lengths = fx_nodes.fixed_sequence_lengths(graph)
        GRAPHS[next(_serials)] = self

    _last = property(lambda self: self.counters.last or self.unrecorded.report)
    last_traces = property(lambda self: self._last.built.traces)
    last_backward_traces = property(lambda self: self._last.built.backward_traces)
    cache_misses = property(lambda self: self.builds)
    cache_hits = property(lambda self: self.calls - self.builds)


#: The graphs that Dynamo still holds, oldest first.
GRAPHS: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()
_serials = itertools.count()


def may_trace_recurrent_layers(code: CodeType, owner: Any) -> bool:
    """Dynamo unrolls most such layers for each length, which takes seconds. So it stops if lengths keep changing."""
    graphs = [graph for graph in GRAPHS.values() if graph.code is code and graph.owner == owner and graph.fixed_lengths]
    if len({graph.fixed_lengths for graph in graphs}) < MOST_SEQUENCE_LENGTHS:
        return True
    cause = f"{code.co_name}() leaves its recurrent layers to eager for new inputs, because Dynamo traces each length"
    graphs[0].settings.report_slow_path(cause, "use fastexec.jit, or pad the sequences to one length")
    return False


def callable_of(graph: torch.fx.GraphModule, settings: Settings, owner: Any) -> Callable[..., Any]:
    return Graph(graph, settings, owner) if TRACING.met else dynamo.forward_of(graph)


def compile_graph(
    backend: Any,
    ours: Policy,
    graph: torch.fx.GraphModule,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise ValueError(f"The backend {ours.name} has no modes; got mode={mode!r}. Leave it out.")
    prefixed = {PREFIX + name.removeprefix(PREFIX): value for name, value in (options or {}).items()}
    settings, wrapper = Settings(ours, parse_options(prefixed)), dynamo.calling_wrapper()
    # A backend of the user's that calls ours may count on the inputs that it has seen.
    if getattr(wrapper, "compiler_fn", None) is backend and dynamo.decides_arguments(graph):
        fx_nodes.read_sizes_from_tensors(graph.graph)
        fx_nodes.fix_floats(graph.graph, lambda name, args: fix_shaping_scalars(name, args, lambda x: x) is not None)
    return callable_of(graph, settings, wrapper)
