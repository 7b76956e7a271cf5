"""What the scenarios share."""

import threading

import torch
from torch import nn


def snap(v):
    """Copy a result so that later mutation cannot change the observation."""
    if isinstance(v, torch.Tensor):
        return v.detach().clone()
    if isinstance(v, dict):
        return {k: snap(x) for k, x in v.items()}
    if isinstance(v, (list, tuple)):
        return [snap(x) for x in v]
    return v


def attempt(fn, *args, **kwargs):
    try:
        return snap(fn(*args, **kwargs))
    except Exception as e:
        return "raises:" + type(e).__name__


def ramp(*shape, grad=False, dtype=torch.float32):
    n = torch.Size(shape).numel()
    return (torch.arange(1, n + 1) / 4).to(dtype).reshape(shape).clone().requires_grad_(grad)


def bf16():
    return torch.autocast("cpu", dtype=torch.bfloat16)


def autocast_on():
    return torch.is_autocast_enabled("cpu")


def mlp():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))


def in_thread(fn):
    box = []
    t = threading.Thread(target=lambda: box.append(attempt(fn)), daemon=True)
    t.start()
    t.join(20)
    return box[0] if box else "timeout"
