"""The source text of an autograd node's functions, which `Node.bind` fills in."""

import torch

from fastexec.compat import torch_autograd

FORWARD = """\
def forward(ctx, values, edges, *sources):
    ctx.save_for_backward({checked})
    ctx.set_materialize_grads(False)
    ctx.unchecked = {unchecked}
    ctx.edges = edges
    return {outputs}
"""
ATTACH = """\
def attach(values, sources):
    apply(values, {edges}, {sources})
"""
BACKWARD = """\
def backward(ctx, {grads}):
    run = backwards.get({key})
    if run is None or is_grad_enabled() or is_anomaly_enabled():
        return unusual(ctx, {grads})
    try:
        inputs = [*{saved}, *ctx.unchecked, {given}]
    except RuntimeError as error:
        if not says_overwritten(error):
            raise
    else:
        release_saved_tensors(ctx)
        return None, None, *run(inputs)
    return in_part(ctx, {grads})
"""
BINDINGS = {
    "is_grad_enabled": torch.is_grad_enabled,
    "is_anomaly_enabled": torch.is_anomaly_enabled,
    "strided": torch.strided,
    "release_saved_tensors": torch_autograd.release_saved_tensors,
    "says_overwritten": torch_autograd.says_overwritten,
}
