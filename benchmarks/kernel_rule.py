"""Products, attention and convolutions against eager, on both sides of the sizes at which a kernel declines.

    python -m benchmarks.kernel_rule [products] [attention] [convolutions] [--threads 2] [--dtype bfloat16]

Where a kernel runs, its speed-up should be 1 or more. The thresholds are the `beats_aten` functions of the kernels.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate

import fastexec
from examples.timing import best_seconds
from fastexec.thunder.fusion import regions_in

import thunder

Case = tuple[str, Callable[..., Any], tuple[torch.Tensor, ...]]


def products() -> Iterator[Case]:
    """`nt` is a linear layer, `nn` its input's gradient, and `tn` its weight's."""
    layers = itertools.product((1, 8, 32, 256), ((64, 64), (384, 1536), (2048, 2048)))
    others = [(1536, 8, 384), (4096, 512, 1), (4096, 32, 32), (4096, 3, 64), (32, 16384, 32), (1024, 1024, 1024)]
    for (m, k, n), layout in itertools.product([*((m, *rest) for m, rest in layers), *others], ("nt", "nn", "tn")):
        a = torch.randn(k, m).t() if layout[0] == "t" else torch.randn(m, k)
        b = torch.randn(n, k).t() if layout[1] == "t" else torch.randn(k, n)
        yield f"{m}x{k}x{n} {layout}", lambda a, b: a @ b, (a, b)


def attention() -> Iterator[Case]:
    lengths = [(1, 4096), (8, 8), (32, 4096), (64, 64), (512, 512), (2048, 2048), (4096, 4096)]
    for (queries, keys), causal in itertools.product(lengths, (False, True)):
        if queries == keys or not causal:
            operands = tuple(torch.randn(1, length, 4, 64).transpose(1, 2) for length in (queries, keys, keys))
            attend = partial(F.scaled_dot_product_attention, is_causal=causal)
            yield f"{queries} queries, {keys} keys{', causal' * causal}", attend, operands


def convolutions() -> Iterator[Case]:
    # Batch, channels, side, filters, taps, stride and groups.
    layers = [(1, 3, 32, 16, 3, 1, 1), (1, 32, 14, 64, 3, 1, 1), (1, 64, 28, 64, 3, 1, 1), (1, 256, 7, 256, 3, 1, 1)]
    layers += [(1, 4, 84, 32, 8, 4, 1), (1, 3, 224, 64, 7, 2, 1), (1, 96, 28, 192, 1, 1, 1), (64, 1, 28, 16, 3, 1, 1)]
    layers += [
        (64, 16, 4, 32, 3, 1, 1),
        (32, 32, 14, 64, 3, 2, 1),
        (1, 32, 14, 32, 3, 1, 32),
        (1, 96, 56, 96, 3, 1, 96),
    ]
    for (batch, channels, side, filters, taps, stride, groups), last in itertools.product(layers, (False, True)):
        operands = torch.randn(batch, channels, side, side), torch.randn(filters, channels // groups, taps, taps)
        order = torch.channels_last if last else torch.contiguous_format
        name = f"{batch}x{channels}x{side}x{side} to {filters}, {taps}/{stride}/{groups}{', channels last' * last}"
        convolve = partial(F.conv2d, stride=stride, padding=taps // 2, groups=groups)
        yield name, convolve, tuple(each.contiguous(memory_format=order) for each in operands)


def measure(case: Case, dtype: torch.dtype) -> tuple[str, str, float, float]:
    name, function, operands = case
    operands = tuple(each.to(dtype) for each in operands)
    jitted = thunder.jit(lambda *given: function(*given), executors=[fastexec.compile_executor])
    times = best_seconds({"eager": partial(function, *operands), "ours": partial(jitted, *operands)}, rounds=5)
    declined = any(region.program.dispatched for region in regions_in(thunder.last_traces(jitted)))
    return name, "ATen" if declined else "kernel", times["ours"] * 1e6, times["eager"] / times["ours"]


def main() -> None:
    families = {each.__name__: each for each in (products, attention, convolutions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(families))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for name in options.families:
        rows = [measure(case, getattr(torch, options.dtype)) for case in families[name]()]
        print(tabulate(rows, headers=(name, "runs", "µs", "speed-up"), floatfmt=".2f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
