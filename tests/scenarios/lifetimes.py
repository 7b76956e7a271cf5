"""What a call leaves behind, and what later calls and backward passes meet."""

import gc
import weakref

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.scenarios.helpers import attempt, ramp, snap


def case_older_graph_notices_foreach(jit):
    def halve(targets):
        with torch.no_grad():
            torch._foreach_mul_(targets, 0.5)

    f, targets, o = jit(halve), [ramp(2, 2, grad=True), ramp(2, grad=True)], {}
    for call in range(2):
        loss = sum(each.square().sum() for each in targets)
        f(targets)
        o[call] = [attempt(loss.backward), snap(targets)]
    return o


def case_item_assignment_as_sizes_change(jit):
    def mark(a, row):
        a[0], a[-1, 1], a[1:, 0] = row, 7, 0.5
        return a.sum()

    f, tables = jit(mark), [ramp(n, 2) for n in (3, 4, 5, 6)]
    return {"sums": [attempt(f, each, ramp(2)) for each in tables], "tables": tables}


def case_double_backward_after_sdpa_kernel(jit):
    x = ramp(1, 1, 2, 4, dtype=torch.float64).sin().requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        out = jit(lambda a: F.scaled_dot_product_attention(a, a, a))(x)
    (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    return {"first": first, "second": attempt(torch.autograd.grad, first.square().sum(), x)}


def case_sparse_incoming_gradient(jit):
    weight = ramp(4, 2, grad=True)
    F.embedding(torch.tensor([0, 2]), jit(lambda a: a * 2)(weight), sparse=True).sum().backward()
    return {"grad": weight.grad.to_dense()}


def case_copy_on_write(jit):
    def add_then_read(a, b):
        old = a * 2
        b.add_(1)
        return old + a * b

    source = ramp(4)
    viewed, apart = torch._lazy_clone(source), torch._lazy_clone(source)
    results = [attempt(jit(add_then_read), *pair) for pair in ((viewed[:], viewed), (source, apart))]
    return {"results": results, "tensors": [source, viewed, apart]}


def case_swap_tensors_after_a_step(jit):
    model, x = nn.Linear(2, 2), ramp(1, 2)
    f = jit(model)
    loss = f(x).sum()
    loss.backward()
    return {"swap": attempt(torch.utils.swap_tensors, model.bias, nn.Parameter(ramp(2))), "next": attempt(f, x)}


def case_module_with_its_own_jitted_method(jit):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.fast = nn.Parameter(ramp(2)), jit(self.step)

        def step(self, a):
            return a * self.weight + 1

    model = Model()
    with torch.no_grad():
        results = [model.fast(ramp(2)) for _ in range(2)]
    reference = weakref.ref(model)
    del model
    gc.collect(), gc.collect()
    return {"results": results, "freed": reference() is None}
