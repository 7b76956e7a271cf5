"""Autograd Functions whose forward has state."""

import pytest
import torch
from torch import nn

from tests.step_harness import native
from tests.training_harness import natively, right


class Assign(torch.autograd.Function):
    """Writes without a new version, as solvers of differential equations do with their stages."""

    @staticmethod
    def forward(ctx, scratch, value, index):
        ctx.index = index
        scratch.data[index] = value
        return scratch

    @staticmethod
    def backward(ctx, grad):
        return grad, grad[ctx.index], None


class Solver(nn.Linear):
    def forward(self, x):
        stages = Assign.apply(torch.empty(*x.shape, 3), super().forward(x), (..., 0))
        for at in (1, 2):
            stages = Assign.apply(stages, super().forward(stages[..., :at].square().sum(-1)).tanh(), (..., at))
        return stages.sum(-1)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        owner.scale.lerp_(x.abs().max(), 0.1)
        owner.calls += 1
        result = (x / owner.scale).round() * owner.scale
        ctx.save_for_backward(result, owner.scale.clone())
        ctx.shape = x.shape
        ctx.mark_non_differentiable(signs := x.sign())
        return result, signs

    @staticmethod
    def backward(ctx, grad, _):
        needs_grad, _ = ctx.needs_input_grad
        result, scale = ctx.saved_tensors
        return (grad * (result.abs() <= scale)).view(ctx.shape.numel()).view(ctx.shape) if needs_grad else None, None


class Quantised(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.scale, self.calls = nn.Buffer(torch.tensor(1.0)), 0

    def forward(self, x):
        result, signs = Round.apply(super().forward(x), self)
        return result + signs


@pytest.mark.parametrize("kind", [Solver, Quantised])
@pytest.mark.parametrize("inside", [False, True], ids=["linked", "inside the step"])
def test_a_forward_with_state(kind, inside):
    def story(jit):
        model = kind(3, 3)
        forward = model if inside else jit(model, strict=True)

        def step(x):
            (result := forward(x)).square().sum().backward()
            return result.detach()

        run = jit(step, strict=True) if inside else step
        for _ in range(3):
            yield run(torch.randn(2, 3)), model.weight.grad, list(model.buffers()), vars(model).get("calls")

    natively(story)()


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, settings):
        ctx.settings = settings
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.settings.factor, None


def test_a_backward_reads_an_object_on_its_context():
    def inside(jit):
        settings, weight = nn.Module(), torch.randn(3, requires_grad=True)
        step = jit(lambda: Scaled.apply(weight * 2, settings).sum().backward(), strict=True)
        for settings.factor in (2.0, 2.0, 3.0):
            yield step(), weight.grad

    def between_the_passes(jit):
        settings, weight = nn.Module(), torch.randn(3, requires_grad=True)
        forward, settings.factor = jit(lambda: Scaled.apply(weight * 2, settings).sum()), 1.0
        for factor in (2.0, 1.0, 3.0):
            loss, settings.factor = forward(), factor
            yield loss.backward(), weight.grad

    natively(inside)()
    right(between_the_passes)()


@right
def test_a_result_that_the_forward_stores_has_its_history(jit):
    kept = []

    class Keeping(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: kept.append(x * 2) or kept[-1])
        backward = staticmethod(lambda ctx, grad: grad * 3)

    weight = torch.randn(3, requires_grad=True)
    yield jit(lambda: Keeping.apply(weight).sum())(), torch.autograd.grad(kept[-1].sum(), weight)


class Clip(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: grad.clamp(-1, 1))


@pytest.mark.filterwarnings("ignore::fastexec.SlowPathWarning")
def test_a_view_that_two_stages_use_goes_through_its_backward_once():
    def function(x):
        clipped = Clip.apply(x.sin())
        return (clipped * 3).sum() + clipped[x > 0].sum() * 2

    def story(jit):
        x = torch.rand(4, requires_grad=True)
        yield torch.autograd.grad(jit(function)(x), x)

    right(story)()


@native
def test_a_forward_that_takes_a_lambda_and_branches(jit):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, measure):
            scale = measure(x)
            if scale.sum() < 0:
                scale = -scale
            ctx.save_for_backward(scale)
            return x * scale

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] * 3, None

    weight = torch.randn(3, requires_grad=True)

    @jit
    def step(x, power):
        loss = Scaled.apply(weight * x, lambda each: each**power).sum() + Scaled.apply(weight, torch.sin).sum()
        return torch.autograd.grad(loss, weight)

    yield from (step(torch.ones(3) * sign, 3) for sign in (1, -1, 1, -1))
