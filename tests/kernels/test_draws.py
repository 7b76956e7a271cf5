"""Draws that are made without the dispatcher give eager's very numbers, and leave its generator's state."""

import pytest
import torch
import torch.nn.functional as F

from tests.native import run_natively
from tests.step_harness import raised

DRAWS = {
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype),
    "rand_like": torch.rand_like,
    "uniform_": lambda x: x.clone().uniform_(),
    "randn": lambda x: torch.randn(x.shape, dtype=x.dtype),
    "randn_like": torch.randn_like,
    "normal_": lambda x: x.clone().normal_(),
    "dropout": lambda x: F.dropout(x, 0.3),
    "bernoulli": torch.bernoulli,
    "randint": lambda x: torch.randint(7, x.shape),
    "randint of a wide range": lambda x: torch.randint(-(2**40), 2**41, x.shape),
    "multinomial": lambda x: torch.multinomial(x.view(-1, x.shape[-1]), 1),
}


def both(draw, x, seed):
    torch.manual_seed(seed)
    expected = draw(x), draw(x), torch.get_rng_state()
    torch.manual_seed(seed)
    results, program = run_natively(lambda x: (draw(x), draw(x)), x, exact=True)
    torch.testing.assert_close((*results, torch.get_rng_state()), expected, rtol=0, atol=0)
    return list(program.dispatched)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw(name, dtype):
    for seed, shape in enumerate([(1,), (3, 5), (2, 2, 2), (16,), (3, 7), (40, 30)]):
        assert both(DRAWS[name], torch.rand(shape, dtype=dtype), seed) == []


def test_other_layouts_and_parameters_are_left_to_torch():
    x = torch.rand(3, 4)
    for draw in (lambda x: torch.rand_like(x.T), lambda x: x.clone().uniform_(-1, 3), lambda x: x.multinomial(2)):
        assert both(draw, x, 0)


@pytest.mark.parametrize("bad", [-0.1, float("nan"), float("inf"), 0.0])
def test_bad_weights_raise_eagers_error_before_any_draw(bad):
    weights, state = torch.tensor([[0.5, 0.5], [0.0, bad]]), torch.get_rng_state()

    def draw(x):
        return torch.multinomial(x, 1)

    assert raised(lambda: run_natively(draw, weights, exact=True)) == raised(draw, weights)
    assert torch.equal(state, torch.get_rng_state())
