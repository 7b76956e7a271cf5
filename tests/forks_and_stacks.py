"""Checks for test_processes.py that would hang or kill the process if they failed."""

import gc
import os
import signal
import threading
import warnings
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import fastexec
from fastexec.entry import native

import thunder


def on_small_stack(work):
    """The stack has musl's default size. Eager's own products overflow half of that on Intel's AVX-512."""
    results, before = [], threading.stack_size(128 * 1024)
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    threading.stack_size(before)
    thread.join()
    return results[0]


def attend(query, key):
    return scaled_dot_product_attention(query, key, key) * 2 + 1


def small_stacks():
    query, key = torch.randn(1, 1, 8, 16), torch.randn(1, 1, 2048, 16, requires_grad=True)
    for compile in (False, True):
        jitted = fastexec.jit(attend, compile, strict=True)
        for _ in range(2):
            got = on_small_stack(torch.no_grad()(lambda jitted=jitted: jitted(query, key)))
            assert_close((got, got.requires_grad), (attend(query, key), False))
        assert thunder.cache_hits(jitted) == 1


def no_library():
    jitted = fastexec.jit(lambda x: x + 1)
    with mock.patch.object(native, "extension", lambda: None), warnings.catch_warnings(record=True) as caught:
        assert on_small_stack(lambda: jitted(torch.ones(1))).item() == 2
    assert "stack is too small" in str(caught[0].message)


def fork_during_a_trace():
    """The trace has written to `log` and paused the collector, and goes on only once the fork has begun."""
    log, tracing, forking = [], threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)

    @torch.library.custom_op("forks::pause", mutates_args=())
    def pause(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @pause.register_fake
    def _(x):
        tracing.set()
        forking.wait()
        return torch.empty_like(x)

    jitted = fastexec.jit(lambda x: log.append(1) or pause(x), strict=True)
    thread = threading.Thread(target=jitted, args=(torch.ones(1),))
    thread.start()
    tracing.wait()
    if not (child := os.fork()):
        signal.alarm(120)
        before = len(log)
        right = gc.isenabled() and jitted(torch.ones(2)).tolist() == [1, 1] and len(log) == before + 1
        os._exit(not right)
    thread.join()
    assert (os.waitpid(child, 0)[1], log) == (0, [1])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for check in (small_stacks, no_library, fork_during_a_trace):
        check()
        print(check.__name__, flush=True)
