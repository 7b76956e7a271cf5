from functools import partial

import pytest
import torch

import fastexec
from fastexec.passes.rules import fourier
from tests.export.helpers import exported_like_eager
from tests.kernels.test_resampling import together
from tests.kernels.trials import FLOATS
from tests.native import run_natively

LENGTHS = [*range(1, 17), 18, 25, 27, 32, 39, 64, 77, 128, 400, 512, 960]


def check(trial, functions, tensors):
    results, program = run_natively(together(functions), *tensors, instruction_set=trial.instruction_set)
    assert "fourier" in program.kernels and not program.dispatched
    for result, expected in zip(results, together(functions)(*tensors), strict=True):
        tolerance = 10 * torch.finfo(expected.dtype).eps * expected.abs().max().item()
        torch.testing.assert_close(result, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_every_radix_and_remainder_of_lines(trial, name, monkeypatch):
    monkeypatch.setattr(fourier, "_MOST_ELEMENTS", 1 << 20)
    functions, tensors = [], []
    for lines, length in enumerate(LENGTHS):
        dtype, dim = trial.choice(FLOATS), trial.choice([0, 1])
        shape = [lines % 19 + 1, length // 2 + 1 if name == "irfft" else length]
        values = torch.randn(shape, dtype=dtype if name == "rfft" else dtype.to_complex()).movedim(1, dim)
        norm = trial.choice(["backward", "ortho", "forward"])
        functions.append(partial(getattr(torch.fft, name), n=length, dim=dim, norm=norm))
        tensors.append(trial.laid_out(values))
    torch.set_num_threads(trial.randint(1, 2))
    check(trial, functions, tensors)


def test_several_dimensions_and_both_halves_of_a_real_spectrum(trial):
    functions = [torch.fft.rfft2, torch.fft.fftn, torch.fft.irfft2, partial(torch.fft.ifft2, dim=(2, 0))]
    tensors = [torch.randn(3, 6, 10, dtype=each) for each in (torch.float32,) * 2 + (torch.complex64,) * 2]
    check(trial, functions, tensors)


@pytest.mark.parametrize("shape", [(1, 17), (64, 512)])
def test_large_primes_and_large_batches_are_left_to_aten(shape):
    x = torch.randn(shape)
    result, program = run_natively(torch.fft.rfft, x)
    assert torch.equal(result, torch.fft.rfft(x)) and program.dispatched


def test_the_spectrogram_of_a_frame_is_all_kernels():
    def spectrogram(x, window):
        return torch.stft(x, 80, 32, window=window, return_complex=True).abs() ** 2

    jitted, arguments = fastexec.jit(spectrogram, compile=True, strict=True), (torch.randn(160), torch.hann_window(80))
    torch.testing.assert_close(jitted(*arguments), spectrogram(*arguments), rtol=1e-4, atol=1e-3)
    assert "aten" not in fastexec.explain(jitted, source=True).partition("program fastexec")[2].partition("return")[0]


def test_magnitudes_at_the_ends_of_the_range(trial):
    parts = torch.tensor([0, 1e-42, 1e-30, 3, 2e38, torch.inf, -torch.inf, torch.nan])
    x = torch.view_as_complex(torch.cartesian_prod(parts, parts))
    result, program = run_natively(torch.abs, x, instruction_set=trial.instruction_set)
    torch.testing.assert_close(result, x.abs(), rtol=2e-7, atol=0, equal_nan=True)
    assert not program.dispatched


def test_an_exported_filter_needs_no_torch():
    def denoise(x, gains, turns):
        spectrum = torch.fft.rfft(x)
        filtered = gains * spectrum * torch.complex(turns.cos(), turns.sin())
        return torch.fft.irfft(filtered), spectrum.abs()

    exported_like_eager(denoise, [(torch.randn(70, 34), torch.rand(18), torch.randn(70, 18))], strict=True)
