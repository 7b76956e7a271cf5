import pytest
import torch
import torch.nn.functional as F

from tests.kernels.trials import FLOATS, MOVED, with_gradients

ADDED = (*FLOATS, torch.int64)


def test_slices(trial):
    def fn(x, dim, index, source):
        out_of_place = x.index_select(dim, index), x.index_copy(dim, index, source), x.index_fill(dim, index, 1)
        return *out_of_place, x.index_add_(dim, index, source) if x.dtype in ADDED else x.index_copy_(
            dim, index, source
        )

    for _ in range(16):
        x = trial.tensor(trial.shape(most=500), trial.choice((*MOVED, *ADDED)))
        dim = trial.dim(x)
        index = trial.indices(trial.shape(1, most=20), x.shape[dim])
        trial.same_bits(fn, x, dim, index, trial.tensor(x.index_select(dim, index).shape, x.dtype))


def test_elements(trial):
    def fn(x, dim, index, source):
        out_of_place = x.gather(dim, index), x.scatter(dim, index, source), x.scatter(dim, index, 1)
        return *out_of_place, x.scatter_add_(dim, index, source) if x.dtype in ADDED else x.scatter_(dim, index, source)

    for _ in range(16):
        x = trial.tensor(trial.shape(most=500), trial.choice((*MOVED, *ADDED)))
        dim, shape = trial.dim(x), [trial.randint(1, size) for size in x.shape]
        shape[dim] = trial.randint(1, 9)
        source = trial.tensor([size + trial.flag() for size in shape], x.dtype)
        trial.same_bits(fn, x, dim, trial.indices(shape, x.shape[dim]), source)


def test_subscripts(trial):
    def fn(x, indices, values, adds):
        return torch.ops.aten.index(x, indices), torch.ops.aten.index_put_(x, indices, values, adds)

    for _ in range(24):
        x, shape = trial.tensor(trial.shape(most=300), trial.choice(ADDED)), trial.shape(0, 1, 1, 2, most=9)
        indices = [None] * x.ndim
        for dim in trial.dims(x):
            sizes = [size if trial.random() < 0.8 else 1 for size in shape]
            indices[dim] = trial.indices(
                sizes, x.shape[dim], True, trial.choice((torch.int64, torch.int32))
            ).contiguous()
        selected = torch.ops.aten.index(x, indices).shape
        values = trial.tensor(selected[trial.randint(0, len(selected)) :], x.dtype).contiguous()
        trial.same_bits(fn, x, indices, values, trial.flag())


def test_a_mask_with_one_value(trial):
    trial.same_bits(
        lambda x, mask, value: x.index_put_([mask], value), torch.randn(9, 3), torch.rand(9) < 0.5, torch.ones(())
    )


@pytest.mark.parametrize("padding", [None, 2])
def test_embedding(trial, padding):
    for width in (1, 3, 40):
        table = trial.tensor((7, width), trial.choice(FLOATS)).requires_grad_()
        trial.same_bits(with_gradients(F.embedding), trial.indices(trial.shape(1, 2, most=99), 7), table, padding)


@pytest.mark.parametrize(
    ("fn", "bad"),
    [
        (lambda x, index: x[index], -5),
        (lambda x, index: x.index_select(0, index), -1),
        (lambda x, index: F.embedding(index, x), 4),
        (lambda x, index: x.gather(1, index[None]), -1),
        (lambda x, index: x.scatter_(1, index[None], 2.0), 4),
        (lambda x, index: x.index_put_([index], x[0].clone()), 4),
        (lambda x, index: x.index_copy_(0, index, x[:3].clone()), -1),
        (lambda x, index: x.index_add_(0, index, x[:3].clone()), -1),
        (lambda x, index: x.index_fill_(0, index, 2.0), -5),
        (lambda x, index: x.index_add_(0, index, x[:3, :1].clone()), 0),
    ],
)
def test_bad_indices_raise_eagers_error(trial, fn, bad):
    trial.same_error(fn, torch.randn(4, 4), torch.tensor([1, bad, 2]))


@pytest.mark.parametrize("bad", [-(2**63), -41, 40, 2**63 - 1])
def test_a_bad_index_among_many(trial, bad):
    index = trial.indices([37], 40, wraps=True)
    index[trial.randrange(37)] = bad
    trial.same_error(lambda x, index: x[index], torch.randn(40), index)
    trial.same_error(lambda x, index: x[index, index], torch.randn(40, 40), index)


def test_two_threads(trial):
    torch.set_num_threads(2)
    trial.same_bits(lambda x, index: x[index], torch.randn(300, 300), trial.indices([301], 300))
