"""Runs a trace that fits any shape: as programs whose sizes are symbols, or failing that, as one for each shape."""

import logging
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.codegen.cheapen import cheapen
from fastexec.codegen.lean import write_function
from fastexec.codegen.program import program_of
from fastexec.compat import symbols
from fastexec.compat import thunder_core as core
from fastexec.compat.torch_state import interceptor, is_profiling, without_function_modes
from fastexec.errors import Untraceable
from fastexec.frontend.fx import specialise
from fastexec.graph.calls import facts_of
from fastexec.graph.nodes import Graph
from fastexec.progress import collecting_once
from fastexec.state import Modes
from fastexec.thunder.build import Built, build
from fastexec.thunder.settings import Settings

logger = logging.getLogger("fastexec")

MOST_VARIANTS = 16
MOST_COUNTERS = 1024
#: Where sizes cannot be symbols, as in training: the calls of one shape that earn it a trace of its own.
CALLS_BEFORE_SPECIALISING = 16


def admission_test(admission: Graph) -> Callable[..., Any]:
    """A native test of the inputs of `admission`. It returns None unless they have its layouts and meet its conditions."""
    return program_of(admission, exact=True, disk_cache=False).bind(lambda reason, inputs: None, single=False)[0]


@dataclass
class Variant:
    built: Built
    take: Callable[[Sequence[Any]], Any] | None = None  # the inputs that it needs, if not all
    admits: Callable[..., Any] | None = None  # for one whose sizes are symbols
    calls: int = 0


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda inputs: [inputs[at] for at in positions]


def _signature(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        [
            (each.shape, each.stride(), each.dtype, each.device, each.requires_grad)
            if isinstance(each, torch.Tensor)
            else (type(each), repr(each))
            for each in inputs
        ]
    )


class ShapeCache:
    """`varying` has the inputs that can differ between calls, by position; the caller vouches for the rest.

    If it also names the sizes that vary, as `SizedRecorder.add_input` takes them, these become symbols.
    """

    def __init__(
        self, generic: core.TraceCtx, settings: Settings, varying: Mapping[int, Mapping[Any, Any]], at_once: bool
    ) -> None:
        self.generic = Variant(Built(self._run_generic, [generic]))
        self.settings, self.last = settings, self.generic.built
        self.symbolic: list[Variant] = []
        self.specialised: dict[Hashable, Variant] = {}
        self.builds = self.evicted_calls = 0
        #: Why sizes are not symbols, or no more variants with symbols are made.
        self.obstacle = "" if any(varying.values()) else "no size is known to vary"
        self._varying, self._pick, self._at_once = varying, _picker(list(varying)), at_once
        self._counters: dict[Hashable, int] = {}

    def __call__(self, *inputs: Any) -> Any:
        varying = self._pick(inputs)
        for variant in self.symbolic:
            if variant.admits(*varying) is not None:  # type: ignore[misc]
                break
        else:
            variant = self.specialised.get(_signature(varying)) or self._miss(varying, inputs)
        variant.calls += 1
        built = self.last = variant.built
        function = built.profiled if is_profiling() else built.function
        return function(*inputs) if variant.take is None else function(*variant.take(inputs))

    @property
    def variants(self) -> list[Variant]:
        return [*self.symbolic, *self.specialised.values(), *[self.generic] * bool(self.generic.calls)]

    @property
    def calls(self) -> int:
        return self.evicted_calls + sum(each.calls for each in self.variants)

    def _run_generic(self, *inputs: Any) -> Any:
        """Most graphs never need this function, so it is written on its first call."""
        built = self.generic.built
        trace = built.traces[0]
        built.function = write_function(core.with_body(trace, map(cheapen, core.body_of(trace)), "fastexec"), None)
        return built.function(*inputs)

    def _miss(self, varying: Sequence[Any], inputs: Sequence[Any]) -> Variant:
        if interceptor():
            return self.generic
        if not self.obstacle and (variant := self._with_symbols(varying, inputs)):
            return variant
        if len(self._counters) >= MOST_COUNTERS:
            self._counters.clear()
        key = _signature(varying)
        self._counters[key] = self._counters.get(key, 0) + 1
        if self._counters[key] < CALLS_BEFORE_SPECIALISING and not (self._at_once and not self.specialised):
            return self.generic
        with self.settings.stage("building callables"), collecting_once():
            if key not in self.specialised:
                if len(self.specialised) >= MOST_VARIANTS:
                    least_used = min(self.specialised, key=lambda each: self.specialised[each].calls)
                    self.evicted_calls += self.specialised.pop(least_used).calls
                self.specialised[key] = self._for_one_shape(inputs)
                self._counters.pop(key, None)
            return self.specialised[key]

    def _with_symbols(self, varying: Sequence[Any], inputs: Sequence[Any]) -> Variant | None:
        with self.settings.stage("building callables"), collecting_once():
            try:
                self._require_symbols(varying)
                variant = self._build(inputs, self._varying)
            except Warning:  # one that the user made an error
                raise
            except Exception as error:
                logger.debug("not recorded with symbols", exc_info=True)
                failure = _summary(error)
            else:
                self.symbolic = [*self.symbolic, variant]
                return variant
            # A call that is wrong for its own sizes says nothing about the others.
            if not self.symbolic or len(self.symbolic) >= MOST_VARIANTS:
                self.obstacle = failure
                cause = f"a graph whose sizes vary runs operation by operation until they repeat, because {failure}"
                self.settings.report_slow_path(cause, "pad the inputs to a few sizes")
            return None

    def _require_symbols(self, varying: Sequence[Any]) -> None:
        on_cpu = all(each.is_cpu for each in varying if isinstance(each, torch.Tensor))
        if not (on_cpu and self.settings.options.native and symbols.VARYING.met and self.settings.has_library):
            raise Untraceable("only native programs, which are for the CPU, take sizes at run time")
        if len(self.symbolic) >= MOST_VARIANTS:
            raise Untraceable(f"it has {MOST_VARIANTS} programs for different kinds of sizes already")

    def _for_one_shape(self, inputs: Sequence[Any]) -> Variant:
        try:
            return self._build(inputs, {})
        except Warning:
            raise
        except Exception as error:  # the generic callable will run right, or raise eager's error
            logger.debug("not specialised", exc_info=True)
            generic = self.generic.built
            note = f"runs operation by operation, because {_summary(error)}"
            return Variant(Built(lambda *inputs: generic.function(*inputs), generic.traces, note=note))

    def _build(self, inputs: Sequence[Any], varying: Mapping[int, Mapping[Any, Any]]) -> Variant:
        generic = self.generic.built.traces[0]
        self.builds += 1
        with self.settings.stage("tracing"):
            trace, positions, recorder = specialise(generic, inputs, varying)
        if varying and any(facts_of(bsym).uses_grad for bsym in core.body_of(trace)):
            raise Untraceable("a backward pass is recorded for fixed sizes")
        with without_function_modes():
            admits = admission_test(recorder.admission()) if varying else None
            built = build(trace, Modes.current(), self.settings)
        built.traces.insert(0, generic)
        return Variant(built, None if len(positions) == len(inputs) else _picker(positions), admits)


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
