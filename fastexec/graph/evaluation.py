"""Runs an unfinished trace on copies of the real inputs, to learn which way a branch goes."""

import types
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from fastexec.compat import thunder_core as core
from fastexec.compat import torch_tensors
from fastexec.errors import Untraceable
from fastexec.graph.branches import buffer_of, generators_of, is_check, written_by
from fastexec.graph.calls import facts_of, leaves, map_leaves
from fastexec.graph.scalars import example_of
from fastexec.state import Modes, entered

#: Larger inputs are copied only once the trace writes to them, which starts the evaluation again.
_COPIED_ANYWAY = 1 << 20


class FailsOnData(Untraceable):
    """The real inputs make a recorded call raise."""


class Evaluation:
    """Each question runs only the calls that were recorded since the last."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._copies: dict[int, torch.UntypedStorage] = {}
        self._borrowed: set[int] = set()
        self._states: dict[int, torch.Tensor] = {}  # of the generators, as the trace has left them
        self._done = 0

    def value_of(
        self, proxy: core.Proxy, inputs: Sequence[tuple[core.Proxy, Any]], body: Sequence[core.BoundSymbol]
    ) -> Any:
        with torch_tensors.DisableTorchFunction(), warnings.catch_warnings(action="ignore"):
            self._take(inputs, body)
            calls, self._done = [bsym for bsym in body[self._done :] if not is_check(bsym)], len(body)
            generators = [(each, each.get_state()) for each in generators_of(calls)]
            try:
                for generator, state in generators:
                    generator.set_state(self._states.get(id(generator), state))
                for bsym in calls:
                    self._run(bsym)
            except Exception as error:  # whatever it is, eager is left to raise it
                raise FailsOnData(f"a call raises before a branch ({type(error).__name__}: {error!s:.200})") from None
            finally:
                for generator, state in generators:
                    self._states[id(generator)] = generator.get_state()
                    generator.set_state(state)
        return self._values[proxy.name]

    def _take(self, inputs: Sequence[tuple[core.Proxy, Any]], body: Sequence[core.BoundSymbol]) -> None:
        buffers = written_by(body)
        written = {torch_tensors.storage_id(value) for proxy, value in inputs if buffer_of(proxy) in buffers}
        if written & self._borrowed:
            self._values, self._copies, self._borrowed, self._states, self._done = {}, {}, set(), {}, 0
        for proxy, value in inputs:
            if proxy.name not in self._values:
                is_tensor = isinstance(value, torch.Tensor)
                self._values[proxy.name] = self._twin(value, proxy, written) if is_tensor else example_of(value)

    def _twin(self, real: torch.Tensor, proxy: core.Proxy, written: set[int]) -> torch.Tensor:
        key, storage = torch_tensors.storage_id(real), real.untyped_storage()
        with torch.inference_mode(real.is_inference()):
            if key not in written and storage.nbytes() > _COPIED_ANYWAY:
                self._borrowed.add(key)
            elif key not in self._copies:
                self._copies[key] = storage.clone()
            twin = real.new_empty(0).set_(
                self._copies.get(key, storage), real.storage_offset(), real.shape, real.stride()
            )
            torch_tensors.with_lazy_bits(twin, real.is_conj(), real.is_neg())
            return twin.requires_grad_(proxy.requires_grad)

    def _run(self, bsym: core.BoundSymbol) -> None:
        def real(each: Any) -> Any:
            return self._values[each.name] if isinstance(each, core.Proxy) else each

        function, modes = bsym.sym.function, facts_of(bsym).modes or Modes.current()
        args, kwargs = map_leaves(real, (bsym.args, bsym.kwargs))
        with torch.inference_mode(modes.inference), entered(modes):
            is_property = isinstance(function, types.GetSetDescriptorType)
            result = function.__get__(*args) if is_property else function(*args, **kwargs)
        for output, value in zip(leaves(bsym.output), leaves(result), strict=False):
            if isinstance(output, core.Proxy):
                self._values[output.name] = value
