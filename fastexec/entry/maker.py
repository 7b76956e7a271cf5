"""Makes an entry for one call: traces it, with sizes as symbols where they vary, and builds what the trace gives."""

import contextlib
import dataclasses
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from fastexec import interrupts
from fastexec.artifact.schema import Artifact, Computation
from fastexec.compat import thunder_core as core
from fastexec.compat import thunder_jit, torch_state
from fastexec.compat import thunder_passes as passes
from fastexec.entry.counters import Report
from fastexec.entry.entries import Entry, traced_entry
from fastexec.entry.miss import Handover
from fastexec.entry.pipeline import Pipeline
from fastexec.entry.shortening import shortened, with_profiler
from fastexec.entry.sizes import Sizes, Specialiser, is_worth_specialising
from fastexec.entry.stats import Stats
from fastexec.entry.stored import Restored
from fastexec.entry.table import Table
from fastexec.errors import CompileError, Untraceable
from fastexec.frontend.python.call import ExitRules, Failed, Request, Traced, capture
from fastexec.frontend.python.exits import CodePoint, Departure
from fastexec.frontend.python.loops import LoopHead
from fastexec.frontend.recurrent import Sequences
from fastexec.graph.differentiation import is_backward_pass
from fastexec.graph.scalars import NUMBER_TYPES
from fastexec.guards import records
from fastexec.guards.epilogue import Action, Epilogue, Output, build_list, build_tuple
from fastexec.guards.sources import BROKEN_PATH, Call, Fetch, Fixed, Source
from fastexec.progress import LEAST_STACK, collecting_once, compiling, stack_bytes
from fastexec.thunder.build import Built
from fastexec.thunder.recording import size_test_program

#: A number from outside becomes an input of the trace once it has had this many values.
VALUES_BEFORE_VARYING = 2


class Splitter(Protocol):
    """Keeps the functions in which traces have ended early; see split.py."""

    long_loops: set[LoopHead]
    sequences: Sequences

    def is_known_exit(self, place: CodePoint) -> bool: ...

    def generator_starter(self, function: Any) -> Callable[..., Any] | None:
        """If it is a generator function that can be split, what makes its generators."""

    def split_at(self, departure: Departure) -> Any:
        """Note the exit, and return the split function that takes calls on from it."""


class Made(NamedTuple):
    guards: list[records.Guard]
    #: A callable serves just this call.
    outcome: Entry | Failed | Callable[..., Any]


@dataclasses.dataclass
class _Capture:
    """A finished trace, with what is needed to build its entry."""

    guards: list[records.Guard]
    traced: Traced
    log: list[Any] | None


