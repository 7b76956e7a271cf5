"""The cache of one jitted function: when it traces, when it falls back, and when it stops tracing."""

import functools
import linecache
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec import interrupts
from fastexec.compat import thunder_jit, torch_state
from fastexec.entry import native
from fastexec.entry.cache import EntryCache
from fastexec.entry.counters import Counters
from fastexec.entry.entries import Entry, fallback_entry
from fastexec.entry.maker import EntryMaker, Made, Splitter
from fastexec.entry.miss import MISS
from fastexec.entry.payoff import Payoff
from fastexec.entry.pipeline import Pipeline
from fastexec.entry.reasons import why_missed
from fastexec.entry.stats import Stats
from fastexec.entry.stored import StoredTraces
from fastexec.entry.table import Decisions, Table
from fastexec.entry.warm_start import WarmStart
from fastexec.entry.wrong_calls import ExpectedToRaise
from fastexec.errors import DATA_DEPENDENT_REMEDY, FallbackError, FallbackWarning, NeedsThunder, Untraceable
from fastexec.frontend.python.call import ExitRules, Failed, Request, Traced
from fastexec.frontend.python.exits import CodePoint
from fastexec.graph.evaluation import FailsOnData
from fastexec.guards import records
from fastexec.guards.sources import Fetch
from fastexec.progress import AMPLE_STACK, LEAST_STACK, collecting_once, compiling, stack_bytes

#: The most paths through its branches on data that one function is traced for.
MOST_PATHS = 64
#: Where exits are allowed, Python takes the branches of a function with this many paths, or of a path this long.
PATHS_BEFORE_EXITS, BRANCHES_BEFORE_EXITS = 16, 32
#: After this many traces of calls that were wrong in eager too, the original function is asked before the next.
_MOST_WRONG_CALLS = 16
#: A function that has stopped tracing asks after so many calls whether it should go on.
_CALLS_BETWEEN_SAMPLES = 1000


