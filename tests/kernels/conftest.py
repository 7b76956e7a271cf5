import pytest
import torch

from tests.kernels import trials
from tests.native import instruction_sets


@pytest.fixture(params=instruction_sets())
def trial(request):
    made = trials.Trial(f"{trials.SEED} {request.node.name}")
    made.instruction_set = request.param
    torch.manual_seed(made.getrandbits(32))
    return made
