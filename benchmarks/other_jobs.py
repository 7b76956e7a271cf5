"""More whole steps in the format of jobs.py: value learning, a classifier, a sampler, a planner and a filter."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, MultivariateNormal, Normal

from benchmarks.jobs import mlp, tensors_of


def dqn_update():
    """Double DQN on a batch from a replay buffer that is still filling."""
    network = mlp(4, 64, 64, 2, activation=nn.ReLU)
    target = copy.deepcopy(network)
    optimizer = torch.optim.RMSprop(network.parameters(), lr=1e-3)
    replay = (
        torch.randn(1000, 4),
        torch.randint(2, (1000, 1)),
        torch.randn(1000),
        torch.randn(1000, 4),
        torch.rand(1000) < 0.1,
    )

    def step(filled):
        rows = torch.randint(0, filled, (32,), device=replay[0].device)
        states, actions, rewards, following, done = (each[rows] for each in replay)
        with torch.no_grad():
            best = network(following).argmax(1, keepdim=True)
            goal = rewards + 0.99 * target(following).gather(1, best).squeeze(1) * ~done
        loss = F.smooth_l1_loss(network(states).gather(1, actions).squeeze(1), goal)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(network.parameters(), 100)
        optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(target.parameters(), network.parameters(), strict=True):
                slow.lerp_(fast, 0.005)
        return loss.item()

    return step, (700,), tensors_of(network, target, optimizer)


def classifier_step():
    """A classifier with BatchNorm and Dropout, whose step also advances the schedule and counts the hits."""
    blocks = [(nn.Linear(width, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1)) for width in (20, 32)]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.Linear(32, 5))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

    def step(features, labels):
        optimizer.zero_grad()
        logits = model(features)
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.item(), (logits.argmax(1) == labels).sum().item()

    return step, (torch.randn(32, 20), torch.randint(5, (32,))), tensors_of(model, optimizer)


def hmc_step():
    """One proposal of Hamiltonian Monte Carlo for a logistic regression, accepted or rejected."""
    features, labels = torch.randn(100, 5), (torch.rand(100) < 0.5).float()
    position = torch.zeros(5)

    def energy(weights):
        misfit = F.binary_cross_entropy_with_logits(features @ weights, labels, reduction="sum")
        return misfit - Normal(0.0, 1.0).log_prob(weights).sum()

    def force(weights):
        weights = weights.detach().requires_grad_()
        return -torch.autograd.grad(energy(weights), weights)[0]

    def step(size):
        proposal, momentum = position, torch.randn(5, device=position.device)
        before = energy(position) + momentum.square().sum() / 2
        momentum = momentum + size / 2 * force(proposal)
        for leap in range(5):
            proposal = proposal + size * momentum
            momentum = momentum + (size if leap < 4 else size / 2) * force(proposal)
        accepted = (
            torch.rand((), device=position.device).log() < before - energy(proposal) - momentum.square().sum() / 2
        )
        if accepted:
            position.copy_(proposal)
        return bool(accepted)

    return step, (0.2,), lambda: [position]


def cem_plan():
    """The cross-entropy method steers a point mass: three rounds of 64 plans over 10 steps."""
    goal = torch.tensor([1.0, -1.0])

    def step(start):
        mean, spread = start.new_zeros(10, 2), start.new_ones(10, 2)
        for _ in range(3):
            plans = (mean + spread * torch.randn(64, 10, 2, device=start.device)).clamp(-2, 2)
            place, speed, costs = start.expand(64, 2), start.new_zeros(64, 2), 0
            for push in plans.unbind(1):
                speed = 0.9 * speed + 0.1 * push
                place = place + speed
                costs = costs + (place - goal).square().sum(1) + 0.01 * push.square().sum(1)
            elite = plans[costs.topk(8, largest=False).indices]
            mean, spread = elite.mean(0), elite.std(0) + 1e-3
        return plans[costs.argmin()][0].clone()

    return step, (torch.zeros(2),), list


def particle_filter():
    """A robot is located by its ranges to three beacons. The filter resamples when few particles carry the weight."""

    class Filter:
        def __init__(self):
            self.beacons = torch.tensor([[0.0, 0.0], [4.0, 0.0], [0.0, 4.0]])
            self.particles, self.log_weights = 1 + torch.randn(200, 2), torch.full((200,), -math.log(200))

        def step(self, move, ranges):
            particles = MultivariateNormal(self.particles + move, 0.01 * torch.eye(2, device=move.device)).sample()
            expected = (particles[:, None] - self.beacons).norm(dim=-1)
            log_weights = (self.log_weights + Normal(expected, 0.5).log_prob(ranges).sum(1)).log_softmax(0)
            weights = log_weights.exp()
            estimate = weights @ particles
            if 1 / weights.square().sum() < 100:
                particles = particles[Categorical(weights).sample((200,))]
                log_weights = torch.full_like(log_weights, -math.log(200))
            self.particles, self.log_weights = particles, log_weights
            return estimate

    tracker = Filter()
    args = torch.zeros(2), torch.tensor([1.4, 3.2, 3.2])
    return tracker.step, args, lambda: [tracker.particles, tracker.log_weights]


JOBS = [dqn_update, classifier_step, hmc_step, cem_plan, particle_filter]
