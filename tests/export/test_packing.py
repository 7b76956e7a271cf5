"""An exported program packs the weights of its convolutions and int8 layers once."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastexec
from fastexec.standalone import native
from tests.export.helpers import exported_like_eager
from tests.kernels.test_int8 import dynamic
from tests.kernels.test_layouts import Network
from tests.native import instruction_sets


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = Network().eval(), tmp_path_factory.mktemp("packing") / "file"
    fastexec.export(model, [(torch.randn(1, 3, 16, 20),), (torch.randn(2, 3, 24, 32),)]).save(path)
    assert b"channels_last_convolution" in path.read_bytes()
    return model, path


@pytest.mark.parametrize("instruction_set", instruction_sets())
@torch.no_grad()
def test_sizes_that_want_different_forms_of_one_weight(saved, instruction_set, monkeypatch):
    monkeypatch.setattr(native, "instruction_set", lambda: instruction_set)
    model, path = saved
    program = fastexec.load(path, threads=2)
    for size in (4, 40, 8, 4):
        x = torch.randn(2, 3, size, size + 2)
        torch.testing.assert_close(program(x), model(x), rtol=1e-4, atol=1e-5)


def test_weights_that_do_not_fit_the_memory_limit_are_not_packed(saved):
    """The least limit at which a call runs has no room for them. They also give way to a later, larger call."""
    _, path = saved
    small, large = torch.randn(1, 3, 12, 12), torch.randn(1, 3, 20, 20)

    def runs(limit):
        try:
            return fastexec.load(path, memory_limit=limit)(large) is not None
        except (ValueError, fastexec.LoadError):
            return False

    least = next(limit for limit in range(1 << 17, 1 << 22, 1 << 12) if runs(limit))
    tight, free = fastexec.load(path, memory_limit=least), fastexec.load(path)
    for x in (small, large, small, large):
        assert torch.equal(tight(x), free(x))


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_int8_weights(instruction_set, monkeypatch):
    monkeypatch.setattr(native, "instruction_set", lambda: instruction_set)
    weight, scales = torch.randint(-128, 128, (150, 100), dtype=torch.int8), torch.rand(150, 1)

    def layers(x):  # two views of one weight begin at the same address
        return dynamic(x, weight, scales), dynamic(x[:, :70], weight[:, :70], scales)

    calls = [(torch.randn(rows, 100),) for rows in (2, 6, 20, 1, 200)]
    exported_like_eager(layers, calls[:2], calls[2:], rtol=0, atol=0, threads=2)


class Adapting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(16, 16, 3, 3) / 12)

    def forward(self, x, given):
        self.weight.mul_(-0.9)
        return F.conv2d(F.conv2d(x, self.weight).relu(), given)


def test_a_weight_that_is_state_or_an_argument_is_read_in_each_call():
    calls = [(torch.randn(1, 16, 16, 16), torch.randn(16, 16, 3, 3) / 12) for _ in range(3)]
    exported_like_eager(Adapting(), calls[:1], calls[1:])
