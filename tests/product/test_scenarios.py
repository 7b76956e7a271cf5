"""Each scenario must observe on each route what it observes in eager."""

import gc
import warnings

import pytest
import torch

import fastexec
from tests.scenarios import CASES, lifetimes
from tests.scenarios.helpers import attempt

import thunder

FALL_BACK = {
    "func_transforms",
    "tensor_subclass",
    "modes_see_ops",
    "threads_overlapping_grad_modes",
}
# Dynamo's guards and its module wrapper decide these, for every backend.
DYNAMO_DIFFERS = {
    *("nan_inf_signed_zero", "inplace_on_grad_inputs", "module_load_state_dict", "module_hook_added_later"),
    *("module_rebinds_own_buffer", "functional_call", "pickle"),
}


def observe(case, route):
    torch.set_grad_enabled(True)
    torch.manual_seed(0)
    gc.enable()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return attempt(case, route), caught


def assert_same(got, expected, path=""):
    assert type(got) is type(expected), f"{path}: {got!r} is not {expected!r}"
    if isinstance(expected, (dict, list)):
        assert len(got) == len(expected), path
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(got[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, equal_nan=True, msg=lambda text: f"{path}: {text}")
    else:
        assert got == expected, path


@pytest.mark.parametrize("executor", [fastexec.executor, fastexec.compile_executor], ids=["lean", "compiled"])
@pytest.mark.parametrize("name", CASES)
def test_executors(name, executor):
    if name == "profiler_sees_ops" and executor.compiles:
        pytest.skip("a compiled region shows under its own name")
    expected, _ = observe(CASES[name], lambda fn: fn)
    got, caught = observe(CASES[name], lambda fn: thunder.jit(fn, executors=[executor]))
    assert not isinstance(expected, str)
    assert_same(got, expected)
    assert any(each.category is fastexec.FallbackWarning for each in caught) == (name in FALL_BACK)
    assert not [each for each in caught if "could not compile" in str(each.message)]


def through(backend):
    def route(fn):
        torch.compiler.reset()
        return torch.compile(fn, backend=backend)

    return route


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "fastexec") for name in sorted(CASES.keys() - DYNAMO_DIFFERS)]
    + [(name, "fastexec_compile") for name, case in CASES.items() if case.__module__ == lifetimes.__name__],
)
def test_backend(name, backend):
    got, _ = observe(CASES[name], through(backend))
    try:
        assert_same(got, observe(CASES[name], lambda fn: fn)[0])
    except AssertionError:  # what Dynamo gets wrong varies with torch's version
        assert_same(got, observe(CASES[name], through("eager"))[0])
