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
from examples.timing import batch_seconds, batch_size
from tests.processes import run

ROUTES = {
    "eager": lambda step: step,
    "executor": fastexec.jit(strict=True),
    "compile_executor": fastexec.jit(compile=True, strict=True),
}
ROUNDS, BATCH_SECONDS = 10, 0.01


def host_microseconds(job, route):
    torch.manual_seed(0)
    with torch.device(stand_in.NAME):
        step, args, _ = job()
    jitted = ROUTES[route](step)
    call = functools.partial(jitted, *args)
    for _ in range(10):
        call()
    with stand_in.idle(call):
        size = batch_size(call, BATCH_SECONDS)
        best = min(batch_seconds(call, size) for _ in range(ROUNDS))
    assert route == "eager" or " 0 lean, 0 by fallback" in fastexec.explain(jitted)
    return 1e6 * best


def measure_all():
    stand_in.register()
    torch.set_num_threads(1)
    # Waking a device's thread for each backward pass would count against eager, and takes what the system makes it.
    torch.autograd.set_multithreading_enabled(False)
    steps = (*jobs.JOBS, *other_jobs.JOBS)
    return {job.__name__: {route: host_microseconds(job, route) for route in ROUTES} for job in steps}


@functools.cache
def measured():
    return json.loads(run("-m", "benchmarks.test_devices").stdout)


@pytest.mark.parametrize("name", [job.__name__ for job in (*jobs.JOBS, *other_jobs.JOBS)])
def test_host_time(record, name):
    record(f"idle device/{name}", "µs", lambda: measured()[name])


if __name__ == "__main__":
    json.dump(measure_all(), sys.stdout, indent=1)
