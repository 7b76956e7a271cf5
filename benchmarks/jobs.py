"""Whole steps of real jobs, written as their users write them, with no thought for a tracer.

Each entry of JOBS builds ``(step, args, state)``. ``step(*args)`` is the function to jit, and ``state()`` lists the
tensors that it changes. Two builds from one seed are equal, so one can run eagerly as the oracle for the other.
A job runs on the device that is the default while it is built.
"""

import copy
import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal


def mlp(*widths, activation=nn.Tanh):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def tensors_of(*owners):
    def state():
        found = []
        for owner in owners:
            if isinstance(owner, nn.Module):
                found += owner.state_dict().values()
                found += [each.grad for each in owner.parameters() if each.grad is not None]
            else:
                found += [value for slots in owner.state.values() for value in slots.values() if value is not None]
        return found

    return state


def act():
    """One step of a rollout: NumPy in, a sampled action and its log-probability out."""
    actor, critic = mlp(4, 64, 64, 2), mlp(4, 64, 64, 1)
    device = torch.get_default_device()

    def step(observation):
        with torch.no_grad():
            x = torch.as_tensor(observation, dtype=torch.float32, device=device).unsqueeze(0)
            policy = Categorical(logits=actor(x))
            action = policy.sample()
            return action.cpu().numpy(), policy.log_prob(action).item(), critic(x).item()

    return step, (np.array([0.1, -0.2, 0.03, 0.4]),), list


def ppo_update():
    """One minibatch of PPO."""
    agent = nn.ModuleDict({"actor": mlp(4, 64, 64, 2), "critic": mlp(4, 64, 64, 1)})
    optimizer = torch.optim.Adam(agent.parameters(), lr=3e-4, eps=1e-5)

    def step(observations, actions, old_log_probs, advantages, returns):
        policy = Categorical(logits=agent["actor"](observations))
        ratio = (policy.log_prob(actions) - old_log_probs).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        surrogate = torch.min(advantages * ratio, advantages * ratio.clamp(0.8, 1.2)).mean()
        value_loss = F.mse_loss(agent["critic"](observations).flatten(), returns)
        loss = 0.5 * value_loss - surrogate - 0.01 * policy.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
        return loss.item()

    args = torch.randn(64, 4), torch.randint(2, (64,)), torch.full((64,), -0.7), torch.randn(64), torch.randn(64)
    return step, args, tensors_of(agent, optimizer)


def sac_update():
    """One update of SAC: two optimizers, a sampled action in each loss, and Polyak averaging."""
    actor = mlp(3, 64, 64, 2, activation=nn.ReLU)
    critics = nn.ModuleList(mlp(4, 64, 64, 1, activation=nn.ReLU) for _ in range(2))
    targets = copy.deepcopy(critics)
    actor_optimizer, critic_optimizer = (torch.optim.Adam(each.parameters(), lr=1e-3) for each in (actor, critics))

    def sample(observations):
        mean, log_std = actor(observations).chunk(2, -1)
        normal = Normal(mean, log_std.clamp(-20, 2).exp())
        raw = normal.rsample()
        action = raw.tanh()
        return action, (normal.log_prob(raw) - torch.log(1 - action.pow(2) + 1e-6)).sum(-1, keepdim=True)

    def values(networks, observations, actions):
        return [network(torch.cat([observations, actions], 1)) for network in networks]

    def step(observations, actions, rewards, following, done):
        with torch.no_grad():
            action, log_prob = sample(following)
            goal = rewards + 0.99 * (1 - done) * (torch.min(*values(targets, following, action)) - 0.2 * log_prob)
        critic_loss = sum(F.mse_loss(value, goal) for value in values(critics, observations, actions))
        critic_optimizer.zero_grad()
        critic_loss.backward()
        critic_optimizer.step()

        action, log_prob = sample(observations)
        actor_loss = (0.2 * log_prob - torch.min(*values(critics, observations, action))).mean()
        actor_optimizer.zero_grad()
        actor_loss.backward()
        actor_optimizer.step()

        for source, target in zip(critics.parameters(), targets.parameters(), strict=True):
            target.data.copy_(0.005 * source.data + 0.995 * target.data)
        return critic_loss.detach(), actor_loss.detach()

    args = torch.randn(100, 3), torch.rand(100, 1), torch.randn(100, 1), torch.randn(100, 3), torch.zeros(100, 1)
    return step, args, tensors_of(actor, critics, targets, actor_optimizer, critic_optimizer)