class Jitted(EntryCache):
    """Decides what a call that fits none of a function's entries does: load a stored trace, trace, or fall back.

    The caches of a split function's parts, in split.py, derive from it.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        stats: Stats,
        splitter: Splitter,
        *,
        start: Callable[..., Any] | CodePoint,
        slow_path: Callable[..., Any],
        name: str,
        definition: tuple[str, int],
    ) -> None:
        """`start` is what is traced, and `slow_path` what a call that falls back runs."""
        super().__init__(name, pipeline.settings.options, stats.counters, slow_path)
        self.pipeline, self.stats, self.splitter = pipeline, stats, splitter
        self.maker = EntryMaker(pipeline, stats, splitter, name)
        #: Set for the cache of a whole function. The traces of its parts are not stored.
        self.stored: StoredTraces | None = None
        self._start, self._definition = start, definition
        self._payoff = Payoff()
        self._traces = 0  # that count toward the limit
        self._other_paths = 0  # how many entries were made for a new path
        self._most_branches = BRANCHES_BEFORE_EXITS
        self.has_stopped = False
        #: From the first time that it has stopped tracing: what serves the calls that fit no entry.
        self._last_resort: Callable[..., Any] | None = None
        self._wrong_calls = 0
        self._is_cleared_to_trace = False
        #: The lines at which a trace has failed as a wrong call would, though the call was right.
        self._harmless_lines: set[tuple[str, int] | None] = set()

    def take_over(self, warm_start: WarmStart) -> None:
        """Share its tables, and count what it has loaded."""
        self.table, self.tables, self.stored = warm_start.table, warm_start.tables, warm_start.stored
        for restored, known in warm_start.restored:
            self.maker.note_restored(restored)
            self._count_trace(restored.entry, None, is_new_path=bool(known))
            self._count_miss("a stored trace had not been loaded yet")

    @property
    def slow_path(self) -> Callable[..., Any]:
        """Only Thunder can apply a transform to what we cannot trace."""
        return self.pipeline.thunders_entry if self.pipeline.changes_meaning else self._slow_path

    @property
    def _may_exit(self) -> bool:
        """Host code would ignore a transform."""
        return not (self.options.strict or self.pipeline.changes_meaning)

    def exit_rules(self) -> ExitRules:
        return ExitRules(
            is_known_exit=self.splitter.is_known_exit,
            accepts=self.accepts_exit,
            is_restless=self._payoff.is_restless,
            most_branches=self._most_branches,
            most_unrolled=self._payoff.most_unrolled,
            long_loops=self.splitter.long_loops,
            sequences=self.splitter.sequences,
            makes_cuts=True,
            makes_host_calls=self._may_exit,
        )

    def accepts_exit(self, failed: Failed) -> bool:
        """Whether to go on with a host call after this failure. A call that may be wrong is first tried in eager."""
        return self.options.strict or not failed.may_be_users_error or failed.location in self._harmless_lines

    def before_tracing(self, fetch: Fetch) -> None:
        """Called before each trace, with the call's values."""

    def leave_branches_to_python(self, table: Table) -> None:
        """From now on each trace ends at its first branch on data."""
        if self._most_branches:
            with compiling(self.name):
                self._most_branches = self._other_paths = 0
                table.remove({each for each in table.entries if each.decisions})

    def without_entry(self, traced: Traced) -> Callable[..., Any] | None:
        """What serves this call, if its trace is not worth an entry."""
        return None

    def stop_tracing(self) -> Callable[..., Any]:
        """Called the first time that it stops tracing. Returns what serves the calls that fit no entry."""
        return self.slow_path

    def serve_unknown(
        self, additions: int, device: torch.device | None, known: Decisions, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        """Serve a call that fits no entry: by a new trace, unless something speaks against one."""
        table = self.tables[device]
        if self._may_exit and (starter := self.splitter.generator_starter(self._start)):
            return self._serve_all_by(starter, table, args, kwargs)
        if cause := self._reason_to_stop():
            return self._stop(cause, table, args, kwargs)
        if known and not table.on_path(known) and self._other_paths + 1 >= MOST_PATHS:
            cause = Untraceable(f"its branches on data reached the limit of {MOST_PATHS} paths", DATA_DEPENDENT_REMEDY)
            return self.fall_back(cause, args, kwargs)
        if self._wrong_calls >= _MOST_WRONG_CALLS and not self._is_cleared_to_trace:
            self.stats.counters.fallbacks_cell[0] += 1
            result = self.slow_path(*args, **kwargs)
            self._is_cleared_to_trace = True
            return result
        self._is_cleared_to_trace = False
        trace = functools.partial(self._trace_and_serve, additions, device, known, args, kwargs)
        if stack_bytes() >= AMPLE_STACK:
            return trace()
        if lender := native.extension():
            return lender.on_large_stack(trace)
        if stack_bytes() >= LEAST_STACK:
            return trace()
        cause = Untraceable("this thread's stack is too small for tracing", "make the first call in another thread")
        return self.fall_back(cause, args, kwargs)

    def _serve_all_by(self, function: Callable[..., Any], table: Table, args: tuple[Any, ...], kwargs: Any) -> Any:
        fetch, count = Fetch(args, kwargs), self.stats.counters.new_cell(True)
        with compiling(self.name):
            self._add(table, entry := fallback_entry([], (), fetch, count, function), fetch)
        return entry.serve(args, kwargs)

    def _trace_and_serve(
        self, additions: int, device: torch.device | None, known: Decisions, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        table, deliveries, made = self.tables[device], interrupts.deliveries(), None
        with compiling(self.name), interrupts.held(), collecting_once():
            if additions == table.additions:  # or another thread has traced meanwhile
                made = native.from_depth_zero(functools.partial(self._trace, table, device, known, args, kwargs))
        if made is None:
            return MISS
        if isinstance(made.outcome, Failed):
            return self._after_failure(table, made.guards, made.outcome, args, kwargs)
        if not isinstance(made.outcome, Entry):
            return made.outcome(*args, **kwargs)
        result = self.serve_first_call(made.outcome, args, kwargs)
        if result is not MISS or deliveries != interrupts.deliveries():
            return result
        change = records.first_failure(made.guards, Fetch(args, kwargs))[1]
        return self.fall_back(Untraceable(f"what it reads keeps changing ({change})"), args, kwargs)

    def _trace(
        self, table: Table, device: torch.device | None, known: Decisions, args: tuple[Any, ...], kwargs: Any
    ) -> Made:
        fetch = Fetch(args, kwargs)
        reason, is_new_path = why_missed(table, known, fetch), bool(known) and not table.on_path(known)
        if is_new_path and self._may_exit and self._other_paths + 1 >= PATHS_BEFORE_EXITS:
            self.leave_branches_to_python(table)
            known = ()
        self.before_tracing(fetch)
        self.maker.note_values(reason.guards, fetch)
        obstacle = self.pipeline.obstacle_to_storing or ("it has a default device" if device else "")
        made = None if obstacle else self._restore(table, known, fetch)
        if made is None:
            exits = None if self.pipeline.changes_meaning else self.exit_rules()
            language, varies, keys_vary = self.pipeline.language, self.maker.varies, self.maker.tensor_keys_vary
            request = Request(
                self._start, args, kwargs, varies, device, language, assumed=known, tensor_keys_vary=keys_vary
            )
            made = self.maker.make(request, exits, table, self.slow_path, self.without_entry)
            if self.stored and isinstance(made.outcome, Entry):
                self.stored.keep(made.outcome, fetch, obstacle)
        if isinstance(made.outcome, Entry):
            self._add(table, made.outcome, fetch)
            self._count_trace(made.outcome, reason.guard, is_new_path)
        if not (isinstance(made.outcome, Failed) and isinstance(made.outcome.error, NeedsThunder)):
            self._count_miss(reason.text + self.maker.note_on_sizes())
        return made

    def _restore(self, table: Table, known: Decisions, fetch: Fetch) -> Made | None:
        takes_branches = self._most_branches > 0
        restored = self.stored and self.stored.restore(table, known, fetch, self.counters, takes_branches)
        if not restored:
            return None
        self.maker.note_restored(restored)
        return Made(list(restored.entry.guards), restored.entry)

    def _count_trace(self, entry: Entry, failed_guard: records.Guard | None, is_new_path: bool) -> None:
        self._payoff.note_trace(entry, entry.artifact.operations if entry.artifact else 0, failed_guard)
        self._other_paths += is_new_path
        self._traces += not is_new_path and thunder_jit.caches(self.pipeline.data)

    def _count_miss(self, reason: str) -> None:
        self.stats.cache_misses += 1
        self.stats.miss_reasons.append(reason)

    def _add(self, table: Table, entry: Entry, fetch: Fetch) -> None:
        if thunder_jit.caches(self.pipeline.data):
            self.maker.note_numbers(entry.guards)
            table.add(entry, fetch)
        self.install_native_hot_function()

    def _reason_to_stop(self) -> Untraceable | None:
        self._payoff.review(has_rolled_loop=bool(self.splitter.long_loops))
        latest, limit = self.stats.miss_reasons[-1] if self.stats.miss_reasons else "", self.options.recompile_limit
        remedy = "keep what changes in a tensor of fixed shape, or pass a higher fastexec_recompile_limit"
        if self._traces >= limit:
            return Untraceable(f"it reached the limit of {limit} compilations (the latest because {latest})", remedy)
        if self.has_stopped or (self.pipeline.may_stop_early and self._payoff.is_hopeless):
            wasted = self._payoff.wasted_traces
            return Untraceable(
                f"tracing does not pay: {wasted} traces were hardly used (the latest because {latest})", remedy
            )
        return None

    def _stop(self, cause: Untraceable, table: Table, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """From now on a call that fits no entry goes straight to the slow path."""
        if self._last_resort is None:
            self.report(Failed(cause, None, False))
        fetch, sampler = Fetch(args, kwargs), functools.partial(_sample_stopped, weakref.ref(self))
        with compiling(self.name), torch_state.without_function_modes():
            self.has_stopped = True
            self._last_resort = self._last_resort or self.stop_tracing()
            table.remove(set(filter(table.slows_look_up, self._payoff.wasted_entries())))
            count = self.stats.counters.new_fallback_cell()
            entry = fallback_entry([], (), fetch, count, self._last_resort, sampler)
            self._add(table, entry, fetch)
        return entry.serve(args, kwargs)

    def resume_if_it_pays(self) -> None:
        """Called now and then while it has stopped tracing."""
        if self._traces < self.options.recompile_limit and self._payoff.is_used_after_all:
            with compiling(self.name):
                self.has_stopped = False
                for table in self.tables.values():
                    table.remove({each for each in table.fallbacks if not each.guards})

    def _after_failure(
        self, table: Table, guards: Sequence[records.Guard], failed: Failed, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        if failed.may_be_users_error and not isinstance(failed.error, NeedsThunder):
            return self._after_possible_error(table, guards, failed, args, kwargs)
        # It would fail again for other sizes and weights, and running the original is right in any case.
        kept = (each for each in guards if each.source.from_arguments or type(each) is not records.TensorIs)
        slow_path, counters = self.slow_path, self.stats.counters
        if isinstance(failed.error, NeedsThunder) and self._start is self.pipeline.traced_function:
            slow_path, counters = self.pipeline.thunders_entry, Counters()  # which counts its calls itself
        else:
            self.report(failed)
        fetch = Fetch(args, kwargs)
        entry = self._fallback_entry(list(map(records.for_any_size, kept)), failed, fetch, counters, slow_path)
        with compiling(self.name):
            self._add(table, entry, fetch)
        self._payoff.note_trace(entry, 0, None)
        self._traces += 1
        return slow_path(*args, **kwargs)

    def _after_possible_error(
        self, table: Table, guards: Sequence[records.Guard], failed: Failed, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        """The original function tells whether the call is wrong. If so it raises, and no warning is due."""
        fetch, depends_on_data = Fetch(args, kwargs), isinstance(failed.error, FailsOnData)
        slow_path = ExpectedToRaise(self.slow_path, table, self.name)
        entry = self._fallback_entry(guards, failed, fetch, self.stats.counters, slow_path)
        try:
            result = self.slow_path(*args, **kwargs)
        except Exception:
            self._wrong_calls += 1
            if not depends_on_data and self._wrong_calls <= _MOST_WRONG_CALLS:
                slow_path.entry = weakref.ref(entry)
                with compiling(self.name):
                    self._add(table, entry, fetch)
            raise
        if isinstance(self._start, CodePoint):  # whose slow path has not run anything yet
            self._wrong_calls += 1
            self._payoff.note_trace(None, 0, None)
        elif self._may_exit and not self.accepts_exit(failed):
            self._harmless_lines.add(failed.location)
        else:
            self.report(failed)
            with compiling(self.name):
                self._add(table, entry, fetch)
            self._payoff.note_trace(entry, 0, None)
            self._traces += 1
        return result

    def _fallback_entry(
        self, guards: Sequence[records.Guard], failed: Failed, fetch: Fetch, counters: Counters, slow_path: Any
    ) -> Entry:
        with compiling(self.name), torch_state.without_function_modes():
            count = counters.new_fallback_cell()
            return fallback_entry(guards, failed.decisions, fetch, count, slow_path)

    def fall_back(self, cause: Untraceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.report(Failed(cause, None, False))
        self.stats.counters.fallbacks_cell[0] += 1
        return self.slow_path(*args, **kwargs)

    def report(self, failed: Failed) -> None:
        """Warn of a fallback, once for each cause, or raise if that is not allowed."""
        filename, line = failed.location or self._definition
        reason = f"{failed.error.cause}, at {filename}:{line}"
        if reason in self.stats.fallback_reasons and not self.options.strict:
            return
        message = f"{self.name} cannot take the fast path: {reason}\n    {linecache.getline(filename, line).strip()}\n"
        message += f"To avoid this, {failed.error.remedy}."
        if self.options.strict:
            raise FallbackError(message)
        self.stats.fallback_reasons.append(reason)
        runs = "on Thunder's own tracer" if self.pipeline.changes_meaning else "as the original function"
        warnings.warn_explicit(f"{message} Until then such calls run {runs}.", FallbackWarning, filename, line)


def _sample_stopped(owner: weakref.ref[Jitted], args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    if jitted := owner():
        jitted.resume_if_it_pays()
    return _CALLS_BETWEEN_SAMPLES
