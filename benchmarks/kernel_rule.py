"""The sweep behind ``fastexec.compiler.kernels.rule``: each kernel against the library call that it would replace.

    python -m benchmarks.kernel_rule [matmul] [attention] [convolution] [--threads 1 2]

Set ATEN_CPU_CAPABILITY to avx2 or default to measure the other builds.
"""

import argparse
import ctypes
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch._inductor.codecache import CppCodeCache

from fastexec.compiler import kernels
from fastexec.compiler.kernels.operand import Operand

LIBRARY_CALL = 3e-6  # seconds that a region spends on leaving its native code for a library call
TIE = 1.15  # smaller ratios are within the noise


@dataclass
class Problem:
    name: str
    tensors: list[torch.Tensor]
    emit: Callable[..., str | None]  # takes an Operand for each tensor, then threads and force
    library: Callable[[], object]

    def statement(self, threads: int, force: bool) -> str | None:
        operands = [
            Operand(f"tensors[{index}]", tuple(tensor.shape), tensor.stride(), tensor.dtype)
            for index, tensor in enumerate(self.tensors)
        ]
        return self.emit(*operands, threads=threads, force=force)


def matmul(m: int, n: int, k: int, layout: str) -> Problem:
    """``nk`` is a linear layer, ``kn`` its input's gradient, ``tn`` its weight's, and ``tt`` has both transposed."""
    a = torch.randn(k, m).t() if layout in ("tn", "tt") else torch.randn(m, k)
    b = torch.randn(n, k).t() if layout in ("nk", "tt") else torch.randn(k, n)
    out = torch.empty(m, n)
    return Problem(f"{m}x{n}x{k} {layout}", [out, a, b], kernels.matmul, lambda: torch.mm(a, b, out=out))


def matmuls() -> Iterator[Problem]:
    for layout, (n, k), m in itertools.product(
        ("nk", "kn"), ((64, 64), (250, 250), (1536, 384), (2048, 2048)), (1, 8, 16, 32, 64, 256)
    ):
        yield matmul(m, n, k, layout)
    for (m, n), k in itertools.product(((192, 64), (1536, 384), (2048, 2048)), (1, 8, 32, 128)):
        yield matmul(m, n, k, "tn")
    for shape in ((4096, 1, 512), (4096, 8, 512), (4096, 32, 32), (4096, 64, 3), (4, 4, 65536), (32, 32, 16384)):
        yield from (matmul(*shape, layout) for layout in ("nk", "kn", "tn"))
    for shape in ((4096, 1536, 384), (4096, 384, 1536), (128, 8192, 2048), (3, 3, 3), (4, 32, 32), (7, 19, 33)):
        yield from (matmul(*shape, layout) for layout in ("nk", "kn", "tn"))
    yield from (matmul(*shape, "tt") for shape in ((8, 64, 64), (8, 1024, 1024), (1024, 8, 1024), (64, 64, 64)))


def attention(heads: int, queries: int, keys: int, width: int, is_causal: bool) -> Problem:
    query, key, value = (torch.randn(1, length, heads, width).transpose(1, 2) for length in (queries, keys, keys))

    def emit(out: Operand, *inputs: Operand, **options) -> str | None:
        return kernels.attention(out, None, *inputs, is_causal=is_causal, scale=None, **options)

    return Problem(
        f"{heads} heads, {queries}x{keys}x{width}{' causal' if is_causal else ''}",
        [torch.empty_like(query), query, key, value],
        emit,
        lambda: F.scaled_dot_product_attention(query, key, value, is_causal=is_causal),
    )


def attentions() -> Iterator[Problem]:
    for length, width, is_causal in itertools.product((8, 32, 64, 128, 512), (32, 128), (False, True)):
        yield attention(12, length, length, width, is_causal)
    for queries, keys in itertools.product((1, 8, 32), (128, 1024, 2048, 8192)):
        yield attention(12, queries, keys, 64, False)
    yield attention(4, 8, 8, 16, True)
    yield attention(1, 64, 1024, 64, False)


