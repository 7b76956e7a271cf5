"""Rewrites of whole traces that keep their results."""

from collections.abc import Sequence

from fastexec.compat import thunder_core as core
from fastexec.graph.calls import (
    TorchCall,
    facts_of,
    layout_of,
    map_leaves,
    name_of,
)

_SAME_START = ("t", "transpose", "permute", "view", "_unsafe_view", "expand", "squeeze", "unsqueeze", "alias")


def without_round_trips(body: Sequence[core.BoundSymbol], output: object) -> tuple[list[core.BoundSymbol], object]:
    """Drop each view that leads back to a tensor that it came from, as derivatives often do with `t`."""
    chains: dict[str, list[core.Proxy]] = {}  # for a view, the tensors behind it that start at the same address
    replaced: dict[str, core.Proxy] = {}

    def current(value: object) -> object:
        return replaced.get(value.name, value) if isinstance(value, core.Proxy) else value

    kept = []
    for bsym in body:
        args, kwargs = map_leaves(current, (bsym.args, bsym.kwargs))
        if isinstance(bsym.sym, TorchCall) and facts_of(bsym).is_view and name_of(bsym.sym.function) in _SAME_START:
            chain = chains[bsym.output.name] = [*chains.get(args[0].name, ()), args[0]]
            same = next((each for each in chain if layout_of(each) == layout_of(bsym.output)), None)
            if same is not None:
                replaced[bsym.output.name] = same
                continue
        kept.append(bsym.from_bsym(args=args, kwargs=kwargs))
    return kept, map_leaves(current, output)
