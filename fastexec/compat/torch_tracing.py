"""The private parts of torch that a trace needs: fake tensors, operators and the insides of nn.Module."""

from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fastexec.compat.probe import probe
from fastexec.errors import DATA_DEPENDENT_REMEDY, Untraceable

_needed: list[Any] = []


def _need(path: str) -> Any:
    _needed.append(probe(path, without="every call runs the original function"))
    return _needed[-1]


FakeTensor = _need("torch._subclasses.fake_tensor:FakeTensor")
_FakeTensorMode = _need("torch._subclasses.fake_tensor:FakeTensorMode")
TorchDispatchMode: Any = _need("torch.utils._python_dispatch:TorchDispatchMode") or object
DisableTorchFunction = _need("torch._C:DisableTorchFunction")
TensorBase = _need("torch._C:TensorBase")
OpOverload = _need("torch._ops:OpOverload")
OpOverloadPacket = _need("torch._ops:OpOverloadPacket")
OpNamespace = _need("torch._ops:_OpNamespace")
HigherOrderOperator = _need("torch._ops:HigherOrderOperator")
CustomOpDef = _need("torch._library.custom_ops:CustomOpDef")
set_grad_enabled = _need("torch._C:_set_grad_enabled") or torch.set_grad_enabled
_variable_functions = _need("torch._C:_VariableFunctions")
_device_constructors = _need("torch.utils._device:_device_constructors")
_module = _need("torch.nn.modules:module")
CAN_TRACE = all(found is not None for found in _needed)

_keeps_graph = probe("torch._C._autograd:_get_current_graph_task_keep_graph", without="saved tensors are freed later")
#: Once it has run, Dynamo has every new module call this. It matters to Dynamo alone.
DYNAMO_TAG = probe("torch._dynamo.mutation_guard:GenerationTracker.tag", without="making a module falls back")
_c_apply = probe("torch._C:_FunctionBase.apply", without="linking to autograd costs more")
_OPERATOR_MODULES = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")

MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_COMPILED_CALL = "_compiled_call_impl"
#: torch.distributions raises ValueError unless this is true of the results of its checks.
is_all_true = getattr(torch, "_is_all_true", None)
#: Dynamo traces the function in this attribute instead of the one that has it.
DYNAMO_INLINE = "_torchdynamo_inline"

#: Functions that read state without changing it. A trace that calls one is guarded on its answer.
STATE_QUERIES = (
    "_get_cudnn_enabled",
    "_get_mkldnn_enabled",
    "_get_deterministic_algorithms",
    "_get_float32_matmul_precision",
    "_cuda_getDeviceCount",
    "get_num_threads",
)
#: Functions whose answer the state guard and the test for unusual calls already fix, or that change nothing.
SETTLED_QUERIES = (
    "_get_tracing_state",
    "_is_tracing",
    "_len_torch_dispatch_stack",
    "_are_functorch_transforms_active",
    "_is_torch_function_enabled",
    "_get_privateuse1_backend_name",
    "_is_autocast_available",
    "_is_any_autocast_enabled",
    "_log_api_usage_once",
    "_infer_size",
    "_autocast_supported_devices",
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "is_autocast_enabled",
    "is_autocast_cpu_enabled",
    "is_autocast_cache_enabled",
    "get_autocast_dtype",
    "get_default_dtype",
)
#: Functions that switch the modes that each recorded call notes.
MODE_SETTERS = (
    "_set_grad_enabled",
    "set_autocast_enabled",
    "set_autocast_dtype",
    "set_autocast_cache_enabled",
    "autocast_increment_nesting",
    "autocast_decrement_nesting",
)


def c_functions(names: tuple[str, ...]) -> set[Any]:
    return {getattr(torch._C, name) for name in names if hasattr(torch._C, name)}


def global_module_hooks() -> Iterator[tuple[str, dict[int, Any]]]:
    for name in MODULE_HOOKS:
        yield f"_global{name}", getattr(_module, f"_global{name}")


def new_fake_mode() -> Any:
    """A mode in which a size that depends on data becomes a SymInt instead of an error."""
    return _FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_fallback_kernels=False)


def is_operator(function: Any) -> bool:
    """Whether `function` computes on tensors without running Python code that a trace must look into."""
    if isinstance(function, (MethodDescriptorType, WrapperDescriptorType)):
        return function.__objclass__ is TensorBase
    if isinstance(function, BuiltinFunctionType):
        name = function.__name__
        is_global = name != "__new__" and getattr(_variable_functions, name, None) is function
        return is_global or function.__module__ in _OPERATOR_MODULES
    return isinstance(function, (OpOverload, OpOverloadPacket, CustomOpDef))


def takes_default_device(function: Any) -> bool:
    return function in _device_constructors()


