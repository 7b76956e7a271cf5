import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fastexec.passes import layers
from tests.kernels.product_cases import DTYPES, check, strided
from tests.native import instruction_sets, run_natively


@pytest.fixture(autouse=True)
def without_planar_kernels(monkeypatch):
    """They would take many of these cases. test_planar.py has theirs."""
    monkeypatch.setattr(layers, "image_kernels_rival_aten", lambda: False)


def forward(x, weight, bias=None, *, settings):
    return torch.convolution(x, weight, bias, *settings)


def backward(grad, x, weight, *, settings, wanted):
    return torch.ops.aten.convolution_backward(grad, x, weight, weight.shape[:1], *settings, wanted)


def random_case(rng, dtype, function, longest=9, widest=5):
    rank, batch = rng.randint(1, 2), rng.randint(1, 2)
    groups, channels, filters = rng.choice([1, 1, 2]), rng.randint(1, widest), rng.randint(1, widest)
    if rng.random() < 0.2:
        groups, channels, filters = rng.randint(2, 3 * widest), 1, 1
    taps, stride, padding, dilation = (
        [rng.choice(choices) for _ in range(rank)] for choices in ([1, 1, 2, 3], [1, 1, 2, 3], [0, 0, 1, 2], [1, 1, 2])
    )
    lengths = [(tap - 1) * gap + rng.randint(1, longest ** (3 - rank)) for tap, gap in zip(taps, dilation, strict=True)]
    planar, last = tuple(range(rank + 2)), (0, *range(2, rank + 2), 1)
    x = strided(rng, (batch, groups * channels, *lengths), dtype, rng.choice([planar, planar, last, None]))
    weight = torch.randn(groups * filters, channels, *taps, dtype=dtype)
    if rank == 2 and rng.random() < 0.4:
        weight = weight.contiguous(memory_format=torch.channels_last)
    settings = stride, padding, dilation, False, [0] * rank, groups
    if function is forward:
        bias = [strided(rng, (groups * filters,), dtype)] * (rng.random() < 0.7)
        return partial(forward, settings=settings), (x, weight, *bias)
    grad = torch.randn_like(forward(x, weight, settings=settings))
    wanted = rng.choice([[True] * 3, [False, True, True], [True, True, False], [True, False, False]])
    return partial(backward, settings=settings, wanted=wanted), (grad, x, weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_small_convolutions(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    cases = [random_case(rng, dtype, forward) for _ in range(40)]
    assert set(check(cases, instruction_set).kernels) == {"convolution"}


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_small_backward_pass(instruction_set, dtype):
    rng = random.Random(f"{instruction_set} {dtype}")
    cases = [random_case(rng, dtype, backward) for _ in range(30)]
    assert set(check(cases, instruction_set).kernels) == {"convolution_backward"}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("instruction_set", instruction_sets()[:-1])
def test_images_of_several_blocks(instruction_set, threads):
    rng = random.Random(f"{instruction_set} {threads}")
    cases = [random_case(rng, torch.float32, each, 36, 18) for each in (forward, backward) for _ in range(20)]
    check(cases, instruction_set, threads=threads)


def test_nan_reaches_only_the_outputs_that_see_it():
    x = torch.randn(1, 3, 9, 9)
    x[0, 1, 4, -1] = torch.nan
    convolve = partial(F.conv2d, padding=1)
    depthwise = partial(F.conv2d, padding=1, groups=3)
    check([(convolve, (x, torch.randn(5, 3, 3, 3))), (depthwise, (x, torch.randn(3, 1, 3, 3)))])


@pytest.mark.parametrize(
    ("function", "x", "weight"),
    [
        (F.conv1d, (0, 3, 8), (4, 3, 3)),
        (F.conv_transpose2d, (1, 3, 5, 5), (3, 3, 2, 2)),
        (F.conv3d, (1, 2, 4, 4, 4), (3, 2, 2, 2, 2)),
    ],
)
def test_other_convolutions_are_left_to_aten(function, x, weight):
    x, weight = torch.randn(x), torch.randn(weight)
    result, program = run_natively(function, x, weight)
    assert torch.equal(result, function(x, weight)) and program.dispatched
