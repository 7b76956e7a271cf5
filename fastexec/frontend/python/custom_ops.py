"""Calls of operators that are not ATen's. A program can make one, and also run its derivative if that is plain."""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import custom_op_parts, torch_ops, torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import functions
from fastexec.graph.calls import facts_of, make_call, map_leaves
from fastexec.graph.nodes import AtenCall
from fastexec.guards import records
from fastexec.guards.sources import Call, Fixed

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer


def check_derivative(tracer: "Tracer", args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """The call has just been recorded. Unless its derivative only calls torch, it is left to lean code."""
    body = tracer.recorder.body
    call, facts = body[-1], facts_of(body[-1])
    if not (facts.custom_op and facts.uses_grad and facts.nodes and torch_ops.is_op_object(call.sym.function)):
        return
    (node,) = facts.nodes
    assert type(node) is AtenCall
    if tracer.is_in_backward and custom_op_parts.derivative_of(node.op) is None:
        return  # only a second derivative would need one, and that raises as in eager
    if not _has_plain_derivative(tracer, node.op, args, kwargs, result):
        facts = dataclasses.replace(
            facts, nodes=None, obstacle="has a derivative that does more than to call torch", location=tracer.location
        )
        body[-1] = make_call(call.sym.name, call.sym.function, facts, call.args, call.kwargs, call.output)


def _has_plain_derivative(tracer: "Tracer", op: Any, args: Any, kwargs: Any, result: Any) -> bool:
    derivative, recorder = custom_op_parts.derivative_of(op), tracer.recorder
    inputs = custom_op_parts.inputs_of(op, args, kwargs)
    if derivative is None or inputs is None:
        return False
    for part, function in enumerate(derivative):
        question = Call(custom_op_parts.part_of_derivative, Fixed(op), Fixed(part), label=f"the derivative of {op}")
        tracer.reads.add(records.Is(question, function))
    setup, backward = derivative
    with torch_tensors.DisableTorchFunction():
        inputs, result = map_leaves(recorder.stand_in, (inputs, result))
        ctx = functions.new_context(inputs)
    if setup is not None and not _sets_up_plainly(tracer, setup, ctx, inputs, result):
        return False
    as_function = type(op.__name__, (torch.autograd.Function,), {"backward": staticmethod(backward)})
    return functions.rely_on_stateless_backward(tracer, as_function, ctx, result)


def _sets_up_plainly(tracer: "Tracer", setup: Any, ctx: Any, inputs: Any, result: Any) -> bool:
    effects = len(tracer.writes.effects)
    tracer.reads.adopt(setup, "setup_context")
    with tracer.recorder.scratch() as scratch, torch.no_grad():
        tracer.call(setup, ctx=ctx, inputs=inputs, output=result)
    if len(tracer.writes.effects) > effects:
        raise Untraceable("the setup_context of a custom op changes Python state")
    return not scratch.calls and functions.holds_only_own_values(tracer, vars(ctx))
