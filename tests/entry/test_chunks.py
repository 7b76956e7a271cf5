"""A rolled loop with a small body runs several trips in one call, with the results of single trips."""

import math

import pytest
import torch
from torch import nn

import fastexec
from fastexec.entry import chunks, payoff
from tests.entry.harness import caches_of, compare
from tests.step_harness import BOTH, raised

TRIPS = 203


@pytest.fixture(autouse=True)
def early_chunks(monkeypatch):
    monkeypatch.setattr(payoff, "MOST_UNROLLED", 50)
    for name, value in (("TRIPS_BEFORE_CHUNKS", 5), ("TRIPS_BETWEEN_REVIEWS", 11), ("MOST_TRIPS", 5)):
        monkeypatch.setattr(chunks, name, value)


def chunks_run(jitted):
    caches = [each for each in caches_of(jitted) if isinstance(each, chunks.Chunks)]
    return sum(entry.calls for each in caches for entry in each.table.entries)


def chunked(story):
    def test(compile):
        (jitted,) = compare(story, compile, most_traces=14)
        assert chunks_run(jitted) >= 15, fastexec.explain(jitted)

    return BOTH(test)


ITERABLES = {
    "range": lambda rows: zip(range(3, 2 * TRIPS, 2), rows, strict=False),
    "enumerate": lambda rows: enumerate(list(rows), 7),
    "reversed": lambda rows: zip(reversed(range(TRIPS)), reversed(list(rows)), strict=True),
    "pairs": lambda rows: [(0.5 * at, row) for at, row in enumerate(rows)],
}


@pytest.mark.parametrize("kind", ITERABLES)
@BOTH
def test_what_is_iterated_over(kind, compile):
    def story(jit):
        @jit
        def fold(items):
            total, kept = torch.zeros(2, dtype=torch.float64), []
            for number, row in items:
                total = total.sin() + row * number
                kept.append(total)
            return torch.stack(kept), number

        yield fold(ITERABLES[kind](torch.rand(TRIPS, 2, dtype=torch.float64) / 100))

    (jitted,) = compare(story, compile)
    assert chunks_run(jitted) >= 35


@chunked
def test_numbers_draws_writes_and_every_seventh_trip(jit):
    @jit
    def simulate(y):
        t, seen, kept = 0.0, torch.zeros(TRIPS, 2, dtype=torch.float64), []
        for i in range(TRIPS):
            y, t = 0.9 * y + math.cos(t) * torch.rand_like(y), t + 0.1
            seen[i] = y
            if i % 7 == 0:
                kept.append(y.sum().item())
        return seen, kept, t, seen._version

    yield from (simulate(torch.ones(2, dtype=torch.float64)) for _ in range(2))


@chunked
def test_a_while_ends_within_a_chunk(jit):
    @jit
    def shrink(x, least):
        steps = 0
        while x.max() > least:
            x, steps = x * 0.9, steps + 1
        return x, steps

    yield from (shrink(torch.ones(2), torch.tensor(least)) for least in (1e-6, 2e-6, 3e-7, 0.5, 1e-8))


@chunked
def test_an_error_within_a_chunk(jit):
    table, log = torch.zeros(TRIPS - 10), []

    @jit
    def fill():
        for i in range(TRIPS):
            log.append(i)
            table.add_(torch.rand(()))
            table[i] = 0

    yield raised(fill), table, table._version, log


def test_gradients_through_chunks():
    def story(jit):
        cell, head = nn.Linear(2, 2).double(), nn.Linear(2, 1).double()

        @jit
        def encode(rows):
            hidden, outputs = torch.zeros(2, dtype=torch.float64), []
            for row in rows:
                hidden = cell(hidden).tanh() + row
                outputs.append(head(hidden))
            return torch.stack(outputs).square().mean()

        yield torch.autograd.grad(encode(torch.randn(TRIPS, 2, dtype=torch.float64)), (cell.weight, head.bias))

    assert chunks_run(*compare(story, compile=True)) >= 35
    assert chunks_run(*compare(story, compile=False)) == 0  # which must add up the gradients as eager does


def test_a_weight_that_each_trip_uses_twice_gets_eagers_very_gradient():
    def story(jit):
        cell = nn.Linear(3, 3)

        @jit
        def encode(hidden):
            for _ in range(20):
                hidden = cell(cell(hidden).tanh()).sin() + hidden
            return hidden.sum()

        yield torch.autograd.grad(encode(torch.randn(4, 3)), cell.weight)

    compare(story, compile=False)


def test_a_generator_makes_no_trip_ahead():
    def story(jit):
        total = torch.zeros(())

        @jit
        def count():
            for _ in range(TRIPS):
                yield total.add_(1) * 2

        yield from ((item, total) for item in count())

    assert chunks_run(*compare(story, compile=False)) == 0


@pytest.mark.parametrize("obstacle", ["generator", "changed list", "host call"])
def test_loops_that_go_trip_by_trip(obstacle):
    def story(jit):
        @jit
        def fold(items, rows):
            total = torch.zeros(2)
            for row in items:
                total = total.sin() + row
                if obstacle == "changed list":
                    rows[-1] = total
                if obstacle == "host call":
                    print(end="")
            return total

        rows = list(torch.randn(TRIPS, 2))
        yield fold((row for row in rows) if obstacle == "generator" else rows, rows)

    assert chunks_run(*compare(story, compile=False, most_traces=10)) == 0
