"""Traces one call, or one segment of it. The user's objects and torch's state end as they began."""

import contextvars
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.bytecode.states import state_of
from fastexec.compat import interpreter
from fastexec.compat import thunder_core as core
from fastexec.compat.probe import TRACING
from fastexec.compat.torch_autograd import private_saved_tensors
from fastexec.errors import LongLoop, NeedsThunder, Pervasive, Untraceable
from fastexec.frontend.python.approach import Approach
from fastexec.frontend.python.exits import CodePoint, Departure, Leaving, OuterFrame, Retreat
from fastexec.frontend.python.hooks import HookOutlivesTrace
from fastexec.frontend.python.loops import LoopHead, LoopWatch
from fastexec.frontend.python.operators import VaryingSizes
from fastexec.frontend.python.results import EpilogueWriter
from fastexec.frontend.python.tracer import Language, Tracer
from fastexec.frontend.recurrent import Sequences
from fastexec.graph import branches, devices, restarts
from fastexec.graph.calls import facts_of
from fastexec.graph.evaluation import FailsOnData
from fastexec.graph.items import NeedsViews
from fastexec.graph.nodes import Graph
from fastexec.guards import records
from fastexec.guards.epilogue import Action, Epilogue, Operand, build_tuple
from fastexec.guards.sources import ARGS, KWARGS, Call, Fixed, Item, Source
from fastexec.state import Snapshot
from fastexec.threads import has_other_threads

#: After this many traces of one call that could not end where they were meant to, the next ends before it starts.
_MOST_RETREATS = 6
Location = tuple[str, int] | None


@dataclass
class SizeConditions:
    """The sizes for which a trace with symbols holds."""

    graph: Graph
    sources: list[Source]  # of the inputs of the graph
    pinned: list[tuple[Source, int, int]]  # see `GuardingRecorder.pinned_sizes`


@dataclass
class Traced:
    """A trace that has worked, with what its entry must do around it."""

    trace: core.TraceCtx
    inputs: list[Source]  # of the trace
    output_count: int
    epilogue: Epilogue  # at an exit, its result is the frame's state
    is_resumed: bool  # whether it starts in the middle of its function
    reruns_on_error: bool  # if the trace raises, only the original function knows what happens next
    premises: list[records.Premise]
    decisions: tuple[int, ...]  # the outcomes of its branches on data, in order
    counters: list[Source]  # the numbers that it reads and then changes, so that the next call has others
    size_conditions: SizeConditions | None = None
    departure: Departure | None = None  # None if it runs the function to its end
    writes: tuple[tuple[Action, Location], ...] = ()  # the actions of the epilogue that change objects from outside
    holds_signals: bool = False  # whether Ctrl-C in the middle of it would lose Python writes or skip handlers


@dataclass
class Failed:
    """Why there is no trace."""

    error: Untraceable
    location: Location
    may_be_users_error: bool  # eager might raise too
    decisions: tuple[int, ...] = ()  # the path on which it failed
    has_entered_python: bool = True  # False if the callable itself is what cannot be traced


@dataclass(frozen=True)
class ExitRules:
    """Where a trace may end before its function does."""

    is_known_exit: Callable[[CodePoint], bool]
    #: Whether a failure is to become an exit.
    accepts: Callable[[Failed], bool]
    #: Whether the guard is on a value that keeps changing, so that Python had better run what needs it.
    is_restless: Callable[[records.Guard], bool]
    #: How many branches on data one trace may check. Python takes the next.
    most_branches: int
    #: How many operations one loop may be unrolled to. Python runs a longer one.
    most_unrolled: int
    long_loops: set[LoopHead]
    sequences: Sequences | None = None
    #: Whether a trace ends where an error would lose Python writes, and whether it may end anywhere else too.
    makes_cuts: bool = False
    makes_host_calls: bool = True


@dataclass(frozen=True)
class Request:
    """A call to trace, and how."""

    start: Callable[..., Any] | CodePoint
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    varies: Callable[[Source], bool]
    default_device: torch.device | None
    language: Language
    log: list[Any] | None = None
    #: The outcomes of the first branches on data. The others go as the arguments decide.
    assumed: tuple[int, ...] = ()
    varying_sizes: VaryingSizes | None = None
    tensor_keys_vary: bool = False
    exits: ExitRules | None = None


