"""Traces one call. Whether or not that works, the user's objects and torch's state end as they began."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.compat import interpreter
from fastexec.compat import thunder_core as core
from fastexec.compat.probe import TRACING
from fastexec.compat.torch_autograd import private_saved_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python.operators import VaryingSizes
from fastexec.frontend.python.results import ResultWriter
from fastexec.frontend.python.tracer import Language, Tracer
from fastexec.graph import branches
from fastexec.graph.calls import Facts, facts_of
from fastexec.graph.evaluation import FailsOnData
from fastexec.graph.items import NeedsViews
from fastexec.graph.nodes import Graph
from fastexec.guards import records
from fastexec.guards.emit import GuardWriter
from fastexec.guards.sources import ARGS, KWARGS, Call, Item, Source
from fastexec.state import Snapshot


@dataclass
class Admission:
    """The sizes for which a trace with symbols holds."""

    graph: Graph
    sources: list[Source]  # of the inputs of the graph
    pinned: list[tuple[Source, int, int]]  # see `GuardingRecorder.pinned_sizes`


@dataclass
class Traced:
    trace: core.TraceCtx
    inputs: list[Source]  # of the trace
    outputs: list[str]  # the names that `finish` expects the outputs of the trace under
    finish: list[str]  # lines that replay the writes and return the result
    needs: list[Source]  # what `finish` reads
    reruns_on_error: bool  # if the trace raises, only the original function knows what happens next
    fits_any_size: bool
    decisions: tuple[int, ...]  # the outcomes of its branches on data, in order
    counters: list[Source]  # the numbers that it reads and then changes, so that the next call has others
    admission: Admission | None = None


@dataclass
class Failed:
    error: Untraceable
    location: tuple[str, int] | None
    may_be_users_error: bool  # eager might raise too
    decisions: tuple[int, ...] = ()  # the path on which it failed


def capture(
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    writer: GuardWriter,
    *,
    varies: Callable[[Source], bool],
    default_device: torch.device | None,
    language: Language,
    log: list[Any] | None,
    assumed: tuple[int, ...] = (),
    varying_sizes: VaryingSizes | None = None,
) -> tuple[list[records.Guard], Traced | Failed]:
    """The guards of a failed trace hold just for calls that would fail in the same way.

    The first branches on data go as `assumed`, and the others as the arguments decide.
    """
    if not TRACING.met:
        return [], Failed(Untraceable("this torch lacks what tracing needs", "use a supported torch"), None, False)

    def attempt(copies_items: bool) -> tuple[list[records.Guard], Traced | Failed]:
        tracer = Tracer(varies, default_device, language)
        tracer.recorder.path.assumed, tracer.recorder.copies_items = assumed, copies_items
        tracer.recorder.varying_sizes = varying_sizes
        return _trace(tracer, function, args, kwargs, writer, log)

    with contextlib.suppress(NeedsViews):
        return attempt(copies_items=True)
    return attempt(copies_items=False)


def _trace(
    tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], writer: GuardWriter, log: Any
) -> tuple[list[records.Guard], Traced | Failed]:
    before, state = Snapshot(), records.StateIs(records.STATE, records.GlobalState.current())
    outcome: Traced | Failed
    try:
        with private_saved_tensors():
            result = tracer.run(function, *_read_arguments(tracer, function, args, kwargs), log)
        outcome = _finish(tracer, result, writer, before)
    except NeedsViews:
        raise
    except (interpreter.Abort, Untraceable) as error:
        outcome = _failed(tracer, error if isinstance(error, Untraceable) else Untraceable(str(error)), False)
    except Exception as error:
        outcome = _failed(tracer, Untraceable(f"tracing it raised {type(error).__name__}: {error}"), True)
    finally:
        tracer.writes.roll_back()
        before.restore()
    return [*tracer.reads.guards.values(), *tracer.reads.distinctness(), state], outcome


def _failed(tracer: Tracer, error: Untraceable, has_raised: bool) -> Failed:
    """With a copy of the failure, since the frames of its traceback hold the arguments."""
    failure = tracer.recorder.failure or error
    cause = f"{tracer.culprit}() cannot be traced, as {failure.cause}" if tracer.culprit else failure.cause
    is_users = has_raised or tracer.may_be_users_error or isinstance(failure, FailsOnData)
    return Failed(
        type(failure)(cause, failure.remedy), tracer.location, is_users, tuple(tracer.recorder.path.decisions)
    )


def _read_arguments(
    tracer: Tracer, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    reads, is_module = tracer.reads, isinstance(function, torch.nn.Module)
    reads.adopt(function, "self" if is_module else getattr(function, "__name__", "function"))
    if inspect.ismethod(function):
        reads.adopt(function.__self__, "self")
        reads.adopt(function.__func__, function.__name__)
    elif inspect.isbuiltin(function) and function.__self__ is not None:
        reads.adopt(function.__self__, "self")
    if not isinstance(function, type) and type(function).__flags__ & (1 << 9):
        reads.add(records.TypeIs(reads.adopt(function, "self"), type(function)))
    reads.add(records.Length(ARGS, len(args)))
    keywords = Call(tuple, KWARGS, label="the keyword arguments")
    reads.add(records.Equals(keywords, tuple(kwargs)) if kwargs else records.Length(KWARGS, 0))
    labels = _positional_names(function.forward if is_module else function)
    seen = tuple(reads.read(value, Item(ARGS, at, labels.get(at))) for at, value in enumerate(args))
    return seen, {name: reads.read(value, Item(KWARGS, name, name)) for name, value in kwargs.items()}


def _positional_names(function: Any) -> dict[int, str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    return dict(enumerate(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD))


def _finish(tracer: Tracer, result: Any, writer: GuardWriter, before: Snapshot) -> Traced:
    recorder, after = tracer.recorder, Snapshot()
    if recorder.failure is not None:
        raise recorder.failure
    for frame in tracer.suspended.values():
        if interpreter.cleans_up(frame.code):  # Thunder's interpreter does not close a generator
            raise Untraceable(f"the generator {frame.code.co_qualname}() is left inside a try or with block")
    if tracer.context_values or tracer.outer_devices:
        raise Untraceable("it leaves a context variable or the default device set")
    if after.modes.inference != before.modes.inference:
        raise Untraceable("it leaves inference mode switched")
    facts = list(map(facts_of, recorder.body))
    repeatable = not any(each.random or each.opaque or each.irregular for each in facts)
    repeatable &= branches.written_by(recorder.body).isdisjoint(recorder.memory.inputs)
    if tracer.catches_errors and not repeatable:
        if where := recorder.path.obstacle():
            raise Untraceable(f"it catches exceptions of torch calls, and would have to start again {where}")
        recorder.append(branches.commit, Facts(may_fail=True, nodes=()), (), {}, None)
        recorder.read_sizes = True  # only a callable for these sizes is made to undo its effects
    results = ResultWriter(tracer, writer.names, writer.name_for)
    steps = [*tracer.writes.effects, *before.steps_to(after)]
    last_line = tracer.location
    for at, step in enumerate(steps):
        tracer.location = tracer.effect_locations[at] if at < len(tracer.effect_locations) else last_line
        results.replay(step)
    tracer.location = last_line
    returned = results.expression(result)
    varying, pinned = [recorder.sources[at] for at in recorder.varying_inputs], recorder.pinned_sizes()
    # The arguments come first, as in Thunder's traces.
    order = sorted(range(len(recorder.sources)), key=lambda at: not recorder.sources[at].from_arguments)
    recorder.inputs = [recorder.inputs[at] for at in order]
    trace = recorder.finish(list(results.outputs.values()), "fastexec, with Thunder's interpreter")
    return Traced(
        trace,
        [recorder.sources[at] for at in order],
        list(results.outputs),
        [*results.lines, f"return {returned}"],
        results.sources,
        reruns_on_error=tracer.catches_errors or (repeatable and bool(steps)),
        fits_any_size=not (recorder.read_sizes or recorder.path.decisions),
        decisions=tuple(recorder.path.decisions),
        counters=list(tracer.writes.counters()),
        admission=Admission(recorder.admission(), varying, pinned) if varying else None,
    )
