"""The torch.compile backends run recurrent layers as programs, and `explain` names what Dynamo leaves to eager."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import fastexec
from fastexec.api.graphs import GRAPHS


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    gc.collect()


class Tagger(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.layer, self.head = kind(3, 4, batch_first=True, **options), nn.Linear(4, 2)

    def forward(self, x, lengths=None):
        if lengths is None:
            return self.head(self.layer(x)[0].tanh())
        packed = pack_padded_sequence(x * 2, lengths, batch_first=True)
        return self.head(pad_packed_sequence(self.layer(packed)[0], batch_first=True)[0])


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its layers do not become programs for varying sizes")
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
@torch.no_grad()
def test_a_model_is_one_program_for_each_kind_of_input(kind):
    model = Tagger(kind)
    compiled = torch.compile(model, backend="fastexec_compile", fullgraph=True, options={"strict": True})
    for shape in ((2, 3), (3, 3), (4, 3), (2, 3)):
        x = torch.randn(*shape, 3)
        assert_close(compiled(x), model(x))
    model.layer.weight_hh_l0 = nn.Parameter(model.layer.weight_hh_l0 * 2)
    assert_close(compiled(x), model(x))
    report = fastexec.explain(compiled)
    assert "calls: 5 natively, 0 by torch.compile, 0 lean" in report and "What to change" not in report


@torch.no_grad()
def test_a_length_that_dynamo_has_fixed_is_unrolled_under_dynamic():
    model, x = Tagger(nn.GRU), torch.randn(3, 2, 3)
    compiled = torch.compile(model, backend="fastexec_compile", dynamic=True)
    assert_close(compiled(x), model(x))
    report = fastexec.explain(compiled)
    assert "calls: 1 natively" in report and "What to change" not in report


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(("backend", "tolerance"), [("fastexec", 0), ("fastexec_compile", 1e-5)])
def test_training_with_dropout_has_eagers_gradients(kind, backend, tolerance):
    model, x, results = Tagger(kind, num_layers=2, dropout=0.5), torch.randn(2, 2, 3), []
    twin = copy.deepcopy(model)
    for route in (twin, torch.compile(model, backend=backend, fullgraph=True)):
        torch.manual_seed(0)
        output = route(x)
        output.square().sum().backward()
        results.append((output, [each.grad for each in route.parameters()], torch.rand(1)))
    assert_close(*results, rtol=tolerance, atol=tolerance)


@torch.no_grad()
def test_explain_names_where_dynamo_leaves_a_packed_sequence_to_eager():
    model, x = Tagger(nn.GRU), torch.randn(2, 3, 3)
    compiled = torch.compile(model, backend="fastexec_compile")
    for lengths in ([3, 2], [3, 1]):
        assert_close(compiled(x, lengths), model(x, lengths))
    report = fastexec.explain(compiled, source=True)
    assert "what it leaves to eager is not counted" in report and f"at {__file__}:" in report


@torch.no_grad()
def test_dynamo_stops_unrolling_a_layer_whose_length_keeps_changing():
    model = Tagger(nn.GRU)
    compiled = torch.compile(model, backend="fastexec_compile")
    with pytest.warns(fastexec.SlowPathWarning, match="leaves its recurrent layers to eager") as caught:
        for length in (2, 3, 4, 5, 6, 7, 2):
            x = torch.randn(2, length, 3)
            assert_close(compiled(x), model(x))
    assert [each.category for each in caught].count(fastexec.SlowPathWarning) == 1
    assert len([graph for graph in GRAPHS.values() if graph.fixed_lengths]) == 3
    assert "use fastexec.jit" in fastexec.explain(compiled)


def test_other_backends_keep_dynamos_own_setting():
    layer, x = nn.GRU(3, 4), torch.ones(2, 3)
    torch.compile(lambda: layer(x), backend="fastexec", fullgraph=True)()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="GRU"):
        torch.compile(lambda: layer(x), backend="eager", fullgraph=True)()


@torch.no_grad()
def test_the_last_states_keep_their_shape_when_the_batch_varies():
    layer = nn.LSTM(3, 5, 2)
    jitted = fastexec.jit(layer, compile=True)
    for batch in (1, 3, 4, 5):
        x = torch.randn(4, batch, 3)
        assert_close(jitted(x), layer(x))
