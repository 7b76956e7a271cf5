"""Whole steps of real jobs against eager: results, state and the random stream."""

import pytest
import torch

import fastexec
from benchmarks import jobs, other_jobs
from tests.step_harness import assert_one_program

import thunder


def run(job, jit, steps):
    torch.manual_seed(0)
    step, args, state = job()
    step = jit(step)
    return step, [step(*args) for _ in range(steps)], state(), torch.get_rng_state()


CASES = [*((job, False) for job in jobs.JOBS), *((job, True) for job in (*jobs.JOBS, *other_jobs.JOBS))]


@pytest.mark.parametrize(("job", "compile"), CASES)
def test_job(job, compile):
    steps = 8 if compile else 100
    _, *expected = run(job, lambda step: step, steps)
    jitted, *actual = run(job, fastexec.jit(compile=compile, strict=True), steps)
    torch.testing.assert_close(
        actual, expected, **({"rtol": 2e-3, "atol": 2e-4} if compile else {"rtol": 0, "atol": 0})
    )
    assert_one_program(jitted)
    assert thunder.cache_misses(jitted) <= 2


def test_stable_baselines_learns_cartpole():
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", n_steps=512, learning_rate=lambda left: 2e-3 * left, seed=0, device="cpu")
    policy, jit = model.policy, fastexec.jit(compile=True, strict=True)
    policy.forward, policy.evaluate_actions = jit(policy.forward), jit(policy.evaluate_actions)
    policy.optimizer.step = jit(policy.optimizer.step)
    model.learn(5000)
    assert sum(each["r"] for each in list(model.ep_info_buffer)[-10:]) / 10 > 80  # by chance it is about 20
    assert_one_program(policy.forward)
    assert_one_program(policy.optimizer.step)
    assert thunder.cache_misses(policy.optimizer.step) == 2
