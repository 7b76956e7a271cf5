"""An autograd Function whose forward has state: it writes to tensors or Python objects, or reads tensors of its own.

Such a forward cannot run a second time, so its calls join the trace like any others. One more call then *attaches* the
Function's backward to their results. That is a Function too, whose forward only hands on what it is given.
"""

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import torch_autograd
from fastexec.frontend.python import kinds, operators
from fastexec.graph.calls import leaves, map_leaves

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

#: The results and the attributes of `ctx` for the forward that is about to run. As arguments, they would be counted in
#: `needs_input_grad`.
_handed_over = contextvars.ContextVar[tuple[Any, dict[str, Any]]]("handed_over")


def _forward(ctx: Any, *args: Any) -> Any:
    """Autograd gives a result its history in place, so each that is no argument is copied."""
    outputs, attributes = _handed_over.get()
    new = [each for each in leaves(outputs) if kinds.is_tensor(each) and all(each is not other for other in args)]
    copies = {id(each): each.clone() for each in new}

    def copied(value: Any) -> Any:
        return map_leaves(lambda each: copies.get(id(each), each), value)

    for name, value in attributes.items():
        setattr(ctx, name, copied(value) if any(map(kinds.is_tensor, leaves(value))) else value)
    return copied(outputs)


def _attaching(cls: Any, fixed: dict[str, Any], reads_state: bool) -> Callable[..., Any]:
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(lambda *args: cls.backward(*args))}
    stand_in: Any = type(cls.__name__, (torch.autograd.Function,), methods)

    def attach(outputs: Any, args: Any, attributes: dict[str, Any]) -> Any:
        token = _handed_over.set((outputs, fixed | attributes))
        try:
            return stand_in.apply(*args)
        finally:
            _handed_over.reset(token)

    attach.__name__ = attach.__qualname__ = f"attach_{cls.__name__}"
    vars(attach)["backward_reads_state"] = reads_state
    return attach


def is_fixed(tracer: "Tracer", value: Any) -> bool:
    """Whether every call can put this very object on `ctx`."""
    is_object = not (kinds.is_tensor(value) or kinds.container_base(value))
    return kinds.is_constant(value) or (is_object and tracer.reads.source_of(value) is not None)


def can_attach(tracer: "Tracer", ctx: Any, args: Any, outputs: Any, effects: list[Any]) -> bool:
    """`effects` are the Python writes of the forward."""
    results = list(outputs) if type(outputs) is tuple else [outputs]
    held = leaves([each for each in torch_autograd.context_of(ctx).values() if not is_fixed(tracer, each)])
    if torch_autograd.dirty_outputs(ctx) or not all(map(kinds.is_tensor, results)):
        return False
    if not all(kinds.is_constant(each) or kinds.is_tensor(each) for each in held):
        return False
    if any(each is result for _, given in effects for each in leaves(given) for result in results):
        return False  # in eager, the tensor that it has stored gets the history
    if len(results) == 1 and any(results[0] is each for each in args):
        return True
    memory = tracer.recorder.memory
    buffers = {memory.buffer_of(each) for each in results}
    taken = {memory.buffer_of(each) for each in args if kinds.is_tensor(each)} | memory.inputs
    return len(buffers - taken) == len(results) and all(memory.value_of(each) for each in results)


def attach(tracer: "Tracer", cls: Any, ctx: Any, args: Any, outputs: Any, reads_state: bool) -> Any:
    context = torch_autograd.context_of(ctx)
    fixed = {name: value for name, value in context.items() if is_fixed(tracer, value)}
    tracer.reads.pin(tuple(fixed.values()))
    tensors = [each if kinds.is_tensor(each) else None for each in args]
    others = {name: value for name, value in context.items() if name not in fixed}
    return operators.record(tracer, _attaching(cls, fixed, reads_state), (outputs, tensors, others), {})
