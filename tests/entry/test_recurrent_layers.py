"""A recurrent layer takes any length from one trace, with gradients too."""

import pytest
import torch
from torch import nn

import fastexec
from fastexec.entry.repeat import front
from tests.entry.harness import compare, repeated, traces_of
from tests.step_harness import BOTH, raised

LENGTHS = (2, 3, 12, 7, 5, 9, 20, 4, 6, 8)
LAYERS = {
    "lstm": lambda: nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True, dropout=0.3).double(),
    "fused": lambda: nn.LSTM(2, 3, 2, batch_first=True, dropout=0.3),
    "gru": lambda: nn.GRU(2, 3, 2, dropout=0.3).double(),
    "relu": lambda: nn.RNN(2, 3, nonlinearity="relu", bias=False, bidirectional=True).double(),
    "tanh": lambda: nn.RNN(2, 3, batch_first=True).double(),
    "projection": lambda: nn.LSTM(2, 4, proj_size=3).double(),
}


@pytest.fixture(autouse=True)
def early_repeats(monkeypatch):
    monkeypatch.setattr(front, "TRIPS_BEFORE_REPEAT", 4)
    monkeypatch.setattr(front, "_PATHS_TO_PAY", 0)  # or a Repeat is laid aside on a busy machine


def sequence_for(layer, length):
    sizes = (2, length) if layer.batch_first else (length, 2)
    return torch.randn(*sizes, 2, dtype=layer.weight_ih_l0.dtype, requires_grad=True)


@pytest.mark.parametrize(("kind", "compile"), [*((each, True) for each in LAYERS), ("fused", False)])
def test_backward_outside(kind, compile):
    counts = []

    def story(jit):
        layer = LAYERS[kind]()

        @jit
        def encode(x):
            output, state = layer(x * 2)
            return output.sin(), state

        for length in LENGTHS:
            output, state = encode(x := sequence_for(layer, length))
            loss = output.square().mean() + sum(each.mean() for each in state)
            yield output, output.stride(), state, torch.autograd.grad(loss, [x, *layer.parameters()])
            counts.append(traces_of(encode) if hasattr(encode, "__wrapped__") else None)

    (jitted,) = compare(story, compile, most_traces=12)
    assert counts[-5] == counts[-1]
    assert (repeated(jitted) > 30) == (compile and kind not in ("fused", "projection")), fastexec.explain(jitted)


@BOTH
def test_a_whole_training_step(compile):
    counts = []

    def story(jit):
        layer, head = nn.GRU(2, 3).double(), nn.Linear(3, 2).double()
        optimizer = torch.optim.SGD([*layer.parameters(), *head.parameters()], lr=0.1)

        @jit
        def step(x):
            loss = (head(layer(x)[0]) - x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.item()

        for length in LENGTHS:
            yield step(sequence_for(layer, length).detach()), layer.weight_hh_l0
            counts.append(traces_of(step) if hasattr(step, "__wrapped__") else None)

    compare(story, compile, most_traces=14)
    assert counts[-5] == counts[-1]


def test_a_long_sequence_a_branch_behind_it_and_a_wrong_call():
    def story(jit):
        layer = nn.GRU(2, 3).double()

        @jit
        def encode(x):
            last = layer(x)[1]
            return last if last.sum() > 0 else -last

        with torch.no_grad():
            yield from (encode(sequence_for(layer, length)) for length in (300, 300, 200, 1, 250))
            yield raised(encode, sequence_for(layer, 0))

    assert repeated(*compare(story, compile=True, most_traces=14)) > 500


def test_strict_mode_takes_any_length_too():
    layer = nn.GRU(2, 3)
    jitted = fastexec.jit(lambda x: layer(x)[0].sin(), compile=True, strict=True)
    for length in LENGTHS:
        x = sequence_for(layer, length)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (jitted(x), layer(x)[0].sin())))
    assert traces_of(jitted) == 2
