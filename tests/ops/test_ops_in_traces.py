"""Dispatcher ops work in a trace with no further registration."""

import itertools

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import fastexec
from tests.step_harness import native, raised

import thunder

DEFINERS = pytest.mark.parametrize("define", [fastexec.custom_op, torch.library.custom_op], ids=["ours", "torchs"])
names = (f"op{number}" for number in itertools.count())


@DEFINERS
@pytest.mark.parametrize("spelling", ["object", "packet", "overload"])
def test_registered_backward(jit, define, spelling):
    name = next(names)

    @define(f"in_traces::{name}", mutates_args=())
    def scale(x: Tensor, factor: float = 3.0) -> Tensor:
        return torch.from_numpy(x.detach().numpy() * factor)

    scale.register_fake(lambda x, factor=3.0: torch.empty_like(x))
    scale.register_autograd(lambda ctx, grad: (grad * 7, None))
    packet = getattr(torch.ops.in_traces, name)
    op = {"object": scale, "packet": packet, "overload": packet.default}[spelling]
    x = torch.ones(2, requires_grad=True)
    result = jit(lambda x: op(x * 2, factor=2).sum())(x)
    assert (result.item(), torch.autograd.grad(result, x)[0].tolist()) == (8, [14, 14])


@DEFINERS
def test_redefining_runs_the_new_body_in_cached_traces(jit, define):
    name = next(names)

    def make(amount):
        @define(f"in_traces::{name}", mutates_args=("x",))
        def add(x: Tensor) -> None:
            x.add_(amount)

        return add

    def fn(x):
        getattr(torch.ops.in_traces, name)(x)
        return x * 2

    jitted, kept = jit(fn), []
    for amount in (1, 10, 100):
        kept.append(make(amount))
        assert jitted(torch.zeros(1)).item() == 2 * amount


@DEFINERS
def test_equal_mutating_calls_are_not_merged_or_dropped(jit, define):
    @define(f"in_traces::{next(names)}", mutates_args="unknown")
    def bump(x: Tensor) -> None:
        x.numpy()[...] += 1

    def fn(x):
        bump(x)
        before = x * 1
        bump(x)
        bump(x[:1])
        return before

    x, eager = torch.zeros(2), torch.zeros(2)
    assert_close((jit(fn)(x), x, x._version), (fn(eager), eager, eager._version))


@DEFINERS
def test_a_missing_fake_kernel_names_the_op_and_the_fix(define):
    name = next(names)

    @define(f"in_traces::{name}", mutates_args=())
    def double(x: Tensor) -> Tensor:
        return x * 2

    with pytest.raises(fastexec.FallbackError, match=rf"(?s){name}.*no fake kernel.*register_fake"):
        fastexec.jit(lambda x: double(x), strict=True)(torch.ones(1))
    jitted = fastexec.jit(lambda x: double(x))
    assert jitted(torch.ones(1)).item() == 2 and "no fake kernel" in fastexec.explain(jitted)


def test_library_ops_with_several_overloads(jit):
    library = torch.library.Library("in_traces", "FRAGMENT")
    library.define("fill.one(Tensor(a!) x) -> Tensor(a!)")
    library.define("fill.value(Tensor(a!) x, float value) -> Tensor(a!)")
    for key in ("CPU", "Meta"):
        library.impl("fill.one", lambda x: x.fill_(1), key)
        library.impl("fill.value", lambda x, value: x.fill_(value), key)

    def fn(x):
        return torch.ops.in_traces.fill(x) * 2 + torch.ops.in_traces.fill(x, 5.0)

    assert jit(fn)(torch.zeros(1)).item() == 7
    library._destroy()


def test_aten_ops_with_out_arguments(jit):
    def fn(x, out):
        torch.ops.aten.add.out(x, x, out=out)
        return torch.ops.aten.mm(out, x)

    x, out = torch.randn(2, 2), torch.empty(2, 2)
    jitted = jit(fn)
    assert_close((jitted(x, out), out), (2 * x @ x, 2 * x))
    assert thunder.cache_misses(jitted) == 1


CALLS = []


@fastexec.custom_op("in_traces::cube", mutates_args=())
def cube(x: Tensor, shift: float = 1.0) -> Tensor:
    CALLS.append(x.detach())
    return torch.from_numpy(x.detach().numpy() ** 3 + shift)


@torch.library.custom_op("in_traces::cube_backward", mutates_args=())
def cube_backward(grad: Tensor, x: Tensor) -> Tensor:
    CALLS.append(grad)
    return torch.from_numpy(3 * grad.numpy() * x.detach().numpy() ** 2)


@fastexec.custom_op("in_traces::total", mutates_args=())
def total(steps: list[Tensor]) -> Tensor:
    if steps[0].sum() > 100:
        raise OverflowError("too far")
    return sum(steps)


total.register_fake(lambda steps: torch.empty_like(steps[0]))
cube.register_fake(lambda x, shift=1.0: torch.empty_like(x))
cube_backward.register_fake(lambda grad, x: torch.empty_like(x))
cube.register_autograd(
    lambda ctx, grad: (cube_backward(grad, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


@native
def test_a_training_step_with_an_op_and_its_derivative_is_one_program(jit):
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    CALLS.clear()

    @jit
    def step(x):
        cube(model(x).tanh()).sin().sum().backward()
        optimizer.step()

    # What the op has kept of its arguments must outlast the program.
    yield from ((step(torch.randn(2, 3)), model.weight, model.weight._version, CALLS) for _ in range(4))


@native
def test_an_op_that_raises_in_a_program(jit):
    state = torch.zeros(2)

    @jit
    def step(x):
        state.mul_(0.5)
        return state.add_(total([x * 2, x.cos()])) + 1

    yield from ((raised(step, torch.full((2,), size)), state, state._version) for size in (1.0, 99.0, 2.0))


@pytest.mark.filterwarnings("error")
def test_an_op_is_inside_the_programs_of_a_forward_and_a_backward_pass(jit):
    def loss(x):
        return cube(x.tanh()).sin().sum()

    x, jitted = torch.randn(3, requires_grad=True), jit(loss)
    assert_close(torch.autograd.grad(jitted(x), x), torch.autograd.grad(loss(x), x))
    report = fastexec.explain(jitted)
    assert "calls: 1 natively" in report and "in_traces::cube (1)" in report and "cube_backward (1)" in report


def test_a_derivative_with_state_is_left_to_autograd():
    @fastexec.custom_op(f"in_traces::{next(names)}", mutates_args=())
    def copy(x: Tensor) -> Tensor:
        return x.clone()

    factors = [2]
    copy.register_fake(torch.empty_like)
    copy.register_autograd(lambda ctx, grad: grad * factors[0])
    x, jitted = torch.ones(1, requires_grad=True), fastexec.jit(lambda x: copy(x * 1).sum())
    for factor in (2, 3):
        loss, factors[0] = jitted(x), factor
        assert torch.autograd.grad(loss, x)[0].item() == factor


def test_a_rolled_loop_calls_an_op_once_in_each_trip():
    @fastexec.jit(compile=True)
    def walk(x):
        for _ in range(1500):
            x = cube(x.tanh() + 1, shift=0.0).sin()
        return x

    CALLS.clear()
    walk(torch.ones(2))
    assert len({each.data_ptr() for each in CALLS}) == len(CALLS) == 1500
