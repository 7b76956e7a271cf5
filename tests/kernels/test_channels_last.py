"""The kernels for convolutions on images whose channels come last. test_layouts.py has the pass that chooses them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fastexec.passes import image_gradients, images, layers
from tests.kernels import test_planar
from tests.kernels.trials import with_gradients
from tests.native import run_natively


@pytest.fixture(autouse=True)
def every_size_on_every_processor(monkeypatch):
    monkeypatch.setattr(images, "_kernel_for", lambda layer, is_exported: images.CHANNELS_LAST)
    monkeypatch.setattr(image_gradients, "_LEAST_WORK", 0)
    monkeypatch.setattr(layers, "image_kernels_rival_aten", lambda: True)


@pytest.fixture(params=["small squares", "large squares"])
def squares(request, monkeypatch):
    is_exported = request.param == "large squares"
    monkeypatch.setattr(layers, "with_image_layers", partial(layers.with_image_layers, is_exported=is_exported))


def with_channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def case(trial, *shapes, **settings):
    """Half of the time the image is some of the channels of one with channels last, and else it must be reordered."""
    function, (x, weight, bias, residual, *norm) = test_planar.case(trial, *shapes, **settings)
    if trial.flag():
        x, weight = with_channels_last(torch.cat([x, x], 1))[:, -x.shape[1] :], with_channels_last(weight)
    return function, (x, weight, bias, residual, *norm)


def check(cases, trial, **options):
    program = test_planar.check(cases, trial.instruction_set, kernels=None, **options)
    assert program.kernels.count(images.CHANNELS_LAST) == len(cases)
    assert set(program.dispatched) <= {"native_batch_norm"}  # which changes the layout of a 1-d image, so stays apart


def test_every_remainder_of_filters_pixels_and_depth(trial):
    cases = [
        case(trial, (1, filters % 9 + 1, 2, filters % 13 + 1), (filters, filters % 9 + 1, 1, 1))
        for filters in range(1, 71)
    ]
    check(cases, trial)


def random_case(trial, longest, is_transposed):
    rank, groups = trial.choice([1, 2, 2]), trial.choice([1, 1, 2, 5])
    channels, filters = trial.randint(1, 5), trial.choice([1, 7, 16, 40])
    choices = [1, 2, 3, 3, 7], [1, 1, 2, 2, 3, 5], [0, 1, 1, 5], [1, 1, 2, 6]
    taps, stride, padding, dilation = (trial.choices(each, k=rank) for each in choices)
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    least = [max((tap - 1) * gap - 2 * pad, 0) for tap, gap, pad in zip(taps, dilation, padding, strict=True)]
    weight, convolve = (groups * filters, channels, *taps), (F.conv1d, F.conv2d)[rank - 1]
    if is_transposed:
        least, settings["output_padding"] = [2 * each for each in padding], [trial.randrange(each) for each in stride]
        weight, convolve = (groups * channels, filters, *taps), (F.conv_transpose1d, F.conv_transpose2d)[rank - 1]
    x = (trial.randint(1, 3), groups * channels, *(each + trial.randint(1, longest ** (3 - rank)) for each in least))
    return case(trial, x, weight, convolve, **settings)


@pytest.mark.parametrize(("is_transposed", "threads"), [(False, 1), (False, 2), (True, 1), (True, 2)])
def test_strides_dilations_and_groups(trial, is_transposed, threads):
    check([random_case(trial, longest, is_transposed) for longest in [6] * 16 + [24] * 4], trial, threads=threads)


def test_weights_that_are_packed_panel_by_panel(trial):
    check(
        [case(trial, (1, 300, 9, 70), (490, 300, 1, 8)), case(trial, (2, 3, 32, 48), (33, 3, 16, 16), stride=16)], trial
    )


def test_winograd_on_every_remainder(trial, squares):
    sizes = [(16 + at, 16 + 3 * at, 9 + at % 5, 9 + at) for at in range(18)]
    sizes += [(65, 16, 12, 12), (150, 70, 20, 9), (16, 16, 7, 301), (280, 260, 17, 17)]
    cases = [
        case(trial, (1 + at % 2, channels, rows, columns), (filters, channels, 3, 3), padding=at % 4)
        for at, (channels, filters, rows, columns) in enumerate(sizes)
    ]
    cases.append(case(trial, (1, 20, 15, 15), (20, 33, 3, 3), F.conv_transpose2d, padding=(0, 3)))
    check(cases, trial, tolerance=1e-5, threads=trial.randint(1, 2))


def test_depthwise_on_every_remainder(trial):
    cases = []
    for width in range(7, 47):
        channels, (taps, stride) = 9 + width, [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (3, 3), (2, 1)][width % 7]
        settings = {"stride": stride, "padding": trial.choice([0, taps // 2, taps // 2, 4]), "groups": channels}
        dilation = 2 if width % 11 == 0 and taps < 5 else 1
        x = (trial.randint(1, 2), channels, trial.randint(7, 9), width)
        cases.append(case(trial, x, (channels, 1, taps, taps), dilation=dilation, **settings))
    check(cases, trial, threads=trial.randint(1, 2))


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_special_values_reach_only_the_outputs_that_see_them(trial, squares, special):
    x = torch.randn(1, 32, 12, 12)
    x[0, 1, 4, -1] = x[0, 0, 0, 0] = special

    def layer(x, weight):
        return F.conv2d(x, weight, padding=1, groups=32 // weight.shape[1]).relu()

    check([(layer, (x, torch.randn(each))) for each in ((32, 32, 3, 3), (3, 32, 3, 3), (32, 1, 3, 3))], trial)


def test_a_jitted_forward_pass_keeps_zeros_exact():
    """Or a ReLU after it would let other gradients through than eager's does."""
    x, weight = torch.randn(2, 32, 24, 24), torch.randn(32, 32, 3, 3)
    x[..., 5:18, 3:14] = 0
    assert torch.equal(run_natively(F.conv2d, x, weight)[0] == 0, F.conv2d(x, weight) == 0)


