"""Aliasing and mutation."""

import torch

from tests.scenarios.helpers import attempt, ramp, snap


def add_then_read(a, b):
    a.add_(1)
    return b * 2


def case_alias_same_tensor(jit):
    f, o = jit(add_then_read), {}
    for i, same in enumerate((False, True, False)):
        a = ramp(2)
        o[f"{i}_{same}"] = [attempt(f, a, a if same else ramp(2)), a]
    return o


def case_alias_views(jit):
    views = {
        "disjoint": lambda t: (t[0], t[1]),
        "overlapping": lambda t: (t.view(-1)[:3], t.view(-1)[1:]),
        "transposed": lambda t: (t, t.t()),
        "flattened": lambda t: (t, t.view(-1)),
        "part": lambda t: (t, t[0]),
    }
    o = {}
    for k, split in views.items():
        t = ramp(2, 2)
        o[k] = [attempt(jit(add_then_read), *split(t)), t]
    return o


def case_identity_of_arguments(jit):
    f, x = jit(lambda a, b: a + b if a is b else a - b), ramp(2)
    return {"distinct": attempt(f, x, x.clone()), "same": attempt(f, x, x)}


def case_version_counter(jit):
    def fn(a, b):
        a.mul_(2)
        return a + b

    f, a, b, o = jit(fn), ramp(2), ramp(2), {}
    for i in range(2):
        va, vb = a._version, b._version
        f(a, b)
        o[str(i)] = [a._version - va, b._version - vb, snap(a)]
    return o


def case_mutating_tensor_saved_by_eager(jit):
    w, x = ramp(2, grad=True), ramp(2)
    loss = (w * x).sum()
    jit(lambda a: a.add_(1))(x)
    return {"backward": attempt(loss.backward)}


def case_inplace_on_grad_inputs(jit):
    def fn(a):
        a.mul_(3)
        return a.sum()

    def non_leaf(use_output):
        x = ramp(2, grad=True)
        h = x * 1
        y = jit(fn)(h)
        return torch.autograd.grad(y if use_output else h.sum(), x)

    return {
        "leaf": attempt(jit(fn), ramp(2, grad=True)),
        "via_output": attempt(non_leaf, True),
        "via_mutated_input": attempt(non_leaf, False),
    }


def case_inplace_input_drops_gradient(jit):
    def fn(a, w):
        a.mul_(3)
        return (a * w).sum()

    x, w = ramp(2, grad=True), ramp(2, grad=True)
    jit(fn)(x * 1, w).backward()
    return {"x": x.grad, "w": w.grad}


def case_inplace_after_save_inside(jit):
    def fn(a):
        b = a * 2
        c = b.sin()
        b.add_(1)
        return c.sum() + b.sum()

    x = ramp(2, grad=True)
    return {"grad": attempt(lambda: torch.autograd.grad(jit(fn)(x), x))}


def case_outputs_alias_inputs(jit):
    f, x = jit(lambda a: (a, a.view(-1), a.clone(), a + 0, a.detach(), a.contiguous())), ramp(2, 2)
    ys = f(x)
    return {"is": [y is x for y in ys], "shares": [y.data_ptr() == x.data_ptr() for y in ys]}


def case_grad_input_returned(jit):
    f, x = jit(lambda a: (a, a * 2)), ramp(2, grad=True)
    same, y = f(x)
    (same + y).sum().backward()
    return {"is": same is x, "leaf": x.is_leaf, "grad": x.grad}


def case_passthrough_of_non_grad_input(jit):
    mask = ramp(2)
    _, back = jit(lambda a, m: (a * m, m))(ramp(2, grad=True), mask)
    return {"returned": back.requires_grad, "callers_tensor": mask.requires_grad}


def case_returned_constants_mutated(jit):
    f = jit(lambda a: (torch.zeros(2), torch.tensor([1.0]), [1, 2], {"k": 1}, a + 1))
    z, t, lst, d, y = f(ramp(2))
    z.add_(1), t.add_(1), lst.append(3), d.update(k=2), y.add_(1)
    return {"second": f(ramp(2))}
