"""torch.func's transforms inside a jitted function, and as the jitted function."""

import traceback

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vmap

from fastexec.compat import torch_ops
from tests.python_harness import MANY, outcome
from tests.training_harness import assert_native, natively, right


def move(x):
    return x + 0.1 * torch.stack([x[3] * x[2].cos(), x[3] * x[2].sin(), x[:2].norm(), -x[3]])


def energy(x):
    return (move(x) * torch.arange(4.0) + 1).square().sum()


FUNCTIONS = {
    "grad": lambda x: grad(energy)(x[0]),
    "grad_and_value": lambda x: grad_and_value(lambda a, b: (energy(a * b), {"sum": a + b}), (0, 1), True)(*x[:2]),
    "vmap": lambda x: vmap(lambda row, scale, k: move(row) * scale * k, in_dims=(0, None, None), out_dims=1)(
        x, x[0], 2
    ),
    "chunks": lambda x: vmap(move, chunk_size=2)(x),
    "random": lambda x: vmap(lambda row: row + torch.randn(4), randomness="different")(x),
    "jacrev": lambda x: jacrev(move)(x[0]),
    "several_results": lambda x: jacrev(lambda row: (move(row), row.sum() * x[1]))(x[0]),
    "jacfwd": lambda x: jacfwd(move)(x[0]),
    "jacfwd_of_rows": vmap(jacfwd(lambda row: torch.stack([2 * row[1] - row[0].sin(), row[2] ** 2 / 3, 1 - row[3]]))),
    "hessian_of_rows": vmap(hessian(lambda row: (row / row.norm() - torch.arange(4.0)).square().sum())),
    "jacfwd_twice": vmap(jacfwd(jacfwd(lambda row: row.sin() * row.sum()))),
    "jacfwd_at_infinity": lambda x: vmap(jacfwd(lambda row: (row + torch.inf) * x[0] / 2))(x),
    "hessian": lambda x: hessian(energy)(x[0]),
    "jvp": lambda x: jvp(move, (x[0],), (x[1],)),
    "trees": lambda x: grad(lambda parts: parts["a"].dot(parts["b"][0].sin()))({"a": x[0], "b": [x[1]]}),
    "made_outside": vmap(jacrev(move)),
    "nested": lambda x: vmap(lambda row: grad(lambda a: grad(energy)(a).dot(row))(row))(x),
    "functional": lambda x: (
        torch.autograd.functional.jacobian(move, x[0]) @ torch.autograd.functional.hvp(energy, *x[:2])[1]
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_transform(name):
    if name == "several_results" and torch.__version__ < "2.10":
        pytest.skip("its jacrev keeps their offsets in a tensor")

    def story(jit):
        jitted = jit(FUNCTIONS[name])
        for _ in range(2):
            yield jitted(torch.randn(3, 4))

    natively(story)()


@natively
def test_gradients_for_each_sample(jit):
    model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 1))
    own = list(model.parameters())

    def loss(parameters, x, y):
        return (functional_call(model, parameters, (x,)) - y).square().sum()

    f = jit(vmap(grad(loss), in_dims=(None, 0, 0)))
    for _ in range(3):
        parameters = {name: torch.randn_like(each) for name, each in model.named_parameters()}
        yield (
            f(parameters, torch.randn(6, 4), torch.randn(6)),
            [a is b for a, b in zip(own, model.parameters(), strict=True)],
        )


@natively
def test_a_jacobian_is_trained_inside_and_outside(jit):
    model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 2))

    def loss(x):
        return vmap(jacrev(model))(x).square().mean()

    inside, outside = jit(lambda x: loss(x).backward()), jit(loss)
    for _ in range(3):
        inside(torch.randn(3, 2))
        yield [each.grad for each in model.parameters()]
        yield torch.autograd.grad(outside(torch.randn(3, 2)), model[0].weight)


@natively
def test_what_the_function_reads_is_guarded(jit):
    state = {"scale": 1.0, "shift": torch.ones(3), "function": torch.sin}
    f = jit(lambda x: grad(lambda a: state["function"](a * state["scale"] + state["shift"]).sum())(x))
    for count in MANY:
        state.update(scale=0.5 * count, shift=torch.randn(3), function=torch.cos if count > 9 else torch.sin)
        yield f(torch.randn(3))


@right
def test_a_distribution_validates_inside(jit):
    f = jit(vmap(grad(lambda scale, x: torch.distributions.Normal(0.0, scale, validate_args=True).log_prob(x))))
    yield f(torch.rand(3) + 1, torch.randn(3)), f(torch.rand(3) + 1, torch.randn(3))
    if hasattr(f, "_lc_cd"):
        assert_native(f)
    yield outcome(f, torch.tensor([1.0, -1.0, 1.0]), torch.randn(3))


@right
def test_errors_and_escapes(jit):
    kept = []
    yield outcome(jit(grad(torch.sin)), torch.ones(2)), outcome(jit(vmap(torch.add)), torch.ones(2), torch.ones(3))
    yield outcome(jit(vmap(lambda row: row.item())), torch.ones(2))
    yield jit(grad(lambda x: kept.append(x * 2) or x.sum()))(torch.ones(2)), len(kept)
    yield jit(grad(lambda x: x.sum() if x[0] > 0 else -x.sum()))(torch.ones(2))


def test_an_error_on_fakes_leaves_autograd_on():
    def failing():
        guard = torch._C._DisableFuncTorch()  # as where torch prints a tensor
        raise ValueError(type(guard))

    with torch_ops.below_autograd(), pytest.raises(ValueError, match="DisableFuncTorch") as raised:
        torch_ops.quietly(failing, (), {})
    traceback.clear_frames(raised.tb)
    assert torch.ones(1, requires_grad=True).sin().requires_grad
