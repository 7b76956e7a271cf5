"""Trains a policy in Python, exports it, and runs it in the C control loop of pendulum.c. It needs a C compiler."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import fastexec

STEP_SECONDS, MOST_TORQUE = 0.05, 15.0


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 1), nn.Tanh())

    def forward(self, observation):
        return MOST_TORQUE * self.layers(observation)


def simulate(policy, angle, speed, steps):
    """The physics of pendulum.c. Returns the last angle, and the mean cost of being away from the top."""
    cost = 0.0
    for _ in range(steps):
        torque = policy(torch.stack([angle.cos(), angle.sin(), speed], -1))[..., 0]
        speed = speed + STEP_SECONDS * (10 * angle.sin() + torque)
        angle = angle + STEP_SECONDS * speed
        cost = cost + (angle**2 + 0.05 * speed**2).mean()
    return angle, cost / steps


def train():
    """By the gradient of the cost through the simulation."""
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    for _ in range(100):
        optimizer.zero_grad()
        simulate(policy, 2.5 * (2 * torch.rand(64) - 1), torch.randn(64), steps=30)[1].backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
    return policy


def build(source, folder):
    """Put the C interface into the folder, for this processor, and compile a C program against it."""
    instruction_set = torch.backends.cpu.get_cpu_capability().lower()
    wanted = instruction_set if instruction_set in ("avx2", "avx512") else "portable"
    subprocess.run([sys.executable, "-m", "fastexec.standalone", folder, wanted], check=True)
    compiler, binary = shlex.split(os.environ.get("CC") or "cc"), Path(folder, source.stem)
    beside_the_binary = "@loader_path" if sys.platform == "darwin" else "$ORIGIN"
    flags = [f"-I{folder}", f"-L{folder}", "-lfastexec", "-lm", f"-Wl,-rpath,{beside_the_binary}"]
    subprocess.run([*compiler, "-std=c99", "-Wall", "-Wextra", "-Werror", source, *flags, "-o", binary], check=True)
    return binary


def main():
    torch.manual_seed(0)
    policy = train()
    with tempfile.TemporaryDirectory() as folder:
        fastexec.export(policy, [(torch.zeros(3),)], strict=True).save(f"{folder}/policy.fastexec")
        command = [build(Path(__file__).with_suffix(".c"), folder), f"{folder}/policy.fastexec"]
        print(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout, end="")
    angle, _ = simulate(policy, torch.tensor(2.0), torch.tensor(0.0), steps=200)
    print(f"after 10 seconds in Python, the angle is {angle.item():.4f}")


if __name__ == "__main__":
    main()
