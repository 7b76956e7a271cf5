"""Records with sizes as symbols, so that one trace and one program serve all sizes that meet its conditions."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch

from fastexec.compat import symbols, torch_func, torch_tensors
from fastexec.compat import thunder_core as core
from fastexec.errors import DATA_DEPENDENT_REMEDY, Untraceable
from fastexec.graph import sized_calls
from fastexec.graph.calls import Facts, layout_of, leaves, map_leaves, name_of, set_layout
from fastexec.graph.fakes import Memory, fake_like, size_of
from fastexec.graph.nodes import Arithmetic, Graph
from fastexec.graph.recorder import SIZE_QUERIES, Recorder, applier
from fastexec.graph.scalars import Scalar, concrete, example_of
from fastexec.graph.values import Number, Size, Value, is_static

#: The functions of integers that stay sizes, each with its form for symbols.
_OF_SIZES: dict[Any, Any] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    **{operator.neg: operator.neg, int: lambda size: size, min: torch.sym_min, max: torch.sym_max},
}
_OF_POSITIVES = (math.sqrt, math.log)


class TracedSize(Scalar, torch.SymInt):
    """A SymInt only so that a torch.Size may hold it. Comparing it, or taking its value, is a condition.

    If it depends on data, comparing it is a branch on data, and its value cannot be taken.
    """

    def __init__(self, recorder: "SizedRecorder", symbol: torch.SymInt) -> None:
        self._recorder, self.symbol, self.node = recorder, symbol, symbol.node
        self.example = symbols.hint_of(symbol)

    def concrete(self) -> int:
        if size_of(self.symbol) is None:
            cause = "Python code needs the very value of a size that depends on data"
            raise self._recorder.fail(Untraceable(cause, DATA_DEPENDENT_REMEDY))
        return int(self.symbol)

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        if function in _OF_SIZES and _are_sizes(operands):
            if function in (operator.floordiv, operator.mod) and not operands[1] > 0:
                return function(*map(concrete, operands))
            return self._recorder.size(function, operands, {}, _OF_SIZES[function](*map(_symbol, operands)))
        return self._recorder.number(
            function, operands, type(function(*(type(example_of(each))(1) for each in operands)))
        )

    def compute_any(self, function: Callable[..., Any], *operands: Any) -> Any:
        if function in (min, max) and len(operands) == 2 and _are_sizes(operands):
            return self.compute(function, *operands)
        is_power = function in (pow, operator.pow) and operands[0] is self and type(operands[-1]) is float
        if (is_power or (function in _OF_POSITIVES and len(operands) == 1)) and self > 0:
            return self.compute(function, *operands)
        return super().compute_any(function, *operands)

    def compare(self, function: Callable[..., Any], *operands: Any) -> Any:
        if any(type(each) is TracedSize and size_of(each.symbol) is None for each in operands):
            return self._recorder.number(function, operands, bool)
        if _are_sizes(operands):
            return bool(function(*map(_symbol, operands)))
        return function(*[each.concrete() if each is self else each for each in operands])


def _are_sizes(operands: tuple[Any, ...]) -> bool:
    return all(type(each) in (int, TracedSize) for each in operands)


def _symbol(value: Any) -> Any:
    return value.symbol if type(value) is TracedSize else value


class _SizedMemory(Memory):
    """Gives layouts in which each size is an int, or else at least 2 on every call that the trace admits.

    The passes rely on that: they test for empty tensors, broadcasting and lines of one element by comparing sizes
    with 0 and 1. A symbol is never below 2, but the size of `x[3:]` can be. So it becomes a condition of the trace
    that such a size is 0, 1 or more, as it is now. Likewise a stride that varies is never 0.
    """

    def __init__(self) -> None:
        super().__init__()
        #: Whether a computed size is 0 or 1 in this trace, which often leaves a single value for its symbol.
        self.has_small_size = False
        self._conditioned: set[tuple[Size, int]] = set()  # the expressions that have their condition, with its bound

    def value_of(self, fake: torch.Tensor) -> Value | None:
        value = super().value_of(fake)
        fake = torch_func.unwrapped(fake)
        if value is None or is_static(*fake.shape, *fake.stride()):
            return value
        sizes = [self._at_least(2, size) for size in fake.shape]
        strides = [self._at_least(1, stride) for stride in fake.stride()]
        return replace(value, sizes=tuple(sizes), strides=tuple(strides))

    def _at_least(self, bound: int, number: Any) -> Size:
        """The expression of `number` if it reaches the bound now, and else its value. Either adds a condition."""
        if type(number) is int:
            return number
        if size_of(number) is None:  # it depends on data, and codegen/phases.py sees to its small values
            return self.size_of(number)
        if symbols.hint_of(number) < bound:
            self.has_small_size = True
            return int(number)
        if (key := (size_of(number), bound)) not in self._conditioned:
            self._conditioned.add(key)
            bool(number >= bound)
        return size_of(number)


class SizedRecorder(Recorder):
    """A recorder whose inputs may have symbols for sizes. `size_conditions` tells for which sizes its trace holds."""

    memory: _SizedMemory

    def __init__(self, default_device: torch.device | None = None) -> None:
        super().__init__(default_device)
        self.memory = _SizedMemory()
        self.varying_inputs: list[int] = []  # positions among the inputs
        self._symbols: dict[Hashable, Any] = {}
        self._varying: Mapping[Hashable, Hashable] = {}  # of the input that is being added
        self._admitted: list[Value] = []

    def _symbol_for(self, key: Hashable, size: int) -> Any:
        """torch treats the sizes 0 and 1 apart, so these stay as they are."""
        if size > 1 and (key, size) not in self._symbols:
            self._symbols[key, size] = symbols.new_size(self.fake_mode, size, f"size{len(self._symbols)}")
        return self._symbols.get((key, size), size)

    def add_input(self, value: Any, hint: str, varying: Mapping[Hashable, Hashable] | None = None) -> Any:
        """`varying` has a key for each dimension that varies, and equal keys share a symbol.

        It may also have one under ("stride", dimension), and for an int under 0.
        """
        if not varying:
            return super().add_input(value, hint)
        self.varying_inputs.append(len(self.inputs))
        if isinstance(value, torch.Tensor):
            self._varying = varying
            try:
                stand_in = super().add_input(value, hint)
            finally:
                self._varying = {}
            self._admitted.append(layout_of(self.inputs[-1][0]))
            return stand_in
        symbol = self._symbol_for(varying[0], value)
        super().add_input(symbol if type(symbol) is not int else object(), hint)
        self._admitted.append(Number.of_size(size_of(symbol)))
        set_layout(self.inputs[-1][0], self._admitted[-1])
        return self._traced(symbol, self.inputs[-1][0])

    def _fake_like(self, real: torch.Tensor) -> torch.Tensor:
        fixed = super()._fake_like(real)
        if not self._varying:
            return fixed
        keys = self._varying
        sizes = [self._symbol_for(keys[dim], n) if dim in keys else n for dim, n in enumerate(fixed.shape)]
        # A stride is, as a rule, the extent of the dimensions within it.
        strides, extents = list(fixed.stride()), {0: 0, 1: 1}
        for stride, _, dim in sorted((stride, -dim, dim) for dim, stride in enumerate(fixed.stride())):
            if stride in extents:
                strides[dim] = extents[stride]
            elif ("stride", dim) in keys:
                strides[dim] = self._symbol_for(keys["stride", dim], stride)
            extents.setdefault(stride * fixed.shape[dim], strides[dim] * sizes[dim])
        with torch_tensors.DisableTorchFunction():
            return fake_like(real, self.fake_mode, sizes, strides)

    def size_conditions(self) -> Graph:
        """A graph with no operations, which runs on just those `varying_inputs` for which the trace holds."""
        lowest = [sympy.Lt(1, symbols.original_expression(each), evaluate=False) for each in self._symbols.values()]
        return Graph(self._admitted, [], [], [*lowest, *symbols.conditions_of(self.fake_mode)])

    def _traced(self, symbol: Any, proxy: core.Proxy) -> Any:
        if type(symbol) is int:
            return symbol
        size = TracedSize(self, symbol)
        self.alias(size, proxy)
        self.alias(symbol, proxy)
        return size

    def size(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """Record a call that gives sizes. A program computes them from its inputs, the lean callable by this call."""
        nodes, traced = [], []

        def output(symbol: Any) -> core.Proxy | None:
            if not isinstance(symbol, torch.SymInt):
                traced.append(symbol)
                return None
            if (size := self.memory.size_of(symbol)) is None:
                return self._answer(name_of(function), symbol)
            proxy = core.value_proxy(self.trace)
            set_layout(proxy, Number.of_size(size))
            nodes.append(Arithmetic("item", layout_of(proxy), (size,)))
            traced.append(self._traced(size if type(size) is int else symbols.copy_of(symbol), proxy))
            return proxy

        outputs = map_leaves(output, result)
        args, kwargs = map_leaves(self.proxy, (args, kwargs))
        self.append(function, Facts(nodes=tuple(nodes)), args, kwargs, outputs)
        return type(result)(traced) if isinstance(result, tuple) else traced[0]

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[..., Any] | None = None
    ) -> Any:
        if not (self._symbols or self.memory.measured):
            return super().call(function, args, kwargs, run)
        if name_of(function) in SIZE_QUERIES and run is None and args:
            with torch_tensors.DisableTorchFunction():
                args, kwargs = map_leaves(lambda each: self.stand_in(concrete(each)), (args, kwargs))
                result = (
                    args[0].size(0) if name_of(function).strip("_") == "len" else applier(function)(*args, **kwargs)
                )
            is_symbolic = any(isinstance(each, torch.SymInt) for each in leaves(result))
            return self.size(function, args, kwargs, result) if is_symbolic else result
        if self.memory.measured and name_of(function).strip("_") == "squeeze" and args:
            self._require_no_size_of_one(*args, **kwargs)
        if function not in (torch.tensor, torch.as_tensor):  # which take a size as any number that changes
            args, kwargs = map_leaves(_symbol, (args, kwargs))
        with symbols.keeping_sizes(name_of(function)):
            return super().call(function, args, kwargs, run)

    def _require_no_size_of_one(self, tensor: torch.Tensor, dim: Any = None, *more: Any) -> None:
        """Before `squeeze`, which on fakes keeps a dimension whose size depends on data. Each is a branch."""
        with torch_tensors.DisableTorchFunction():
            shape = self.stand_in(tensor).shape
        for at in range(len(shape)) if dim is None else map(concrete, leaves((dim, more))):
            if shape and size_of(shape[at]) is None and self.call(torch.Tensor.size, (tensor, at), {}) == 1:
                raise self.fail(Untraceable("squeeze() gives a rank that depends on data", DATA_DEPENDENT_REMEDY))

    def _on_fakes(self, function: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
        equivalent = (
            sized_calls.equivalent(name_of(function), args, kwargs) if self._symbols or self.memory.measured else None
        )
        return equivalent or super()._on_fakes(function, args, kwargs)
