import math

import pytest
import torch

from tests.kernels.trials import FLOATS, REALS
from tests.native import run_natively

ODD = (math.nan, math.inf, -math.inf, -0.0)


@pytest.mark.parametrize(
    "op", [torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp, torch.linalg.vector_norm]
)
def test_over_any_dimensions(trial, op):
    for _ in range(16):
        x = trial.tensor(trial.shape(), trial.choice(REALS), among=ODD * trial.flag())
        trial.close(lambda x, dims, keeps: op(x, dim=dims, keepdim=keeps), x, trial.dims(x), trial.flag())


@pytest.mark.parametrize("shape", [(), (1,), (64, 2), (67, 2), (2, 67), (5000,), (700, 3), (3, 700), (70, 300)])
def test_whole_inner_and_outer(trial, shape):
    x = torch.randn(shape)
    trial.close(lambda x: (x.sum(), x.mean(-1), x.sum(0), x.max(), x.amin(-1), x.expand(3, *shape).sum()), x)


def test_integers_and_truth_are_exact(trial):
    def fn(x, dims, dim):
        counts = x.sum(dims), x.prod(dim), x.count_nonzero(dims), x.cumsum(dim), x.cumprod(dim)
        return *counts, x.amax(dims), x.min(), x.any(dims), x.all(dim), x.any(), *x.max(dim), *x.min(dim, True)

    for _ in range(12):
        x = trial.tensor(trial.shape(), trial.choice((torch.int64, torch.bool)))
        trial.same_bits(fn, x, trial.dims(x), trial.dim(x))


def test_one_false_among_many(trial):
    for size in (1, 31, 64, 65, 9000):
        x = torch.ones(size, dtype=torch.bool)
        x[trial.randrange(size)] = False
        trial.same_bits(lambda x: (x.all(), x._is_all_true(), (~x).any(), (x | ~x).all()), x)


def test_positions_and_extremes_are_eagers(trial):
    def fn(x, dim):
        return x.argmax(), x.argmin(dim), x.argmax(dim, True), *(x.max(dim) if x.dtype in FLOATS else ()), x.amin(dim)

    for _ in range(24):
        x = trial.tensor(trial.shape(0, 1, 2, 2, 3), trial.choice(REALS), among=ODD * 2, ties=True)
        trial.same_bits(fn, x, trial.dim(x))


def test_scans_are_exact(trial):
    for _ in range(12):
        x = trial.tensor(trial.shape(), trial.choice(REALS), among=ODD * trial.flag())
        trial.same_bits(lambda x, dim: (x.cumsum(dim), x.cumprod(dim), x.cumsum_(dim)), x, trial.dim(x))


def test_two_terms_are_exact(trial):
    x = trial.tensor((37, 2), among=ODD)
    x[0] = -0.0
    trial.same_bits(lambda x: (x.sum(1), x.mean(1), x.prod(1), x[:, :1].sum(1)), x)


def test_spreads(trial):
    def fn(x, dims):
        return x.var(dims, correction=0), *torch.std_mean(x, dims, correction=0.5, keepdim=True)

    for _ in range(12):
        x = trial.tensor(trial.shape(), trial.choice(REALS), among=[math.nan] * trial.flag())
        trial.close(fn, x, trial.dims(x))
    trial.close(lambda x: (x.std(), x.var(1)), torch.randn(9, 100) + 1e6)
    trial.close(torch.std, torch.randn(100) * 1e30)


def test_other_reductions(trial):
    def fn(x, y):
        norms = [torch.linalg.vector_norm(x, order, 1) for order in (1, math.inf, -math.inf)]
        return *norms, *torch._foreach_norm([x, y]), x.prod(1), x.trace(), *x.aminmax(dim=0), x.sum(dtype=torch.float64)

    trial.close(fn, trial.tensor((9, 9)), torch.tensor([1e30]))


def test_an_empty_sum(trial):
    trial.close(lambda x: (x.sum(0), x.sum(1), x.mean(), x.prod(0)), torch.empty(0, 9))


@pytest.mark.parametrize("threads", [1, 2])
def test_long_sums_are_as_exact_as_eagers(threads):
    torch.set_num_threads(threads)
    x = torch.full((1 << 20, 2), 0.1)
    results, program = run_natively(lambda x: (x.sum(), x.sum(0), x[:, 0].sum(), x.view(-1, 64)[:, :40].sum()), x)
    assert not program.dispatched
    for result, count in zip(results, (2 << 20, 1 << 20, 1 << 20, 40 << 15), strict=True):
        assert (result.double() / count / x[0, 0] - 1).abs().max() < 1e-6


def test_two_threads(trial):
    torch.set_num_threads(2)
    for shape in ((301, 307), (5, 131, 129), (40001, 2)):
        trial.close(lambda x: (x.sum(0), x.mean(1), x.amax(-1), x.sum(), x.argmax(1), x.var(0)), trial.tensor(shape))


def test_ranks_are_eagers_even_on_ties(trial):
    def fn(x, dim, count, descending):
        return *x.topk(count, dim, descending), *x.sort(dim, descending), *x.sort(stable=True, dim=dim)

    for _ in range(12):
        shape = [min(size, 16) for size in trial.shape(most=500)]
        x = trial.tensor(shape, trial.choice((*FLOATS, torch.int64)), among=ODD * trial.flag(), ties=trial.flag())
        dim = trial.dim(x)
        trial.same_bits(fn, x, dim, trial.randint(1, x.shape[dim]), trial.flag())
