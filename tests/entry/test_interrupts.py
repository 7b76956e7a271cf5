"""Signals and debuggers wait until a trace can end cleanly."""

import contextlib
import gc
import os
import signal
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fastexec
from fastexec.graph.observer import Observer
from fastexec.state import Snapshot
from tests.entry.harness import calls_of


@contextlib.contextmanager
def signalled(number, handler, at_operation):
    """Send a signal from inside torch's dispatcher, where an exception would abort the process."""
    dispatch, seen = Observer.__torch_dispatch__, []

    def signalling(*args, **kwargs):
        seen.append(None)
        if len(seen) == at_operation:
            os.kill(os.getpid(), number)
        return dispatch(*args, **kwargs)

    before = signal.signal(number, handler)
    try:
        with mock.patch.object(Observer, "__torch_dispatch__", signalling):
            yield
        assert len(seen) >= at_operation and signal.getsignal(number) is handler
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("at_operation", [1, 4, 9, 14])
def test_ctrl_c_in_a_first_call(at_operation, jit):
    model, log, before = torch.nn.Linear(2, 2), [], Snapshot()

    @jit
    def step(x):
        log.append("step")
        with torch.autocast("cpu"):
            model(x).square().mean().backward()

    with signalled(signal.SIGINT, signal.default_int_handler, at_operation), pytest.raises(KeyboardInterrupt):
        step(torch.ones(3, 2))
    assert not log and model.weight.grad is None
    assert gc.isenabled() and not list(before.steps_to(Snapshot())) and not torch._C._len_torch_dispatch_stack()
    step(torch.ones(3, 2))
    assert log == ["step"] and model.weight.grad is not None


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_handler_runs_once_and_is_no_part_of_the_trace(number):
    state = SimpleNamespace(signals=0, total=torch.zeros(()))

    def handle(*_):
        state.signals += 1
        state.total += 1

    jitted = fastexec.jit(lambda x: x * 2 + state.signals, compile=True, strict=True)
    with signalled(number, handle, at_operation=1):
        assert [jitted(torch.ones(1)).item() for _ in range(3)] == [3] * 3
    assert state.signals == state.total == 1 and calls_of(jitted)["native"] == 3


def test_a_profiler_hook_is_back_after_a_trace():
    def hook(frame, event, argument):
        names.add(frame.f_code.co_name)

    names, jitted = set(), fastexec.jit(lambda x: x * 2)
    sys.setprofile(hook)
    try:
        result, after = jitted(torch.ones(1)), sys.getprofile()
    finally:
        sys.setprofile(None)
    assert result.item() == 2 and after is hook and names and "__torch_dispatch__" not in names
