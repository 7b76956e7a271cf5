"""Gradient hooks in a backward pass inside the function."""

import pytest
import torch
from torch import nn

import fastexec
from tests.step_harness import native
from tests.training_harness import natively, right, untraceable

import thunder


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def grads_of(model):
    return [each.grad for each in model.parameters()]


@natively
def test_hooks_of_parameters_run_in_eagers_order(jit):
    model, mask, log = network(), torch.rand(4, 3) > 0.5, []
    for name, weight in model.named_parameters():
        weight.register_hook(lambda grad: grad + torch.randn_like(grad))
        weight.register_hook(lambda grad, name=name: log.append((name, grad.norm(), model[2].bias.grad is None)))
    handle = model[0].weight.register_hook(lambda grad: grad * mask)
    step = jit(lambda x: model(x).square().sum().backward(), strict=True)
    for count in range(4):
        yield step(torch.randn(5, 3)), grads_of(model), log
        log.clear()
        if count == 2:
            handle.remove()


@natively
def test_an_optimizer_in_the_backward_pass(jit):
    model = network()
    optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}

    def descend(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(descend)
    step = jit(lambda x: model(x).square().sum().backward(), strict=True)
    for _ in range(3):
        yield step(torch.randn(5, 3)), list(model.parameters()), grads_of(model)


@natively
def test_grad_runs_only_the_hooks_of_its_inputs(jit):
    model, log = network(), []
    for weight in (model[0].weight, model[2].weight):
        weight.register_hook(lambda grad: log.append(len(grad)) or grad.clamp(-0.1, 0.1))
        weight.register_post_accumulate_grad_hook(lambda _: log.append("accumulated"))
    slope = jit(lambda x: torch.autograd.grad(model(x).sum(), [model[0].weight, model[0].bias]), strict=True)
    for _ in range(2):
        yield slope(torch.randn(5, 3)), log, grads_of(model)


def test_hooks_of_intermediate_tensors():
    def story(jit):
        model, seen = network(), {}

        def step(x, strength):
            first = model[0](x)
            hidden = model[1](first)
            early = hidden.sum()
            first.register_hook(lambda grad: seen.update(first=grad.abs().mean(), before=len(seen)))
            hidden.register_hook(lambda grad: -grad * strength * x.mean())
            hidden.register_hook(lambda grad: seen.update(hidden=grad) or grad.clamp(-1, 1))
            hidden.register_hook(torch.zeros_like).remove()
            (loss := model[2](hidden).square().sum() + early).backward()
            return loss

        jitted = jit(step, strict=True)
        for count in range(8):
            seen.clear()
            yield jitted(torch.randn(5, 3), 1 / (count + 2)), grads_of(model), seen
        assert jitted is step or thunder.cache_misses(jitted) <= 6

    natively(story)()


def test_a_hook_that_outlives_the_call_is_registered_by_python():
    def story(jit):
        model, seen = network(), []

        def forward(x):
            hidden = model[0](x).tanh()
            hidden.register_hook(lambda grad: seen.append(grad) or grad * 2)
            return model[2](hidden)

        jitted = jit(forward)
        for _ in range(3):
            yield jitted(torch.randn(5, 3)).square().sum().backward(), grads_of(model), seen

    untraceable(story, "registers a hook")()


def double(weight):
    weight.data.mul_(2)


AWKWARD = {
    "in place": lambda model, hidden: hidden.register_hook(lambda grad: grad.mul_(2)),
    "written to": lambda model, hidden: (hidden.register_hook(torch.neg), hidden.mul_(3)),
    "changes what is saved": lambda model, hidden: hidden.register_hook(lambda _: double(model[1].weight)),
    "draws": lambda model, hidden: hidden.register_hook(lambda grad: grad + torch.rand_like(grad)),
    "branches": lambda model, hidden: hidden.register_hook(lambda grad: grad * 2 if grad.sum() > 0 else None),
    "retains": lambda model, hidden: (hidden.register_hook(torch.neg), hidden.retain_grad()),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_what_a_trace_cannot_follow_is_left_to_python(name):
    def story(jit):
        model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4))

        def step(x):
            hidden = model(x)
            AWKWARD[name](model, hidden)
            hidden.sin().sum().backward()

        jitted = jit(step)
        for _ in range(3):
            yield jitted(torch.randn(5, 3)), grads_of(model)

    right(story)()


def test_a_hook_runs_once_when_the_program_declines():
    weight, calls = torch.ones(3, requires_grad=True), []
    weight.register_hook(lambda grad: calls.append(1) or grad * 2)
    step = fastexec.jit(lambda x: (weight * x).sum().backward(), strict=True, fastexec_native=False)
    step(torch.ones(3))
    assert (calls, weight.grad.tolist()) == ([1], [2, 2, 2])
    weight.sum().backward()
    assert (calls, weight.grad.tolist()) == ([1, 1], [4, 4, 4])


def test_a_hook_that_returns_the_wrong_size_raises_eagers_error(jit):
    weight = torch.ones(3, requires_grad=True)
    weight.register_hook(lambda grad: grad[:2])
    with pytest.raises(RuntimeError, match="has changed the size"):
        jit(lambda: weight.sin().sum().backward())()


@native
def test_a_hook_that_branches_on_its_gradient(jit):
    weight, complaints = torch.ones(3, requires_grad=True), []

    def watch(grad):
        if grad.isnan().any():
            complaints.append("nan")

    @jit
    def step(x):
        hidden = weight * 2
        hidden.register_hook(watch)
        return torch.autograd.grad((hidden * x).sum(), weight)

    yield from ((step(torch.full((3,), value)), complaints) for value in (1.0, torch.nan, 2.0, torch.nan))
