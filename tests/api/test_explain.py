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


def test_a_summary_first_and_source_on_request(jit):
    jitted = jit(lambda x: torch.special.i0(x) * 2)
    for _ in range(3):
        jitted(torch.ones(3))
    summary, whole = fastexec.explain(jitted), fastexec.explain(jitted, source=True)
    for part in (
        "calls: 3 natively, 0 by torch.compile, 0 lean, 0 by fallback",
        ": 2 operations, ",
        "i0 (1)",
        "tracing: ",
    ):
        assert part in summary and part in whole
    for part in ("guards, checked natively", "aten.i0(x)"):
        assert part in whole and part not in summary


def test_the_summary_fits_a_screen():
    jitted = fastexec.jit(lambda x, name: x + len(name))
    for length in range(40):
        jitted(torch.ones(1), "a" * length)
    assert len(fastexec.explain(jitted).splitlines()) <= 35


def test_calls_that_run_from_python_are_named_with_their_line():
    def fn(x):
        return torch.ops.explain.double(x.sin())

    fastexec.custom_op("explain::double", mutates_args=["x"])(double)
    jitted = fastexec.jit(fn, compile=True)
    jitted(torch.ones(1))
    place = f"{__file__}:{fn.__code__.co_firstlineno + 1}"
    assert f"double() runs from Python, since it runs code of its own, at {place}" in fastexec.explain(jitted)


def double(x: torch.Tensor) -> None:
    x.mul_(2)


def test_lean_calls_are_not_called_native():
    jitted = fastexec.jit(lambda x: x.sin(), fastexec_native=False)
    jitted(torch.ones(1))
    assert "calls: 0 natively, 0 by torch.compile, 1 lean" in fastexec.explain(jitted)


def test_fallbacks():
    class Tagged(torch.Tensor):
        pass

    jitted = fastexec.jit(lambda x: x * 2)
    with pytest.warns(fastexec.FallbackWarning):
        for _ in range(3):
            jitted(torch.ones(1).as_subclass(Tagged))
    report = fastexec.explain(jitted)
    assert "misses: 1, fallbacks: 2" in report and "0 lean, 3 by fallback" in report
    assert "Tagged" in report and f", at {__file__}" in report


@pytest.mark.parametrize("target", [lambda x: x.sin(), nn.Sequential(nn.Tanh())], ids=["function", "module"])
def test_a_backend(target):
    torch.compiler.reset()
    compiled = torch.compile(target, backend="fastexec")
    for size in (2, 2, 3, 4):
        compiled(torch.ones(size))
    report = fastexec.explain(compiled, source=True)
    for part in (
        "graphs from Dynamo: 2",
        "hits: 2, misses: 2",
        "expected 2, actual 3",
        "for any shape",
        "calls: 4 natively",
        "program fastexec0(",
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
    with pytest.warns(RuntimeWarning, match="overlaps"):
        assert jitted(memory[:3], memory[1:]).tolist() == [3, 3, 3]
    assert "calls that ran lean: 1 (" in fastexec.explain(jitted)
