"""What to run in place of the code that torch.export's modules have around their graphs."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sympy
import torch

from fastexec.compat import torch_export, torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds
from fastexec.graph.scalars import Scalar, concrete, example_of
from fastexec.guards import records
from fastexec.guards.sources import Attribute, Fixed

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

_Interpreter = torch.fx.Interpreter


def _check_inputs(tracer: "Tracer", placeholders: Any, arguments: Any, ranges: Any) -> None:
    """torch's own check runs once, on examples. The trace is then held to the sizes that would pass it too."""
    nodes, pairs = tracer.items(placeholders), tracer.items(arguments)
    tracer.reads.pin((*nodes, ranges))
    examples = []
    sizes: list[tuple[Any, Any]] = []
    for (path, value), node in zip(pairs, nodes, strict=False):
        recorded = node.meta.get("val")
        if kinds.is_tensor(value):
            shape = tracer.call(getattr, value, "shape")
            examples.append((path, torch.empty([example_of(each) for each in shape], device="meta")))
            sizes += zip(shape, _sizes_of(recorded), strict=False)
        elif isinstance(value, Scalar) and isinstance(recorded, torch.SymInt):
            examples.append((path, value.example))
            sizes.append((value, torch_export.symbol_of(recorded)))
        else:
            examples.append((path, concrete(value)))
    try:
        with torch_tensors.DisableTorchFunction():
            torch_export.CHECK_INPUTS(nodes, examples + pairs[len(nodes) :], ranges)
    except RuntimeError as error:
        tracer.give_up(Untraceable(f"the exported program refuses its inputs ({error})"), may_be_users_error=True)
    _hold_sizes(sizes, ranges)


def _sizes_of(example: Any) -> list[Any]:
    with torch_tensors.DisableTorchFunction():
        return list(map(torch_export.symbol_of, example.shape)) if kinds.is_tensor(example) else []


def _hold_sizes(sizes: list[tuple[Any, Any]], ranges: dict[Any, Any]) -> None:
    """`sizes` pairs those of the call with the program's. Each comparison of one that varies becomes a condition."""
    has_derived = any(isinstance(each, sympy.Expr) and each.free_symbols and not each.is_Symbol for _, each in sizes)
    first: dict[sympy.Symbol, Any] = {}
    for size, symbol in sizes:
        if has_derived or not isinstance(symbol, sympy.Symbol):
            concrete(size)
            continue
        bool(size == first.setdefault(symbol, size))
        if symbol in ranges:
            lowest, highest = ranges[symbol].lower, ranges[symbol].upper
            if isinstance(lowest, sympy.Integer):
                bool(size >= int(lowest))
            if isinstance(highest, sympy.Integer):
                bool(size <= int(highest))


def _check_module_inputs(tracer: "Tracer", module: Any, args: Any, kwargs: Any) -> None:
    graph, spec, ranges = (
        tracer.call(getattr, module, name) for name in ("graph", torch_export.IN_SPEC, "range_constraints")
    )
    tracer.reads.pin(graph)
    tracer.reads.adopt(torch_export.check_structure, "check_structure")
    arguments = tracer.call(torch_export.check_structure, args, kwargs, spec)
    _check_inputs(tracer, graph.find_nodes(op="placeholder"), arguments, ranges)


