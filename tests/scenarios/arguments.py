"""Tensors and Python values as arguments, globals and closures."""

import collections
import dataclasses
import types

import torch

from tests.scenarios.helpers import attempt, ramp


def case_shape_dtype_requires_grad(jit):
    f = jit(lambda a: a * a.shape[0] + a.ndim)
    xs = [ramp(2), ramp(3), ramp(2, 1), ramp(2).double(), torch.tensor([1, 2]), ramp(2, grad=True), ramp(2)]
    return {str(i): [(y := f(x)), y.requires_grad] for i, x in enumerate(xs)}


def case_stride_change(jit):
    f = jit(lambda a: (a + 1, a.reshape(-1), a.contiguous()))
    xs = {
        "dense": ramp(2, 3),
        "transposed": ramp(3, 2).t(),
        "sliced": ramp(2, 6)[:, ::2],
        "expanded": ramp(3).expand(2, 3),
    }
    return {k: [[y, y.stride()] for y in f(x)] for k, x in xs.items()}


def case_branch_on_contiguity(jit):
    f = jit(lambda a: a + 1 if a.is_contiguous() else a - 1)
    return {"dense": attempt(f, ramp(2, 2)), "transposed": attempt(f, ramp(2, 2).t())}


def case_zero_dim_and_empty(jit):
    f = jit(lambda a, b: (a + b, (a * b).sum()))
    s, e = torch.tensor(2.0), torch.empty(0, 2)
    pairs = {
        "scalars": (s, s + 1),
        "promotion": (s.double(), ramp(2)),
        "empty": (e, ramp(2)),
        "both_empty": (e, e.clone()),
    }
    return {k: attempt(f, *p) for k, p in pairs.items()}


def case_item_changes(jit):
    f = jit(lambda a, s: a * s.item())
    return {str(v): attempt(f, ramp(2), torch.tensor(v)) for v in (2.0, 3.0)}


def case_number_types(jit):
    f = jit(lambda a, n: a * n)
    return {repr(n): attempt(f, torch.tensor([True, False]), n) for n in (1, 1.0, True, 2, 1j, 0, False)}


def case_nan_inf_signed_zero(jit):
    f = jit(lambda a, n: 1 / (a * n))
    return {repr(n): attempt(f, ramp(2), n) for n in (0.0, -0.0, float("nan"), float("inf"), 1.0)}


def case_none_string_dtype_slice_args(jit):
    f = jit(lambda a, b, s, dt, sl: ((a if b is None else a + b) * len(s)).to(dt)[sl])
    x, base = ramp(3), dict(b=None, s="a", dt=torch.float32, sl=slice(0, 2))
    changes = [{}, {"b": x + 1}, {"s": "abc"}, {"dt": torch.float64}, {"sl": slice(1, 3)}]
    return {"".join(c) or "base": attempt(f, x, **{**base, **c}) for c in changes}


def case_kwargs_and_defaults(jit):
    f, x, y = jit(lambda a, b=2.0, *, c=3.0: a - b * c), ramp(2), ramp(2) + 5
    return {
        "defaults": f(x),
        "positional": f(x, y),
        "keyword": f(x, b=y),
        "ab": f(a=x, b=y),
        "ba": f(b=x, a=y),
        "c": f(x, c=5.0),
        "defaults_again": f(x),
        "unknown": attempt(f, x, z=1),
        "missing": attempt(f),
    }


def case_dict_and_kwargs_order(jit):
    f, g = jit(lambda **k: torch.cat(list(k.values()))), jit(lambda d: torch.cat(list(d.values())))
    x, y = ramp(1), ramp(1) + 5
    return {
        "kw_ab": attempt(f, a=x, b=y),
        "kw_ba": attempt(f, b=y, a=x),
        "kw_abc": attempt(f, a=x, b=y, c=x + 1),
        "ab": attempt(g, dict(a=x, b=y)),
        "ba": attempt(g, dict(b=y, a=x)),
        "abc": attempt(g, dict(a=x, b=y, c=x + 1)),
    }


def case_nested_containers(jit):
    f = jit(lambda d: {"cat": torch.cat(d["xs"]) * d["k"][0], "is_list": isinstance(d["xs"], list)})
    xs = {"two": [ramp(2), ramp(2)], "three": [ramp(2), ramp(2), ramp(2)], "tuple": (ramp(2), ramp(2))}
    return {k: attempt(f, {"xs": v, "k": (2,)}) for k, v in xs.items()}


def case_builtin_sum_of_tensors(jit):
    return {"sum": attempt(jit(lambda xs: sum(xs)), [ramp(2), ramp(2) + 1])}


def case_namedtuple_input(jit):
    f = jit(lambda p: p.x * p.k)
    return {str(k): attempt(f, Pair(ramp(2) + k, k)) for k in (2.0, 3.0)}


def case_container_mutated(jit):
    def fn(a, log, d):
        log.append(a + 1)
        d["last"] = a * 2
        return a - 1

    f, log, d = jit(fn), [], {}
    return {"outs": [attempt(f, ramp(2) + i, log, d) for i in range(3)], "log": log, "dict": d}


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    k: float


Pair = collections.namedtuple("Pair", "x k")


def case_dataclass_and_namedtuple(jit):
    o = {}
    for cls in (Batch, Pair):
        f = jit(lambda b: cls(b.x * b.k, b.k))

        def look(b):
            r = f(b)
            return type(r).__name__, r.x, r.k

        for k in (2.0, 3.0):
            o[f"{cls.__name__}{k}"] = attempt(look, cls(ramp(2) + k, k))
    return o


SCALE, OFFSET = 2.0, None


def case_globals_changed(jit):
    global SCALE, OFFSET
    SCALE, OFFSET = 2.0, ramp(2)
    f = jit(lambda a: a * SCALE + OFFSET)
    o = {"first": f(ramp(2))}
    SCALE = 3.0
    o["number"] = f(ramp(2))
    OFFSET = ramp(2) + 5
    o["tensor_rebound"] = f(ramp(2))
    OFFSET.add_(1)
    o["tensor_mutated"] = f(ramp(2))
    return o


def case_closure_changed(jit):
    k, t, op, cfg = 2, ramp(2), torch.sin, types.SimpleNamespace(bias=None)
    f = jit(lambda a: op(a) * k + t + (0 if cfg.bias is None else cfg.bias))
    o = {"first": f(ramp(2))}
    k = 3
    o["number"] = f(ramp(2))
    t = t + 5
    o["tensor"] = f(ramp(2))
    op = torch.cos
    o["function"] = f(ramp(2))
    op, cfg.bias = torch.sin, 7.0
    o["none_to_number"] = f(ramp(2))
    return o


def case_python_side_effects(jit):
    count, seen = 0, []

    def fn(a):
        nonlocal count
        count += 1
        seen.append("call")
        return a * count

    f = jit(fn)
    return {"outs": [attempt(f, ramp(1)) for _ in range(3)], "count": count, "seen": len(seen)}
