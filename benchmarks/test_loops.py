"""Whole loops, beside eager and beside their twins in JAX."""

import time

import pytest
import torch

import fastexec
from benchmarks import loops, other_loops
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