def _make_interpreter(tracer: "Tracer", interpreter: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """An unflattened module makes one for each call, and only runs it."""
    if type(interpreter) is _Interpreter and tracer.is_inside("torch.export.") and not args and "graph" in kwargs:
        vars(interpreter).update(module=module, graph=kwargs["graph"])
    else:
        tracer.run_function(_Interpreter.__init__, (interpreter, module, *args), kwargs)


def _run_interpreter(tracer: "Tracer", interpreter: Any, *args: Any, **kwargs: Any) -> Any:
    if not tracer.is_inside("torch.export.") or kwargs != {"enable_io_processing": False}:
        return tracer.run_function(_Interpreter.run, (interpreter, *args), kwargs)
    module, graph = interpreter.module, interpreter.graph
    _guard_graph(tracer, graph)
    values: dict[torch.fx.Node, Any] = {}
    inputs = list(args)

    def member(path: str) -> Any:
        return functools.reduce(functools.partial(tracer.call, getattr), path.split("."), module)

    def filled(given: Any) -> Any:
        if isinstance(given, torch.fx.Node):
            return values[given]
        if isinstance(given, dict):
            return {key: filled(each) for key, each in given.items()}
        if isinstance(given, list | tuple):
            return (list if isinstance(given, list) else tuple)(map(filled, given))
        return slice(*filled((given.start, given.stop, given.step))) if type(given) is slice else given

    for node in graph.nodes:
        operands, options = filled(node.args), filled(node.kwargs)
        if node.op == "placeholder":
            if not inputs or node.target.startswith("*"):
                raise Untraceable(f"an exported graph is not given its input {node.target}")
            values[node] = inputs.pop(0)
        elif node.op == "get_attr":
            values[node] = member(node.target)
        elif node.op == "call_module":
            values[node] = tracer.call(member(node.target), *operands, **options)
        elif node.op == "call_method":
            values[node] = tracer.call(tracer.call(getattr, operands[0], node.target), *operands[1:], **options)
        elif node.op == "call_function":
            tracer.reads.adopt(node.target, node.name)
            values[node] = tracer.call(node.target, *operands, **options)
        else:
            return operands[0]
    return None


def _guard_graph(tracer: "Tracer", graph: torch.fx.Graph) -> None:
    """Editing a node replaces one of its fields, since its arguments are immutable."""
    tracer.reads.pin(graph)
    for node in torch_export.all_nodes(graph):
        for name in torch_export.NODE_FIELDS:
            tracer.reads.add(records.Is(Attribute(Fixed(node, node.name), name), getattr(node, name)))


def _without_dynamo(tracer: "Tracer", fn: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not tracer.is_inside("torch._higher_order_ops.") or fn is None:
        raise Untraceable("it calls torch.compiler.disable()", "decorate the function outside")
    return fn


def _assert_scalar(tracer: "Tracer", condition: Any, message: str) -> None:
    if not tracer.call(bool, condition):
        raise RuntimeError(message)


def _assert_metadata(
    tracer: "Tracer", tensor: Any, size: Any = None, stride: Any = None, dtype: Any = None, **more: Any
) -> None:
    for name, expected in {"shape": size, "stride": stride, "dtype": dtype, **more}.items():
        if expected is None:
            continue
        found = tracer.call(torch.Tensor.stride, tensor) if name == "stride" else tracer.call(getattr, tensor, name)
        if name == "device":
            is_met = found.type == expected.type and expected.index in (None, found.index)
        elif name in ("shape", "stride"):
            is_met = tracer.call(operator.eq, list(found), tracer.items(expected))
        else:
            is_met = found == expected
        if not is_met:
            cause = Untraceable(f"the exported program expects a tensor whose {name} is {expected}")
            tracer.give_up(cause, may_be_users_error=True)


def _calling(function: Any) -> Callable[..., Any]:
    return lambda tracer, *args, **kwargs: tracer.call(function, *args, **kwargs)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **{each: _calling(method) for each, method in torch_export.READERS.items()},
    **dict.fromkeys(torch_export.PATCH_DYNAMO, lambda tracer, *args: None),
    torch_export.DISABLE_DYNAMO: _without_dynamo,
    torch_export.CHECK_INPUTS: _check_inputs,
    torch_export.CHECK_MODULE_INPUTS: _check_module_inputs,
    torch_export.ASSERT_SCALAR: _assert_scalar,
    torch_export.ASSERT_METADATA: _assert_metadata,
    torch_export.COND: _calling(torch.cond),
    _Interpreter.__init__: _make_interpreter,
    _Interpreter.run: _run_interpreter,
}
LOOKASIDES = {function: replacement for function, replacement in _REPLACEMENTS.items() if function is not None}
