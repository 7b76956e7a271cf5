"""Autograd cannot tell the few nodes of a Repeat from those of single trips."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastexec
from fastexec.entry import payoff
from fastexec.entry.repeat import front
from fastexec.graph.differentiation import history
from tests.entry.harness import compare, repeated
from tests.step_harness import raised

TRIPS = 30


@pytest.fixture(autouse=True)
def early_repeats(monkeypatch):
    monkeypatch.setattr(payoff, "MOST_UNROLLED", 30)
    monkeypatch.setattr(front, "TRIPS_BEFORE_REPEAT", 4)
    monkeypatch.setattr(front, "_PATHS_TO_PAY", 0)  # or a Repeat is laid aside on a busy machine


def in_a_repeat(story):
    def test():
        for jitted in compare(story, compile=True, most_traces=16):
            assert repeated(jitted) >= TRIPS // 2, fastexec.explain(jitted)

    return test


def rows(*sizes, needs_grad=False):
    return torch.randn(*sizes, dtype=torch.float64, requires_grad=needs_grad)


def encoder(jit, keeps_states):
    """A recurrent network with a head, its weights, and what it is given."""
    cell, head = nn.Linear(3, 3).double(), nn.Linear(3, 1).double()

    @jit
    def encode(inputs):
        hidden, states, outputs = torch.zeros(2, 3, dtype=torch.float64), [], []
        for x in inputs:
            hidden = cell(hidden).tanh() * x.sigmoid() + x
            outputs.append(head(hidden))
            if keeps_states:
                states.append(hidden)
        return hidden, states, outputs

    return encode, [*cell.parameters(), *head.parameters()], rows(TRIPS, 2, 3, needs_grad=True)


def failure(function, *args):
    """The class of its error, and the first words, which do not name a node."""
    name, text = raised(function, *args)
    return name, text[:40]


@pytest.mark.parametrize("keeps_states", [False, True])
def test_all_kinds_of_backward_pass(keeps_states):
    def story(jit):
        encode, weights, inputs = encoder(jit, keeps_states)
        for _ in range(2):
            hidden, states, outputs = encode(inputs)
            loss = torch.stack(outputs, 1).square().mean() + sum(each.sum() for each in states[::7])
            yield torch.autograd.grad(loss, [*weights, inputs], retain_graph=True)
            yield torch.autograd.grad(loss, weights[3], retain_graph=True)
            yield torch.autograd.grad(outputs[20].sum(), [*weights, inputs], retain_graph=True)
            yield torch.autograd.grad(hidden.sum(), weights, retain_graph=True, allow_unused=True)
            yield torch.autograd.grad(loss, [hidden, *states[15:17]], retain_graph=True)
        yield torch.autograd.grad(hidden, weights[0], rows(4, 2, 3), retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(loss, [weights[0], inputs], create_graph=True)
        yield first, torch.autograd.grad(sum(each.square().sum() for each in first), weights, retain_graph=True)
        loss.backward()
        yield [each.grad for each in weights], failure(outputs[20].sum().backward)

    assert repeated(*compare(story, compile=True, most_traces=16)) >= TRIPS


def test_a_loop_has_a_few_nodes():
    encode, _, inputs = encoder(fastexec.jit(compile=True), keeps_states=False)
    encode(inputs)
    assert len(list(history(each.grad_fn for each in encode(inputs)[2]))) < 20


@in_a_repeat
def test_hooks_see_whole_gradients_and_only_their_own_passes(jit):
    (encode, weights, inputs), seen = encoder(jit, keeps_states=True), []
    hidden, states, outputs = encode(inputs)
    for each in (states[20], outputs[21], weights[0], weights[2]):
        each.register_hook(lambda grad: seen.append(grad.clone()) or 2 * grad)
    states[22].retain_grad()
    hidden.sum().backward(retain_graph=True)
    yield sorted(seen, key=lambda each: each.numel()), [each.grad for each in weights]
    seen.clear()
    torch.stack(outputs).sum().backward()
    yield sorted(seen, key=lambda each: each.numel()), states[22].grad, inputs.grad


@in_a_repeat
def test_a_saved_tensor_that_is_overwritten(jit):
    weight, other = rows(3, needs_grad=True), rows(3, needs_grad=True)

    @jit
    def run(x):
        states = []
        for _ in range(TRIPS):
            x = (x * weight + other).tanh()
            states.append(x)
        return states

    for spoil in (lambda states: weight, lambda states: states[20]):
        states = run(rows(3))
        spoil(states).detach().mul_(0.9)
        yield failure(states[-1].sum().backward)
    yield torch.autograd.grad(states[10].sum(), weight)


@in_a_repeat
def test_trips_that_do_not_depend_on_each_other_are_freed_one_by_one(jit):
    layer, leaves = nn.Linear(3, 1).double(), [rows(3, needs_grad=True) for _ in range(3 * TRIPS)]

    @jit
    def losses_of(items):
        losses = []
        for item in items:
            losses.append(layer(item).sin().sum())
        return losses

    for items in ([each.exp() for each in leaves], list(rows(TRIPS, 3))):
        for loss in losses_of(items):
            loss.backward()
        yield layer.weight.grad, [each.grad for each in leaves]


@in_a_repeat
def test_two_states_dropout_a_number_and_a_state_in_an_attribute(jit):
    cell, state = nn.LSTMCell(3, 4).double(), SimpleNamespace()

    @jit
    def encode(inputs):
        state.hidden = memory = torch.zeros(2, 4, dtype=torch.float64)
        for step, x in enumerate(inputs):
            state.hidden, memory = cell(F.dropout(x, 0.2) * (1 + step / 10), (state.hidden, memory))
        return memory

    for uses_hidden in (False, True):
        memory = encode(rows(TRIPS, 2, 3))
        yield torch.autograd.grad((state.hidden if uses_hidden else memory).sum(), list(cell.parameters()))


def test_a_cell_that_splits_its_gates_needs_no_node_for_each_trip():
    nodes = []

    def story(jit):
        gates = nn.Linear(3, 9).double()

        @jit
        def encode(inputs):
            hidden = memory = torch.zeros(2, 3, dtype=torch.float64)
            for x in inputs:
                keep, new, show = gates(hidden + x).chunk(3, 1)
                memory = keep.sigmoid() * memory + new.tanh()
                hidden = show.sigmoid() * memory.tanh()
            return hidden, memory

        for _ in range(2):
            hidden, memory = encode(rows(TRIPS, 2, 3))
            yield torch.autograd.grad(hidden.sum(), [memory, *gates.parameters()])
        nodes.append(len(list(history([hidden.grad_fn]))))

    compare(story, compile=True)
    assert nodes[-1] < 15


@in_a_repeat
def test_backward_inside_the_function_for_several_lengths(jit):
    cell = nn.Linear(3, 3).double()
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)

    @jit
    def step(inputs):
        hidden, loss = inputs[0], 0.0
        for t in range(1, len(inputs)):
            hidden = cell(hidden).tanh()
            loss = loss + F.mse_loss(hidden, inputs[t])
        optimizer.zero_grad()
        (loss / len(inputs)).backward()
        optimizer.step()
        return loss.item()

    yield from ((step(rows(length, 2, 3)), cell.weight) for length in (TRIPS, TRIPS + 5, TRIPS + 9))


@in_a_repeat
def test_a_gradient_in_each_trip(jit):
    @jit
    def descend(x):
        for _ in range(TRIPS):
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(x.sin().square().sum(), x)
            x = x - 0.1 * slope + 0.01 * torch.randn_like(x)
        return x

    x = descend(rows(3))
    yield x, x.is_leaf


@in_a_repeat
def test_checkpoints_and_anomaly_mode_get_single_trips(jit):
    encode, weights, inputs = encoder(jit, keeps_states=False)
    yield torch.autograd.grad(encode(inputs)[0].sum(), weights[0])
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: packed.append(0) or each.detach(), lambda each: each):
        hidden = encode(inputs)[0]
    yield torch.autograd.grad(hidden.sum(), weights[0]), len(packed) >= TRIPS
    hidden = encode(inputs)[0]
    with torch.autograd.set_detect_anomaly(True):
        yield torch.autograd.grad(hidden.sum(), weights[0])


def test_a_graph_is_freed_without_the_collector():
    encode, _, inputs = encoder(fastexec.jit(compile=True), keeps_states=True)
    for _ in range(2):
        encode(inputs)
    gc.disable()
    try:
        hidden, states, outputs = encode(inputs)
        reference = weakref.ref(states[20].untyped_storage())
        del hidden, states, outputs
        assert reference() is None
    finally:
        gc.enable()


def test_the_exact_executor_adds_up_a_gradient_as_eager_does():
    def story(jit):
        cell = nn.Linear(3, 3)

        @jit
        def encode(hidden):
            for _ in range(20):
                hidden = cell(cell(hidden).tanh()).sin() + hidden
            return hidden.sum()

        yield torch.autograd.grad(encode(torch.randn(4, 3)), cell.weight)

    compare(story, compile=False)
