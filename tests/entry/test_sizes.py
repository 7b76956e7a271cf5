"""One entry for all sizes that the code does not branch on."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import fastexec

import thunder

SIZES = (2, 3, 4, 5, 6, 9, 17, 8, 33)


def attention(x):
    batch, length, width = x.shape
    heads = x.view(batch, length, 2, width // 2).transpose(1, 2)
    scores = heads @ heads.mT / math.sqrt(heads.size(-1)) + torch.full((length, length), -1e9).triu(1)
    return (scores.softmax(-1) @ heads).transpose(1, 2).reshape(batch, length, -1)


def unpacked(x):
    *leading, last = x.shape
    return x.reshape(*leading, 2, last // 2).sum(-1).view((*x.shape[:-1], -1)), x.new_zeros(x.shape[:2] + (1,))  # noqa: RUF005


def assigning(x):
    y = x.clone()
    y[:, 1:] += x[:, :-1]
    y[:, -1] = 0
    last = x.size(1) - 1
    y[:, last - 1] = 1
    y[None, len(x) - 1, ..., last, :2] += x[torch.arange(-1, 1), last, 0]
    return y


FUNCTIONS = {
    "elementwise": lambda x: x.sin() * 2 + 1,
    "attention": attention,
    "unpacked": unpacked,
    "assigning": assigning,
    "mean": lambda x: x.sum(1) / x.size(1) + x.mean(1) * x.numel(),
    "root": lambda x: x * x.shape[1] ** -0.5 / math.sqrt(len(x)) + torch.tensor([x.size(1)]),
    "resampled": lambda x: functional.interpolate(functional.max_pool1d(x.mT, 2), scale_factor=2, mode="linear"),
    "positions": lambda x: x + torch.arange(x.shape[1])[:, None],
    "halves": lambda x: torch.cat([x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1),
    "sizes as results": lambda x: (x + 1, x.shape, x.shape[1:], len(x) * 2, [x.size(1)], x.stride()),
    "assertions": lambda x: x + 1 if x.shape == (x + 1).shape and x.size(1) <= 64 and x.ndim == 3 else None,
    "views": lambda x: (x.flatten(0, 1), x[:, -1], x.expand(2, *x.shape)),
    "functional": lambda x: functional.layer_norm(x, x.shape[-1:]).repeat(1, x.size(0), 1),
    "a branch on data": lambda x: x * x.size(1) if x.abs().sum() > 0 else x,
}


def compare(jitted, function, calls, exact):
    for call in calls:
        got, expected = jitted(*call), function(*call)
        assert_close(got, expected, **({"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 1e-4}))


@pytest.mark.parametrize(("name", "compile"), [*zip(FUNCTIONS, itertools.cycle((False, True))), ("attention", False)])
def test_sizes_stop_causing_traces(name, compile):
    if name == "attention" and torch.__version__ < "2.10":
        pytest.skip("its batched matmul takes no symbols")
    jitted = fastexec.jit(FUNCTIONS[name], compile, strict=True)
    compare(jitted, FUNCTIONS[name], [(torch.randn(size + 1, 2 * size, 4),) for size in SIZES[:-1]], not compile)
    assert thunder.cache_misses(jitted) == 2, thunder.compile_stats(jitted).miss_reasons[-1]
    odd = torch.randn(1, 5, 4), torch.randn(3, 70, 4), torch.randn(7, 4, 4).transpose(0, 1).contiguous()
    if name != "assertions":
        compare(jitted, FUNCTIONS[name], [(each,) for each in odd], not compile)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if len(x) > 7 else x + 1,
        lambda x: x * 2 if len(x) % 2 else x + 1,
        lambda x: x * sum(range(len(x))),
        lambda x: torch.stack([row * at for at, row in enumerate(x)]),
        lambda x: x * {2: 1.0, 6: 2.0}.get(len(x), 3.0),
        lambda x: x * len(str(x.shape)) + len(f"{len(x)}"),
        lambda x: x * (x.shape in [torch.Size([6, 2]), (9, 2)]) + x.shape.numel() + math.prod(x.shape),
        lambda x: x[:7].squeeze().t().contiguous() + 1,
        lambda x: functional.pad(x, (0, 0, 1, len(x))),
        lambda x: [each + 1 for each in x.split(4)],
    ],
)
def test_code_that_depends_on_a_size(function):
    jitted = fastexec.jit(function, strict=True)
    compare(jitted, function, [(torch.randn(size, 2),) for size in (*SIZES[:-1], 1, 6, 7, 10)], exact=True)


def test_a_wrong_size_raises_eagers_error_and_costs_nothing(jit):
    jitted = jit(lambda x, y: x + y, strict=True)
    for size in SIZES:
        with pytest.raises(RuntimeError, match="must match the size"):
            jitted(torch.ones(size), torch.ones(size + 1))
        assert jitted(torch.ones(size), torch.ones(size)).tolist() == [2] * size
    assert thunder.cache_hits(jitted) == len(SIZES) - 2


def test_a_slice_of_a_buffer_and_a_cache_that_grows(jit):
    class Decoder(nn.Module):
        cache = torch.zeros(2, 1)

        def forward(self, x):
            self.cache = torch.cat([self.cache, x.mean(1, keepdim=True)], 1)
            return self.cache.sum(1)

    jitted, twin = jit(Decoder(), strict=True), Decoder()
    compare(jitted, twin, [(torch.randn(2, size + 5)[:, :size],) for size in SIZES], exact=False)
    assert thunder.cache_misses(jitted) <= 5


def test_sizes_that_come_often_get_entries_of_their_own(jit):
    scale = [2]
    jitted, tensors = jit(lambda x: x * scale[0] + len(x), strict=True), [torch.randn(size) for size in SIZES]
    for x in tensors * 400:
        assert torch.equal(jitted(x), x * 2 + len(x))
    entries = thunder.compile_stats(jitted).jitted().table.entries
    before = entries[1].native_guards.checks
    assert [len(jitted(x)) for x in tensors] == list(SIZES)
    assert (thunder.cache_misses(jitted), len(entries), entries[1].native_guards.checks) == (2, len(SIZES) + 1, before)
    scale[0] = 3
    assert torch.equal(jitted(x), x * 3 + len(x))


@pytest.mark.parametrize(
    "block", [lambda: torch.device("cpu"), torch.profiler.profile, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.filterwarnings("ignore:fastexec runs some calls")
def test_sizes_vary_inside_a_block(block):
    def function(x, y):
        return x.add_(1) @ y.t() + len(x)

    jitted = fastexec.jit(function, strict=True)
    with block():
        for size in SIZES[:6]:
            memory, twin = torch.ones(size + 1, 2), torch.ones(size + 1, 2)
            assert torch.equal(jitted(memory[1:], memory[:-1]), function(twin[1:], twin[:-1]))


@pytest.mark.parametrize(
    ("make", "shape", "compile"),
    [
        (lambda: nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True), lambda size: (size, size + 3, 2), False),
        (lambda: nn.GRU(2, 3), lambda size: (size, 2), True),
        (lambda: nn.GRU(2, 3), lambda size: (2, size, 2), True),
        (lambda: nn.LSTMCell(2, 3), lambda size: (size, 2), False),
    ],
)
@torch.no_grad()
def test_recurrent_layers(make, shape, compile):
    jitted = fastexec.jit(layer := make(), compile, strict=True)
    compare(jitted, layer, [(torch.randn(shape(size)),) for size in SIZES], exact=not compile)
    assert thunder.cache_misses(jitted) == 2


@pytest.mark.parametrize("compile", [False, True])
def test_a_whole_training_step_serves_all_sizes(compile):
    def step(layer, x):
        loss = functional.cross_entropy(functional.dropout(layer(x)).mean(1), x[:, 0].argmax(1))
        layer.zero_grad()
        loss.backward()
        return loss, layer.weight.grad, layer.bias.grad

    def seeded(function, layer):
        return lambda x: torch.manual_seed(len(x)) and function(layer, x)

    jitted, layer = fastexec.jit(step, compile, strict=True), nn.Linear(2, 2)
    twin = copy.deepcopy(layer)
    calls = [(torch.randn(size, size + 3, 2),) for size in SIZES]
    compare(seeded(jitted, layer), seeded(step, twin), calls, exact=not compile)
    assert thunder.cache_misses(jitted) == 2
    assert f"calls: {len(SIZES)} natively" in fastexec.explain(jitted)


@pytest.mark.filterwarnings("ignore:The 'symbolic values'")
def test_with_symbolic_values_sizes_vary_at_once(jit):
    def function(x, y):
        return (x @ y).view(x.shape[0], -1) * len(x)

    jitted = jit(function, strict=True, cache="symbolic values")
    compare(jitted, function, [(torch.randn(size, size + 1), torch.randn(size + 1, 3)) for size in SIZES], exact=False)
    assert thunder.cache_misses(jitted) == 1


def test_dynamic_makes_sizes_and_numbers_inputs_from_the_first_call(jit):
    layer = torch.nn.Linear(4, 3)

    def forward(x, scale):
        return layer(x).tanh() * scale

    jitted = jit(forward, dynamic=True, strict=True)
    for rows in (2, 5, 9):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(jitted(x, rows / 2), forward(x, rows / 2))
    assert thunder.cache_misses(jitted) == 1 and "calls: 3 natively" in fastexec.explain(jitted)


def test_a_cache_varies_at_once_with_the_prompt_that_filled_it(jit):
    def step(tokens, cache):
        keys = tokens * 2
        cache["keys"] = torch.cat([cache["keys"], keys]) if cache else keys
        return cache["keys"].sum()

    jitted, caches = jit(step, strict=True), ({}, {})
    for tokens in map(torch.randn, (5, 1, 1, 1, 1)):
        assert_close(jitted(tokens, caches[0]), step(tokens, caches[1]))
    assert thunder.cache_misses(jitted) == 2
