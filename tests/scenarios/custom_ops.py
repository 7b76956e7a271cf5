"""Ops that were never registered with Thunder, and faults seen in real models."""

import contextvars
import itertools

import torch
from torch import nn

from tests.scenarios.helpers import attempt, ramp, snap

_op_ids, _libraries = itertools.count(), []


def make_op(api, mutable):
    """Return {spelling: callable} for a fresh op: triple(a) or in-place add-one."""
    ns, forms = f"scenario{next(_op_ids)}", {}

    def triple(a: torch.Tensor) -> torch.Tensor:
        return a * 3

    def bump(a: torch.Tensor) -> None:
        a.add_(1)

    impl = bump if mutable else triple
    if api == "custom_op":
        forms["object"] = torch.library.custom_op(f"{ns}::op", impl, mutates_args=("a",) if mutable else ())
        _libraries.append(forms["object"])
    else:
        lib = torch.library.Library(ns, "DEF")
        lib.define("op(Tensor(a!) a) -> ()" if mutable else "op(Tensor a) -> Tensor")
        lib.impl("op", impl, "CPU")
        _libraries.append(lib)
    torch.library.register_fake(f"{ns}::op", lambda a: None if mutable else torch.empty_like(a))
    packet = getattr(torch.ops, ns).op
    return {**forms, "packet": packet, "overload": packet.default}


def run_custom_op(jit, api, mutable):
    def run(op):
        def fn(a):
            before = a * 2
            r = op(a)
            return before, (a if r is None else r) * 2

        f, x = jit(fn), ramp(2)
        return snap(f(x)), snap(f(x)), x

    return {k: attempt(run, op) for k, op in make_op(api, mutable).items()}


def case_custom_op_functional(jit):
    return run_custom_op(jit, "custom_op", False)


def case_custom_op_mutable(jit):
    return run_custom_op(jit, "custom_op", True)


def case_library_op_functional(jit):
    return run_custom_op(jit, "library", False)


def case_aten_op_via_torch_ops(jit):
    return {
        "packet": attempt(jit(lambda a: torch.ops.aten.sin(a)), ramp(2)),
        "overload": attempt(jit(lambda a: torch.ops.aten.sin.default(a)), ramp(2)),
    }


def case_dtype_comparison(jit):
    f = jit(lambda a: a + 1 if a.dtype == torch.long else a - 1)
    return {"long": f(torch.zeros(2, dtype=torch.long)), "float": f(torch.zeros(2))}


def case_alias_beside_object_state(jit):
    def fn(state, a, b):
        state.k.add_(a)
        state.v.add_(b * 2)
        return state.k + state.v

    class State:
        pass

    state, a = State(), torch.ones(2)
    state.k, state.v = torch.full((2,), 10.0), torch.full((2,), 100.0)
    return {"out": attempt(jit(fn), state, a, a.view(2)), "k": state.k, "v": state.v}


def case_alias_slice_of_other_size(jit):
    def fn(whole, part):
        whole.add_(1)
        part.mul_(2)
        return whole + 0

    f, t = jit(fn), torch.arange(5.0)
    return {"apart": attempt(f, torch.arange(5.0), torch.ones(2)), "shared": attempt(f, t, t[:2]), "t": t}


def case_context_variable_changed(jit):
    offset = contextvars.ContextVar("offset", default=1)
    f = jit(lambda a: a + offset.get())
    first = attempt(f, ramp(2))
    offset.set(2)
    return {"first": first, "second": attempt(f, ramp(2))}


def case_buffer_filled_on_first_use(jit):
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", None)

        def forward(self, a):
            if self.table is None:
                self.table = torch.rand(2)
            return a + self.table

    m = Lazy()
    f = jit(m)
    return {"first": attempt(f, ramp(2)), "second": attempt(f, ramp(2)), "stored": m.table is not None}


def define_op(fn, *mutated):
    op = torch.library.custom_op(f"scenario{next(_op_ids)}::op", fn, mutates_args=mutated)
    _libraries.append(op)
    return op


def case_custom_op_optional_output_omitted(jit):
    def fill(a: torch.Tensor, out: torch.Tensor | None = None) -> None:
        if out is not None:
            out.copy_(a)

    op, out = define_op(fill, "out"), torch.zeros(2)

    def fn(a, out):
        op(a)
        op(a, None)
        op(a * 2, out=out)
        return out + 1

    return {"result": attempt(jit(fn), ramp(2), out), "out": out}


def case_custom_op_mutates_list(jit):
    def bump_all(items: list[torch.Tensor]) -> None:
        for item in items:
            item.add_(1)

    op, a, b = define_op(bump_all, "items"), ramp(2), ramp(3)

    def fn(a, b):
        op([])
        op([a, b])
        return a.sum() + b.sum()

    return {"result": attempt(jit(fn), a, b), "a": a, "b": b}


def case_custom_op_keeps_protective_clone(jit):
    def reverse_into(source: torch.Tensor, target: torch.Tensor) -> None:
        for i in range(len(source)):
            target[i] = source[-1 - i]

    op, x = define_op(reverse_into, "target"), torch.arange(8.0)

    def fn(a):
        op(a.clone(), a)
        return a * 1

    return {"result": attempt(jit(fn), x), "x": x}


def _bump_through_numpy(a: torch.Tensor) -> None:
    a.numpy()[...] += 1


def case_custom_op_invalidates_saved_tensor(jit):
    op = define_op(_bump_through_numpy, "a")
    f, o = jit(lambda a: (op(a), a * 2)[1]), {}
    for call in ("first", "second"):
        w, x = ramp(2, grad=True), ramp(2)
        loss = (w * x).sum()
        o[call] = attempt(f, x), attempt(loss.backward)
    return o
