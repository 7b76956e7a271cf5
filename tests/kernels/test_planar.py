"""The kernels "planar_convolution" and "planar_max_pool", and the pass that finds their calls."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fastexec.graph.calls import map_leaves
from fastexec.passes import images, layers
from tests.native import run_natively


@pytest.fixture(autouse=True)
def every_size_on_every_processor(monkeypatch):
    monkeypatch.setattr(images, "_FEWEST_POSITIONS", 1)
    monkeypatch.setattr(images, "_FEWEST_IF_SAVING", 1)
    monkeypatch.setattr(images.Convolution, "suits_channels_last", False)
    monkeypatch.setattr(layers, "image_kernels_rival_aten", lambda: True)


def check(cases, instruction_set=None, kernels=("planar_convolution",), tolerance=3e-6, threads=1):
    """Each case is a function and its arguments. All are one program, which is compared with eager in float64."""

    def run_all(*arguments):
        return [function(*given) for (function, _), given in zip(cases, arguments, strict=True)]

    arguments = [given for _, given in cases]
    expected = run_all(*map_leaves(lambda each: each if each is None else each.double(), arguments))
    torch.set_num_threads(threads)
    results, program = run_natively(run_all, *arguments, instruction_set=instruction_set)
    torch.set_num_threads(1)
    assert kernels is None or (set(program.kernels) == set(kernels) and not program.dispatched)
    for result, best, case in zip(results, expected, cases, strict=True):
        scale = max(best.nan_to_num(0, 0, 0).abs().max().item(), 4)
        note = f"{case[0]} on {[getattr(each, 'shape', None) for each in case[1]]}"
        torch.testing.assert_close(
            result.double(), best, rtol=0, atol=tolerance * scale, equal_nan=True, msg=f"{note}: {{}}".format
        )
    return program


def image(trial, *shape):
    """Half of the time a part of a larger one."""
    margin = trial.choice([0, 2])
    whole = torch.randn(shape[0], *(size + margin for size in shape[1:]))
    return whole[(slice(None), *(slice(margin, None),) * (len(shape) - 1))]


def statistics(channels):
    return torch.randn(channels), torch.rand(channels) + 0.5, torch.randn(channels), torch.randn(channels)


def block(x, weight, bias, residual, *norm, convolve, activation):
    y = convolve(x, weight, bias)
    y = F.batch_norm(y, *norm) if norm else y
    return activation(y if residual is None else residual + y)


def case(trial, x, weight, convolve=F.conv2d, **settings):
    """A convolution of these shapes, with a random choice of what may follow it."""
    x, weight, convolve = image(trial, *x), torch.randn(weight), partial(convolve, **settings)
    weight /= weight[0].numel() ** 0.5
    out = convolve(x, weight)
    bias = trial.tensor(out.shape[1:2]) if trial.flag() else None
    residual = torch.randn(out.shape) if trial.flag() and "transpose" not in convolve.func.__name__ else None
    norm = statistics(out.shape[1])[: trial.choice([0, 2, 4])]
    activation = trial.choice([lambda y: y, torch.relu, torch.relu_, F.relu6, partial(torch.clamp, max=0.5)])
    return partial(block, convolve=convolve, activation=activation), (x, weight, bias, residual, *norm)


def test_every_remainder_of_filters_and_positions(trial):
    shapes = [((1, trial.randint(1, 4), 1, width), width % 14 + 1) for width in range(1, 71)]
    shapes += [((1, 2, 1, width), filters) for filters in (1, 2) for width in range(8, 250, 16)]
    check([case(trial, x, (filters, x[1], 1, 1)) for x, filters in shapes], trial.instruction_set)


def random_case(trial, longest):
    rank, groups = trial.choice([1, 2, 2]), trial.choice([1, 1, 2, 5])
    channels, filters = (1, 1) if groups == 5 else (trial.randint(1, 4), trial.choice([1, 2, 7, 40]))
    choices = [1, 2, 3, 3, 7], [1, 1, 2, 2, 3, 4], [0, 1, 1, 5], [1, 1, 2, 6]
    taps, stride, padding, dilation = (trial.choices(each, k=rank) for each in choices)
    least = [max((tap - 1) * gap - 2 * pad, 0) for tap, gap, pad in zip(taps, dilation, padding, strict=True)]
    x = (trial.randint(1, 2), groups * channels, *(each + trial.randint(1, longest ** (3 - rank)) for each in least))
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return case(trial, x, (groups * filters, channels, *taps), F.conv1d if rank == 1 else F.conv2d, **settings)


@pytest.mark.parametrize("threads", [1, 2])
def test_strides_dilations_and_groups(trial, threads):
    check([random_case(trial, longest) for longest in [12] * 30 + [70] * 12], trial.instruction_set, threads=threads)


@pytest.mark.parametrize("threads", [1, 2])
def test_images_of_several_bands(trial, threads):
    cases = [
        case(trial, (1, 70, 41, 50), (7, 70, 3, 3), stride=2, padding=1),
        case(trial, (1, 200, 3, 700), (3, 200, 2, 2), padding=1),
        case(trial, (3, 40, 30, 31), (13, 40, 1, 1)),
        case(trial, (1, 3, 90, 110), (3, 1, 3, 3), padding=1, groups=3),
    ]
    check(cases, trial.instruction_set, threads=threads)


@pytest.mark.parametrize("threads", [1, 2])
def test_winograd_on_every_remainder(trial, threads):
    sizes = [(16 + at, 16 + at % 7, 7 + at % 5, 7 + at) for at in range(30)]
    sizes += [(64, 20, 30, 31), (65, 16, 7, 7), (150, 17, 20, 9), (16, 16, 7, 301)]
    cases = [
        case(trial, (1 + at % 2, channels, rows, columns), (filters, channels, 3, 3), padding=at % 3)
        for at, (channels, filters, rows, columns) in enumerate(sizes)
    ]
    check([*cases, case(trial, (1, 32, 9, 9), (34, 16, 3, 3), groups=2)], trial.instruction_set, threads=threads)


def test_depthwise_on_every_remainder(trial):
    cases = []
    for width in range(3, 70):
        stride = 2 if width > 36 else trial.randint(1, 2)
        x, padding = (trial.randint(1, 2), 5, trial.randint(9, 16), width), trial.choices([0, 1, 1], k=2)
        cases.append(case(trial, x, (5, 1, 3, 3), stride=stride, padding=padding, groups=5))
    check(cases, trial.instruction_set)


def test_transposed_with_the_stride_of_its_filter(trial):
    cases = [
        case(trial, (2, 5, 3, width), (5, filters, *taps), F.conv_transpose2d, stride=taps)
        for width, filters, taps in ((1, 1, (2, 2)), (9, 3, (2, 2)), (35, 4, (3, 2)), (17, 2, (1, 4)))
    ]
    check([*cases, case(trial, (1, 3, 700), (3, 2, 4), F.conv_transpose1d, stride=4)], trial.instruction_set)


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_special_values_reach_only_the_outputs_that_see_them(trial, special):
    x = torch.randn(1, 16, 10, 10)
    x[0, 1, 4, -1] = x[0, 0, 0, 0] = special

    def layer(x, weight):
        return F.conv2d(x, weight, padding=1, groups=16 // weight.shape[1]).relu()

    shapes = (16, 16, 3, 3), (3, 16, 3, 3), (16, 1, 3, 3)
    check([(layer, (x, torch.randn(each))) for each in shapes], trial.instruction_set)


def test_max_pool_on_every_remainder(trial):
    cases = []
    for width in [*range(5, 40), 130, 3000]:
        x = image(trial, *trial.choice([(2, 3), (3,)]), trial.randint(5, 50 if width == 130 else 9), width)
        x[..., 2, trial.randrange(width)] = trial.choice([torch.nan, -torch.inf, torch.inf])
        size, stride = trial.choices([2, 3], k=2), trial.choices([1, 2, 2, 3], k=2)
        settings = {"padding": trial.randint(0, 1), "dilation": trial.randint(1, 2), "ceil_mode": trial.flag()}
        cases.append((partial(F.max_pool2d, kernel_size=size, stride=stride, **settings), (x,)))
    check(cases, trial.instruction_set, ["planar_max_pool"], tolerance=0)


def two_branches(x, weight, *norm):
    return (F.batch_norm(F.conv2d(x, weight), *norm) + F.batch_norm(F.conv2d(x, weight * 2), *norm)).relu()


def reads_the_sums_again(x, weight, *norm):
    y = F.conv2d(x, weight)
    return F.batch_norm(y, *norm).relu() - y


def reads_before_a_clamp_in_place(x, weight, *norm):
    y = F.conv2d(x, weight)
    before = y * 3
    return y.relu_() - before


def adds_to_itself(x, weight, *norm):
    y = F.conv2d(x, weight)
    return y + y


def adds_into_the_other(x, weight, *norm):
    return x.sin().add_(F.conv2d(x, weight)).relu_()


def changes_the_input_meanwhile(x, weight, *norm):
    x = x * 2
    y = F.conv2d(x, weight)
    x.add_(1)
    return y + x


def has_steps_in_another_order(x, weight, *norm):
    return F.batch_norm((F.conv2d(x, weight).relu() + x).clamp(max=1), *norm)


def clamps_a_part(x, weight, *norm):
    y = F.conv2d(x, weight)
    y[:, :2].relu_()
    return y


def adds_what_broadcasts(x, weight, *norm):
    return torch.add(F.conv2d(x, weight) + x[:, :1], x, alpha=2)


def normalizes_by_the_batch(x, weight, *norm):
    return F.batch_norm(F.conv2d(x, weight), None, None, training=True)


@pytest.mark.parametrize(
    "function",
    [
        *(two_branches, reads_the_sums_again, reads_before_a_clamp_in_place, adds_to_itself, adds_into_the_other),
        *(changes_the_input_meanwhile, has_steps_in_another_order, clamps_a_part, adds_what_broadcasts),
        normalizes_by_the_batch,
    ],
)
def test_what_does_not_fit_stays_outside_the_kernel(function):
    program = check([(function, (torch.randn(2, 4, 5, 6), torch.randn(4, 4, 1, 1), *statistics(4)))], kernels=None)
    assert "planar_convolution" in program.kernels


def test_positions_that_are_read_keep_the_other_kernel():
    x, pool = torch.randn(1, 2, 8, 8), partial(F.max_pool2d, kernel_size=2, return_indices=True)
    results, program = run_natively(pool, x)
    torch.testing.assert_close(results, pool(x))
    assert "planar_max_pool" not in program.kernels


def test_weights_and_statistics_are_read_in_each_call(jit):
    model = torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU()).eval()
    jitted = jit(model.requires_grad_(False), strict=True)
    for size in range(8, 14):  # the later sizes are symbols
        x = torch.randn(1, 16, size, size + 1)
        torch.testing.assert_close(jitted(x), model(x))
        model[0].weight.numpy()[...] *= -1.1
        model[1].running_var.data.add_(0.25)
