"""A backward pass reads what eager's would read, and respects autograd's modes."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastexec
from tests.training_harness import compare, natively, right

USES_OF_A_WEIGHT = {
    "itself": lambda x, weight: x * weight,
    "a view": F.linear,
    "detached": lambda x, weight: x * weight.detach(),
    "data": lambda x, weight: x * weight.data,
    "both": lambda x, weight: F.linear(x, weight) + x.sin() * weight,
}


@pytest.mark.filterwarnings("ignore:fastexec runs some calls operation by operation")
@pytest.mark.parametrize("name", USES_OF_A_WEIGHT)
@pytest.mark.parametrize("create_graph", [False, True])
def test_data_is_assigned_between_the_passes(name, create_graph):
    def story(jit):
        x, weight = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        output = jit(USES_OF_A_WEIGHT[name])(x, weight)
        assert "Fastexec" in output.grad_fn.name() or not hasattr(jit(abs), "fastexec_rebuild")
        weight.data = torch.randn(3, 3)
        yield torch.autograd.grad(output.sum(), x, create_graph=create_graph)

    compare(story)


@natively
def test_what_is_saved_through_data_has_no_version(jit):
    x, weight = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    output = jit(USES_OF_A_WEIGHT["data"])(x, weight)
    weight.detach().add_(1)
    yield torch.autograd.grad(output.sum(), x)


@natively
def test_a_tensor_on_a_context_is_read_late_and_has_no_version(jit):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None

    x, factor = torch.randn(3, requires_grad=True), torch.ones(3)
    output = jit(lambda x, factor: Scaled.apply(x.sin(), factor).cos())(x, factor)
    factor.mul_(3)
    yield torch.autograd.grad(output.sum(), x)


def branching(condition, settings):
    """A Function whose backward reads `settings` only if `condition` holds for its gradients."""

    class Branching(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x + 1, x + 2

        @staticmethod
        def backward(ctx, first, second):
            if first is None:
                return second
            return first * settings.factor if condition(first, second) else first

    return Branching


@pytest.mark.parametrize("inside", [False, True], ids=["linked", "inside the step"])
@pytest.mark.parametrize(
    "condition",
    [
        lambda first, second: second is None,
        lambda first, second: torch.is_grad_enabled(),
        lambda first, second: not first.is_contiguous(),
    ],
    ids=["None", "grad mode", "layout"],
)
def test_a_function_reads_state_on_one_branch(condition, inside):
    def story(jit):
        settings = types.SimpleNamespace()
        function = branching(condition, settings)

        def slope(loss, x):
            return torch.autograd.grad(loss, x, create_graph=True)[0].detach()

        def loss(x):
            return function.apply(x.sin())[0].sum()

        jitted, x = jit((lambda x: slope(loss(x), x)) if inside else loss), torch.randn(3, requires_grad=True)
        for settings.factor in (2.0, 3.0, 4.0):
            yield jitted(x) if inside else slope(jitted(x), x)

    right(story)()


ROUTES = {
    "executor": fastexec.jit,
    "compile_executor": lambda function: fastexec.jit(function, compile=True),
    "backend": lambda function: torch.compile(function, backend="fastexec_compile"),
}


@pytest.fixture(params=ROUTES)
def route(request):
    torch.compiler.reset()
    return ROUTES[request.param]


def hidden_nan(x):
    """Its gradient is finite, though there is a NaN on the way."""
    return (x.clamp(min=0).sqrt() * 0).sum()


def test_anomaly_mode_tells_the_operation_and_its_line(route):
    jitted, x = route(hidden_nan), torch.tensor([-1.0], requires_grad=True)
    assert torch.autograd.grad(jitted(x), x)[0] == 0
    with (
        torch.autograd.set_detect_anomaly(True),
        pytest.warns(UserWarning, match="Traceback of forward call"),
        pytest.raises(RuntimeError, match="'SqrtBackward0' returned nan values in its 0th output"),
    ):
        jitted(x).backward()


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize("create_graph", [False, True])
def test_anomaly_mode_for_the_backward_pass_alone(route, create_graph):
    jitted, x = route(hidden_nan), torch.tensor([-1.0], requires_grad=True)
    bad, unchecked, good = jitted(x), jitted(x), jitted(-x)
    with torch.autograd.set_detect_anomaly(True, check_nan=False):
        assert torch.autograd.grad(unchecked, x, create_graph=create_graph)[0] == 0
    with torch.autograd.set_detect_anomaly(True):
        assert torch.autograd.grad(good, x, create_graph=create_graph)[0] == 0
        with pytest.raises(RuntimeError, match="'SqrtBackward0' returned nan values in its 0th output"):
            torch.autograd.grad(bad, x, create_graph=create_graph)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
@pytest.mark.filterwarnings("ignore:.*a leaf has a grad_dtype")
@pytest.mark.parametrize("grad_dtype", [torch.float32, None])
@pytest.mark.parametrize("function", [lambda x, y: x * 257 + x.cos(), torch.mul], ids=["two parts", "a wider part"])
def test_grad_dtype(route, function, grad_dtype):
    x, y = torch.randn(32, dtype=torch.bfloat16, requires_grad=True), torch.randn(32)
    jitted = route(lambda x, y: function(x, y).sum())
    assert "Fastexec" in jitted(x, y).grad_fn.name()
    x.grad_dtype = grad_dtype
    actual, expected = (torch.autograd.grad(each, x) for each in (jitted(x, y), function(x, y).sum()))
    assert_close(actual, expected, rtol=0, atol=0)


@natively
def test_a_layer_keeps_the_weight_of_its_forward_pass(jit):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    full, model[2].weight.data = model[2].weight.data, model[2].weight.data.round()
    loss = jit(model)(torch.randn(2, 2, 3)).sum()
    model[2].weight.data = full
    yield torch.autograd.grad(loss, list(model.parameters()))


@natively
def test_a_function_that_does_not_expect_every_none(jit):
    class Fork(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 2, x * 3

        backward = staticmethod(lambda ctx, first, second: first * 2 if second is None else first * 2 + second * 3)

    x = torch.randn(3, requires_grad=True)
    yield jit(lambda x: torch.autograd.grad(Fork.apply(x.sin())[0].sum(), x))(x)


@natively
def test_a_write_through_data_leaves_the_version_alone(jit):
    def forward(weight, average):
        average.data[:2].mul_(0.5)
        weight.data.clamp_(-1, 1)
        return (weight * average).sin()

    jitted, weight, average = jit(forward), torch.randn(3, requires_grad=True), torch.ones(3)
    (jitted(weight, average) + jitted(weight, average)).sum().backward()
    yield weight, weight.grad, average._version


def gradient_or_none(result, weight):
    """The gradient, or None if autograd has seen a write to what it saved."""
    try:
        return torch.autograd.grad(result.sum(), weight)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return None


@pytest.mark.parametrize("writes_to_a_view", [False, True])
def test_a_write_to_a_saved_result_of_data_is_seen(writes_to_a_view):
    def function(x, weight):
        alias = x.data
        result = alias * weight
        (alias[1:] if writes_to_a_view else alias).add_(1)
        return result

    def story(jit):
        jitted, weight = jit(function), torch.ones(2, requires_grad=True)
        for _ in range(2):
            result = jitted(x := torch.ones(2), weight)
            assert gradient_or_none(result, weight) is None
            yield x

    compare(story)


@natively
def test_a_later_write_to_a_returned_result_of_data_is_seen(jit):
    def function(x, weight):
        alias = x.data
        return (alias * weight).sin(), alias

    jitted, weight = jit(function), torch.ones(2, requires_grad=True)
    yield gradient_or_none(jitted(torch.ones(2), weight)[0], weight)
    result, alias = jitted(torch.ones(2), weight)
    alias.add_(1)
    assert gradient_or_none(result, weight) is None


@natively
def test_a_write_to_the_base_of_a_saved_result_of_data_is_allowed(jit):
    def function(x, weight):
        scaled = x * weight
        return scaled, scaled.data * weight

    scaled, result = jit(function)(torch.ones(2), weight := torch.full((2,), 3.0, requires_grad=True))
    scaled.mul_(2)
    yield torch.autograd.grad(result.sum(), weight)


@natively
def test_a_write_to_another_result_of_data_stays_native(jit):
    def step(x, weight):
        (x * weight.data * weight).sum().backward()
        weight.data.sub_(weight.grad)

    jit(step, strict=True)(torch.ones(2), weight := torch.full((2,), 3.0, requires_grad=True))
    yield weight, weight.grad
