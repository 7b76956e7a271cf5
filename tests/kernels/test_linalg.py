import math

import pytest
import torch
from torch import linalg

from tests.kernels.trials import FLOATS, with_gradients

orders = pytest.mark.parametrize("n", [1, 2, 5, 9, 32])


def system(trial, n):
    """A well conditioned matrix that needs pivoting, and right sides."""
    batch, dtype = trial.shape(0, 0, 1, 2, most=6), trial.choice(FLOATS)
    a = linalg.qr(torch.randn(*batch, n, n, dtype=dtype)).Q * (torch.rand(n, dtype=dtype) * 0.5 + 0.75)
    return trial.laid_out(a).requires_grad_(), trial.tensor([*batch, n, trial.randint(1, 11)], dtype).requires_grad_()


@orders
def test_lu(trial, n):
    a, b = system(trial, n)
    trial.close(with_gradients(linalg.solve), a, b)
    trial.close(lambda a, b: (linalg.solve(a, b[..., 0]), linalg.inv(a), linalg.det(a), *linalg.slogdet(a)), a, b)
    lu, pivots = linalg.lu_factor(a.detach())
    adjoint = trial.flag()
    trial.close(lambda lu, pivots, b: linalg.lu_solve(lu, pivots, b.mT, left=False, adjoint=adjoint), lu, pivots, b)


@pytest.mark.parametrize("op", [torch.ops.aten._linalg_det, torch.ops.aten._linalg_slogdet])
def test_determinants_save_what_torchs_derivatives_expect(trial, op):
    a = torch.randn(4, 4, dtype=torch.float64)
    trial.close(lambda a: (*op(a), *op(a.mT), *torch.ops.aten._linalg_solve_ex(a, a)), a, slack=100)


@orders
def test_triangles(trial, n):
    a, b = system(trial, n)
    upper, unit = trial.flag(), trial.flag()

    def fn(a, b):
        factor = linalg.cholesky(a, upper=upper)
        left = linalg.solve_triangular(factor, b, upper=upper, unitriangular=unit)
        return factor, left, linalg.solve_triangular(a, b.mT, upper=upper, left=False), b.cholesky_solve(factor, upper)

    trial.close(fn, trial.laid_out(a.detach() @ a.detach().mT), b.detach())


def test_what_is_singular_goes_to_aten(trial):
    singular = torch.tensor([[1.0, 2.0], [2.0, 4.0]])
    trial.same_error(linalg.inv, singular)
    trial.same_error(linalg.solve, singular, torch.ones(2))
    trial.same_error(linalg.cholesky, torch.stack([torch.eye(2), -torch.eye(2)]))
    trial.close(lambda a: (linalg.det(a), *linalg.slogdet(a), linalg.inv_ex(a).info), singular)
    trial.close(linalg.inv, torch.full((2, 2), math.nan))


def test_a_large_matrix_goes_to_aten(trial):
    trial.close(linalg.inv, torch.eye(40) + torch.randn(40, 40) / 100, dispatched=["linalg_inv_ex"])
