"""Inside a function that is given to torch.compile, Dynamo compiles the user's frames and none of ours."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo import convert_frame
from torch.testing import assert_close

import fastexec

PACKAGE = str(Path(fastexec.__file__).parent)


@pytest.fixture(autouse=True)
def no_frame_of_ours_is_compiled(monkeypatch):
    stock, files = convert_frame._compile, []

    def noting(code, *args, **kwargs):
        files.append(code.co_filename)
        return stock(code, *args, **kwargs)

    torch.compiler.reset()
    monkeypatch.setattr(convert_frame, "_compile", noting)
    yield
    assert __file__ in files
    ours = {each for each in files if each.startswith((PACKAGE, "<fastexec")) and "call_original" not in each}
    assert not ours


class Gated(nn.Module):
    """Its branch on data breaks Dynamo's graph, so a caller has to call it for real."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        hidden = self.layer(x).tanh()
        return hidden * 2 if x.sum() > 0 else hidden


def with_a_metric(model, x):
    output = model(x)
    loss, metric = output.square().mean(), output.abs().mean()
    loss.backward()
    return metric.detach()


def with_a_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope.detach()


def assert_steps_agree(step, compiled, model, twin):
    for x in (torch.ones(3, 2), torch.ones(3, 2), -torch.ones(3, 2)):
        assert_close(compiled(twin, x), step(model, x))
        assert_close(*([each.grad for each in module.parameters()] for module in (twin, model)))


@pytest.mark.parametrize("backend", ["fastexec", "fastexec_compile"])
@pytest.mark.parametrize("step", [with_a_metric, with_a_penalty])
def test_backward_inside_a_compiled_function(step, backend):
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))
    assert_steps_agree(step, torch.compile(step, backend=backend), model, copy.deepcopy(model))


@pytest.mark.parametrize("has_run", [False, True], ids=["first call", "later call"])
def test_a_jitted_model_inside_a_compiled_function(jit, has_run):
    model = Gated()
    jitted = jit(copy.deepcopy(model))
    if has_run:
        jitted(torch.ones(3, 2))
    assert_steps_agree(with_a_metric, torch.compile(with_a_metric, backend="fastexec_compile"), model, jitted)


def test_a_jitted_function_in_a_frame_that_dynamo_skips(jit):
    jitted = jit(lambda x: x.sin() * 2)
    skipped = torch.compiler.disable(lambda x: jitted(x), recursive=False)
    compiled = torch.compile(lambda x: skipped(x + 1), backend="fastexec")
    for x in torch.randn(3, 4):
        assert_close(compiled(x), (x + 1).sin() * 2)
    assert "hits: 2, misses: 1, fallbacks: 0" in fastexec.explain(jitted)
