from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.native import run_natively


def images(trial):
    """Of one or two dimensions and of every remainder. Some are parts of larger ones."""
    for width in [*range(1, 20), 70]:
        whole = torch.randn(2, 3, *[trial.randint(2, 6)] * trial.flag(), width + 1)
        yield whole[..., 1:] if trial.flag() else whole[:1, 1:, ..., :-1].clone()


def together(functions):
    return lambda *tensors: [function(x) for function, x in zip(functions, tensors, strict=True)]


def test_nearest(trial):
    tensors, functions = list(images(trial)), []
    for x in tensors:
        factors = [trial.randint(1, 8) for _ in x.shape[2:]]
        sizes = [size * factor for size, factor in zip(x.shape[2:], factors, strict=True)]
        functions.append(partial(F.interpolate, **{"size": sizes} if trial.flag() else {"scale_factor": factors}))
    trial.same_bits(together(functions), *tensors)


@pytest.mark.parametrize("aligns", [False, True])
def test_linear(trial, aligns):
    tensors, functions = list(images(trial)), []
    for x in tensors:
        target = {"size": [trial.randint(1, 40) for _ in x.shape[2:]]} if trial.flag() else {"scale_factor": 2}
        functions.append(
            partial(F.interpolate, mode="linear" if x.ndim == 3 else "bilinear", align_corners=aligns, **target)
        )
    trial.close(together(functions), *tensors)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding(trial, mode):
    tensors, functions = [], []
    for x in images(trial):
        pads = [trial.randrange(size) for size in reversed(x.shape[2:]) for _ in range(2)]
        functions.append(partial(F.pad, pad=pads, mode=mode))
        tensors.append(x if trial.flag() else x[0].clone())
    trial.same_bits(together(functions), *tensors)


def test_channels_last_on_every_remainder(trial):
    tensors = [torch.randn(2, 4, 5, channels).movedim(-1, 1) for channels in range(16, 33)]
    moves = [partial(F.interpolate, scale_factor=(2, 3))]
    moves += [partial(F.pad, pad=(1, 3, 2, 0), mode=mode) for mode in ("reflect", "replicate")]
    trial.same_bits(together(trial.choices(moves, k=len(tensors))), *tensors)
    blends = [partial(F.interpolate, size=(9, 3), mode="bilinear", align_corners=trial.flag()) for _ in tensors]
    trial.close(together(blends), *tensors)


def test_pixel_shuffles(trial):
    for factor, batch in (1, [2]), (2, []), (3, [2, 1]):
        coarse = trial.tensor([*batch, 2 * factor**2, 3, 9])
        trial.same_bits(partial(F.pixel_shuffle, upscale_factor=factor), coarse)
        trial.same_bits(partial(F.pixel_unshuffle, downscale_factor=factor), F.pixel_shuffle(coarse, factor))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_scale_that_the_sizes_do_not_tell_is_left_to_aten(mode):
    x, function = torch.randn(1, 2, 4, 4), partial(F.interpolate, scale_factor=2.1, mode=mode)
    result, program = run_natively(function, x)
    assert torch.equal(result, function(x)) and program.dispatched
