"""What the modules of torch.export call around their graphs. A name that is missing is None, and is interpreted."""

import pkgutil
from typing import Any

import torch


def _optional(module: str, name: str) -> Any:
    """These are only compared with what the traced code calls, so they need no probe."""
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError):
        return None


#: They switch Dynamo off, or patch its settings, which matters to Dynamo alone.
DISABLE_DYNAMO = _optional("torch._dynamo.decorators", "disable")
PATCH_DYNAMO = tuple(
    _optional("torch._dynamo.decorators", f"DynamoConfigPatchProxy.{name}") for name in ("__enter__", "__exit__")
)
#: They compare the arguments with the placeholders of a graph, and with those of a module's graph.
CHECK_INPUTS = _optional("torch._export.utils", "_check_input_constraints_for_graph")
CHECK_MODULE_INPUTS = _optional("torch.export._unlift", "_check_input_constraints_for_module")
check_structure = _optional("torch.export._unlift", "_check_inputs_match")
IN_SPEC = "_in_spec"
#: The operators by which a graph reads a number from a tensor, and the methods that do the same.
READERS = {
    torch.ops.aten.sym_size.int: torch.Tensor.size,
    torch.ops.aten.sym_stride.int: torch.Tensor.stride,
    torch.ops.aten.sym_numel.default: torch.Tensor.numel,
    torch.ops.aten._local_scalar_dense.default: torch.Tensor.item,
}
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default
COND = torch.ops.higher_order.cond
#: All that decides what a node does, and which comes next.
NODE_FIELDS = ("op", "target", "_args", "_kwargs", "_next")


def all_nodes(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """With the root of its ring of nodes, which does nothing."""
    return [graph._root, *graph.nodes]


def symbol_of(size: Any) -> Any:
    """The sympy expression of a size of an example, which is an int or a SymInt."""
    return size.node.expr if isinstance(size, torch.SymInt) else size
