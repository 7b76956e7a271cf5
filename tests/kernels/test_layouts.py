"""The pass that keeps a chain of convolutions in channels last."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastexec
from fastexec.passes import layers
from tests.kernels.trials import Trial, with_gradients
from tests.native import run_natively


@pytest.fixture(autouse=True)
def on_every_processor(monkeypatch):
    monkeypatch.setattr(layers, "image_kernels_rival_aten", lambda: True)


def convolve(x, weight):
    return F.conv2d(x, weight[:, : x.shape[1]].contiguous(), padding=1)


def copies_in(program):
    return sum(row[1] == "chain" and row[7] == "copy" for row in program.data["instructions"])


def in_place_on_some_channels(y):
    y[:, :16].sigmoid_()
    y[:, 16:].mul_(y[:, :16])
    return y


def written_by_another_operator(y):
    z = y.tanh()
    y.cumsum_(2)
    y.add_(z)
    return y


STAYING = {
    "elementwise": lambda y: F.silu(y) * F.hardswish(y) + F.leaky_relu(y),
    "in place": lambda y: F.silu(y, inplace=True).add_(1),
    "squeeze and excite": lambda y: y * y.mean((2, 3), keepdim=True).sigmoid(),
    "split and join": lambda y: torch.cat([y[:, 16:].tanh(), y[:, :16]], 1),
    "pooling": lambda y: F.avg_pool2d(F.max_pool2d(y, 3, 1, 1), 2, 1),
    "upsampling": lambda y: F.interpolate(F.interpolate(y, scale_factor=2), (11, 13), mode="bilinear"),
    "padding": lambda y: F.pad(F.pad(y, (1, 2, 0, 1), mode="reflect"), (1, 0, 1, 0)),
}
LEAVING = {
    "some channels in place": in_place_on_some_channels,
    "another operator": written_by_another_operator,
    "crop": lambda y: y[:, :, 1:, 2:].tanh() + y.tanh()[:, :, 1:, 2:],
    "shuffle": lambda y: y.view(2, 2, 16, 9, 10).transpose(1, 2).reshape(y.shape),
    "transpose": lambda y: y.transpose(2, 3).tanh().contiguous(),
    "channels by hand": lambda y: F.layer_norm(y.permute(0, 2, 3, 1), (32,)).permute(0, 3, 1, 2),
    "tokens": lambda y: (y.flatten(2).mT + 1).softmax(-1).mT.reshape(y.shape),
    "one entry": lambda y: y * y[1:] + y[:, 3:4],
}


@pytest.mark.parametrize("name", [*STAYING, *LEAVING])
def test_what_lies_between_convolutions(name):
    def network(x, weight):
        y = convolve(convolve(x, weight).relu(), weight)
        return convolve(convolve((STAYING | LEAVING)[name](y), weight).relu(), weight)

    x, weight = torch.randn(2, 32, 9, 10), torch.randn(32, 32, 3, 3) / 17
    result, program = run_natively(network, x, weight)
    torch.testing.assert_close(result, network(x, weight), rtol=1e-4, atol=1e-4, check_stride=True)
    if name in STAYING:
        assert "planar_convolution" not in program.kernels and not program.dispatched
        assert copies_in(program) == (4 if name == "padding" else 2)  # into the chain and out of it


def test_images_that_are_seen_outside_keep_their_layout():
    def network(x, weight, total):
        y = convolve(x, weight)
        z = convolve(y, weight)
        total.add_(z)
        x.mul_(2)
        y.relu_()
        return y, z.tanh(), convolve(convolve(x, weight) + total, weight)

    Trial().close(network, torch.randn(1, 16, 8, 8), torch.randn(16, 16, 3, 3) / 12, torch.randn(1, 16, 8, 8))


def test_a_chain_in_one_dimension():
    def network(x, weight):
        for gap in 1, 2, 4:
            x = (x + F.conv1d(F.pad(x, (2 * gap, 0)), weight, dilation=gap).tanh()).relu()
        return F.conv1d(F.max_pool1d(x, 2), weight), F.avg_pool2d(x, 2), x.mean(2)

    x, weight = torch.randn(2, 20, 110), torch.randn(20, 20, 3) / 8
    Trial().close(network, x, weight)
    assert run_natively(network, x, weight)[1].kernels.count("channels_last_convolution") == 4


def test_one_convolution_is_not_reordered_unless_that_repays():
    x = torch.randn(1, 32, 32, 32)
    for taps, settings, kernel in (
        (3, {}, "planar"),
        (3, {"dilation": 12}, "channels_last"),
        (8, {"stride": 8}, "channels_last"),
    ):
        program = run_natively(partial(F.conv2d, padding=12, **settings), x, torch.randn(32, 32, taps, taps))[1]
        assert f"{kernel}_convolution" in program.kernels


def test_a_backward_pass_through_pooling():
    def network(x, first, second):
        return F.avg_pool2d(F.max_pool2d(convolve(convolve(x, first).tanh(), second).tanh(), 2), 2).flatten(1)

    weights = [(torch.randn(32, each, 3, 3) / 17).requires_grad_() for each in (4, 32)]
    x = torch.randn(8, 4, 16, 16)
    Trial().close(with_gradients(network), x, *weights)
    assert run_natively(with_gradients(network), x, *weights)[1].kernels.count("channels_last_weight_gradient") == 2


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU())
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1, groups=16))
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(32, 3, 4, 2, 1))

    def forward(self, x):
        first, second = self.stem(x).chunk(2, 1)
        return self.head(torch.cat([first, self.block(second) + second], 1))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_sizes_and_weights_that_change(memory_format):
    model = Network().eval().to(memory_format=memory_format)
    jitted = fastexec.jit(model, compile=True, strict=True)
    for size in range(16, 28, 2):  # the later sizes are symbols
        x = torch.randn(size // 8, 3, size, size + 4).contiguous(memory_format=memory_format)
        torch.testing.assert_close(jitted(x), model(x), rtol=1e-4, atol=1e-4, check_stride=True)
        model.block[0].weight.numpy()[...] *= -1.1
        model.block[2].weight.data.add_(0.25)
    listing = fastexec.explain(jitted, source=True)
    assert "channels_last_convolution" in listing and "planar_convolution" not in listing
