"""An entry: one generated function that checks the guards of a trace and runs it."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from fastexec.codegen.lean import indent
from fastexec.entry.native_guards import write_native
from fastexec.entry.stats import Counters, Report
from fastexec.frontend.python.call import Traced
from fastexec.graph.calls import leaves, map_leaves
from fastexec.guards.emit import GuardWriter
from fastexec.guards.records import Guard
from fastexec.guards.sources import BROKEN_PATH, Source
from fastexec.source import Namespace, define, tuple_of

#: What an entry returns, having changed nothing, when a guard fails.
MISS = object()
_RESERVED = (
    "args",
    "kwargs",
    "entry",
    "MISS",
    "BROKEN_PATH",
    "fetched",
    "shape_key",
    "counters",
    "report",
    "computation",
    "original",
)


def new_writer() -> GuardWriter:
    return GuardWriter(Namespace(reserved=_RESERVED), fail="return MISS")


class Entry:
    """`profiled_lines` are those of the same entry under torch.profiler."""

    def __init__(
        self, guards: Sequence[Guard], lines: list[str], profiled_lines: list[str], bindings: dict[str, Any]
    ) -> None:
        self.guards = guards
        self.report: Report | None = bindings.get("report")
        self._profiled_lines = profiled_lines
        self._bindings = bindings | {"MISS": MISS, "BROKEN_PATH": BROKEN_PATH}
        self.function = _define_entry(lines, self._bindings)

    @functools.cached_property
    def profiled(self) -> Callable[..., Any]:
        if self.report is None:
            return self.function
        return _define_entry(self._profiled_lines, self._bindings | {"computation": self.report.built.profiled})


def _define_entry(lines: list[str], bindings: dict[str, Any]) -> FunctionType:
    return define("entry", "\n".join(["def entry(args, kwargs):", *indent(lines), ""]), bindings)


def _checks(writer: GuardWriter) -> list[str]:
    return ["try:", *indent(writer.lines or ["pass"]), "except BROKEN_PATH:", "    return MISS"]


def traced_entry(
    guards: Sequence[Guard],
    writer: GuardWriter,
    fetch: Callable[[Source], Any],
    traced: Traced,
    report: Report,
    counters: Counters,
    original: Callable[..., Any],
    native: bool,
) -> Entry:
    needed = [*traced.inputs, *traced.needs]
    if not (native and write_native(writer, guards, needed, fetch)):
        writer.write(guards, fetch)
    inputs = [writer.variable(source) for source in needed][: len(traced.inputs)]

    def lines_around(call: str) -> list[str]:
        run = [call]
        if traced.reruns_on_error:
            run = ["try:", *indent(run), "except Exception:", "    return original(*args, **kwargs)"]
        return [*_checks(writer), "counters.served += 1", "counters.last = report", *run, *traced.finish]

    lines = general = lines_around(f"{tuple_of(traced.outputs)} = computation({', '.join(inputs)})")
    if report.built.sole_region:  # calling it from here saves a frame
        region, positions = report.built.sole_region
        names = {proxy.name: name for proxy, name in zip(report.built.traces[-1].output, traced.outputs, strict=True)}
        target = map_leaves(lambda proxy: names[proxy.name], region.trace.output)
        call = f"{writer.names.bind(region.function, region.name)}({', '.join(inputs[at] for at in positions)})"
        if len(names) == len(traced.outputs) == len(list(leaves(target))):
            lines = lines_around(f"{target if isinstance(target, str) else tuple_of(target)} = {call}")
    bindings = {"counters": counters, "report": report, "computation": report.built.function, "original": original}
    return Entry(guards, lines, general, writer.names.bindings | bindings)


def fallback_entry(
    guards: Sequence[Guard], fetch: Callable[[Source], Any], counters: Counters | None, original: Callable[..., Any]
) -> Entry:
    writer = new_writer()
    writer.write(guards, fetch)
    lines = [
        *_checks(writer),
        *["counters.fallbacks += 1"] * (counters is not None),
        "return original(*args, **kwargs)",
    ]
    return Entry(guards, lines, lines, writer.names.bindings | {"counters": counters, "original": original})
