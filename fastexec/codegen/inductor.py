"""The one caller of torch.compile: what it may be given, when it beats a program, and the call."""

import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fastexec.compat import inductor, torch_ops
from fastexec.errors import CompileError
from fastexec.graph.nodes import AtenCall, Graph, Node
from fastexec.graph.values import Number, Value
from fastexec.passes.table import FLOATS, HALVES
from fastexec.source import define
from fastexec.state import no_autocast

# What Inductor computes as eager does, on floats. It gets the likes of erf, sinh, //, %, argmax, minimum, pooling
# and all that takes integers wrong for some inputs, and drops the errors of indexing.
_ELEMENTWISE = frozenset(
    (
        *("add", "sub", "rsub", "mul", "div", "neg", "abs", "reciprocal", "sqrt", "rsqrt", "pow", "exp", "log", "sin"),
        *("cos", "tanh", "sigmoid", "relu", "silu", "gelu", "clone", "where", "lt", "le", "gt", "ge", "eq"),
        *("ne", "sigmoid_backward", "tanh_backward", "threshold_backward", "_to_copy"),
    )
)
_REDUCTIONS = frozenset(("sum", "mean", "amax", "amin", "_softmax", "_log_softmax", "native_layer_norm"))
_PRODUCTS = frozenset(("mm", "addmm", "bmm"))
#: The operations, and the elements of each, from which torch.compile is worth its wait. It gains earlier where it can
#: fuse a reduction, which a program cannot. `benchmarks.compile_rule` measures this.
LONG, LARGE, LARGE_WITH_REDUCTION = 4, 2**22, 2**20
#: On a device, this many operations of any size. It is an estimate from the cost of a launch, and not measured.
LONG_ON_A_DEVICE = 16
_LONGEST_SUM = 2**16  # Inductor adds up in order, which loses digits

# Dynamo keeps a record for each file name, so all regions share one. It must be a name that linecache knows:
# any other function is wrapped in a frame whose code, and so whose limit on recompiles, is common to all.
_NAMESAKE = define("region", "def region(): ...", {})


def _name(node: AtenCall) -> str:
    return torch_ops.overload_name(node.op).partition(".")[0]


def _runs_along_rows(value: Value) -> bool:
    """Any other operand makes Inductor tile two loops, and a reduction fused into those writes out of bounds."""
    strides = [stride for size, stride in zip(value.sizes, value.strides, strict=True) if size != 1]
    moving = [stride for stride in strides if stride]
    return moving == sorted(moving, reverse=True) and strides[-1:] in ([], [0], [1])


def _is_allowed(node: Node) -> bool:
    if type(node) is not AtenCall or node.written or _name(node) not in _ELEMENTWISE | _REDUCTIONS | _PRODUCTS:
        return False
    name, values = _name(node), (*node.reads, *node.writes)
    masks = node.reads[:1] if name == "where" else [each for each in node.writes if each.dtype is torch.bool]
    if any(
        type(each) is Number or not each.is_static or not (each in masks or each.dtype in FLOATS | HALVES)
        for each in values
    ):
        return False
    if any(each.is_lazy for each in values):
        return False
    if any(each.ndim == 0 and each.dtype is torch.float64 for each in node.reads):  # Dynamo takes it for a Python float
        return False
    numbers = [each for each in node.args if isinstance(each, (int, float, complex, str))]
    if any(each in ("floor", "trunc") or (not isinstance(each, str) and not abs(each) < 1e30) for each in numbers):
        return False
    is_inlined = name not in _PRODUCTS or node.writes[0].sizes[-1] == 1  # Inductor makes a sum of a dot product
    if is_inlined and values[0].device.type == "cpu" and not all(map(_runs_along_rows, node.reads)):
        return False
    if name == "_to_copy":  # as autocast makes: from one floating dtype to another, on one device, and not pinned
        source, result = values
        return source.device == result.device and result.dtype is not torch.bool and not node.args[4]
    if name == "pow":
        return isinstance(node.args[0], Value) and node.args[1] in (2, 3)
    if name in _REDUCTIONS:
        source, result = node.reads[0], node.writes[0]
        return source.is_contiguous and 0 < source.numel <= _LONGEST_SUM * result.numel
    return name != "addmm" or 0 not in numbers  # it does not ignore NaN under beta=0


def allows(nodes: Iterable[Node]) -> bool:
    return all(map(_is_allowed, nodes))


def supports(device: torch.device) -> bool:
    """Whether Inductor can generate code for this device here."""
    return device.type != "meta" and inductor.has_backend(device.type)


def pays_on_a_device(nodes: Sequence[AtenCall]) -> bool:
    """Whether fusing these calls is likely to save more than the way into torch.compile costs."""
    fusable = [node for node in nodes if _name(node) not in _PRODUCTS]
    large = [node for node in fusable if any(each.numel >= LARGE_WITH_REDUCTION for each in node.reads)]
    return len(fusable) >= LONG_ON_A_DEVICE or len(large) >= LONG


def is_better_at(graph: Graph) -> bool:
    """Whether this is a long chain of elementwise operations and reductions on large tensors, and nothing else.

    The sweep behind this rule has only the CPU and no 16-bit floats. For other devices, see subgraphs.py.
    """
    values = (each for node in graph.nodes for each in (*node.reads, *node.writes))
    if any(each.dtype in HALVES or each.device.type != "cpu" for each in values):
        return False
    names = {_name(node) for node in graph.nodes if type(node) is AtenCall}
    least = LARGE_WITH_REDUCTION if names & _REDUCTIONS else LARGE
    large = [node for node in graph.nodes if any(each.is_static and each.numel >= least for each in node.reads)]
    return len(large) >= LONG and not names & _PRODUCTS and allows(graph.nodes)


def compiled(
    function: Any, layouts: Sequence[Value], otherwise: Callable[[str, tuple[Any, ...]], Any]
) -> Callable[..., Any]:
    """Compile a functional `function` of tensors with these layouts. Raises CompileError with the cause."""
    # Dynamo counts recompiles on the code object, and writes to the globals.
    code = function.__code__.replace(co_filename=_NAMESAKE.__code__.co_filename, co_name="region", co_firstlineno=1)
    undecorated = types.FunctionType(code, dict(function.__globals__), "region")
    expected = [(each.sizes, each.strides, each.dtype, each.device) for each in layouts]
    with inductor.keeping_distribution_checks():
        try:
            options = inductor.faithful_options()
            run = no_autocast(torch.compile(undecorated, fullgraph=True, dynamic=False, options=options))
            run(*(each.empty() for each in layouts))
        except Exception as error:  # Dynamo, Inductor and the compiler each have their own
            summary = str(error).strip().partition("\n")[0]
            raise CompileError(f"torch.compile failed with {type(error).__name__}: {summary:.300}") from error

    def call(*tensors: torch.Tensor) -> Any:
        if [(each.shape, each.stride(), each.dtype, each.device) for each in tensors] != expected:
            return otherwise("a tensor has another device or layout than the one it was compiled for", tensors)
        # Dynamo guards on identity, on requires_grad and on Parameter, all of which may vary here.
        return run(*[each.detach() for each in tensors])

    return call
