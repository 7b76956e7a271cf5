"""Vision and audio models against ONNX Runtime, and the training of a convolutional network against eager."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastexec
from benchmarks import peers
from benchmarks.deployed_models import MODELS
from benchmarks.test_serving import assert_all_native

ROWS = [pytest.param(table, make, id=make.__name__) for table, makers in MODELS.items() for make in makers]


def add_shares_of_peak(benchmark, *routes):
    values = benchmark.extra_info["values"]
    values |= {f"{route}, % of peak": 100 * values["limit"] / values[route] for route in routes}


@pytest.mark.parametrize(("table", "make"), ROWS)
@torch.no_grad()
def test_inference(race, benchmark, with_exported, table, make):
    model, args = make()
    jitted, arrays = fastexec.jit(model, compile=True, strict=True), [each.numpy() for each in args]
    calls = {"eager": functools.partial(model, *args), "jit": functools.partial(jitted, *args)}
    calls["exported"] = functools.partial(fastexec.export(model, [args], strict=True), *arrays)
    if with_exported and (peer := peers.onnx_runtime(model, args)):
        calls["ONNX Runtime"] = peer
    expected = peers.as_tensors(model(*args))
    for call in calls.values():
        for result, wanted in zip(peers.as_tensors(call()), expected, strict=True):
            torch.testing.assert_close(result, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())
    race(
        f"{table}/{make.__name__}",
        calls,
        rounds=15,
        limit=peers.limit_microseconds(calls["eager"], list(model.parameters())),
    )
    add_shares_of_peak(benchmark, "jit", "exported")
    assert_all_native(jitted)


def mnist_step():
    """The network and the optimizer of PyTorch's MNIST example. Also returns the model."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)),
        *(nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10), nn.LogSoftmax(1)),
    )
    optimizer = torch.optim.Adadelta(model.parameters())

    def step(images, labels):
        optimizer.zero_grad()
        loss = F.nll_loss(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, model


def test_training(race, benchmark):
    batch, results = (torch.randn(64, 1, 28, 28), torch.randint(10, (64,))), []
    (eager, eagers_model), (step, our_model) = mnist_step(), mnist_step()
    jitted = fastexec.jit(step, compile=True, strict=True)
    for route, model in (eager, eagers_model), (jitted, our_model):
        torch.manual_seed(1)
        results.append([route(*batch), *(each.grad for each in model.parameters())])
        route(*batch)
    for wanted, result in zip(*results, strict=True):  # a last bit can decide a ReLU or a pooling the other way
        assert (result - wanted).norm() <= 1e-2 * wanted.norm()
    calls = {"eager": functools.partial(eager, *batch), "jit": functools.partial(jitted, *batch)}
    race("training/MNIST, batch 64", calls, rounds=15, limit=peers.limit_microseconds(calls["eager"], []))
    add_shares_of_peak(benchmark, "jit")
    assert_all_native(jitted)
