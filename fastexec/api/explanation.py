"""`fastexec.explain`: how calls were served, why, and at what cost. Nothing here runs on a hit."""

import inspect
import textwrap
import types
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fastexec.api import host_report
from fastexec.api.graphs import GRAPHS, Graph
from fastexec.compat import dynamo
from fastexec.compat.dynamo_marks import never_traced
from fastexec.compat.thunder_core import thunder
from fastexec.entry.counters import Report
from fastexec.entry.stats import Stats
from fastexec.entry.stored import StoredTraces
from fastexec.frontend.wrappers import on_wrappers
from fastexec.graph.calls import FROM_NUMPY, HANDS_OVER, LINKED, WITH_NUMPY, TorchCall, facts_of, layout_of, tensors_in
from fastexec.source import source_of
from fastexec.thunder.build import Built
from fastexec.thunder.fusion import regions_in
from fastexec.thunder.regions import Region
from fastexec.thunder.settings import Settings

_MOST_ITEMS, _LONGEST_ITEM = 6, 300  # of a section of the summary
_AT_LIMIT = (
    "{}() has reached Dynamo's limit of {} graphs, so a call that fits none runs eagerly, and is not counted here. "
    "To avoid this, pass dynamic=True to torch.compile, or raise torch._dynamo.config.recompile_limit"
)
_NO_INT8_KERNEL = (
    "a quantized weight has no kernel here, so its own code runs, which may convert all of it on each call. The kernel "
    "needs compile=True, torch.no_grad(), no autocast, and a linear layer with one int8 scale for each row"
)
_AROUND_PROGRAMS = "lean code, torch.compile and autograd's nodes"
_RESTARTS = "restarts: {} (an operation raised, so its segment was undone, and Python ran it)"
_GRAPH_BREAK = "Dynamo ends a graph, and what it leaves to eager is not counted here: {}"


class Explanation(str):
    """Text that also reads well as the result of a line at a prompt."""

    def __repr__(self) -> str:
        return str(self)


@dataclass
class _Subject:
    """What either front end has to tell."""

    heading: list[str]
    served: int
    builds: list[tuple[str, Built]]  # each with what it is for
    settings: list[Settings]
    misses: Sequence[str]
    fallbacks: int = 0
    fallback_reasons: Sequence[str] = field(default_factory=list)
    advice: Sequence[str] = field(default_factory=list)
    #: Of a split function: what its later segments have built, its host calls, and its calls by how they ran.
    later_builds: Sequence[tuple[str, Built]] = ()
    host_lines: Sequence[str] = ()
    loop_lines: Sequence[str] = ()
    native_split_calls: int = 0
    split_builds: Sequence[Built] = ()
    restarts: int = 0
    #: What all calls have taken outside programs, by kind.
    seconds: dict[str, float] = field(default_factory=dict)
    stored: Sequence[StoredTraces] = ()


@never_traced
def explain(jitted: Any, source: bool = False) -> str:
    """Report on what `fastexec.jit`, `thunder.jit`, `thunder.compile`, `thunderfx` or `torch.compile` returned.

    It takes one screen. With `source`, nothing is cut short, and the guards, programs and generated functions follow.
    """
    # A decorator may have been put on a jitted function before that had the marks that `functools.wraps` copies.
    stats = thunder.compile_stats(inspect.unwrap(jitted, stop=thunder.compile_stats))
    backends = list(dynamo.backends_of(jitted))
    if isinstance(stats, Stats) and not backends:
        subjects = [_of_jitted(stats)]
    elif backends:
        graphs = [graph for graph in GRAPHS.values() if any(graph.owner is each for each in backends)]
        # Dynamo lets a later torch.compile of the same code use the graphs of an earlier one.
        graphs = graphs or [graph for graph in GRAPHS.values() if graph.code is dynamo.code_of(jitted) is not None]
        parts = map(thunder.compile_stats, dynamo.jitted_parts(backends))
        subjects = [_of_graphs(graphs), *(_of_jitted(each) for each in parts if isinstance(each, Stats))]
    else:
        raise TypeError(
            f"Expected a function or module that runs on one of fastexec's executors or backends; got {jitted!r:.80}. "
            "Pass what fastexec.jit or torch.compile(backend='fastexec') returned."
        )
    return Explanation("\n\n".join("\n".join(_report(each, source)) for each in subjects))


def _of_jitted(stats: Stats) -> _Subject:
    jitted, fallbacks = stats.jitted(), stats.counters.fallbacks
    counts = f"hits: {stats.cache_hits}, misses: {stats.cache_misses}"
    if jitted is None:
        return _Subject([f"Runs on Thunder's own entry: {counts}"], stats.calls, [], [], [])
    entries = _entries_of(jitted)
    settings = jitted.pipeline.settings
    heading = [f"{jitted.name}, on the executor {settings.executor.name}"]
    heading.append(f"entries: {len(entries)}, {counts}, fallbacks: {fallbacks}")
    builds = [(entry.describe(), entry.report.built) for entry in entries]
    # The call whose trace failed ran the original function too.
    fallbacks = stats.calls - stats.counters.served
    subject = _Subject(
        heading, stats.counters.served, builds, [settings], stats.miss_reasons, fallbacks, stats.fallback_reasons
    )
    caches = [jitted, *jitted.splitter.parts()]
    subject.restarts = sum(each.stats.counters.restarts for each in caches)
    subject.seconds = {
        _AROUND_PROGRAMS: sum(_seconds_around_programs(entry) for each in caches for entry in _entries_of(each)),
        "host calls, with any programs that they start": host_report.host_seconds(jitted.splitter),
    }
    subject.stored = [jitted.stored]
    return _with_parts(subject, jitted) if jitted.splitter.functions else subject


