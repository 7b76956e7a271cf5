import pytest
import torch
import torch.nn.functional as F

from tests.kernels.trials import MOVED, with_gradients


def test_cat(trial):
    for _ in range(24):
        shape, dtype = trial.shape(most=500), trial.choice(MOVED)
        dim = trial.randrange(len(shape))
        lengths = [1, *trial.choices((0, 1, 2, 3, 5, 17, 40), k=trial.randrange(4))]
        pieces = [trial.tensor([*shape[:dim], each, *shape[dim + 1 :]], dtype) for each in lengths]
        trial.same_bits(torch.cat, pieces, dim)


def test_cat_promotes_and_skips_empty_vectors(trial):
    trial.same_bits(torch.cat, [torch.empty(0), torch.randn(2, 3), torch.ones(2, 1, dtype=torch.int64)], 1)


def test_stack(trial):
    for count in (1, 2, 3, 9, 40):
        shape, dtype = trial.shape(0, 1, 2, most=100), trial.choice(MOVED)
        trial.same_bits(torch.stack, [trial.tensor(shape, dtype) for _ in range(count)], trial.randint(-1, len(shape)))


def test_rearrangements(trial):
    def fn(x, dims, shifts, repeats):
        return x.flip(dims), x.roll(shifts, dims), x.roll(shifts[0]), x.repeat(repeats), F.pad(x, (2, -1), value=1)

    for _ in range(10):
        x = trial.tensor([*trial.shape(0, 1, 2, most=100), trial.randint(2, 20)], trial.choice(MOVED))
        dims = trial.dims(x)
        trial.same_bits(fn, x, dims, [trial.randint(-9, 9) for _ in dims], trial.choices((1, 2, 3), k=x.ndim + 1))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[-2, :, 1],
        lambda x: x[1:, -4:100:2],
        lambda x: x.diagonal(1, 0, 2),
        lambda x: x.diagonal(-2),
        lambda x: x.diag_embed(1, 0, 2),
        lambda x: x.select_scatter(x[0], 0, 2).slice_scatter(x[:, :2], 1, 1, 4, 2),
    ],
)
def test_gradients_of_views(trial, view):
    trial.same_bits(with_gradients(lambda x: view(x).clone()), torch.randn(4, 5, 6, requires_grad=True))


def test_two_threads(trial):
    torch.set_num_threads(2)
    x = torch.randn(301, 307)
    trial.same_bits(lambda x: (torch.cat([x, x[1:]]), torch.cat([x, x[:, 5:]], 1), torch.stack([x, x]).flip(1)), x)
