"""A size that is computed from a varying one, such as that of `x[3:]`, can be 0 or 1."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastexec
from tests.sweeps import derived_sizes
from tests.sweeps.observations import Case
from tests.sweeps.routes import BACKENDS, EXECUTORS, sweep

import thunder

WEIGHT = torch.linspace(-1, 1, 36).view(3, 3, 4)


def written_through_a_computed_stride(x):
    y = x.flatten().repeat(2)
    return y.as_strided((2,), (len(x) - 3,)).add_(1)


#: In each, some size is 1 at the length 4 and 0 at the length 3, or at those below 8 and 4.
FUNCTIONS = {
    "max": lambda x: x[3:].max(),
    "min of a quotient": lambda x: x[: len(x) // 4].amin(0),
    "argmax": lambda x: x[3:].argmax(0),
    "any and all": lambda x: ((x[3:] > 0).any(0), (x[3:] > 0).all()),
    "std": lambda x: x[3:].std(0),
    "softmax": lambda x: (x[3:].softmax(0), x[3:].log_softmax(1), x[3:].logsumexp(0)),
    "norm": lambda x: x[3:].norm(torch.inf, 0),
    "after a convolution": lambda x: F.conv1d(x.T[None], WEIGHT).var(2),
    "after pooling": lambda x: F.batch_norm(F.avg_pool1d(x.T[None], 4), None, None, training=True),
    "broadcasting": lambda x: x[3:] + x[:1] * torch.ones(len(x) // 4, 1, 1),
    "broadcast by chance": lambda x: x[3:] + x,
    "cropping": lambda x: (F.pad(x[3:], (0, 0, -1, 2)), x[3:].roll(1, 0)),
    "losses": lambda x: (F.mse_loss(x[3:], x[:-3]), F.cross_entropy(x[3:], x[3:].argmax(1))),
    "factory": lambda x: (torch.ones(len(x) - 3).amax(), torch.arange(len(x) // 4).float().std()),
    "written through an expansion": lambda x: x[:1].clone().expand(len(x) - 3, 3).add_(1),
    "written through a computed stride": written_through_a_computed_stride,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_length_gives_eagers_result_or_error(name):
    """All routes have symbols from their second call on."""
    for lengths, routes in (
        ((9, 10, 11, 12, 4, 3, 2, 13), EXECUTORS + BACKENDS[1:]),
        ((9, 10, 11, 4, 3, 12), EXECUTORS[1:]),
    ):
        first, *later = [(torch.randn(length, 3),) for length in lengths]
        counts, faults = sweep([Case(name, FUNCTIONS[name], first, later_args=tuple(later))], routes)
        assert not faults, "\n".join(faults)
        assert all(found["native"] + found["raises"] + found["dynamo"] == 1 for found in counts.values()), counts


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_short_inputs_cost_a_trace_each_and_leave_the_length_varying(jit):
    def function(x):
        return x[3:].sum(0), x[3:].var(0), x[4:] * 2

    jitted, lengths = jit(function, strict=True), (6, 7, 8, 5, 4, 3, 2, *range(9, 20), 5, 4, 3)
    for x in (torch.randn(length, 3) for length in lengths):
        torch.testing.assert_close(jitted(x), function(x), equal_nan=True)
    assert thunder.cache_misses(jitted) == 6
    assert f"calls: {len(lengths)} natively" in fastexec.explain(jitted)


def test_a_training_step_on_the_shifted_tokens_of_short_sequences(jit):
    def step(model, optimizer, tokens):
        loss = F.cross_entropy(model(tokens[:-2]), tokens[2:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    mine = nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 5))
    theirs, jitted = copy.deepcopy(mine), jit(step, strict=True)
    pairs = [(model, torch.optim.SGD(model.parameters(), lr=0.1)) for model in (mine, theirs)]
    lengths = (5, 6, 7, 8, 9, 3, 2, 10)
    for tokens in (torch.randint(5, (length,)) for length in lengths):
        torch.testing.assert_close(jitted(*pairs[0], tokens), step(*pairs[1], tokens), equal_nan=True)
        torch.testing.assert_close(mine.state_dict(), theirs.state_dict())
    assert f"calls: {len(lengths)} natively" in fastexec.explain(jitted)


@pytest.mark.one_version
def test_a_seeded_share_of_all_operators():
    counts, faults = sweep(derived_sizes.cases(seed=1, share=0.025), ["compile_executor"])
    assert not faults, "\n".join(faults)
    found = counts["compile_executor"]
    assert found["native"] >= 0.7 * (found.total() - found["raises"]) > 0, found
