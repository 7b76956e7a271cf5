import functools
import gc
import os
import signal
import threading

import pytest
import torch

import fastexec
from fastexec import threads
from fastexec.artifact import keys as artifact_keys
from fastexec.state import Snapshot

# Or each of the many processes that the tests start would compile fastexec again, and torch too if uv installed it.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_finish():
    """Spares each full collection the million objects of torch, its test databases and transformers."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extensions report leaks


@pytest.fixture(scope="session", autouse=True)
def private_disk_cache(tmp_path_factory):
    """The workers of one run share it. A folder that the developer names is kept, which makes reruns quick."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("FASTEXEC_CACHE_DIR", str(shared / "fastexec"))


@pytest.fixture(autouse=True)
def own_stored_traces(monkeypatch, request):
    """No test finds the traces that another has stored, so their order does not matter. They do share programs."""
    monkeypatch.setattr(artifact_keys, "PYTHON", (*artifact_keys.PYTHON, request.node.nodeid))


@pytest.fixture(autouse=True)
def fresh_torch():
    before = Snapshot()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(True)  # the first torch.compile turns it off
    yield
    before.restore()
    torch.set_default_dtype(torch.float32)


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_raises():
    """A shell starts a job in the background with SIGINT ignored, and the tests that send it would never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_threads_of_earlier_tests(monkeypatch):
    """Inductor leaves an idle thread behind, which would change how later tests' draws are traced."""
    earlier, may_draw = set(threading.enumerate()) - {threading.current_thread()}, threads._may_draw
    monkeypatch.setattr(threads, "_may_draw", lambda thread: thread not in earlier and may_draw(thread))
    threads._count_that_may_draw.cache_clear()


@pytest.fixture(params=[True, False], ids=["native", "without_library"])
def native_guards(request, monkeypatch):
    """Whether the library checks guards. If not, it is as if that part of it were missing."""
    if not request.param:
        monkeypatch.setattr("fastexec.entry.native.extension", lambda: None)
    return request.param


@pytest.fixture(params=[False, True], ids=["lean", "compiled"])
def jit(request):
    """`fastexec.jit` on each executor."""
    return functools.partial(fastexec.jit, compile=request.param)
