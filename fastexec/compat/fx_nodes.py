"""Tells the nodes of Dynamo's graphs apart."""

from typing import Any

import torch

from fastexec.compat.state_functions import MODE_SETTERS
from fastexec.compat.torch_ops import OPERATOR_MODULES, HigherOrderOperator, is_operator
from fastexec.compat.torch_tensors import FakeTensor

_MODE_SWITCHES = {"_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode"}
_MODE_SWITCHES |= {setter.__name__ for setter in MODE_SETTERS}


def placeholder_type(node: torch.fx.Node) -> type | None:
    """The class of the real tensor that Dynamo will pass for this input, or None if it is not a tensor."""
    graph_argument = node.meta.get("grapharg")
    value = node.meta.get("example_value") if graph_argument is None else graph_argument.example
    return type(value) if isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor) else None


def switches_mode(function: Any) -> bool:
    """Whether this is one of the nodes by which an FX graph enters or leaves grad, autocast or inference mode."""
    return getattr(function, "__name__", None) in (*_MODE_SWITCHES, "_log_api_usage_once")


def changes_dispatch(function: Any) -> bool:
    """Whether this FX node sets state that a trace does not follow: functorch levels, streams, backends."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    stateful = ("torch._functorch", "torch._dynamo", "torch._C", "torch.autograd", "torch.cuda", "torch.nn.attention")
    known = is_operator(function) or isinstance(function, HigherOrderOperator) or module in OPERATOR_MODULES
    return not known and (module.startswith(stateful) or name in ("backward", "register_hook"))


def is_assertion(function: Any) -> bool:
    return getattr(function, "__name__", "").startswith(("_assert", "_check", "sym_constrain_range"))


def varying_inputs(graph: torch.fx.GraphModule) -> dict[int, dict[Any, str]]:
    """By position, the inputs that Dynamo left symbolic, with the name of each size, stride or value that is."""

    def names(value: Any) -> dict[Any, str]:
        numbers: dict[Any, Any] = {0: value}
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
            numbers = dict(enumerate(value.shape)) | {("stride", dim): each for dim, each in enumerate(value.stride())}
        symbolic = (torch.SymInt, torch.SymFloat, torch.SymBool, type(None))
        return {place: str(each) for place, each in numbers.items() if isinstance(each, symbolic)}

    found = (names(node.meta.get("example_value")) for node in graph.graph.find_nodes(op="placeholder"))
    return {position: each for position, each in enumerate(found) if each}
