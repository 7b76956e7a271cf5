"""Tells the nodes of Dynamo's graphs apart."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastexec.compat import symbols
from fastexec.compat.probe import Needs
from fastexec.compat.state_functions import MODE_SETTERS
from fastexec.compat.torch_ops import OPERATOR_MODULES, HigherOrderOperator, is_operator, is_recurrent_layer
from fastexec.compat.torch_tensors import FakeTensor

_MODE_SWITCHES = {"_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode"}
_MODE_SWITCHES |= {setter.__name__ for setter in MODE_SETTERS}
_OF_TRANSFORMS = ("torch._functorch", "torch._C._functorch", "torch.autograd.forward_ad")
_STEPS = {"_saved_tensors_hooks_disable", "_saved_tensors_hooks_enable", "_set_fwd_grad_enabled"}
_STEPS |= {"_enter_dual_level", "_exit_dual_level", "_is_fwd_grad_enabled"}

_TRANSFORMS = Needs("a graph with torch.func's transforms runs operation by operation")
_depth = _TRANSFORMS("torch._C._functorch:get_dynamic_layer_stack_depth")
_undo_to_depth = _TRANSFORMS("torch._C._functorch:pop_dynamic_layer_stack_and_undo_to_depth")
_requires_grad_is_allowed = _TRANSFORMS("torch._C._functorch:get_inplace_requires_grad_allowed")
_allow_requires_grad = _TRANSFORMS("torch._C._functorch:set_inplace_requires_grad_allowed")
_hooks_are_on = _TRANSFORMS("torch._C._autograd:_saved_tensors_hooks_is_enabled")
_enable_hooks = _TRANSFORMS("torch._C._autograd:_saved_tensors_hooks_enable")
_forward_grad_is_on = _TRANSFORMS("torch._C:_is_fwd_grad_enabled")
_set_forward_grad = _TRANSFORMS("torch._C:_set_fwd_grad_enabled")
_forward_ad = torch.autograd.forward_ad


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


def is_step_of_transform(function: Any) -> bool:
    """Whether this FX node enters or leaves a level of torch.func, or wraps or differentiates tensors in one."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    return _TRANSFORMS.met and (module.startswith(_OF_TRANSFORMS) or name in _STEPS)


@contextlib.contextmanager
def closing_transforms() -> Iterator[None]:
    """Leave the levels that a graph has entered, if it fails among them."""
    if not _TRANSFORMS.met:
        yield
        return
    depth, level, hooks_are_on = _depth(), _forward_ad._current_level, _hooks_are_on()
    forward_grad, in_place = _forward_grad_is_on(), _requires_grad_is_allowed()
    try:
        yield
    except BaseException:
        _undo_to_depth(depth)
        while _forward_ad._current_level > level:
            _forward_ad.exit_dual_level()
        _set_forward_grad(forward_grad)
        _allow_requires_grad(in_place)
        if hooks_are_on:
            _enable_hooks()
        raise


def is_assertion(function: Any) -> bool:
    return getattr(function, "__name__", "").startswith(("_assert", "_check", "sym_constrain_range"))


def _is_fixed(size: Any) -> bool:
    """Whether it is an int, or a symbol that Dynamo's guards allow only one value."""
    expression = symbols.expression_of(size) if isinstance(size, torch.SymInt) else None
    return type(size) is int or (expression is not None and expression.is_number)


def fixed_sequence_lengths(graph: torch.fx.GraphModule) -> tuple[int, ...]:
    """The number of steps of each recurrent layer that Dynamo has traced for that number alone."""
    lengths = []
    for node in graph.graph.nodes:
        if is_recurrent_layer(node.target) and type(batch_first := node.args[-1]) is bool:
            sequence = node.args[0].meta.get("example_value")
            if sequence is not None and _is_fixed(length := sequence.shape[batch_first]):
                lengths.append(int(length))
    return tuple(lengths)


def varying_inputs(graph: torch.fx.GraphModule) -> dict[int, dict[Any, str]]:
    """By position, the inputs that Dynamo left symbolic, with the name of each size, stride or value that is."""

    def names(value: Any) -> dict[Any, str]:
        numbers: dict[Any, Any] = {0: value}
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
            numbers = dict(enumerate(value.shape)) | {("stride", dim): each for dim, each in enumerate(value.stride())}
        symbolic = (torch.SymInt, torch.SymFloat, torch.SymBool, type(None))
        return {at: str(each) for at, each in numbers.items() if isinstance(each, symbolic) and not _is_fixed(each)}

    found = (names(node.meta.get("example_value")) for node in graph.graph.find_nodes(op="placeholder"))
    return {position: each for position, each in enumerate(found) if each}


def read_sizes_from_tensors(graph: torch.fx.Graph) -> None:
    """Remove the inputs that are sizes or strides of other inputs. Dynamo would fetch each on every call."""
    inputs, holders = graph.find_nodes(op="placeholder"), dict[str, Any]()
    for node in inputs:
        value = node.meta.get("example_value")
        if placeholder_type(node) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
            for method in ("stride", "size") * (not value.is_nested):
                holders |= {str(each): (method, (node, dim)) for dim, each in enumerate(getattr(value, method)())}
    for node in inputs:
        value = node.meta.get("example_value")
        source = getattr(node.meta.get("grapharg"), "source", None)
        if (
            isinstance(value, torch.SymInt)
            and type(source).__name__ == "TensorPropertySource"
            and str(value) in holders
        ):
            if node.users:
                with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                    size = graph.call_method(*holders[str(value)])
                size.meta["example_value"] = value
                node.replace_all_uses_with(size)
            graph.erase_node(node)


def fix_floats(graph: torch.fx.Graph, takes_any: Callable[[str, tuple[Any, ...]], bool]) -> None:
    """Have Dynamo guard the values of the floats that reach a call, unless it `takes_any` at run time.

    With `dynamic=True` it passes every float as a tensor, even the epsilon of a norm.
    """

    def fixed(given: torch.fx.Node) -> Any:
        value = given.meta.get("example_value")
        expression = symbols.expression_of(value) if isinstance(value, torch.SymFloat) else None
        is_plain = expression is not None and not any(each.is_integer for each in expression.free_symbols)
        return float(value) if is_plain else given  # type: ignore[arg-type]

    for node in graph.nodes:
        gives_number = isinstance(node.meta.get("example_value"), symbols.SYMBOLIC)
        if node.op in ("call_function", "call_method") and not gives_number:
            name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
            floats = (isinstance(each.meta.get("example_value"), torch.SymFloat) for each in node.all_input_nodes)
            if any(floats) and not takes_any(name, node.args):
                node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), fixed)
    for node in graph.find_nodes(op="placeholder"):
        if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False):
            for item in [each for each in node.users if each.target == "item" and not each.users]:
                graph.erase_node(item)
            if not node.users:
                graph.erase_node(node)
