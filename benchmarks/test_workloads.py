"""Whole calls of small models, beside their peers."""

import functools

import pytest
import torch

import fastexec
from benchmarks import peers
from benchmarks.workloads import LARGE, OTHERS, SUITE, TRAINING

import thunder


def name_of(workload):
    return workload.__name__


def routes_for(function):
    return {
        "eager": function,
        "Thunder": thunder.jit(function),
        "torch.compile": torch.compile(function),
        "executor": thunder.jit(function, executors=[fastexec.executor], fastexec_strict=True),
        "compile_executor": fastexec.jit(function, compile=True, strict=True),
    }


@torch.no_grad()
def race_inference(race, group, workload, exported, threads=1):
    torch.set_num_threads(threads)
    function, args = workload()
    calls = {name: functools.partial(route, *args) for name, route in routes_for(function).items()}
    if exported:
        calls |= {"ONNX Runtime": peers.onnx_runtime(function, args), **peers.aot_inductor(function, args)}
    if exported and workload in SUITE and threads == 1:
        calls["jax.jit"] = peers.jax_jit(workload.__name__, function, args)
    calls = {name: call for name, call in calls.items() if call is not None}
    for call in calls.values():
        torch.testing.assert_close(peers.as_tensors(call()), peers.as_tensors(function(*args)), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(calls["executor"](), function(*args), rtol=0, atol=0)
    tensors = [*args, *getattr(function, "parameters", list)()]
    notes = {"limit": peers.limit_microseconds(calls["eager"], tensors)} if threads == 1 else {}
    race(f"{group}/{workload.__name__}", calls, **notes)


@pytest.mark.parametrize("workload", SUITE, ids=name_of)
def test_suite(race, workload, with_exported):
    race_inference(race, "suite", workload, with_exported)


@pytest.mark.parametrize("workload", SUITE, ids=name_of)
def test_two_threads(race, workload, with_exported):
    race_inference(race, "suite, two threads", workload, with_exported, threads=2)


@pytest.mark.parametrize("workload", OTHERS, ids=name_of)
def test_other_models(race, workload, with_exported):
    race_inference(race, "other small models", workload, with_exported)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("workload", LARGE, ids=name_of)
@torch.no_grad()
def test_large_work(race, workload, threads):
    torch.set_num_threads(threads)
    function, args = workload()
    routes = {name: route for name, route in routes_for(function).items() if name != "Thunder"}
    for route in routes.values():
        torch.testing.assert_close(route(*args), function(*args), rtol=1e-4, atol=1e-4)
    calls = {name: functools.partial(route, *args) for name, route in routes.items()}
    race(f"large work{', two threads' * (threads == 2)}/{workload.__name__}", calls)


@pytest.mark.parametrize("workload", TRAINING, ids=name_of)
def test_training(race, workload):
    model, args = workload()
    routes = routes_for(model)
    grads = [torch.autograd.grad(route(*args).sum(), list(model.parameters())) for route in routes.values()]
    for each in grads:
        torch.testing.assert_close(each, grads[0], rtol=1e-4, atol=1e-4)
    steps = {name: lambda route=route: route(*args).sum().backward() for name, route in routes.items()}
    race(f"forward and backward/{workload.__name__}", steps)


@pytest.mark.parametrize("compile", [False, True], ids=["executor", "compile_executor"])
def test_indexed_write(race, compile):
    def write(table, index, row):
        table.index_copy_(0, index, row * 2)

    calls, index, row = {}, torch.tensor([7]), torch.randn(1, 64)
    for rows in (1_000, 200_000):
        table = torch.zeros(rows, 64)
        call = calls[f"{rows:,} rows"] = functools.partial(fastexec.jit(write, compile, strict=True), table, index, row)
        call()
        assert torch.equal(table[7], row[0] * 2)
    race(f"one row written/{'compile_' * compile}executor", calls)
