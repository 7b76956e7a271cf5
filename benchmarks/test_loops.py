"""Whole loops, beside eager and beside their twins in JAX."""

import functools
import sys
import time

import pytest
import torch

import fastexec
from benchmarks import loops, other_loops
from benchmarks.memory import peak_megabytes
from fastexec.cache import memory

ROUTES = {
    "eager": lambda run: run,
    "executor": fastexec.jit(fastexec_disk_cache=False),
    "compile_executor": fastexec.jit(compile=True, fastexec_disk_cache=False),
}
TOLERANCES = {"executor": 0, "compile_executor": 5e-3}
LOOPS = {"loops": loops.LOOPS, "other loops": other_loops.LOOPS}


def timed(call):
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def started(job, route):
    """Returns a call that makes one round of the job, all that the first round gave and changed, and its seconds."""
    torch.manual_seed(0)
    memory.entries.clear()
    run, calls, state = job()
    run = ROUTES[route](run)

    def one_round():
        return [run(*args) for args in calls]

    results, seconds = timed(one_round)
    return one_round, (results, [each.clone() for each in state()], torch.get_rng_state()), seconds


@pytest.mark.parametrize(
    ("table", "job"), [pytest.param(table, job, id=job.__name__) for table, jobs in LOOPS.items() for job in jobs]
)
def test_a_loop(mean_times, table, job, with_exported):
    """The wait is that for the first round, beyond eager's, in a process that has jitted something else."""
    torch.optim.Adam([fastexec.jit(torch.neg, compile=True)(torch.ones(1))])  # for their imports
    rounds, waits = {}, {}
    rounds["eager"], expected, eager_seconds = started(job, "eager")
    for route, tolerance in TOLERANCES.items():
        rounds[route], actual, seconds = started(job, route)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    waits["our wait, s"] = seconds - eager_seconds
    if with_exported and table == "loops":
        torch.manual_seed(0)
        rounds["jax.jit"] = getattr(pytest.importorskip("benchmarks.jax_loops"), job.__name__)(job()[1])
        waits["JAX's wait, s"] = timed(rounds["jax.jit"])[1]
    for each in rounds.values():
        each()
    mean_times(f"{table}/{job.__name__}", rounds, rounds=6, **waits)


@pytest.mark.parametrize("job", loops.LOOPS, ids=lambda job: job.__name__)
def test_the_wait_with_ten_times_the_trips(record, job):
    """Eager's time is so long here that we often finish first. So the wait is the first round beyond the second."""

    def measure():
        one_round, _, seconds = started(functools.partial(job, scale=10), "compile_executor")
        return {"our wait, s": seconds - timed(one_round)[1]}

    record(f"ten times the trips/{job.__name__}", "s", measure)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_trips(record):
    def wander(y, count):
        for _ in range(count):
            y = y - 0.01 * y.sin() + 0.1 * torch.randn_like(y)
        return y

    def growth(route):
        jitted = ROUTES[route](wander)
        for count in (10_000, 20_000):
            jitted(torch.zeros(4), count)
        return peak_megabytes(lambda: jitted(torch.zeros(4), 1_000_000))

    record("growth of peak memory/a million trips", "MB", lambda: {route: growth(route) for route in TOLERANCES})
