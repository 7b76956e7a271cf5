"""An entry: the guards of a trace, and the callable that checks them and runs it, which is the Runner of runner.h."""

import functools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastexec.artifact.schema import Artifact
from fastexec.entry import native, without_library
from fastexec.entry.counters import Counters, Report
from fastexec.entry.miss import MISS, Serve
from fastexec.guards import emit
from fastexec.guards.records import Guard
from fastexec.guards.sources import Fetch, Source
from fastexec.source import indent


@dataclass(eq=False)
class Entry:
    """One trace, or one fallback, and the guards under which it serves a call."""

    guards: Sequence[Guard]
    decisions: tuple[Any, ...]  # the outcomes of the branches on data that it assumes
    serve: Serve
    calls_cell: "array[int]"
    report: Report | None = None  # None if it runs the original function
    artifact: Artifact | None = None  # likewise
    make_profiled: Callable[[], Serve] | None = None
    native_guards: Any = None

    @property
    def calls(self) -> int:
        return self.calls_cell[0]

    @property
    def seconds(self) -> float:
        """What its computation has taken in all, going by the calls that were timed."""
        calls, _, timed, nanoseconds = self.calls_cell
        return 1e-9 * nanoseconds * calls / max(timed, 1)

    @functools.cached_property
    def profiled(self) -> Serve:
        """Serves under torch.profiler."""
        return self.make_profiled() if self.make_profiled else self.serve

    def describe(self) -> str:
        lines = [f"{len(self.guards)} guards, checked {'natively' if self.native_guards else 'in Python'}:"]
        lines += indent([guard.describe() for guard in self.guards])
        if self.decisions:
            lines.append(f"for the branches {self.decisions}")
        if self.artifact:
            lines += ["after the computation:", *indent(self.artifact.epilogue.describe())]
        return "\n".join(lines)


def _evaluator(guards: Sequence[Guard], results: Sequence[Source], fetch: Fetch) -> Any:
    extension = native.extension()
    return native.evaluator(extension, guards, results, fetch) if extension else emit.evaluator(guards, results, fetch)


def traced_entry(
    artifact: Artifact,
    with_profiler: Artifact | None,
    fetch: Fetch,
    report: Report,
    count: "array[int]",
    counters: Counters,
    original: Callable[..., Any],
    sampler: Serve | None = None,
) -> Entry:
    """`with_profiler` has the same guards, and serves under torch.profiler. Without one, such calls miss.

    A native entry shows some of its hits to `sampler`, as runner.h says.
    """
    artifacts = [artifact, with_profiler] if with_profiler else [artifact]
    sources = (source for each in artifacts for source in (*each.computation.inputs, *each.epilogue.sources()))
    fetched = {source: at for at, source in enumerate(dict.fromkeys(sources))}
    extension = native.extension()
    check = _evaluator(artifact.guards, list(fetched), fetch)

    def serve_by(artifact: Artifact, sampler: Serve | None = None) -> Serve:
        if not extension:
            return without_library.serving_by_trace(
                check, fetched, artifact, count, report, counters.last_cell, original
            )
        computation = artifact.computation
        return native.runner(
            extension,
            check,
            count,
            original,
            sampler=sampler,
            computation=computation.function,
            inputs=[fetched[each] for each in computation.inputs],
            returns_one=computation.returns_one,
            epilogue=native.encoded_epilogue(artifact.epilogue, fetched),
            reruns_on_error=artifact.reruns_on_error,
            holds_signals=artifact.holds_signals and computation.program is None,
            decisions=artifact.decisions,
            report=report,
            last_report=counters.last_cell,
        )

    def make_profiled() -> Serve:
        return serve_by(with_profiler) if with_profiler else lambda args, kwargs: MISS

    serve = serve_by(artifact, sampler)
    return Entry(
        artifact.guards, artifact.decisions, serve, count, report, artifact, make_profiled, extension and check
    )


def fallback_entry(
    guards: Sequence[Guard],
    decisions: tuple[Any, ...],
    fetch: Fetch,
    count: "array[int]",
    original: Callable[..., Any],
    sampler: Serve | None = None,
) -> Entry:
    """An entry that calls `original`. It shows some of its calls to `sampler`."""
    check = _evaluator(guards, (), fetch)
    if not (extension := native.extension()):
        return Entry(guards, decisions, without_library.serving_by_original(check, count, original, sampler), count)
    runner = native.runner(extension, check, count, original, sampler=sampler)
    return Entry(guards, decisions, runner, count, native_guards=check)
