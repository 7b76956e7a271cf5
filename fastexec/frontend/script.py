"""An FX graph as a list of calls. It holds nothing of Dynamo's and needs no Thunder."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.compat import fx_nodes, torch_tensors


@dataclass(frozen=True, slots=True)
class Slot:
    """A value of the graph. The inputs have the first numbers."""

    number: int


@dataclass
class Script:
    names: list[str]  # of the slots
    inputs: int
    calls: list[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any], Slot]]
    output: Any


def script_of(module: torch.fx.GraphModule) -> Script:
    inputs = module.graph.find_nodes(op="placeholder")
    steps = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    slots: dict[torch.fx.Node, Any] = {node: Slot(number) for number, node in enumerate([*inputs, *steps])}
    # A tensor subclass may override methods, and only an input can bring one in.
    plain_tensors = set(map(fx_nodes.placeholder_type, inputs)) <= {None, torch.Tensor, torch.nn.Parameter}
    calls = []
    for node in steps:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), slots.__getitem__)
        calls.append((*_callee(module, node, args, plain_tensors), kwargs, slots[node]))
    outputs = [torch.fx.map_arg(node.args[0], slots.__getitem__) for node in module.graph.find_nodes(op="output")]
    return Script([node.name for node in slots], len(inputs), calls, outputs[0] if outputs else ())


def unindexed_device_type(script: Script) -> str | None:
    """The accelerator's type, if a call names it without an index, as `x.cuda()` and `device="cuda"` do."""
    accelerator = torch.accelerator.current_accelerator()
    for function, args, kwargs, _ in script.calls if accelerator else ():
        given = (getattr(function, "__name__", None), *args, *kwargs.values())
        names = [str(each) for each in given if isinstance(each, (str, torch.device))]
        if any(each == str(accelerator) or each.startswith(f"torch.{accelerator}.") for each in names):
            return str(accelerator)
    return None


def _callee(
    module: torch.fx.GraphModule, node: torch.fx.Node, args: Any, plain_tensors: bool
) -> tuple[Any, tuple[Any, ...]]:
    target: Any = node.target
    if node.op == "get_attr":
        return operator.attrgetter(target), (module,)
    if node.op == "call_module":
        return module.get_submodule(target), args
    if node.op == "call_method":
        receiver = node.args[0].meta.get("example_value") if isinstance(node.args[0], torch.fx.Node) else None
        if isinstance(receiver, torch_tensors.FakeTensor) and plain_tensors:
            return getattr(torch.Tensor, target), args
        return call_method, (args[0], target, *args[1:])
    return target, args


def call_method(receiver: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(receiver, name)(*args, **kwargs)
