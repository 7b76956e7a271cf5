"""The state switches around a call. Each "before" does the job in the way that the technique replaced."""

import contextlib
import functools

import torch

import fastexec
from fastexec.state import Modes, switch

from thunder.executors import torchex


def empty():
    pass


def test_no_autocast(race):
    wrappers = {
        "torch.autocast": torch.autocast("cpu", enabled=False),
        "Thunder": torchex.no_autocast,
        "fastexec": fastexec.no_autocast,
    }
    with torch.autocast("cpu"):
        assert fastexec.no_autocast(torch.is_autocast_enabled)("cpu") is False
    race("no_autocast/empty function", {name: wrap(empty) for name, wrap in wrappers.items()})


def test_autocast_flags(race):
    with torch.autocast("cpu"):
        wrappers = {"before": torch.autocast("cpu", enabled=False), "after": fastexec.no_autocast}
        assert not any(wrap(torch.is_autocast_enabled)("cpu") for wrap in wrappers.values())
        race("technique/autocast by flags, while it is on", {name: wrap(empty) for name, wrap in wrappers.items()})


@torch.no_grad()
def test_decorating_outside_the_compiled_function(race):
    def region(x):
        return x.sin() + 1

    x = torch.ones(4)
    contenders = {
        "before": torch.compile(torchex.no_autocast(region)),
        "after": fastexec.no_autocast(torch.compile(region, fullgraph=True)),
    }
    for call in contenders.values():
        torch.testing.assert_close(call(x), region(x))
    race("technique/decorate outside torch.compile", {name: functools.partial(f, x) for name, f in contenders.items()})


def test_switches_built_once(race):
    @contextlib.contextmanager
    def setting(get, put, value):
        previous = get()
        put(value)
        try:
            yield
        finally:
            put(previous)

    def before():
        with contextlib.ExitStack() as stack:
            stack.enter_context(setting(torch.is_grad_enabled, torch.set_grad_enabled, False))
            flag = (functools.partial(f, "cpu") for f in (torch.is_autocast_enabled, torch.set_autocast_enabled))
            stack.enter_context(setting(*flag, False))
            return torch.is_grad_enabled()

    with torch.autocast("cpu"):
        enter, undo = switch(Modes.current(), Modes.current()._replace(grad=False, autocast=()))

    def after():
        for function, args in enter:
            function(*args)
        try:
            return torch.is_grad_enabled()
        finally:
            for function, args in undo:
                function(*args)

    with torch.autocast("cpu"):
        assert (len(enter), before(), after(), torch.is_grad_enabled()) == (2, False, False, True)
        race("technique/switches built once", {"before": before, "after": after})
