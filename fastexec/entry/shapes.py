"""Runs a graph that fits any shape: by entries whose sizes are symbols, or failing that, by one for each shape."""

import functools
import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fastexec.artifact.schema import Artifact, Computation, SizeTest
from fastexec.codegen.packed import Program
from fastexec.compat import symbols
from fastexec.compat.thunder_import import after_thunder
from fastexec.compat.torch_state import interceptor, is_profiling, without_function_modes
from fastexec.entry.counters import Counters, Report
from fastexec.entry.entries import Entry, fallback_entry, traced_entry
from fastexec.entry.miss import MISS, Miss
from fastexec.entry.script_keys import ScriptKeys
from fastexec.entry.stored import StoredTraces
from fastexec.entry.table import Table
from fastexec.errors import FallbackError, Untraceable
from fastexec.frontend.script import Script, unindexed_device_type
from fastexec.graph.devices import has_programs
from fastexec.guards import records
from fastexec.guards.epilogue import Epilogue, Output
from fastexec.guards.sources import ARGS, Attribute, Fetch, Item, Source
from fastexec.progress import collecting_once
from fastexec.thunder.settings import Settings

if TYPE_CHECKING:
    from fastexec.compat.thunder_core import TraceCtx

logger = logging.getLogger("fastexec")

Varying = Mapping[int, Mapping[Any, Any]]

#: The most entries of a graph with symbols, and the most without.
MOST_ENTRIES = 16
MOST_COUNTERS = 1024
#: How often recording with symbols may fail, for a graph that it has worked for, before it is given up.
MOST_FAILURES = 4
#: Where sizes cannot be symbols: the calls of one shape that earn it a trace of its own.
CALLS_BEFORE_SPECIALISING = 16
#: A graph with one shape is recorded without waiting this often, as for each of several settings of torch.
_BUILDS_AT_ONCE = 4
_NO_KEYWORDS: dict[str, Any] = {}


def _recording() -> Any:
    return after_thunder("thunder.recording")


class Unrecorded:
    """Makes a graph's calls one by one, which is right for any inputs."""

    def __init__(self, graph: "Script | TraceCtx", counters: Counters) -> None:
        self._graph, self._counters, self.calls = graph, counters, 0
        self.report = Report(lambda: _recording().unrecorded(self.trace))

    @functools.cached_property
    def trace(self) -> "TraceCtx":
        return _recording().trace_of(self._graph)

    def __call__(self, *inputs: Any) -> Any:
        self.calls += 1
        self._counters.last_cell[0] = self.report
        return self.report.built.function(*inputs)


