"""An entry: the guards of a trace, and the callable that checks them and runs it.

That callable is the Runner of runner.h. Without the native library it is a generated function that does the same.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastexec.codegen.lean import indent
from fastexec.entry.miss import MISS, Miss
from fastexec.entry.native import Native, evaluator
from fastexec.entry.stats import Counters, Report
from fastexec.errors import Mismatch
from fastexec.frontend.python.call import HAND_OVER, SPLIT, Traced
from fastexec.graph.calls import leaves
from fastexec.guards.emit import GuardWriter
from fastexec.guards.records import Guard, TensorIs
from fastexec.guards.sources import BROKEN_PATH, Fetch, Fixed, Source
from fastexec.source import Namespace, define, tuple_of

#: Takes `args` and `kwargs`, and returns the result or a Miss.
Serve = Callable[[tuple[Any, ...], dict[str, Any]], Any]
_SHARED_NAMES = {"MISS": MISS, "Miss": Miss, "Mismatch": Mismatch, "BROKEN_PATH": BROKEN_PATH}
_OWN_NAMES: tuple[str, ...] = (
    "args",
    "kwargs",
    "entry",
    "finish",
    "error",
    "count",
    "last",
    "report",
    "decisions",
    "original",
    "sampler",
)
_OWN_NAMES += (HAND_OVER, SPLIT)


def new_writer() -> GuardWriter:
    return GuardWriter(Namespace(reserved=(*_SHARED_NAMES, *_OWN_NAMES, "computation")), fail="return MISS")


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
    finish: Sequence[str] = ()
    make_profiled: Callable[[], Serve] | None = None
    native_guards: Any = None

    @property
    def calls(self) -> int:
        return self.calls_cell[0]

    @functools.cached_property
    def profiled(self) -> Serve:
        """Serves under torch.profiler."""
        return self.make_profiled() if self.make_profiled else self.serve

    def describe(self) -> str:
        lines = [f"{len(self.guards)} guards, checked {'natively' if self.native_guards else 'in Python'}:"]
        lines += indent([guard.describe() for guard in self.guards])
        lines += [f"for the branches {self.decisions}"] * bool(self.decisions)
        return "\n".join([*lines, "after the computation:", *indent(list(self.finish))] if self.finish else lines)


@dataclass
class _Computation:
    function: Callable[..., Any]
    inputs: Sequence[Source]
    outputs: Sequence[str]  # the names for what it returns
    returns_one: bool = False  # instead of a tuple


def _direct(traced: Traced, report: Report, guards: Sequence[Guard]) -> _Computation:
    """A trace that is just one region needs no frame of its own, and the guards have checked its inputs."""
    built = report.built
    if built.sole_region:
        region, positions = built.sole_region
        names = {proxy.name: name for proxy, name in zip(built.traces[-1].output, traced.outputs, strict=True)}
        outputs = [names.get(proxy.name, "") for proxy in leaves(region.trace.output)]
        if sorted(outputs) == sorted(traced.outputs):
            any_size = any(isinstance(guard, TensorIs) and guard.any_size for guard in guards)
            function = region.function if any_size else region.unchecked
            returns_one = not isinstance(region.trace.output, (tuple, list))
            return _Computation(function, [traced.inputs[at] for at in positions], outputs, returns_one)
    return _Computation(built.function, traced.inputs, traced.outputs)


def traced_entry(
    guards: Sequence[Guard],
    writer: GuardWriter,
    fetch: Fetch,
    traced: Traced,
    report: Report,
    count: "array[int]",
    counters: Counters,
    original: Callable[..., Any],
    native: Native,
    sampler: Serve | None = None,
) -> Entry:
    """A native entry shows some of its hits to `sampler`, as runner.h says."""
    decisions, inputs, outputs = traced.decisions, traced.inputs, traced.outputs
    needs = [source for source in dict.fromkeys(traced.needs) if not isinstance(source, Fixed)]
    fetched = {source: at for at, source in enumerate(dict.fromkeys([*inputs, *needs]))}
    rerun, lines, check = original if traced.reruns_on_error else None, traced.finish, None
    if native:
        check = evaluator(native, guards, list(fetched), fetch)
        given = {writer.name_for(source): fetched[source] for source in needs}
        finish, taken = _finish(lines, [*outputs, *given], writer.names)
    else:
        writer.write(guards, fetch)
        for source in fetched:
            writer.variable(source)
    last = counters.last_cell

    def serve_by(computation: _Computation, sampler: Serve | None = None) -> Serve:
        function = computation.function
        if not native:
            names = {"count": count, "last": last, "report": report, "decisions": decisions, "original": rerun}
            body = [*_run_in_python(computation, writer, reruns=rerun is not None), *lines]
            return define_checked(writer, body, computation=function, **names)
        # A place among the fetched values, or the complement of one among the outputs.
        places = given | {name: ~at for at, name in enumerate(computation.outputs)}
        passed, picks = tuple(fetched[each] for each in computation.inputs), tuple(places[each] for each in taken)
        one = computation.returns_one
        return native.Runner(
            check, count, last, report, rerun, function, passed, one, picks, finish, decisions, sampler
        )

    def make_profiled() -> Serve:
        return serve_by(_Computation(report.built.profiled, inputs, outputs))

    serve = serve_by(_direct(traced, report, guards), sampler)
    return Entry(guards, decisions, serve, count, report, lines, make_profiled, check)


def _finish(lines: list[str], known: list[str], names: Namespace) -> tuple[Any, list[str]]:
    """What makes the result from some of the `known` names: None passes on the one (if any), and `tuple` packs them."""
    if len(lines) == 1:
        returned = lines[0].removeprefix("return ")
        items = returned.strip("(,)").split(", ")
        if returned == "None" or returned in known:
            return None, [returned] * (returned in known)
        if returned == tuple_of(items) and set(known).issuperset(items):
            return tuple, items
    return define("finish", "\n".join([f"def finish({', '.join(known)}):", *indent(lines), ""]), names.bindings), known


def _run_in_python(computation: _Computation, writer: GuardWriter, reruns: bool) -> list[str]:
    target = computation.outputs[0] if computation.returns_one else tuple_of(computation.outputs)
    return [
        "count[0] += 1",
        "last[0] = report",
        "try:",
        f"    {target} = computation({', '.join(map(writer.name_for, computation.inputs))})",
        "except Mismatch as error:",
        "    count[0] -= 1",
        "    return Miss(decisions, error.args)",
        *["except Exception:", "    return original(*args, **kwargs)"] * reruns,
    ]


def fallback_entry(
    guards: Sequence[Guard],
    decisions: tuple[Any, ...],
    fetch: Fetch,
    counters: Counters,
    original: Callable[..., Any],
    native: Native,
    sampler: Serve | None = None,
) -> Entry:
    """An entry that calls `original`. It shows some of its calls to `sampler`."""
    count = counters.new_fallback_cell()
    if native:
        check = evaluator(native, guards, (), fetch)
        runner = native.Runner(check, count, [], None, original, None, (), False, (), None, (), sampler)
        return Entry(guards, decisions, runner, count, native_guards=check)
    writer = new_writer()
    writer.write(guards, fetch)
    sampling = ["if count[0].bit_count() == 1:", "    sampler(args, kwargs)"] if sampler else []
    lines = ["count[0] += 1", *sampling, "return original(*args, **kwargs)"]
    serve = define_checked(writer, lines, count=count, original=original, sampler=sampler)
    return Entry(guards, decisions, serve, count)
