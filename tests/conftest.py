import functools
import os

import pytest
import torch

import fastexec
from fastexec.state import Snapshot


@pytest.fixture(scope="session", autouse=True)
def private_disk_cache(tmp_path_factory):
    """The workers of one run share it. A folder that the developer names is kept, which makes reruns quick."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("FASTEXEC_CACHE_DIR", str(shared / "fastexec"))


@pytest.fixture(autouse=True)
def fresh_torch():
    before = Snapshot()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    before.restore()
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=[False, True], ids=["lean", "compiled"])
def jit(request):
    """`fastexec.jit` on each executor."""
    return functools.partial(fastexec.jit, compile=request.param)
