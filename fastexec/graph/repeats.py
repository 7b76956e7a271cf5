"""Records a call that is like an earlier one, as in the layers of a model, without running it on fake tensors."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.compat import thunder_core as core
from fastexec.compat import thunder_proxies, torch_func, torch_tensors
from fastexec.graph.calls import TorchCall, facts_of, known_layout, layout_of, leaves, map_leaves, name_of, set_layout
from fastexec.graph.facts import is_library_code
from fastexec.graph.nodes import AtenCall
from fastexec.graph.placeholders import PlaceholderRecorder
from fastexec.graph.scalars import Scalar
from fastexec.graph.sizes import TracedSize
from fastexec.graph.values import Buffer, Value
from fastexec.state import Modes

_LITERALS = frozenset(
    (type(None), bool, int, str, type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
)


@dataclass(frozen=True)
class _Precedent:
    operands: list[core.Proxy]
    call: core.BoundSymbol | None  # None if it did nothing
    #: As the call returned it, but with `Result`s for tensors.
    result: Any


@dataclass(frozen=True)
class Result:
    """A tensor that a call has returned, in terms of the call's operands."""

    operand: int | None  # the one that it is, or is a view of
    proxy: core.Proxy | None = None  # None if it has that operand's
    pattern: torch.Tensor | None = None  # for its placeholder; None if it is that operand
    is_inference: bool = False
    is_view: bool = False  # for autograd, which has rules for writes to views


class Unusual(Exception):
    """A call has an argument or a result that its precedent could not stand for."""


