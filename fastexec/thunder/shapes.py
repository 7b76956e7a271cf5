"""Runs a trace that fits any shape: as programs whose sizes are symbols, or failing that, as one for each shape."""

import functools
import logging
import operator
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fastexec.codegen.packed import Program
from fastexec.compat import symbols, torch_state
from fastexec.compat.thunder_import import after_thunder
from fastexec.compat.torch_state import interceptor, is_profiling
from fastexec.errors import FallbackError, Mismatch, Untraceable
from fastexec.frontend.script import Script, unindexed_device_type
from fastexec.graph.devices import current_index, has_programs
from fastexec.progress import collecting_once
from fastexec.state import Modes
from fastexec.thunder.settings import Settings
from fastexec.thunder.stored import DiskEntries, Stored, picker

if TYPE_CHECKING:
    from fastexec.compat.thunder_core import TraceCtx
    from fastexec.graph.nodes import Graph
    from fastexec.thunder.build import Built

logger = logging.getLogger("fastexec")

Varying = Mapping[int, Mapping[Any, Any]]

MOST_VARIANTS = 16
MOST_COUNTERS = 1024
#: How often recording with symbols may fail, for a graph that it has worked for, before it is given up.
MOST_FAILURES = 4
#: Where sizes cannot be symbols, as on a GPU: the calls of one shape that earn it a trace of its own.
CALLS_BEFORE_SPECIALISING = 16
#: The calls whose operators depend on switches such as `sdpa_kernel`, which Dynamo does not guard.
_CHOOSES_BACKEND = re.compile("attention|conv|lstm|rnn|gru|transformer")


def _recording() -> Any:
    return after_thunder("thunder.recording")


def size_test(size_conditions: "Graph") -> Callable[..., Any]:
    """A native test, which returns None unless its inputs have the layouts of `size_conditions` and meet them."""
    return _test_by(_recording().size_test_program(size_conditions))


def _test_by(size_conditions: Program) -> Callable[..., Any]:
    return size_conditions.bind(lambda reason, inputs: None, single=False)[0]


class Variant:
    """What `make` builds. One from disk has its `function` without that, which then only describes it."""

    def __init__(self, make: "Callable[[], Built]", take: Any = None, size_conditions: Program | None = None) -> None:
        self._make, self.calls = make, 0
        self.take: Callable[[Sequence[Any]], Any] | None = take  # the inputs that it needs, if not all
        self.admits = _test_by(size_conditions) if size_conditions else None  # for one whose sizes are symbols
        self.backends: tuple[Any, ...] = ()  # as they were when it was recorded

    @functools.cached_property
    def built(self) -> "Built":
        return self._make()

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return self.built.function


def _taker(positions: Sequence[Any], count: int) -> Callable[[Sequence[Any]], Any] | None:
    if all(type(at) is int for at in positions):
        return None if len(positions) == count else picker(positions)
    getters = [(at, None) if type(at) is int else (at[0], operator.attrgetter(at[1])) for at in positions]
    return lambda inputs: [inputs[at] if get is None else get(inputs[at]) for at, get in getters]


def _signature(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        [
            (each.shape, each.stride(), each.dtype, each.device, each.requires_grad, each.is_conj(), each.is_neg())
            if isinstance(each, torch.Tensor)
            else (type(each), repr(each))
            for each in inputs
        ]
    )


def _with_current_index(state: Callable[[], tuple[Any, ...]], device_type: str) -> tuple[Any, ...]:
    return *state(), current_index(device_type)


def _sharing_symbols(varying: Varying, inputs: Sequence[Any]) -> Varying:
    """Sizes that are equal now and have the same place in their tensors, as in the layers of a cache, share a key."""
    shared: dict[Any, Any] = {}
    for at, keys in varying.items():
        if isinstance(tensor := inputs[at], torch.Tensor):
            for place, key in keys.items():
                shared.setdefault(key, (tensor.ndim, place))  # a key has a symbol for each of its values
    return {at: {place: shared.get(key, key) for place, key in keys.items()} for at, keys in varying.items()}


