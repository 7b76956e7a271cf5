"""The cost of the entry: time, instructions and memory."""

import functools
import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastexec
from benchmarks.memory import megabytes, peak_megabytes

import thunder


def empty():
    pass


def test_empty_function(race):
    contenders = {
        "Thunder": thunder.jit(empty),
        "thunder.jit with executor": thunder.jit(empty, executors=[fastexec.executor]),
        "fastexec.jit": fastexec.jit(empty),
    }
    assert [call() for call in contenders.values()] == [None] * 3
    race("entry/empty function", contenders)


@pytest.mark.parametrize("compile", [False, True], ids=["executor", "compile_executor"])
def test_cached_shapes(race, compile):
    """The tensors are as many, and about as small, with one shape as with a hundred."""
    sizes = list(itertools.product(range(1, 6), range(1, 6), range(1, 5)))
    calls = {}
    for name, shapes in (("1 shape", [(3, 3, 2)] * 100), ("100 shapes", sizes)):
        jitted, tensors = fastexec.jit(lambda x: x + 1, compile, strict=True), [torch.randn(each) for each in shapes]
        assert all(torch.equal(jitted(x), x + 1) for x in tensors * 300)  # until each shape has its own entry
        assert thunder.cache_misses(jitted) <= len(set(shapes))
        calls[name] = functools.partial(next, map(jitted, itertools.cycle(tensors)))
    race(f"cached shapes/{'compile_' * compile}executor", calls)


@torch.no_grad()
def test_guards_of_a_module(race):
    model = torch.nn.Sequential(*[each for _ in range(8) for each in (torch.nn.Linear(4, 4), torch.nn.Tanh())])
    jitted, x = fastexec.jit(model, compile=True, strict=True), torch.randn(1, 4)
    torch.testing.assert_close(jitted(x), model(x))
    (entry,) = thunder.compile_stats(jitted).jitted().table.entries
    guards = functools.partial(entry.native_guards, (x,), {})
    assert guards() is not None
    race("guards of a module/8 layers", {"whole call": functools.partial(jitted, x), "guards": guards})


def test_hot_function_holds_only_the_test(race):
    entry = fastexec.jit(empty)

    def before():
        with torch.profiler.record_function("call"):
            return entry()

    race("technique/profiling out of line", {"before": before, "after": entry})


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
def test_instructions(record, tmp_path):
    def measure():
        source, library = tmp_path / "requests.c", tmp_path / "requests.so"
        source.write_text(
            "#include <valgrind/callgrind.h>\n"
            "void start(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_ZERO_STATS; }\n"
            "void dump(const char* name) { CALLGRIND_DUMP_STATS_AT(name); }\n"
        )
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
        callgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={tmp_path}/out"]
        subprocess.run([*callgrind, sys.executable, "-m", "benchmarks.count_instructions", library], check=True)
        counts = {}
        for text in map(Path.read_text, sorted(tmp_path.glob("out.*"))):
            name, calls = re.search(r"Client Request: (.*) x (\d+)", text).groups()
            counts[name] = int(re.search(r"^(?:summary|totals): (\d+)", text, re.MULTILINE)[1]) / int(calls)
        return counts

    record("hot path/empty function", "instructions", measure)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_peak_memory(record, trains):
    def chain(x, weight):
        for _ in range(4):
            x = torch.tanh(x @ weight) * 2
        return x.sum()

    x, weight = torch.randn(2**18, 64), torch.randn(64, 64, requires_grad=trains)
    routes = {"eager": chain, "Thunder": thunder.jit(chain), "executor": fastexec.jit(chain, strict=True)}
    routes["compile_executor"] = fastexec.jit(chain, compile=True, strict=True)

    def step(route):
        return route(x, weight).backward() if trains else route(x, weight)

    def measure():
        return {name: peak_megabytes(functools.partial(step, route)) for name, route in routes.items()}

    record(f"peak memory, with tensors of 64 MB/{'training' if trains else 'inference'}", "MB", measure)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_calls(record):
    def growth(jitted, x):
        for _ in range(1000):
            jitted(x)
        before = megabytes("VmRSS")
        for _ in range(1_000_000):
            jitted(x)
        return megabytes("VmRSS") - before

    routes = {"executor": fastexec.jit(lambda x: x + 1), "compile_executor": fastexec.jit(lambda x: x + 1, True)}
    record(
        "memory growth/a million calls",
        "MB",
        lambda: {name: growth(each, torch.ones(4)) for name, each in routes.items()},
    )
