"""Interleaves calls with changes to the arguments, the module and global state, against eager."""

import copy

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from torch import nn
from torch.testing import assert_close

import fastexec

SETTINGS = {"shift": 0.0}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.activation, self.dropout = nn.Linear(3, 3), nn.Tanh(), nn.Dropout(0.5)
        self.register_buffer("total", torch.zeros(3))
        self.gain, self.calls, self.sizes = 1, 0, []

    def forward(self, x, other=None, *, scale=1.0):
        self.calls += 1
        self.sizes.append(len(x))
        y = self.dropout(self.activation(self.layer(x))) * self.gain * scale + SETTINGS["shift"]
        if other is not None:
            other.add_(1)
            y = y + x if other is x else y - x
        self.total = self.total + y.detach().sum(0)
        return y


CHANGES = [
    lambda module, number: module.train(number > 0),
    lambda module, number: setattr(module, "gain", number),
    lambda module, number: setattr(module, "activation", nn.ReLU() if number else nn.Sigmoid()),
    lambda module, number: setattr(module.layer, "weight", nn.Parameter(torch.full((3, 3), float(number)))),
    lambda module, number: setattr(module.layer, "bias", nn.Parameter(torch.ones(3)) if number else None),
    lambda module, number: module.layer.weight.data.mul_(0.5),
    lambda module, number: module.requires_grad_(bool(number)),
    lambda module, number: module.layer.register_forward_hook(lambda layer, args, output: output + number),
    lambda module, number: module.layer._forward_hooks.clear(),
    lambda module, number: module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True),
    lambda module, number: SETTINGS.update(shift=number),
]
NUMBERS = st.sampled_from([0, 1, 2, 1.0, -0.0, 0.5, True])
OTHERS = [lambda x: None, lambda x: x, torch.clone, torch.detach]
MODES = [torch.enable_grad, torch.no_grad, lambda: torch.autocast("cpu")]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        SETTINGS["shift"] = 0.0
        self.eager, self.model = (model := Model()), copy.deepcopy(model)
        self.jitted = fastexec.jit(self.model, strict=True)

    @rule(change=st.sampled_from(CHANGES), number=NUMBERS, through_wrapper=st.booleans())
    def change(self, change, number, through_wrapper):
        change(self.eager, number)
        change(self.jitted if through_wrapper else self.model, number)

    @rule(
        rows=st.integers(1, 2),
        transposed=st.booleans(),
        other=st.sampled_from(OTHERS),
        scale=NUMBERS,
        mode=st.sampled_from(MODES),
    )
    def call(self, rows, transposed, other, scale, mode):
        observed = []
        for route in (self.eager, self.jitted) * 2:
            torch.manual_seed(rows)
            x = torch.randn(3, rows).t() if transposed else torch.randn(rows, 3)
            with mode():
                y = route(x, other(x), scale=scale)
            route.zero_grad()
            if y.requires_grad and other is OTHERS[0]:
                y.sum().backward()
            state = dict(route.state_dict()), route.calls, route.sizes[:], route.layer.weight.grad
            observed.append((y, y.requires_grad, x, x._version, state, torch.rand(1), torch.is_grad_enabled()))
        assert_close(observed[1::2], observed[::2])


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=8, stateful_step_count=20, deadline=None, derandomize=True, database=None)
