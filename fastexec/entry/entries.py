"""An entry: the guards of a trace, and the callable that checks them and runs it.

That callable is the Runner of runner.h. Without the native library it is a generated function that does the same.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastexec.codegen.lean import indent
from fastexec.entry import native
from fastexec.entry.miss import MISS, Miss
from fastexec.entry.stats import Counters, Report
from fastexec.errors import Mismatch, Restart
from fastexec.frontend.python.call import Traced
from fastexec.graph.calls import leaves
from fastexec.guards.emit import GuardWriter
from fastexec.guards.epilogue import Epilogue, as_python
from fastexec.guards.records import Guard, TensorIs
from fastexec.guards.sources import BROKEN_PATH, Fetch, Source
from fastexec.source import Namespace, define

#: Takes `args` and `kwargs`, and returns the result or a Miss.
Serve = Callable[[tuple[Any, ...], dict[str, Any]], Any]
_SHARED_NAMES = {"MISS": MISS, "Miss": Miss, "Mismatch": Mismatch, "Restart": Restart, "BROKEN_PATH": BROKEN_PATH}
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
    epilogue: Epilogue | None = None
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
        if self.epilogue:
            lines += ["after the computation:", *indent(as_python(self.epilogue, new_writer(), "outputs[{}]".format))]
        return "\n".join(lines)


@dataclass
class _Computation:
    function: Callable[..., Any]
    inputs: Sequence[Source]
    outputs: Sequence[int]  # where each output of the trace is among what it returns
    returns_one: bool = False  # instead of a tuple


def _whole(function: Callable[..., Any], traced: Traced) -> _Computation:
    return _Computation(function, traced.inputs, range(traced.output_count))


def _direct(traced: Traced, report: Report, guards: Sequence[Guard]) -> _Computation:
    """A trace that is just one region needs no frame of its own, and the guards have checked its inputs."""
    built = report.built
    if built.sole_region:
        region, positions = built.sole_region
        places = {proxy.name: at for at, proxy in enumerate(leaves(region.trace.output))}
        wanted = [proxy.name for proxy in built.traces[-1].output]
        if sorted(wanted) == sorted(places):
            any_size = any(isinstance(guard, TensorIs) and guard.any_size for guard in guards)
            function = region.function if any_size else region.unchecked
            inputs, outputs = [traced.inputs[at] for at in positions], [places[name] for name in wanted]
            return _Computation(function, inputs, outputs, not isinstance(region.trace.output, (tuple, list)))
    return _whole(built.function, traced)


def traced_entry(
    guards: Sequence[Guard],
    fetch: Fetch,
    traced: Traced,
    report: Report,
    count: "array[int]",
    counters: Counters,
    original: Callable[..., Any],
    extension: native.Native,
    sampler: Serve | None = None,
) -> Entry:
    """A native entry shows some of its hits to `sampler`, as runner.h says."""
    fetched = {source: at for at, source in enumerate(dict.fromkeys([*traced.inputs, *traced.epilogue.sources()]))}
    last, writer, check = counters.last_cell, new_writer(), None
    if extension:
        check = native.evaluator(extension, guards, list(fetched), fetch)
    else:
        writer.write(guards, fetch)
        for source in fetched:
            writer.variable(source)

    def serve_by(computation: _Computation, sampler: Serve | None = None) -> Serve:
        if not extension:
            names = {"count": count, "last": last, "report": report, "original": original}
            lines = _run_in_python(computation, traced, writer)
            return define_checked(writer, lines, computation=computation.function, decisions=traced.decisions, **names)
        return native.runner(
            extension,
            check,
            count,
            original,
            sampler=sampler,
            computation=computation.function,
            inputs=[fetched[each] for each in computation.inputs],
            returns_one=computation.returns_one,
            epilogue=native.encoded_epilogue(traced.epilogue, fetched, computation.outputs),
            reruns_on_error=traced.reruns_on_error,
            decisions=traced.decisions,
            report=report,
            last_report=last,
        )

    def make_profiled() -> Serve:
        return serve_by(_whole(report.built.profiled, traced))

    serve = serve_by(_direct(traced, report, guards), sampler)
    return Entry(guards, traced.decisions, serve, count, report, traced.epilogue, make_profiled, check)


def _run_in_python(computation: _Computation, traced: Traced, writer: GuardWriter) -> list[str]:
    outputs = ["outputs" if computation.returns_one else f"outputs[{at}]" for at in computation.outputs]
    return [
        "count[0] += 1",
        "last[0] = report",
        "try:",
        f"    outputs = computation({', '.join(map(writer.name_for, computation.inputs))})",
        "except Mismatch as error:",
        "    count[0] -= 1",
        "    return Miss(decisions, error.args)",
        f"except {'Exception' if traced.reruns_on_error else 'Restart'}:",
        "    count[1] += 1",  # the original runs after this block, so that its error does not have this as its context
        "else:",
        *indent(as_python(traced.epilogue, writer, outputs.__getitem__)),
        "return original(*args, **kwargs)",
    ]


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
