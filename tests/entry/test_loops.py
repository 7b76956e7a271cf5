"""A long loop is run by Python around a traced body, so tracing it takes a few traces, whatever its count."""

import math
import signal
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastexec
from fastexec.entry import payoff
from tests.entry.harness import caches_of, compare, program_runs, traces_of
from tests.step_harness import BOTH, assert_one_program, raised

TRIPS = 60


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr(payoff, "MOST_UNROLLED", 50)


def rolled(story=None, most_traces=8, least_runs=TRIPS):
    """Make a test in which each function runs a program for each trip."""
    if story is None:
        return lambda story: rolled(story, most_traces, least_runs)

    def test(compile):
        for jitted in compare(story, compile, most_traces):
            assert program_runs(jitted) >= least_runs, fastexec.explain(jitted)

    return BOTH(test)


@rolled(most_traces=5)
def test_numbers_a_list_and_every_tenth_trip_for_any_count(jit):
    @jit
    def simulate(y, count):
        t, kept = 0.0, []
        for i in range(count):
            y = y + 0.01 * (math.cos(t) - y.sin())
            t += 0.01
            if i % 10 == 0:
                kept.append(y)
        return torch.stack(kept), t

    yield from (simulate(torch.randn(3, dtype=torch.float64), TRIPS) for _ in range(3))


@BOTH
def test_other_counts_need_no_more_traces_of_the_body(compile):
    def decay(x, count):
        for _ in range(count):
            x = x.tanh() * 0.9
        return x

    jitted = fastexec.jit(decay, compile=compile)
    for count in range(TRIPS, TRIPS + 8):
        jitted(torch.ones(2), count)
    before = traces_of(jitted)
    for count in (0, 1, 1000):
        torch.testing.assert_close(jitted(torch.ones(2), count), decay(torch.ones(2), count))
    assert traces_of(jitted) == before


