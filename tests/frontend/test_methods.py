"""A method of a jitted module says so, once, if it does much of its work outside the jitted `forward`."""

import sys
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastexec

X = torch.ones(2, 8)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.squash = nn.Tanh()

    def forward(self, state):
        return self.parts[1](state)

    def generate(self, source=None, state=None):
        state = self.parts[0](source) if state is None else state
        return self(self(state))

    def refine(self, state):
        return self.parts[0].forward(self(state))

    def predict(self, state):
        return self.squash(self(state))

    def fail(self):
        raise KeyError


@pytest.fixture(autouse=True)
def no_other_warning():
    with warnings.catch_warnings(action="error"):
        yield
    assert sys.getprofile() is None


@pytest.mark.parametrize("name", ["generate", "refine"])
def test_a_large_submodule_outside_forward_is_named_once(name):
    model = Translator()
    jitted = fastexec.jit(model)
    with pytest.warns(fastexec.FallbackWarning, match=rf"{name}\(\) calls parts.0 .*model.parts\[0\].forward"):
        assert_close(getattr(jitted, name)(X), getattr(model, name)(X))
    getattr(jitted, name)(X)


def test_other_arguments_are_watched_too():
    jitted = fastexec.jit(Translator())
    jitted.generate(state=X)
    with pytest.warns(fastexec.FallbackWarning, match="parts.0"):
        jitted.generate(source=X)


def test_the_advice_ends_the_warning_and_reaches_a_program():
    model = Translator().requires_grad_(False)
    expected = model.generate(X)
    model.parts[0].forward = fastexec.jit(model.parts[0].forward)
    assert_close(fastexec.jit(model).generate(X), expected)
    assert "1 natively" in str(fastexec.explain(model.parts[0].forward))


def test_a_small_submodule_is_not_worth_a_warning():
    model = Translator()
    assert_close(fastexec.jit(model).predict(X), model.predict(X))


def test_watching_ends_with_an_error_and_leaves_a_profiler_alone():
    jitted, events = fastexec.jit(Translator()), []
    with pytest.raises(KeyError):
        jitted.fail()
    assert sys.getprofile() is None
    jitted(X)
    sys.setprofile(profile := lambda *event: events.append(event[1]))
    try:
        jitted.predict(X)
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)