class ShapeCache:
    """`varying` has the inputs that can differ between calls, by position; the caller vouches for the rest.

    If it also names the sizes that vary, as `SizedRecorder.add_input` takes them, these become symbols.
    What is built for a Script is kept on disk.
    """

    def __init__(self, graph: "Script | TraceCtx", settings: Settings, varying: Varying, at_once: bool) -> None:
        self._graph, self.settings = graph, settings
        self.last = self.generic = Variant(lambda: _recording().unrecorded(self._trace))
        self.symbolic: list[Variant] = []
        self.specialised: dict[tuple[Any, Any], Variant] = {}  # by the inputs' signature and torch's settings
        self.builds = self.evicted_calls = 0
        #: Why sizes are not symbols, or no more variants with symbols are made.
        self.obstacle = "" if any(varying.values()) else "no size is known to vary"
        self._varying, self._pick, self._at_once = varying, picker(list(varying)), at_once
        self._counters: dict[Hashable, int] = {}
        if isinstance(graph, Script):
            names = [getattr(function, "__name__", type(function).__name__) for function, *_ in graph.calls]
        else:
            names = [bsym.sym.name for bsym in graph.bound_symbols]
        chooses = any(map(_CHOOSES_BACKEND.search, names))
        self._backends: Callable[[], tuple[Any, ...]] = torch_state.values_of_settings if chooses else tuple
        # What a device without an index means is fixed when a graph is recorded.
        self._open_device = unindexed_device_type(graph) if isinstance(graph, Script) else None
        if self._open_device:
            self._backends = functools.partial(_with_current_index, self._backends, self._open_device)
        self._failures = self._evictions = 0

    def __call__(self, *inputs: Any) -> Any:
        varying, backends = self._pick(inputs), self._backends()
        for variant in self.symbolic:
            if variant.backends == backends and variant.admits(*varying) is not None:  # type: ignore[misc]
                break
        else:
            variant = self.specialised.get((_signature(varying), backends)) or self._miss(varying, inputs)
        variant.calls += 1
        self.last = variant
        function = variant.built.profiled if is_profiling() else variant.function
        try:
            return function(*inputs) if variant.take is None else function(*variant.take(inputs))
        except Mismatch:
            cause = "a call runs operation by operation, because a number in a tensor differs from the recorded one"
        self.settings.report_slow_path(cause, "keep sizes and branches independent of the values of tensors")
        return self.generic.function(*inputs)

    @property
    def variants(self) -> list[Variant]:
        generic = [self.generic] if self.generic.calls else []
        return [*self.symbolic, *self.specialised.values(), *generic]

    @property
    def calls(self) -> int:
        return self.evicted_calls + sum(each.calls for each in self.variants)

    @functools.cached_property
    def _trace(self) -> "TraceCtx":
        return _recording().trace_of(self._graph)

    def _miss(self, varying: Sequence[Any], inputs: Sequence[Any]) -> Variant:
        if interceptor():
            return self.generic
        if not self.obstacle and (variant := self._with_symbols(varying, inputs)):
            return variant
        if len(self._counters) >= MOST_COUNTERS:
            self._counters.clear()
        key = _signature(varying), self._backends()
        self._counters[key] = self._counters.get(key, 0) + 1
        # Once the traces evict each other, ever more calls are asked for, or many shapes would be traced for ever.
        is_earned = self._counters[key] >= CALLS_BEFORE_SPECIALISING * 2**self._evictions
        if not is_earned and not (self._at_once and not self.specialised):
            return self.generic
        with self.settings.stage("building callables"), collecting_once():
            if key not in self.specialised:
                if len(self.specialised) >= MOST_VARIANTS:
                    least_used = min(self.specialised, key=lambda each: self.specialised[each].calls)
                    self.evicted_calls += self.specialised.pop(least_used).calls
                    self._evictions += 1
                self.specialised[key] = self._for_one_shape(inputs)
                self._counters.pop(key, None)
            return self.specialised[key]

    def _with_symbols(self, varying: Sequence[Any], inputs: Sequence[Any]) -> Variant | None:
        with self.settings.stage("building callables"), collecting_once():
            for variant in self.symbolic:  # another thread may have made it
                if variant.backends == self._backends() and variant.admits(*varying) is not None:  # type: ignore[misc]
                    return variant
            try:
                self._require_symbols(varying)
                # Sizes that were equal by chance cost a variant each, so the later ones assume nothing.
                shares = len(self.symbolic) < MOST_VARIANTS // 4
                variant = self._variant(inputs, _sharing_symbols(self._varying, inputs) if shares else self._varying)
            except (Warning, FallbackError):  # as the user has asked
                raise
            except Exception as error:
                logger.debug("not recorded with symbols", exc_info=True)
                failure = error
            else:
                variant.backends = self._backends()
                self.symbolic = [*self.symbolic, variant]
                return variant
            # A call that is wrong for its own sizes says nothing about the others.
            self._failures += 1
            if not self.symbolic or self._failures >= MOST_FAILURES:
                cause = "a graph whose sizes vary runs operation by operation until they repeat"
                remedy = _remedy(failure, "pad the inputs to a few sizes")
                self.settings.report_slow_path(f"{cause}, because {_summary(failure)}", remedy)
                self.obstacle = _summary(failure)
            return None

    def _require_symbols(self, varying: Sequence[Any]) -> None:
        is_native = all(has_programs(each.device) for each in varying if isinstance(each, torch.Tensor))
        if not (is_native and self.settings.options.native and symbols.VARYING.met and self.settings.has_library):
            raise Untraceable("only native programs take sizes at run time")
        if len(self.symbolic) >= MOST_VARIANTS:
            raise Untraceable(f"it has {MOST_VARIANTS} programs for different kinds of sizes already")

    def _for_one_shape(self, inputs: Sequence[Any]) -> Variant:
        try:
            return self._variant(inputs, {})
        except (Warning, FallbackError):
            raise
        except Exception as error:  # the generic callable will run right, or raise eager's error
            logger.debug("not specialised", exc_info=True)
            remedy = _remedy(error, "keep that part out of the compiled function")
            self.settings.report_slow_path(f"a graph runs operation by operation, because {_summary(error)}", remedy)
            return Variant(lambda: self.generic.built)

    def _variant(self, inputs: Sequence[Any], varying: Varying) -> Variant:
        self.builds += 1
        settings, on_disk = self.settings, None
        is_stored = settings.options.disk_cache and settings.options.native and not self._open_device
        if isinstance(self._graph, Script) and is_stored and settings.has_library:
            with settings.stage("reading the disk cache"):
                on_disk = DiskEntries(self._graph, inputs, varying, exact=not settings.executor.compiles)
                for variant in map(self._restored, on_disk.entries(MOST_VARIANTS)):
                    if variant.admits is None or variant.admits(*self._pick(inputs)) is not None:
                        return variant
        with settings.stage("importing"):
            recording = _recording()
        built, positions, size_conditions = recording.record(self._trace, inputs, varying, settings, on_disk)
        return Variant(lambda: built, _taker(positions, len(inputs)), size_conditions)

    def _restored(self, stored: Stored) -> Variant:
        modes = Modes.current()
        function = stored.function(lambda reason, inputs: _recording().declined(variant.built, reason, inputs))
        variant: Variant = Variant(
            lambda: _recording().restored(self._trace, stored, function, modes, self.settings),
            None,
            stored.size_conditions,
        )
        variant.function = function
        return variant


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _remedy(error: Exception, otherwise: str) -> str:
    """The default remedy of an Untraceable is about fastexec.jit."""
    return error.remedy if isinstance(error, Untraceable) and error.remedy != Untraceable("").remedy else otherwise
