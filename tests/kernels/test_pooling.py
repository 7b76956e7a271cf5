import functools
import math

import torch
import torch.nn.functional as F

from tests.kernels.trials import FLOATS, REALS, with_gradients


def images(trial, dtype, **options):
    shape = [*trial.shape(1, 2, most=40), trial.randint(5, 12), trial.randint(5, 12)]
    x = trial.tensor(shape, dtype, **options)
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 and trial.flag() else x.contiguous()


def windows(trial):
    size = trial.choices((1, 2, 3), k=2)
    padding = [trial.randint(0, each // 2) for each in size]
    return {
        "kernel_size": size,
        "stride": trial.choice((None, 1, (2, 3))),
        "padding": padding,
        "ceil_mode": trial.flag(),
    }


def test_max_pool(trial):
    for _ in range(10):
        x = images(trial, trial.choice(FLOATS), among=(math.nan, -math.inf, -0.0) * 3, ties=trial.flag())
        pool = functools.partial(F.max_pool2d, **windows(trial), dilation=trial.randint(1, 2))
        trial.same_bits(functools.partial(pool, return_indices=True), x)
        trial.same_bits(with_gradients(pool), x.requires_grad_())


def test_mean_pool(trial):
    for _ in range(10):
        x = images(trial, trial.choice(REALS)).requires_grad_()
        divisors = {"count_include_pad": trial.flag(), "divisor_override": trial.choice((None, None, 3))}
        trial.close(with_gradients(functools.partial(F.avg_pool2d, **windows(trial), **divisors)), x)
        trial.close(with_gradients(F.adaptive_avg_pool2d), x, [trial.randint(2, 13), trial.randint(1, 5)])


def test_channels_last_on_every_remainder(trial):
    for channels in range(16, 35, 3):
        x = trial.tensor((2, channels, 6, 7), among=(math.nan, -math.inf, -0.0) * 3, ties=True)
        x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
        pool = functools.partial(F.max_pool2d, **windows(trial))
        trial.same_bits(functools.partial(pool, return_indices=True), x.detach())
        trial.same_bits(with_gradients(pool), x)
        trial.close(pool, x.detach())
        x = torch.randn_like(x).requires_grad_()
        trial.close(
            with_gradients(functools.partial(F.avg_pool2d, **windows(trial), count_include_pad=trial.flag())), x
        )
        trial.close(with_gradients(F.adaptive_avg_pool2d), x, [4, 3])


def test_the_gradient_of_a_large_max_pool(trial):
    torch.set_num_threads(2)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        x = torch.randn(5, 33, 40, 40).contiguous(memory_format=memory_format).requires_grad_()
        trial.same_bits(with_gradients(functools.partial(F.max_pool2d, kernel_size=3, stride=2)), x)


def test_two_threads(trial):
    torch.set_num_threads(2)
    trial.close(lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 3)), torch.randn(7, 15, 28, 28))
