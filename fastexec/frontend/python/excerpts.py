"""Turns some recorded calls into a function, for autograd to call later: a hook, or the function of a checkpoint."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fastexec.codegen.lean import write_function
from fastexec.compat import thunder_core as core
from fastexec.errors import Untraceable
from fastexec.graph.calls import facts_of
from fastexec.graph.differentiation import BACKWARD_PASSES, set_requires_grad
from fastexec.graph.draft import Draft
from fastexec.graph.nodes import Arithmetic, AtenCall
from fastexec.graph.values import Buffer
from fastexec.state import Modes


class Excerpt(NamedTuple):
    function: Callable[..., Any]  # of the parameters, and then of the captured values
    captured: list[Any]  # the tensors and numbers that it takes from the rest of the trace


def excerpt_of(
    recorder: Draft,
    calls: Sequence[core.BoundSymbol],
    parameters: Sequence[core.Proxy],
    outputs: Sequence[core.Proxy],
    what: str,
) -> Excerpt:
    """Raises Untraceable unless the calls can run on fakes, and again, without changing anything. `what` names them."""
    own = set[Buffer]()
    for bsym in calls:
        facts = facts_of(bsym)
        if facts.nodes is None or facts.opaque or bsym.sym.function in (*BACKWARD_PASSES, set_requires_grad):
            raise Untraceable(f"{what} does more than to call torch on tensors")
        if not all(type(node) is AtenCall or (type(node) is Arithmetic and not node.reads) for node in facts.nodes):
            raise Untraceable(f"{what} computes with Python's numbers")
        if any(buffer not in own for buffer, _ in facts.writes):
            raise Untraceable(f"{what} writes to a tensor that it has not made")
        own.update(each.buffer for node in facts.nodes for each in node.writes)
    made = {each.name for each in (*parameters, *(out for bsym in calls for out in bsym.flat_proxy_outs))}
    used = (*(each for bsym in calls for each in bsym.flat_proxy_args), *outputs)
    captured = list({each.name: each for each in used if each.name not in made}.values())
    trace = core.assemble(recorder.trace, "excerpt", (*parameters, *captured), calls, list(outputs), "fastexec")
    return Excerpt(write_function(trace, Modes.current()), recorder.values_of(captured))