def gradients_of(trial, x, weight, convolve=F.conv2d, special=None, **settings):
    x, weight = torch.randn(x), torch.randn(weight)
    if special is not None:
        x[0, 1, 0, 0] = special
    bias = torch.randn(convolve(x, weight, **settings).shape[1])
    x, weight = (with_channels_last(each) if trial.flag() else each for each in (x, weight))
    return partial(convolve, **settings), [
        x.requires_grad_(special is None),
        weight.requires_grad_(),
        bias.requires_grad_(),
    ]


@pytest.mark.parametrize("threads", [1, 2])
def test_gradients(trial, threads):
    cases = [gradients_of(trial, (2, at % 7 + 1, 5, 4 + at), (16 + 5 * at, at % 7 + 1, 2, 3)) for at in range(12)]
    cases += [
        gradients_of(trial, (4, 16 + 3 * at, 16, 15 + at), (16 + 7 * at, 16 + 3 * at, 3, 3), padding=at % 3)
        for at in range(6)
    ]
    cases += [
        gradients_of(trial, (3, 5, 30, 41), (20, 5, 3, 4), stride=(2, 3), padding=(4, 1), dilation=(2, 1)),
        gradients_of(trial, (2, 9, 3000), (17, 9, 5), F.conv1d, stride=2),
        gradients_of(trial, (2, 20, 9, 9), (33, 20, 1, 1)),
        gradients_of(trial, (2, 18, 6, 7), (18, 5, 4, 3), F.conv_transpose2d, stride=2, padding=1, output_padding=1),
    ]
    torch.set_num_threads(threads)
    for convolve, arguments in cases:
        trial.close(with_gradients(convolve), *arguments)
    assert images.WEIGHT_GRADIENT in run_natively(with_gradients(convolve), *arguments)[1].kernels


def test_nan_reaches_only_the_gradients_that_see_it(trial):
    convolve, arguments = gradients_of(trial, (4, 16, 18, 18), (16, 16, 3, 3), special=torch.nan)
    trial.close(lambda x, weight, bias: torch.autograd.grad(convolve(x, weight, bias).sum(), weight), *arguments)
