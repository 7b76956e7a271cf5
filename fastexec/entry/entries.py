"""An entry: the guards of a trace, and the callable that checks them and runs it.

That callable is the Runner of runner.h. Without the native library it is a generated function that does the same.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastexec.artifact.schema import Artifact
from fastexec.entry import native
from fastexec.entry.counters import Counters, Report
from fastexec.entry.miss import MISS, Miss
from fastexec.errors import Mismatch, Restart
from fastexec.guards.emit import GuardWriter
from fastexec.guards.epilogue import as_python
from fastexec.guards.records import Guard
from fastexec.guards.sources import BROKEN_PATH, Fetch
from fastexec.interrupts import postponed
from fastexec.source import Namespace, define, indent

#: Takes `args` and `kwargs`, and returns the result or a Miss.
Serve = Callable[[tuple[Any, ...], dict[str, Any]], Any]
_SHARED_NAMES = {"MISS": MISS, "Miss": Miss, "Mismatch": Mismatch, "Restart": Restart, "BROKEN_PATH": BROKEN_PATH}
_SHARED_NAMES |= {"postponed": postponed}
_VARIABLES = ("args", "kwargs", "entry", "outputs", "error")
_OWN_NAMES = ("computation", "count", "last", "report", "decisions", "original", "sampler")


def new_writer() -> GuardWriter:
    return GuardWriter(Namespace(reserved=(*_SHARED_NAMES, *_VARIABLES, *_OWN_NAMES)), fail="return MISS")


def define_checked(writer: GuardWriter, lines: list[str], **bindings: Any) -> Serve:
    """A function that runs `lines` if the checks of `writer` pass."""
    checks = ["try:", *indent(writer.lines or ["pass"]), "except BROKEN_PATH:", "    return MISS"]
    text = "\n".join(["def entry(args, kwargs):", *indent([*checks, *lines]), ""])
    return define("entry", text, writer.names.bindings | _SHARED_NAMES | bindings)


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
            lines += ["after the computation:", *indent(_epilogue_in_python(self.artifact, new_writer()))]
        return "\n".join(lines)


def traced_entry(
    artifact: Artifact,
    with_profiler: Artifact | None,
    fetch: Fetch,
    report: Report,
    count: "array[int]",
    counters: Counters,
    original: Callable[..., Any],
    extension: native.Native,
    sampler: Serve | None = None,
) -> Entry:
    """`with_profiler` has the same guards, and serves under torch.profiler. Without one, such calls miss.

    A native entry shows some of its hits to `sampler`, as runner.h says.
    """
    artifacts = [artifact, with_profiler] if with_profiler else [artifact]
    sources = (source for each in artifacts for source in (*each.computation.inputs, *each.epilogue.sources()))
    fetched = {source: at for at, source in enumerate(dict.fromkeys(sources))}
    last, writer, check = counters.last_cell, new_writer(), None
    if extension:
        check = native.evaluator(extension, artifact.guards, list(fetched), fetch)
    else:
        writer.write(artifact.guards, fetch)
        for source in fetched:
            writer.variable(source)

    def serve_by(artifact: Artifact, sampler: Serve | None = None) -> Serve:
        computation, decisions = artifact.computation, artifact.decisions
        if not extension:
            names = {"count": count, "last": last, "report": report, "original": original}
            lines = _run_in_python(artifact, writer)
            return define_checked(writer, lines, computation=computation.function, decisions=decisions, **names)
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
            decisions=decisions,
            report=report,
            last_report=last,
        )

    def make_profiled() -> Serve:
        return serve_by(with_profiler) if with_profiler else lambda args, kwargs: MISS

    serve = serve_by(artifact, sampler)
    return Entry(artifact.guards, artifact.decisions, serve, count, report, artifact, make_profiled, check)


def _run_in_python(artifact: Artifact, writer: GuardWriter) -> list[str]:
    computation = artifact.computation
    lines = [
        "try:",
        f"    outputs = computation({', '.join(map(writer.name_for, computation.inputs))})",
        "except Mismatch as error:",
        "    count[0] -= 1",
        "    return Miss(decisions, error.args)",
        f"except {'Exception' if artifact.reruns_on_error else 'Restart'}:",
        "    count[1] += 1",  # the original runs after this block, so that its error does not have this as its context
        "else:",
        *indent(_epilogue_in_python(artifact, writer)),
    ]
    lines = ["with postponed():", *indent(lines)] if artifact.holds_signals else lines
    return ["count[0] += 1", "last[0] = report", *lines, "return original(*args, **kwargs)"]


def _epilogue_in_python(artifact: Artifact, writer: GuardWriter) -> list[str]:
    output_at = "outputs" if artifact.computation.returns_one else "outputs[{}]"
    return as_python(artifact.epilogue, writer, output_at.format)


def fallback_entry(
    guards: Sequence[Guard],
    decisions: tuple[Any, ...],
    fetch: Fetch,
    count: "array[int]",
    original: Callable[..., Any],
    extension: native.Native,
    sampler: Serve | None = None,
) -> Entry:
    """An entry that calls `original`. It shows some of its calls to `sampler`."""
    if extension:
        check = native.evaluator(extension, guards, (), fetch)
        runner = native.runner(extension, check, count, original, sampler=sampler)
        return Entry(guards, decisions, runner, count, native_guards=check)
    writer = new_writer()
    writer.write(guards, fetch)
    sampling = ["if count[0].bit_count() == 1:", "    sampler(args, kwargs)"] if sampler else []
    lines = ["count[0] += 1", *sampling, "return original(*args, **kwargs)"]
    serve = define_checked(writer, lines, count=count, original=original, sampler=sampler)
    return Entry(guards, decisions, serve, count)
