"""Hands torch's operators, tensor properties and custom autograd Functions to the recorder."""

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastexec import ops
from fastexec.compat import torch_autograd, torch_ops, torch_tensors
from fastexec.errors import NeedsThunder, Untraceable
from fastexec.frontend.python import kinds
from fastexec.frontend.python.reads import VaryingNumber
from fastexec.graph.calls import leaves, map_leaves, name_of
from fastexec.graph.fakes import NonLeaf
from fastexec.graph.recorder import Recorder, is_array
from fastexec.graph.scalars import Scalar, concrete
from fastexec.guards import records
from fastexec.guards.sources import Attribute, Call, Fixed, Source

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

# A fake tensor has no answer to these, so for a tensor from outside they are asked again on each call.
_ASKED_EACH_CALL = ("grad", "is_leaf", "storage_offset", "is_pinned", "is_shared")
_UNKNOWN_INSIDE = (*_ASKED_EACH_CALL, *torch_tensors.HISTORY, "grad_fn", "backward", "register_hook")


class GuardingRecorder(Recorder):
    """Each tensor, array or number from outside that reaches an operator becomes a guarded input."""

    def __init__(self, tracer: "Tracer", default_device: torch.device | None) -> None:
        super().__init__(default_device)
        self.sources: list[Source] = []
        self._tracer = tracer

    def meet(self, value: Any) -> None:
        reads = self._tracer.reads
        source = value.source if isinstance(value, VaryingNumber) else reads.source_of(value)
        if source is None:
            raise self.fail(Untraceable("a tensor or an array came from code that cannot be followed"))
        if is_array(value):
            for name in ("shape", "strides"):
                reads.track(getattr(value, name), Attribute(source, name))
            reads.track(value.dtype.str, Attribute(Attribute(source, "dtype"), "str"))
        elif kinds.is_tensor(value):
            with torch_tensors.DisableTorchFunction():
                reads.add(records.TensorIs(source, records.TensorFacts.of(value)))
        self.add_input(value, source.label)
        self.sources.append(source)


class RecordingMode(torch.overrides.TorchFunctionMode):
    """Catches what code written in C does to tensors, as `sum` does."""

    def __init__(self, tracer: "Tracer") -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if not any(map(kinds.is_tensor, leaves((args, kwargs or {})))):
            return func(*args, **(kwargs or {}))
        if name_of(func) == "__get__":
            return tensor_property(self._tracer, args[0], func.__self__)
        return self._tracer.call(func, *args, **(kwargs or {}))


def tensor_property(tracer: "Tracer", tensor: torch.Tensor, descriptor: Any) -> Any:
    return record(tracer, descriptor, (tensor,), {})


def record(
    tracer: "Tracer",
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    run: Callable[..., Any] | None = None,
) -> Any:
    reads, name = tracer.reads, name_of(function)
    if name in _UNKNOWN_INSIDE and args and kinds.is_tensor(args[0]):
        return _ask_outside(tracer, function, name, args[0])
    reads.read_deep((args, tuple(kwargs.values())))
    for leaf in leaves((args, kwargs)):
        if not (kinds.is_tensor(leaf) or isinstance(leaf, Scalar) or is_array(leaf) or kinds.is_constant(leaf)):
            if reads.source_of(leaf) is None or not (run or isinstance(leaf, torch.Generator)):
                raise Untraceable(f"{name}() is given a {type(leaf).__name__}")
            reads.pin(leaf)
    if torch_ops.is_operator(function) and torch_ops.is_op_object(function):
        function = _resolve_op(tracer, function)
    tracer.note_exception_handlers()
    try:
        return tracer.recorder.call(function, args, kwargs, run)
    except Untraceable:
        raise
    except Exception as error:
        # The traced code must not catch it: real tensors might not have raised it.
        limit = torch_tensors.limit_of_fakes(error, name_of(function))
        summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
        tracer.give_up(
            limit or Untraceable(f"{name}() fails on fake tensors ({summary})"), may_be_users_error=not limit
        )


