"""Runs a trace that fits any shape, and specialises it for the shapes that come often."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.codegen.cheapen import cheapen
from fastexec.codegen.lean import write_function
from fastexec.compat import thunder_core as core
from fastexec.compat.torch_state import interceptor, is_profiling, without_function_modes
from fastexec.frontend.fx import specialise
from fastexec.progress import collecting_once
from fastexec.state import Modes
from fastexec.thunder.build import Built, build
from fastexec.thunder.settings import Settings

logger = logging.getLogger("fastexec")

MOST_SPECIALISATIONS = 16
MOST_COUNTERS = 1024
#: Calls of one shape that earn the first specialisation. Each one doubles the price of the next.
FIRST_PRICE = 16


@dataclass
class Specialised:
    built: Built
    positions: list[int] | None  # of the inputs that it takes, if not all
    calls: int = 0


def signature(inputs: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        [
            (each.shape, each.stride(), each.dtype, each.device, each.requires_grad)
            if isinstance(each, torch.Tensor)
            else (type(each), repr(each))
            for each in inputs
        ]
    )


class ShapeCache:
    """`varying` are the positions of the inputs that can differ between calls; the caller vouches for the rest."""

    def __init__(self, generic: core.TraceCtx, settings: Settings, varying: Sequence[int], at_once: bool) -> None:
        cheap = core.with_body(generic, map(cheapen, core.body_of(generic)), "fastexec")
        self.generic = Built(write_function(cheap, None), [generic])
        self.settings, self.specialised = settings, dict[Hashable, Specialised]()
        self.last = self.generic
        self.calls = self.generic_calls = self.builds = 0
        self._varying, self._price = varying, 1 if at_once else FIRST_PRICE
        self._counters: dict[Hashable, int] = {}

    def __call__(self, *inputs: Any) -> Any:
        key = signature([inputs[position] for position in self._varying]) if self._varying else None
        found = self.specialised.get(key) or self._count(key, inputs)
        self.calls += 1
        if found is None:
            self.generic_calls += 1
            self.last = self.generic
            return self.generic.function(*inputs)
        found.calls += 1
        built = self.last = found.built
        function = built.profiled if is_profiling() else built.function
        return function(*inputs) if found.positions is None else function(*[inputs[at] for at in found.positions])

    def _count(self, key: Hashable, inputs: Sequence[Any]) -> Specialised | None:
        if len(self._counters) >= MOST_COUNTERS:
            self._counters.clear()
        count = self._counters[key] = self._counters.get(key, 0) + 1
        if count < self._price or interceptor():
            return None
        with self.settings.stage("building callables"), collecting_once():
            if key not in self.specialised:
                if len(self.specialised) >= MOST_SPECIALISATIONS:
                    del self.specialised[min(self.specialised, key=lambda each: self.specialised[each].calls)]
                self.specialised[key] = self._specialise(inputs)
                self._counters.pop(key, None)
                self._price = max(2 * self._price, FIRST_PRICE)
                self.builds += 1
            return self.specialised[key]

    def _specialise(self, inputs: Sequence[Any]) -> Specialised:
        generic = self.generic.traces[0]
        try:
            with self.settings.stage("tracing"):
                trace, positions = specialise(generic, inputs)
        except Exception as error:  # the generic callable will run right, or raise eager's error
            logger.debug("not specialised", exc_info=True)
            note = f"runs operation by operation, because {str(error).partition(chr(10))[0]}"
            return Specialised(Built(self.generic.function, [generic], note=note), None)
        with without_function_modes():
            built = build(trace, Modes.current(), self.settings)
        built.traces.insert(0, generic)
        return Specialised(built, None if len(positions) == len(inputs) else positions)

    def builds_in_use(self) -> list[Built]:
        return [each.built for each in self.specialised.values()] + [self.generic] * bool(self.generic_calls)
