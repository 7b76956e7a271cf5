"""What a new function costs: its first calls, with the native library built and all caches empty."""

import json
import subprocess
import sys
import time

import torch

import fastexec
from benchmarks.workloads import SUITE
from tests.processes import run

CALLS = 50


def first_calls(route):
    """In a process that has already compiled one function, so that neither route pays for its imports."""
    torch.set_num_threads(1)
    compile = torch.compile if route == "torch.compile" else fastexec.jit(compile=True, strict=True)
    if route != "torch.compile":
        subprocess.Popen = None
    compile(lambda x: x.cos() * 3)(torch.ones(5))
    for workload in SUITE:
        function, args = workload()
        began, compiled = time.perf_counter(), compile(function)
        results = [compiled(*args) for _ in range(CALLS)]
        yield workload.__name__, time.perf_counter() - began
        torch.testing.assert_close(results[-1], function(*args), rtol=1e-4, atol=1e-4)


def test_first_calls(record, tmp_path):
    def measure():
        rows = {}
        for route in ("torch.compile", "compile_executor"):
            caches = {name: str(tmp_path / route / name) for name in ("FASTEXEC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
            for name, seconds in json.loads(run("-m", __name__, route, **caches).stdout).items():
                rows.setdefault(name, {})[route] = seconds
        return rows

    record(f"first {CALLS} calls/*", "s", measure)


def test_a_long_graph(record):
    def long(x, steps):
        for _ in range(steps // 4):
            x = (x * 0.9 + 0.1).sin() - x
        return x

    def seconds(steps, **options):
        jitted, began = fastexec.jit(long, strict=True, fastexec_disk_cache=False, **options), time.perf_counter()
        assert jitted(torch.ones(8), steps).isfinite().all()
        return time.perf_counter() - began

    def measure():
        return {
            f"{steps:,} operations": {
                "lean callable": seconds(steps, fastexec_native=False),
                "compile_executor": seconds(steps, compile=True),
            }
            for steps in (1_000, 10_000)
        }

    seconds(4, compile=True)
    record("first call of a long graph/*", "s", measure)


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(dict(first_calls(sys.argv[1]))))