def _resolve_op(tracer: "Tracer", op: Any) -> Any:
    """An op can be defined again, with another schema or fake kernel; its old handles then dangle."""
    path = torch_ops.path_of(op)
    if path[0] == "aten":
        return op
    source: Source = Fixed(torch.ops, "torch.ops")
    current = torch.ops
    for name in path:
        source, current = Attribute(source, name), getattr(current, name)
    tracer.reads.add(records.Is(source, current))
    if isinstance(current, torch_ops.OpOverload) and ops.definition_of(current) is not None:
        definition = Call(ops.definition_of, source, label=f"the definition of {source.label}")
        tracer.reads.add(records.Is(definition, ops.definition_of(current)))
    return current


def _ask_outside(tracer: "Tracer", function: Any, name: str, tensor: torch.Tensor) -> Any:
    source = tracer.reads.source_of(tensor)
    with torch_tensors.DisableTorchFunction():
        if source is None and name == "is_leaf":
            return tensor.is_leaf
        if source is None or name not in _ASKED_EACH_CALL:
            raise Untraceable(f"it uses Tensor.{name}")
        if isinstance(function, types.GetSetDescriptorType):
            return tracer.reads.read(getattr(tensor, name), Attribute(source, name))
        return tracer.reads.read(function(tensor), Call(function, source))


def apply_function(tracer: "Tracer", cls: Any, *args: Any, **kwargs: Any) -> Any:
    """A custom autograd Function runs as it is on each call. Its forward is traced only for shapes and guards."""
    recorder = tracer.recorder

    def run(*fakes: Any, **keywords: Any) -> Any:
        needs_grad = [kinds.is_tensor(each) and each.requires_grad and torch.is_grad_enabled() for each in fakes]
        ctx: Any = torch.autograd.function.FunctionCtx()
        ctx.needs_input_grad = tuple(needs_grad)
        forward, effects = tracer.call(getattr, cls, "forward"), len(tracer.writes.effects)
        reads_of_writes, given = tracer.reads.reads_of_writes, map_leaves(id, (fakes, keywords))
        with recorder.scratch(), torch.no_grad():
            if torch_autograd.has_separate_context_setup(cls):
                outputs = tracer.call(forward, *fakes, **keywords)
                tracer.call(tracer.call(getattr, cls, "setup_context"), ctx, fakes, outputs)
            else:
                outputs = tracer.call(forward, ctx, *fakes, **keywords)
            outputs = map_leaves(recorder.stand_in, outputs)
        if len(tracer.writes.effects) > effects or map_leaves(id, (fakes, keywords)) != given:
            raise Untraceable(f"{cls.__name__}.forward changes Python state")
        if tracer.reads.reads_of_writes > reads_of_writes:  # a call replays its writes after the operations
            raise Untraceable(f"{cls.__name__}.forward reads Python state that the function changed before")
        unchanged = {
            id(recorder.stand_in(each) if recorder.knows(each) else each) for each in torch_autograd.marked_outputs(ctx)
        }

        def output(each: Any) -> Any:
            if not kinds.is_tensor(each) or id(each) in unchanged:
                return each
            if any(needs_grad) and (each.is_floating_point() or each.is_complex()):
                return NonLeaf.apply(each.detach().requires_grad_())
            return each.detach()

        return map_leaves(output, outputs)

    return record(tracer, cls.apply, args, kwargs, run)


def call_symbol(tracer: "Tracer", symbol: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record a call of another executor's operator."""
    if symbol.executor is None:
        raise NeedsThunder(f"it calls Thunder's symbol {symbol.name}")
    tracer.reads.read_deep((args, tuple(kwargs.values())))
    tracer.reads.pin(tuple(leaf for leaf in leaves((args, kwargs)) if not kinds.is_tensor(leaf)))
    return tracer.recorder.call_symbol(symbol, *map_leaves(concrete, (args, kwargs)))