def convolution(inputs: int, outputs: int, image: tuple[int, ...], taps: int, groups: int, last: bool) -> Problem:
    layout = torch.channels_last if last else torch.contiguous_format
    window = (taps if image[0] > 1 else 1, taps)
    x = torch.randn(1, inputs, *image).contiguous(memory_format=layout)
    weight, bias = (
        torch.randn(outputs, inputs // groups, *window).contiguous(memory_format=layout),
        torch.randn(outputs),
    )
    settings = {"stride": [1], "padding": [count // 2 for count in window], "dilation": [1], "groups": groups}
    library = functools.partial(F.conv2d, x, weight, bias, **settings)
    return Problem(
        f"{inputs} to {outputs} in {groups}, {image[0]}x{image[1]}, {taps} taps{', channels last' if last else ''}",
        [library(), x, weight, bias],
        functools.partial(kernels.convolution, **settings),
        library,
    )


def convolutions() -> Iterator[Problem]:
    images = ((1, 32), (1, 1024), (8, 8), (56, 56))
    channels = ((3, 16, 1), (32, 32, 1), (256, 256, 1), (64, 64, 64))
    for image, (inputs, outputs, groups), last in itertools.product(images, channels, (False, True)):
        yield convolution(inputs, outputs, image, 3, groups, last)
    for last in (False, True):
        yield convolution(64, 64, (14, 14), 1, 1, last)
        yield convolution(64, 64, (14, 14), 3, 16, last)
        yield convolution(512, 512, (1, 8), 3, 1, last)
        yield convolution(64, 64, (28, 28), 3, 64, last)
        yield convolution(1, 8, (1, 16000), 31, 1, last)


SWEEPS = {"matmul": matmuls, "attention": attentions, "convolution": convolutions}


def build(statements: list[str | None]) -> ctypes.CDLL:
    lines = ["#include <torch/csrc/inductor/cpp_prefix.h>", kernels.prelude()]
    for index, statement in enumerate(statements):
        loop = f'while (count--) {{ {statement} asm volatile("" ::: "memory"); }}'
        lines.append(f'extern "C" void repeat_{index}(float** tensors, int count) {{ {loop} }}')
    return CppCodeCache.load("\n".join(lines))


def race(problem: Problem, repeat_kernel: Callable) -> tuple[float, float]:
    """Seconds a call for the kernel and for the library, each the best of interleaved batches."""
    addresses = (ctypes.c_void_p * len(problem.tensors))(*(tensor.data_ptr() for tensor in problem.tensors))

    def repeat_library(count: int) -> None:
        for _ in range(count):
            problem.library()

    def seconds(repeat: Callable[[int], None], count: int) -> float:
        start = time.perf_counter()
        repeat(count)
        return (time.perf_counter() - start) / count

    repeat_library(1)
    count = max(1, int(2e-3 / seconds(repeat_library, 1)))
    rivals = functools.partial(repeat_kernel, addresses), repeat_library
    kernel, library = zip(*([seconds(rival, count) for rival in rivals] for _ in range(7)), strict=True)
    return min(kernel), min(library) + LIBRARY_CALL


def sweep(problems: list[Problem], threads: int) -> None:
    torch.set_num_threads(threads)
    library = build([p.statement(threads, force=False) or p.statement(threads, force=True) for p in problems])
    rows, gains = [], []
    for index, problem in enumerate(problems):
        ours, theirs = race(problem, getattr(library, f"repeat_{index}"))
        gain, chosen = theirs / ours, problem.statement(threads, force=False) is not None
        verdict = "a loss" if chosen and gain < 1 / TIE else "left over" if not chosen and gain > TIE else ""
        rows.append([problem.name, ours * 1e6, theirs * 1e6, gain, "kernel" if chosen else "library", verdict])
        gains += [gain] * chosen
    print(tabulate(rows, [f"{threads} thread(s)", "kernel, µs", "library, µs", "gain", "rule", ""], floatfmt=".2f"))
    if gains:
        print(f"The rule takes {len(gains)} of {len(rows)}: ", end="")
        print(f"geometric mean gain {statistics.geometric_mean(gains):.2f}, least {min(gains):.2f}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(SWEEPS), help=", ".join(SWEEPS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    for kind, threads in itertools.product(arguments.kinds, arguments.threads):
        sweep(list(SWEEPS[kind]()), threads)
