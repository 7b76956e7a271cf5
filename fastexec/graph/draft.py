"""A trace that is being written: its inputs, its calls, and the fake and the proxy of each value."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fastexec.compat import thunder_core as core
from fastexec.compat import torch_tensors
from fastexec.errors import Untraceable
from fastexec.graph.calls import (
    WITH_NUMPY,
    Facts,
    layout_of,
    layouts_in,
    leaves,
    make_call,
    map_leaves,
    name_of,
    set_layout,
)
from fastexec.graph.facts import arithmetic
from fastexec.graph.fakes import Memory, fake_like, non_leaf, obstacle
from fastexec.graph.measures import with_assumptions
from fastexec.graph.paths import Path
from fastexec.graph.scalars import Scalar, TracedNumber
from fastexec.graph.values import NUMBER_DTYPES, Number
from fastexec.source import Namespace
from fastexec.state import Modes


@dataclasses.dataclass
class Scratch:
    """What a `Draft.scratch` block has recorded."""

    calls: list[core.BoundSymbol] = dataclasses.field(default_factory=list)
    proxies: dict[int, core.Proxy] = dataclasses.field(default_factory=dict)


class Draft:
    """Owns the inputs and the calls of a trace while it is recorded. Recorder adds the calls of torch."""

    def __init__(self) -> None:
        self.trace = core.TraceCtx()
        self.body: list[core.BoundSymbol] = []
        self.inputs: list[tuple[core.Proxy, Any]] = []
        self.fake_mode = torch_tensors.new_fake_mode()
        self.memory = Memory()
        self.failure: Untraceable | None = None
        self.locate: Callable[[], tuple[str, int] | None] = lambda: None
        self.path = Path(self)
        self.scratch_depth = 0
        self._names = Namespace(reserved=("torch", "thunder", "prims", "args", "kwargs", "module"))
        self._proxies: dict[int, core.Proxy] = {}
        self._fakes: dict[int, Any] = {}  # for values from outside
        self._originals: dict[int, Any] = {}
        self._alive: list[Any] = []  # ids must not be reused

    def fail(self, error: Untraceable) -> Untraceable:
        """Note the first failure, which the traced code might catch."""
        self.failure = self.failure or error
        return error

    def meet(self, value: Any) -> None:
        """Called with a tensor, array or Scalar from outside the trace. By default it is a constant."""
        if not isinstance(value, torch.Tensor) or isinstance(value, torch_tensors.FakeTensor) or value.requires_grad:
            raise self.fail(Untraceable("a tensor came from code that cannot be followed"))
        fake = self._link(value, self._fake_like(value))
        self.append(lambda: value, Facts(), (), {}, self._new_proxy(fake), name="constant")

    def add_input(self, value: Any, hint: str) -> Any:
        """Make `value` an input of the trace, and return what stands in for it."""
        name = self._names.fresh(hint)
        name += "_" * self.trace.has_name(name)
        if isinstance(value, torch.Tensor):
            stand_in, proxy = self._new_input(value, name)
            self.memory.inputs.add(layout_of(proxy).buffer)
        else:
            stand_in, proxy = value, self._number_proxy(value, name)
        self.inputs.append((proxy, value))
        return stand_in

    def _new_input(self, tensor: torch.Tensor, name: str) -> tuple[torch.Tensor, core.Proxy]:
        fake = self._link(tensor, self._fake_like(tensor))
        return fake, self._new_proxy(fake, name)

    def alias(self, value: Any, proxy: core.Proxy) -> None:
        self._proxies[id(value)] = proxy
        self._alive.append(value)

    def knows(self, value: Any) -> bool:
        return id(value) in self._proxies or id(value) in self._fakes

    def stand_in(self, value: Any) -> Any:
        if (isinstance(value, (torch.Tensor, Scalar)) or is_array(value)) and not self.knows(value):
            self.meet(value)
        return self._fakes.get(id(value), value)

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def hand_back_fakes(self) -> None:
        """From now on an in-place call on an input returns its fake, for callers that pass fakes."""
        self._alive += self._originals.values()
        self._originals = {}

    def proxy(self, value: Any) -> Any:
        return self._proxies.get(id(self.stand_in(value)), value)

    @contextlib.contextmanager
    def scratch(self, will_be_kept: bool = False) -> Iterator[Scratch]:
        """Forget the operations recorded in this block, and the tensors that they made. What it yields gets them.

        With `will_be_kept`, the caller must `keep` them before it records more, or give the trace up.
        """
        length, proxies, scratch = len(self.body), dict(self._proxies), Scratch()
        self.scratch_depth += not will_be_kept
        try:
            yield scratch
        finally:
            self.scratch_depth -= not will_be_kept
            scratch.calls, scratch.proxies = self.body[length:], self._proxies
            del self.body[length:]
            self._proxies = {id(self._fakes.get(id(value), value)): proxy for proxy, value in self.inputs} | proxies

    def keep(self, scratch: Scratch) -> None:
        """Add to the trace what a `scratch` block has forgotten."""
        self.body += scratch.calls
        self._proxies |= scratch.proxies

    def values_of(self, proxies: Sequence[core.Proxy]) -> list[Any]:
        """A fake or a Scalar for each of these proxies."""
        known = (each for each in self._alive if id(each) in self._proxies and type(each) is not torch.SymInt)
        values = {self._proxies[id(each)].name: each for each in known}
        if not all(each.name in values for each in proxies):  # as after `contiguous()`, which renames a tensor
            raise Untraceable("a tensor goes by two names")
        return [values[each.name] for each in proxies]

    def finish(self, outputs: Sequence[Any], by: str) -> core.TraceCtx:
        returned = tuple(self.proxy(value) for value in outputs)
        return core.assemble(self.trace, "computation", [proxy for proxy, _ in self.inputs], self.body, returned, by)

    def append(
        self, function: Any, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any, name: str = ""
    ) -> None:
        bound_name = self._names.bind(function, "torch_" + (name or name_of(function)))
        if facts.nodes is not None:
            facts = dataclasses.replace(facts, layouts=layouts_in(args, kwargs, output))
            if self.memory.measured:
                facts = with_assumptions(facts, self.memory.measured, self.fake_mode)
        else:
            facts = dataclasses.replace(facts, location=self.locate())
        self.body.append(make_call(bound_name, function, facts, args, kwargs, output))

    def number(self, function: Callable[..., Any], args: tuple[Any, ...], kind: type) -> TracedNumber:
        result = TracedNumber(self, kind(1))
        operands, output = map_leaves(self.proxy, args), self._number_proxy(result)
        self.append(function, arithmetic(function, operands, output), operands, {}, output)
        return result

    def call_python(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Record a call that may read the memory of any tensor, and changes nothing. `result` stands for its result."""
        facts = Facts(Modes.current(), irregular=True, may_fail=True, obstacle=WITH_NUMPY)
        args, kwargs = map_leaves(self.proxy, (args, kwargs))
        self.append(function, facts, args, kwargs, self._number_proxy(result))

    def call_symbol(self, symbol: core.Symbol, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record another executor's operator, whose own meta function gives the shapes of its results."""
        operands = [self.stand_in(each) for each in leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        result, body = core.trace_symbol(self.trace, symbol, *map_leaves(self.proxy, (args, kwargs)))
        self.body += body

        def fake_of(proxy: Any) -> Any:
            if not isinstance(proxy, core.TensorProxy):
                return proxy
            for operand in operands:
                if self.proxy(operand) is proxy:
                    return self.original(operand)
            with self.fake_mode:
                fake = layout_of(proxy).empty()
                if torch.is_grad_enabled() and fake.is_floating_point() and any(t.requires_grad for t in operands):
                    fake = non_leaf(fake.requires_grad_(), "another executor's operator")
            set_layout(proxy, self.memory.value_of(fake) or layout_of(proxy))  # the buffer that later nodes read
            core.set_requires_grad(proxy, fake.requires_grad)
            set_layout(proxy, self.memory.value_of(fake) or layout_of(proxy))
            self.alias(fake, proxy)
            return fake

        with torch_tensors.DisableTorchFunction():
            return map_leaves(fake_of, result)

    def _number_proxy(self, value: Any, name: str | None = None) -> core.Proxy:
        proxy = core.value_proxy(self.trace, name)
        if isinstance(value, Scalar) and (dtype := NUMBER_DTYPES.get(type(value.example))):
            set_layout(proxy, Number.fresh((), dtype))
        self.alias(value, proxy)
        return proxy

    def _fake_like(self, real: torch.Tensor) -> torch.Tensor:
        with torch_tensors.DisableTorchFunction():
            if cause := obstacle(real):
                raise self.fail(cause)
            return fake_like(real, self.fake_mode, real.shape, real.stride())

    def _link(self, real: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
        self._fakes[id(real)], self._originals[id(fake)] = fake, real
        return fake

    def _new_proxy(self, fake: torch.Tensor, name: str | None = None) -> core.Proxy:
        with torch_tensors.DisableTorchFunction():
            if fake.layout is not torch.strided:
                raise self.fail(Untraceable("a sparse tensor is made"))
            proxy = core.tensor_proxy(self.trace, fake, name)
            if (layout := self.memory.value_of(fake)) is not None:
                set_layout(proxy, layout)
        self.alias(fake, proxy)
        return proxy


def is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray" and type(value).__module__ == "numpy"
