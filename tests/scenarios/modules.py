"""Modules that change between calls."""

import torch
from torch import nn

from tests.scenarios.helpers import attempt, mlp, ramp, snap


def after_change(jit, change, make=mlp):
    m, x = make(), ramp(3, 2)
    f = jit(m)
    o = {"before": attempt(f, x)}
    with torch.no_grad():
        change(m, f)
    o["after"] = attempt(f, x)
    o["after_new_shape"] = attempt(f, ramp(4, 2))
    return o


def case_module_train_eval(jit):
    m = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0))
    f, o = jit(m), {}
    for name, target, mode in (
        ("train", m, True),
        ("inner_eval", m, False),
        ("outer_train", f, True),
        ("outer_eval", f, False),
        ("inner_train", m, True),
    ):
        target.train(mode)
        o[name] = [f(ramp(1, 2)), f.training]
    return o


def case_module_param_replaced(jit):
    return after_change(jit, lambda m, f: setattr(m[0], "weight", nn.Parameter(-ramp(2, 2))))


def case_module_param_data_swapped(jit):
    return after_change(jit, lambda m, f: setattr(m[0].weight, "data", -ramp(2, 2)))


def case_module_load_state_dict(jit):
    return {
        "inner": after_change(jit, lambda m, f: m.load_state_dict(mlp().state_dict())),
        "outer": after_change(jit, lambda m, f: f.load_state_dict(mlp().state_dict())),
        "keys": list(jit(mlp()).state_dict()),
    }


def case_module_to_dtype(jit):
    o = {}
    for name, make in (("params", mlp), ("buffers", lambda: nn.BatchNorm1d(2))):
        m = make()
        f = jit(m)
        f(ramp(3, 2))
        f.to(torch.float64)
        o[name] = attempt(f, ramp(3, 2).double())
        o[name + "_state"] = snap(dict(m.state_dict()))
    return o


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.k, self.extra, self.plain = 2.0, None, ramp(2)
        self.register_buffer("buf", ramp(2))

    def forward(self, x):
        y = x * self.k + self.plain + self.buf
        return y if self.extra is None else y + self.extra


def case_module_attribute_changed(jit):
    values = {"k": 3.0, "extra": ramp(2), "plain": -ramp(2), "buf": -ramp(2)}
    o = {k: after_change(jit, lambda m, f: setattr(m, k, v), Scaled) for k, v in values.items()}
    o["k_via_wrapper"] = after_change(jit, lambda m, f: setattr(f, "k", 3.0), Scaled)
    return o


def case_module_hook_added_later(jit):
    return {
        "submodule": after_change(jit, lambda m, f: m[0].register_forward_hook(lambda _, i, y: y * 0)),
        "root_pre": after_change(jit, lambda m, f: m.register_forward_pre_hook(lambda _, i: (i[0] * 0,))),
        "wrapper": after_change(jit, lambda m, f: f.register_forward_hook(lambda _, i, y: y * 0)),
    }


def case_module_backward_hooks(jit):
    def run(register):
        m, calls = mlp(), []
        register(m, calls)
        f = jit(m)
        for _ in range(2):
            f(ramp(1, 2, grad=True)).sum().backward()
        return len(calls)

    return {
        "tensor": attempt(run, lambda m, c: m[0].weight.register_hook(lambda g: c.append(1))),
        "module": attempt(run, lambda m, c: m[0].register_full_backward_hook(lambda *a: c.append(1))),
    }


def case_module_requires_grad_flipped(jit):
    m = mlp()
    f, o = jit(m), {}
    for i, flag in enumerate((True, False, True)):
        m.zero_grad()
        m[0].requires_grad_(flag)
        f(ramp(1, 2)).sum().backward()
        o[f"{i}_{flag}"] = snap([p.grad for p in m.parameters()])
    return o


def case_module_batchnorm(jit):
    o = {}
    for momentum in (0.1, None):
        m = nn.BatchNorm1d(2, momentum=momentum)
        f = jit(m)
        outs = [attempt(f, ramp(3, 2) + i) for i in range(3)]
        m.eval()
        o[str(momentum)] = {"train": outs, "eval": attempt(f, ramp(3, 2)), "state": snap(dict(m.state_dict()))}
    return o


def case_module_rebinds_own_buffer(jit):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))
            self.steps = 0

        def forward(self, x):
            self.total = self.total + x
            self.steps += 1
            return self.total * self.steps

    m = Counter()
    f = jit(m)
    return {
        "outs": [attempt(f, ramp(2)) for _ in range(3)],
        "inner": m.total,
        "wrapper": f.total,
        "saved": f.state_dict()["total"],
        "steps": m.steps,
    }


def case_functional_call(jit):
    m = nn.Linear(2, 2)
    f = jit(lambda a: m(a))
    o = {"plain": f(ramp(1, 2))}
    o["swapped"] = attempt(torch.func.functional_call, jit(m), {"weight": -ramp(2, 2)}, ramp(1, 2))
    return o
