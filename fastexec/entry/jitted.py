"""The cache of one jitted function, and all that is off its hot path: misses, fallbacks and unusual calls."""

import contextlib
import dataclasses
import functools
import linecache
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from fastexec.compat import thunder_core as core
from fastexec.compat import thunder_jit, torch_state
from fastexec.compat import thunder_passes as passes
from fastexec.entry.entries import MISS, Entry, fallback_entry, new_writer, traced_entry
from fastexec.entry.lookup import LookUp, Native, in_turn, make_look_up
from fastexec.entry.native_guards import native_door, native_look_ups
from fastexec.entry.pipeline import Pipeline
from fastexec.entry.stats import Stats
from fastexec.errors import FallbackError, FallbackWarning, NeedsThunder, Untraceable
from fastexec.frontend.python.call import Failed, Traced, capture
from fastexec.graph.scalars import NUMBER_TYPES
from fastexec.guards import records
from fastexec.guards.emit import GuardWriter
from fastexec.guards.sources import Call, Fixed, Source
from fastexec.progress import collecting_once, compiling
from fastexec.source import define

#: A number from outside becomes an input of the trace once this many entries hold different values for it.
VALUES_BEFORE_VARYING = 4

_HOT_FUNCTION = f"""\
def call(*args, **kwargs):
    if {torch_state.UNUSUAL_TEST}:
        return jitted.unusual(args, kwargs)
    result = jitted.table.look_up(args, kwargs)
    return result if result is not MISS else jitted.miss(args, kwargs)
"""


class Table:
    """The entries for one default device."""

    __slots__ = ("entries", "fallbacks", "look_up")

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.fallbacks: list[Entry] = []
        self.look_up: LookUp = in_turn([])

    def add(self, entry: Entry, native: Native = None) -> None:
        (self.entries if entry.report else self.fallbacks).append(entry)
        self.look_up = in_turn([make_look_up(each, native) for each in (self.entries, self.fallbacks) if each])

    def look_up_profiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return in_turn([entry.profiled for entry in (*self.entries, *self.fallbacks)])(args, kwargs)


