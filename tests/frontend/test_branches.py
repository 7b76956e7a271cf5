"""Python code that depends on the values in tensors."""

import math

import pytest
import torch
from torch import distributions, nn

import fastexec
from tests.step_harness import compare, in_turn, native, raised

SIGNS = (1, -1, -2, 3, -1, 2)


@native(most_traces=2)
def test_if(jit):
    step = jit(lambda x: x.sin() if x.sum() > 0 else x * 2)
    for sign in SIGNS:
        yield step(sign * torch.ones(3))


@native(most_traces=2)
def test_if_on_an_argument(jit):
    step = jit(lambda flag, x: x + 1 if flag else x * float(flag))
    for flag in (True, False, True):
        yield step(torch.tensor(flag), torch.ones(2))


@native(most_traces=4)
def test_while_and_break(jit):
    def halve(x):
        steps = 0
        while x.abs().max() > 1:
            x, steps = x / 2, steps + 1
            if steps == 3:
                break
        return x, steps

    step = jit(halve)
    for start in (3, 0.5, 100, 1.5, 3.5, 1000, 0.1):
        yield step(torch.full((2,), float(start)))


def effects_before_a_branch(jit, middle):
    total, history, generator, log = torch.zeros(3), torch.zeros(2, 3), torch.Generator().manual_seed(1), []

    def step(x):
        total.add_(x + torch.rand(3))
        history[1] = middle(torch.randn(3, generator=generator))
        log.append(len(log))
        if x.sum() > 0:
            total.mul_(0.5)
        return total + torch.rand(3)

    step = jit(step)
    for sign in SIGNS:
        yield step(sign * torch.ones(3)), total, total._version, history, history._version, generator.get_state(), log


@native
def test_writes_and_draws_before_a_branch_happen_once(jit):
    return effects_before_a_branch(jit, torch.neg)


@native(in_one_program=False)
def test_writes_and_draws_in_an_earlier_region_happen_once(jit):
    return effects_before_a_branch(jit, lambda x: x[x > -100].sum())


def test_a_lean_callable_undoes_its_effects(monkeypatch):
    jit = fastexec.jit
    monkeypatch.setattr(fastexec, "jit", lambda function, **options: jit(function, fastexec_native=False, strict=True))
    compare(lambda jit: effects_before_a_branch(jit, torch.neg), False, in_one_program=False)


@pytest.mark.filterwarnings("ignore:fastexec runs some calls")
@native(in_one_program=False)
def test_overlapping_inputs_are_restored(jit):
    def step(a, b):
        a.add_(1)
        return a * 2 if b.sum() > 5 else b.sub_(0.5)

    step, memory = jit(step), torch.zeros(4)
    for _ in range(5):
        yield step(memory[:3], memory[1:]), memory, memory._version


@native
def test_a_large_input_is_written_between_branches(jit):
    table = torch.zeros(300_000)

    def step(x):
        row = table[:3]
        if (row + x).sum() > 0:
            table.add_(1)
        return x + 1 if row.sum() > 5 else x - 1

    step = jit(step)
    for sign in SIGNS:
        yield step(sign * torch.ones(3)), table[:5]


@native
def test_a_failed_test_of_values_leaves_eagers_state(jit):
    count = torch.zeros(())

    def step(x):
        count.add_(1)
        y = x * torch.rand(2)
        if not y.isfinite().all():
            raise ValueError(f"bad values in {y}")
        return y

    step = jit(step)
    for value in (1, math.nan, 2, math.inf, 3):
        yield raised(step, torch.full((2,), float(value))), count, count._version


@native(in_one_program=False)
def test_a_branch_before_a_backward_pass_outside(jit):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), nn.Dropout())
    step = jit(lambda x: (lambda y: y.sin().sum() if x.sum() > 0 else y.exp().sum())(model(x)))
    for sign in SIGNS[:3]:
        step(sign * torch.rand(4, 2)).backward()
        yield model[1].weight.grad, model[1].running_mean, model[1].num_batches_tracked


@native
def test_writes_in_inference_mode(jit):
    with torch.inference_mode():
        total = torch.zeros(2)
        step = jit(lambda x: total * 2 if total.add_(x).sum() > 0 else total + torch.rand(2))
        told = [(step(sign * torch.ones(2)), total.clone()) for sign in SIGNS]
    yield told


USES_OF_ITEMS = {
    "comparison": lambda x: x + 1 if x.sum().item() > 0.5 else x - 1,
    "chained comparison": lambda x: x * (0 < float(x[0]) <= 2),
    "list index": lambda x: x * [1, 2, 3][x.argmax().item()],
    "tensor as list index": lambda x: x * [1, 2, 3][x.argmax()],
    "range": lambda x: sum(x * k for k in range(int(x.abs().sum()) % 3 + 1)),
    "size": lambda x: x.new_ones(x.argmin().item() + 1) * 2,
    "not": lambda x: x + 1 if not (x > 0).any() else x * 3,
    "and": lambda x: x + 1 if x[0] > 0 and x[1] > 1 else x * 3,
    "max of two types": lambda x: (x + 1, max(x[0].item(), 0)),
    "min": lambda x: x * min(x[0].item(), 1.0),
    "max of tensors": lambda x: max(x[0], x[1]) * 2,
    "root": lambda x: x * abs(x[0].item()) ** 0.5,
    "square": lambda x: x * x[0].item() ** 2,
    "math": lambda x: x * math.exp(x[0]) if math.isfinite(x.sum().item()) else x,
    "tolist": lambda x: (x * x.tolist()[1], x.view(1, 3).long().tolist()),
    "equal": lambda x: x + 1 if torch.equal(x, x.abs()) else x - 1,
    "allclose": lambda x: x + 1 if torch.allclose(x, x.abs(), atol=1e-3) else x - 1,
    "in": lambda x: x + 1 if 1 in x else x - 1,
}


