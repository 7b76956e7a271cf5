"""Steps that run other people's libraries or have host calls, beside eager, and what one host call costs."""

import itertools
import logging
import random
import warnings

import numpy as np
import pytest
import torch

import fastexec
from benchmarks import library_jobs, other_library_jobs

CHECKED_CALLS, WARM_UP_CALLS = 6, 30
JOBS = {"library jobs": library_jobs.JOBS, "other library jobs": other_library_jobs.JOBS}


def started(job, jit):
    """Returns a call that makes the job's next step, and all that its first steps gave, changed and drew."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    step, args, state = job()
    if hasattr(step, "inner"):
        setattr(*step.inner, jit(getattr(*step.inner)))
    else:
        step = jit(step)
    arguments = itertools.cycle(getattr(args, "calls", [args]))

    def call():
        return step(*next(arguments))

    results = [call() for _ in range(CHECKED_CALLS)]
    streams = torch.get_rng_state(), np.random.get_state()[1:3], torch.tensor(random.getstate()[1])
    return call, (results, [each.clone() for each in state()], streams)


@pytest.mark.parametrize(
    ("table", "job"), [pytest.param(table, job, id=job.__name__) for table, jobs in JOBS.items() for job in jobs]
)
def test_a_job(mean_times, table, job):
    logging.getLogger("pytorch_lightning").disabled = True
    eager, expected = started(job, lambda step: step)
    with warnings.catch_warnings(record=True, action="always", category=fastexec.FallbackWarning) as caught:
        ours, actual = started(job, fastexec.jit(compile=True))
        for _ in range(WARM_UP_CALLS):
            ours()
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-4)
    fallbacks = sum(each.category is fastexec.FallbackWarning for each in caught)
    mean_times(f"{table}/{job.__name__}", {"eager": eager, "compile_executor": ours}, fallbacks=fallbacks)


def test_after_tracing_has_stopped(race):
    """Each call has a rank of its own, so no trace is ever used again."""

    def add_one(x):
        return x + 1

    jitted, unseen = fastexec.jit(add_one, compile=True), torch.ones(3, dtype=torch.int16)
    with pytest.warns(fastexec.FallbackWarning, match="does not pay"):
        for rank in range(60):
            jitted(torch.ones((1,) * rank))
    race("tracing stopped/add_one", {"eager": lambda: add_one(unseen), "compile_executor": lambda: jitted(unseen)})


def test_the_cost_of_a_host_call(race):
    """A call at the end adds only the way out of the program. One in the middle adds a second program too."""
    x, clock = torch.ones(4), itertools.count().__next__

    def at_the_end(x):
        y = x.sin() * 2
        clock()
        return y

    def in_the_middle(x):
        y = x.sin()
        clock()
        return y * 2

    functions = {"none": lambda x: x.sin() * 2, "at the end": at_the_end, "in the middle": in_the_middle}
    jitted = {name: fastexec.jit(each, compile=True) for name, each in functions.items()}
    for each in jitted.values():
        torch.testing.assert_close(each(x), x.sin() * 2)
    calls = {name: lambda each=each: each(x) for name, each in jitted.items()}
    race("host call/a step of two operations", calls | {"the call alone": clock})
