"""Decides which values with several users are computed once, where Inductor would compute them in each user."""

from torch.fx import Node

# Inductor limits only the distinct ops of an inlined expression, but walks it once for each use. In a recurrence, that
# makes its time exponential.
_MAX_WALKED_OPS = 24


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
        # Recomputing from several buffers of its own size keeps them all alive, where eager keeps one. In a residual
        # network it also makes the loops of every block differ, so that none is compiled only once.
        return len(node.users) > 1 and (walked_ops > _MAX_WALKED_OPS or len(sources) > 1)


def _numel(node: Node) -> int:
    value = node.meta.get("val")
    return value.numel() if hasattr(value, "numel") else 0  # type: ignore[union-attr]
