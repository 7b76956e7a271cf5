"""The examples of whole steps."""

import re

import fastexec
from examples import control_loop, ppo
from tests.entry.harness import program_runs


def test_ppo_learns(capsys):
    made = []

    def jit(function):
        made.append(fastexec.jit(function, compile=True))
        return made[0]

    lengths, seconds = ppo.train(jit, iterations=20)
    assert program_runs(made[0]) > 20 * ppo.ROLLOUT
    ppo.report("fastexec", lengths, seconds)
    assert "steps a second" in capsys.readouterr().out
    assert sum(lengths[:10]) / 10 < 40 and sum(lengths[-10:]) / 10 > 120


def test_the_controller_swings_the_pendulum_up(capsys):
    control_loop.main(ticks=150)
    errors = re.findall(r"([\d.]+) rad from upright.*p99 \d+", capsys.readouterr().out)
    assert len(errors) == 2 and max(map(float, errors)) < 0.3
