"""torch's optimizers inside a jitted function."""

import copy
import functools

import pytest
import torch
from torch import nn, optim

import fastexec
from tests.step_harness import compare, in_turn, native

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "Adam": optim.Adam,
    "AMSGrad": functools.partial(optim.Adam, amsgrad=True, maximize=True, weight_decay=0.1),
    **{name: getattr(optim, name) for name in ("AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "ASGD")},
    "RMSprop": functools.partial(optim.RMSprop, momentum=0.5, centered=True),
    "Rprop": optim.Rprop,
    "Adafactor": optim.Adafactor,
}
KINDS = [(name, flag) for flag in ("loop", "foreach") for name in OPTIMIZERS]
KINDS += [(name, "fused") for name in ("SGD", "Adam", "AdamW", "Adagrad")]


def state_of(model, *optimizers):
    parameters = [(each, each._version, each.grad) for each in model.parameters()]
    return parameters, [each.state_dict() for each in optimizers]


def fill_gradients(model):
    for each in model.parameters():
        each.grad = torch.randn_like(each)


@in_turn("case", KINDS)
def test_step(case, compile):
    name, kind = case

    def story(jit):
        model = nn.Linear(3, 2)
        optimizer = OPTIMIZERS[name](model.parameters(), lr=0.1, **({} if kind == "loop" else {kind: True}))
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        optimizer.step = jit(optimizer.step)
        for _ in range(8):
            fill_gradients(model)
            optimizer.step()
            scheduler.step()
            yield state_of(model, optimizer)

    branches = name in ("RAdam", "ASGD", "Adafactor")
    compare(story, compile, most_traces=None if branches else 2)


@in_turn("fused", (False, True))
def test_a_learning_rate_in_a_tensor(fused, compile):
    def story(jit):
        model, rate = nn.Linear(3, 2), torch.tensor(0.1)
        optimizer = optim.Adam(model.parameters(), lr=rate, fused=fused)
        step = jit(optimizer.step)
        for _ in range(4):
            fill_gradients(model)
            yield step(), rate.mul_(0.5), state_of(model, optimizer)

    compare(story, compile, most_traces=2)


def training(model, optimizer, **zeroing):
    def step(x):
        optimizer.zero_grad(**zeroing)
        loss = model(x).square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, error_if_nonfinite=True)
        nn.utils.clip_grad_value_(model.parameters(), 0.03)
        optimizer.step()
        return loss.item(), norm

    return step


@native(most_traces=2)
def test_a_schedule_of_rate_and_momentum(jit):
    model = nn.Linear(3, 2)
    optimizer = optim.AdamW([{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}])
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    step = jit(training(model, optimizer, set_to_none=False))
    for _ in range(8):
        yield step(torch.randn(4, 3)), state_of(model, optimizer)
        scheduler.step()


@native
def test_a_scheduler_inside_the_step(jit):
    model = nn.Linear(3, 2)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    scheduler, train = optim.lr_scheduler.CosineAnnealingLR(optimizer, 50), training(model, optimizer)
    step = jit(lambda x: (train(x), scheduler.step()))
    for _ in range(9):
        yield step(torch.randn(4, 3)), state_of(model, optimizer), scheduler.get_last_lr(), scheduler.last_epoch


@native
def test_checkpoints_and_eager_steps_in_between(jit):
    model = nn.Linear(3, 2)
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    eager = training(model, optimizer)
    step = jit(eager)
    for turn in range(9):
        if turn == 2:
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        if turn == 5:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        if turn == 6:
            optimizer.param_groups[0]["eps"] = 0.1
        yield (eager if turn == 3 else step)(torch.randn(4, 3)), state_of(model, optimizer)


@native
def test_a_closure_and_polyak_averaging(jit):
    model, target = nn.Linear(3, 2), nn.Linear(3, 2)
    optimizer = optim.RMSprop(model.parameters())

    def step(x):
        def closure():
            optimizer.zero_grad()
            loss = model(x).abs().sum()
            loss.backward()
            return loss.detach()

        loss = optimizer.step(closure)
        with torch.no_grad():
            torch._foreach_lerp_(list(target.parameters()), list(model.parameters()), 0.1)
        return loss

    step = jit(step)
    for _ in range(3):
        yield step(torch.randn(4, 3)), state_of(model, optimizer), state_of(target)


def test_a_hook_with_side_effects_is_a_host_call_and_is_named(capsys):
    model = nn.Linear(3, 2)
    optimizer, expected = optim.SGD(model.parameters(), lr=1), model.bias.detach().clone()
    optimizer.register_step_post_hook(lambda *_: print("stepped"))
    fill_gradients(model)
    (step := fastexec.jit(optimizer.step))()
    assert "it calls print()" in fastexec.explain(step) and __file__ in fastexec.explain(step)
    assert capsys.readouterr().out == "stepped\n"
    assert torch.equal(model.bias, expected - model.bias.grad)


def test_strict_names_the_users_call(tmp_path):
    def step(x):
        torch.save(x, tmp_path / "x.pt")

    with pytest.raises(fastexec.FallbackError, match=r"test_optimizers.py:\d+\n +torch.save") as caught:
        fastexec.jit(step, strict=True)(torch.ones(1))
    assert "pybind" not in str(caught.value)
