"""Sizes that depend on data, such as that of `x[mask]`.

Fake tensors give such a size a symbol that has no value. Before the operator runs, the graph computes the value by
other operators, and a Measure gives it to the symbol. From there on it is a size like any other.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fastexec.compat import symbols
from fastexec.graph.calls import Facts, leaves
from fastexec.graph.devices import has_programs
from fastexec.graph.nodes import Assume, Measure, Node
from fastexec.graph.size_formulas import symbols_in
from fastexec.graph.values import Size

aten = torch.ops.aten


def _count_selected(tensor: torch.Tensor, indices: list[torch.Tensor | None]) -> torch.Tensor:
    return torch.count_nonzero(next(each for each in indices if each is not None))


def _count_masked(tensor: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return torch.count_nonzero(torch.broadcast_tensors(tensor, mask)[1])


def _count_distinct(tensor: torch.Tensor, *options: Any) -> torch.Tensor:
    ordered = tensor.flatten().sort().values
    return torch.count_nonzero(ordered[1:] != ordered[:-1]) + 1


#: For each operator, the function of its arguments that gives the size of its result, as a 0-dim tensor.
_COUNTERS: dict[str, Callable[..., torch.Tensor]] = {
    "aten::nonzero": torch.count_nonzero,
    "aten::index.Tensor": _count_selected,
    "aten::masked_select": _count_masked,
    "aten::_unique2": _count_distinct,
    "aten::repeat_interleave.Tensor": lambda repeats, output_size: repeats.sum(dtype=torch.int64),
}


def counter_of(op: Any, args: tuple[Any, ...], has_values: Callable[[torch.Tensor], bool]) -> Any:
    """The counter for a call, if it has one. `has_values` tells a tensor none of whose sizes depend on data."""
    counter = _COUNTERS.get(op.name())
    tensors = [each for each in leaves(args) if isinstance(each, torch.Tensor)] if counter else []
    if not tensors or not all(has_programs(each.device) for each in tensors):
        return None
    if counter is _count_selected:
        # Fakes do not predict the strides of the result for other layouts.
        is_mask = len(tensors) == 2 and tensors[1].dtype is torch.bool and tensors[1].dim() > 0
        return counter if is_mask and _is_dense_by_rows(tensors[0]) else None
    if counter in (_count_distinct, _count_masked):
        return counter if all(map(has_values, tensors)) and not tensors[0].is_complex() else None
    return counter


def _is_dense_by_rows(tensor: torch.Tensor) -> bool:
    """Whether no dimension lies inside a later one. It asks nothing of a symbol."""
    strides = [stride for stride in tensor.stride() if type(stride) is int]
    return tensor.dim() == 1 or (strides == sorted(strides, reverse=True) and type(tensor.stride(-1)) is int)


def with_assumptions(facts: Facts, measured: set[Size], fake_mode: Any) -> Facts:
    """Add an Assume to a call that has a size which depends on data.

    Once torch has assumed such a size to equal a number, new nodes have the number. The call's layouts keep the symbol.
    """
    values = [each for node in facts.nodes or () for each in (*node.reads, *node.writes)]
    has_measure = any(type(each) is Measure for each in facts.nodes or ())
    if not has_measure and measured.isdisjoint(symbols_in([*facts.layouts, *values])):
        return facts
    assume = Assume(tuple(measured), tuple(symbols.assumptions_of(fake_mode)))
    return dataclasses.replace(facts, nodes=(*(facts.nodes or ()), assume), may_fail=True)


def depends_on_data(nodes: Iterable[Node] | None) -> bool:
    return any(type(each) is Assume for each in nodes or ())