def _with_parts(subject: _Subject, jitted: Any) -> _Subject:
    """Add what there is to tell of the functions that host calls have split."""
    parts, first_entries = jitted.splitter.parts(), _entries_of(jitted)
    leaving = [entry for entry in first_entries if entry.report.departure]
    later = [(f"{part.name}: {entry.describe()}", entry.report.built) for part in parts for entry in _entries_of(part)]
    builds = [*(entry.report.built for entry in leaving), *(built for _, built in later)]
    leaving += jitted.table.fallbacks if jitted.splitter.generator_starter(jitted.pipeline.traced_function) else []
    has_programs = any(region.program for built in builds for region in regions_in(built.traces))
    is_native = has_programs and not (
        any(map(_computes_lean, builds)) or host_report.computes_in_python(jitted.splitter)
    )
    misses = [f"{part.name}: {reason}" for part in parts for reason in list(part.stats.miss_reasons)[1:]]
    return replace(
        subject,
        later_builds=later,
        host_lines=list(host_report.host_lines(jitted.splitter)),
        loop_lines=list(host_report.loop_lines(jitted.splitter)),
        native_split_calls=sum(entry.calls for entry in leaving) if is_native else 0,
        split_builds=[entry.report.built for entry in leaving if entry.report],
        misses=[*subject.misses, *misses],
        fallback_reasons=[*subject.fallback_reasons, *(each for part in parts for each in part.stats.fallback_reasons)],
    )


def _seconds_around_programs(entry: Any) -> float:
    built = entry.report.built
    programs = [region.program for region in regions_in(built.traces) if region.program]
    return (
        0.0 if entry.artifact.computation.program else max(entry.seconds - sum(each.seconds for each in programs), 0.0)
    )


def _entries_of(jitted: Any) -> list[Any]:
    return [entry for table in jitted.tables.values() for entry in table.entries]


def _of_graphs(graphs: Sequence[Graph]) -> _Subject:
    calls = sum(graph.calls for graph in graphs)
    # The first call of a graph may build nothing, yet Dynamo missed.
    misses = sum(max(graph.builds, 1) for graph in graphs)
    builds = [
        (f"{graph.code.co_name if graph.code else 'a graph'}, for {kind}", report.built)
        for graph in graphs
        for kind, report in _reports_of(graph)
    ]
    heading = [
        f"graphs from Dynamo: {len(graphs)}",
        f"entries: {len(builds)}, hits: {calls - misses}, misses: {misses}",
    ]
    codes, limit = Counter(graph.code for graph in graphs), dynamo.recompile_limit()
    reasons = ["nothing was cached yet"] if graphs else []
    reasons += [each for code in codes for each in dynamo.recompile_reasons(code)]
    signatures = (signature for graph in graphs for signature in graph.specialised.values() if signature)
    reasons += [f"specialised for {[getattr(each, 'shape', each) for each in signature]}" for signature in signatures]
    advice = [_GRAPH_BREAK.format(graph.graph_break) for graph in graphs if graph.graph_break]
    advice += [_AT_LIMIT.format(code.co_name, limit) for code, n in codes.items() if code and limit and n >= limit]
    stored = [graph.stored for graph in graphs if graph.stored]
    return _Subject(heading, calls, builds, [each.settings for each in graphs], reasons, advice=advice, stored=stored)


def _reports_of(graph: Graph) -> Iterator[tuple[str, Report]]:
    for entry in graph.table.entries:
        assert entry.report is not None
        yield "any shape" if entry in graph.symbolic else "fixed shapes", entry.report
    if graph.unrecorded.calls:
        yield "any shape", graph.unrecorded.report


