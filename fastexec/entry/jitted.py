"""The cache of one jitted function, and all that is off its hot path: misses, fallbacks and unusual calls."""

import contextlib
import dataclasses
import functools
import linecache
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from fastexec.compat import thunder_core as core
from fastexec.compat import thunder_jit, torch_state
from fastexec.compat import thunder_passes as passes
from fastexec.entry import native
from fastexec.entry.entries import Entry, fallback_entry, new_writer, traced_entry
from fastexec.entry.miss import MISS, Miss
from fastexec.entry.pipeline import Pipeline
from fastexec.entry.sizes import LONGEST_TO_SETTLE, Sizes, sampler
from fastexec.entry.stats import Counters, Stats
from fastexec.entry.table import Decisions, Table
from fastexec.errors import (
    DATA_DEPENDENT_REMEDY,
    CompileError,
    FallbackError,
    FallbackWarning,
    NeedsThunder,
    Untraceable,
)
from fastexec.frontend.python.call import Failed, Traced, capture
from fastexec.graph.scalars import NUMBER_TYPES
from fastexec.guards import records
from fastexec.guards.emit import GuardWriter
from fastexec.guards.sources import Call, Fetch, Fixed, Source
from fastexec.progress import collecting_once, compiling, stack_bytes
from fastexec.source import define

#: A number from outside becomes an input of the trace once this many entries hold different values for it.
VALUES_BEFORE_VARYING = 4
#: The most paths through its branches on data that one function is traced for.
MOST_PATHS = 64
#: A thread with less stack than the first traces on a borrowed one. If there is none to borrow, it needs the second.
_AMPLE_STACK, _LEAST_STACK = 2 << 20, 256 << 10

_HOT_FUNCTION = f"""\
def call(*args, **kwargs):
    if {torch_state.UNUSUAL_TEST}:
        return jitted.unusual(args, kwargs)
    result = jitted.table.look_up(args, kwargs)
    return result if type(result) is not Miss else jitted.miss(args, kwargs, result)
"""


