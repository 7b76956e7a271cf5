"""The part of jitting that needs Thunder, and what `thunderfx` does when it is given one of our executors."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fastexec.api.graphs import Graph, callable_of
from fastexec.api.jitting import make_jitted
from fastexec.artifact.keys import FunctionKeys
from fastexec.compat import dynamo, thunder_jit, thunder_marks
from fastexec.compat import thunder_passes as passes
from fastexec.compat.thunder_core import thunder
from fastexec.entry.executors import ours_among
from fastexec.entry.jitted import Jitted
from fastexec.entry.module import JittedModule
from fastexec.entry.pipeline import Pipeline
from fastexec.entry.reasons import definition_of, name_of
from fastexec.entry.split import Splits
from fastexec.entry.stats import Stats
from fastexec.entry.stored import StoredTraces
from fastexec.entry.warm_start import WarmStart
from fastexec.options import Policy, parse_options
from fastexec.thunder.settings import Settings
from fastexec.thunder.sharing import other_executors_in


def make_cache(fn: Any, options: dict[str, Any], warm_start: WarmStart | None = None) -> Jitted:
    """The cache that traces `fn`. It takes over what `warm_start` has loaded."""
    ours = ours_among(options.get("executors") or options.get("executors_list"))
    assert ours is not None
    thunders_entry, data, stats = thunder_jit.prepare(fn, options)
    pipeline, stats = Pipeline(data, ours, thunders_entry), Stats.take_over(stats)
    if warm_start:
        stats.counters, pipeline.settings.seconds = warm_start.counters, warm_start.stored.settings.seconds
    jitted = Jitted(
        pipeline,
        stats,
        Splits(pipeline),
        start=pipeline.traced_function,
        slow_path=data.fn,
        name=name_of(fn),
        definition=definition_of(fn),
    )
    stats.jitted = weakref.ref(jitted)
    if warm_start:
        jitted.take_over(warm_start)
    else:
        traced_as = dataclasses.replace(pipeline.settings.options, dynamic=pipeline.is_dynamic)
        keys = FunctionKeys(fn, Policy(ours.name, ours.compiles), traced_as)
        jitted.stored = StoredTraces(pipeline.settings, fn, keys)
    return jitted


def entry_of(jitted: Jitted) -> Callable[..., Any]:
    pipeline = jitted.pipeline
    return pipeline.thunders_entry if thunder_jit.needs_thunders_tracer(pipeline.data) else jitted.hot_function()


def attach(front: Any, jitted: Jitted) -> None:
    """Join the function or module that users call to its cache, and let Thunder's tools find that."""
    pipeline, is_module = jitted.pipeline, isinstance(front, JittedModule)
    for each in (front, getattr(front, thunder_marks.INTERPRET_AS)):
        thunder_jit.mark(each, pipeline.data, jitted.stats)
    jitted.front = weakref.ref(front)
    pipeline.overrides = thunder_marks.module_parts(front)[1:] if is_module else ()
    assert jitted.stored is not None
    jitted.stored.store.roots = pipeline.data.fn, *pipeline.overrides
    for transform in pipeline.data.transforms if is_module else ():
        with front.all_members_listed():
            transform.transform_module(front)


def for_thunderfx(graph: torch.fx.GraphModule, owner: Any, options: dict[str, Any]) -> Callable[..., Any]:
    ours = ours_among(options["executors"])
    assert ours is not None
    transforms = [each for each in options.get("transforms") or () if not isinstance(each, passes.GUARD_PRUNING)]
    if not transforms and not other_executors_in(thunder.resolve_executors(options["executors"]), ours):
        compiled = callable_of(graph, Settings(ours, parse_options(options)), owner)
        if isinstance(compiled, Graph):
            thunder_jit.mark(compiled, None, weakref.proxy(compiled))
        return compiled
    # Transforms and other executors work on a jitted function.
    return make_jitted(dynamo.forward_of(graph), **options)
