"""Which calls get a kernel. Nothing here is compiled."""

import pytest
import torch

from fastexec.compiler import kernels
from fastexec.compiler.kernels import rule
from fastexec.compiler.kernels.operand import Operand


def operand(*sizes, dtype=torch.float32):
    return Operand("pointer", sizes, torch.empty(sizes, device="meta").stride(), dtype)


def matmul(m, n, k, *, dtype=torch.float32, threads=1, **options):
    operands = operand(m, n, dtype=dtype), operand(m, k, dtype=dtype), operand(k, n, dtype=dtype)
    return kernels.matmul(*operands, threads=threads, **options)


def attention(queries, keys, **options):
    query, key = operand(1, 4, queries, 16), operand(1, 4, keys, 16)
    return kernels.attention(query, None, query, key, key, is_causal=False, scale=None, threads=1, **options)


def convolution(channels, *image):
    x, weight = operand(1, channels, *image), operand(channels, channels, *(3 for _ in image))
    return kernels.convolution(x, x, weight, None, stride=[1], padding=[1], dilation=[1], groups=1, threads=1)


@pytest.fixture(autouse=True)
def ordinary_x86(monkeypatch):
    monkeypatch.setattr(rule, "_has_x86_vectors", lambda: True)
    monkeypatch.setattr(rule, "_zen_under_mkl", lambda: None)


def test_few_rows_and_small_work_get_kernels():
    assert all([matmul(1, 50257, 768), matmul(768, 768, 8), matmul(64, 64, 64)])
    assert all([attention(9, 9), attention(1, 4096), convolution(16, 100), convolution(512, 8)])


def test_large_work_keeps_the_library():
    assert not any([matmul(4096, 1536, 384), attention(128, 128), attention(32, 8192), convolution(64, 56, 56)])


@pytest.mark.parametrize("zen", [4, 5])
def test_a_slow_blas_widens_the_rule_as_far_as_it_was_measured(monkeypatch, zen):
    monkeypatch.setattr(rule, "_zen_under_mkl", lambda: zen)
    assert bool(matmul(256, 2048, 2048)) == (zen == 5)
    assert all([matmul(4096, 1536, 384), attention(128, 128)])
    assert not any([matmul(4096, 4096, 4096), attention(1024, 1024), convolution(64, 56, 56)])


def test_other_cpus_take_only_tiny_work(monkeypatch):
    monkeypatch.setattr(rule, "_has_x86_vectors", lambda: False)
    assert all([matmul(4, 32, 32), attention(8, 8), convolution(4, 16)])
    assert not any([matmul(1, 768, 768), attention(1, 1024), convolution(16, 100)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16, torch.int64])
def test_other_dtypes_keep_the_library(dtype):
    assert matmul(4, 4, 4, dtype=dtype, force=True) is None


def test_unsupported_calls_keep_the_library():
    assert matmul(4, 4, 4, alpha=0, force=True) is None
    assert attention(4, 4, mask=operand(4, 4, dtype=torch.bool), force=True) is None
    assert attention(1, 100_000, force=True) is None
    assert convolution(2, 4, 4, 4) is None


def test_only_large_work_uses_threads():
    assert matmul(4, 32, 32, threads=8) == matmul(4, 32, 32)
    assert matmul(1, 3072, 768, threads=8) == matmul(1, 3072, 768, threads=8, force=True) != matmul(1, 3072, 768)


def test_mistakes_are_reported():
    with pytest.raises(ValueError, match="unknown activation 'swish'"):
        matmul(4, 4, 4, activation="swish")
    with pytest.raises(ValueError, match="cannot broadcast"):
        matmul(4, 4, 4, bias=operand(3))