class EntryMaker:
    """Makes the entries of one Jitted. From those it learns which numbers and sizes are to be inputs of the next."""

    def __init__(self, pipeline: Pipeline, stats: Stats, splitter: Splitter, name: str) -> None:
        self._numbers_seen: dict[Source, set[Hashable]] = defaultdict(set)
        #: Whether a trace has had one. An exit before it would make torch's autograd join the two passes.
        self.has_backward_pass = False
        #: Whether each of its traces is only a part of the user's call, even if it has no exit.
        self.makes_parts = False
        self._pipeline, self._stats, self._splitter, self._name = pipeline, stats, splitter, name
        self._is_dynamic = pipeline.is_dynamic
        self._sizes, self._specialiser = Sizes(at_once=self._is_dynamic), Specialiser()
        self.counters: set[Source] = set()  # numbers that the function itself changes
        #: Whether a call has missed because it had another tensor where an entry needs a particular one.
        self.tensor_keys_vary = False

    def varies(self, source: Source) -> bool:
        if source in self.counters or (self._is_dynamic and source.from_arguments):
            return True
        return len(self._numbers_seen.get(source, ())) >= VALUES_BEFORE_VARYING

    def note_numbers(self, guards: Iterable[records.Guard]) -> None:
        for guard in guards:
            if type(guard) is records.Equals:
                self._note_number(guard.source, guard.expected)

    def note_values(self, guards: Iterable[records.Guard], fetch: Fetch) -> None:
        """Before a call is traced: which numbers and sizes it has where the nearest entry has `guards` on others.

        A path is safe to follow only while the guards on types and structure hold.
        """
        has_differed = False
        for guard in guards:
            if has_differed and _calls_a_cache(guard.source):
                return
            if guard.failure(fetch) is None:
                continue
            self.tensor_keys_vary |= type(guard) is records.Is and issubclass(type(guard.expected), torch.Tensor)
            is_number = type(guard) is records.Equals and type(guard.expected) in NUMBER_TYPES
            if not (is_number or type(guard) is records.TensorIs):
                return
            try:
                value = fetch(guard.source)
            except BROKEN_PATH:
                return
            note = self._note_number if is_number else self._sizes.note_tensor
            note(guard.source, value)
            has_differed |= is_number

    def _note_number(self, source: Source, value: Any) -> None:
        if type(value) in NUMBER_TYPES and not self.varies(source):
            self._numbers_seen[source].add(records.exactly(value))

    def note_on_sizes(self) -> str:
        """What to add to the reason for a miss."""
        obstacle = self._sizes.obstacles.get(torch.is_grad_enabled())
        return f" (sizes stay fixed, because {obstacle})" if obstacle else ""

    def make(
        self,
        request: Request,
        exits: ExitRules | None,
        table: Table,
        slow_path: Callable[..., Any],
        without_entry: Callable[[Traced], Callable[..., Any] | None],
    ) -> Made:
        """`without_entry` may turn a trace down, and say what serves the call instead."""
        fetch, obstacle = Fetch(request.args, request.kwargs), ""

        def made_of(captured: _Capture) -> Made:
            if other := without_entry(captured.traced):
                return Made([], other)
            return self._build(captured, fetch, table, slow_path)

        with self._as_thunder_compiles():
            if self._sizes.may_vary and request.default_device is None and self._pipeline.takes_symbols:
                # What fails only with symbols is no reason for a host call.
                known_exits = exits and dataclasses.replace(exits, accepts=lambda failed: False)
                captured = self._capture(
                    dataclasses.replace(request, varying_sizes=self._sizes.varying, exits=known_exits)
                )
                try:
                    return made_of(self._fit_for_symbols(captured))
                except (Untraceable, CompileError) as error:
                    obstacle = str(error)
            captured = self._capture(dataclasses.replace(request, exits=exits))
            if isinstance(captured, Made):
                return captured
            made, departure = made_of(captured), captured.traced.departure
        is_new_exit = departure is not None and departure.retreat is not None
        if obstacle and not is_new_exit:  # so the symbols are to blame, and not the call
            self._sizes.obstacles[torch.is_grad_enabled()] = obstacle
        return made

    def _capture(self, request: Request) -> _Capture | Made:
        """Returns a Made if the trace has failed."""
        keeps_log = self._pipeline.data.debug_options.record_interpreter_history
        request = dataclasses.replace(request, log=[] if keeps_log else None)
        with self._pipeline.settings.stage("tracing"):
            guards, outcome = capture(request)
        return Made(guards, outcome) if isinstance(outcome, Failed) else _Capture(guards, outcome, request.log)

    def _fit_for_symbols(self, captured: _Capture | Made) -> _Capture:
        if isinstance(captured, Made):
            assert isinstance(captured.outcome, Failed)
            raise Untraceable(captured.outcome.error.cause)
        if captured.traced.size_conditions and (obstacle := self._pipeline.obstacle_to_symbols(captured.traced.trace)):
            raise Untraceable(obstacle)
        return captured

    @contextlib.contextmanager
    def _as_thunder_compiles(self) -> Iterator[None]:
        """Transforms and other executors ask Thunder for the options of the function that is being compiled."""
        data = thunder_jit.with_constant_values(self._pipeline.data)
        data.is_grad_enabled = torch.is_grad_enabled()
        with collecting_once(), torch_state.without_function_modes(), core.compile_data_and_stats(data, self._stats):
            yield

    def _build(self, captured: _Capture, fetch: Fetch, table: Table, slow_path: Callable[..., Any]) -> Made:
        pipeline, guards, traced = self._pipeline, captured.guards, captured.traced
        operations = len(core.body_of(traced.trace))
        self.has_backward_pass |= any(map(is_backward_pass, core.body_of(traced.trace)))
        if traced.departure:
            split = self._splitter.split_at(traced.departure)
            if not traced.is_resumed:
                traced = captured.traced = dataclasses.replace(traced, epilogue=_handing_over(traced.epilogue, split))
        with pipeline.settings.stage("building callables"):
            self._sizes.note(guards)
            if traced.size_conditions:
                test = size_test_program(traced.size_conditions.graph)
                guards = self._sizes.with_size_test(guards, traced.size_conditions, test, fetch)
            built, returns_result = self._run_pipeline(traced, fetch)
        sampler = None
        # The stages of a backward pass look up their sizes anyway, so an entry for one set would gain nothing.
        if is_worth_specialising(guards, operations) and not built.backward_traces:
            specialise = functools.partial(_specialise, weakref.ref(self), weakref.ref(table), captured, slow_path)
            sampler = self._specialiser.sampler(tuple(guards), specialise)
        if returns_result:
            traced = dataclasses.replace(traced, output_count=1, epilogue=Epilogue((), Output(0)))
        self.counters.update(traced.counters)
        with pipeline.settings.stage("writing guards"):
            guards, report = self._completed(guards), Report(lambda: built, captured.log, traced.departure)
            return Made(guards, self._entry_of(guards, traced, report, fetch, slow_path, sampler))

    def _entry_of(
        self,
        guards: list[records.Guard],
        traced: Traced,
        report: Report,
        fetch: Fetch,
        slow_path: Callable[..., Any],
        sampler: Any = None,
    ) -> Entry:
        built, counters = report.built, self._stats.counters
        whole = Artifact(
            guards,
            Computation(built.function, traced.inputs),
            traced.epilogue,
            premises=traced.premises,
            decisions=traced.decisions,
            reruns_on_error=traced.reruns_on_error,
            holds_signals=traced.holds_signals,
            counters=traced.counters,
            operations=len(core.body_of(traced.trace)),
        )
        artifacts = shortened(whole, built), with_profiler(whole, built)
        count = counters.new_cell(thunder_jit.caches(self._pipeline.data))
        return traced_entry(*artifacts, fetch, report, count, counters, slow_path, sampler)

    def specialise(
        self, table: Table, captured: _Capture, slow_path: Callable[..., Any], guards: list[records.Guard], fetch: Fetch
    ) -> None:
        """Give one set of sizes of a trace with symbols an entry of its own. That is no miss: nothing is traced."""
        traced, stage = captured.traced, self._pipeline.settings.stage
        with compiling(self._name), interrupts.held(), self._as_thunder_compiles(), stage("building callables"):
            built, _ = self._run_pipeline(traced, fetch)
            report = Report(lambda: built, departure=traced.departure)
            table.add(self._entry_of(self._completed(guards), traced, report, fetch, slow_path), fetch)

    def note_restored(self, restored: Restored) -> None:
        """Learn from a stored trace as from one of its own."""
        assert restored.entry.artifact is not None
        self.note_numbers(restored.seen)
        self._sizes.note(restored.seen)
        self.counters.update(restored.entry.artifact.counters)

    def _run_pipeline(self, traced: Traced, fetch: Fetch) -> tuple[Built, bool]:
        is_part = self.makes_parts or traced.departure is not None
        return self._pipeline.run(traced.trace, [fetch(each) for each in traced.inputs], is_part)

    def _completed(self, guards: list[records.Guard]) -> list[records.Guard]:
        pipeline = self._pipeline
        guards += [records.Length(Fixed(each, "the overrides"), len(each)) for each in pipeline.overrides]
        if pipeline.transforms:
            skips_sync = passes.get_skip_data_parallel_grad_sync
            guards.append(records.Is(Call(skips_sync, label="no_sync()"), skips_sync()))
        return guards


def _calls_a_cache(source: Source) -> bool:
    """Such a function may have effects, so it must get only the arguments that the call would give it."""
    seen: set[Source] = set()
    for each in source.lineage(seen.__contains__):
        seen.add(each)
        if type(each) is Call and hasattr(getattr(each.function, "func", each.function), "cache_info"):
            return True
    return False


def _handing_over(epilogue: Epilogue, split: Any) -> Epilogue:
    """A call's first segment hands its state to the latest rewritten function. Later ones return theirs to it."""
    function = Action(getattr, (Fixed(weakref.proxy(split), "split"), Fixed("function")))
    parcel = Action(build_list, (epilogue.result,))
    pair = Action(build_tuple, (function, parcel))
    handover = Action(Handover, (pair,))
    return Epilogue((*epilogue.actions, function, parcel, pair, handover), handover)


def _specialise(maker: weakref.ref[EntryMaker], table: weakref.ref[Table], *rest: Any) -> None:
    """An entry must not keep its owners alive."""
    if (owner := maker()) and (entries := table()) and stack_bytes() >= LEAST_STACK:
        owner.specialise(entries, *rest)
