"""The host's time for a whole step on a device whose kernels do nothing. The target is a third of eager's.

The stand-in device cannot be unloaded, so this file measures in a process of its own.
"""

import functools
import json
import sys

import pytest
import torch

import fastexec
from benchmarks import jobs, other_jobs, stand_in
from examples.timing import best_seconds
from tests.processes import run

ROUTES = {
    "eager": lambda step: step,
    "executor": fastexec.jit(strict=True),
    "compile_executor": fastexec.jit(compile=True, strict=True),
}


def warm_call(job, route):
    torch.manual_seed(0)
    with torch.device(stand_in.NAME):
        step, args, _ = job()
    call = functools.partial(ROUTES[route](step), *args)
    for _ in range(10):
        call()
    return call


def host_microseconds(job):
    calls = {route: warm_call(job, route) for route in ROUTES}

    def call_each():
        for call in calls.values():
            torch.manual_seed(1)  # the idle device repeats what was read, so all routes must take the same branches
            call()

    with stand_in.idle(call_each):
        best = best_seconds(calls)
    assert all(" 0 lean, 0 by fallback" in fastexec.explain(calls[route].func) for route in ROUTES if route != "eager")
    return {route: 1e6 * seconds for route, seconds in best.items()}


def measure_all():
    stand_in.register()
    torch.set_num_threads(1)
    # Waking a device's thread for each backward pass would count against eager, and takes what the system makes it.
    torch.autograd.set_multithreading_enabled(False)
    steps = (*jobs.JOBS, *other_jobs.JOBS)
    return {job.__name__: host_microseconds(job) for job in steps}


@functools.cache
def measured():
    return json.loads(run("-m", "benchmarks.test_devices").stdout)


@pytest.mark.parametrize("name", [job.__name__ for job in (*jobs.JOBS, *other_jobs.JOBS)])
def test_host_time(record, name):
    record(f"idle device/{name}", "µs", lambda: measured()[name])


if __name__ == "__main__":
    json.dump(measure_all(), sys.stdout, indent=1)
