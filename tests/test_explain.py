import io
import sys
import time

import pytest
import torch
from torch import nn

import fastexec
from fastexec import progress

import thunder


def test_misses_name_the_guard_with_its_old_and_new_value():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
    jitted = fastexec.jit(model)
    for change in (lambda: None, lambda: None, model.eval, lambda: torch.set_grad_enabled(False)):
        change()
        jitted(torch.ones(2, 3))
    jitted(torch.ones(4, 3))
    report = fastexec.explain(jitted)
    assert "entries: 4, hits: 1, misses: 4, fallbacks: 0" in report
    for reason in (
        "self.1.training was True, is False",
        "grad_enabled was True, is False",
        "input: shape was (2, 3), is (4, 3)",
    ):
        assert reason in report


def test_regions_times_and_source(jit):
    jitted = jit(lambda x: x.sin() * 2)
    jitted(torch.ones(3))
    report = fastexec.explain(jitted)
    for part in (
        ": 2 operations, ",
        "tracing: ",
        "writing guards: ",
        "def entry(args, kwargs):",
        "def computation(x):",
    ):
        assert part in report
    assert ("compiles to:" in report) == jit.keywords["compile"]


def test_fallbacks():
    jitted = fastexec.jit(lambda x: x.tolist())
    with pytest.warns(fastexec.FallbackWarning):
        for _ in range(3):
            jitted(torch.ones(1))
    assert "misses: 1, fallbacks: 2" in fastexec.explain(jitted)
    assert f"tolist() makes Python code depend on the value of a tensor, at {__file__}" in fastexec.explain(jitted)


@pytest.mark.parametrize("target", [lambda x: x.sin(), nn.Sequential(nn.Tanh())], ids=["function", "module"])
def test_a_backend(target):
    torch.compiler.reset()
    compiled = torch.compile(target, backend="fastexec")
    for size in (2, 2, 3, 4):
        compiled(torch.ones(size))
    report = fastexec.explain(compiled)
    for part in (
        "graphs from Dynamo: 2",
        "hits: 2, misses: 2",
        "expected 2, actual 3",
        "for any shape",
        "def computation(",
    ):
        assert part in report


def test_a_recipe():
    jitted = thunder.compile(nn.Tanh(), recipe="fastexec")
    assert "entries: 0" in fastexec.explain(jitted)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_compile_says_what_it_is_doing_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0.01)
    with progress.compiling("policy"):
        for _ in range(500 if is_terminal else 5):
            if not stream.getvalue():
                time.sleep(0.01)
        with progress.compiling("tracing"):
            pass
    assert stream.getvalue() == ("fastexec: policy ...\nfastexec: policy: tracing ...\n" if is_terminal else "")


def test_calls_that_a_compiled_region_declined():
    jitted, memory = fastexec.jit(lambda x, y: x.add_(y * 2), compile=True), torch.ones(4)
    jitted(torch.ones(3), torch.ones(3))
    assert "ran lean" not in fastexec.explain(jitted)
    assert jitted(memory[:3], memory[1:]).tolist() == [3, 3, 3]
    assert "calls that ran lean: 1 (" in fastexec.explain(jitted)
