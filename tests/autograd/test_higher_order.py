"""Under `create_graph=True` a backward pass is a program with nodes of its own. The forward pass does not run again."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.autograd.function import once_differentiable
from torch.testing import assert_close

from tests.training_harness import natively


def critic():
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.SiLU(), nn.Dropout(0.5), nn.Linear(4, 4), nn.LeakyReLU(inplace=True)
    return nn.Sequential(*layers, nn.Linear(4, 1))


def penalties(jit):
    model, calls = critic(), []
    model[-1].bias.register_hook(calls.append)  # the penalty does not depend on it
    jitted = jit(model)
    for _ in range(2):
        x = torch.randn(8, 3, requires_grad=True)
        (slope,) = grad(jitted(x).sum(), x, create_graph=True)
        (slope.norm(dim=1) - 1).square().mean().backward()
        yield (
            slope,
            x.grad,
            [each.grad for each in model.parameters()],
            list(model.buffers()),
            torch.rand(1),
            len(calls),
        )


test_a_penalty_through_dropout_and_batch_norm = natively(penalties)


@pytest.mark.parametrize("backend", ["fastexec", "fastexec_compile"])
def test_a_penalty_on_a_backend(backend):
    results = []
    for route in (lambda model: model, lambda model: torch.compile(model, backend=backend)):
        torch.compiler.reset()
        torch.manual_seed(0)
        results.append(list(penalties(route)))
    assert_close(*results, rtol=1e-4, atol=1e-4)


def refill(x):
    x.detach().numpy()[:] = 7


CHANGES = {"NumPy": refill, "data": lambda x: x.data.zero_(), "in place": lambda x: x.mul_(3), "freed": lambda x: None}


@pytest.mark.parametrize("change", CHANGES)
def test_an_input_that_was_not_saved_is_not_read_again(change):
    def story(jit):
        x, noise = torch.randn(3, requires_grad=True), torch.randn(3)
        hidden = x * 2
        output = jit(lambda hidden, noise: (hidden + noise).exp().sum())(hidden, noise)
        CHANGES[change](hidden), CHANGES[change](noise)
        del hidden, noise
        (slope,) = grad(output, x, create_graph=True)
        yield slope, grad(slope.square().sum(), x)

    natively(story)()


FUNCTIONS = {
    "a formula that depends on grad mode": lambda x: torch.linalg.solve(x + 4 * torch.eye(3), x.sin()),
    "views": lambda x: (x.t() @ x.detach()).tanh()[1:].t() * x[:, :2],
    "a write to a view": lambda x: (lambda y: (y[0].mul_(x[1]), y.sin())[1])(x * x),
    "linear": lambda x: x * 2 + 1,
    "identity": lambda x: x + 1,
    "normalization": lambda x: F.layer_norm(x, (3,)).softmax(1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_three_derivatives(jit, name):
    x, results = torch.randn(3, 3, dtype=torch.float64, requires_grad=True), []
    for route in (FUNCTIONS[name], jit(FUNCTIONS[name])):
        values = [route(x * 1)]
        for _ in range(3):
            values += grad(values[-1].sin().sum(), x, create_graph=True)
        results.append(values)
    assert "Fastexec" in values[0].grad_fn.name()
    assert_close(*results)


def test_an_inner_step_is_differentiated(jit):
    model, x, results = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3), []
    weights = dict(model.named_parameters())

    def loss(weights):
        return torch.func.functional_call(model, weights, x).square().mean()

    for route in (loss, jit(loss)):
        slopes = grad(route(weights), list(weights.values()), create_graph=True)
        stepped = {name: weight - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes, strict=True)}
        results.append(grad(route(stepped), list(weights.values())))
    assert_close(*results)


def test_a_gradient_that_is_constant_has_no_graph(jit):
    x = torch.ones(2, requires_grad=True)
    assert not grad(jit(lambda x: (x * 3).sum())(x), x, create_graph=True)[0].requires_grad


def test_a_changing_number_reaches_the_second_derivative(jit):
    jitted, x = jit(lambda x, k: (x * k).sin().sum()), torch.randn(3, requires_grad=True)
    for k in range(1, 8):
        (slope,) = grad(jitted(x, k / 3), x, create_graph=True)
        assert_close(grad(slope.sum(), x)[0], -((k / 3) ** 2) * (x * k / 3).sin())


def test_batched_gradients(jit):
    def function(x):
        return (x * x.sum()).sin()

    x, results = torch.randn(3, requires_grad=True), []
    for route in (function, jit(function)):
        output, rows = route(x), torch.eye(3)
        (old,) = grad(output, x, rows, is_grads_batched=True, create_graph=True)
        (new,) = torch.vmap(lambda row, output=output: grad(output, x, row, create_graph=True))(rows)
        hessian = torch.autograd.functional.hessian(lambda x, route=route: route(x).sum(), x, vectorize=True)
        results.append((old, new, hessian, grad((old * new).sum(), x)))
    assert_close(*results)


def test_a_function_keeps_its_own_second_derivative(jit):
    class Halving(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: Halving.apply(grad) / 2)

    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(once_differentiable(lambda ctx, grad: grad * 2))

    def halved(x):
        return Halving.apply(x.sin()).exp().sum()

    x, results = torch.randn(3, requires_grad=True), []
    for route in (halved, jit(halved)):
        (slope,) = grad(route(x), x, create_graph=True)
        results.append(grad(slope.square().sum(), x))
    assert_close(*results)
    (slope,) = grad(jit(lambda x: Once.apply(x.sin()).exp().sum())(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        slope.sum().backward()
