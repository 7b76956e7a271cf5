"""Whole loops of real jobs, written as their users write them, with no thought for a tracer.

Each entry of LOOPS builds ``(run, calls, state)``. ``run`` is the function to jit, ``calls`` lists the arguments of
successive calls, and ``state()`` lists the tensors that it changes. ``scale`` multiplies the number of iterations.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

from benchmarks.jobs import mlp, tensors_of


class CartPoles:
    """Many cart-poles in one tensor. One that falls starts again."""

    def __init__(self, count):
        self.state = torch.rand(count, 4) * 0.1 - 0.05

    def step(self, actions):
        x, speed, angle, spin = self.state.unbind(1)
        push = (20.0 * actions - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
        turn = (9.8 * angle.sin() - angle.cos() * push) / (0.5 * (4 / 3 - 0.1 * angle.cos() ** 2 / 1.1))
        moved = self.state + 0.02 * torch.stack([speed, push - 0.05 * turn * angle.cos() / 1.1, spin, turn], 1)
        done = (moved[:, 0].abs() > 2.4) | (moved[:, 2].abs() > 0.21)
        self.state = torch.where(done[:, None], torch.rand_like(moved) * 0.1 - 0.05, moved)
        return self.state, torch.ones_like(x), done.float()


def ppo_iteration(scale=1):
    """One iteration of PPO: a rollout of 4 environments, advantages, and 4 epochs of minibatches."""
    steps, environments = 128 * scale, CartPoles(4)
    agent = nn.ModuleDict({"actor": mlp(4, 64, 64, 2), "critic": mlp(4, 64, 64, 1)})
    optimizer = torch.optim.Adam(agent.parameters(), lr=2.5e-4, eps=1e-5)

    def run():
        seen, actions = torch.zeros(steps, 4, 4), torch.zeros(steps, 4, dtype=torch.long)
        log_probs, values, rewards, dones, advantages = (torch.zeros(steps, 4) for _ in range(5))
        observation = environments.state
        with torch.no_grad():
            for t in range(steps):
                policy = Categorical(logits=agent["actor"](observation))
                seen[t], actions[t], values[t] = observation, policy.sample(), agent["critic"](observation).flatten()
                log_probs[t] = policy.log_prob(actions[t])
                observation, rewards[t], dones[t] = environments.step(actions[t])
            running, following = 0, agent["critic"](observation).flatten()
            for t in reversed(range(steps)):
                if t < steps - 1:
                    following = values[t + 1]
                error = rewards[t] + 0.99 * following * (1 - dones[t]) - values[t]
                advantages[t] = running = error + 0.99 * 0.95 * (1 - dones[t]) * running
        batch = seen.flatten(0, 1), actions.flatten(), log_probs.flatten(), advantages.flatten()
        returns = (advantages + values).flatten()
        for _ in range(4):
            for picked in torch.randperm(steps * 4).split(128):
                x, action, old, advantage = (each[picked] for each in batch)
                policy = Categorical(logits=agent["actor"](x))
                ratio = (policy.log_prob(action) - old).exp()
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                loss = -torch.min(advantage * ratio, advantage * ratio.clamp(0.8, 1.2)).mean()
                loss = loss + 0.5 * F.mse_loss(agent["critic"](x).flatten(), returns[picked])
                optimizer.zero_grad()
                (loss - 0.01 * policy.entropy().mean()).backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()
        return dones.sum().item()

    return run, [()], lambda: [*tensors_of(agent, optimizer)(), environments.state]


def epoch(scale=1):
    """One epoch over a table in memory. The last batch is short, and each loss is kept."""
    model = mlp(20, 64, 64, 5, activation=nn.ReLU)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def run(x, y):
        order, losses, right = torch.randperm(len(x)), [], 0
        for start in range(0, len(x), 32):
            picked = order[start : start + 32]
            logits = model(x[picked])
            loss = F.cross_entropy(logits, y[picked])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            right += (logits.argmax(1) == y[picked]).sum().item()
        return sum(losses) / len(losses), right / len(x)

    x = torch.randn(8010 * scale, 20)
    return run, [(x, x[:, :5].argmax(1))], tensors_of(model, optimizer)


def recurrent_training(scale=1):
    """Backpropagation through time, with a cell of the user's own, on sequences whose length changes."""
    layers = nn.ModuleDict({"gate": nn.Linear(40, 32), "new": nn.Linear(40, 32), "out": nn.Linear(32, 1)})
    optimizer = torch.optim.Adam(layers.parameters(), lr=1e-3)

    def run(inputs, goals):
        hidden, outputs = torch.zeros(inputs.shape[1], 32), []
        for x in inputs:
            both = torch.cat([x, hidden], 1)
            gate = layers["gate"](both).sigmoid()
            hidden = gate * hidden + (1 - gate) * layers["new"](both).tanh()
            outputs.append(layers["out"](hidden))
        loss = F.mse_loss(torch.stack(outputs), goals)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    lengths = [scale * n for n in (150, 200, 120, 180, 90, 210, 170, 130)]
    return run, [(torch.randn(n, 8, 8), torch.randn(n, 8, 1)) for n in lengths], tensors_of(layers, optimizer)


def simulation(scale=1):
    """Runge-Kutta steps of 16 driven oscillators in float64. Every tenth state is kept."""

    def slope(t, y):
        position, speed = y.unbind(1)
        return torch.stack([speed, -position.sin() - 0.3 * speed + 0.2 * math.cos(t)], 1)

    def run(y, count):
        t, h, kept = 0.0, 0.01, []
        for i in range(count):
            a = slope(t, y)
            b = slope(t + h / 2, y + h / 2 * a)
            c = slope(t + h / 2, y + h / 2 * b)
            y = y + h / 6 * (a + 2 * b + 2 * c + slope(t + h, y + h * c))
            t += h
            if i % 10 == 0:
                kept.append(y)
        return torch.stack(kept)

    return run, [(torch.randn(16, 2, dtype=torch.float64), 1000 * scale)], list


def metropolis(scale=1):
    """A Markov chain for logistic regression: the data decides a branch in each iteration."""
    x, y = torch.randn(100, 5, dtype=torch.float64), torch.randint(2, (100,)).double()

    def log_density(w):
        return -F.binary_cross_entropy_with_logits(x @ w, y, reduction="sum") - 0.5 * w.square().sum()

    def run(w):
        chain, current, accepted = [], log_density(w), 0
        for _ in range(1000 * scale):
            proposal = w + 0.2 * torch.randn_like(w)
            density = log_density(proposal)
            if torch.rand(()).log() < density - current:
                w, current = proposal, density
                accepted += 1
            chain.append(w)
        return torch.stack(chain), accepted

    return run, [(torch.zeros(5, dtype=torch.float64),)], list


def sinkhorn(scale=1):
    """Optimal transport, until it converges: each problem takes another number of iterations."""

    def run(cost):
        kernel = (-cost / 0.03).exp()
        u, share = torch.ones_like(cost[0]), 1 / len(cost)
        while True:
            v = share / (kernel.T @ u)
            u, before = share / (kernel @ v), u
            if (u / before - 1).abs().max() < 1e-9:
                return (u[:, None] * kernel * v * cost).sum()

    clouds = [torch.rand(2, 24, 2, dtype=torch.float64) for _ in range(40 * scale)]
    return run, [(torch.cdist(*each).square(),) for each in clouds], list


LOOPS = [ppo_iteration, epoch, recurrent_training, simulation, metropolis, sinkhorn]
