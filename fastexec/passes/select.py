"""Replaces each ATen call that the table has a rule for by instructions of the kernel library."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fastexec.compat import torch_ops
from fastexec.graph.nodes import Arithmetic, AtenCall, Graph, Kernel, Node, Primitive
from fastexec.graph.values import Number, Size, Value, may_overlap
from fastexec.passes.table import MOST_DIMENSIONS, RULES, Declined, require


class Emitter:
    """What a rule writes its instructions with."""

    def __init__(self, call: AtenCall, exact: bool, has_rival: bool = True) -> None:
        self.call, self.exact = call, exact
        #: Whether ATen is there to take the sizes at which it is faster. For an exported program it is not.
        self.has_rival = has_rival
        self.nodes: list[Node] = []

    @property
    def out(self) -> Value:
        """Where the first result goes. For an in-place operator, that is the argument that it writes to."""
        out = self.call.results[0]
        assert out is not None
        return out

    def step(self, name: str, out: Value, *operands: Any) -> Value:
        """An elementwise primitive. The operands broadcast to `out`; Python numbers must come from `scalar`."""
        given = tuple(each.expanded(out.sizes) if isinstance(each, Value) else each for each in operands)
        self.nodes.append(Primitive(name, out, given))
        return out

    def kernel(
        self,
        name: str,
        writes: Sequence[Value],
        reads: Sequence[Value],
        ints: Sequence[Size] = (),
        floats: Sequence[float] = (),
        *,
        may_decline: bool = False,
        may_fail: bool = False,
        draws: bool = False,
    ) -> None:
        """With any of the flags, it must be all that the rule emits. `may_fail` is for data that eager refuses."""
        require(all(each.ndim <= MOST_DIMENSIONS for each in (*writes, *reads)))
        otherwise = self.call if may_decline or may_fail or draws else None
        operands = tuple(writes), tuple(reads), tuple(ints), tuple(floats)
        self.nodes.append(Kernel(name, *operands, otherwise=otherwise, may_fail=may_fail, draws=draws))

    def aten(self, op: Any, out: Value | Sequence[Value], *args: Any, **kwargs: Any) -> None:
        """Another operator, by its rules or else the dispatcher. `out` is on a new buffer, unless `op` is in place."""
        results = (out,) if isinstance(out, Value) else tuple(out)
        written = tuple(torch_ops.written_arguments(op, args, kwargs))
        call = AtenCall(op, torch_ops.all_arguments(op, args, kwargs), results, written)
        self.nodes += lowered(call, self.exact, self.has_rival)

    def scalar(self, number: Any, dtype: torch.dtype, *, checked: bool = True) -> Any:
        """A Python number, a `Number` or a size, as an operand of `dtype`: a Python number or a 0-dim value.

        torch refuses a Scalar argument that the dtype cannot hold, but not a number in the place of a tensor.
        """
        if isinstance(number, (bool, int, float)):
            require(not checked or _fits(number, dtype))
            return number
        require(not isinstance(number, complex) and dtype in (torch.float32, torch.float64, torch.int64, torch.bool))
        if isinstance(number, Number) and number.dtype is dtype and dtype is not torch.int64:  # an int may not fit
            return number
        require(dtype is not torch.int64 or not isinstance(number, Number) or number.dtype is not torch.float64)
        out = Value.fresh((), dtype)
        self.nodes.append(Arithmetic("convert" if checked else "item", out, (number,)))
        return out


def _fits(number: float, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    return dtype is torch.bool or torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _is_plain(call: AtenCall) -> bool:
    """Whether its writes leave what it reads alone, except element for element. torch decides about other calls."""
    for out in call.written:
        if out.repeats_elements or any(each != out and may_overlap(each, out) for each in call.reads):
            return False
    return all(each.ndim <= MOST_DIMENSIONS and not each.is_lazy for each in (*call.reads, *call.writes))


def lowered(call: AtenCall, exact: bool, has_rival: bool = True) -> list[Node]:
    rules = RULES.get(torch_ops.overload_name(call.op), ())
    if rules and call.is_on_host and _is_plain(call):
        dtypes = {each.dtype for each in (*call.reads, *call.writes) if not isinstance(each, Number)}
        for rule in rules:
            if (rule.exact or not exact) and dtypes.issubset(rule.dtypes):
                emit = Emitter(call, exact, has_rival)
                try:
                    rule.lower(emit, *call.args)
                except Declined:
                    continue
                return emit.nodes
    return [call]


def select_kernels(graph: Graph, exact: bool, has_rival: bool = True) -> Graph:
    parts = (lowered(node, exact, has_rival) if type(node) is AtenCall else (node,) for node in graph.nodes)
    return replace(graph, nodes=[new for part in parts for new in part])