class Jitted:
    def __init__(self, pipeline: Pipeline, stats: Stats, thunders_entry: Callable[..., Any]) -> None:
        self.pipeline, self.stats, self.options = pipeline, stats, pipeline.settings.options
        self.original: Callable[..., Any] = pipeline.data.fn
        self.name = getattr(self.original, "__qualname__", type(self.original).__qualname__)
        self.table = Table()
        self.tables: dict[torch.device | None, Table] = defaultdict(Table, {None: self.table})
        self._thunders_entry = thunders_entry
        self._is_native = pipeline.settings.executor.compiles and self.options.native
        self._size = 0
        #: Weakly, the function or module that users call, until it has been given the native hot function.
        self.front: Callable[[], Any] | None = None
        self._numbers_seen: dict[Source, set[Hashable]] = defaultdict(set)

    def hot_function(self) -> Callable[..., Any]:
        return define("call", _HOT_FUNCTION, {"jitted": self, "MISS": MISS, **torch_state.UNUSUAL_TEST_NAMES})

    @property
    def _slow_path(self) -> Callable[..., Any]:
        """Only Thunder can apply a transform to what we cannot trace."""
        return self._thunders_entry if self.pipeline.changes_meaning else self.original

    def unusual(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if interceptor := torch_state.interceptor():
            cause = Untraceable(f"it is called under {interceptor}", "jit a function that is called outside it")
            return self._fall_back(Failed(cause, None, False), args, kwargs)
        return self.miss(args, kwargs)

    def miss(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if core.is_tracing():  # inside a function that is on Thunder's own path
            return self.original(*args, **kwargs)
        device = torch_state.default_device()
        table, profiling = self.tables[device], torch_state.is_profiling()
        while True:
            size = self._size
            result = (table.look_up_profiled if profiling else table.look_up)(args, kwargs)
            if result is not MISS:
                return result
            if size >= self.options.recompile_limit:
                return self._fall_back(self._over_limit(), args, kwargs)
            with compiling(self.name):
                if size != self._size:  # another thread compiled meanwhile
                    continue
                guards, outcome = self._compile(table, device, args, kwargs)
            if isinstance(outcome, Failed):
                return self._after_failure(table, guards, outcome, args, kwargs)
            self.stats.first_calls += 1
            result = (outcome.profiled if profiling else outcome.function)(args, kwargs)
            if result is not MISS:
                return result
            self.stats.first_calls -= 1
            cause = Untraceable(f"what it reads keeps changing ({records.first_failure(guards, args, kwargs)[1]})")
            return self._fall_back(Failed(cause, None, False), args, kwargs)

    def _compile(
        self, table: Table, device: torch.device | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[records.Guard], Entry | Failed]:
        data, writer, reason = self.pipeline.data, new_writer(), self._why_missed(table, args, kwargs)
        log: list[Any] | None = [] if data.debug_options.record_interpreter_history else None
        function = _without_grad(self.original) if data.disable_torch_autograd_support else self.original
        language = self.pipeline.language
        with self._as_thunder_compiles():
            with self.pipeline.settings.stage("tracing"):
                guards, outcome = capture(
                    function,
                    args,
                    kwargs,
                    writer,
                    varies=self._varies,
                    default_device=device,
                    language=language,
                    log=log,
                )
            if not (isinstance(outcome, Failed) and isinstance(outcome.error, NeedsThunder)):
                self.stats.cache_misses += 1
                self.stats.miss_reasons.append(reason)
            if isinstance(outcome, Failed):
                return guards, outcome
            return self._add_traced(table, guards, outcome, writer, lambda source: source.fetch(args, kwargs), log)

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
        fetch: Callable[[Source], Any],
        log: list[Any] | None,
    ) -> tuple[list[records.Guard], Entry]:
        pipeline = self.pipeline
        with pipeline.settings.stage("building callables"):
            any_size = traced.fits_any_size and pipeline.can_serve_any_size(traced.trace)
            report, returns_result = pipeline.run(traced.trace, [fetch(each) for each in traced.inputs], any_size)
        if returns_result:
            traced = dataclasses.replace(traced, outputs=["result"], finish=["return result"])
        report.interpreter_log = log
        with pipeline.settings.stage("writing guards"):
            guards = self._completed(list(map(records.for_any_size, guards)) if any_size else guards)
            counters, is_native = self.stats.counters, self._is_native
            entry = traced_entry(guards, writer, fetch, traced, report, counters, self._slow_path, is_native)
            self._add(table, entry)
            if is_native and (front := self.front and self.front()) is not None:
                front.__call__, self.front = native_door(front.__call__, self.table, MISS), None
        return guards, entry

    def _completed(self, guards: list[records.Guard]) -> list[records.Guard]:
        pipeline = self.pipeline
        guards += [records.Length(Fixed(each, "the overrides"), len(each)) for each in pipeline.overrides]
        if pipeline.transforms:
            skips_sync = passes.get_skip_data_parallel_grad_sync
            guards.append(records.Is(Call(skips_sync, label="no_sync()"), skips_sync()))
        return guards

    def _add(self, table: Table, entry: Entry) -> None:
        if thunder_jit.caches(self.pipeline.data):
            for guard in entry.guards:
                if type(guard) is records.Equals and type(guard.expected) in NUMBER_TYPES:
                    self._numbers_seen[guard.source].add(records.exactly(guard.expected))
            table.add(entry, native_look_ups() if self._is_native else None)
            self._size += 1

    def _varies(self, source: Source) -> bool:
        symbolic = thunder_jit.is_symbolic(self.pipeline.data) and source.from_arguments
        return symbolic or len(self._numbers_seen.get(source, ())) >= VALUES_BEFORE_VARYING

    def _why_missed(self, table: Table, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Against the nearest of the latest entries. The arguments are not kept, so this cannot wait."""
        failures = [
            records.first_failure(entry.guards, args, kwargs) for entry in (table.fallbacks + table.entries)[-8:]
        ]
        return max(reversed(failures), key=lambda failure: failure[0])[1] if failures else "nothing was cached yet"

    def _over_limit(self) -> Failed:
        remedy = "keep what changes in a tensor of fixed shape, or raise fastexec_recompile_limit"
        latest = self.stats.miss_reasons[-1] if self.stats.miss_reasons else "unknown"
        cause = f"it reached the limit of {self.options.recompile_limit} compilations (the latest because {latest})"
        return Failed(Untraceable(cause, remedy), None, False)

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
        slow_path, counters = (self._thunders_entry, None) if is_thunders else (self._slow_path, self.stats.counters)
        with compiling(self.name), torch_state.without_function_modes():
            entry = fallback_entry(guards, lambda source: source.fetch(args, kwargs), counters, slow_path)
        result = MISS
        if failed.may_be_users_error and not is_thunders:
            result = slow_path(*args, **kwargs)  # a wrong call raises here, as in eager
        if not is_thunders:
            self._report(failed)
        with compiling(self.name):
            self._add(table, entry)
        return slow_path(*args, **kwargs) if result is MISS else result

    def _fall_back(self, failed: Failed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._report(failed)
        self.stats.counters.fallbacks += 1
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


def _definition_of(function: Any) -> tuple[str, int]:
    code = getattr(getattr(function, "forward", function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)


def _without_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def without_grad(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return function(*args, **kwargs)

    return without_grad
