"""A backward pass leaves alone all that lies only behind the results that it does not start from."""

import pytest
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fastexec
from fastexec.graph.differentiation import history, leaves_behind
from tests.training_harness import natively, right


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True))
        self.mean, self.spread, self.value = nn.Linear(4, 2), nn.Linear(4, 2), nn.Linear(4, 1)

    def forward(self, x):
        hidden = self.trunk(x)
        return self.mean(hidden).tanh(), self.spread(hidden).exp(), self.value(hidden)


class EarlyExits(nn.Module):
    """It has more forks than get a stage."""

    def __init__(self):
        super().__init__()
        self.layers, self.exits = (nn.ModuleList(nn.Linear(3, 3) for _ in range(7)) for _ in range(2))

    def forward(self, x):
        outputs = []
        for layer, head in zip(self.layers, self.exits, strict=True):
            x = layer(x).tanh()
            outputs.append(head(x))
        return outputs


class Attending(nn.Module):
    """Its heads fork inside one call of torch."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(3, 1)

    def forward(self, x):
        return self.attention(x, x, x)


def each_head_alone(make):
    def story(jit):
        model, seen = make(), []
        for name, weight in model.named_parameters():
            weight.register_hook(lambda grad, name=name: seen.append((name, grad is None)))
        jitted, x = jit(model), torch.randn(2, 3)
        for used in ([0], [-1], [0, -1]):
            model.zero_grad()
            seen.clear()
            outputs = jitted(x)
            sum(outputs[at].square().sum() for at in used).backward()
            yield sorted(seen), [each.grad for each in model.parameters()]
        yield [len(leaves_behind([each])) for each in jitted(x)]

    return story


test_heads_on_a_trunk = natively(each_head_alone(ActorCritic))
test_many_heads = right(each_head_alone(EarlyExits))
test_heads_inside_one_call = right(each_head_alone(Attending))


@natively
def test_all_heads_together(jit):
    model = ActorCritic()
    sum(each.square().sum() for each in jit(model)(torch.randn(64, 3))).backward()
    yield [each.grad for each in model.parameters()]


def test_the_trunk_has_one_node(jit):
    outputs = jit(ActorCritic())(torch.randn(2, 3))
    assert sum("Fastexec" in node.name() for node in history(each.grad_fn for each in outputs)) == 4


@natively
def test_each_head_is_stepped_before_the_next_backward_pass(jit):
    model = ActorCritic()
    outputs = jit(model)(torch.randn(2, 3))
    for output, head in zip(outputs, (model.mean, model.spread, model.value), strict=True):
        output.sum().backward(retain_graph=True)
        torch.optim.AdamW(head.parameters(), lr=0.1).step()
    yield list(model.parameters()), model.trunk[0].weight.grad


@natively
def test_the_graph_behind_an_unused_input_is_not_run(jit):
    x, scale = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    computed = scale.exp()
    first, _ = jit(lambda x, scale: (lambda hidden: (hidden * 2, hidden * scale))(x.sin()))(x, computed)
    first.sum().backward()
    yield x.grad, scale.grad
    computed.sum().backward()  # its graph was not freed
    yield scale.grad


checks_versions_singly = pytest.mark.skipif(torch.__version__ < "2.10", reason="it unpacks all saved tensors at once")


@checks_versions_singly
@natively
def test_an_unused_result_of_the_same_weights_may_be_overwritten(jit):
    x = torch.randn(3, requires_grad=True)
    first, second = jit(lambda x: (lambda hidden: (hidden.tanh(), hidden.exp()))(x.sin()))(x)
    second.detach().zero_()
    yield torch.autograd.grad(first.sum(), x, retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


@checks_versions_singly
@natively
def test_a_layer_below_the_inputs_of_a_backward_pass_may_be_stepped(jit):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(2, 3, requires_grad=True)
    loss = jit(model)(x).sum()
    model[0].weight.detach().mul_(2)
    yield torch.autograd.grad(loss, model[2].weight, retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_result_in_the_middle_does_not_split_the_layers_after_it(jit):
    layers = [nn.Linear(3, 3) for _ in range(3)]

    def function(x):
        hidden = layers[0](x).tanh()
        key = layers[1](hidden)
        return key, layers[2](key.sin()) + hidden

    outputs = jit(function)(torch.randn(2, 3))
    assert sum("Fastexec" in node.name() for node in history(each.grad_fn for each in outputs)) <= 3
    assert [len(leaves_behind([each])) for each in outputs] == [4, 6]


@pytest.mark.parametrize("backend", ["fastexec", "fastexec_compile"])
def test_heads_on_a_backend(backend):
    torch.compiler.reset()
    story = each_head_alone(ActorCritic)
    results = []
    for route in (lambda model: model, lambda model: torch.compile(model, backend=backend)):
        torch.manual_seed(0)
        results.append(list(story(route)))
    for expected, actual in zip(results[0][:-1], results[1][:-1], strict=True):
        assert actual[0] == expected[0]
        assert_close(actual[1], expected[1])


def test_data_parallel_finds_the_unused_head(tmp_path):
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = fastexec.jit(ActorCritic(), compile=True)

        def forward(self, x):
            return self.inner(x)[0]

    distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = DistributedDataParallel(Policy(), find_unused_parameters=True)
        for _ in range(2):
            model(torch.randn(2, 3)).sum().backward()
    finally:
        distributed.destroy_process_group()
    assert [each.grad is not None for each in model.parameters()] == [True] * 4 + [False] * 4