class RepeatingRecorder(PlaceholderRecorder):
    """Keeps each call that needs no gradient as a *precedent* for later calls with the same function and layouts."""

    def __init__(self, default_device: torch.device | None = None) -> None:
        super().__init__(default_device)
        self._precedents: dict[Hashable, _Precedent] = {}
        self._layouts_hold = True

    def add_input(self, value: Any, hint: str, varying: Mapping[Hashable, Hashable] | None = None) -> Any:
        if varying:  # with symbols, an entry of torch's own cache costs more than the few repeats that reach it
            self.fake_mode.cache_enabled = False
        return super().add_input(value, hint, varying)

    @property
    def may_repeat(self) -> bool:
        """Whether the layouts of a call's operands tell all that it will do."""
        has_more_state = self.memory.measured or self.memory.zeros or torch_func.is_transforming()
        return self.allows_placeholders and self._layouts_hold and not has_more_state

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[..., Any] | None = None
    ) -> Any:
        if run is not None or not is_library_code(function):
            with self.with_real_fakes():
                return self._call_on_fakes(function, args, kwargs, run)
        operands: list[Any] = []
        try:
            key = (function, self.key_of((args, tuple(kwargs.items())), operands))
        except Unusual:
            key = None
        if precedent := self._precedents.get(key):
            return self._repeat(precedent, operands)
        if self.pending and self._may_bring_gradient(function, (args, kwargs)):
            self.make_fakes_of_views()
        proxies, start, copies = list(map(self.proxy, operands)), len(self.body), len(self._copied_items)
        result = self._call_on_fakes(function, args, kwargs, None)
        calls = self.body[start:]
        if key is not None and len(calls) <= 1 and copies == len(self._copied_items) and self.may_repeat:
            try:
                self._precedents[key] = self._precedent(operands, proxies, calls[0] if calls else None, result)
            except Unusual:
                return result
        return result

    def _call_on_fakes(self, function: Any, args: Any, kwargs: Any, run: Callable[..., Any] | None) -> Any:
        start = len(self.body)
        result = super().call(function, args, kwargs, run)
        self._layouts_hold &= not any(facts.irregular and facts.writes for facts in map(facts_of, self.body[start:]))
        return result

    def _may_bring_gradient(self, function: Any, arguments: Any) -> bool:
        if "requires_grad" in name_of(function):
            return True
        with torch_tensors.DisableTorchFunction():
            tensors = (each for each in leaves(arguments) if isinstance(each, torch.Tensor))
            return torch.is_grad_enabled() and any(self.stand_in(each).requires_grad for each in tensors)

    def key_of(self, arguments: Any, operands: list[Any]) -> Hashable:
        """All that decides what is done with these arguments. Adds their tensors and Scalars to `operands`."""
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
            if not (issubclass(kind, (torch.Tensor, Scalar)) and self.knows(given)):
                raise Unusual
            operands.append(given)
            proxy = self.proxy(given)
            if (layout := known_layout(proxy)) is None or layout.is_lazy:
                raise Unusual
            twin = seen.setdefault(proxy.name, len(seen))
            if kind is TracedSize:
                return kind, twin, layout.size  # type: ignore[attr-defined]
            if issubclass(kind, Scalar):
                return Scalar, twin, type(given.example)
            buffer = layout.buffer
            memory = seen.setdefault(buffer, len(seen)), buffer.nbytes, buffer.device, buffer in self.memory.inputs
            return twin, memory, layout.dtype, layout.sizes, layout.strides, layout.offset, self._traits(given)

        if not self.may_repeat:
            raise Unusual
        with torch_tensors.DisableTorchFunction():
            return Modes.current(), self.default_device, describe(arguments)

    def _traits(self, tensor: Any) -> tuple[bool, bool, bool, bool]:
        """Whether it needs a gradient, is an inference tensor, is an input, and is a leaf."""
        fake = self.peek(tensor)
        if pending := self.pending.get(id(fake)):
            return pending.requires_grad, pending.is_inference, id(fake) in self._originals, True
        if id(fake) in self._unversioned or not torch_tensors.is_plain_fake(fake):
            raise Unusual
        return fake.requires_grad, fake.is_inference(), id(fake) in self._originals, fake.is_leaf

    def _precedent(
        self, operands: list[Any], proxies: list[core.Proxy], call: core.BoundSymbol | None, result: Any
    ) -> _Precedent:
        numbers = {proxy.name for proxy, each in zip(proxies, operands, strict=True) if _is_any_number(each)}
        if not numbers <= {each.name for each in (call.flat_proxy_args if call else ())}:  # it took the very value
            raise Unusual
        if result is not None and not any(isinstance(each, torch.Tensor) for each in leaves(result)):
            is_pure = call is None or not facts_of(call).must_run
            if is_pure and all(type(each) in _LITERALS or type(each) is TracedSize for each in leaves(result)):
                return _Precedent(proxies, None, _Answer(result))
            raise Unusual
        if call is not None:
            require_closed([call], proxies)
        if type(result) not in (tuple, list) and isinstance(result, tuple):  # its fields have names
            raise Unusual
        made = {each.name for each in call.flat_proxy_outs} if call else set()
        describe = self.describer_of_results(
            operands, proxies, made, may_have_views=not isinstance(result, tuple | list)
        )
        return _Precedent(proxies, call, map_leaves(lambda each: None if each is None else describe(each), result))

    def describer_of_results(
        self, operands: list[Any], proxies: list[core.Proxy], made: set[str], may_have_views: bool
    ) -> Callable[[torch.Tensor], Result]:
        """`proxies` are those that the operands had before, and `made` has the names of the new ones.

        In grad mode, torch marks the views that one call makes together, so only `may_have_views` allows views there.
        """
        fakes, buffers = [id(self.peek(each)) for each in operands], [layout_of(each).buffer for each in proxies]
        fresh: set[Buffer] = set()

        def describe(tensor: torch.Tensor) -> Result:
            fake, proxy = self.peek(tensor), self.proxy(tensor)
            if id(fake) in fakes:  # `contiguous()` may have given it another proxy
                at = fakes.index(id(fake))
                return Result(at, None if proxy is proxies[at] else proxy)
            with torch_tensors.DisableTorchFunction():
                requires_grad, is_inference, *_ = self._traits(tensor)
            if proxy.name not in made or requires_grad or (layout := layout_of(proxy)).is_lazy:
                raise Unusual
            made.remove(proxy.name)
            base = buffers.index(layout.buffer) if layout.buffer in buffers else None
            if base is None:
                if not layout.is_whole or layout.buffer in fresh:
                    raise Unusual
                fresh.add(layout.buffer)
            elif (
                layout_of(proxies[base]).dtype != layout.dtype
                or buffers.count(layout.buffer) > 1
                or (torch.is_grad_enabled() and not may_have_views)
                or not (is_inference or self._is_view_of(fake, self.peek(operands[base])))
            ):
                raise Unusual
            return Result(base, proxy, torch_tensors.pattern_of(fake), is_inference, self.base_of(fake) is not fake)

        return describe

    def _is_view_of(self, fake: torch.Tensor, operand: torch.Tensor) -> bool:
        """A placeholder in an operand's memory becomes a view of it, and so passes gradients, unlike `detach()`."""
        return self.base_of(fake) is self.base_of(operand)

    def _repeat(self, precedent: _Precedent, operands: list[Any]) -> Any:
        if type(precedent.result) is _Answer:
            return precedent.result.value
        copy = Copy(self, precedent.operands, operands)
        if precedent.call is not None:
            copy.append(precedent.call)
        return map_leaves(lambda each: None if each is None else copy.tensor_for(each), precedent.result)


