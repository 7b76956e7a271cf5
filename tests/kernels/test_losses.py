import functools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.trials import FLOATS, REALS, with_gradients

reductions = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


@reductions
def test_distances(trial, reduction):
    huber, smooth = functools.partial(F.huber_loss, delta=0.7), functools.partial(F.smooth_l1_loss, beta=0.3)
    for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, huber, smooth):
        shape, dtype = trial.shape(0, 1, 2, most=200), trial.choice(FLOATS)
        x, target = (trial.tensor(shape, dtype).requires_grad_() for _ in range(2))
        trial.close(with_gradients(functools.partial(loss, reduction=reduction)), x, target)


def test_squared_errors_are_exact(trial):
    x, target, grad = trial.tensor((9, 37)), trial.tensor((9, 37)), torch.randn(())
    trial.same_bits(functools.partial(F.mse_loss, reduction="none"), x, target)
    trial.same_bits(torch.ops.aten.mse_loss_backward, grad, x, target, 1)


@reductions
def test_binary_cross_entropy(trial, reduction):
    p, target, weight = torch.rand(9, 5) * 0.9 + 0.05, torch.rand(9, 5), torch.rand(5) if trial.flag() else None
    loss = functools.partial(F.binary_cross_entropy, reduction=reduction)
    trial.close(with_gradients(loss), p.requires_grad_(), target, weight)
    trial.close(loss, torch.tensor([0.0, 1.0, 0.0, 1.0]), torch.tensor([0.0, 0.0, 1.0, 1.0]))

    def with_logits(x, target, weight):
        return F.binary_cross_entropy_with_logits(x, target, weight, reduction=reduction, pos_weight=weight)

    trial.close(with_gradients(with_logits), (torch.randn(9, 5) * 30).requires_grad_(), target, weight)


@reductions
def test_cross_entropy(trial, reduction):
    def loss(x, target, weight):
        return F.cross_entropy(x, target, weight, ignore_index=1, reduction=reduction)

    for dtype in REALS:
        rows, classes = trial.shape(2, most=300)
        weight = trial.laid_out(torch.rand(classes, dtype=dtype) + 0.5) if trial.flag() else None
        x = trial.tensor((rows, classes), dtype).requires_grad_()
        trial.close(with_gradients(loss), x, trial.indices([rows], classes), weight, slack=4)
    trial.close(with_gradients(loss), torch.randn(2, 3, requires_grad=True), torch.tensor([1, 1]), None)


def test_one_sample_draws_eagers_stream(trial):
    def fn(weights):
        return torch.multinomial(weights, 1, True), torch.multinomial(weights, 1), torch.rand(2)

    for shape in ((5,), (64, 2), (7, 300)):
        weights = torch.rand(shape, dtype=trial.choice(FLOATS)).index_fill(-1, torch.tensor(1), 0)
        trial.same_bits(fn, weights)


@pytest.mark.parametrize("bad", [[0.5, -0.1], [math.nan, 0.5], [math.inf, 0.5], [0.0, 0.0]])
def test_bad_probabilities(trial, bad):
    p, state = torch.tensor([[0.5, 0.5], bad]), torch.get_rng_state()
    trial.same_error(lambda p: torch.multinomial(p, 1), p)
    assert torch.equal(state, torch.get_rng_state())
    if any(bad):
        trial.same_error(F.binary_cross_entropy, p, torch.ones(2, 2))


def test_other_errors(trial):
    trial.same_error(F.nll_loss, torch.randn(2, 3), torch.tensor([0, 3]))
    trial.same_error(lambda x: torch._assert_async(x.all(), "not all"), torch.tensor([True, False]))
