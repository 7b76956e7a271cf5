"""The recorder of a forward pass and its backward passes, whose sizes may be symbols.

The symbols are its own, and the last inputs of every pass. So the conditions that torch's code puts on them concern
only these passes, and a backward pass knows every size even if it has saved no tensor of that size.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from fastexec.compat import symbols, torch_func, torch_tensors
from fastexec.compat import thunder_core as core
from fastexec.errors import Untraceable
from fastexec.graph import sized_calls
from fastexec.graph.calls import Facts, facts_of, known_layout, map_leaves, name_of, set_layout, tensors_in
from fastexec.graph.fakes import size_of
from fastexec.graph.nodes import Arithmetic
from fastexec.graph.size_formulas import evaluate, size_in
from fastexec.graph.sizes import SizedRecorder, TracedSize
from fastexec.graph.values import Number, Size, Value, simplified

#: A value for each symbol, in the order in which passes take them.
Sizes = tuple[int, ...]
#: How many of them are remembered, each with the pass that serves it.
MOST_SIZES_KEPT = 1024


class Example(NamedTuple):
    """The call for which a pass is recorded."""

    sizes: Sizes
    is_fixed: bool = False  # whether the pass is for just these sizes


@dataclass(frozen=True)
class Conditions:
    """The sizes for which a recorded pass is right."""

    symbols: Sequence[sympy.Symbol]
    formulas: Sequence[Any]

    def admit(self, sizes: Sizes) -> bool:
        values = dict(zip(self.symbols, sizes, strict=True))
        return all(evaluate(each, values) for each in self.formulas)


def computes_sizes(bsym: core.BoundSymbol) -> bool:
    outputs = bsym.flat_proxy_outs
    return bool(outputs) and all(size_in(known_layout(each)) is not None for each in outputs)


class PassRecorder(SizedRecorder):
    """Records for a Lowering. `outer` are the symbols of the trace that is recorded again."""

    def __init__(self, outer: Sequence[sympy.Symbol], example: Example) -> None:
        super().__init__()
        self.example, self.takes_custom_ops = example, True
        made = [self._symbol_for(at, size) if not example.is_fixed else size for at, size in enumerate(example.sizes)]
        #: For each of the trace's symbols, a SymInt of ours or a fixed value.
        self._values = dict(zip(outer, made, strict=True))
        self._own = [sympy.Dummy() if type(each) is int else size_of(each) for each in made]
        self.symbol_proxies: list[core.Proxy] = []
        self._size_proxies: dict[Size, core.Proxy] = {}  # those that the current pass has computed
        #: By name, what a tensor is called in any recording of the same passes.
        self.labels: dict[str, Hashable] = {}

    def size_like(self, outer: Size) -> Any:
        """A SymInt or an int for a size of the trace."""
        return evaluate(outer, self._values)

    def add_size(self, outer: Size, name: str, is_symbol: bool = False) -> Any:
        size = self.size_like(outer)
        self.add_input(object(), name)
        set_layout(proxy := self.inputs[-1][0], Number.of_size(size_of(size)))
        if is_symbol:
            self.symbol_proxies.append(proxy)
        return size

    def add_tensor(
        self, like: Value, sizes: Sequence[Any], strides: Sequence[Any], requires_grad: bool, name: str
    ) -> torch.Tensor:
        """Make an input with the dtype, the device and the lazy bits of `like`."""
        with torch_func.outside_transforms(), self.fake_mode:
            fake = torch.empty_strided(sizes, strides, dtype=like.dtype, device=like.device)
            torch_tensors.with_lazy_bits(fake, like.is_conj, like.is_neg).requires_grad_(requires_grad)
        self.add_input(fake, name)
        self.hand_back_fakes()
        return fake

    def _fake_like(self, real: torch.Tensor) -> torch.Tensor:
        return real if isinstance(real, torch_tensors.FakeTensor) else super()._fake_like(real)

    def start_pass(self) -> None:
        self.body, self.inputs, self._size_proxies = [], [], {}

    def finish(self, outputs: Sequence[Any], by: str) -> core.TraceCtx:
        trace, counts = super().finish(outputs, by), Counter[str]()
        made = [("input", tensors_in(trace.args))]
        made += [(name_of(each.sym.function), each.flat_proxy_outs) for each in self.body if not facts_of(each).is_view]
        for name, proxies in made:
            counts[name] += 1
            self.labels |= {proxy.name: (by, name, counts[name], at) for at, proxy in enumerate(proxies)}
        return trace

    def proxy(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt) and not (symbols.stood_for(value) or type(value) is TracedSize):
            if (size := size_of(value)) is None:
                raise Untraceable("a size depends on data")
            return size if type(size) is int else self.size_proxy(size)
        return super().proxy(value)

    def size_proxy(self, size: Size) -> core.Proxy:
        """The proxy of a call that computes this size from the symbols."""
        if size not in self._size_proxies:
            proxy = self._size_proxies[size] = core.value_proxy(self.trace)
            set_layout(proxy, number := Number.of_size(size))
            facts = Facts(nodes=(Arithmetic("item", number, (size,)),))
            self.append(_formula(size, self._own), facts, tuple(self.symbol_proxies), {}, proxy)
        return self._size_proxies[size]

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[..., Any] | None = None
    ) -> Any:
        if self._symbols:
            args, kwargs = map_leaves(self._as_the_tracer_passes_it, (args, kwargs))
        return super().call(function, args, kwargs, run)

    def _as_the_tracer_passes_it(self, value: Any) -> Any:
        if not isinstance(value, symbols.SYMBOLIC) or symbols.stood_for(value):
            return value
        if not isinstance(value, torch.SymInt):
            return self._float(symbols.expression_of(value))
        proxy = self.proxy(value)
        return proxy if type(proxy) is int else self._traced(value, proxy)

    def _float(self, formula: Any) -> Any:
        """Record the way to a float that torch computes from sizes, such as `2 / (n - 1)` for a variance."""
        if formula.is_number:
            return float(formula)
        if formula.is_integer:
            return self._traced(symbols.size_from(self.fake_mode, formula), self.size_proxy(simplified(formula)))
        function, operands = symbols.float_operation_of(formula)
        if function is None:
            raise Untraceable(f"a program cannot compute {formula}")
        return self.number(function, tuple(map(self._float, operands)), float)

    def keeping_symbols(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What fakes with symbols run in the place of one of torch's functions."""
        name = name_of(function)

        def with_symbols(*args: Any, **kwargs: Any) -> Any:
            with symbols.keeping_sizes(name):
                return self._on_fakes(function, args, kwargs)(*args, **kwargs)

        return with_symbols if self._symbols and sized_calls.may_fix_sizes(name) else function

    def conditions(self) -> Conditions:
        """Those of all that has been recorded so far. Raises Untraceable if they cannot be tested."""
        if self.example.is_fixed:
            return Conditions(self._own, list(map(sympy.Eq, self._own, self.example.sizes)))
        conditions = Conditions(self._own, symbols.conditions_of(self.fake_mode))
        conditions.admit(self.example.sizes)
        return conditions


def _formula(size: Size, names: Sequence[sympy.Symbol]) -> Callable[..., int]:
    def compute_size(*sizes: int) -> int:
        return evaluate(size, dict(zip(names, sizes, strict=True)))

    return compute_size
