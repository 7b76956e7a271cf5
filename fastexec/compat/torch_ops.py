"""torch's operators: which callables are one, their schemas, and the cheapest way to call them."""

import contextlib
import contextvars
import functools
import logging
import traceback
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch

from fastexec.compat.probe import TRACING, Needs, probe
from fastexec.compat.torch_tensors import FakeTensor, TensorBase

OpOverload = TRACING.class_at("torch._ops:OpOverload")
OpOverloadPacket = TRACING.class_at("torch._ops:OpOverloadPacket")
HigherOrderOperator = TRACING.class_at("torch._ops:HigherOrderOperator")
_OpNamespace = TRACING.class_at("torch._ops:_OpNamespace")
_CustomOpDef = TRACING.class_at("torch._library.custom_ops:CustomOpDef")
_variable_functions = TRACING("torch._C:_VariableFunctions")
_device_constructors = TRACING("torch.utils._device:_device_constructors")
TRACING("torch._library.custom_ops:CustomOpDef._qualname")
TRACING("torch._ops:OpOverload._schema", instance=torch.ops.aten.relu.default)
TRACING("torch._ops:OpOverloadPacket._qualified_op_name", instance=torch.ops.aten.relu)

_is_in_dispatcher = TRACING("torch._C:_dispatch_has_kernel")
_has_kernel = TRACING("torch._C:_dispatch_has_kernel_for_dispatch_key")
_EXPLICIT = TRACING("torch._C:DispatchKey.CompositeExplicitAutograd")
_COMPOSITE = TRACING("torch._C:DispatchKey.CompositeImplicitAutograd")
_Key, _KeySet = TRACING("torch._C:DispatchKey"), TRACING("torch._C:DispatchKeySet")
_Excluding = TRACING("torch._C:_ExcludeDispatchKeyGuard")
TRACING("torch._ops:OpOverload._op_dk", instance=torch.ops.aten.relu.default)

_preserving_keys = TRACING("torch._C:_PreserveDispatchKeyGuard")
below_autograd = TRACING("torch._C:_AutoDispatchBelowAutograd")
to_copy = TRACING("torch:ops.aten._to_copy.default")
assert_later = TRACING("torch:ops.aten._assert_async.msg")
_are_transforms_active = TRACING("torch._C:_are_functorch_transforms_active")

_is_quiet = contextvars.ContextVar("is_quiet", default=False)
logging.getLogger(FakeTensor.__module__).addFilter(lambda record: not _is_quiet.get())

_BINDINGS = Needs("backward passes call their operators at a higher cost")
_nn_functions = _BINDINGS("torch._C:_nn")
_BINDINGS("torch._ops:OpOverload._op", instance=torch.ops.aten.relu.default)

#: torch.distributions raises ValueError unless this is true of the results of its checks.
is_all_true = probe("torch:_is_all_true", without="distributions that check their arguments fall back")
OPERATOR_MODULES = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special")

# The Python bindings of these take an overload's arguments in the same order, at half the cost of the overload.
_AS_METHODS = (
    *("t", "view", "transpose", "permute", "expand", "squeeze", "unsqueeze", "select", "detach", "clone", "copy_"),
    *("mm", "bmm", "addmm", "baddbmm", "sum", "mean", "add", "sub", "mul", "div", "add_", "mul_", "div_", "neg"),
    *("pow", "relu", "tanh", "sigmoid", "sin", "cos", "exp", "log", "sqrt", "rsqrt", "unbind"),
)
_AS_FUNCTIONS = ("cat", "stack", "native_layer_norm", "_softmax", "_scaled_dot_product_flash_attention_for_cpu")


def is_recurrent_layer(function: Any) -> bool:
    return any(function is each for each in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu))


