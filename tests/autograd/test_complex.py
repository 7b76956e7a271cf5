"""Complex gradients, and the lazily conjugated and negated views that their formulas are full of."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.training_harness import assert_native, natively

WINDOW = torch.hann_window(16)


def masked(signal, weight):
    spectrum = torch.stft(signal, 16, window=WINDOW, return_complex=True)
    return torch.istft(spectrum * weight[0, :, None], 16, window=WINDOW, length=32)


def fourier_layer(signal, weight):
    return torch.fft.irfft(torch.einsum("bm,om->bo", torch.fft.rfft(signal)[:, :9], weight), n=32)


LAYERS = {
    "fourier": fourier_layer,
    "istft": masked,
    "adjoint": lambda signal, weight: (weight.mH @ weight.sin()).abs(),
    "negated": lambda signal, weight: weight.conj().imag * signal[0, :9] + weight.conj().imag.sum().exp(),
    "quotient": lambda signal, weight: (weight.exp() / (weight.conj() + 3)).angle(),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("inside", [False, True], ids=["linked", "inside the step"])
def test_training(name, inside):
    def story(jit):
        weight = nn.Parameter(torch.randn(3, 9, dtype=torch.cfloat))
        optimizer, layer = torch.optim.Adam([weight]), LAYERS[name] if inside else jit(LAYERS[name])

        def step(signal):
            optimizer.zero_grad()
            (loss := F.softplus(layer(signal, weight)).mean()).backward()
            optimizer.step()
            return loss.detach()

        run = jit(step) if inside else step
        for _ in range(3):
            yield run(torch.randn(2, 32)), weight, weight.grad, weight.grad.is_conj()

    natively(story)()


@natively
def test_lazy_arguments_and_results(jit):
    jitted = jit(lambda z, x: (z * 2, (z @ z.mH).conj(), z.conj(), x + 1))
    for _ in range(2):
        z = torch.randn(2, 2, dtype=torch.cfloat)
        for arguments in ((z, z.imag), (z.conj(), z.imag), (z.clone().conj(), z.conj().imag)):
            yield [(each, each.is_conj(), each.is_neg()) for each in jitted(*arguments)]


@natively
def test_writes_through_lazy_views(jit):
    def function(z):
        z.conj().add_(2j)
        z.conj().imag.mul_(3).add_(1)
        return z * 1

    for z in (torch.randn(3, dtype=torch.cfloat), torch.randn(3, dtype=torch.cfloat).conj()):
        yield jit(function)(z), z, z._version


def test_an_item_of_a_negated_view(jit):
    z = torch.tensor(1 + 2j)
    assert jit(lambda z: (z.conj().imag.item(), bool((z * 1).conj().imag > 0)))(z) == (-2, False)


def test_a_branch_on_a_lazy_argument(jit):
    jitted, z = jit(lambda z: z * 2 if z.imag.sum() > 0 else z * 3, strict=True), torch.tensor([1 + 2j])
    assert [jitted(each).item() for each in (z, z.conj())] == [2 + 4j, 3 - 6j]


@pytest.mark.filterwarnings("error")
@natively
def test_a_lazy_gradient_comes_in(jit):
    z = torch.randn(3, dtype=torch.cfloat, requires_grad=True)
    jitted, given = jit(lambda z: z.sin() * z), torch.randn(3, dtype=torch.cfloat)
    for grad in (given, given.conj()):
        yield torch.autograd.grad(jitted(z), z, grad)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_istft_checks_its_window_on_each_call(jit, mode):
    jitted = jit(lambda spectrum, window: torch.istft(spectrum * 2, 16, window=window))
    spectrum, with_gaps = torch.randn(9, 5, dtype=torch.cfloat, requires_grad=True), WINDOW * 0
    with mode():
        torch.testing.assert_close(jitted(spectrum, WINDOW), torch.istft(spectrum * 2, 16, window=WINDOW))
        with pytest.raises(RuntimeError, match="window overlap add min"):
            jitted(spectrum, with_gaps)
    assert_native(jitted)


@pytest.mark.filterwarnings("ignore::fastexec.SlowPathWarning")
@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.conj])
def test_a_loss_may_not_depend_on_the_phases_of_eigenvectors(jit, view):
    matrix = view(torch.randn(3, 3, dtype=torch.cfloat)).requires_grad_()
    with pytest.raises(RuntimeError, match="ill-defined"):
        jit(lambda matrix: torch.linalg.eig(matrix)[1].real.sum())(matrix).backward()
