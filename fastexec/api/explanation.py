"""`fastexec.explain`: what was compiled, why, and at what cost. Nothing here runs on a hit."""

import textwrap
import types
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastexec.api.backend import GRAPHS, Graph
from fastexec.compat import dynamo
from fastexec.compat.thunder_core import thunder
from fastexec.entry.stats import Stats
from fastexec.source import source_of
from fastexec.thunder.build import Built
from fastexec.thunder.fusion import regions_in


class Explanation(str):
    """Text that also reads well as the result of a line at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def explain(jitted: Any) -> str:
    """Report on what `fastexec.jit`, `thunder.jit`, `thunder.compile`, `thunderfx` or `torch.compile` returned."""
    stats = thunder.compile_stats(jitted)
    if isinstance(stats, Stats) and not any(dynamo.backends_of(jitted)):
        return Explanation("\n".join(_explain_jitted(stats)))
    backends = list(dynamo.backends_of(jitted))
    if not backends:
        raise TypeError(
            f"Expected a function or module that runs on one of fastexec's executors or backends; got {jitted!r:.80}. "
            "Pass what fastexec.jit or torch.compile(backend='fastexec') returned."
        )
    graphs = [graph for graph in GRAPHS.values() if any(graph.owner is each for each in backends)]
    # Dynamo lets a later torch.compile of the same code use the graphs of an earlier one.
    graphs = graphs or [graph for graph in GRAPHS.values() if graph.code is dynamo.code_of(jitted) is not None]
    lines = _explain_graphs(graphs)
    for function in dynamo.jitted_parts(backends):
        if isinstance(thunder.compile_stats(function), Stats):
            lines += ["", *_explain_jitted(thunder.compile_stats(function))]
    return Explanation("\n".join(lines))


def _section(title: str, items: Iterable[str]) -> list[str]:
    lines = [textwrap.indent(item.rstrip(), "  ") for item in items]
    return ["", f"{title}:", *lines] if lines else []


def _times(seconds: Mapping[str, float]) -> list[str]:
    return _section("Compile time", (f"{stage}: {value:.3f} s" for stage, value in seconds.items()))


def _explain_built(built: Built) -> list[str]:
    regions = regions_in([*built.traces, *built.backward_traces])
    lines = [f"note: {built.note}"] * bool(built.note)
    lines += [f"region {each.name}: {each.status}" for each in regions]
    functions = [built.function, *built.inner_functions]
    lines += [source_of(each) for each in functions if isinstance(each, types.FunctionType)]
    return lines + [f"{each.name} compiles to:\n{each.source}" for each in regions if each.source]


def _explain_jitted(stats: Stats) -> list[str]:
    jitted = stats.jitted()
    if jitted is None:
        return [f"Runs on Thunder's own entry: hits: {stats.cache_hits}, misses: {stats.cache_misses}"]
    entries = [entry for table in jitted.tables.values() for entry in table.entries]
    settings = jitted.pipeline.settings
    counts = f"entries: {len(entries)}, hits: {stats.cache_hits}, misses: {stats.cache_misses}"
    lines = [
        f"{jitted.name}, on the executor {settings.executor.name}",
        f"{counts}, fallbacks: {stats.counters.fallbacks}",
    ]
    lines += _section("Misses", stats.miss_reasons)
    lines += _section("Fallbacks", stats.fallback_reasons)
    lines += _times(settings.seconds)
    for number, entry in enumerate(entries, start=1):
        assert entry.report is not None
        lines += _section(f"Entry {number}", [source_of(entry.function), *_explain_built(entry.report.built)])
    return lines


def _explain_graphs(graphs: Sequence[Graph]) -> list[str]:
    calls, seconds = sum(graph.calls for graph in graphs), Counter[str]()
    # The first call of a graph with changing shapes builds nothing more, yet Dynamo missed.
    misses = sum(graph.builds + bool(graph.generic_calls) for graph in graphs)
    builds = [(graph, built) for graph in graphs for built in graph.builds_in_use()]
    lines = [f"graphs from Dynamo: {len(graphs)}", f"entries: {len(builds)}, hits: {calls - misses}, misses: {misses}"]
    reasons = [
        reason for code in dict.fromkeys(each.code for each in graphs) for reason in dynamo.recompile_reasons(code)
    ]
    hot = [f"specialised for {key}" for graph in graphs for key in graph.specialised if key is not None]
    lines += _section("Misses", ["nothing was cached yet"] * bool(graphs) + reasons + hot)
    for graph in graphs:
        seconds.update(graph.settings.seconds)
    lines += _times(seconds)
    for number, (graph, built) in enumerate(builds, start=1):
        kind = "any shape" if built is graph.generic else "fixed shapes"
        lines += _section(
            f"Entry {number}, of {graph.code.co_name if graph.code else 'a graph'}, for {kind}", _explain_built(built)
        )
    return lines
