"""The speed targets, each as a ratio of figures from one run."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple


class Section(NamedTuple):
    """A part of the page of figures. All of its figures come from one run of its files, on one machine."""

    files: tuple[str, ...]  # empty for all that no other section names
    targets: list["Target"]


class Target(NamedTuple):
    what: str
    goal: float
    ratio: Callable[[dict], float]
    at_most: bool = False


def ratios(results, table, peers, ours, without=()):
    """For each row of a table: the time of the fastest of `peers`, over ours."""
    rows = [values for row, values in results[table].items() if row not in without]
    return [min(values[peer] for peer in peers) / values[ours] for values in rows]


def mean(*args, **kwargs):
    return lambda results: geometric_mean(ratios(results, *args, **kwargs))


def worst(*args):
    return lambda results: min(ratios(results, *args))


def highest(*args):
    return lambda results: max(ratios(results, *args))


def row(table, name, peers, ours):
    return lambda results: min(results[table][name][peer] for peer in peers) / results[table][name][ours]


def start_up(results, column, route):
    return results["MiniLM start-up"][route][column]


def sooner(backend, column):
    return lambda results: start_up(results, column, "torch.compile") / start_up(results, column, backend)


def beyond_dynamo(column):
    return lambda results: start_up(results, column, BACKEND) - start_up(results, column, "Dynamo alone")


def wait_for_longer_loops(results):
    """JAX compiles a `scan` once for any number of trips, so its wait for the short loops stands in."""
    rows = results["ten times the trips"]
    return geometric_mean(rows[name]["our wait, s"] / results["loops"][name]["JAX's wait, s"] for name in rows)


def overheads(results):
    return [
        (each["torch.library.custom_op"] - each["bare function"]) / (each["fastexec.custom_op"] - each["bare function"])
        for each in results["custom_op"].values()
    ]


def first_steps(results):
    return max(each[OURS] / max(2 * each["jax.jit"], 5) for each in results["first 12 steps"].values())


def host_call_cost(results):
    (times,) = results["host call"].values()
    return times["at the end"] - times["none"] - times["the call alone"]


def cost_after_stopping(results):
    (times,) = results["tracing stopped"].values()
    return times[OURS] - times["eager"]


def without_fallback(results):
    rows = [*results["library jobs"].values(), *results["other library jobs"].values()]
    return sum(not each["fallbacks"] for each in rows)


def peak_memory(results):
    rows = results["peak memory, with tensors of 64 MB"].values()
    return max(round(each[ours]) / round(each["Thunder"]) for each in rows for ours in ("executor", "compile_executor"))


COMPILE, EXPORTED, OURS = ["torch.compile"], ["ONNX Runtime", "AOTInductor"], "compile_executor"
BACKEND, ORT, STREAM = "fastexec_compile", ["ONNX Runtime"], "MiniLM, 600 queries of 4 to 60 tokens"
ENCODE, GENERATE = "SentenceTransformer.encode, 600 sentences", "SmolLM2-135M in bfloat16, a token of generate"
CPP_RUNNER, JAX, EAGER = ["AOTInductor, C++"], ["jax.jit"], ["eager"]
TARGETS = [
    Target("Whole steps, `compile_executor` against `jax.jit`", 4.5, mean("whole steps", JAX, OURS)),
    Target("The same, worst step", 1, worst("whole steps", JAX, OURS)),
    Target("Whole steps, `executor` against eager", 2, mean("whole steps", EAGER, "executor")),
    Target("Other steps, `compile_executor` against eager", 12, mean("other steps", EAGER, OURS)),
    Target("The same, worst step", 4, worst("other steps", EAGER, OURS)),
    Target("Stable-Baselines3's PPO against eager", 2, mean("Stable-Baselines3", EAGER, OURS)),
    Target("The first 12 steps over twice JAX's time or 5 s, worst step", 1, first_steps, at_most=True),
    Target("MiniLM's stream, `jit` against ONNX Runtime", 1.5, row(STREAM, "one thread, mean", ORT, "jit")),
    Target("The same, exported", 1.5, row(STREAM, "one thread, mean", ORT, "export")),
    Target("The same, the backend", 1.3, row(STREAM, "one thread, mean", ORT, BACKEND)),
    Target("The same, p99", 1, row(STREAM, "one thread, p99", ORT, BACKEND)),
    Target("The same, slowest call", 0.33, row(STREAM, "one thread, slowest", ORT, BACKEND)),
    Target("The same with `fastexec`, against eager", 1.1, row(STREAM, "one thread, mean", EAGER, "fastexec")),
    Target(
        "`encode` against ONNX Runtime",
        1,
        row(ENCODE, "one thread", ["ONNX Runtime, same tokenizer and pooling"], BACKEND),
    ),
    Target(
        "`generate` against llama.cpp's bare steps",
        0.9,
        row(GENERATE, "one thread, mean", ["llama.cpp, bare steps"], BACKEND),
    ),
    Target("The same, on two threads", 1.1, row(GENERATE, "two threads, mean", ["llama.cpp, bare steps"], BACKEND)),
    Target("`generate` against eager", 2.5, row(GENERATE, "one thread, mean", EAGER, BACKEND)),
    Target("The first five queries, seconds beyond Dynamo alone", 3, beyond_dynamo("first five, s"), at_most=True),
    Target("The same, after a restart", 1, beyond_dynamo("first five after a restart, s"), at_most=True),
    Target(
        "Peak memory in serving MiniLM over eager's",
        1.15,
        lambda results: start_up(results, "peak memory, MB", BACKEND) / start_up(results, "peak memory, MB", "eager"),
        at_most=True,
    ),
    Target(
        "Memory after 10,000 requests over that after 1,000",
        1.01,
        highest("Memory over 10,000 requests of changing length", ["after 10,000"], "after 1,000"),
        at_most=True,
    ),
    Target("A small MLP from the wheel against eager", 10, mean("from the wheel, with no compiler", EAGER, OURS)),
    Target("The first 50 calls against torch.compile, suite", 8, mean("first 50 calls", COMPILE, OURS)),
    Target(
        "Building 10,000 operations over the lean callable's time",
        1.5,
        row("first call of a long graph", "10,000 operations", [OURS], "lean callable"),
        at_most=True,
    ),
    Target("Large work against torch.compile, worst workload", 0.9, worst("large work", COMPILE, OURS)),
    Target("`no_autocast` against Thunder's", 3, mean("no_autocast", ["Thunder"], "fastexec")),
    Target(
        "Empty function, `thunder.jit` with `executor`, against stock",
        25,
        mean("entry", ["Thunder"], "thunder.jit with executor"),
    ),
    Target("Empty function, `fastexec.jit`, against stock", 25, mean("entry", ["Thunder"], "fastexec.jit")),
    Target(
        "Time with 100 cached shapes over one", 1.5, highest("cached shapes", ["100 shapes"], "1 shape"), at_most=True
    ),
    Target(
        "`executor` against eager, suite without add_one",
        2.5,
        mean("suite", EAGER, "executor", without=["add_one"]),
    ),
    Target("The same, other small models", 1.6, mean("other small models", EAGER, "executor")),
    Target("`compile_executor` against torch.compile, suite", 2.5, mean("suite", COMPILE, OURS)),
    Target("The same, worst workload", 1, worst("suite", COMPILE, OURS)),
    Target("`compile_executor` against ONNX Runtime or AOTInductor, suite", 6, mean("suite", EXPORTED, OURS)),
    Target("The same, worst workload", 1.5, worst("suite", EXPORTED, OURS)),
    Target("The same, other small models", 4, mean("other small models", EXPORTED, OURS)),
    Target("`compile_executor` against AOTInductor's C++ runner, suite", 2.5, mean("suite", CPP_RUNNER, OURS)),
    Target("Peak memory over stock Thunder's, worst case", 1, peak_memory, at_most=True),
    Target("Training, `executor` against eager", 1, mean("forward and backward", ["eager"], "executor")),
    Target("Training, `compile_executor` against torch.compile", 1.3, mean("forward and backward", COMPILE, OURS)),
    Target("`custom_op` overhead against torch's", 5, lambda results: geometric_mean(overheads(results))),
    Target("The same, worst op", 3, lambda results: min(overheads(results))),
    Target("`custom_op` against `Library.impl`", 1, mean("custom_op", ["Library.impl"], "fastexec.custom_op")),
    Target(
        "Time to write a row of 200,000 over one of 1,000",
        1.25,
        highest("one row written", ["200,000 rows"], "1,000 rows"),
        at_most=True,
    ),
    Target(
        "MiniLM, 9 tokens, against ONNX Runtime", 1, row("MiniLM", "1 x 9 tokens", ["ONNX Runtime"], "fastexec_compile")
    ),
    Target("MiniLM, 9 tokens, against torch.compile", 1.8, row("MiniLM", "1 x 9 tokens", COMPILE, "fastexec_compile")),
    Target("MiniLM, 8 x 64 tokens, against torch.compile", 0.9, row("MiniLM", "8 x 64 tokens", COMPILE, BACKEND)),
    Target(
        "MiniLM, 32 x 128 tokens, against torch.compile",
        0.95,
        row("MiniLM", "32 x 128 tokens", COMPILE, "fastexec_compile"),
    ),
    Target(
        "distilgpt2, hand-written loop, against eager or torch.compile",
        1.5,
        row("distilgpt2 in a hand-written decoding loop", "one token", ["eager", *COMPILE], "fastexec, compiled"),
    ),
    Target("Start-up against torch.compile: `fastexec`, first query", 3, sooner("fastexec", "first query, s")),
    Target("The same, five lengths", 3, sooner("fastexec", "first five, s")),
    Target("The same, `fastexec_compile`, first query", 0.67, sooner(BACKEND, "first query, s")),
    Target("The same, after a restart", 1, sooner(BACKEND, "first query after a restart, s")),
    Target(
        "Compile time of 40 blocks over 4", 10, highest("compile cost", ["40 blocks, s"], "4 blocks, s"), at_most=True
    ),
]
HOST_CALL_TARGETS = [
    Target("Library jobs against eager", 5, mean("library jobs", EAGER, OURS)),
    Target("The same, worst job", 0.95, worst("library jobs", EAGER, OURS)),
    Target("Other library jobs against eager", 4, mean("other library jobs", EAGER, OURS)),
    Target("The same, worst job", 0.95, worst("other library jobs", EAGER, OURS)),
    Target("Jobs with no fallback, of those 29", 26, without_fallback),
    Target("Stable-Baselines3's SAC `train`, unchanged", 7, row("library jobs", "sb3_sac_train", EAGER, OURS)),
    Target("`np.clip` between torch calls", 4, row("other library jobs", "numpy_between", EAGER, OURS)),
    Target("A host call at the end of a step, µs beyond its own time", 1, host_call_cost, at_most=True),
    Target("A call after tracing has stopped, µs beyond eager", 2, cost_after_stopping, at_most=True),
]
LOOP_TARGETS = [
    Target("Loops against `jax.jit`", 2, mean("loops", JAX, OURS)),
    Target("The same, worst loop", 1, worst("loops", JAX, OURS)),
    Target("Other loops against eager", 40, mean("other loops", EAGER, OURS)),
    Target("The same, worst loop", 4, worst("other loops", EAGER, OURS)),
    Target("The wait for the first results over JAX's", 1.4, mean("loops", ["our wait, s"], "JAX's wait, s"), True),
    Target("The same, with ten times the trips", 1.4, wait_for_longer_loops, True),
    Target("Loops, `executor` against eager", 4, mean("loops", EAGER, "executor")),
]
DEVICE_TARGETS = [
    Target("Host time on an idle device, eager's over `executor`'s", 3, mean("idle device", EAGER, "executor")),
    Target("The same, worst step", 3, worst("idle device", EAGER, "executor")),
]
SCRIPTS, FIRST_RESULT = "whole scripts", "first result of an exported file"
START_UP_TARGETS = [
    Target("Whole scripts with an empty cache, eager's time over ours", 0.67, mean(SCRIPTS, EAGER, "cold")),
    Target("The same, run again", 1, mean(SCRIPTS, EAGER, "again")),
    Target("The same, worst script", 0.9, worst(SCRIPTS, EAGER, "again")),
    Target(
        "An exported file's first result against ONNX Runtime's",
        1.3,
        mean(FIRST_RESULT, ["ONNX Runtime, s"], "fastexec, s"),
    ),
    Target("The same, worst model", 1, worst(FIRST_RESULT, ["ONNX Runtime, s"], "fastexec, s")),
    Target(
        "ONNX Runtime's memory over ours, worst model", 1, worst(FIRST_RESULT, ["ONNX Runtime, MB"], "fastexec, MB")
    ),
]
INT8, INT8_GENERATE = "MiniLM with dynamic int8", "SmolLM2-135M with int8 weights"
KERNEL_TARGETS = [
    Target("MiniLM with dynamic int8, `jit` against ONNX Runtime's", 1.3, mean(INT8, ORT, "jit")),
    Target("The same, exported", 1.3, mean(INT8, ORT, "exported")),
    Target(
        "`generate` with int8 against llama.cpp's Q8_0", 1, mean(INT8_GENERATE, ["llama.cpp, bare Q8_0 steps"], "jit")
    ),
    Target("Vision, `jit` against ONNX Runtime", 1, mean("vision", ORT, "jit")),
    Target("The same, other models", 0.95, mean("other vision", ORT, "jit")),
    Target("Vision, exported, against ONNX Runtime", 1.3, mean("vision", ORT, "exported")),
    Target("The same, worst model", 1, worst("vision", ORT, "exported")),
    Target("The same, other models", 1.2, mean("other vision", ORT, "exported")),
    Target("The same, worst other model", 1, worst("other vision", ORT, "exported")),
    Target("Audio, `jit` against ONNX Runtime", 2, mean("audio", ORT, "jit")),
    Target("A training step on MNIST against eager", 2, mean("training", EAGER, "jit")),
]
SECTIONS = {
    "int8 and convolutions": Section(
        ("test_int8.py", "test_convolutions.py", "test_kernel_libraries.py"), KERNEL_TARGETS
    ),
    "steps and models": Section((), TARGETS),
    "libraries and host calls": Section(("test_host_calls.py",), HOST_CALL_TARGETS),
    "loops": Section(("test_loops.py",), LOOP_TARGETS),
    "start-up": Section(("test_scripts.py", "test_export.py"), START_UP_TARGETS),
    "devices": Section(("test_devices.py",), DEVICE_TARGETS),
}
