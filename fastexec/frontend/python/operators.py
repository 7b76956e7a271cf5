"""Hands torch's operators and the properties of tensors to the recorder."""

import contextlib
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from fastexec import ops
from fastexec.compat import symbols, torch_autograd, torch_ops, torch_tensors
from fastexec.compat import thunder_core as core
from fastexec.compat.wrapper_tensors import is_wrapper
from fastexec.errors import TORCHAO_REMEDY, NeedsThunder, Pervasive, Untraceable, require_valid
from fastexec.frontend import recurrent
from fastexec.frontend.python import kinds, subclasses, versions
from fastexec.frontend.python.varying import VaryingNumber
from fastexec.graph import differentiation
from fastexec.graph.calls import Facts, leaves, map_leaves, name_of
from fastexec.graph.draft import is_array
from fastexec.graph.fakes import size_of
from fastexec.graph.repeats import RepeatingRecorder
from fastexec.graph.scalars import Scalar, TracedNumber, concrete
from fastexec.guards import records
from fastexec.guards.sources import Attribute, Call, Fixed, Source

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

#: Says which sizes of the tensor at a source are to be symbols, as `SizedRecorder.add_input` takes them.
VaryingSizes = Callable[[Source, torch.Tensor], Mapping[Hashable, Hashable]]
# A fake tensor has no answer to these, so for a tensor from outside they are asked again on each call.
_ASKED_EACH_CALL = ("is_leaf", "retains_grad", "storage_offset", "is_pinned", "is_shared")
_UNKNOWN_INSIDE = (*_ASKED_EACH_CALL, *torch_tensors.HISTORY, "grad_fn")


class GuardingRecorder(RepeatingRecorder):
    """Each tensor, array or number from outside that reaches an operator becomes a guarded input."""

    def __init__(self, tracer: "Tracer", default_device: torch.device | None) -> None:
        super().__init__(default_device)
        self.sources: list[Source] = []
        self.varying_sizes: VaryingSizes | None = None
        #: The names of the numbers that torch's own Python code has computed.
        self.torchs_numbers: set[str] = set()
        self._tracer = tracer

    def number(self, function: Callable[..., Any], args: tuple[Any, ...], kind: type) -> TracedNumber:
        result = super().number(function, args, kind)
        if self._tracer.is_inside("torch.") and function is not require_valid:
            self.torchs_numbers.add(self.proxy(result).name)
        return result

    def meet(self, value: Any) -> None:
        reads = self._tracer.reads
        source = value.source if isinstance(value, VaryingNumber) else reads.source_of(value)
        reads.unlogged += not kinds.is_tensor(value) or type(source) is Call
        if source is None:
            raise self.fail(Untraceable("a tensor or an array came from code that cannot be followed"))
        if is_array(value):
            for name in ("shape", "strides"):
                reads.track(getattr(value, name), Attribute(source, name))
            reads.track(value.dtype.str, Attribute(Attribute(source, "dtype"), "str"))
        elif kinds.is_tensor(value):
            with torch_tensors.DisableTorchFunction():
                reads.add(records.TensorIs(source, records.TensorFacts.of(value)))
        with torch_tensors.DisableTorchFunction():
            varying = self.varying_sizes(source, value) if self.varying_sizes and kinds.is_tensor(value) else None
            self.add_input(value, source.label, varying)
        self.sources.append(source)

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[..., Any] | None = None
    ) -> Any:
        for each in leaves((args, kwargs)):
            if kinds.is_tensor(each):
                self.peek(each)  # which makes it an input, and may make the first symbol
        return super().call(function, args, kwargs, run)

    def pinned_sizes(self) -> list[tuple[Source, int, int]]:
        """The tensor, rank and dimension of each symbol that has turned out to stand for one value."""
        if self.memory.has_small_size:  # as for `x[3:]` at length 3, which says nothing about other lengths
            return []
        with torch_tensors.DisableTorchFunction():
            shapes = {self.sources[at]: self.peek(self.inputs[at][1]).shape for at in self.varying_inputs}
        sizes = [(source, len(shape), *each) for source, shape in shapes.items() for each in enumerate(shape)]
        return [(*each[:3],) for each in sizes if type(each[3]) is not int and type(size_of(each[3])) is int]

    def adopt(self, fake: torch.Tensor, anew: bool = False) -> core.Proxy:
        """The proxy of a fake that no recorded call has made."""
        return self._new_proxy(fake) if anew or id(fake) not in self._proxies else self.proxy_of_fake(fake)

    def proxy_of_fake(self, fake: torch.Tensor) -> core.Proxy:
        return self._proxies[id(fake)]

    def rebind(self, tensor: torch.Tensor, fake: torch.Tensor) -> None:
        self._link(tensor, fake)

    def _record(self, function: Any, facts: Facts, args: Any, kwargs: Any, result: Any, renames: bool) -> None:
        if function is differentiation.set_requires_grad:
            facts, renames = replace(facts, uses_grad=result.requires_grad), True
        elif function in differentiation.BACKWARD_PASSES:
            given = {self.memory.buffer_of(each) for each in leaves(args) if kinds.is_tensor(each)}
            new = [each for each in result if each is not None and not self.knows(each)]
            is_alias = any(self.memory.buffer_of(each) in given for each in new)
            obstacle = self.inexactness(args[0]) or ("hands back an argument as a gradient" if is_alias else "")
            facts = replace(facts, uses_grad=True, may_fail=True, is_view=False)
            facts = replace(facts, nodes=None, obstacle=obstacle) if obstacle else facts
        super()._record(function, facts, args, kwargs, result, renames)

    def inexactness(self, outputs: Sequence[torch.Tensor]) -> str:
        """Why the derivatives of these fakes will not do for the executor, if so."""
        nodes = differentiation.history(each.grad_fn for each in outputs if self._tracer.language.exact)
        name = torch_autograd.inexact_among(nodes)
        return f"has eager's very bits for {name} only by autograd" if name else ""

    def finish(self, outputs: Sequence[Any], by: str) -> core.TraceCtx:
        return super().finish(self._tracer.gradients.finish_results(outputs), by)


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
    reads.unlogged += run is not None or name in (torch_tensors.VERSION, "grad", *_UNKNOWN_INSIDE)
    if name == torch_tensors.VERSION:
        return versions.version_of(tracer, args[0])
    if name in _UNKNOWN_INSIDE and args and kinds.is_tensor(args[0]):
        return ask_outside(tracer, function, name, args[0])
    if torch_ops.is_dynamically_quantized(function):
        raise Pervasive("it has a layer from torch.ao.quantization.quantize_dynamic", TORCHAO_REMEDY)
    if function is torch.Tensor.grad:
        return tracer.gradients.grad_of(tracer.recorder.original(args[0]))
    args, kwargs = reads.contents.up_to_date((args, kwargs))
    reads.contents.read_deep((args, tuple(kwargs.values())))
    # The functions of traced hooks are a backward pass's only other arguments.
    for leaf in leaves((args[:3] if function is differentiation.gradients else args, kwargs)):
        if not (kinds.is_tensor(leaf) or isinstance(leaf, Scalar) or is_array(leaf) or kinds.is_constant(leaf)):
            if reads.source_of(leaf) is None or not (run or isinstance(leaf, torch.Generator)):
                raise Untraceable(f"{name}() is given a {type(leaf).__name__}")
            reads.pin(leaf)
    if torch_ops.is_operator(function) and torch_ops.is_op_object(function):
        function = _resolve_op(tracer, function)
    tracer.stakes.note()
    with failing_on_fakes(tracer, name_of(function)):
        if torch_ops.is_recurrent_layer(function) and run is None:
            return recurrent.record(tracer.recorder, function, args, kwargs, tracer.language.exact, tracer.sequences)
        if run is None and any(map(is_wrapper, leaves((args, kwargs)))):
            reads.unlogged += 1
            return subclasses.record(tracer, function, args, kwargs)
        return tracer.recorder.call(function, args, kwargs, run)


