"""The examples of whole steps."""

import re

import fastexec
from examples import control_loop, ppo


def test_ppo_learns():
    lengths, _ = ppo.train(fastexec.jit(compile=True, strict=True), rollouts=20)
    assert sum(lengths[:10]) / 10 < 40 and sum(lengths[-10:]) / 10 > 120


def test_ppo_prints_both_speeds(capsys):
    ppo.main(rollouts=2)
    assert capsys.readouterr().out.count("steps a second") == 2


def test_the_controller_swings_the_pendulum_up(capsys):
    control_loop.main(ticks=150)
    errors = re.findall(r"([\d.]+) rad from upright.*p99 \d+", capsys.readouterr().out)
    assert len(errors) == 2 and max(map(float, errors)) < 0.3