class ShapeCache:
    """The entries of one graph. Its caller vouches for all inputs but those in `varying`.

    If that also names the sizes that vary, as `SizedRecorder.add_input` takes them, these become symbols.
    The entries of a Script are kept on disk.
    """

    def __init__(self, graph: "Script | TraceCtx", settings: Settings, varying: Varying, at_once: bool) -> None:
        self.settings, self.table, self.counters = settings, Table(), Counters()
        self.unrecorded = Unrecorded(graph, self.counters)
        self.symbolic: list[Entry] = []
        self.specialised: dict[Entry, tuple[Any, ...]] = {}  # each with the signature of its inputs
        self.builds = 0
        #: Why sizes are not symbols, or no more entries with symbols are made.
        self.obstacle = "" if any(varying.values()) else "no size is known to vary"
        self._keys = ScriptKeys(graph, settings.executor) if isinstance(graph, Script) else None
        self.stored = self._keys and StoredTraces(settings, self.unrecorded, self._keys)
        self._open_device = unindexed_device_type(graph) if isinstance(graph, Script) else None
        self._varying, self._at_once = varying, at_once
        self._counters: dict[Hashable, int] = {}
        self._failures = self._evictions = 0

    def __call__(self, *inputs: Any) -> Any:
        additions = self.table.additions
        result = self.table.serve((), 0, is_profiling(), inputs, _NO_KEYWORDS)
        if type(result) is not Miss:
            return result
        if result is MISS and not interceptor() and self._add_entry(additions, inputs):
            result = self.table.serve((), 0, is_profiling(), inputs, _NO_KEYWORDS)
            if type(result) is not Miss:
                return result
        if result is not MISS:
            cause = "a call runs operation by operation, because a number in a tensor differs from the recorded one"
            self.settings.report_slow_path(cause, "keep sizes and branches independent of the values of tensors")
        return self.unrecorded(*inputs)

    @property
    def calls(self) -> int:
        return int(self.counters.served - self.counters.restarts + self.unrecorded.calls)

    def _add_entry(self, additions: int, inputs: tuple[Any, ...]) -> bool:
        """Returns whether the table has a new one."""
        varying = [inputs[at] for at in self._varying]
        if not self.obstacle and self._add_with_symbols(additions, varying, inputs):
            return True
        signature = _signature(varying)
        if not self._has_earned_entry(signature):
            return False
        with self.settings.stage("building callables"), collecting_once():
            if additions == self.table.additions:  # or another thread has added one meanwhile
                if len(self.specialised) >= MOST_ENTRIES:
                    self._evict()
                self.specialised[self._for_one_shape(inputs)] = signature
                self._counters.pop(signature, None)
        return True

    def _has_earned_entry(self, signature: Hashable) -> bool:
        if self._at_once and self.builds < _BUILDS_AT_ONCE and set(self.specialised.values()) <= {signature}:
            return True
        if len(self._counters) >= MOST_COUNTERS:
            self._counters.clear()
        self._counters[signature] = self._counters.get(signature, 0) + 1
        # Once the entries evict each other, ever more calls are asked for, or many shapes would be traced for ever.
        return bool(self._counters[signature] >= CALLS_BEFORE_SPECIALISING * 2**self._evictions)

    def _evict(self) -> None:
        least_used = min(self.specialised, key=lambda entry: entry.calls)
        del self.specialised[least_used]
        self.table.remove({least_used})
        self._evictions += 1

    def _add_with_symbols(self, additions: int, varying: Sequence[Any], inputs: tuple[Any, ...]) -> bool:
        with self.settings.stage("building callables"), collecting_once():
            if additions != self.table.additions:
                return True
            try:
                self._require_symbols(varying)
                # Sizes that were equal by chance cost an entry each, so the later ones assume nothing.
                shares = len(self.symbolic) < MOST_ENTRIES // 4
                self.symbolic.append(
                    self._entry(inputs, _sharing_symbols(self._varying, inputs) if shares else self._varying)
                )
                return True
            except (Warning, FallbackError):  # as the user has asked
                raise
            except Exception as error:
                logger.debug("not recorded with symbols", exc_info=True)
                failure = error
            # A call that is wrong for its own sizes says nothing about the others.
            self._failures += 1
            if not self.symbolic or self._failures >= MOST_FAILURES:
                cause = "a graph whose sizes vary runs operation by operation until they repeat"
                remedy = _remedy(failure, "pad the inputs to a few sizes")
                self.settings.report_slow_path(f"{cause}, because {_summary(failure)}", remedy)
                self.obstacle = _summary(failure)
            return False

    def _require_symbols(self, varying: Sequence[Any]) -> None:
        is_native = all(has_programs(each.device) for each in varying if isinstance(each, torch.Tensor))
        if not (is_native and self.settings.options.native and symbols.VARYING.met and self.settings.has_library):
            raise Untraceable("only native programs take sizes at run time")
        if len(self.symbolic) >= MOST_ENTRIES:
            raise Untraceable(f"it has {MOST_ENTRIES} programs for different kinds of sizes already")

    def _for_one_shape(self, inputs: tuple[Any, ...]) -> Entry:
        try:
            return self._entry(inputs, {})
        except (Warning, FallbackError):
            raise
        except Exception as error:  # the unrecorded graph will run right, or raise eager's error
            logger.debug("not specialised", exc_info=True)
            remedy = _remedy(error, "keep that part out of the compiled function")
            self.settings.report_slow_path(f"a graph runs operation by operation, because {_summary(error)}", remedy)
        fetch = Fetch(inputs, _NO_KEYWORDS)
        with without_function_modes():
            count = self.counters.new_fallback_cell()
            entry = fallback_entry(self._guards(inputs, None), (), fetch, count, self.unrecorded)
            self.table.add(entry, fetch)
        return entry

    def _entry(self, inputs: tuple[Any, ...], symbolic: Varying) -> Entry:
        """Add the entry for inputs like these, with symbols for the sizes in `symbolic`."""
        self.builds += 1
        fetch = Fetch(inputs, _NO_KEYWORDS)
        if self._keys:
            self._keys.symbolic = [at for at, sizes in symbolic.items() if sizes]
        if restored := self.stored and self.stored.restore(self.table, (), fetch, self.counters):
            entry = restored.entry
        else:
            entry = self._recorded_entry(inputs, symbolic, fetch)
            if self.stored:
                self.stored.keep(entry, fetch)
        self.table.add(entry, fetch)
        return entry

    def _recorded_entry(self, inputs: tuple[Any, ...], symbolic: Varying, fetch: Fetch) -> Entry:
        with self.settings.stage("importing"):
            recording, shortening = _recording(), after_thunder("entry.shortening")
        built, positions, size_test = recording.record(self.unrecorded.trace, inputs, symbolic, self.settings)
        computation = Computation(built.function, list(map(_source_at, positions)), returns_one=True)
        with without_function_modes():
            guards, operations = self._guards(inputs, size_test), len(built.traces[0].bound_symbols)
            whole = Artifact(guards, computation, Epilogue((), Output(0)), operations=operations)
            artifacts = shortening.shortened(whole, built), shortening.with_profiler(whole, built)
            count, report = self.counters.new_cell(True), Report(lambda: built)
            return traced_entry(*artifacts, fetch, report, count, self.counters, self.unrecorded)

    def _guards(self, inputs: Sequence[Any], size_test: Program | None) -> list[records.Guard]:
        """Dynamo does not guard switches such as `sdpa_kernel`, so torch's state is among them."""
        state: list[records.Guard] = [records.StateIs(records.STATE, records.GlobalState.current())]
        state += [records.on_current_device(self._open_device)] if self._open_device else []
        if size_test:
            return [records.Is(SizeTest(size_test, *map(_source_at, self._varying)), ()), *state]
        return [*(_guard_on(_source_at(at), inputs[at], inputs) for at in self._varying), *state]


