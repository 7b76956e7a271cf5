"""Autocast's cache of casts is cleared where the source clears it."""

import pytest
import torch
from torch import nn

from tests.python_harness import compare, traced


def bfloat16():
    return torch.autocast("cpu", dtype=torch.bfloat16)


def clears(layer, x):
    with bfloat16():
        first = layer(x)
        layer.weight.data.mul_(4)
        torch.clear_autocast_cache()
        return first, layer(x)


def leaves_the_block(layer, x):
    results = []
    for _ in range(2):
        with bfloat16():
            results.append(layer(x))
            layer.weight.data.mul_(4)
    return results


def trains(layer, x):
    with bfloat16():
        for _ in range(2):
            layer(x).float().square().sum().backward()
            with torch.no_grad():
                layer.weight.sub_(layer.weight.grad)
            torch.clear_autocast_cache()
    return layer.weight


@pytest.mark.filterwarnings("ignore::fastexec.SlowPathWarning")
@pytest.mark.parametrize("step", [clears, leaves_the_block, trains])
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("grad", [True, False])
def test_a_layer_sees_its_new_weight_once_the_casts_are_dropped(step, native, grad):
    def story(jit):
        layer = nn.Linear(2, 2)
        jitted = jit(step)
        for _ in range(2):
            with torch.set_grad_enabled(grad or step is trains):
                result = jitted(layer, torch.ones(3, 2))
            yield result

    compare(story, strict=True, fastexec_native=native)


@traced
def test_clearing_drops_the_casts_of_the_caller(jit):
    layer = nn.Linear(2, 2)

    @jit
    def halve():
        layer.weight.data.mul_(0.5)
        torch.clear_autocast_cache()

    with bfloat16():
        for _ in range(3):
            yield layer(torch.ones(2))
            halve()
