"""torch.utils.checkpoint inside a jitted function."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import fastexec
from tests.training_harness import natively, right

import thunder

both_forms = pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
both_places = pytest.mark.parametrize("inside", [False, True], ids=["linked", "inside the step"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 4))

    def forward(self, x, scale):
        return x + self.layers(x) * scale, None


def training(forward, weights, inside, jit, lengths=(5, 5, 5), **options):
    def step(x):
        forward(x).square().sum().backward()

    run = jit(step, **options) if inside else step
    forward = forward if inside else jit(forward, **options)
    for length in lengths:
        yield run(torch.randn(2, length, 4)), [each.grad for each in weights], torch.rand(1)


@both_forms
@both_places
def test_blocks_with_dropout(reentrant, inside):
    def story(jit):
        model = nn.ModuleList([nn.Linear(4, 4), Block(), Block()])

        def forward(x):
            hidden = first = model[0](x)
            for block in model[1:]:
                hidden, _ = checkpoint(block, hidden, 0.5, use_reentrant=reentrant)
            return hidden + first

        yield from training(forward, list(model.parameters()), inside, jit, strict=True)

    natively(story)()


@both_places
def test_nested_checkpoints_with_sizes_that_vary(inside):
    def story(jit):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 4))

        def outer(x, *, name):
            return {name: checkpoint_sequential(model, 2, x, use_reentrant=False).sin() / x.size(1)}

        def forward(x):
            return checkpoint(outer, x, name="result", use_reentrant=False)["result"]

        def noting(function, **options):
            made.append(jit(function, **options))
            return made[-1]

        made = []
        yield from training(forward, list(model.parameters()), inside, noting, range(3, 10), strict=True)
        assert not hasattr(made[0], "_lc_cd") or thunder.cache_misses(made[0]) <= 5

    natively(story)()


@both_forms
def test_only_the_arguments_are_saved(jit, reentrant):
    def block(x):
        return x.sin().exp().tanh()

    jitted = jit(lambda x: checkpoint(block, x, use_reentrant=reentrant), strict=True)
    x = torch.randn(6, requires_grad=True)
    result = jitted(x)
    assert [each.data_ptr() for each in result.grad_fn.saved_tensors] == [x.data_ptr()]
    for _ in range(2):
        slopes = [torch.autograd.grad(each.sum(), x, create_graph=True)[0] for each in (result, block(x))]
        torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x, retain_graph=True) for each in slopes))


def test_a_whole_step_computes_the_function_again():
    def step(x):
        checkpoint(lambda x: torch.lgamma(x).exp() * x, x, use_reentrant=False).sum().backward()

    jitted = fastexec.jit(step, strict=True)
    jitted(torch.rand(6, requires_grad=True))
    assert fastexec.explain(jitted, source=True).count("aten.lgamma") == 2


@both_places
@pytest.mark.parametrize("kind", ["running statistics", "Python state", "new draws", "autocast", "no gradient"])
def test_functions_that_a_second_run_shows(inside, kind):
    def story(jit):
        first, norm, calls = nn.Linear(4, 4), nn.BatchNorm1d(5), []
        function = {
            "running statistics": lambda x: norm(x).tanh().sin().cos(),  # enough work to trace a host call
            "Python state": lambda x: calls.append(1) or x.tanh(),
            "new draws": lambda x: torch.dropout(x, 0.5, True).tanh(),
            "autocast": torch.autocast("cpu")(lambda x: first(x).tanh()),
            "no gradient": lambda x: x.detach().tanh(),
        }[kind]

        def forward(x):
            return checkpoint(function, first(x), use_reentrant=False, preserve_rng_state=False) + first.bias

        for results in training(forward, list(first.parameters()), inside, jit):
            yield results, list(norm.buffers()), calls

    right(story)()


@both_places
@pytest.mark.parametrize("kind", ["an unused result", "a hook on a shared weight"])
def test_where_the_reentrant_forms_own_backward_pass_shows(inside, kind):
    def story(jit):
        first, second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(x):
            if kind == "an unused result":
                return checkpoint(lambda x: (x.cos(), second(x)), first(x), use_reentrant=True)[0]
            return checkpoint(second, second(first(x)), use_reentrant=True)

        if kind != "an unused result":
            second.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        yield from training(forward, [first.weight, second.weight], inside, jit)

    right(story)()
