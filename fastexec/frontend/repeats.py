"""Records a call that is like an earlier one, as in the layers of a model, without running it on fake tensors."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.compat import symbols, thunder_proxies, torch_func, torch_tensors
from fastexec.compat import thunder_core as core
from fastexec.graph.calls import TorchCall, facts_of, known_layout, layout_of, leaves, map_leaves, set_layout
from fastexec.graph.nodes import AtenCall
from fastexec.graph.sizes import SizedRecorder, TracedSize
from fastexec.graph.values import Buffer, Value
from fastexec.state import Modes

_LITERALS = (type(None), bool, int, str, type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(eq=False, slots=True)
class LazyFake:
    """A tensor that has no fake until a call needs one."""

    proxy: core.Proxy
    is_inference: bool
    base: Any = None  # what it is a view of
    fake: torch.Tensor | None = None


@dataclass(frozen=True)
class _Precedent:
    operands: list[core.Proxy]
    call: core.BoundSymbol | None  # None if it did nothing
    #: As the call returned it, but with `_Result`s for tensors.
    result: Any


@dataclass(frozen=True)
class _Result:
    operand: int | None  # the one that it is, or is a view of
    proxy: core.Proxy | None  # None if it is that operand
    is_inference: bool


class _Unusual(Exception):
    """A call has an argument or a result that its precedent could not stand for."""


class RepeatingRecorder(SizedRecorder):
    """Its calls take and return an `LazyFake` as they do a tensor."""

    def __init__(self, default_device: torch.device | None = None) -> None:
        super().__init__(default_device)
        self._precedents: dict[Hashable, _Precedent] = {}
        self._layouts_hold = True

    def add_input(self, value: Any, hint: str, varying: Mapping[Hashable, Hashable] | None = None) -> Any:
        if varying:  # with symbols, an entry of torch's own cache costs more than the few repeats that reach it
            self.fake_mode.cache_enabled = False
        return super().add_input(value, hint, varying)

    def stand_in(self, value: Any) -> Any:
        if type(value) is not LazyFake:
            return super().stand_in(value)
        if value.fake is None:
            value.fake = self._make(value)
            self.alias(value.fake, value.proxy)
        return value.fake

    def proxy(self, value: Any) -> Any:
        return value.proxy if type(value) is LazyFake and value.fake is None else super().proxy(value)

    def _make(self, lazy_fake: LazyFake) -> torch.Tensor:
        layout, base = layout_of(lazy_fake.proxy), self.stand_in(lazy_fake.base)
        window = layout.sizes, layout.strides, layout.offset
        sizes, strides, offset = map_leaves(functools.partial(symbols.size_from, self.fake_mode), window)
        with torch_tensors.DisableTorchFunction(), torch.inference_mode(lazy_fake.is_inference), self.fake_mode:
            if base is not None:
                return (base.detach() if base.requires_grad else base).as_strided(sizes, strides, offset)
            fake = torch.empty_strided(sizes, strides, dtype=layout.dtype, device=layout.device)
            self.memory.place(fake, layout.buffer)
            return fake

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[..., Any] | None = None
    ) -> Any:
        operands: list[Any] = []
        try:
            key = None if run else self._key(function, args, kwargs, operands)
        except _Unusual:
            key = None
        if precedent := self._precedents.get(key):
            return self._repeat(precedent, operands)
        proxies, start = list(map(self.proxy, operands)), len(self.body)
        args, kwargs = map_leaves(lambda each: self.stand_in(each) if type(each) is LazyFake else each, (args, kwargs))
        result = super().call(function, args, kwargs, run)
        calls = self.body[start:]
        self._layouts_hold &= not any(facts.irregular and facts.writes for facts in map(facts_of, calls))
        if key is not None and len(calls) <= 1:
            try:
                self._precedents[key] = self._precedent(operands, proxies, calls[0] if calls else None, result)
            except _Unusual:
                return result
        return result

    def _key(self, function: Any, args: Any, kwargs: Any, operands: list[Any]) -> Hashable:
        """All that decides what a call does. Adds its tensors and sizes to `operands`."""
        seen: dict[Any, int] = {}

        def describe(given: Any) -> Any:
            kind = type(given)
            if kind in _LITERALS:
                return kind, given
            if kind is float:
                return given.hex(), kind
            if kind in (tuple, list, torch.Size):
                return kind, *map(describe, given)
            if kind is slice:
                return kind, describe(given.start), describe(given.stop), describe(given.step)
            if kind not in (LazyFake, TracedSize) and not (isinstance(given, torch.Tensor) and self.knows(given)):
                raise _Unusual
            operands.append(given)
            proxy = self.proxy(given)
            if (layout := known_layout(proxy)) is None or layout.is_lazy:
                raise _Unusual
            twin = seen.setdefault(proxy.name, len(seen))
            if kind is TracedSize:
                return kind, twin, layout.size  # type: ignore[attr-defined]
            buffer = layout.buffer
            memory = seen.setdefault(buffer, len(seen)), buffer.nbytes, buffer.device, buffer in self.memory.inputs
            return twin, memory, layout.dtype, layout.sizes, layout.strides, layout.offset, self._traits(given)

        if not self._layouts_hold or torch_func.is_transforming():
            raise _Unusual
        return function, Modes.current(), describe(args), tuple(kwargs), describe(tuple(kwargs.values()))

    def _traits(self, tensor: Any) -> Hashable:
        if type(tensor) is LazyFake and tensor.fake is None:
            return False, tensor.is_inference, False
        fake = self.stand_in(tensor)
        if id(fake) in self._unversioned or type(fake) is not torch_tensors.FakeTensor:
            raise _Unusual
        return fake.requires_grad, fake.is_inference(), id(fake) in self._originals

    def _precedent(
        self, operands: list[Any], proxies: list[core.Proxy], call: core.BoundSymbol | None, result: Any
    ) -> _Precedent:
        if not any(isinstance(each, torch.Tensor) for each in leaves(result)):
            is_pure = call is None or not facts_of(call).must_run
            if (
                is_pure
                and result is not None
                and all(type(each) in (*_LITERALS, TracedSize) for each in leaves(result))
            ):
                return _Precedent(proxies, None, _Answer(result))
            if result is not None:
                raise _Unusual
        names, buffers = [each.name for each in proxies], [layout_of(each).buffer for each in proxies]
        if call is not None:
            _require_closed(call, names, buffers)
        made = {each.name for each in call.flat_proxy_outs} if call else set()

        def describe(tensor: Any) -> Any:
            if tensor is None:
                return None
            fake, proxy = self.stand_in(tensor), self.proxy(tensor)
            if proxy.name in names:
                return _Result(names.index(proxy.name), None, False)
            if proxy.name not in made or fake.requires_grad or id(fake) in self._unversioned:
                raise _Unusual
            made.remove(proxy.name)
            if (layout := layout_of(proxy)).is_lazy:
                raise _Unusual
            base = buffers.index(layout.buffer) if layout.buffer in buffers else None
            if base is None:
                if not layout.is_whole or layout.buffer in fresh:
                    raise _Unusual
                fresh.add(layout.buffer)
            elif layout_of(proxies[base]).dtype != layout.dtype or buffers.count(layout.buffer) > 1:
                raise _Unusual
            return _Result(base, proxy, fake.is_inference())

        fresh: set[Buffer] = set()
        if type(result) not in (tuple, list) and isinstance(result, tuple):  # its fields have names
            raise _Unusual
        return _Precedent(proxies, call, map_leaves(describe, result))

    def _repeat(self, precedent: _Precedent, operands: list[Any]) -> Any:
        if type(precedent.result) is _Answer:
            return precedent.result.value
        proxies = {old.name: self.proxy(new) for old, new in zip(precedent.operands, operands, strict=True)}
        move = _Mover({layout_of(old).buffer: layout_of(proxies[old.name]).buffer for old in precedent.operands})

        def make(result: _Result | None) -> Any:
            base = None if result is None or result.operand is None else operands[result.operand]
            if result is None or result.proxy is None:
                return base
            proxy = proxies[result.proxy.name] = thunder_proxies.twin_of(self.trace, result.proxy)
            set_layout(proxy, move(layout_of(result.proxy)))
            return LazyFake(proxy, result.is_inference, base)

        result, call = map_leaves(make, precedent.result), precedent.call
        if call is not None:
            facts: Any = facts_of(call)
            nodes = tuple(
                AtenCall(node.op, *map_leaves(move, (node.args, node.results, node.written))) for node in facts.nodes
            )
            writes = tuple((move.buffers[buffer], times) for buffer, times in facts.writes)
            parts = map_leaves(
                lambda each: proxies[each.name] if isinstance(each, core.Proxy) else each,
                (call.args, call.kwargs, call.output),
            )
            self.append(call.sym.function, dataclasses.replace(facts, nodes=nodes, writes=writes), *parts)
        return result


@dataclass(frozen=True)
class _Answer:
    """The result of a question about a layout, which is the same for all tensors that have it."""

    value: Any


class _Mover:
    """Puts the values of a precedent on the buffers of its repetition."""

    def __init__(self, buffers: dict[Buffer, Buffer]) -> None:
        self.buffers = buffers

    def __call__(self, given: Any) -> Any:
        if type(given) is not Value or given.buffer.constant is not None:
            return given
        old = given.buffer
        new = self.buffers.get(old) or self.buffers.setdefault(old, Buffer(old.nbytes, old.device))
        return Value(new, given.dtype, given.sizes, given.strides, given.offset, given.is_conj, given.is_neg)


def _require_closed(call: core.BoundSymbol, names: list[str], buffers: list[Buffer]) -> None:
    """Its nodes must be all that it does, and read only its operands: autocast also keeps tensors between calls."""
    facts, known = facts_of(call), set(buffers)
    if not isinstance(call.sym, TorchCall) or facts.nodes is None or facts.uses_grad or None in facts.layouts:
        raise _Unusual
    if not {each.name for each in call.flat_proxy_args} <= set(names):
        raise _Unusual
    for node in facts.nodes:
        if type(node) is not AtenCall or any(
            type(each) is not Value or (each.buffer not in known and each.buffer.constant is None)
            for each in node.reads
        ):
            raise _Unusual
        known.update(each.buffer for each in node.writes)
