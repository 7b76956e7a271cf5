"""Gradients."""

import torch

from tests.scenarios.helpers import attempt, ramp, snap


def case_retain_graph(jit):
    x = ramp(2, grad=True)
    y = jit(lambda a: a.sin().sum())(x)
    y.backward(retain_graph=True)
    y.backward()
    return {"grad": snap(x.grad), "third": attempt(y.backward)}


def case_unused_outputs(jit):
    a, b = ramp(2, grad=True), ramp(2, grad=True)
    jit(lambda p, q: (p * 2, q * 3))(a, b)[0].sum().backward()
    z = torch.zeros(2, requires_grad=True)
    jit(lambda p: (p * 2, p.sqrt()))(z)[0].sum().backward()
    return {"used": a.grad, "unused": b.grad, "singular_unused_branch": z.grad}


def case_unused_input(jit):
    a, b = ramp(2, grad=True), ramp(2, grad=True)
    jit(lambda p, q: p * q.shape[0])(a, b).sum().backward()
    return {"used": a.grad, "unused": b.grad}


def case_non_differentiable_outputs(jit):
    x = ramp(2, grad=True)
    ys = jit(lambda a, b: (a * 2, a.argmax(), a > 0, a.detach(), b + 1, torch.ones(2)))(x, ramp(2))
    o = {
        k: y.requires_grad
        for k, y in zip(("diff", "argmax", "bool", "detach", "other_input", "factory"), ys, strict=True)
    }
    (ys[0] * ys[3]).sum().backward()
    return {**o, "grad": x.grad}


def case_double_backward(jit):
    def run(penalty_only):
        x = ramp(2, grad=True)
        y = jit(lambda a: (a**3).sum())(x)
        (g,) = torch.autograd.grad(y, x, create_graph=True)
        (g.square().sum() + (0 if penalty_only else y)).backward()
        return x.grad

    return {"second_derivative": attempt(run, True), "loss_plus_penalty": attempt(run, False)}


def case_output_mutated_then_backward(jit):
    def run(fn):
        x = ramp(2, 2, grad=True)
        y = jit(fn)(x)
        y.mul_(3)
        return torch.autograd.grad(y.sum(), x)

    return {"fresh": attempt(run, lambda a: a * 2), "view": attempt(run, lambda a: (a * 2).view(-1))}


def case_checkpoint_and_saved_tensor_hooks(jit):
    from torch.utils.checkpoint import checkpoint

    f, x, packed = jit(lambda a: a.sin().sum()), ramp(2, grad=True), []
    o = {"checkpoint": attempt(lambda: torch.autograd.grad(checkpoint(f, x, use_reentrant=False), x))}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(1) or t.detach(), lambda t: t):
        y = f(x)
    return {**o, "hook_ran": bool(packed), "grad": torch.autograd.grad(y, x)}


def case_custom_autograd_function(jit):
    class Flip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a):
            return a * 1

        @staticmethod
        def backward(ctx, g):
            return -g

    x = ramp(2, grad=True)
    return {"grad": attempt(lambda: torch.autograd.grad(jit(lambda a: Flip.apply(a).sum())(x), x))}


def case_func_transforms(jit):
    f, x = jit(lambda a: a.sin().sum()), ramp(2)

    def dual():
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(f(torch.autograd.forward_ad.make_dual(x, x))).tangent

    return {
        "vmap": attempt(torch.vmap(f), ramp(2, 2)),
        "grad": attempt(torch.func.grad(f), x),
        "forward_ad": attempt(dual),
    }
