"""Rewrites of whole traces that keep their results."""

import functools
import operator
from collections.abc import Sequence

import torch

from fastexec.codegen.cheapen import ARITHMETIC
from fastexec.compat import thunder_core as core
from fastexec.graph.calls import (
    Facts,
    TorchCall,
    facts_of,
    layout_of,
    make_call,
    map_leaves,
    name_of,
    set_layout,
    tensors_in,
)
from fastexec.graph.values import Value

_SAME_START = ("t", "transpose", "permute", "view", "_unsafe_view", "expand", "squeeze", "unsqueeze", "alias")


def numbers_as_tensors(trace: core.TraceCtx) -> tuple[list[core.BoundSymbol], list[core.BoundSymbol]]:
    """Let arithmetic take each number that the trace is given as a 0-dim tensor, so that it can be compiled.

    Returns the calls that make those tensors, and the new body.
    """
    numbers = {proxy.name for proxy in trace.args if not isinstance(proxy, core.TensorProxy)}
    conversions: dict[str, core.BoundSymbol] = {}
    body = core.body_of(trace)
    for position, bsym in enumerate(body):
        number = next((each for each in bsym.flat_proxy_args if each.name in numbers), None)
        if number is not None and _is_float_arithmetic(bsym):
            if number.name not in conversions:
                conversions[number.name] = _conversion(trace, number)
            args = tuple(conversions[number.name].output if each is number else each for each in bsym.args)
            facts = facts_of(bsym)
            body[position] = make_call(bsym.sym.name, bsym.sym.function, facts, args, {}, bsym.output)
    return list(conversions.values()), body


def _is_float_arithmetic(bsym: core.BoundSymbol) -> bool:
    """Whether torch would treat a 0-dim float64 tensor just as it does the number."""
    facts, operands = facts_of(bsym), tensors_in(bsym.args)
    if facts.opaque or facts.irregular or bsym.kwargs or len(bsym.args) != 2 or len(operands) != 1:
        return False
    if name_of(bsym.sym.function).strip("_") not in ARITHMETIC or bsym.sym.function is operator.truediv:
        return False
    layout = layout_of(operands[0])
    keeps_dtype = layout.dtype is torch.float64 or (layout.dtype is torch.float32 and bool(layout.sizes))
    return keeps_dtype and layout.device.type in ("cpu", "cuda")


_as_tensor = functools.partial(torch.scalar_tensor, dtype=torch.float64, device=torch.device("cpu"))


def _conversion(trace: core.TraceCtx, number: core.Proxy) -> core.BoundSymbol:
    example = _as_tensor(0)
    tensor = core.tensor_proxy(trace, example)
    set_layout(tensor, Value.fresh((), torch.float64))
    return make_call("number_as_tensor", _as_tensor, Facts(), (number,), {}, tensor)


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
