"""Has values computed once where Inductor would compute them for each user, at a cost in memory or compile time."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from fastexec.compiler.rewrites import CASTS

aten = torch.ops.aten

_FILLS = (aten.full.default, aten.scalar_tensor.default)
# Inductor limits only the distinct ops of an inlined expression, but walks it once for each use. In a recurrence, that
# makes its time exponential.
_MAX_WALKED_OPS = 24


def share_repeated_values(module: GraphModule) -> None:
    """Merge equal pointwise ops and views, such as the mask that each attention layer converts for itself.

    Inductor would compute all the copies in one early loop, and keep them alive together.
    """
    returned = _returned_storages(module)
    first: dict[str, Node] = {}
    for node in list(module.graph.nodes):
        if node in returned or not _is_cheap(node.target):
            continue
        # repr tells 1 from 1.0 and 0.0 from -0.0, and names each operand.
        twin = first.setdefault(f"{node.target}{node.args!r}{node.kwargs!r}", node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            module.graph.erase_node(node)


def _is_cheap(target: Any) -> bool:
    tags = getattr(target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return is_pointwise or getattr(target, "is_view", False) or target in _FILLS or target in CASTS


def _returned_storages(module: GraphModule) -> set[Node]:
    """Return the nodes whose memory is an output's, which must stay distinct however equal they are."""
    nodes = [node for node in module.graph.nodes if isinstance(node.meta.get("val"), torch.Tensor)]
    storages = {node: node.meta["val"].untyped_storage() for node in nodes}
    returned = {storages[node] for node in module.graph.output_node().all_input_nodes}
    return {node for node in nodes if storages[node] in returned}


class Recomputation:
    """Follows the lowering of one graph. A stored value whose users fuse into one loop still costs no memory."""

    def __init__(self) -> None:
        self._walked_ops: dict[Node, int] = {}
        self._sources: dict[Node, set[Node]] = {}

    def should_store(self, node: Node, inlined: set[Node]) -> bool:
        """Whether to give `node` a buffer. `inlined` are those of its operands that have none."""
        size = _numel(node)
        walked_ops = self._walked_ops[node] = 1 + sum(self._walked_ops.get(operand, 1) for operand in inlined)
        reads = set(node.all_input_nodes).difference(inlined).union(*(self._sources.get(x, ()) for x in inlined))
        sources = self._sources[node] = {read for read in reads if _numel(read) >= size}
        if sum("_scaled_dot_product" in str(user.target) for user in node.users) > 1:
            return True  # each attention op would get a copy of its own
        # Recomputing from several buffers of its own size keeps them all alive, where eager keeps one. In a residual
        # network it also makes the loops of every block differ, so that none is compiled only once.
        return len(node.users) > 1 and (walked_ops > _MAX_WALKED_OPS or len(sources) > 1)


def _numel(node: Node) -> int:
    value = node.meta.get("val")
    return value.numel() if hasattr(value, "numel") else 0  # type: ignore[union-attr]
