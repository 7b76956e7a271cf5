"""When a kernel beats the library, and when it pays to use threads. ``benchmarks.kernel_rule`` measures both.

A library call has a fixed cost, and it packs its operands, which few rows cannot repay. Large work repays both.
"""

import functools
import re
from pathlib import Path

import torch

FEW_ROWS = 32
SMALL_MATMUL = 2**20  # multiply-adds
SMALL_CONVOLUTION = 6_000_000
# Without x86 vectors, the kernels win only by saving the call.
PORTABLE_WORK = 2**14
# With more keys, the scores of too few queries fit on the stack, and the keys are read too often.
MOST_KEYS = 2048
# How far the kernels stay ahead of MKL on AMD's Zen.
LARGEST_WEIGHT_ON_ZEN_4 = 2**20
LARGEST_WEIGHT_ON_ZEN_5 = 2**22
LONGEST_SEQUENCE = 512
# About 3 µs of arithmetic: a few times what it costs to start and join a thread.
WORK_PER_THREAD = 400_000


def effort(m: int, n: int, k: int) -> int:
    """The multiply-adds of a product. Below eight rows or columns, reading the other operand sets the time."""
    return max(m, n) * max(min(m, n), 8) * k


def threads_for(work: int, threads: int) -> int:
    """One thread or all: GNU OpenMP ends the threads that a smaller team leaves out, and must start them again."""
    return threads if work >= WORK_PER_THREAD * min(threads, 4) else 1


def matmul_wins(m: int, n: int, k: int) -> bool:
    if not _has_x86_vectors():
        return m * n * k <= PORTABLE_WORK
    if min(m, n, k) <= FEW_ROWS or m * n * k <= SMALL_MATMUL:
        return True
    if _zen_under_mkl() == 4:
        return n * k <= LARGEST_WEIGHT_ON_ZEN_4
    return _zen_under_mkl() == 5 and min(m, n) * k <= LARGEST_WEIGHT_ON_ZEN_5


def attention_wins(heads: int, queries: int, keys: int, width: int) -> bool:
    if not _has_x86_vectors():
        return heads * queries * keys * width <= PORTABLE_WORK
    if queries <= FEW_ROWS and min(queries, 8) * keys <= 8 * MOST_KEYS:
        return True
    return _zen_under_mkl() is not None and max(queries, keys) <= LONGEST_SEQUENCE


def convolution_wins(batch: int, groups: int, filters: int, positions: int, depth: int) -> bool:
    """``filters`` are those of one group, each with ``depth`` weights."""
    # Gathering a patch costs as much as applying 16 filters to it.
    work = batch * groups * max(filters, 16) * positions * depth
    if not _has_x86_vectors():
        return work <= PORTABLE_WORK
    return work <= SMALL_CONVOLUTION or batch * positions <= FEW_ROWS


def _has_x86_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@functools.cache
def _zen_under_mkl() -> int | None:
    """Return 4 or 5 on those generations of AMD's Zen, where MKL stays well below the FMA rate at any size."""
    if not torch.backends.mkl.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return None
    try:
        description = Path("/proc/cpuinfo").read_text()
    except OSError:
        return None
    family = re.search(r"AuthenticAMD\ncpu family\s*: (\d+)\n", description)
    # Zen 3 is of family 25 too, but has no AVX-512.
    return {"25": 4, "26": 5}.get(family[1]) if family else None