def is_operator(function: Any) -> bool:
    """Whether `function` computes on tensors without running Python code that a trace must look into."""
    if isinstance(function, (MethodDescriptorType, WrapperDescriptorType)):
        return function.__objclass__ is TensorBase
    if isinstance(function, BuiltinFunctionType):
        name = function.__name__
        is_global = name != "__new__" and getattr(_variable_functions, name, None) is function
        return is_global or function.__module__ in OPERATOR_MODULES
    return isinstance(function, (OpOverload, OpOverloadPacket, _CustomOpDef))


def is_dynamically_quantized(function: Any) -> bool:
    """Whether it is the operator of a linear layer from `quantize_dynamic`, whose packed weight only it can read."""
    return isinstance(function, (OpOverload, OpOverloadPacket)) and str(function).startswith("quantized.linear_dynamic")


def is_masked(function: Any) -> bool:
    """The functions of torch.masked only compute, but define a class on the way, which no trace follows."""
    return getattr(function, "__module__", None) == "torch.masked._ops" and function.__name__ in torch.masked.__all__


def is_op_object(value: Any) -> bool:
    return issubclass(type(value), (OpOverload, OpOverloadPacket, _CustomOpDef, HigherOrderOperator))


def is_op_registry(value: Any) -> bool:
    """Whether the attributes of `value` are operators that the dispatcher looks up on first use."""
    return value is torch.ops or type(value) is _OpNamespace or issubclass(type(value), (OpOverload, OpOverloadPacket))


def takes_default_device(function: Any) -> bool:
    return function in _device_constructors()


