import pytest
import torch

from tests.kernels import trials
from tests.native import instruction_sets


def pytest_itemcollected(item):
    """The kernels know nothing of torch or Python, so one instruction set is enough to test the rules on another."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if given.get("instruction_set", given.get("trial")) in instruction_sets()[1:]:
        item.add_marker("one_version")


@pytest.fixture(params=instruction_sets())
def trial(request):
    made = trials.Trial(f"{trials.SEED} {request.node.name}")
    made.instruction_set = request.param
    torch.manual_seed(made.getrandbits(32))
    return made
