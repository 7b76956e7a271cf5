import pytest
import torch

from tests.kernels.trials import FLOATS, Trial


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("operator", [torch.add, torch.sub, torch.mul, torch.div])
def test_arithmetic_into_a_new_tensor_or_an_operand(operator, dtype):
    trial = Trial(0)
    for _ in range(5):
        shape = trial.shape()
        first, second, out = (trial.tensor(shape, dtype) for _ in range(3))
        trial.same_bits(lambda a, b, out: operator(a, b, out=out) + 1, first, second, out)
        trial.same_bits(lambda a, b: operator(a, b, out=a) + 1, first, second)


def test_a_target_networks_update():
    def update(target, weight):
        return torch.add(target.mul_(0.995), weight, alpha=0.005, out=target) + 1

    Trial(0).close(update, torch.randn(5, 3), torch.randn(5, 3))