def quietly(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Fake tensors log a traceback for each error, which the user gets from the real call anyway."""
    token = _is_quiet.set(True)
    try:
        return op(*args, **kwargs)
    except Exception as error:
        # A frame of torch's may hold a guard of the dispatcher's keys. Freed later, it would switch autograd off.
        with _preserving_keys():
            traceback.clear_frames(error.__traceback__)
        raise
    finally:
        _is_quiet.reset(token)


def may_be_differentiated(tensor: torch.Tensor) -> bool:
    can_be = tensor.is_floating_point() or tensor.is_complex()
    return can_be and (_are_transforms_active() or (tensor.requires_grad and torch.is_grad_enabled()))


def schema_of(op: Any) -> Any:
    return op._schema


@functools.cache
def _written_places(op: Any) -> tuple[tuple[int, ...], int | None]:
    """The positions that it writes to, and that of the flag on which this depends."""
    names = [each.name for each in op._schema.arguments]
    if "batch_norm" in op.name() and "backward" not in op.name() and {"training", "running_mean"} <= set(names):
        return (names.index("running_mean"), names.index("running_var")), names.index("training")  # undeclared
    return tuple(
        at for at, each in enumerate(op._schema.arguments) if each.alias_info and each.alias_info.is_write
    ), None


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The values that a call of the overload `op` writes to."""
    places, flag = _written_places(op)
    given = all_arguments(op, args, kwargs) if places else ()
    return [given[at] for at in places if given[at] is not None and (flag is None or given[flag])]


@functools.cache
def composite_kernel(op: Any, of_any_library: bool = False) -> Callable[..., Any] | None:
    """The C++ by which eager runs `op` as other operators, if it does. `op.decompose` would prefer a Python one."""
    if op.name() == "aten::_new_zeros_with_same_feature_meta":  # fakes would lose the offset of its result
        return functools.partial(op._op_dk, _EXPLICIT)
    keys = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU", "CUDA")
    is_eligible = (of_any_library or op.namespace == "aten") and _is_in_dispatcher(op.name())
    is_composite = is_eligible and [_has_kernel(op.name(), key) for key in keys] == [True] + [False] * 3
    return functools.partial(_run_composite, op) if is_composite else None


def _run_composite(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A mode runs below autocast and the tracking of views and versions. In eager, a composite's parts pass them."""
    with torch.overrides.enable_reentrant_dispatch(), contextlib.ExitStack() as stack:
        for key in ("AutocastCPU", "AutocastCUDA", "ADInplaceOrView"):
            if _has_kernel(op.name(), key):  # which has done its part, and switched itself off
                stack.enter_context(_Excluding(_KeySet(getattr(_Key, key))))
        return op._op_dk(_COMPOSITE, *args, **kwargs)


@functools.cache
def declared_view(op: Any) -> Any:
    """The twin of an operator that returns a view without saying so, which fake tensors would take for a copy."""
    aten = torch.ops.aten
    twins = {
        "aten::_unsafe_view": aten.view.default,
        "aten::unsafe_split.Tensor": aten.split.Tensor,
        "aten::unsafe_split_with_sizes": aten.split_with_sizes.default,
    }
    return twins.get(op.name(), op)


@functools.cache
def makes_tensors(op: Any) -> bool:
    """Whether all that it returns are tensors in new memory."""
    results = declared_view(op)._schema.returns
    is_new = all("Tensor" in str(each.type) and not each.alias_info for each in results)
    return bool(results) and is_new


def path_of(op: Any) -> list[str]:
    """The attributes that lead from `torch.ops` to `op`, or to its only overload."""
    if isinstance(op, OpOverloadPacket):
        namespace, name = op._qualified_op_name.split("::")
        overloads = getattr(getattr(torch.ops, namespace), name).overloads()
        return [namespace, name, *overloads] if len(overloads) == 1 else [namespace, name]
    namespace, name = (op._qualname if isinstance(op, _CustomOpDef) else op.name()).split("::")
    return [namespace, *name.split("."), "default"][:3]


def python_binding(op: Any) -> Callable[..., Any]:
    """The cheapest callable that takes the arguments of the overload `op`, as the dispatcher passes them."""
    namespace, _, name = op.name().partition("::")
    name, _, overload = name.partition(".")
    if namespace != "aten" or not _BINDINGS.met:
        return op
    if (name, overload) == ("mul_", "Scalar"):  # it rounds its number to a 16-bit dtype, which the method does not
        return op._op
    if overload in ("", "Tensor", "Scalar", "int", "dim", "dim_IntList", "Tensor_Scalar"):
        if name in _AS_METHODS:
            return getattr(TensorBase, name)
        if name in _AS_FUNCTIONS:
            return getattr(_variable_functions, name)
        if name in ("gelu", "silu"):
            return getattr(_nn_functions, name)
    return op._op


def known_to_dynamo(function: Any) -> Any:
    """Dynamo knows `torch.split`, and the op behind it, but not the binding that the one calls to reach the other."""
    if not is_operator(function) or is_op_object(function) or getattr(function, "__module__", "") in OPERATOR_MODULES:
        return function
    name = function.__name__
    return function if getattr(torch, name, None) is function else getattr(torch.ops.aten, name, function)


def overload_name(op: Any) -> str:
    """As in "add.Tensor" or "relu"."""
    return op.name().removeprefix("aten::")


def all_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of a call of the overload `op`, in its schema's order, with defaults filled in."""
    return (*args, *[kwargs.get(name, default) for name, default in _defaults(op)[len(args) :]])


@functools.cache
def _defaults(op: Any) -> list[tuple[str, Any]]:
    return [(each.name, each.default_value) for each in op._schema.arguments]


def call_with_all(op: Any, args: Sequence[Any]) -> Any:
    """Call an operator with what `all_arguments` gives."""
    pairs = list(zip(schema_of(op).arguments, args, strict=True))
    keywords = {parameter.name: given for parameter, given in pairs if parameter.kwarg_only}
    return op(*[given for parameter, given in pairs if not parameter.kwarg_only], **keywords)


@functools.cache
def counts_versions(op: Any) -> bool:
    """Whether the dispatcher advances the versions of what `op` writes to, above any mode."""
    return bool(_has_kernel(op.name(), "ADInplaceOrView"))


@functools.cache
def argument_types(op: Any) -> list[str]:
    """As in "List[int]", with an outer "Optional" left out."""
    kinds = (str(each.type) for each in op._schema.arguments)
    return [kind[9:-1] if kind.startswith("Optional[") else kind for kind in kinds]