class Copy:
    """Appends recorded calls to a trace again, with other tensors in the place of their operands."""

    def __init__(
        self, recorder: RepeatingRecorder, old: list[core.Proxy], operands: list[Any], kept: Sequence[core.Proxy] = ()
    ) -> None:
        """`operands` take the place of the proxies `old`. Those in `kept` stay."""
        self._recorder, self._operands = recorder, operands
        self._proxies = {each.name: each for each in kept}
        self._proxies |= {each.name: recorder.proxy(new) for each, new in zip(old, operands, strict=True)}
        self._buffers = {layout_of(each).buffer: layout_of(self._proxies[each.name]).buffer for each in (*old, *kept)}

    def append(self, call: core.BoundSymbol) -> None:
        facts: Any = facts_of(call)
        for old in call.flat_proxy_outs:
            self._proxies[old.name] = thunder_proxies.twin_of(self._recorder.trace, old)
            set_layout(self._proxies[old.name], self._moved(layout_of(old)))
        nodes = tuple(
            AtenCall(each.op, *map_leaves(self._moved, (each.args, each.results, each.written))) for each in facts.nodes
        )
        writes = tuple((self._buffers[buffer], times) for buffer, times in facts.writes)
        parts = map_leaves(self._renamed, (call.args, call.kwargs, call.output))
        self._recorder.append(call.sym.function, dataclasses.replace(facts, nodes=nodes, writes=writes), *parts)
        for buffer, times in writes:
            self._count_writes(buffer, times)

    def tensor_for(self, result: Result) -> torch.Tensor:
        recorder, operand = self._recorder, None if result.operand is None else self._operands[result.operand]
        proxy = None if result.proxy is None else self._proxies[result.proxy.name]
        if result.pattern is not None:
            traits = {"is_inference": result.is_inference, "base": operand, "grad_mode": torch.is_grad_enabled()}
            return recorder.new_placeholder(result.pattern, proxy, is_view=result.is_view, **traits)
        if proxy is not None:
            recorder.alias(recorder.peek(operand), proxy)
        return recorder.original(operand)

    def _count_writes(self, buffer: Buffer, times: int) -> None:
        """Autograd checks the versions of the fakes that it has saved, and the traced code may read an input's."""
        recorder = self._recorder
        written = (each for each in self._operands if layout_of(recorder.proxy(each)).buffer is buffer)
        if (operand := next(written, None)) is not None and (
            fake := recorder.holder_of_version(recorder.peek(operand))
        ) is not None:
            torch.autograd.graph.increment_version([fake] * times)

    def _renamed(self, given: Any) -> Any:
        return self._proxies[given.name] if isinstance(given, core.Proxy) else given

    def _moved(self, given: Any) -> Any:
        if not isinstance(given, Value) or given.buffer.constant is not None:
            return given
        old = given.buffer
        new = self._buffers.get(old) or self._buffers.setdefault(old, Buffer(old.nbytes, old.device))
        if type(given) is not Value:
            return given.on(new)
        return Value(new, given.dtype, given.sizes, given.strides, given.offset, given.is_conj, given.is_neg)


@dataclass(frozen=True)
class _Answer:
    """The result of a question about a layout, which is the same for all tensors that have it."""

    value: Any


def _is_any_number(value: Any) -> bool:
    """Whether its key leaves its value open."""
    return isinstance(value, Scalar) and type(value) is not TracedSize


def require_closed(calls: list[core.BoundSymbol], operands: list[core.Proxy]) -> None:
    """Their nodes must be all that they do, and read only these operands: autocast also keeps tensors between calls."""
    names, known = {each.name for each in operands}, {layout_of(each).buffer for each in operands}
    for call in calls:
        facts = facts_of(call)
        if not isinstance(call.sym, TorchCall) or facts.nodes is None or facts.uses_grad or None in facts.layouts:
            raise Unusual
        if not names.issuperset(each.name for each in call.flat_proxy_args):
            raise Unusual
        names.update(each.name for each in call.flat_proxy_outs)
        for node in facts.nodes:
            is_open = any(each.buffer not in known and each.buffer.constant is None for each in node.reads)
            if type(node) is not AtenCall or is_open:
                raise Unusual
            known.update(each.buffer for each in node.writes)