def capture(request: Request) -> tuple[list[records.Guard], Traced | Failed]:
    """Trace as far as is possible. The guards of a failed trace hold just for calls that would fail in the same way."""
    if not TRACING.met:
        return [], Failed(Untraceable("this torch lacks what tracing needs", "use a supported torch"), None, False)
    first = attempt = _attempt(request, None)
    retreats = 0
    while retreat := attempt.next_retreat(gives_up=retreats >= _MOST_RETREATS):
        attempt, retreats = _attempt(request, retreat), retreats + 1
    if isinstance(attempt.outcome, Failed):
        attempt = first
    return attempt.guards, attempt.outcome


def _attempt(request: Request, retreat: Retreat | None) -> "_Attempt":
    approach = Approach()
    while True:
        try:
            attempt = _Attempt(request, retreat, approach)
        except NeedsViews as needed:
            approach = approach._replace(copies_items=not approach.viewed_items, viewed_items=needed.args)
        except HookOutlivesTrace:
            approach = approach._replace(follows_hooks=False)
        else:
            if attempt.next_approach == approach:
                return attempt
            approach = attempt.next_approach


class _Attempt:
    """One run of the interpreter over a call, which leaves `guards` and an `outcome`."""

    def __init__(self, request: Request, retreat: Retreat | None, approach: Approach) -> None:
        self._request, self._retreat = request, retreat
        self._tracer = tracer = Tracer(request.varies, request.default_device, request.language)
        tracer.reads.tensor_keys_vary = request.tensor_keys_vary
        tracer.recorder.path.assumed, tracer.recorder.copies_items = request.assumed, approach.copies_items
        tracer.recorder.viewed_items = approach.viewed_items
        tracer.recorder.varying_sizes, tracer.approach = request.varying_sizes, approach
        if request.exits and not request.exits.makes_host_calls:
            tracer.outer_frame = OuterFrame(tracer, request.exits.is_known_exit, lambda guard: False, retreat)
        elif request.exits:
            tracer.makes_host_calls, tracer.sequences = True, request.exits.sequences
            tracer.outer_frame = OuterFrame(tracer, request.exits.is_known_exit, request.exits.is_restless, retreat)
            tracer.recorder.path.most_branches = request.exits.most_branches
            tracer.recorder.path.shares_generators = has_other_threads()
            tracer.loops = LoopWatch(tracer, request.exits.most_unrolled, request.exits.long_loops)
            if retreat and retreat.moment == 0:
                tracer.reads.only_passes_on = request.exits.is_restless
        #: Set once the function has returned.
        self._results: EpilogueWriter | None = None
        self._replayed_effect: int | None = None
        state = records.StateIs(records.STATE, records.GlobalState.current())
        self.outcome, self.next_approach = self._trace(), tracer.approach
        guards = (each for each in tracer.reads.guards.values() if not isinstance(each, records.Premise))
        self.guards = [*guards, *tracer.reads.distinctness(), state]
        accelerators = {each.type for each in tracer.recorder.memory.devices if devices.is_accelerator(each)}
        self.guards += map(records.on_current_device, sorted(accelerators))

    def _trace(self) -> Traced | Failed:
        before = Snapshot()
        try:
            with private_saved_tensors():
                result = self._interpret()
            self._results = EpilogueWriter(self._tracer)
            return self._finish(result, self._results, before)
        except (NeedsViews, HookOutlivesTrace):
            raise
        except (interpreter.Abort, Untraceable) as error:
            return self._failed(error if isinstance(error, Untraceable) else Untraceable(str(error)), False)
        except Exception as error:
            return self._failed(Untraceable(f"tracing it raised {type(error).__name__}: {error}"), True)
        finally:
            self._tracer.writes.close()
            before.restore()

    def _interpret(self) -> Any:
        tracer, request = self._tracer, self._request
        if isinstance(request.start, CodePoint):
            return tracer.resume(request.start, request.args, request.log)
        return tracer.run(
            request.start, *_read_arguments(tracer, request.start, request.args, request.kwargs), request.log
        )

    def _failed(self, error: Untraceable, has_raised: bool) -> Failed:
        """With a copy of the failure, since the frames of its traceback hold the arguments."""
        tracer = self._tracer
        failure = tracer.recorder.failure or error
        cause = f"{tracer.culprit}() cannot be traced, as {failure.cause}" if tracer.culprit else failure.cause
        return Failed(
            type(failure)(cause, failure.remedy),
            tracer.location,
            may_be_users_error=has_raised or tracer.may_be_users_error or isinstance(failure, FailsOnData),
            decisions=tuple(tracer.recorder.path.decisions),
            has_entered_python=tracer.instructions > 0,
        )

    def next_retreat(self, gives_up: bool) -> Retreat | None:
        """Where another attempt should stop, unless this one stands. With `gives_up`, that is at the very start."""
        outer, rules, outcome = self._tracer.outer_frame, self._request.exits, self.outcome
        if outer is None or rules is None:
            return None
        stake = self._tracer.stakes.unmet
        if isinstance(outcome, Failed) and stake and not gives_up and rules.accepts(outcome):
            moment = outer.moment_of_call(stake.position) if self._results else outer.last_moment
            retreat = None if stake.has_handler else outer.cut(moment, stake.effects, outcome.error.cause)
            if rules.makes_host_calls:
                retreat = retreat or outer.retreat(moment, outcome.error.cause, outcome.location, is_busy=False)
            if self._is_progress(retreat):
                return retreat
        if not rules.makes_host_calls:
            return None
        restless = self._first_restless_guard(outer, rules)
        if isinstance(outcome, Failed) and not (restless and isinstance(self._request.start, CodePoint)):
            if isinstance(outcome.error, (NeedsThunder, Pervasive, FailsOnData)) or not rules.accepts(outcome):
                return None
            moment, cause, location = outer.last_moment, outcome.error.cause, outcome.location
            if self._results:
                moment = outer.moment_to_blame(self._results.under_way, self._replayed_effect)
            if self._retreat:  # whose cause is the first
                cause, location = self._retreat.cause, self._retreat.location
        elif restless:
            moment, label = restless
            cause, location = f"it needs the very value of {label}, which keeps changing", None
        else:
            return None
        is_busy = isinstance(outcome, Failed) and isinstance(outcome.error, LongLoop)
        retreat = outer.retreat(0 if gives_up else moment, cause, location, is_busy)
        return retreat if self._is_progress(retreat) else None

    def _is_progress(self, retreat: Retreat | None) -> bool:
        return retreat is not None and (self._retreat is None or retreat.moment < self._retreat.moment)

    def _first_restless_guard(self, outer: OuterFrame, rules: ExitRules) -> tuple[int, str] | None:
        """The moment that added it, and what it is on. The guards of the arguments count for the first moment."""
        for index, guard in enumerate(self._tracer.reads.guards.values()):
            if rules.is_restless(guard) and outer.last_moment >= 0:
                return max(outer.moment_of_guard(index), 0), guard.source.label
        return None

    def _finish(self, result: Any, results: EpilogueWriter, before: Snapshot) -> Traced:
        tracer, recorder, after = self._tracer, self._tracer.recorder, Snapshot()
        self._require_closed(result, before, after)
        variables = [(contextvars.ContextVar.set, pair) for pair in tracer.context_values.items()]
        steps = [*tracer.writes.effects, *variables, *before.steps_to(after)]
        is_resumed = isinstance(self._request.start, CodePoint)
        needs_eager_on_error = bool(steps) or is_resumed or tracer.stakes.has_handlers
        is_repeatable = self._is_repeatable()
        commit, is_required = self._place_of_commit() if needs_eager_on_error and not is_repeatable else (0, False)
        if tracer.makes_host_calls and recorder.path.undoes_a_draw(commit):
            tracer.reads.add(records.Is(Call(has_other_threads, label="'other threads may draw'"), False))
        holds_signals = bool(tracer.stakes.positions_at_stake(tracer.stakes.marks()))
        last_line = tracer.location
        later = dict(enumerate(steps[len(tracer.writes.effects) :], start=len(tracer.writes.effects)))
        for at, step in (tracer.writes.lasting_effects() | later).items():
            tracer.location = tracer.effect_locations[at] if at < len(tracer.effect_locations) else last_line
            self._replayed_effect = at
            results.replay(step)
        tracer.location, self._replayed_effect = last_line, None
        returned = _state_at(result, results) if type(result) is Leaving else results.operand(result)
        varying, pinned = [recorder.sources[at] for at in recorder.varying_inputs], recorder.pinned_sizes()
        # The arguments come first, as in Thunder's traces.
        order = sorted(range(len(recorder.sources)), key=lambda at: not recorder.sources[at].from_arguments)
        recorder.inputs = [recorder.inputs[at] for at in order]
        trace = recorder.finish(results.outputs, "fastexec, with Thunder's interpreter")
        if commit:
            trace = restarts.with_commit(trace, commit, is_required)
        return Traced(
            trace,
            [recorder.sources[at] for at in order],
            len(results.outputs),
            results.epilogue(returned),
            is_resumed=is_resumed,
            reruns_on_error=needs_eager_on_error and is_repeatable,
            premises=[each for each in tracer.reads.guards.values() if isinstance(each, records.Premise)],
            decisions=tuple(recorder.path.decisions),
            counters=list(tracer.writes.counters()),
            size_conditions=SizeConditions(recorder.size_conditions(), varying, pinned) if varying else None,
            departure=result.departure if type(result) is Leaving else None,
            writes=tuple(results.writes),
            holds_signals=holds_signals,
        )

    def _is_repeatable(self) -> bool:
        """Whether the computation leaves no mark, so that the original function can simply run after it."""
        recorder = self._tracer.recorder
        has_effects = any(each.random or each.opaque or each.irregular for each in map(facts_of, recorder.body))
        return not has_effects and branches.written_by(recorder.body).isdisjoint(recorder.memory.inputs)

    def _place_of_commit(self) -> tuple[int, bool]:
        """How many of the trace's calls are to be undone if one of them raises, and whether that is required."""
        recorder, stakes, rules = self._tracer.recorder, self._tracer.stakes, self._request.exits
        risks, obstacle = restarts.risks_in(recorder.body, recorder.torchs_numbers), recorder.path.first_obstacle()
        if stakes.catches_errors:
            end = len(recorder.body)
            if obstacle and obstacle.position < end:
                raise Untraceable(
                    f"it catches exceptions of torch calls, and would have to start again {obstacle.where}"
                )
            return end, True
        if rules and rules.makes_cuts:
            costly = stakes.costly_copies(risks) if rules.makes_host_calls else None
            if obstacle := min(filter(None, (obstacle, costly)), default=None):
                stakes.require_none_lost(risks, obstacle)
        risks = [each for each in risks if obstacle is None or each < obstacle.position]
        if required := stakes.positions_at_stake(risks):
            return required[-1] + 1, True
        return max(risks, default=-1) + 1, False

    def _require_closed(self, result: Any, before: Snapshot, after: Snapshot) -> None:
        """Raise if the trace has left something open that an entry could not."""
        tracer = self._tracer
        if tracer.recorder.failure is not None:
            raise tracer.recorder.failure
        leaving = tracer.outer_frame and tracer.outer_frame.leaving
        if leaving is not None and leaving is not result:
            raise Pervasive("what cannot be traced is in a constructor or a callback", "jit a function that calls it")
        for frame in tracer.suspended.values():
            if interpreter.cleans_up(frame.code):  # Thunder's interpreter does not close a generator
                raise Untraceable(f"the generator {frame.code.co_qualname}() is left inside a try or with block")
        if tracer.outer_devices:
            raise Untraceable("it leaves the default device set")
        if after.modes.inference != before.modes.inference:
            raise Untraceable("it leaves inference mode switched")


def _state_at(leaving: Leaving, results: EpilogueWriter) -> Operand:
    stored, stack = (list(map(results.operand, part)) for part in (leaving.stored, leaving.stack))
    return results.act(build_tuple, *state_of(Fixed(leaving.departure.exit, "exit"), stored, stack))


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