def _report(subject: _Subject, in_full: bool) -> list[str]:
    def section(title: str, items: Iterable[str]) -> list[str]:
        shown = [each.rstrip() for each in dict.fromkeys(items)]
        if not in_full:
            hidden = [f"({len(shown) - _MOST_ITEMS} more)"] if len(shown) > _MOST_ITEMS else []
            shown = hidden + [textwrap.shorten(each, _LONGEST_ITEM) for each in shown[-_MOST_ITEMS:]]
        return ["", f"{title}:", *(textwrap.indent(each, "  ") for each in shown)] if shown else []

    all_builds = [*subject.builds, *subject.later_builds]
    builds = [built for _, built in all_builds]
    regions = [region for built in builds for region in _regions(built)]
    dispatched = Counter(name for region in regions if region.program for name in region.program.dispatched)
    seconds = sum((Counter(each.seconds) for each in subject.settings), Counter[str]())
    lines = [*subject.heading, _calls(subject)]
    lines += [_RESTARTS.format(subject.restarts)] if subject.restarts else []
    if loaded := sum(each.loaded for each in subject.stored):
        lines.append(f"traces from the disk cache: {loaded}")
    lines += section("What to change", [*_advice(subject.settings, builds, regions), *subject.advice])
    lines += section("Fallbacks", subject.fallback_reasons)
    lines += section("Time of a call, from samples", _times(subject, regions))
    lines += section("Host calls", subject.host_lines)
    lines += section("Loops", subject.loop_lines)
    lines += section("Regions", map(_describe, regions))
    counted = ", ".join(f"{name} ({count})" for name, count in dispatched.most_common())
    lines += section("Dispatcher calls inside programs", [counted] if counted else [])
    lines += section("Misses", subject.misses)
    lines += section("Disk cache", (note for each in subject.stored for note in each.notes))
    stages = ", ".join(f"{stage}: {value:.3f} s" for stage, value in seconds.items())
    lines += section("Compile time", [stages] if stages else [])
    if not in_full:
        return [*lines, "", "explain(..., source=True) adds the guards, the programs and the generated functions."]
    for number, (purpose, built) in enumerate(all_builds, start=1):
        functions = [each for each in (built.function, *built.inner_functions) if isinstance(each, types.FunctionType)]
        sources = [*map(source_of, functions), *(region.source for region in _regions(built))]
        lines += section(f"Entry {number}", filter(None, [purpose, *sources]))
    return lines


def _regions(built: Built) -> list[Region]:
    return regions_in([*built.traces, *built.backward_traces])


def _computes_lean(built: Built) -> bool:
    """Whether Python makes a call that computes a tensor. Views, conversions and autograd's bookkeeping do not."""
    calls = (bsym for region in regions_in(built.traces) if not region.is_compiled for bsym in region.calls)
    for bsym, facts in ((bsym, facts_of(bsym)) for bsym in calls):
        is_plumbing = facts.is_view or facts.obstacle in (LINKED, HANDS_OVER, FROM_NUMPY, WITH_NUMPY)
        if not is_plumbing and (facts.writes or tensors_in(bsym.flat_proxy_outs)):
            return True
    return False


def _calls(subject: _Subject) -> str:
    """A call is native if programs did all of its tensor work, and else counts for the next kind that did any."""
    native, compiled = subject.native_split_calls, 0
    for _, built in subject.builds:
        if any(built is each for each in subject.split_builds):
            continue
        regions = regions_in(built.traces)
        by_programs = max((each.program.calls for each in regions if each.program), default=0)
        by_programs = 0 if _computes_lean(built) else by_programs
        native += by_programs
        compiled += 0 if by_programs else max((each.compiled_calls for each in regions), default=0)
    lean = max(subject.served - native - compiled, 0)
    return f"calls: {native} natively, {compiled} by torch.compile, {lean} lean, {subject.fallbacks} by fallback"


def _times(subject: _Subject, regions: Sequence[Region]) -> Iterator[str]:
    seconds = {"programs": sum(each.program.seconds for each in regions if each.program), **subject.seconds}
    return (f"{kind}: {1e6 * total / max(subject.served, 1):.1f} µs" for kind, total in seconds.items() if total)


def _describe(region: Region) -> str:
    text = f"region {region.name}: {len(region.calls)} operations, {region.status}"
    if region.program and region.program.seconds:
        text += f"; {region.program.calls} runs of {1e6 * region.program.seconds / region.program.calls:.1f} µs"
    reasons = region.declined.reasons
    return f"{text}; calls that ran lean: {reasons.total()} ({'; '.join(reasons)})" if reasons else text


def _lacks_int8_kernels(region: Region) -> bool:
    """Whether it has more calls that compute with a subclass's int8 matrix than its program has kernels for them."""
    calls = (bsym for bsym in region.calls if getattr(bsym.sym, "function", None) is on_wrappers)
    operands = (map(layout_of, tensors_in(bsym.flat_proxy_args)) for bsym in calls if not facts_of(bsym).is_view)
    count = sum(any(each.dtype is torch.int8 and each.ndim > 1 for each in values) for values in operands)
    return count > 0 and count > (region.program.kernels.count("int8_linear") if region.program else 0)


def _advice(settings: Sequence[Settings], builds: Sequence[Built], regions: Sequence[Region]) -> Iterator[str]:
    for bsym in (bsym for region in regions for bsym in region.calls if isinstance(bsym.sym, TorchCall)):
        facts = facts_of(bsym)
        if facts.nodes is None and facts.obstacle not in ("", LINKED, HANDS_OVER) and not facts.is_view:
            place = ", at {}:{}".format(*facts.location) if facts.location else ""
            yield f"{bsym.sym.name.removeprefix('torch_')}() runs from Python, since it {facts.obstacle}{place}"
    if any(map(_lacks_int8_kernels, regions)):
        yield _NO_INT8_KERNEL
    yield from (built.note for built in builds if built.note)
    for cause, remedy in (item for each in settings for item in each.slow_paths.items()):
        yield f"{cause}. To avoid this, {remedy}" if remedy else cause
