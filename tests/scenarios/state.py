"""Autocast, grad mode and other global state."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.scenarios.helpers import attempt, autocast_on, bf16, ramp


def case_autocast_off_on_off(jit):
    f, x = jit(lambda a: a @ a), ramp(2, 2)
    o = {"off": f(x)}
    with bf16():
        o["on"] = f(x)
    o["off_again"] = f(x)
    return o


def case_autocast_then_new_shape_outside(jit):
    f = jit(lambda a: a @ a)
    with bf16():
        o = {"on": f(ramp(2, 2))}
    o["off_same_shape"] = f(ramp(2, 2))
    o["off_new_shape"] = f(ramp(3, 3))
    return o


def case_autocast_state_after_call(jit):
    f, x, o = jit(lambda a: a @ a), ramp(2, 2), {}
    for i in range(2):
        with bf16():
            f(x)
            o[f"inside{i}"] = autocast_on()
        f(x)
        o[f"outside{i}"] = autocast_on()
    return o


def case_autocast_state_after_backward_outside(jit):
    f, x = jit(lambda a: (a @ a).sum()), ramp(2, 2, grad=True)
    with bf16():
        y = f(x)
    y.backward()
    return {"autocast": autocast_on(), "later_eager_matmul": ramp(2, 2) @ ramp(2, 2), "grad": x.grad}


def case_state_after_exception(jit):
    f, x = jit(lambda a, i: a.index_select(0, i) @ a), ramp(2, 2)
    with bf16(), torch.no_grad():
        f(x, torch.tensor([0]))
        o = {"error": attempt(f, x, torch.tensor([9])), "inside": [autocast_on(), torch.is_grad_enabled()]}
    o["error_outside"] = attempt(f, x, torch.tensor([9]))
    o["outside"] = [autocast_on(), torch.is_grad_enabled()]
    return o


def case_autocast_inside_function(jit):
    def fn(a):
        with torch.autocast("cpu", enabled=False):
            b = a @ a
        with torch.autocast("cpu", dtype=torch.bfloat16):
            c = a @ a
        return b, c, a @ a

    f, x = jit(fn), ramp(2, 2)
    o = {"off": attempt(f, x)}
    with bf16():
        o["on"] = attempt(f, x)
    return o


def case_autocast_op_policy(jit):
    x, h = ramp(2, 2), ramp(2, 2, dtype=torch.bfloat16)
    ops = {
        "linear": (lambda a: F.linear(a, a), x),
        "mm": (lambda a: torch.mm(a, a), x),
        "bmm": (lambda a: torch.bmm(a[None], a[None]), x),
        "addmm": (lambda a: torch.addmm(a, a, a), x),
        "einsum": (lambda a: torch.einsum("ij,jk->ik", a, a), x),
        "mse_loss": (lambda a: F.mse_loss(a, a * 2), h),
        "cross_entropy": (lambda a: F.cross_entropy(a, torch.tensor([0, 1])), h),
        "float64_matmul": (lambda a: a @ a, x.double()),
    }
    with bf16():
        return {k: attempt(lambda: str(jit(fn)(a).dtype)) for k, (fn, a) in ops.items()}


def case_grad_mode_toggle(jit):
    f, x, o = jit(lambda a: a.sin()), ramp(2, grad=True), {}
    for i, mode in enumerate((True, False, True, False)):
        with torch.set_grad_enabled(mode):
            o[f"{i}_{mode}"] = [f(x).requires_grad, torch.is_grad_enabled()]
    return o


def case_function_sets_grad_mode(jit):
    def fn(a):
        torch.set_grad_enabled(False)
        return a * 2

    f, o = jit(fn), {}
    for i in range(2):
        torch.set_grad_enabled(True)
        f(ramp(2))
        o[f"call{i}"] = torch.is_grad_enabled()
    return o


def case_inference_mode(jit):
    f, x = jit(nn.Linear(2, 2)), ramp(1, 2)

    def look(a):
        y = f(a)
        return y, y.requires_grad, y.is_inference()

    with torch.inference_mode():
        o = {"inference": attempt(look, x), "inference_input": attempt(look, ramp(1, 2))}
    with torch.no_grad():
        o["no_grad"] = attempt(look, x)
    o["normal"] = attempt(look, x)
    return o


def case_default_dtype_and_device(jit):
    f, x = jit(lambda a: (torch.ones(2), a / 2, a * 1.5)), torch.tensor([1, 2])
    o = {"float32": f(x)}
    torch.set_default_dtype(torch.float64)
    o["float64"] = f(x)
    torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        o["meta"] = attempt(lambda: f(x)[0].device.type)
    o["back"] = f(x)
    return o


def case_rng_stream(jit):
    o = {}
    for k, fn in dict(
        rand=lambda a: torch.rand_like(a), randn=lambda a: torch.randn(8) + a, dropout=lambda a: F.dropout(a, 0.5)
    ).items():
        f = jit(fn)
        torch.manual_seed(1)
        o[k] = [f(ramp(8)), f(ramp(8)), torch.rand(1)]
    return o


def case_rng_properties(jit):
    f, x = jit(lambda a: (F.dropout(a, 0.5), F.dropout(a, 0.5))), torch.ones(64, requires_grad=True)
    torch.manual_seed(1)
    (a, b), (c, _) = f(x), f(x)
    torch.manual_seed(1)
    d, _ = f(x)
    a.sum().backward()
    return {
        "two_masks_equal": a.equal(b),
        "two_calls_equal": a.equal(c),
        "reseeded_equal": a.equal(d),
        "grad_uses_mask": x.grad.equal(a),
    }
