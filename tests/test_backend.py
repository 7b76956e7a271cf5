"""The torch.compile backends, and thunderfx."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastexec
from fastexec.api import backend as backends
from fastexec.compat import interpreter
from fastexec.thunder import shapes

import thunder
from thunder.dynamo import thunderfx


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(params=["fastexec", "fastexec_compile"])
def backend(request):
    return request.param


def last_graph():
    return list(backends.GRAPHS.values())[-1]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


@fastexec.custom_op("backend::count", mutates_args=("counter",))
def count(counter: torch.Tensor) -> None:
    counter.add_(1)


def everything(x, counter):
    """A custom op, a custom Function, ops that Thunder lacks, and a graph break."""
    count(counter)
    y = Reverse.apply(x.sin()) * counter + torch.logcumsumexp(x, 0)
    if y.sum() > 0:
        y = torch.special.i0(y / 8)
    return y.sum()


@pytest.mark.parametrize("route", ["torch.compile", "thunderfx"])
def test_training_through_everything(backend, route, monkeypatch):
    monkeypatch.setattr(interpreter, "interpret", None)  # the bytecode interpreter is not needed
    compiled = (
        thunderfx(everything, executors=[backend])
        if route == "thunderfx"
        else torch.compile(everything, backend=backend)
    )
    results = []
    for function in (everything, compiled):
        x, counter = torch.ones(3, requires_grad=True), torch.zeros(1)
        outputs = [(output := function(x, counter), *torch.autograd.grad(output, x)) for _ in range(2)]
        results.append((outputs, counter))
    assert_close(*results)
    assert "graphs from Dynamo: 2" in fastexec.explain(compiled)
    if route == "thunderfx":
        assert all("fastexec" in str(trace) for trace in compiled.last_traces)


def test_training_takes_the_link(backend):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3)
    output = torch.compile(model, backend=backend)(x)
    assert "Fastexec" in output.grad_fn.name()
    assert_close(*(torch.autograd.grad(each.sum(), model[0].weight) for each in (output, model(x))))


def pooled(x):
    return F.softmax(x.view(x.size(0), 2, 2) / x.size(0), 0)[: x.size(0) // 2].sum(-1) + torch.arange(2)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_hundred_lengths_do_not_compile_a_hundred_times(backend, dynamic):
    compiled = torch.compile(pooled, backend=backend, dynamic=dynamic)
    for length in range(5, 105):
        x = torch.randn(length, 4)
        assert_close(compiled(x), pooled(x))
    assert (last_graph().builds, last_graph().generic_calls) == (0, 100 if dynamic else 99)


def test_a_hot_length_is_specialised(backend):
    compiled = torch.compile(pooled, backend=backend, dynamic=True)
    for length in [6] * (shapes.FIRST_PRICE + 1) + [7, 6]:
        x = torch.randn(length, 4)
        assert_close(compiled(x), pooled(x))
    assert last_graph().builds == 1
    assert ("compiled" if backend == "fastexec_compile" else "lean") in fastexec.explain(compiled).partition("region ")[
        2
    ][:60]


def test_specialisations_grow_logarithmically_and_are_bounded(monkeypatch):
    monkeypatch.setattr(shapes, "MOST_SPECIALISATIONS", 2)
    monkeypatch.setattr(shapes, "MOST_COUNTERS", 10)
    compiled = torch.compile(pooled, backend="fastexec", dynamic=True)
    for length in range(4, 54):
        for _ in range(70):
            compiled(torch.ones(length, 4))
    assert (last_graph().builds, len(last_graph().specialised)) == (3, 2)
    assert len(last_graph()._counters) <= 10


def test_modes_switched_inside_the_graph(backend):
    def fn(x):
        with torch.no_grad():
            frozen = x * 2
        with torch.autocast("cpu"):
            return frozen, x @ x

    x = torch.randn(2, 2, requires_grad=True)
    results = torch.compile(fn, backend=backend, fullgraph=True)(x)
    assert_close(results, fn(x))
    assert [each.requires_grad for each in results] == [False, True]


def test_control_flow_and_transforms_inside_the_graph(backend):
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + torch.vmap(torch.dot)(x, x)

    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    for x in (torch.ones(2, 2), -torch.ones(2, 2)):
        assert_close(compiled(x), (x.sin() if x.sum() > 0 else x.cos()) + 2)


def test_options():
    compiled = torch.compile(lambda x: x.sin(), backend="fastexec", options={"fastexec_trace_backward": False})
    assert compiled(torch.ones(1, requires_grad=True)).grad_fn.name() == "SinBackward0"
    with pytest.raises(Exception, match="Did you mean fastexec_native"):
        torch.compile(lambda x: x.cos(), backend="fastexec", options={"fastexec_natve": False})(torch.ones(1))


def test_thunderfx_with_another_executor():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.GELU()), torch.randn(2, 3)
    compiled = thunderfx(model, executors=[thunder.sdpa_executor, fastexec.executor])
    assert_close(compiled(x), model(x))
    assert "fastexec0" in str(compiled.last_traces[0])
    assert "misses: 1" in fastexec.explain(compiled)


def test_a_jitted_function_inside_torch_compile(jit):
    inner = jit(lambda x: x.sin())
    inner(torch.zeros(1))
    assert_close(torch.compile(lambda x: inner(x) + 1, backend="eager", fullgraph=True)(torch.zeros(1)), torch.ones(1))