@in_turn("use", USES_OF_ITEMS)
def test_uses_of_items(use, compile):
    def story(jit):
        step = jit(USES_OF_ITEMS[use])
        for sign in SIGNS:
            yield step(sign * torch.tensor([1.0, 2.0, 0.5]))

    compare(story, compile, in_one_program=use != "chained comparison")


def test_a_root_of_a_negative_item_is_complex(jit):
    step = jit(lambda x: x.item() ** 0.5)
    assert step(torch.tensor(4.0)) == 2
    assert step(torch.tensor(-4.0)) == (-4.0) ** 0.5


def test_cond_and_while_loop(jit):
    def step(x):
        (y,) = torch.while_loop(lambda y: y.abs().sum() < 10, lambda y: (y * 2,), (x,))
        return torch.cond(y.sum() > 0, torch.square, torch.neg, (y,))

    step = jit(step, strict=True)
    assert [step(torch.tensor([start])).item() for start in (3.0, -6.0, 20.0, 3.0)] == [144, 12, 400, 144]


def test_an_error_before_a_branch_is_eagers(jit):
    step = jit(lambda x, index: x if x[index].sum() > 0 else -x, strict=True)
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        step(torch.ones(2), torch.tensor([7]))
    with pytest.raises(RuntimeError, match="more than one value is ambiguous"):
        jit(lambda x: x if x > 0 else -x, strict=True)(torch.ones(2))
    assert step(torch.ones(2), torch.tensor([1])).tolist() == [1, 1]


@native
def test_a_caught_error_after_writes_and_draws(jit):
    total = torch.zeros(2, 2)

    def step(matrix):
        total.add_(torch.rand(2, 2))
        try:
            return torch.linalg.cholesky(matrix) + total
        except RuntimeError:
            return total * torch.rand(())

    step = jit(step)
    for sign in SIGNS:
        yield step(sign * torch.eye(2)), total, total._version


@native(most_traces=2)
def test_counters_become_inputs_at_once(jit):
    calls, state = 0, {"time": 0.5}

    def step(x):
        nonlocal calls
        calls, state["time"] = calls + 1, state["time"] + 0.25
        return x * calls + state["time"]

    step = jit(step)
    for _ in range(5):
        yield step(torch.ones(2)), calls, state


def test_a_custom_op_is_not_run_ahead_of_time(jit):
    calls = []

    @torch.library.custom_op("branches::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    noted.register_fake(torch.empty_like)
    step = jit(lambda x: 1 if noted(x) else 2)
    assert [step(torch.ones(1)), step(torch.zeros(1))] == [1, 2] and calls == [1, 1]
    assert "after the op branches.noted" in fastexec.explain(step)


D = distributions
DISTRIBUTIONS = {
    "Categorical": lambda x: D.Categorical(logits=x),
    "Categorical of probabilities": lambda x: D.Categorical(x.softmax(-1)),
    "Normal": lambda x: D.Normal(x, x.exp()),
    "Normal of numbers": lambda x: D.Normal(x, 0.5),
    "Bernoulli": lambda x: D.Bernoulli(logits=x),
    "Uniform": lambda x: D.Uniform(x - 1, x + 1),
    "Beta": lambda x: D.Beta(x.exp(), x.sigmoid() + 1),
    "Binomial": lambda x: D.Binomial(5, logits=x),
    "Poisson": lambda x: D.Poisson(x.exp()),
    "StudentT": lambda x: D.StudentT(3.0, x),
    "Gamma": lambda x: D.Gamma(x.exp(), 2.0),
    "Dirichlet": lambda x: D.Dirichlet(x.exp()),
    "Independent": lambda x: D.Independent(D.Laplace(x, 1.0), 1),
    "MultivariateNormal": lambda x: D.MultivariateNormal(x[0], x.T @ x + torch.eye(3)),
    "MultivariateNormal of a factor": lambda x: D.MultivariateNormal(x, scale_tril=torch.diag(x[0].exp())),
    "LogNormal": lambda x: D.LogNormal(x, 1.0),
    "squashed": lambda x: D.TransformedDistribution(
        D.Normal(x, 0.3), [D.TanhTransform(cache_size=1), D.AffineTransform(1.0, 2.0)]
    ),
    "mixture": lambda x: D.MixtureSameFamily(D.Categorical(logits=x), D.Normal(x, 1.0)),
}


@in_turn("name", DISTRIBUTIONS)
def test_distributions_validate_and_draw_as_in_eager(name, compile):
    def step(x):
        distribution = DISTRIBUTIONS[name](x)
        sample = distribution.sample()
        return sample.clone(), distribution.log_prob(sample).clone()

    def story(jit):
        jitted = jit(step)
        for scale in (0.5, math.nan, 0.3):
            result = raised(jitted, scale * torch.randn(2, 3))
            yield (
                result
                if isinstance(result[0], str) or not compile
                else [each.float().round(decimals=2) for each in result]
            )

    compare(story, compile)


@native
def test_a_bad_distribution_after_a_write_leaves_eagers_state(jit):
    norm = nn.BatchNorm1d(2).requires_grad_(False)
    step = jit(lambda x, scale: D.Normal(norm(x + torch.rand(4, 2)), scale).sample())
    for scale in (1.0, -1.0, 2.0):
        yield raised(step, torch.randn(4, 2), torch.tensor(scale)), norm.running_mean, norm.num_batches_tracked
