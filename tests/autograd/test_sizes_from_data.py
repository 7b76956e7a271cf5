"""Sizes that depend on data, inside programs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastexec
from tests.python_harness import outcome
from tests.training_harness import compare, natively, right

import thunder

#: With these thresholds, a mask over ranks() selects several elements, none, one and all.
THRESHOLDS = (7, 3, 11, 10, -1, 9, 3)


def ranks():
    return torch.randperm(12).float().view(4, 3)


FUNCTIONS = {
    "mask": lambda x, mask: x[mask].sqrt() * 2,
    "rows": lambda x, mask: (x[mask.any(1)] @ x.T).softmax(1).sum(0),
    "columns": lambda x, mask: x[:, mask.any(0)].cumsum(1),
    "one mask twice": lambda x, mask: (x[mask] - x.sin()[mask]).square().sum(),
    "all pairs": lambda x, mask: x[mask][:, None] - x[mask],
    "equal masks": lambda x, mask: x[mask] * x.cos()[mask.clone()],
    "two masks": lambda x, mask: torch.cat([x[mask], x[~mask].neg()]),
    "mask of a selection": lambda x, mask: (chosen := x[mask] + 1)[chosen % 2 == 0] * 3,
    "nonzero": lambda x, mask: x[(found := mask.nonzero())[:, 0]].sum(1) + found[:, 1],
    "where": lambda x, mask: x[torch.where(mask)] + 1,
    "masked_select": lambda x, mask: x.masked_select(mask[0]) + 1,
    "unique": lambda x, mask: [each + 1 for each in (x * mask).unique(return_inverse=True, return_counts=True)],
    "repeat_interleave": lambda x, mask: x.repeat_interleave(mask.sum(1), 0).sum(0),
    "update": lambda x, mask: x.index_put([mask], x[mask] * 2),
    "its length": lambda x, mask: ((chosen := x[mask]) * torch.arange(len(chosen))).sum() / (chosen.size(0) + 1),
    "its shape": lambda x, mask: (x.new_ones((rows := x[mask.any(1)]).shape) + rows, rows.shape, rows.numel()),
    "draws": lambda x, mask: torch.rand(2).sum() + torch.rand_like(x[mask]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_trace_serves_all_data(name):
    if torch.__version__ < "2.10" and name in ("columns", "draws"):
        pytest.skip("its fake kernel needs the very size")

    def story(jit):
        jitted = jit(FUNCTIONS[name], strict=True)
        for threshold in THRESHOLDS:
            yield jitted(x := ranks(), x > threshold)
        assert jitted is FUNCTIONS[name] or thunder.cache_misses(jitted) == 1

    natively(story)()


@pytest.mark.skipif(torch.__version__ < "2.10", reason="cross_entropy needs the very size")
@pytest.mark.parametrize("lengths", [(12,) * 7, range(12, 19)], ids=["fixed", "varying"])
def test_a_whole_step_on_the_rows_of_a_mask(lengths):
    def story(jit):
        trunk, head = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()), nn.Linear(4, 2)
        weights = [*trunk.parameters(), *head.parameters()]
        optimizer = torch.optim.SGD(weights, 0.1)

        def step(x, labels, mask):
            optimizer.zero_grad()
            hidden = trunk(x).tanh()
            (loss := F.cross_entropy(head(hidden[mask]), labels[mask]) + hidden[hidden > 0].mean()).backward()
            optimizer.step()
            return loss.detach().nan_to_num()

        jitted = jit(step, strict=True)
        for length, threshold in zip(lengths, THRESHOLDS, strict=True):
            mask = torch.randperm(length) > threshold + length - 12
            yield jitted(torch.randn(length, 3), torch.randint(2, (length,)), mask), weights, list(trunk.buffers())

    natively(story)()


@pytest.mark.filterwarnings("ignore:fastexec runs some calls")
@pytest.mark.parametrize(
    "then",
    [
        lambda x, mask: x[mask] + x[x > 10],
        lambda x, mask: x[mask] + x[:, 0],
        lambda x, mask: x[mask].max(),
        lambda x, mask: (found := mask.flatten().nonzero().squeeze()) * 2 + found.dim(),
        lambda x, mask: x[mask].expand(2, -1).clone()[:, 1] + x[mask][-1],
        lambda x, mask: x[mask].view(-1, 2) * 2,
        lambda x, mask: x[mask][:3] * 2,
        lambda x, mask: x[mask].sum() * 2 if x[mask].sum() > 30 else x,
        lambda x, mask: x[mask] * sum(range(len(x[mask]))),
        lambda x, mask: x.T[None][:, mask.T] * 2,
    ],
)
def test_earlier_writes_and_draws_happen_once(then):
    def function(x, mask, total):
        total.add_(torch.rand(2))
        return then(x, mask)

    def story(jit):
        jitted, total = jit(function), torch.zeros(2)
        for threshold in THRESHOLDS:
            yield outcome(jitted, x := ranks(), x > threshold, total), total, total._version

    right(story)()


def test_a_branch_on_the_size_has_one_path_for_each_outcome():
    def largest(x, mask):
        return chosen.max() / len(chosen) if len(chosen := x[mask]) > 0 else x.sum()

    def story(jit):
        jitted = jit(largest, strict=True)
        for threshold in THRESHOLDS:
            yield jitted(x := ranks(), x > threshold)
        assert jitted is largest or thunder.cache_misses(jitted) == 2

    natively(story)()


def test_unique_counts_nan_and_zeros_as_torch_does():
    def story(jit):
        x = torch.tensor([0.0, -0.0, torch.nan, 1, torch.nan, 1])
        yield jit(lambda x: x.unique().nan_to_num(7), strict=True)(x)

    compare(story)


def test_a_large_write_is_not_copied(jit):
    jitted = jit(lambda table, x: (table.add_(1), x[x > 0] * 2)[1], strict=True)
    assert jitted(torch.zeros(2**15), torch.tensor([1.0, -1, 2])).tolist() == [2, 4]
    assert "table" not in fastexec.explain(jitted, source=True).partition("_phase1")[2]