class Jitted:
    def __init__(self, pipeline: Pipeline, stats: Stats, thunders_entry: Callable[..., Any]) -> None:
        self.pipeline, self.stats, self.options = pipeline, stats, pipeline.settings.options
        self.original: Callable[..., Any] = pipeline.data.fn
        self.name = getattr(self.original, "__qualname__", type(self.original).__qualname__)
        self.table = Table()
        self.tables: dict[torch.device | None, Table] = defaultdict(Table, {None: self.table})
        self._thunders_entry = thunders_entry
        self._sizes = Sizes(at_once=thunder_jit.is_symbolic(pipeline.data))
        self._entry_count = 0
        self._other_paths = 0  # how many of the entries were made for a new path
        #: Weakly, the function or module that users call, until it has been given the native hot function.
        self.front: Callable[[], Any] | None = None
        self._numbers_seen: dict[Source, set[Hashable]] = defaultdict(set)
        self._counters: set[Source] = set()  # numbers that the function itself changes

    def hot_function(self) -> Callable[..., Any]:
        return define("call", _HOT_FUNCTION, {"jitted": self, "Miss": Miss, **torch_state.UNUSUAL_TEST_NAMES})

    @property
    def _native(self) -> native.Native:
        return native.extension() if self.options.native else None

    @property
    def _slow_path(self) -> Callable[..., Any]:
        """Only Thunder can apply a transform to what we cannot trace."""
        return self._thunders_entry if self.pipeline.changes_meaning else self.original

    def unusual(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if interceptor := torch_state.interceptor():
            cause = Untraceable(f"it is called under {interceptor}", "jit a function that is called outside it")
            return self._fall_back(Failed(cause, None, False), args, kwargs)
        return self.miss(args, kwargs)

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any = MISS) -> Any:
        """`result` is what the look-up has given already."""
        if core.is_tracing():  # inside a function that is on Thunder's own path
            return self.original(*args, **kwargs)
        device = torch_state.default_device()
        table, profiling, known, turns = self.tables[device], torch_state.is_profiling(), (), 0
        while type(result) is Miss:
            if result is not MISS:
                if len(result.known) <= len(known):
                    cause = Untraceable("a branch on data is so close that rounding decides it", DATA_DEPENDENT_REMEDY)
                    return self._fall_back(Failed(cause, None, False), args, kwargs)
                known, turns = result.known, turns + 1
            size = self._entry_count
            result = table.serve(known, turns, profiling, args, kwargs)
            if result is MISS:
                if refusal := self._over_limit(table, known) or _lack_of_stack():
                    return self._fall_back(Failed(refusal, None, False), args, kwargs)
                trace = functools.partial(self._trace_and_serve, size, device, known, args, kwargs)
                lender = native.extension() if stack_bytes() < _AMPLE_STACK else None
                result = lender.on_large_stack(trace) if lender else trace()
        return result

    def _trace_and_serve(
        self, size: int, device: torch.device | None, known: Decisions, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        table = self.tables[device]
        with compiling(self.name):
            if size != self._entry_count:  # another thread compiled meanwhile
                return MISS
            is_new_path = bool(known) and not table.on_path(known)
            guards, outcome = self._compile(table, device, known, args, kwargs)
            self._other_paths += is_new_path and self._entry_count > size
        if isinstance(outcome, Failed):
            return self._after_failure(table, guards, outcome, args, kwargs)
        self.stats.first_calls += 1
        result = (outcome.profiled if torch_state.is_profiling() else outcome.serve)(args, kwargs)
        self.stats.first_calls -= type(result) is Miss
        if result is not MISS:
            return result
        cause = Untraceable(f"what it reads keeps changing ({records.first_failure(guards, Fetch(args, kwargs))[1]})")
        return self._fall_back(Failed(cause, None, False), args, kwargs)

    def _compile(
        self, table: Table, device: torch.device | None, known: Decisions, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[records.Guard], Entry | Failed]:
        data, sizes, fetch = self.pipeline.data, self._sizes, Fetch(args, kwargs)
        reason, obstacle = _why_missed(table, known, fetch), ""
        log: list[Any] | None = [] if data.debug_options.record_interpreter_history else None
        function = _without_grad(self.original) if data.disable_torch_autograd_support else self.original
        options: Any = {"varies": self._varies, "default_device": device, "language": self.pipeline.language}

        def trace(writer: GuardWriter, **more: Any) -> tuple[list[records.Guard], Traced | Failed]:
            with self.pipeline.settings.stage("tracing"):
                return capture(function, args, kwargs, writer, log=log, assumed=known, **options, **more)

        with self._as_thunder_compiles():
            added: tuple[list[records.Guard], Entry | Failed] | None = None
            if sizes.may_vary and device is None and self.pipeline.takes_symbols:
                guards, outcome = trace(writer := new_writer(), varying_sizes=sizes.varying)
                try:
                    added = self._add_with_symbols(table, guards, outcome, writer, fetch, log)
                except (Untraceable, CompileError) as error:
                    obstacle = str(error)
            if added is None:
                guards, outcome = trace(writer := new_writer())
                if isinstance(outcome, Failed):
                    added = guards, outcome
                else:
                    added = self._add_traced(table, guards, outcome, writer, fetch, log)
                    if obstacle:  # and not the call's own fault
                        sizes.obstacles[torch.is_grad_enabled()] = obstacle
        if obstacle := sizes.obstacles.get(torch.is_grad_enabled(), ""):
            reason += f" (sizes stay fixed, because {obstacle})"
        if not (isinstance(added[1], Failed) and isinstance(added[1].error, NeedsThunder)):
            self.stats.cache_misses += 1
            self.stats.miss_reasons.append(reason)
        return added

    def _add_with_symbols(
        self, table: Table, guards: list[records.Guard], outcome: Traced | Failed, *rest: Any
    ) -> tuple[list[records.Guard], Entry]:
        if isinstance(outcome, Failed):
            raise Untraceable(outcome.error.cause)
        if outcome.admission and (obstacle := self.pipeline.obstacle_to_symbols(outcome.trace)):
            raise Untraceable(obstacle)
        return self._add_traced(table, guards, outcome, *rest)

    @contextlib.contextmanager
    def _as_thunder_compiles(self) -> Iterator[None]:
        """Transforms and other executors ask Thunder for the options of the function that is being compiled."""
        data = thunder_jit.with_constant_values(self.pipeline.data)
        data.is_grad_enabled = torch.is_grad_enabled()
        with collecting_once(), torch_state.without_function_modes(), core.compile_data_and_stats(data, self.stats):
            yield

    def _add_traced(
        self,
        table: Table,
        guards: list[records.Guard],
        traced: Traced,
        writer: GuardWriter,
        fetch: Fetch,
        log: list[Any] | None,
    ) -> tuple[list[records.Guard], Entry]:
        pipeline = self.pipeline
        with pipeline.settings.stage("building callables"):
            self._sizes.note(guards)
            sample = None
            if traced.admission:
                guards = self._sizes.admitting(guards, traced.admission, fetch)
                if len(core.body_of(traced.trace)) <= LONGEST_TO_SETTLE:
                    settle = functools.partial(_settle, weakref.ref(self), weakref.ref(table), traced, writer)
                    sample = sampler(self._sizes, tuple(guards), settle)
            any_size = traced.fits_any_size and not traced.admission and pipeline.can_serve_any_size(traced.trace)
            report, returns_result = pipeline.run(traced.trace, [fetch(each) for each in traced.inputs], any_size)
        if returns_result:
            traced = dataclasses.replace(traced, outputs=["result"], finish=["return result"])
        report.interpreter_log = log
        self._counters.update(traced.counters)
        with pipeline.settings.stage("writing guards"):
            guards = self._completed(list(map(records.for_any_size, guards)) if any_size else guards)
            entry = traced_entry(
                guards, writer, fetch, traced, report, self.stats.counters, self._slow_path, self._native, sample
            )
            self._add(table, entry, fetch)
        return guards, entry

    def settle(
        self, table: Table, traced: Traced, writer: GuardWriter, guards: list[records.Guard], fetch: Fetch
    ) -> None:
        """Give one set of sizes of a trace with symbols an entry of its own. That is no miss: nothing is traced."""
        with compiling(self.name), self._as_thunder_compiles(), self.pipeline.settings.stage("building callables"):
            report, _ = self.pipeline.run(traced.trace, [fetch(each) for each in traced.inputs], any_size=False)
            guards, counters = self._completed(guards), self.stats.counters
            entry = traced_entry(guards, writer, fetch, traced, report, counters, self._slow_path, self._native)
            table.add(entry, fetch, self._native)

    def _completed(self, guards: list[records.Guard]) -> list[records.Guard]:
        pipeline = self.pipeline
        guards += [records.Length(Fixed(each, "the overrides"), len(each)) for each in pipeline.overrides]
        if pipeline.transforms:
            skips_sync = passes.get_skip_data_parallel_grad_sync
            guards.append(records.Is(Call(skips_sync, label="no_sync()"), skips_sync()))
        return guards

    def _add(self, table: Table, entry: Entry, fetch: Fetch) -> None:
        if thunder_jit.caches(self.pipeline.data):
            for guard in entry.guards:
                if type(guard) is records.Equals and type(guard.expected) in NUMBER_TYPES:
                    self._numbers_seen[guard.source].add(records.exactly(guard.expected))
            table.add(entry, fetch, self._native)
            self._entry_count += 1
        front, flags = self.front and self.front(), torch_state.usual_flags()
        if self._native and front is not None and flags:
            front.__call__, self.front = self._native.Door(front.__call__, self.table.roots, self.miss, flags), None

    def _varies(self, source: Source) -> bool:
        symbolic = thunder_jit.is_symbolic(self.pipeline.data) and source.from_arguments
        return symbolic or source in self._counters or len(self._numbers_seen.get(source, ())) >= VALUES_BEFORE_VARYING

    def _over_limit(self, table: Table, known: Decisions) -> Untraceable | None:
        if known and not table.on_path(known) and self._other_paths + 1 >= MOST_PATHS:
            return Untraceable(f"its branches on data reached the limit of {MOST_PATHS} paths", DATA_DEPENDENT_REMEDY)
        if self._entry_count - self._other_paths < self.options.recompile_limit:
            return None
        remedy = "keep what changes in a tensor of fixed shape, or raise fastexec_recompile_limit"
        latest = self.stats.miss_reasons[-1] if self.stats.miss_reasons else "unknown"
        cause = f"it reached the limit of {self.options.recompile_limit} compilations (the latest because {latest})"
        return Untraceable(cause, remedy)

    def _after_failure(
        self,
        table: Table,
        guards: Sequence[records.Guard],
        failed: Failed,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if not failed.may_be_users_error:
            # It would fail again for other sizes and weights, and running the original is right in any case.
            kept = (each for each in guards if each.source.from_arguments or type(each) is not records.TensorIs)
            guards = list(map(records.for_any_size, kept))
        is_thunders = isinstance(failed.error, NeedsThunder)
        slow_path, counters = self._slow_path, self.stats.counters
        if is_thunders:  # which counts its calls itself
            slow_path, counters = self._thunders_entry, Counters()
        fetch = Fetch(args, kwargs)
        with compiling(self.name), torch_state.without_function_modes():
            entry = fallback_entry(guards, failed.decisions, fetch, counters, slow_path, self._native)
        result = MISS
        if failed.may_be_users_error and not is_thunders:
            result = slow_path(*args, **kwargs)  # a wrong call raises here, as in eager
        if not is_thunders:
            self._report(failed)
        with compiling(self.name):
            self._add(table, entry, fetch)
        return slow_path(*args, **kwargs) if result is MISS else result

    def _fall_back(self, failed: Failed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._report(failed)
        self.stats.counters.fallbacks_cell[0] += 1
        return self._slow_path(*args, **kwargs)

    def _report(self, failed: Failed) -> None:
        filename, line = failed.location or _definition_of(self.original)
        reason = f"{failed.error.cause}, at {filename}:{line}"
        if reason in self.stats.fallback_reasons and not self.options.strict:
            return
        message = f"{self.name} cannot take the fast path: {reason}\n    {linecache.getline(filename, line).strip()}\n"
        message += f"To avoid this, {failed.error.remedy}. torch.compile(model, backend='fastexec') traces more, "
        message += "and is the route for large models."
        if self.options.strict:
            raise FallbackError(message)
        self.stats.fallback_reasons.append(reason)
        runs = "on Thunder's own tracer" if self.pipeline.changes_meaning else "as the original function"
        warnings.warn_explicit(f"{message} Until then such calls run {runs}.", FallbackWarning, filename, line)


def _settle(jitted: weakref.ref[Jitted], table: weakref.ref[Table], *rest: Any) -> None:
    """An entry must not keep its owners alive."""
    if (owner := jitted()) and (entries := table()) and stack_bytes() >= _LEAST_STACK:
        owner.settle(entries, *rest)


def _why_missed(table: Table, known: Decisions, fetch: Fetch) -> str:
    """Against the nearest of the latest entries. The arguments are not kept, so this cannot wait."""
    entries = table.on_path(known) if known else table.fallbacks + table.entries
    failures = [(entry, *records.first_failure(entry.guards, fetch)) for entry in entries[-8:]]
    if failures:
        entry, held, reason = max(reversed(failures), key=lambda failure: failure[1])
        is_retry = entry.report is None and entry.decisions and held > len(entry.guards)
        return (
            "one path through its branches on data fell back, and this call might take another" if is_retry else reason
        )
    return f"branch {len(known)} on data had a new outcome, {known[-1]}" if known else "nothing was cached yet"


def _lack_of_stack() -> Untraceable | None:
    if stack_bytes() >= _LEAST_STACK or native.extension():
        return None
    return Untraceable("this thread's stack is too small for tracing", "make the first call in another thread")


def _definition_of(function: Any) -> tuple[str, int]:
    code = getattr(getattr(function, "forward", function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)


def _without_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def without_grad(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return function(*args, **kwargs)

    return without_grad
