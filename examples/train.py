"""Trains a small network on each executor, and checks that the loss curve is eager's.

python -m examples.train
"""

import time

import torch
import torch.nn.functional as F
from torch import nn

import fastexec


def loss_curve(wrap, batches):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    loss_of = wrap(lambda points, heights: F.mse_loss(model(points), heights))
    losses = []
    for points, heights in batches:
        loss = loss_of(points, heights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def main(steps=300):
    routes = {
        "eager": lambda fn: fn,
        "fastexec": fastexec.jit(strict=True),
        "fastexec, compiled": fastexec.jit(compile=True, strict=True),
    }
    torch.manual_seed(0)
    samples = [4 * torch.rand(16, 2) - 2 for _ in range(steps)]
    batches = [(points, points[:, :1].sin() * points[:, 1:].cos()) for points in samples]
    expected = loss_curve(routes["eager"], batches)
    for name, wrap in routes.items():
        started = time.perf_counter()
        losses = loss_curve(wrap, batches)
        torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-5)
        seconds = time.perf_counter() - started
        print(f"{name}: loss {losses[0]:.4f} to {losses[-1]:.4f} in {seconds:.2f} s, compiling included")


if __name__ == "__main__":
    main()
