"""More whole loops, in the format of loops.py. They have no twins in JAX."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.jobs import mlp, tensors_of


def langevin_sampler(scale=1):
    """Each step takes the gradient of a density, and adds noise."""

    def run(x):
        for _ in range(1000 * scale):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad((x.square().sum(1) - 4).square().sum(), x)
            x = x - 1e-3 * slope + 0.045 * torch.randn_like(x)
        return x.detach()

    return run, [(torch.randn(4, 2, dtype=torch.float64),)], list


def linear_filter(scale=1):
    """A Kalman filter over a recording, which sums the log-likelihood as a Python float."""
    move, sense = torch.tensor([[1, 0.1], [0, 1]], dtype=torch.float64), torch.eye(2, dtype=torch.float64)[:1]

    def run(readings):
        mean, spread, means, evidence = readings.new_zeros(2), torch.eye(2, dtype=readings.dtype), [], 0.0
        for reading in readings:
            mean, spread = move @ mean, move @ spread @ move.T + 0.01 * torch.eye(2)
            surprise, variance = reading - sense @ mean, sense @ spread @ sense.T + 0.1
            gain = spread @ sense.T / variance
            mean, spread = mean + gain @ surprise, spread - gain @ sense @ spread
            evidence -= 0.5 * (surprise**2 / variance + variance.log()).item()
            means.append(mean)
        return torch.stack(means), evidence

    return run, [(torch.randn(500 * scale, 1, dtype=torch.float64).cumsum(0),)], list


def spiking_network(scale=1):
    """Leaky integrate-and-fire neurons with random input spikes."""
    incoming, recurrent = torch.randn(16, 32, dtype=torch.float64) / 3, torch.randn(32, 32, dtype=torch.float64) / 10

    def run(rates):
        voltage, spikes = rates.new_zeros(32), rates.new_zeros(32)
        raster = rates.new_zeros(1000 * scale, 32)
        for t in range(len(raster)):
            voltage = 0.9 * voltage + torch.bernoulli(rates) @ incoming + spikes @ recurrent
            spikes = (voltage > 1).to(voltage.dtype)
            voltage = voltage * (1 - spikes)
            raster[t] = spikes
        return raster

    return run, [(torch.rand(16, dtype=torch.float64) / 2,)], list


def curve_fit(scale=1):
    """Full-batch Adam with a schedule, which stops early if the loss is small."""
    model = mlp(1, 16, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)

    def run(x, y):
        for _ in range(200 * scale):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            schedule.step()
            if loss.item() < 1e-12:
                break
        return loss.item()

    x = torch.linspace(-2, 2, 32)[:, None]
    return run, [(x, x.sin() + 0.1 * torch.randn_like(x))], tensors_of(model, optimizer)


def denoising(scale=1):
    """A diffusion model's sampler, which reads its schedule by the counter."""
    steps = 300 * scale
    network, rates = mlp(3, 32, 32, 2, activation=nn.SiLU), torch.linspace(1e-4, 0.02, steps)
    kept = (1 - rates).cumprod(0)

    @torch.no_grad()
    def run(x):
        for t in reversed(range(steps)):
            noise = network(torch.cat([x, torch.full((len(x), 1), t / steps)], 1))
            x = (x - rates[t] / (1 - kept[t]).sqrt() * noise) / (1 - rates[t]).sqrt()
            if t > 0:
                x = x + rates[t].sqrt() * torch.randn_like(x)
        return x

    return run, [(torch.randn(4, 2),)], list


def batches_in_a_list(scale=1):
    """An evaluation over batches that are in memory already."""
    model = mlp(20, 64, 5).requires_grad_(False)
    batches = [(torch.randn(16, 20), torch.randint(5, (16,))) for _ in range(500 * scale)]

    def run():
        total, right = 0.0, 0
        for x, y in batches:
            logits = model(x)
            total += F.cross_entropy(logits, y, reduction="sum").item()
            right += (logits.argmax(1) == y).sum().item()
        return total, right

    return run, [()], list


LOOPS = [langevin_sampler, linear_filter, spiking_network, curve_fit, denoising, batches_in_a_list]
