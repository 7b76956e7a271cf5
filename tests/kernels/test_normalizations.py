import math

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.trials import FLOATS, REALS, with_gradients


def parameter(trial, shape, dtype):
    return trial.tensor(shape, dtype).requires_grad_() if trial.random() < 0.7 else None


@pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax, torch.ops.aten._safe_softmax])
def test_softmax(trial, op):
    for _ in range(10):
        x = trial.tensor(trial.shape(0, 1, 2, 2, 3, 4), trial.choice(REALS))
        trial.close(with_gradients(op), x.requires_grad_(), trial.dim(x), slack=4)
    for shape in ((64, 2), (8, 10), (3, 1100)):
        x = torch.randn(shape) * 100
        x[0], x[1, 0], x[2, 1], x[-1, -1] = -math.inf, -math.inf, math.nan, math.inf
        trial.close(op, x, -1)


def test_layer_norm(trial):
    for _ in range(20):
        dtype = trial.choice(REALS)
        x = trial.tensor(trial.shape(), dtype).requires_grad_()
        shape = x.shape[trial.randrange(x.ndim) :]
        weight, bias = parameter(trial, shape, dtype), parameter(trial, shape, dtype)
        trial.close(with_gradients(F.layer_norm), x, list(shape), weight, bias, 0.1, slack=4)


def test_layer_norm_of_constant_and_offset_lines(trial):
    x = torch.stack([torch.full((99,), 1234.567), torch.randn(99) + 100, torch.tensor([math.inf, *range(98)])])
    trial.close(F.layer_norm, x, [99])


def test_float32_parameters_beside_16_bits(trial):
    x, weight = trial.tensor((5, 40), torch.bfloat16).requires_grad_(), torch.randn(40, requires_grad=True)
    trial.close(with_gradients(F.layer_norm), x, [40], weight)


def test_group_norm(trial):
    for _ in range(6):
        dtype, groups = trial.choice(FLOATS), trial.choice((1, 2, 6))
        x = torch.randn(3, 12, *trial.shape(0, 1, 2, most=100), dtype=dtype, requires_grad=True)
        weight, bias = (torch.randn(12, dtype=dtype, requires_grad=True) for _ in range(2))
        trial.close(with_gradients(F.group_norm), x, groups, *([weight, bias] if trial.flag() else [None] * 2), 0.1)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(trial, training):
    for _ in range(8):
        dtype, channels = trial.choice(REALS), trial.choice((1, 3, 16, 37))
        x = trial.tensor((trial.randint(2, 9), channels, *trial.shape(0, 1, 2, most=20)), dtype).requires_grad_()
        running = [torch.randn(channels, dtype=dtype), torch.rand(channels, dtype=dtype) + 0.5]
        running = [None, None] if training and trial.flag() else running
        weight, bias = parameter(trial, [channels], dtype), parameter(trial, [channels], dtype)
        trial.close(with_gradients(F.batch_norm), x, *running, weight, bias, training, 0.3, 0.1, slack=4)


def test_two_threads(trial):
    torch.set_num_threads(2)
    for shape in ((301, 307), (20001, 2)):
        x = trial.tensor(shape).requires_grad_()
        trial.close(with_gradients(lambda x: F.layer_norm(x, x.shape[1:], eps=0.1).softmax(0).log_softmax(1)), x)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="its gradient has no fake kernel")
def test_weight_norm(trial):
    for dim in (0, 0, 2):
        dtype, shape = trial.choice([torch.float32, torch.float64]), trial.shape(3)
        direction = torch.randn(shape, dtype=dtype, requires_grad=True)
        gain = torch.rand([size if at == dim else 1 for at, size in enumerate(shape)], dtype=dtype, requires_grad=True)
        trial.close(with_gradients(torch._weight_norm), direction, gain, dim, slack=10)
