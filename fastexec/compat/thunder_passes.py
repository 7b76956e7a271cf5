"""The steps of Thunder's own pipeline, for the operations that other executors and transforms bring."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.compat import thunder_core as core
from fastexec.compat.thunder_core import BoundSymbol, CompileData, Proxy, TraceCtx, prims, thunder

from thunder.common import transform_to_torch_types
from thunder.core import transform_common
from thunder.core.codeutils import SigInfo
from thunder.core.compile_data import get_compile_data
from thunder.core.symbol import BoundSymbolTag
from thunder.distributed import get_skip_data_parallel_grad_sync
from thunder.distributed.utils import maybe_sort_waits
from thunder.executors import passes
from thunder.executors.torch_autograd import connect_to_autograd
from thunder.extend import OperatorExecutor, TemporaryExecutor, get_always_executors
from thunder.torch import _torch_to_thunder_function_map
from thunder.transforms import autodiff
from thunder.transforms.extraction_only_prologue_transform import ExtractionOnlyPrologueTransform
from thunder.transforms.prune_prologue_checks import PrunePrologueChecks

__all__ = ["OperatorExecutor", "get_compile_data", "get_skip_data_parallel_grad_sync"]

#: These only remove checks from Thunder's prologue, which our guards replace.
GUARD_PRUNING = (ExtractionOnlyPrologueTransform, PrunePrologueChecks)


def symbol_for(function: Any) -> Any:
    """Thunder's symbol for a function or method of torch, or None."""
    found = _torch_to_thunder_function_map.get(function)
    if found is None and getattr(torch.Tensor, name := getattr(function, "__name__", ""), None) is function:
        plain = name.strip("_").replace("truediv", "true_divide")
        found = _torch_to_thunder_function_map.get(getattr(torch, plain, None)) if name.startswith("__") else None
    return found


def is_optional(executor: Any) -> bool:
    """Whether someone chose `executor`, and it has anything to offer."""
    is_empty = isinstance(executor, TemporaryExecutor) and not executor.implmap
    return not is_empty and executor not in get_always_executors()


def is_plain_torch(bsym: BoundSymbol) -> bool:
    """Whether `bsym` is a plain call that Thunder's torch executor took."""
    by_torch = bsym.sym.executor is thunder.pytorch_executor and core.implementation_of(bsym) is not None
    return by_torch and all(isinstance(each, core.TensorProxy) for each in bsym.flat_proxy_outs)


def needs_autodiff(bsym: BoundSymbol) -> bool:
    """Thunder's DDP and FSDP use an operation that only its gradient rule implements."""
    return bsym.sym.name.startswith("synchronize")


def is_backward(bsym: BoundSymbol) -> bool:
    return BoundSymbolTag.BACKWARD in bsym.tags


def for_execution(trace: TraceCtx, executors: Sequence[Any]) -> TraceCtx:
    is_sorted, in_order = maybe_sort_waits(passes._transform_for_operator_executor_execution(trace, executors))
    return passes.transform_for_execution(in_order if is_sorted else trace, executors)


def differentiate(
    trace: TraceCtx, executors: Sequence[Any], post_optimise: Callable[[TraceCtx], list[TraceCtx]]
) -> tuple[Callable[..., Any], TraceCtx, list[TraceCtx]]:
    """Apply Thunder's gradient rules. Returns a callable that joins autograd, and the forward and backward traces."""
    joint = autodiff.grad_transform_on_trace(transform_common.wrap_return_value_together_with_arguments(trace))
    forward, backward = autodiff.split_into_forward_and_backward(for_execution(joint, executors))
    traces = [passes.del_last_used(forward)]
    traces += [passes.del_last_used(backward, clear_mutable_collections=True)] if backward else []
    forward, *backwards = [(each, *post_optimise(each))[-1] for each in traces]
    run_forward = transform_to_torch_types(forward).python_callable()
    run_backward = backwards[0].python_callable() if backwards else None

    def differentiable(*inputs: Any) -> Any:
        data, (saved_tensors, saved_other) = run_forward(*inputs)
        if run_backward is None or not torch.is_grad_enabled():
            return data["output"]
        # The node is attached to the outputs in place, which an input handed through would escape.
        given = set(map(id, inputs))
        outputs = tuple(each.detach() if id(each) in given else each for each in data["output"])
        connect_to_autograd(
            backward_fn=run_backward,
            flat_args=data["flat_args"],
            flat_output=outputs,
            saved_tensors=saved_tensors,
            saved_other=saved_other,
            return_none_instead_of_grads=False,
            disable_split_autograd=False,
            is_differentiable_outputs=None,
        )
        return outputs

    return differentiable, forward, backwards


def make_prologue(function: Any, inputs: Sequence[Proxy], members: dict[str, tuple[str, bool]]) -> TraceCtx:
    """A prologue in the form that transforms expect. It is called with the values of `inputs`.

    `members` has, for each input that the module `function` owns, its name there and whether it is a parameter.
    """
    trace = TraceCtx(function)
    trace._siginfo = SigInfo("prologue")
    trace._siginfo.varargs, trace._siginfo.varkwargs = ("args", None), ("kwargs", None)
    trace.names.update(proxy.name for proxy in inputs)
    given, original, module = (core.value_proxy(trace, name) for name in ("args", "_original", "module"))
    body = trace.bound_symbols
    body.append(prims.unpack_trivial.bind(given, output=given, name="args"))
    if isinstance(function, torch.nn.Module):
        body.append(prims.unpack_function_obj.bind(original, output=original))
        body.append(prims.unpack_thunder_module.bind(original, output=module))
    for position, proxy in enumerate(inputs):
        if proxy.name not in members:
            body.append(prims.unpack_getitem.bind(given, position, output=proxy))
            continue
        name, is_parameter = members[proxy.name]
        proxy.tags.add(core.ProxyTag.STATIC_MEMORY_LOCATION)
        body.append((prims.unpack_parameter if is_parameter else prims.unpack_buffer).bind(module, name, output=proxy))
        shape, dtype, _ = core.describe_proxy(proxy)
        metadata = shape, proxy.device.device_str(), dtype, proxy.requires_grad
        body.append(prims.check_tensor_shape_and_metadata.bind(proxy, *metadata, output=None))
    body.append(prims.python_return.bind((tuple(inputs), ()), output=None))
    return trace


def apply_transforms(
    transforms: Sequence[Any], prologue: TraceCtx, computation: TraceCtx, executors: Sequence[Any]
) -> tuple[TraceCtx, list[TraceCtx], TraceCtx | None]:
    """Returns the prologue, each new computation trace, and the epilogue if a transform replaced it."""
    outputs = list({proxy.name: proxy for proxy in computation.output}.values())
    epilogue = unchanged = core.assemble(computation, "epilogue", outputs, [], computation.output, "fastexec")
    traces = [transform_common.wrap_return_value_together_with_arguments(computation)]
    for transform in transforms:
        prologue, computation, epilogue = transform.transform_traces_pre_prologue(
            prologue, traces[-1], epilogue, executors_list=executors
        )
        if computation is not traces[-1]:
            traces.append(computation)
    traces.append(transform_common.unwrap_return_value(traces[-1]))
    return prologue, traces, None if epilogue is unchanged else epilogue


def prologue_callable(prologue: TraceCtx, data: CompileData) -> Callable[..., Any]:
    run = passes.transform_for_execution(prologue, (thunder.pythonex,)).python_callable(include_decorators=False)

    def inputs_of_computation(*values: Any) -> Any:
        with core.compile_data_and_stats(data, None):
            return run(*values)[0]

    return inputs_of_computation