def pinn_step():
    """A physics-informed network for u'' = -u: derivatives of the network are part of the loss."""
    network = mlp(1, 32, 32, 1)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-3)

    def step(points):
        t = points.clone().requires_grad_()
        u = network(t)
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        (curve,) = torch.autograd.grad(slope.sum(), t, create_graph=True)
        loss = (curve + u).square().mean() + (u[0] - 1).square().sum() + slope[0].square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, (torch.linspace(0, math.pi, 64).unsqueeze(1),), tensors_of(network, optimizer)


def mppi():
    """One command of a sampling controller: 128 rollouts of a pendulum over 30 steps."""
    plan = torch.zeros(30)

    def step(state):
        noise = torch.randn(128, 30, device=state.device)
        angle, speed = state.expand(128, 2).unbind(1)
        costs = torch.zeros_like(noise)
        for t in range(30):
            torque = (plan[t] + noise[:, t]).clamp(-2, 2)
            speed = (speed + 0.05 * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
            angle = angle + 0.05 * speed
            costs[:, t] = angle**2 + 0.1 * speed**2 + 0.001 * torque**2
        plan.add_(torch.softmax(-costs.sum(1) / 50, 0) @ noise)
        command = plan[0].clone()
        plan.copy_(plan.roll(-1))
        plan[-1] = 0
        return command

    return step, (torch.tensor([0.5, 0.0]),), lambda: [plan]


def kalman_filter():
    """One step of an extended Kalman filter in float64, with Jacobians from torch.func."""

    class Filter:
        def __init__(self):
            self.x = torch.tensor([1.0, 2.0, 0.3, 1.0], dtype=torch.float64)
            self.p = torch.eye(4, dtype=torch.float64)

        def move(self, x):
            return x + 0.1 * torch.stack([x[3] * x[2].cos(), x[3] * x[2].sin(), 0.1 * x[3], -0.1 * x[3]])

        def sense(self, x):
            return torch.stack([x[:2].norm(), torch.atan2(x[1], x[0])])

        def step(self, seen):
            a, x = torch.func.jacrev(self.move)(self.x), self.move(self.x)
            p = a @ self.p @ a.T + 0.01 * torch.eye(4, dtype=x.dtype, device=x.device)
            h = torch.func.jacrev(self.sense)(x)
            gain = torch.linalg.solve(h @ p @ h.T + 0.1 * torch.eye(2, dtype=x.dtype, device=x.device), h @ p).T
            self.x, self.p = x + gain @ (seen - self.sense(x)), p - gain @ h @ p
            return self.x

    tracker = Filter()
    return tracker.step, (torch.tensor([2.3, 1.1], dtype=torch.float64),), lambda: [tracker.x, tracker.p]


def inverse_kinematics():
    """Damped least squares for a planar arm: the data decides how long the loop runs."""
    lengths = torch.tensor([1.0, 0.8, 0.6])

    def step(angles, goal):
        for iteration in range(50):  # noqa: B007
            total = angles.cumsum(0)
            links = lengths * torch.stack([total.cos(), total.sin()])
            error = goal - links.sum(1)
            if error.norm() < 1e-3:
                break
            jacobian = torch.stack([-links[1], links[0]]).flip(1).cumsum(1).flip(1)
            damped = jacobian @ jacobian.T + 0.1 * torch.eye(2, device=goal.device)
            angles = angles + jacobian.T @ torch.linalg.solve(damped, error)
        return angles, iteration

    return step, (torch.tensor([0.3, 0.4, 0.5]), torch.tensor([0.4, 1.5])), list


JOBS = [act, ppo_update, sac_update, pinn_step, mppi, kalman_filter, inverse_kinematics]
