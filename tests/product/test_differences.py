"""One test for each difference from eager that docs/differences.md lists."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastexec


def test_the_autograd_graph_has_one_node():
    assert fastexec.jit(lambda x: x.sin().cos())(torch.ones(1, requires_grad=True)).grad_fn.name() == "FastexecBackward"


def test_a_partial_backward_pass_frees_the_whole_node():
    def two_passes(function):
        x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
        loss = function(x, y)
        return [torch.autograd.grad(loss, each) for each in (x, y)]

    def fn(x, y):
        return x.sin().sum() + y.sin().sum()

    two_passes(fn)
    with pytest.raises(RuntimeError, match="a second time"):
        two_passes(fastexec.jit(fn))


def test_a_backward_pass_under_autocast_casts_nothing():
    x, weight = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)

    def fn(weight):
        return (x @ weight).sin().sum()

    (precise,) = torch.autograd.grad(fn(weight), weight)
    losses = fn(weight), fastexec.jit(fn)(weight)
    with torch.autocast("cpu"):
        eager, ours = (torch.autograd.grad(each, weight)[0] for each in losses)
    assert (torch.equal(eager, precise), torch.equal(ours, precise)) == (False, True)


def test_compiled_code_rounds_differently():
    x = torch.rand(1000, dtype=torch.float64)
    result = fastexec.jit(lambda x: x.exp().sum(), compile=True)(x.float())
    assert_close(result.double(), x.exp().sum(), rtol=1e-5, atol=0)


def test_a_compiled_result_may_not_be_a_view_of_a_hidden_tensor():
    def fn(x):
        return (x + 1).view(2, 2)

    assert fn(torch.ones(4))._base is not None
    assert fastexec.jit(fn, compile=True)(torch.ones(4))._base is None


def test_a_hook_on_the_jitted_module_is_on_the_model_too():
    model = torch.nn.Identity()
    fastexec.jit(model).register_forward_hook(lambda module, args, output: output + 1)
    assert model(torch.zeros(1)).item() == 1


def test_the_profiler_does_not_see_inside_a_compiled_region():
    jitted, x = fastexec.jit(lambda x: x.sin() + 1, compile=True), torch.ones(3)
    jitted(x)
    with torch.profiler.profile() as profile:
        jitted(x)
    assert {"fastexec_compile0", "aten::sin"} & {event.name for event in profile.events()} == {"fastexec_compile0"}


def test_a_fused_gelu_of_infinity():
    jitted = fastexec.jit(lambda x, weight: F.gelu(F.linear(x, weight)), compile=True)
    assert jitted(torch.full((2, 1), torch.inf), torch.ones(16, 1)).isposinf().all()


def test_the_profiler_does_not_see_labels_inside_a_jitted_function():
    def fn(x):
        with torch.profiler.record_function("inner"):
            return x + 1

    for route, expected in ((fn, True), (fastexec.jit(fn), False)):
        with torch.profiler.profile() as profile:
            route(torch.ones(1))
        assert ("inner" in {event.name for event in profile.events()}) is expected


def test_a_distribution_complains_more_briefly_after_a_custom_op():
    @fastexec.custom_op("differences::negated", mutates_args=())
    def negated(x: torch.Tensor) -> torch.Tensor:
        return -x

    negated.register_fake(torch.empty_like)
    with pytest.raises(ValueError, match="parameters and values of a distribution"):
        fastexec.jit(lambda x: torch.distributions.Normal(0.0, negated(x), validate_args=True).sample())(torch.ones(1))


def test_a_strict_function_rewinds_the_draws_of_another_thread():
    drawn, log = [], []

    def draw_in_a_thread(*_):
        (thread := threading.Thread(target=lambda: drawn.append(torch.rand(1)))).start()
        thread.join()

    @fastexec.jit(strict=True)
    def step(x, index):
        log.append("started")
        noise = torch.rand(1)
        logarithms = np.log(x.numpy())  # whose complaint lets the other thread draw at a known moment
        return (torch.from_numpy(logarithms) + noise)[index]

    step(torch.ones(1), torch.tensor([0]))
    with np.errstate(divide="call", call=draw_in_a_thread), pytest.raises(IndexError):
        step(torch.zeros(1), torch.tensor([5]))
    assert len(drawn) == 2 and drawn[0] == drawn[1]
