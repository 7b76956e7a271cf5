"""The runtimes that a user might export a model to. Each gives a call without arguments, or None if not installed."""

import functools
import importlib.util
import io

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from benchmarks import limits


class AsModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def onnx_runtime(function, args):
    if not all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript"))):
        return None
    import onnxruntime

    program = torch.onnx.export(AsModule(function).eval(), args, dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
    # Its idle threads would otherwise spin through the batches of the other contenders.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    feed = {given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), args, strict=True)}
    return functools.partial(session.run, [output.name for output in session.get_outputs()], feed)


def aot_inductor(function, args):
    """Its Python runner, which users are given, and the C++ one within that, which skips the handling of pytrees."""
    package = io.BytesIO()
    torch._inductor.aoti_compile_and_package(torch.export.export(AsModule(function).eval(), args), package_path=package)
    package.seek(0)
    model = torch._inductor.aoti_load_package(package, run_single_threaded=True)
    return {
        "AOTInductor": functools.partial(model, *args),
        "AOTInductor, C++": functools.partial(model.loader.run, list(args)),
    }


def jax_jit(name, function, args):
    if not importlib.util.find_spec("jax"):
        return None
    import jax

    from benchmarks import jax_workloads

    state = function.state_dict() if isinstance(function, nn.Module) else {}
    weights = {key: jax.numpy.asarray(value.numpy()) for key, value in state.items()}
    # As constants, the weights cost a call nothing to pass.
    compiled = jax.jit(functools.partial(getattr(jax_workloads, name), weights))
    arrays = [jax.numpy.asarray(tensor.numpy()) for tensor in args]
    return lambda: jax.block_until_ready(compiled(*arrays))


def as_tensors(result):
    """The outputs of any contender, as a list of tensors."""
    outputs = result if isinstance(result, (tuple, list)) else [result]
    return [each if isinstance(each, torch.Tensor) else torch.tensor(each.__array__()) for each in outputs]


class FlopCounter(TorchDispatchMode):
    """torch's FlopCounterMode hooks modules, which breaks `autograd.grad` on a module's input."""

    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result


def limit_microseconds(call, tensors):
    """The least time for one thread: the matmuls at the FMA rate, or `tensors` read once, whichever takes longer."""
    with FlopCounter() as counter:
        call()
    size = sum(tensor.nbytes for tensor in tensors)
    return 1e6 * max(counter.flops / limits.fma_rate(), size / limits.read_bandwidth(size))
