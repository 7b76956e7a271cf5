"""No function is traced again and again: what keeps changing becomes an input or host code, or tracing stops."""

import io
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fastexec
from fastexec.entry import payoff
from tests.entry.harness import calls_of, split, traces_of
from tests.step_harness import native, raised


@native(most_traces=2)
def test_a_counter_in_a_list(jit):
    counts = [0, 0]

    @jit
    def step(x):
        counts[0] += 1
        counts[-1] += 2
        return x * counts[0] + counts[1]

    yield from ((step(torch.ones(2)), counts) for _ in range(12))


@native
def test_items_of_a_list_are_replaced_and_appended(jit):
    items = [torch.ones(1), 2]

    @jit
    def step(index):
        items[index] = items[0] * 2
        items.append(items[-2])
        return items[0] + items[-1], items.pop()

    yield from ((raised(step, index), items) for index in (0, -1, 5, 1, -2, 0))


@split(most_traces=6)
def test_the_step_number_is_printed_now_and_then(jit):
    state, sink = SimpleNamespace(steps=0), io.StringIO()

    @jit
    def step(x):
        state.steps += 1
        if state.steps % 10 == 0:
            print(f"step {state.steps}", file=sink)
        return x * 2

    yield from ((step(torch.ones(2)), sink.getvalue()) for _ in range(120))


@split(most_traces=32)
def test_a_value_that_keeps_changing_is_left_to_python(jit):
    counts = {}

    @jit
    def step(x, name):
        counts[name] = 1
        return x * 2

    yield from ((step(torch.ones(2), f"request {number}"), len(counts)) for number in range(100))


@pytest.mark.parametrize("on_data", [False, True])
def test_a_raise_on_a_branch_is_not_traced_each_time(on_data):
    def checked(x, is_bad):
        if x.sum() < 0 if on_data else is_bad:
            raise ValueError(f"bad: {x}")
        return x * 2

    jitted = fastexec.jit(checked)
    for sign in (1, -1) * 20:
        arguments = torch.full((1,), sign), sign < 0
        assert raised(jitted, *arguments) == raised(checked, *arguments)
    assert traces_of(jitted) <= (7 if on_data else 2) and calls_of(jitted)["native"] >= 20


@pytest.mark.parametrize(
    "convert", [torch.from_numpy, torch.as_tensor, torch.tensor, lambda x: torch.from_numpy(np.clip(x, 0, 5) * 2)]
)
def test_arrays_of_changing_length(convert, jit):
    def score(array):
        return convert(array).float().mul(2).sum(0)

    jitted = jit(score, strict=True)
    for length in range(2, 40):
        array = np.arange(2.0 * length).reshape(length, 2)
        assert jitted(array).equal(score(array))
    assert traces_of(jitted) <= 4 and calls_of(jitted)["native"] == 38


def test_tracing_stops_where_it_does_not_pay(monkeypatch):
    monkeypatch.setattr(payoff, "MOST_WASTED", 12)
    jitted = fastexec.jit(lambda x: x + 1)
    shapes = [(1,) * rank for rank in range(40)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(jitted(torch.ones(shape)).equal(torch.full(shape, 2.0)) for shape in shapes)
    assert [each.category for each in caught] == [fastexec.FallbackWarning]
    assert "tracing does not pay" in str(caught[0].message) and "shape was" in str(caught[0].message)
    assert traces_of(jitted) == 12


@pytest.mark.parametrize("has_library", [True, False])
def test_tracing_resumes_after_a_warm_up(has_library, monkeypatch):
    monkeypatch.setattr(payoff, "MOST_WASTED", 12)
    jitted = fastexec.jit(lambda x: x + 1, fastexec_native=has_library)
    inputs = [torch.ones((1,) * rank) for rank in range(20)]
    with pytest.warns(fastexec.FallbackWarning, match="does not pay") as caught:
        assert all(jitted(x).item() == 2 for x in inputs * 140)
    fallbacks = calls_of(jitted)["fallback"]
    assert all(jitted(x).item() == 2 for x in inputs)
    assert (len(caught), traces_of(jitted), calls_of(jitted)["fallback"]) == (1, 20, fallbacks)


def test_tracing_goes_on_where_it_pays(monkeypatch):
    monkeypatch.setattr(payoff, "MOST_WASTED", 12)
    jitted = fastexec.jit(lambda x: x + 1)
    for rank in range(30):
        assert all(jitted(torch.ones((1,) * rank)).item() == 2 for _ in range(100))
    assert traces_of(jitted) == 30