@rolled(least_runs=TRIPS // 2)
def test_a_markov_chain(jit):
    @jit
    def sample(w):
        chain, current, accepted = [], -w.square().sum(), 0
        for _ in range(2 * TRIPS):
            proposal = w + torch.randn_like(w)
            density = -proposal.square().sum()
            if torch.rand(()).log() < density - current:
                w, current = proposal, density
                accepted += 1
            chain.append(w)
        return torch.stack(chain), accepted

    yield from (sample(torch.zeros(2, dtype=torch.float64)) for _ in range(2))


@rolled
def test_a_while_on_data_with_continue_break_and_return(jit):
    @jit
    def shrink(x, least):
        steps = 0
        while True:
            x, steps = x * 0.9, steps + 1
            if steps % 7 == 0:
                continue
            if x.max() < least:
                break
            if steps > 80:
                return x, None
        return x, steps

    yield from (shrink(torch.ones(2), torch.tensor(least)) for least in (1e-3, 0.5, 0.0))


@rolled(most_traces=10, least_runs=20)
def test_an_epoch_with_a_short_last_batch(jit):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    @jit
    def epoch(x, y):
        order, losses = torch.randperm(len(x)), []
        for start in range(0, len(x), 4):
            picked = order[start : start + 4]
            loss = F.cross_entropy(model(x[picked]), y[picked])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return sum(losses) / len(losses)

    x, y = torch.randn(42, 4), torch.randint(3, (42,))
    yield from ((epoch(x, y), list(model.parameters())) for _ in range(2))


@rolled(most_traces=12)
def test_gradients_through_a_loop_over_rows(jit):
    cell = nn.Linear(2, 2)

    @jit
    def encode(rows):
        hidden = torch.zeros(2)
        for row in rows:
            hidden = cell(hidden).tanh() + row
        return hidden

    for length in (TRIPS, TRIPS + 5):
        yield torch.autograd.grad(encode(torch.randn(length, 2)).sum(), cell.weight)


@rolled(most_traces=10)
def test_a_loop_in_a_callee_that_indexes_by_its_counter_and_sets_attributes(jit):
    plant = SimpleNamespace(state=torch.ones(2))

    def rollout(seen):
        for t in reversed(range(len(seen))):
            plant.state = plant.state.cos() * 0.5
            seen[t] = plant.state

    @jit
    def run():
        rollout(seen := torch.zeros(TRIPS, 2))
        return seen * 2

    yield from ((run(), plant) for _ in range(2))


@pytest.mark.parametrize("kind", ["generator", "list", "nested"])
@BOTH
def test_comprehensions(kind, compile):
    def story(jit):
        rows, scale = list(torch.randn(TRIPS, 3)), torch.randn(3)
        functions = {
            "generator": lambda: sum((row * scale).tanh().sum() * at for at, row in enumerate(rows) if at != 3),
            "list": lambda: [(row * scale).tanh().sum() for row in rows],
            "nested": lambda: max((row * factor).sum().abs() for factor in (1.0, 2.0) for row in rows),
        }
        function = jit(functions[kind])
        yield from (function() for _ in range(3))

    (jitted,) = compare(story, compile, most_traces=12)
    assert program_runs(jitted) >= 2 * TRIPS


@rolled(least_runs=3)
def test_a_generator_expression_is_as_lazy_as_in_eager(jit):
    log = []

    def noted(x):
        log.append(len(log))
        return x.sin() + 1

    @jit
    def doubled(batches):
        return (noted(batch) * 2 for batch in batches)

    items = doubled(iter([torch.ones(2), torch.zeros(2), torch.ones(2), "no tensor"]))
    yield from ((raised(next, items), list(log)) for _ in range(5))


@rolled(least_runs=30)
def test_an_error_in_a_late_trip_leaves_eagers_state(jit):
    table, log = torch.zeros(40), []

    @jit
    def fill():
        for i in range(TRIPS):
            log.append(i)
            table.add_(torch.rand(()))
            table[i] = 0

    yield raised(fill), table, log


def test_a_short_loop_and_one_over_layers_stay_one_program():
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(TRIPS)).requires_grad_(False)

    def forward(x):
        for _ in range(5):
            x = x.sin()
        for layer in layers:
            x = layer(x)
        return x

    jitted = fastexec.jit(forward, compile=True)
    torch.testing.assert_close(jitted(torch.ones(2)), forward(torch.ones(2)))
    assert_one_program(jitted)
    assert not caches_of(jitted)[0].splitter.functions


def count_up(state, trips):
    for _ in range(trips):
        state.trips += 1
        state.total.add_(1)


def test_ctrl_c_stops_a_loop_between_two_trips_and_other_threads_run():
    state, jitted = SimpleNamespace(trips=0, total=torch.zeros((), dtype=torch.int64)), fastexec.jit(count_up)
    jitted(state, TRIPS)
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        jitted(state, 10**12)
    assert state.trips == state.total.item() == pytest.approx(program_runs(jitted), abs=2)


def test_memory_does_not_grow_with_the_trips():
    state, jitted = SimpleNamespace(trips=0, total=torch.zeros(())), fastexec.jit(count_up, compile=True)
    for _ in range(2):
        jitted(state, 1000)
    before = sys.getallocatedblocks()
    for _ in range(50):
        jitted(state, 1000)
    assert sys.getallocatedblocks() - before < 200
    assert state.total.item() == 52_000


def add_row(y, table, index, log):
    log.append(int(index))
    y += table[index]


def take_row(y, table, index, log):
    log.append(int(index))
    y.add_(1)
    return table[index]


@pytest.mark.parametrize("function", [add_row, take_row])
@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_an_index_out_of_range_loses_no_earlier_write(function, kind):
    def story(jit):
        jitted, y, table, log = jit(function), torch.zeros(3), torch.ones(5, 3), []
        yield from ((raised(jitted, y, table, kind(index), log), y, list(log)) for index in (0, 1, 2, 3, 99, 4))

    compare(story, compile=False)
