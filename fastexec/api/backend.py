"""The torch.compile backends: Dynamo captures and guards, our executors run."""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fastexec.api.jitting import make_jitted
from fastexec.compat import dynamo, fx_nodes, thunder_jit
from fastexec.compat import thunder_passes as passes
from fastexec.compat.probe import TRACING
from fastexec.compat.thunder_core import thunder
from fastexec.frontend.fx import from_fx
from fastexec.graph.scalars import fix_shaping_scalars
from fastexec.options import PREFIX, parse_options
from fastexec.progress import timed
from fastexec.thunder.executors import FastExecutor, compile_executor, executor, ours_among
from fastexec.thunder.guests import guests_of
from fastexec.thunder.settings import Settings
from fastexec.thunder.shapes import ShapeCache


class Graph(ShapeCache):
    """One graph from Dynamo. It answers for its own statistics, as Thunder's functions ask for them."""

    def __init__(self, graph: torch.fx.GraphModule, settings: Settings, owner: Any) -> None:
        varying = fx_nodes.varying_inputs(graph)
        # Dynamo holds its lock here. Ours must not be taken, since a region takes the two in the other order.
        with timed(settings.seconds, "tracing"):
            super().__init__(from_fx(graph), settings, varying, at_once=not varying, is_stored=True)
        self.code, self.owner = dynamo.code_being_compiled(), owner
        thunder_jit.mark(self, None, weakref.proxy(self))
        GRAPHS[next(_serials)] = self

    last_traces = property(lambda self: self.last.traces)
    last_backward_traces = property(lambda self: self.last.backward_traces)
    cache_misses = property(lambda self: self.builds)
    cache_hits = property(lambda self: self.calls - self.builds)


#: The graphs that Dynamo still holds, oldest first.
GRAPHS: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()
_serials = itertools.count()


def _callable_of(graph: torch.fx.GraphModule, settings: Settings, owner: Any) -> Callable[..., Any]:
    return Graph(graph, settings, owner) if TRACING.met else dynamo.forward_of(graph)


def _compile_graph(
    ours: FastExecutor, graph: torch.fx.GraphModule, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise ValueError(f"The backend {ours.name} has no modes; got mode={mode!r}. Leave it out.")
    prefixed = {PREFIX + name.removeprefix(PREFIX): value for name, value in (options or {}).items()}
    settings, wrapper = Settings(ours, parse_options(prefixed)), dynamo.calling_wrapper()
    # A backend of the user's that calls ours may count on the inputs that it has seen.
    if getattr(wrapper, "compiler_fn", None) in (lean_backend, compile_backend) and dynamo.decides_arguments(graph):
        fx_nodes.read_sizes_from_tensors(graph.graph)
        fx_nodes.fix_floats(graph.graph, lambda name, args: fix_shaping_scalars(name, args, lambda x: x) is not None)
    return _callable_of(graph, settings, wrapper)


def lean_backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    return _compile_graph(executor, graph, **settings)


def compile_backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    return _compile_graph(compile_executor, graph, **settings)


def for_thunderfx(graph: torch.fx.GraphModule, owner: Any, options: dict[str, Any]) -> Callable[..., Any]:
    ours = ours_among(options["executors"])
    assert ours is not None
    transforms = [each for each in options.get("transforms") or () if not isinstance(each, passes.GUARD_PRUNING)]
    if not transforms and not guests_of(thunder.resolve_executors(options["executors"]), ours):
        return _callable_of(graph, Settings(ours, parse_options(options)), owner)
    # Transforms and other executors work on a jitted function.
    return make_jitted(dynamo.forward_of(graph), **options)
