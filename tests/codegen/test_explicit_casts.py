"""Under autocast, torch.compile gets a region with its casts written out, and runs it with autocast off."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastexec
from fastexec.state import autocast_devices

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="Inductor fails to keep the rounding of casts")

jit = functools.partial(fastexec.jit, compile=True, strict=True, fastexec_native=False)
ONE_COMPILED_CALL = "0 natively, 1 by torch.compile, 0 lean"


def whole_numbers(*shape):
    """Sums of their products are exact in any order, so the only rounding is that of the casts."""
    return torch.randint(-20, 21, shape).float()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_reaches_torch_compile_undecorated_and_runs_with_autocast_off(monkeypatch, mode):
    given, states, compile = [], [], torch.compile

    def watched(function, **options):
        given.append((function, options))
        compiled = compile(function, **options)
        return lambda *inputs: states.append(autocast_devices()) or compiled(*inputs)

    monkeypatch.setattr(torch, "compile", watched)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 3), nn.Softmax(-1))
    jitted, x = jit(model), torch.randn(2, 5, 4)
    with mode(), torch.autocast("cpu"):
        assert_close(jitted(x), model(x))
        assert autocast_devices() == ("cpu",)
    ((function, options),) = given
    assert options["fullgraph"] and not hasattr(function, "__wrapped__")
    assert set(states) == {()}
    assert ONE_COMPILED_CALL in fastexec.explain(jitted)
    assert "dtype=torch_bfloat16" in fastexec.explain(jitted, source=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_blocks_inside_the_function_cast_and_round_where_eager_does(dtype):
    def function(x, weight):
        with torch.autocast("cpu", dtype=dtype):
            low = F.linear(x * 1.001, weight)
            with torch.autocast("cpu", enabled=False):
                full = x @ weight.T
            overflowed = low * 4096 / 4096
            return low, full, overflowed.float() + (x * 1.001).to(dtype).float().sum(1, keepdim=True)

    jitted, inputs = jit(function), (whole_numbers(3, 2), whole_numbers(5, 2))
    assert_close(jitted(*inputs), function(*inputs), rtol=0, atol=0)
    assert ONE_COMPILED_CALL in fastexec.explain(jitted)


@torch.inference_mode()
def test_the_casts_inside_a_composite_operator_are_written_out():
    def function(a, b):
        return torch.einsum("ij,jk->ik", a, b) + torch.tensordot(a, b, 1)

    jitted, inputs = jit(function), (whole_numbers(3, 4), whole_numbers(4, 5))
    with torch.autocast("cpu"):
        assert_close(jitted(*inputs), function(*inputs), rtol=0, atol=0)
    assert ONE_COMPILED_CALL in fastexec.explain(jitted)


@torch.no_grad()
def test_a_weight_that_is_used_twice_is_cast_afresh_on_each_call():
    layer, x = nn.Linear(3, 3), whole_numbers(2, 3)

    def twice(x):
        return layer(layer(x).relu()) * torch.tensor(2.0)

    jitted = jit(twice)
    for _ in range(2):
        with torch.autocast("cpu"):
            assert_close(jitted(x), twice(x))
        layer.weight.add_(1)
    assert "2 by torch.compile, 0 lean" in fastexec.explain(jitted)


@torch.no_grad()
def test_the_backend_hands_over_its_casts_too():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), torch.randn(2, 4)
    compiled = torch.compile(lambda x: model(x), backend="fastexec_compile", options={"native": False})
    with torch.autocast("cpu"):
        assert_close(compiled(x), model(x))
    assert ONE_COMPILED_CALL in fastexec.explain(compiled)
