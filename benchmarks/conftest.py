"""The fixtures by which a benchmark reports. pytest-benchmark runs the rounds and stores the results."""

import gc
import os
import statistics
import time

import pytest
import torch
from tqdm import tqdm

import fastexec  # noqa: F401  (repairs Thunder's import)
from examples.timing import batch_seconds, batch_size

BATCH_SECONDS = 0.01
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1")


@pytest.fixture(autouse=True)
def one_thread():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def empty_disk_cache(tmp_path, monkeypatch):
    """Or a first call would load the trace that an earlier run has stored."""
    monkeypatch.setenv("FASTEXEC_CACHE_DIR", str(tmp_path / "disk cache"))


@pytest.fixture
def race(benchmark):
    """Time contenders in interleaved batches. Returns the best seconds a call of each."""

    def run(group, contenders, rounds=30, **notes):
        benchmark.group = group
        for call in contenders.values():
            call()
        sizes = {name: batch_size(call, BATCH_SECONDS) for name, call in contenders.items()}
        best = dict.fromkeys(contenders, float("inf"))
        gc.collect()

        def one_round():
            for name, call in contenders.items():
                best[name] = min(best[name], batch_seconds(call, sizes[name]))
            progress.update()

        with tqdm(total=rounds, desc=group, leave=False, disable=None) as progress:
            benchmark.pedantic(one_round, rounds=rounds)
        benchmark.extra_info.update(unit="µs", values={name: each * 1e6 for name, each in best.items()} | notes)
        return best

    return run


@pytest.fixture
def latencies(benchmark):
    """Time each call of contenders that take turns in batches. Reports the median and the 99th percentile of each."""

    def run(group, contenders, rounds=40, **notes):
        benchmark.group = group
        sizes = {name: batch_size(call, 2 * BATCH_SECONDS) for name, call in contenders.items()}
        times = {name: [] for name in contenders}
        gc.collect()

        def one_round():
            for name, call in contenders.items():
                call()  # the others have just had the processor's caches
                for _ in range(sizes[name]):
                    started = time.perf_counter()
                    call()
                    times[name].append(1e6 * (time.perf_counter() - started))

        benchmark.pedantic(one_round, rounds=rounds)
        medians = {name: statistics.median(each) for name, each in times.items()}
        tails = {f"{name}, p99": statistics.quantiles(each, n=100)[98] for name, each in times.items()}
        benchmark.extra_info.update(unit="µs", values=medians | tails | notes)

    return run


@pytest.fixture
def mean_times(benchmark):
    """Time contenders in interleaved batches, and report the mean of all calls, so that rare slow ones count."""

    def run(group, contenders, rounds=15, **notes):
        benchmark.group = group
        sizes = {name: batch_size(call, 4 * BATCH_SECONDS) for name, call in contenders.items()}
        batches = {name: [] for name in contenders}
        gc.collect()
        gc.freeze()  # or one full collection over all imported libraries would decide a row

        def one_round():
            for name, call in contenders.items():
                batches[name].append(1e6 * batch_seconds(call, sizes[name]))

        benchmark.pedantic(one_round, rounds=rounds)
        gc.unfreeze()
        means = {name: statistics.mean(each) for name, each in batches.items()}
        gain = means["eager"] / means["compile_executor"]
        benchmark.extra_info.update(unit="µs", values=means | {"gain over eager": gain} | notes)

    return run


@pytest.fixture
def record(benchmark):
    """Report what `measure()` returns, a dict of figures that are not the time of one call."""

    def run(group, unit, measure):
        benchmark.group = group
        values = benchmark.pedantic(measure, rounds=1)
        benchmark.extra_info.update(unit=unit, values=values)
        return values

    return run


def pytest_addoption(parser):
    parser.addoption("--no-exported", action="store_true", help="leave out ONNX Runtime, AOTInductor and JAX")


@pytest.fixture
def with_exported(request):
    return not request.config.getoption("--no-exported")


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["torch"] = str(torch.__version__)
