"""Backward passes inside a jitted function, and the attributes of tensors that go with them."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastexec
from fastexec.thunder.fusion import regions_in
from tests.python_harness import MANY, outcome
from tests.training_harness import compare, natively, right, untraceable

import thunder

grad = torch.autograd.grad


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def network(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def grads_of(model):
    return [each.grad for each in model.parameters()]


def descend(model):
    with torch.no_grad():
        for each in model.parameters():
            each -= 0.1 * each.grad


@pytest.mark.parametrize("zeroing", ["to_none", "in_place", "never", "last"])
def test_training_step(zeroing):
    def story(jit):
        model = network(nn.BatchNorm1d(8), nn.Dropout(0.3))

        @jit
        def step(x, labels):
            if zeroing in ("to_none", "in_place"):
                model.zero_grad(set_to_none=zeroing == "to_none")
            loss = F.cross_entropy(model(x), labels)
            loss.backward()
            descend(model)
            if zeroing == "last":
                model.zero_grad()
            return loss.item()

        for _ in range(4):
            before = grads_of(model)
            yield step(torch.randn(5, 4), torch.arange(5) % 3), model.state_dict(), grads_of(model), torch.rand(1)
            yield [each._version for each in model.buffers()]
            yield [old is new for old, new in zip(before, grads_of(model), strict=True)]

    natively(story)()


@natively
def test_several_passes_accumulate(jit):
    model = network()

    @jit
    def step(x):
        model.zero_grad()
        for part in x.chunk(2):
            hidden = model(part)
            hidden.square().mean().backward(retain_graph=True)
            hidden.backward(torch.full_like(hidden, 0.5), inputs=[model[0].weight])
        torch.autograd.backward([model(x).sum(), model(x)], [None, x[:, :3]])

    for _ in range(3):
        yield step(torch.randn(6, 4)), grads_of(model)


@natively
def test_a_new_grad_has_eagers_layout_and_aliasing(jit):
    @jit
    def step(a, b, c, d, e):
        a.grad = b.grad = c.grad = d.grad = e.grad = None
        ((a.view(-1) + b.view(-1)).sin().sum() + torch.cat([c, d]).cos().sum() + e.sum()).backward()

    tensors = [leaf(2, 3), leaf(2, 3), leaf(2), leaf(3), torch.randn(3, 2).t().requires_grad_()]
    for _ in range(2):
        step(*tensors)
        memory = [each.grad.untyped_storage().data_ptr() for each in tensors]
        yield [each.grad for each in tensors], [memory.index(each) for each in memory]


@natively
def test_a_returned_loss_looks_and_fails_like_eagers(jit):
    model = network()

    @jit
    def step(x):
        loss = (logits := model(x)).square().mean()
        loss.backward()
        return loss, logits, logits.argmax(1)

    for _ in range(3):
        yield (results := step(torch.randn(2, 4))), [each.is_leaf for each in results]
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            results[0].backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            grad(results[1].sum(), model[0].weight, allow_unused=True)


@right
def test_a_retained_graph_can_be_used_outside(jit):
    weight = leaf(3)

    @jit
    def step(x):
        loss = (weight * x).sin().sum()
        loss.backward(retain_graph=True)
        return loss

    for _ in range(3):
        step(torch.randn(3)).backward()
        yield weight.grad


@natively
def test_a_forward_pass_after_the_update_has_its_graph(jit):
    model = network()

    @jit
    def step(x):
        model.zero_grad()
        model(x).square().sum().backward()
        descend(model)
        return model(x)

    for _ in range(3):
        yield grad(step(torch.randn(2, 4)).sum(), list(model.parameters()))


@natively
def test_derivatives_in_the_loss(jit):
    model = network()

    @jit
    def step(points):
        t = points.clone().requires_grad_()
        (slope,) = grad(model(t).sum(), t, create_graph=True)
        curve, unused = grad(slope.sum(), [t, model[2].bias], create_graph=True, allow_unused=True)
        (loss := (curve + slope.abs()).square().mean()).backward()
        return loss.detach(), unused, t

    for _ in range(3):
        yield (results := step(torch.randn(5, 4))), results[2].grad, results[2].is_leaf, grads_of(model)


@natively
def test_a_loss_with_derivatives_is_differentiated_outside(jit):
    model = network()

    @jit
    def residual(t):
        t.requires_grad = True
        return grad(model(t).sum(), t, create_graph=True)[0].square().mean()

    for _ in range(3):
        residual(t := torch.randn(5, 4)).backward()
        yield t, t.grad, grads_of(model)


@natively
def test_attack_on_the_input(jit):
    model = network()

    @jit
    def attack(x, labels):
        x.requires_grad_()
        delta = torch.zeros_like(x, requires_grad=True)
        for _ in range(2):
            F.cross_entropy(model(x + delta), labels).backward()
            delta.data = (delta + 0.1 * delta.grad.sign()).clamp(-0.15, 0.15)
            delta.grad.zero_()
        return delta.detach()

    for _ in range(3):
        yield attack(x := torch.randn(3, 4), torch.arange(3)), x, x.grad, grads_of(model)


@natively
def test_freezing_a_network_for_one_loss(jit):
    actor, critic = network(), nn.Linear(3, 1)

    @jit
    def step(x):
        critic.requires_grad_(False)
        critic(actor(x)).mean().backward()
        for each in critic.parameters():
            each.requires_grad = True

    for _ in range(3):
        yield step(torch.randn(2, 4)), grads_of(actor), grads_of(critic), list(critic.parameters())


@natively
def test_data(jit):
    first, second, target = leaf(3), leaf(3), leaf(3)

    @jit
    def step(x):
        first.grad = second.grad = None
        second.data = second.data.clamp(-0.5, 0.5)
        (first * x * second).sum().backward()
        first.data -= 0.1 * first.grad.data
        with torch.no_grad():
            second.sub_(second.grad)
        target.data.copy_(0.5 * first.data + 0.5 * target.data)
        first.data = first.data * 0.9
        return first.detach() + 1

    for _ in range(3):
        old = second.detach()
        yield step(torch.randn(3)), first, second, target, old, first.grad, second.grad


@natively
def test_retain_grad(jit):
    weight = leaf(3)

    @jit
    def step(x):
        hidden, other = (weight * x).exp(), weight.sin()
        hidden.retain_grad()
        (loss := (hidden * other).square().sum()).backward(retain_graph=True)
        loss.backward(inputs=[other, weight])
        return hidden.grad, other.grad, hidden

    for _ in range(3):
        yield (results := step(torch.randn(3))), results[2].grad, weight.grad


@natively
def test_gradients_that_are_assigned_by_hand(jit):
    weight = leaf(3)

    @jit
    def step(x):
        (weight.grad,) = grad((weight * x).sin().sum(), weight)
        weight.cos().sum().backward()
        return weight.grad is None, weight.grad.grad_fn, weight.grad_fn

    for _ in range(3):
        yield step(torch.randn(3)), weight.grad


def test_changing_numbers_reach_the_backward_pass():
    def story(jit):
        weight = leaf(4)

        @functools.partial(jit, fastexec_recompile_limit=8)
        def step(x, scale, limit):
            weight.grad = None
            (scale * (weight * x).clamp(-limit, limit) / (1 + scale) - (limit - weight).square()).sum().backward()

        for count in MANY:
            yield step(torch.randn(4), 0.3 * count, 0.1 * count), weight.grad

    natively(story)()


@right
def test_a_derivative_that_computes_with_a_changing_number(jit):
    weight = torch.rand(4, requires_grad=True)

    @jit
    def step(number):
        weight.grad = None
        (weight**number + torch.add(weight, weight, alpha=number) + weight.lerp(weight * 3, number)).sum().backward()

    for count in MANY:
        yield step(0.3 * count), weight.grad


@pytest.mark.parametrize("function", [torch.prod, torch.max, lambda x: x.cumprod(0).sum(), torch.linalg.det])
def test_derivatives_that_fakes_would_compute_otherwise(function):
    def story(jit):
        step = jit(lambda x: grad(-function(x), x))
        for _ in range(3):
            yield step(leaf(5, 5))

    right(story)()


HOOKS = {
    "tensor": lambda weight, calls: weight.register_hook(lambda grad: calls.append(1) or grad * 2),
    "accumulated": lambda weight, calls: weight.register_post_accumulate_grad_hook(lambda _: calls.append(1)),
    "node": lambda weight, calls: (
        node := torch.autograd.graph.get_gradient_edge(weight).node,
        node.register_hook(lambda *_: calls.append(1)),
    ),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_is_added_later_runs(kind):
    def story(jit):
        weight, calls, handles = leaf(3), [], []
        step = jit(lambda x: (weight * x).sum().backward())
        for count in range(5):
            handles += [HOOKS[kind](weight, calls)] if count == 3 else []
            yield step(torch.randn(3)), weight.grad, len(calls)

    (untraceable(story, "hooks, such as") if kind == "node" else natively(story))()


def test_history_from_outside_is_followed():
    def story(jit):
        weight, step = leaf(3), jit(lambda x: x.sin().sum().backward())
        for _ in range(2):
            yield step(weight), weight.grad
        yield step(weight * 2), weight.grad

    untraceable(story, r"test_backward_inside.py.*runs into x, which was computed outside")()


@natively
def test_derivative_at_a_tensor_that_was_computed_outside(jit):
    f = jit(lambda x: grad(x.sin().sum(), x))
    for _ in range(2):
        yield f(leaf(3) * 2)


def test_saved_tensor_hooks_see_the_tensors():
    def story(jit):
        weight, packed = leaf(3), []
        step = jit(lambda: weight.sin().sum().backward())
        yield step(), step()
        with torch.autograd.graph.saved_tensors_hooks(lambda each: packed.append(1) or each.round(), lambda each: each):
            yield step(), weight.grad, packed

    untraceable(story, "hooks on saved tensors")()


@right
def test_errors_are_eagers(jit):
    weight = leaf(3)

    def twice():
        (loss := weight.sin().sum()).backward()
        loss.backward()

    def overwritten():
        (hidden := weight.exp()).add_(1)
        hidden.sum().backward()

    def wrong_grad():
        weight.grad = torch.ones(2)

    for wrong in (twice, overwritten, wrong_grad, lambda: weight.sin().backward(), lambda: torch.ones(()).backward()):
        yield outcome(jit(wrong)), weight.grad


class Reverse(torch.autograd.Function):
    strength = 2.0

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        ctx.save_for_backward(result := x.tanh())
        return result

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.factor * Reverse.strength * ctx.saved_tensors[0], None


@natively
def test_autograd_function(jit):
    weight = leaf(3)
    step = jit(lambda x: Reverse.apply(weight * x, 3).sum().backward())
    for Reverse.strength in (2.0, 2.0, 2.0, 5.0):
        yield step(torch.randn(3)), weight.grad


def test_autograd_function_with_effects_in_its_backward():
    def story(jit):
        calls, weight = [], leaf(3)

        class Counted(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: calls.append(1) or grad)

        step = jit(lambda: Counted.apply(weight).sum().backward())
        for _ in range(3):
            yield step(), weight.grad, calls

    untraceable(story, "the autograd Function Counted")()


@right
def test_a_graph_for_grad_and_a_loss_under_no_grad(jit):
    weight = leaf(3)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        jit(lambda: weight.sin().sum().backward(create_graph=True))()
    yield grad(weight.grad.sum(), weight)

    @jit
    @torch.enable_grad()
    def slope(x):
        (energy := (x := torch.autograd.Variable(x, requires_grad=True)).sin().sum()).backward()
        return energy, x.grad

    with torch.no_grad():
        results = slope(torch.randn(3))
    yield results


def test_a_masked_target_leaves_the_pass_in_one_program():
    def story(jit):
        model = network()

        @jit
        def step(x, mask):
            values, target = model(x).amax(1), torch.zeros(len(x))
            with torch.no_grad():
                target[mask] = model(x[mask] + 1).amax(1)
            F.mse_loss(values, target).backward()

        for _ in range(3):
            yield step(torch.randn(5, 4), torch.randn(5) > 0), grads_of(model)

    def check(jitted, compiles):
        last = regions_in(thunder.last_traces(jitted))[-1]
        assert last.program.calls and "forward_and_backward" in str(last.trace)

    compare(story, check)


@natively
def test_batches_of_changing_size(jit):
    model = network()
    step = jit(lambda x: model.zero_grad() or model(x).square().mean().backward())
    for size in range(2, 9):
        yield step(torch.randn(size, 4)), grads_of(model)


@right
def test_a_masked_loss(jit):
    model = network()
    step = jit(lambda x: (loss := model(x)[x[:, 0] > 0].sum()).backward() or loss)
    for _ in range(3):
        yield step(torch.randn(5, 4)), grads_of(model)


def test_a_pass_that_autograd_must_run_is_reported():
    weight = leaf(4)

    def step(mask):
        weight[mask.long().unique_consecutive()].sum().backward()

    with pytest.raises(fastexec.FallbackError, match="backward"):
        fastexec.jit(step, compile=True, strict=True)(torch.arange(4) > 1)
