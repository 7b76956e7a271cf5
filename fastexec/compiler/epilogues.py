"""Joins a matmul or a convolution and the activation after it in one op, where a kernel takes the pair."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from fastexec.compat import inductor
from fastexec.compiler import kernels
from fastexec.compiler.kernels.operand import Operand
from fastexec.compiler.region import Spec

aten = torch.ops.aten

#: The ops to keep whole until `fuse_activations` has run.
ACTIVATION_OPS = {
    aten.gelu.default: "gelu",
    aten.relu.default: "relu",
    aten.sigmoid.default: "sigmoid",
    aten.silu.default: "silu",
    aten.tanh.default: "tanh",
}
_ACTIVATE: dict[str, Any] = {name: op for op, name in ACTIVATION_OPS.items()}
_ACTIVATE["gelu_tanh"] = functools.partial(F.gelu, approximate="tanh")

# These keep every element once, so an activation can move in front of them.
_RESHAPES = (
    inductor.unsafe_view,
    aten.permute.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    aten.view.default,
)


def _matmul(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, alpha: float, beta: float, activation: str
) -> torch.Tensor:
    if bias is None:
        return _ACTIVATE[activation](a @ b)
    return _ACTIVATE[activation]((torch.addmm if a.ndim == 2 else torch.baddbmm)(bias, a, b, alpha=alpha, beta=beta))


def _convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str,
) -> torch.Tensor:
    convolved = torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)
    return _ACTIVATE[activation](convolved)


# The linker replaces each call with a kernel. The bodies give Inductor the result's layout, and serve a wrapper that
# turns out not to be linkable.
_library = torch.library.Library("fastexec_fused", "DEF")
for _name, _parameters, _body in (
    ("matmul", "Tensor a, Tensor b, Tensor? bias, float alpha, float beta", _matmul),
    (
        "convolution",
        "Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int groups",
        _convolution,
    ),
):
    _library.define(f"{_name}({_parameters}, str activation) -> Tensor", tags=[torch.Tag.needs_exact_strides])
    _library.impl(_name, _body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastexec_fused::{_name}", _body, lib=_library)


def fuse_activations(module: GraphModule, threads: int) -> None:
    """Fuse each activation whose input nothing else needs."""
    for node in list(module.graph.nodes):
        if node.target not in ACTIVATION_OPS:
            continue
        activation = ACTIVATION_OPS[node.target]
        if node.kwargs.get("approximate") == "tanh":
            activation = "gelu_tanh"
        argument = producer = node.args[0]
        while len(producer.users) == 1 and producer.target in _RESHAPES:
            producer = producer.args[0]
        same_layout = Spec.of(node.meta["val"]) == Spec.of(argument.meta["val"])
        if len(producer.users) == 1 and same_layout and _absorb(producer, activation, threads):
            node.replace_all_uses_with(argument)
            module.graph.erase_node(node)


def _absorb(node: Node, activation: str, threads: int) -> bool:
    """Turn `node` into the op that also applies `activation`, if a kernel takes that."""
    args: Any = node.args
    if node.target in (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default):
        bias, a, b = args[0] if len(args) == 3 else None, args[-2], args[-1]
        alpha, beta = (node.kwargs.get(name, 1) for name in ("alpha", "beta"))
        options: dict[str, Any] = {"bias": bias and _operand(bias), "alpha": alpha, "beta": beta, "threads": threads}
        if not kernels.matmul(_operand(node), _operand(a), _operand(b), activation=activation, **options):
            return False
        node.target, node.args = torch.ops.fastexec_fused.matmul.default, (a, b, bias, alpha, beta, activation)
    elif node.target is aten.convolution.default:
        x, weight, bias, stride, padding, dilation, transposed, _, groups = args
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "threads": threads}
        operands = (_operand(node), _operand(x), _operand(weight), bias and _operand(bias))
        if transposed or not kernels.convolution(*operands, activation=activation, **options):
            return False
        node.target = torch.ops.fastexec_fused.convolution.default
        node.args = (x, weight, bias, stride, padding, dilation, groups, activation)
    else:
        return False
    node.kwargs = {}
    node.meta.pop("eager_input_vals", None)
    return True


def _operand(node: Node) -> Operand:
    spec = Spec.of(node.meta["val"])
    return Operand(node.name, spec.sizes, spec.strides, spec.dtype)