def schema_of(op: Any) -> Any:
    return op._schema


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The values that a call of the overload `op` writes to."""
    names = [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    written = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    if "batch_norm" in op.name() and "backward" not in op.name() and given.get("training"):
        written += ["running_mean", "running_var"]  # their schemas do not say so
    return [given[name] for name in written if given.get(name) is not None]


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def release_saved_tensors(ctx: Any) -> None:
    """Let a backward pass free what was saved as it goes, unless the graph is retained."""
    if _keeps_graph is not None and not _keeps_graph():
        ctx.maybe_clear_saved_tensors()


def placeholder_type(node: torch.fx.Node) -> type | None:
    """The class of the real tensor that Dynamo will pass for this input, or None if it is not a tensor."""
    graph_argument = node.meta.get("grapharg")
    value = node.meta.get("example_value") if graph_argument is None else graph_argument.example
    return type(value) if isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor) else None


def switches_mode(function: Any) -> bool:
    """Whether this is one of the nodes by which an FX graph enters or leaves grad, autocast or inference mode."""
    names = ("_enter_autocast", "_exit_autocast", "_enter_inference_mode", "_exit_inference_mode", *MODE_SETTERS)
    return getattr(function, "__name__", None) in (*names, "_log_api_usage_once")


def changes_dispatch(function: Any) -> bool:
    """Whether this FX node sets state that a trace does not follow: functorch levels, streams, backends."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    stateful = ("torch._functorch", "torch._dynamo", "torch._C", "torch.autograd", "torch.cuda", "torch.nn.attention")
    known = is_operator(function) or isinstance(function, HigherOrderOperator) or module in _OPERATOR_MODULES
    return not known and (module.startswith(stateful) or name in ("backward", "register_hook"))


def is_assertion(function: Any) -> bool:
    return getattr(function, "__name__", "").startswith(("_assert", "_check", "sym_constrain_range"))


def close_inference_mode(value: Any) -> None:
    """Leave the block that `value` stands for, if it is an inference mode that is still open."""
    if isinstance(value, torch.inference_mode) and hasattr(value, "_inference_mode_context"):
        value.__exit__(None, None, None)
        del value._inference_mode_context


# The Python bindings of these take an overload's arguments in the same order, at half the cost of the overload.
_AS_METHODS = (
    *("t", "view", "transpose", "permute", "expand", "squeeze", "unsqueeze", "select", "detach", "clone", "copy_"),
    *("mm", "bmm", "addmm", "baddbmm", "sum", "mean", "add", "sub", "mul", "div", "add_", "mul_", "div_", "neg"),
    *("pow", "relu", "tanh", "sigmoid", "sin", "cos", "exp", "log", "sqrt", "rsqrt", "unbind"),
)
_AS_FUNCTIONS = ("cat", "stack", "native_layer_norm", "_softmax", "_scaled_dot_product_flash_attention_for_cpu")


def python_binding(op: Any) -> Callable[..., Any]:
    """The cheapest callable that takes the arguments of the overload `op`, as the dispatcher passes them."""
    namespace, _, name = op.name().partition("::")
    name, _, overload = name.partition(".")
    if namespace != "aten":
        return op
    if overload in ("", "Tensor", "Scalar", "int", "dim", "dim_IntList", "Tensor_Scalar"):
        if name in _AS_METHODS:
            return getattr(TensorBase, name)
        if name in _AS_FUNCTIONS:
            return getattr(_variable_functions, name)
        if name in ("gelu", "silu"):
            return getattr(torch._C._nn, name)
    return op._op


def saves_tensors(node: Any) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(node))


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without the Python layer that serves functorch, which the entry has already ruled out."""
    if _c_apply is None or not hasattr(function.apply, "__func__"):  # all of it is in C since torch 2.16
        return function.apply
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def is_op_object(value: Any) -> bool:
    return CAN_TRACE and issubclass(type(value), (OpOverload, OpOverloadPacket, CustomOpDef, HigherOrderOperator))


def is_op_registry(value: Any) -> bool:
    """Whether the attributes of `value` are operators that the dispatcher looks up on first use."""
    return value is torch.ops or type(value) is OpNamespace or issubclass(type(value), (OpOverload, OpOverloadPacket))


def path_of(op: Any) -> list[str]:
    """The attributes that lead from `torch.ops` to `op`, or to its only overload."""
    if isinstance(op, OpOverloadPacket):
        namespace, name = op._qualified_op_name.split("::")
        overloads = getattr(getattr(torch.ops, namespace), name).overloads()
        return [namespace, name, *overloads] if len(overloads) == 1 else [namespace, name]
    namespace, name = (op._qualname if isinstance(op, CustomOpDef) else op._name).split("::")
    return [namespace, *name.split("."), "default"][:3]


def wrapped_by_dynamo(function: Any) -> Any:
    """The function that torch.compile or torch.compiler.disable made `function` from, or None."""
    is_dynamos = function.__code__.co_filename.endswith(("eval_frame.py", "_compile.py"))
    return (
        (vars(function).get("_torchdynamo_orig_callable") or vars(function).get("__wrapped__")) if is_dynamos else None
    )


def marked_outputs(ctx: Any) -> tuple[Any, ...]:
    return (*getattr(ctx, "non_differentiable", ()), *getattr(ctx, "dirty_tensors", ()))


def has_separate_context_setup(function: type[torch.autograd.Function]) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def limit_of_fakes(error: Exception, name: str) -> Untraceable | None:
    """If a call failed only because its tensors are fake: why, in the user's terms."""
    text, kind = str(error), type(error).__name__
    if kind == "UnsupportedOperatorException" or "no fake impl" in text or "attempted to run this operator" in text:
        op = getattr(error, "func", name)
        return Untraceable(f"the op {op} has no fake kernel", "give it one with torch.library.register_fake")
    if "DataDependent" in kind or kind == "DynamicOutputShapeException" or "for tensor subclasses" in text:
        return Untraceable(f"{name}() makes Python code depend on the value of a tensor", DATA_DEPENDENT_REMEDY)
    return None


def known_to_dynamo(function: Any) -> Any:
    """Dynamo knows `torch.split`, and the op behind it, but not the binding that the one calls to reach the other."""
    if not is_operator(function) or is_op_object(function) or getattr(function, "__module__", "") in _OPERATOR_MODULES:
        return function
    name = function.__name__
    return function if getattr(torch, name, None) is function else getattr(torch.ops.aten, name, function)
