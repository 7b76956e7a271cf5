"""A sampling controller swings a pendulum up, and prints the latency of its commands beside eager's.

python -m examples.control_loop
"""

import math
import time

import numpy as np
import torch

import fastexec

SAMPLES, HORIZON, TICK, MOST_TORQUE = 128, 25, 0.05, 2.5


def advance(angle, speed, torque):
    """The pendulum's dynamics. An angle of 0 is upright."""
    speed = (speed + TICK * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
    return angle + TICK * speed, speed


class Controller:
    """Model predictive path integral control: it tries noisy copies of its plan, and moves towards the cheap ones."""

    def __init__(self):
        self.plan = torch.zeros(HORIZON)

    def command(self, state):
        state = torch.as_tensor(state, dtype=torch.float32)
        assert state.isfinite().all(), "a sensor has failed"
        torques = (self.plan + 2 * torch.randn(SAMPLES, HORIZON)).clamp(-MOST_TORQUE, MOST_TORQUE)
        angle, speed = state.expand(SAMPLES, 2).unbind(1)
        costs = 0
        for torque in torques.unbind(1):
            angle, speed = advance(angle, speed, torque)
            costs = costs + 4 * (1 - angle.cos()) + 0.1 * speed**2
        plan = torch.softmax(-costs / 2, 0) @ torques
        self.plan = torch.cat([plan[1:], torch.zeros(1)])
        return plan[0].item()


def run(jit, ticks):
    """Returns how far from upright the pendulum ends, in radians, and the seconds that each command took."""
    torch.manual_seed(0)
    command, state, seconds = jit(Controller().command), np.array([math.pi, 0.0]), []
    for _ in range(ticks):
        started = time.perf_counter()
        torque = command(state)
        seconds.append(time.perf_counter() - started)
        state = torch.stack(advance(*torch.from_numpy(state), torque)).numpy()
    return abs(math.remainder(state[0], math.tau)), seconds


def main(ticks=2000):
    torch.set_num_threads(1)
    for name, jit in {"eager": lambda function: function, "fastexec": fastexec.jit(compile=True, strict=True)}.items():
        error, seconds = run(jit, ticks)
        p50, p90, p99, worst = 1e6 * np.percentile(seconds[1:], [50, 90, 99, 100])
        print(f"{name}: {error:.2f} rad from upright; first command {seconds[0]:.2f} s;", end=" ")
        print(f"then p50 {p50:.0f} µs, p90 {p90:.0f} µs, p99 {p99:.0f} µs, worst {worst:.0f} µs")


if __name__ == "__main__":
    main()
