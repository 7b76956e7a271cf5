"""The one caller of torch.compile."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Generic, TypeVar

import torch
from torch.fx import GraphModule

from fastexec.compat import inductor
from fastexec.compiler.region import CompileError, Region, Spec, summarize
from fastexec.source import define

T = TypeVar("T")

# Dynamo keeps a record for each file name, so all regions share one. It must be a name that linecache knows:
# any other function is wrapped in a frame whose code, and so whose limit on recompiles, is common to all.
_NAMESAKE = define("region", "def region(): ...", {})


@dataclass(frozen=True)
class Capture(Generic[T]):
    """What a backend made of a region's graph, and how the graph's inputs and outputs map to the region's."""

    result: T
    arguments: list[int | torch.Tensor]  # for each input of the graph: a position in the region's, or a constant
    order: list[int]  # for each output of the region: a position in the graph's
    outputs: list[Spec]  # of the region


@dataclass(frozen=True)
class _Marker:
    """Stands for an output of the graph, which never runs."""

    position: int


def capture(
    region: Region, inputs: Sequence[torch.Tensor], consume: Callable[[GraphModule, list[torch.Tensor]], T]
) -> Capture[T] | None:
    """Trace `region` and call `consume` on its graph, as a backend. Return None if the region has no ops."""
    results: list[T] = []
    errors: list[Exception] = []
    specs: list[Spec] = []
    seen: list[torch.Tensor] = []

    def reveal(*arguments: torch.Tensor) -> list[_Marker]:
        seen.extend(arguments)
        return [_Marker(position) for position in range(len(specs))]

    def backend(module: GraphModule, examples: list[torch.Tensor]) -> Callable[..., Any]:
        # Dynamo would log an exception from here, and wrap or even suppress it.
        try:
            specs.extend(output_specs(module))
            results.append(consume(module, examples))
        except inductor.RestartAnalysis:
            specs.clear()
            raise
        except Exception as error:
            errors.append(error)
        return reveal

    function = _fresh_copy(region.function)
    with _plain_modes():
        stand_ins = _stand_ins(region, inputs)
        try:
            markers = torch.compile(function, fullgraph=True, dynamic=False, backend=backend)(*stand_ins)
        except Exception as error:
            errors.append(error)
        finally:
            inductor.forget(function.__code__, backend)
    if errors:
        if isinstance(errors[0], CompileError):
            raise errors[0]
        raise CompileError(f"{'Inductor' if specs else 'Dynamo'} failed with {summarize(errors[0])}") from errors[0]
    if not results:
        if markers or region.bumps:
            raise CompileError("torch.compile traced no graph; it may be turned off")
        return None
    if not all(isinstance(marker, _Marker) for marker in markers):
        raise CompileError("the region returns something that it does not compute")
    positions = {id(tensor): position for position, tensor in enumerate(stand_ins)}
    order = [marker.position for marker in markers]
    arguments = [positions.get(id(tensor), tensor) for tensor in seen]
    return Capture(results[0], arguments, order, [specs[position] for position in order])


def output_specs(module: GraphModule) -> list[Spec]:
    """Return the metadata that the outputs of Dynamo's graph have in eager."""
    outputs: Any = module.graph.output_node().args[0]
    return [Spec.of(inductor.example_value(node)) for node in outputs]


def compile_plainly(
    region: Region, inputs: Sequence[torch.Tensor], options: dict[str, Any]
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """Compile `region` by public means alone, which takes a run on copies of the inputs."""
    compiled = torch.compile(_fresh_copy(region.function), fullgraph=True, dynamic=False, options=options)

    def call(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # Dynamo guards on identity, on requires_grad and on Parameter, all of which may vary here.
        return compiled(*(tensor.detach() for tensor in tensors))

    with _plain_modes():
        try:
            call(*(Spec.of(tensor).copy_of(tensor) for tensor in inputs))
        except Exception as error:
            raise CompileError(f"torch.compile failed with {summarize(error)}") from error
    return call


def _fresh_copy(function: Any) -> FunctionType:
    """Dynamo counts recompiles on the code object, and writes to the globals."""
    code = function.__code__.replace(co_filename=_NAMESAKE.__code__.co_filename, co_name="region", co_firstlineno=1)
    return FunctionType(code, dict(function.__globals__), "region", function.__defaults__, function.__closure__)


@contextlib.contextmanager
def _plain_modes() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), inductor.keeping_distribution_checks():
        yield


def _stand_ins(region: Region, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return distinct plain tensors, so that the code depends on nothing but the inputs' metadata."""
    mutated = dict(region.bumps)
    stand_ins = []
    for position, tensor in enumerate(inputs):
        spec = Spec.of(tensor)
        # Untouched CPU memory is free. On other devices, a second copy of the weights may not fit.
        if spec.device.type == "cpu" or position in mutated:
            stand_ins.append(spec.empty())
        else:
            stand_ins.append(tensor.new_empty(0).set_(tensor.untyped_storage(), 0, spec.sizes, spec.strides))
    return stand_ins
