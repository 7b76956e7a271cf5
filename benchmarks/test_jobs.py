"""Whole steps of real jobs, beside eager and beside their twins in JAX."""

import functools
import time

import pytest
import torch

import fastexec
from benchmarks import jobs, other_jobs, peers
from benchmarks.memory import megabytes
from fastexec.cache import memory

FIRST_STEPS = 12
ROUTES = {
    "eager": lambda step: step,
    "executor": fastexec.jit(strict=True, fastexec_disk_cache=False),
    "compile_executor": fastexec.jit(compile=True, strict=True, fastexec_disk_cache=False),
}


def name_of(job):
    return job.__name__


def started(job, route, steps):
    """Returns the call, and all that its first steps gave and changed."""
    torch.manual_seed(0)
    step, args, state = job()
    call = functools.partial(ROUTES[route](step), *args)
    return call, ([call() for _ in range(steps)], state(), torch.get_rng_state())


def checked(job):
    calls = {}
    for route, steps, tolerance in (("executor", 100, 0), ("compile_executor", 8, 2e-3)):
        calls["eager"], expected = started(job, "eager", steps)
        calls[route], actual = started(job, route, steps)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10)
    return calls


def twin_of(job):
    jax_jobs = pytest.importorskip("benchmarks.jax_jobs")
    torch.manual_seed(0)
    return getattr(jax_jobs, job.__name__)(job()[1])


@pytest.mark.parametrize("job", jobs.JOBS, ids=name_of)
def test_first_steps(record, job, with_exported):
    """With no program in any cache, in a process that has imported both libraries and has jitted something."""

    def seconds(call):
        began = time.perf_counter()
        for _ in range(FIRST_STEPS):
            call()
        return time.perf_counter() - began

    fastexec.jit(torch.neg, compile=True)(torch.ones(1))
    memory.entries.clear()
    calls = {"compile_executor": started(job, "compile_executor", 0)[0]}
    calls |= {"jax.jit": twin_of(job)} if with_exported else {}
    record(f"first {FIRST_STEPS} steps/{job.__name__}", "s", lambda: {name: seconds(f) for name, f in calls.items()})


@pytest.mark.parametrize("job", jobs.JOBS, ids=name_of)
def test_steps(latencies, job, with_exported):
    calls = checked(job)
    if with_exported:
        (twin := twin_of(job))()
        calls["jax.jit"] = twin
    latencies(f"whole steps/{job.__name__}", calls, limit=peers.limit_microseconds(calls["eager"], []))


@pytest.mark.parametrize("job", other_jobs.JOBS, ids=name_of)
def test_other_steps(latencies, job):
    latencies(f"other steps/{job.__name__}", checked(job))


def test_memory_over_many_steps(record):
    call, _ = started(jobs.ppo_update, "compile_executor", 1000)

    def growth():
        before = megabytes("VmRSS")
        for _ in range(100_000):
            call()
        return {"compile_executor": megabytes("VmRSS") - before}

    record("memory growth/100,000 PPO updates", "MB", growth)


def test_stable_baselines(record):
    """`learn` with PPO's defaults, and three methods of the policy jitted. The first round has the tracing."""
    ppo = pytest.importorskip("stable_baselines3").PPO
    models = {name: ppo("MlpPolicy", "CartPole-v1", seed=0, device="cpu") for name in ("eager", "compile_executor")}
    policy, jit = models["compile_executor"].policy, ROUTES["compile_executor"]
    policy.forward, policy.evaluate_actions = jit(policy.forward), jit(policy.evaluate_actions)
    policy.optimizer.step = jit(policy.optimizer.step)

    def measure():
        seconds = dict.fromkeys(models, 0.0)
        for _ in range(5):
            for name, model in models.items():
                began = time.perf_counter()
                model.learn(4096, reset_num_timesteps=False)
                seconds[name] += time.perf_counter() - began
        return seconds

    record("Stable-Baselines3/PPO learns CartPole, 20,480 steps", "s", measure)
    for model in models.values():
        assert sum(each["r"] for each in list(model.ep_info_buffer)[-10:]) / 10 > 100  # by chance it is about 20
