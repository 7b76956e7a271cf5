import json
import multiprocessing
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import fastexec
from tests import ranks
from tests.processes import run, run_code

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}


def test_two_ranks_with_one_disk_cache(tmp_path):
    def rank(number):
        return run(
            "-m", "tests.ranks", number, tmp_path / "store", FASTEXEC_CACHE_DIR=str(tmp_path / "cache"), **LOOPBACK
        )

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(rank, range(2)):
            assert json.loads(done.stdout.splitlines()[-1]) == list(ranks.ROUTES)
    assert any((tmp_path / "cache").rglob("*"))


def test_the_torchrun_example():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port)
    assert "2 ranks hold the same weights" in run(*launch, "-m", "examples.data_parallel", **LOOPBACK).stdout


@fastexec.jit(compile=True, strict=True)
def scaled(x):
    return x.sin() * 2


def work(function, module, results):
    torch.set_num_threads(1)
    results.put([(function(torch.ones(size)).tolist(), module(torch.ones(size, 2)).tolist()) for size in (3, 4)])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_call_known_and_new_shapes(method):
    context, module = multiprocessing.get_context(method), fastexec.jit(torch.nn.Linear(2, 2))
    scaled(torch.ones(3)), module(torch.ones(3, 2))
    results = context.Queue()
    worker = context.Process(target=work, args=(scaled, module, results), daemon=True)
    worker.start()
    got = results.get(timeout=180)
    worker.join()
    assert_close(
        got,
        [((torch.ones(size).sin() * 2).tolist(), module(torch.ones(size, 2)).tolist()) for size in (3, 4)],
        rtol=1e-5,
        atol=1e-6,
    )


def test_a_forked_worker_can_train_after_its_parent():
    """With a GPU, eager cannot either."""
    code = """
        import multiprocessing, torch, fastexec
        torch.set_num_threads(1)
        model = torch.nn.Linear(2, 1)
        jitted = fastexec.jit(model, strict=True)
        def step():
            jitted(torch.ones(2)).sum().backward()
            print(model.weight.grad.tolist(), flush=True)
        step()
        worker = multiprocessing.get_context("fork").Process(target=step)
        worker.start()
        worker.join()
    """
    assert run_code(code, CUDA_VISIBLE_DEVICES="").stdout.splitlines() == ["[[1.0, 1.0]]", "[[2.0, 2.0]]"]


def test_forks_and_small_stacks():
    """A fault here hangs or kills the process, so they share one of their own."""
    assert run("-m", "tests.forks_and_stacks").stdout.split() == ["small_stacks", "no_library", "fork_during_a_trace"]


def test_without_the_posix_functions_that_windows_lacks():
    code = """
        import os, torch
        del os.register_at_fork, os.geteuid
        import fastexec
        print(fastexec.jit(lambda x: x * 2 + 1, compile=True)(torch.ones(1)).item())
    """
    assert run_code(code).stdout.strip() == "3.0"
