"""Finds where a trace forks into heads: results that depend on different tensors, such as a policy and a value.

A loss may use one head only, so each needs an autograd node of its own. If a stage ends at the fork, the trunk gets one
too, and its backward pass runs once, on the sum of the heads' gradients.
"""

from collections import defaultdict
from collections.abc import Sequence

from fastexec.compat import thunder_core as core
from fastexec.graph.calls import facts_of, leaves, tensors_in
from fastexec.graph.differentiation import BACKWARD_PASSES
from fastexec.thunder.closure import Histories, given_a_graph
from fastexec.thunder.partition import names_in

#: Each fork costs a program and some nodes. With more, as in a loop, it is cheaper that each head goes back through the
#: trunk by itself.
MOST_FORKS = 4


class Heads:
    """Knows what lies behind each *root* of a trace: a tensor at which a backward pass can start."""

    def __init__(self, trace: core.TraceCtx, histories: Histories) -> None:
        self._calls, self._histories = core.body_of(trace), histories
        passes = [bsym for bsym in self._calls if getattr(bsym.sym, "function", None) in BACKWARD_PASSES]
        starts = leaves([trace.output, trace.args, *(bsym.args[0] for bsym in passes)])
        roots = {each.name: each for each in tensors_in(starts) if histories.carries(each)}
        self._exposed = set(map(histories.base, roots))
        self._inputs = names_in(trace.args)
        self._behind = {name: histories.behind([root]) for name, root in roots.items()}
        #: For each root, the names of the tensors that its calls take.
        self._taken = {
            name: names_in(each for at in calls for each in self._calls[at].flat_proxy_args)
            for name, calls in self._behind.items()
        }
        self._weights = {each.name for each in tensors_in(trace.args) if each.requires_grad}

    def always_reached(self, tensor: core.Proxy, among: Sequence[core.Proxy]) -> set[int]:
        """The positions in `among` of the tensors that lie behind every root that `tensor` lies behind."""
        users = [taken for taken in self._taken.values() if tensor.name in taken]
        if not users or self._histories.base(tensor.name) in self._exposed:
            return set()
        return {at for at, each in enumerate(among) if all(each.name in taken for taken in users)}

    def forks(self) -> set[int]:
        """The positions before which a stage should end."""
        #: For each call, the heads that it lies behind. Roots with the same weights behind them are one head.
        heads: dict[int, set[frozenset[str]]] = defaultdict(set)
        for name, calls in self._behind.items():
            weights = frozenset(self._taken[name] & self._weights)
            for at in calls:
                heads[at].add(weights)
        base, made, written, forks = self._histories.base, dict[str, int](), dict[str, int](), set[int]()
        for at in sorted(heads):
            bsym = self._calls[at]
            for name in names_in(bsym.flat_proxy_args):
                last = max(made.get(name, -1), written.get(base(name), -1))
                if last >= 0 and heads[last] != heads[at]:
                    forks.add(last + 1)
            # A view of an input is no trunk: it costs nothing to take again.
            if not (facts_of(bsym).is_view and base(bsym.flat_proxy_args[0].name) in self._inputs):
                made |= dict.fromkeys(names_in(bsym.flat_proxy_outs), at)
            written |= dict.fromkeys(map(base, given_a_graph(bsym)), at)
        return forks if len(forks) <= MOST_FORKS else set()