@contextlib.contextmanager
def failing_on_fakes(tracer: "Tracer", name: str) -> Iterator[None]:
    try:
        yield
    except Untraceable:
        raise
    except symbols.NeedsValue:
        remedy = "keep that number in a tensor"
        raise Untraceable(f"a derivative in {name}() computes with a number that changes", remedy) from None
    except Exception as error:
        # The traced code must not catch it: real tensors might not have raised it.
        limit = torch_tensors.limit_of_fakes(error, name)
        summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
        tracer.give_up(
            limit or Untraceable(f"{name}() fails on fake tensors ({summary})"), may_be_users_error=not limit
        )


def _resolve_op(tracer: "Tracer", op: Any) -> Any:
    """An op can be defined again, with another schema or fake kernel; its old handles then dangle."""
    path = torch_ops.path_of(op)
    if path[0] == "aten":
        return op
    tracer.portability.tie_to_process("it calls a custom op, whose fake kernel a restart might change")
    source: Source = Fixed(torch.ops, "torch.ops")
    current = torch.ops
    for name in path:
        source, current = Attribute(source, name), getattr(current, name)
    tracer.reads.add(records.Is(source, current))
    if isinstance(current, torch_ops.OpOverload) and ops.definition_of(current) is not None:
        definition = Call(ops.definition_of, source, label=f"the definition of {source.label}")
        tracer.reads.add(records.Is(definition, ops.definition_of(current)))
    return current


def ask_outside(tracer: "Tracer", function: Any, name: str, tensor: torch.Tensor) -> Any:
    recorder = tracer.recorder
    source = tracer.reads.source_of(tensor := recorder.original(tensor))
    with torch_tensors.DisableTorchFunction():
        if name in ("is_leaf", "retains_grad", "grad_fn"):
            fake = recorder.stand_in(tensor)
            # Unless it needed a gradient when it came, all of its history is the trace's.
            if source is None or not tensor.requires_grad:
                if name == "grad_fn" and not fake.is_leaf:
                    raise Untraceable("it uses Tensor.grad_fn")
                return getattr(fake, name)
            if name == "grad_fn" and tracer.reads.read(tensor.is_leaf, Attribute(source, "is_leaf")):
                return None
        if (
            source is None
            or name not in _ASKED_EACH_CALL
            or (name != "is_leaf" and tracer.gradients.has_other_data(tensor))
        ):
            raise Untraceable(f"it uses Tensor.{name}")
        if isinstance(function, types.GetSetDescriptorType):
            return tracer.reads.read(getattr(tensor, name), Attribute(source, name))
        return tracer.reads.read(function(tensor), Call(function, source))


def call_symbol(tracer: "Tracer", symbol: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record a call of another executor's operator."""
    if symbol.executor is None:
        raise NeedsThunder(f"it calls Thunder's symbol {symbol.name}")
    tracer.stakes.note()
    args, kwargs = tracer.contents.up_to_date((args, kwargs))
    tracer.contents.read_deep((args, tuple(kwargs.values())))
    tracer.reads.pin(tuple(leaf for leaf in leaves((args, kwargs)) if not kinds.is_tensor(leaf)))
    return tracer.recorder.call_symbol(symbol, *map_leaves(concrete, (args, kwargs)))
