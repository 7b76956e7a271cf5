"""Edits to a region's aten graph that make Inductor's code fail and round where eager does."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from fastexec.compat import inductor
from fastexec.compiler.region import Spec

aten = torch.ops.aten

# Ops that refuse a negative index in eager, where Inductor may count it from the end: the index's position.
STRICT_INDEX = {
    aten.embedding.default: 1,
    aten.gather.default: 2,
    aten.index_add.default: 2,
    aten.index_copy.default: 2,
    aten.index_select.default: 2,
    **{
        getattr(packet, overload): 2
        for packet, overloads in (
            (aten.scatter, ("src", "value", "reduce", "value_reduce")),
            (aten.scatter_add, ("default",)),
            (aten.scatter_reduce, ("two",)),
        )
        for overload in overloads
    },
}

CASTS = (inductor.to_copy, torch.ops.prims.convert_element_type.default)
_HALF_TYPES = (torch.bfloat16, torch.float16)
_DIVISIONS = (
    aten.div,
    aten.floor_divide,
    aten.fmod,
    aten.remainder,
    torch.ops.prims.div,
    torch.ops.prims.fmod,
    torch.ops.prims.remainder,
)


def refuse_negative_indices(module: GraphModule) -> None:
    """Move each negative index past the end, where the bounds check catches it."""
    for node in list(module.graph.nodes):
        if node.target in STRICT_INDEX:
            position = STRICT_INDEX[node.target]
            index = node.args[position]
            redirect = inductor.trace(_past_the_end_if_negative, [index.meta["val"]], {})
            node.update_arg(position, _inline(redirect, [index], before=node))


def _past_the_end_if_negative(index: torch.Tensor) -> torch.Tensor:
    return torch.where(index < 0, torch.iinfo(index.dtype).max, index)


def keep_integer_divisions(module: GraphModule) -> None:
    """Leave to torch's own kernel each integer division that could trap, which would kill the process."""
    for node in module.graph.nodes:
        if getattr(node.target, "overloadpacket", None) not in _DIVISIONS:
            continue
        dtype, divisor = node.meta["val"].dtype, node.args[1]
        if dtype.is_floating_point or dtype.is_complex:
            continue
        if not (isinstance(divisor, int) and 0 < divisor <= torch.iinfo(dtype).max):
            node.meta[inductor.KEEP_LIBRARY] = True


def keep_half_precision_ops(module: GraphModule) -> None:
    """Leave to torch's own kernels each step that rounds to a half type on the CPU, which a fused loop would skip."""
    for node in module.graph.nodes:
        rounds = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in CASTS
        value = node.meta.get("val")
        if rounds and isinstance(value, torch.Tensor) and value.dtype in _HALF_TYPES and value.is_cpu:
            node.meta[inductor.KEEP_LIBRARY] = True


def decompose(module: GraphModule, postponed: Collection[Any], table: Mapping[Any, Callable[..., Any]]) -> None:
    """Apply the decompositions that were `postponed` so that other passes could see those ops whole."""
    traced: dict[str, GraphModule] = {}
    for node in list(module.graph.nodes):
        if node.target not in postponed:
            continue
        operands = node.all_input_nodes
        signature = _signature(node)
        if signature not in traced:
            traced[signature] = inductor.trace(_caller(node), [operand.meta["val"] for operand in operands], table)
        node.replace_all_uses_with(_inline(traced[signature], operands, before=node))
        module.graph.erase_node(node)


def _signature(node: Node) -> str:
    """All that a decomposition of `node` can depend on."""
    operands = node.all_input_nodes
    call = map_arg((node.args, node.kwargs), lambda x: f"{operands.index(x)} {Spec.of(x.meta['val'])}")
    return f"{node.target}{call}"


def _caller(node: Node) -> Callable[..., torch.Tensor]:
    def call(*tensors: torch.Tensor) -> torch.Tensor:
        values = dict(zip(node.all_input_nodes, tensors, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    return call


def _inline(piece: GraphModule, operands: list[Node], *, before: Node) -> Any:
    """Copy the graph of `piece` in front of a node, and return the copy of its result."""
    placeholders = piece.graph.find_nodes(op="placeholder")
    with before.graph.inserting_before(before):
        return before.graph.graph_copy(piece.graph, dict(zip(placeholders, operands, strict=True)))
