"""Tensors of a trace whose fakes are made only if something needs them.

Making a fake costs most of a recorded call, above all with symbols for sizes. The result of a repeated call is, as a
rule, only passed to another repeated call, and so needs none. A *placeholder* has the right sizes and dtype but no
memory of its own. It becomes the real fake in place, so whoever holds it notices nothing.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.compat import symbols, thunder_proxies, torch_func, torch_tensors
from fastexec.compat import thunder_core as core
from fastexec.graph.calls import layout_of, map_leaves, set_layout
from fastexec.graph.draft import Scratch
from fastexec.graph.sizes import SizedRecorder
from fastexec.graph.values import Buffer, Value


@dataclass(slots=True)
class Pending:
    """What the fake of a placeholder is to be."""

    placeholder: torch.Tensor
    layout: Value
    is_inference: bool
    requires_grad: bool = False  # only an input may
    base: torch.Tensor | None = None  # what it is a view of
    is_view: bool = False  # also without a base, if it is one of a tensor that nothing else can reach
    grad_mode: bool = False  # in which that view was taken


class PlaceholderRecorder(SizedRecorder):
    """A recorder in which a fake may be a placeholder, until `stand_in` is asked for it."""

    def __init__(self, default_device: torch.device | None = None) -> None:
        super().__init__(default_device)
        self.pending: dict[int, Pending] = {}
        self.allows_placeholders = True
        self._pending_views: list[torch.Tensor] = []
        self._first_inputs: dict[Hashable, tuple[torch.Tensor, core.Proxy]] = {}
        self.memory.before_use = self._make_fake

    def stand_in(self, value: Any) -> Any:
        fake = super().stand_in(value)
        self._make_fake(fake)
        return fake

    def peek(self, value: Any) -> Any:
        """As `stand_in`, but it may be a placeholder."""
        return super().stand_in(value)

    def proxy(self, value: Any) -> Any:
        return self._proxies.get(id(self.peek(value)), value)

    @contextlib.contextmanager
    def scratch(self, will_be_kept: bool = False) -> Iterator[Scratch]:
        with self.with_real_fakes(), super().scratch(will_be_kept) as scratch:
            yield scratch

    @contextlib.contextmanager
    def with_real_fakes(self) -> Iterator[None]:
        """For code that runs on fakes unseen by the recorder, and may have reached any. It gets no placeholder."""
        for pending in list(self.pending.values()):
            self._make_fake(pending.placeholder)
        allowed, self.allows_placeholders = self.allows_placeholders, False
        try:
            yield
        finally:
            self.allows_placeholders = allowed

    def new_placeholder(self, pattern: torch.Tensor, proxy: core.Proxy, **traits: Any) -> torch.Tensor:
        """`pattern` is from `torch_tensors.pattern_of`, and `traits` are those of a Pending."""
        layout = layout_of(proxy)
        placeholder = torch_tensors.fake_of_pattern(self.fake_mode, pattern, layout.device)
        self.pending[id(placeholder)] = pending = Pending(placeholder, layout, **traits)
        if pending.base is not None:
            self._pending_views.append(placeholder)
        self.alias(placeholder, proxy)
        return placeholder

    def make_fakes_of_views(self) -> None:
        """Before a tensor may come to need a gradient, which its views would have to know."""
        while self._pending_views:
            self._make_fake(self._pending_views.pop())

    def holder_of_version(self, fake: torch.Tensor) -> torch.Tensor | None:
        """The real fake that counts the writes to this one. None if nothing can have looked at that count yet."""
        while (pending := self.pending.get(id(fake))) and pending.base is not None:
            fake = self.peek(pending.base)
        return self.stand_in(fake) if pending is None or id(fake) in self._originals else None

    def base_of(self, fake: torch.Tensor) -> torch.Tensor | None:
        """As `torch_tensors.base_of`, but it makes no fake. None stands for a base that has no object yet."""
        while (pending := self.pending.get(id(fake))) and pending.base is not None:
            fake = self.peek(pending.base)
        if pending is None:
            return torch_tensors.base_of(fake)
        return None if pending.is_view else fake

    def _make_fake(self, fake: Any) -> None:
        if (pending := self.pending.pop(id(fake), None)) is None:
            return
        layout, base = pending.layout, self.stand_in(pending.base)
        window = layout.sizes, layout.strides, layout.offset
        sizes, strides, offset = map_leaves(functools.partial(symbols.size_from, self.fake_mode), window)
        with (
            torch_tensors.DisableTorchFunction(),
            torch_func.without_dispatch_modes(),
            torch_func.outside_transforms(),
            torch.inference_mode(pending.is_inference),
            torch.set_grad_enabled(pending.grad_mode),
            self.fake_mode,
        ):
            if base is not None:
                torch_tensors.become(fake, base.as_strided(sizes, strides, offset))
                return
            real = torch.empty_strided(sizes, strides, dtype=layout.dtype, device=layout.device)
            if pending.is_view:
                real = real.as_strided(sizes, strides)
            torch_tensors.become(fake, real.requires_grad_(pending.requires_grad))
            self.memory.place(fake, layout.buffer)

    def _new_input(self, tensor: torch.Tensor, name: str) -> tuple[torch.Tensor, core.Proxy]:
        """Most of a model's weights are like an earlier one."""
        with torch_tensors.DisableTorchFunction():
            key = _key_of_input(tensor, self._varying) if self.allows_placeholders else None
            if key not in self._first_inputs:
                fake, proxy = super()._new_input(tensor, name)
                if key is not None:
                    self._first_inputs[key] = torch_tensors.pattern_of(fake), proxy
                return fake, proxy
            traits = {"is_inference": tensor.is_inference(), "requires_grad": tensor.requires_grad}
        pattern, first = self._first_inputs[key]
        proxy, layout = thunder_proxies.twin_of(self.trace, first, name), layout_of(first)
        set_layout(proxy, layout.on(Buffer(layout.buffer.nbytes, layout.buffer.device)))
        core.set_requires_grad(proxy, traits["requires_grad"])
        return self._link(tensor, self.new_placeholder(pattern, proxy, **traits)), proxy


def _key_of_input(tensor: torch.Tensor, varying: Mapping[Hashable, Hashable]) -> Hashable | None:
    """All that its fake depends on. None if that is more than a layout."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and not torch_tensors.is_lazy(tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not (is_dense and tensor.is_leaf):
        return None
    layout = tensor.shape, tensor.stride(), tensor.dtype, core.traced_device(tensor)
    return *layout, tensor.is_inference(), tuple(varying.items())