def _source_at(position: Any) -> Source:
    """The position of a part of a wrapper is a pair: the wrapper's, and the path of the attribute."""
    if type(position) is int:
        return Item(ARGS, position)
    return functools.reduce(Attribute, position[1].split("."), _source_at(position[0]))


def _guard_on(source: Source, value: Any, inputs: Sequence[Any]) -> records.Guard:
    if not isinstance(value, torch.Tensor):
        return records.Equals(source, value)
    first = _source_at(next(at for at, each in enumerate(inputs) if each is value))
    return records.TensorIs(source, records.TensorFacts.of(value)) if first == source else records.Same(source, first)


def _signature(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([records.TensorFacts.of(each) if isinstance(each, torch.Tensor) else repr(each) for each in inputs])


def _sharing_symbols(varying: Varying, inputs: Sequence[Any]) -> Varying:
    """Sizes that are equal now and have the same place in their tensors, as in the layers of a cache, share a key."""
    shared: dict[Any, Any] = {}
    for at, keys in varying.items():
        if isinstance(tensor := inputs[at], torch.Tensor):
            for place, key in keys.items():
                shared.setdefault(key, (tensor.ndim, place))  # a key has a symbol for each of its values
    return {at: {place: shared.get(key, key) for place, key in keys.items()} for at, keys in varying.items()}


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _remedy(error: Exception, otherwise: str) -> str:
    """The default remedy of an Untraceable is about fastexec.jit."""
    return error.remedy if isinstance(error, Untraceable) and error.remedy != Untraceable("").remedy else otherwise
