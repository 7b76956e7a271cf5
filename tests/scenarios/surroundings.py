"""Subclasses, modes, threads and lifetimes."""

import copy
import gc
import pickle
import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.scenarios.helpers import attempt, in_thread, mlp, ramp


def case_tensor_subclass(jit):
    class SinIsCos(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(torch.cos if func is torch.sin else func, types, args, kwargs or {})

    def look(f, a):
        y = f(a)
        return type(y).__name__, y.tolist()

    warm, x = jit(lambda a: torch.sin(a)), ramp(2)
    return {
        "plain": look(warm, x),
        "warm": attempt(look, warm, x.as_subclass(SinIsCos)),
        "cold": attempt(look, jit(lambda a: torch.sin(a)), x.as_subclass(SinIsCos)),
    }


def case_modes_see_ops(jit):
    seen = []

    class Dispatch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    class Function(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(getattr(func, "__name__", ""))
            return func(*args, **(kwargs or {}))

    def count(mode, warm):
        f, x = jit(lambda a: torch.sin(a)), ramp(2)
        if warm:
            f(x)
        seen.clear()
        with mode():
            f(x)
        return sum(n.split(".")[0] == "sin" for n in seen)

    return {f"{m.__name__}_warm={w}": attempt(count, m, w) for m in (Dispatch, Function) for w in (True, False)}


def case_profiler_sees_ops(jit):
    f, x = jit(lambda a: a.sin()), ramp(2)
    f(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as p:
        f(x)
    return {"sin": sum(e.name == "aten::sin" for e in p.events())}


def case_threads_in_turn(jit):
    f, x = jit(lambda a: a.sin()), ramp(2, grad=True)

    def call(mode):
        torch.set_grad_enabled(mode)
        return f(x).requires_grad, torch.is_grad_enabled()

    return {
        "main": call(True),
        "thread_off": in_thread(lambda: call(False)),
        "thread_on": in_thread(lambda: call(True)),
        "main_again": call(True),
    }


def case_threads_overlapping_grad_modes(jit):
    """A mode pauses one call at its sin while another thread makes a whole call."""
    f, x = jit(lambda a: torch.sin(a)), ramp(2)

    def other():
        with torch.no_grad():
            return f(x)

    class Pause(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.sin:
                in_thread(other)
            return func(*args, **(kwargs or {}))

    other(), f(x)
    with Pause():
        f(x)
    return {"grad_enabled": torch.is_grad_enabled()}


def case_deepcopy(jit):
    f, x = jit(mlp()), ramp(1, 2)
    f(x)

    def run():
        g = copy.deepcopy(f)
        with torch.no_grad():
            for p in g.parameters():
                p.zero_()
        return {"copy": g(x), "original": f(x)}

    return {"result": attempt(run)}


def case_pickle(jit):
    f = jit(mlp())
    f(ramp(1, 2))
    return {
        "module": attempt(lambda: pickle.loads(pickle.dumps(f))(ramp(1, 2))),
        "state_dict": attempt(lambda: dict(pickle.loads(pickle.dumps(f.state_dict())))),
    }


def case_model_freed(jit):
    gc.collect()
    gc.disable()
    try:
        m = mlp()
        f, ref = jit(m), weakref.ref(m[0].weight)
        f(ramp(1, 2)).sum().backward()
        del m, f
        o = {"without_gc": ref() is None}
        gc.collect()
        return {**o, "with_gc": ref() is None}
    finally:
        gc.enable()


def case_inputs_and_outputs_freed(jit):
    f, o = jit(lambda a: a.exp()), {}
    gc.disable()
    try:
        for k in ("first", "second"):
            x = ramp(2, grad=True)
            y = f(x)
            refs = weakref.ref(x), weakref.ref(y)
            del x, y
            o[k] = [r() is None for r in refs]
            gc.collect()
            o[k + "_gc"] = [r() is None for r in refs]
        return o
    finally:
        gc.enable()


def case_nested_jit(jit):
    inner = jit(lambda a: a.sin())
    inner(ramp(2))
    return {"out": attempt(jit(lambda a: inner(a) + 1), ramp(2))}
