"""A traced function may read `Tensor._version`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.python_harness import FEW, MANY, compare, equals_eager, outcome, untraceable


def cached_by_version(jit):
    weight, cache = torch.ones(3), {"version": None}

    def fn(x):
        if cache["version"] != weight._version:
            cache.update(version=weight._version, value=weight.exp())
        return x * cache["value"]

    jitted = jit(fn, **FEW)
    for _ in MANY:
        yield jitted(torch.ones(3)), jitted(torch.ones(3)), cache["version"]
        weight.add_(0.1)


def around_writes(jit):
    def fn(x, other):
        before, view, data = x._version, x[1:], x.data
        view.add_(1).mul_(2)
        data.add_(1)
        other.add_(1)
        return before, x._version, view._version, x.detach()._version, data._version, other._version

    jitted, x = jit(fn, **FEW), torch.ones(3)
    for _ in MANY:
        yield jitted(x, torch.ones(2)), x._version


def of_temporaries(jit):
    def fn(x):
        made, product = x * 2, F.linear(x.expand(2, 2, 3).transpose(0, 1), x[None], x[:1])
        before = made._version
        made[0].add_(1)
        return before, made._version, product._version, made

    jitted = jit(fn)
    yield jitted(torch.ones(3)), jitted(torch.ones(3))


def around_a_step(jit):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)

    def step(x):
        before = model.weight._version
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
        return before, model.weight._version

    jitted = jit(step)
    for _ in range(4):
        yield jitted(torch.ones(2))


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("story", [cached_by_version, around_writes, of_temporaries, around_a_step])
def test_versions_are_eagers(story, compile):
    compare(story, strict=True, compile=compile)


@untraceable
def test_a_write_through_another_argument_counts(jit):
    jitted, x = jit(lambda a, b: (b.add_(1), a._version)), torch.ones(4)
    yield jitted(x[:2], torch.ones(2))
    yield jitted(x[:2], x[2:])


@equals_eager
def test_an_inference_tensor_has_no_version(jit):
    jitted = jit(lambda x: x._version)
    yield jitted(torch.ones(1))
    with torch.inference_mode():
        yield outcome(jitted, torch.ones(1))
