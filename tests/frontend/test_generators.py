"""Seeding, saving and restoring a random generator trace whole, and leave eager's stream."""

import pytest
import torch
from torch import nn

from tests.python_harness import FEW, MANY, compare, outcome


def seeding(jit):
    def fn(x, seed):
        before = x + torch.rand(3)
        generator = torch.manual_seed(seed)
        return before, x + torch.rand(3), generator is torch.default_generator

    jitted = jit(fn, **FEW)
    for seed in MANY:
        yield jitted(torch.ones(3), seed), torch.initial_seed(), torch.rand(1)


def forking(jit):
    def fn(x):
        with torch.random.fork_rng():
            torch.manual_seed(7)
            fixed = torch.randn_like(x)
        with torch.random.fork_rng(devices=[]):
            peeked = torch.rand_like(x)
        return x * fixed, peeked, torch.rand_like(x)

    jitted = jit(fn)
    for length in (3, 3, 4, 5, 6, 7, 8):
        yield jitted(torch.ones(length)), torch.initial_seed(), torch.rand(1)


def own_generator(jit):
    generator = torch.Generator()

    def fn(seed):
        state = generator.manual_seed(seed).get_state()
        first = torch.rand(2, generator=generator)
        return first, torch.rand(2, generator=generator.set_state(state)), state

    jitted = jit(fn, **FEW)
    for seed in MANY:
        yield jitted(seed), torch.rand(1, generator=generator)


def branching(jit):
    def fn(x):
        first, state = torch.rand(1), torch.get_rng_state()
        torch.manual_seed(3)
        if x.sum() + torch.rand(1) > 0:
            torch.set_rng_state(state)
        return first, torch.rand(1)

    jitted = jit(fn)
    for sign in (1, -1, 1, -1):
        yield jitted(sign * torch.ones(3)), torch.rand(1)


def failing_in_a_fork(jit):
    def fn(table, index):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            return table[index] + torch.rand(1)

    jitted = jit(fn)
    for index in (0, 9, 1):
        yield outcome(jitted, torch.ones(3), torch.tensor([index])), torch.rand(1)


def training(jit):
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x, seed):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    jitted = jit(step)
    for seed in range(6):
        jitted(torch.ones(2, 3), seed)
        yield model[0].weight, torch.rand(1)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("story", [seeding, forking, own_generator, branching, failing_in_a_fork, training])
def test_the_stream_is_eagers(story, compile):
    compare(story, strict=True, compile=compile)
