"""The C++ kernels against eager, on each instruction set.

FASTEXEC_TEST_SEED picks other random cases, and FASTEXEC_TEST_SANITIZE=1 adds a run under AddressSanitizer.
"""

import functools
import math
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from fastexec.compiler import kernels
from tests.kernel_harness import INSTRUMENT, ISAS, Case, build, strided

SEED = int(os.environ.get("FASTEXEC_TEST_SEED", "0"))
NON_FINITE = (math.nan, math.inf, -math.inf)
EAGER_ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    # oneDNN's float32 GELU turns +inf into NaN. ATen's own, which float64 uses, keeps it.
    "gelu": lambda x: F.gelu(x.double()).float(),
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
}
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
rng = random.Random(SEED)
generator = torch.Generator().manual_seed(SEED)


def randn(*sizes, scale=1.0):
    return torch.randn(sizes, generator=generator) * scale


def any_layout(rank):
    order = rng.sample(range(rank), rank) if rng.random() < 0.6 else None
    return {
        "order": order,
        "gap": rng.choice((0, 0, 3)),
        "step": rng.choice((1,) * 7 + (2,)),
        "offset": rng.randrange(5),
    }


def scrambled(values):
    return strided(values, **any_layout(values.dim()))


def spoiled(values):
    for special in NON_FINITE:
        values[tuple(rng.randrange(size) for size in values.shape)] = special
    return values


def matmul_case(name, a, b, bias=None, *, out=None, alpha=1, beta=1, activation=None, threads=1):
    if bias is None:
        expected = alpha * (a @ b)
    else:
        expected = (torch.addmm if a.dim() == 2 else torch.baddbmm)(bias, a, b, alpha=alpha, beta=beta)
    case = Case(f"matmul-{name}")
    operands = case.output(EAGER_ACTIVATIONS[activation](expected), **(out or {})), case.input(a), case.input(b)
    options = {"alpha": alpha, "beta": beta, "activation": activation, "threads": threads, "force": True}
    case.statement = kernels.matmul(*operands, bias=case.input(bias), **options)
    return case


def weights(k, n, transposed):
    return strided(randn(k, n, scale=max(k, 1) ** -0.5), order=(1, 0) if transposed else None, offset=1)


def matmul_cases():
    for index in range(18):
        batch = rng.choice(((), (), (rng.randint(1, 4),)))
        m, n, k = (rng.randint(1, rng.choice((4, 20, 90))) for _ in range(3))
        bias = rng.choice((None, (n,), (n,), (m, 1), (), (*batch, m, n)))
        yield matmul_case(
            f"random{index}",
            scrambled(randn(*batch, m, k)),
            scrambled(randn(*batch, k, n, scale=k**-0.5)),
            None if bias is None else scrambled(randn(*bias)),
            out=any_layout(len(batch) + 2),
            alpha=rng.choice((1, 1, -0.5)),
            beta=rng.choice((1, 1, 2.5)),
            activation=rng.choice((None, rng.choice(kernels.ACTIVATIONS))),
        )
    # Large enough for prefetching, bands, slabs and threads, with a remainder in each dimension.
    for m, n, k, transposed, threads in [
        (1, 1030, 403, True, 2),
        (9, 75, 1501, True, 3),
        (7, 1101, 62, True, 2),
        (1, 1030, 403, False, 2),
        (9, 261, 349, False, 1),
        (29, 1301, 51, False, 3),
        (3, 9, 40, True, 7),
        (2, 70, 1400, False, 1),
        (131, 21, 750, True, 2),
        (301, 21, 70, False, 2),
    ]:
        name = f"{m}x{n}x{k}-{'nk' if transposed else 'kn'}"
        a, b, bias = strided(randn(m, k)), weights(k, n, transposed), strided(randn(n))
        yield matmul_case(name, a, b, bias, activation="tanh", threads=threads)
    for batch in (3, 4):
        yield matmul_case(
            f"{batch}-batches-2-threads", randn(batch, 20, 70), randn(batch, 70, 90, scale=0.1), threads=2
        )
    yield matmul_case("gradient", strided(randn(70, 8), order=(1, 0)), strided(randn(8, 33)))
    yield matmul_case("expanded", randn(1, 1).expand(5, 19), randn(19, 1).expand(19, 21))
    yield matmul_case("no-rows", randn(0, 5), randn(5, 3), randn(3))
    yield matmul_case("no-depth", randn(3, 0), randn(0, 5))
    yield matmul_case("no-depth-with-bias", randn(3, 0), randn(0, 5), randn(5), beta=2)
    yield matmul_case("beta-zero", randn(3, 5), randn(5, 4), torch.full((4,), math.nan), beta=0)
    for m, k, transposed in [(7, 150, True), (8, 7, True), (7, 19, False)]:
        a, b = spoiled(strided(randn(m, k))), spoiled(weights(k, 21, transposed))
        a[0] = 0  # meets the infinities in b
        yield matmul_case(f"non-finite-{k}", a, b, spoiled(randn(21)), activation="relu")


def activation_cases():
    powers = torch.logspace(-30, 30, 241)
    x = torch.cat([torch.linspace(-110, 110, 4001), randn(2000), powers, -powers, torch.tensor([0, *NON_FINITE])])
    for activation in kernels.ACTIVATIONS:
        case = matmul_case(activation, torch.ones(1, 1), x[None], activation=activation)
        # Eager's GELUs lose their relative precision in the negative tail.
        case.tolerance = {"rtol": 1e-6, "atol": 1e-6 if "gelu" in activation else 1e-35}
        yield case


def attention_case(name, query, key, value, mask=None, *, out=None, is_causal=False, scale=None, threads=1, lse=True):
    group = query.shape[1] // key.shape[1]
    expected = flash_attention(
        query.contiguous(),
        key.repeat_interleave(group, 1).contiguous(),
        value.repeat_interleave(group, 1).contiguous(),
        is_causal=is_causal,
        attn_mask=None if mask is None else mask.contiguous(),
        scale=scale,
    )
    case = Case(f"attention-{name}")
    outputs = case.output(expected[0], **(out or {})), case.output(expected[1], order=(0, 2, 1)) if lse else None
    options = {"is_causal": is_causal, "scale": scale, "threads": threads, "force": True}
    case.statement = kernels.attention(
        *outputs, *map(case.input, (query, key, value)), mask=case.input(mask), **options
    )
    return case


def attention_cases():
    for index in range(12):
        batch, key_heads, group = rng.randint(1, 2), rng.randint(1, 3), rng.choice((1, 1, 3))
        queries, keys, width = (rng.randint(1, rng.choice(limits)) for limits in [(1, 9, 40), (9, 70), (8, 70)])
        mask = rng.choice((None, (queries, keys), (batch, 1, 1, keys), (1, key_heads * group, queries, keys)))
        if mask is not None:
            mask = scrambled(randn(*mask).masked_fill(randn(*mask) > 0.5, -math.inf))
        yield attention_case(
            f"random{index}",
            scrambled(randn(batch, key_heads * group, queries, width)),
            *(scrambled(randn(batch, key_heads, keys, width)) for _ in range(2)),
            mask,
            out=any_layout(4),
            is_causal=rng.random() < 0.4,
            scale=rng.choice((None, 0.2)),
            lse=rng.random() < 0.5,
        )
    yield attention_case("decoding", randn(1, 9, 1, 64), *randn(2, 1, 3, 1031, 64), randn(1, 9, 1, 1031), threads=2)
    yield attention_case("blocks", randn(1, 2, 11, 8), *randn(2, 1, 2, 3000, 8))
    yield attention_case("causal-blocks", *randn(3, 1, 3, 70, 16), is_causal=True, threads=2)
    for name, hidden in [("infinite", -math.inf), ("lowest", torch.finfo().min)]:
        mask = torch.zeros(5, 5).index_fill(0, torch.tensor([1, 4]), hidden)
        yield attention_case(f"hidden-rows-{name}", *randn(3, 1, 2, 5, 8), mask)
    for index, name in enumerate(("query", "key", "value", "mask")):
        operands = [*randn(3, 2, 3, 5, 8), randn(2, 3, 5, 5)]
        spoiled(operands[index])
        yield attention_case(f"non-finite-{name}", *operands, lse=False)


def convolution_case(name, x, weight, bias, *, out=None, activation=None, threads=1, **given):
    settings = {"stride": [1], "padding": [0], "dilation": [1], "groups": 1} | given
    expected = (F.conv1d if x.dim() == 3 else F.conv2d)(x.contiguous(), weight.contiguous(), bias, **settings)
    case = Case(f"convolution-{name}")
    operands = case.output(EAGER_ACTIVATIONS[activation](expected), **(out or {})), *map(case.input, (x, weight, bias))
    case.statement = kernels.convolution(*operands, **settings, activation=activation, threads=threads, force=True)
    return case


def filters(*sizes, order=None):
    return strided(randn(*sizes, scale=math.prod(sizes[1:]) ** -0.5), order=order, offset=1)


def convolution_cases():
    for index in range(14):
        rank, groups = rng.randint(1, 2), rng.choice((1, 1, 3))
        channels, outputs = (rng.randint(1, rng.choice((2, 20))) for _ in range(2))
        taps, stride, dilation = ([rng.randint(1, limit) for _ in range(rank)] for limit in (4, 2, 2))
        extents = [(count - 1) * gap + rng.randint(1, 40 // rank**2) for count, gap in zip(taps, dilation, strict=True)]
        orders = (None, (0, *range(2, rank + 2), 1))
        yield convolution_case(
            f"random{index}",
            scrambled(randn(rng.randint(1, 3), groups * channels, *extents)),
            filters(groups * outputs, channels, *taps, order=rng.choice(orders)),
            rng.choice((None, scrambled(randn(groups * outputs)))),
            out={"order": rng.choice(orders), "offset": rng.randrange(5)},
            activation=rng.choice((None, rng.choice(kernels.ACTIVATIONS))),
            stride=stride,
            padding=[rng.randint(0, 3) for _ in range(rank)],
            dilation=dilation,
            groups=groups,
        )
    for name, order in [("channels-first", None), ("channels-last", (0, 2, 3, 1))]:
        for kind, x, weight, options in [
            ("blocks", (1, 19, 13, 15), (21, 19, 3, 3), {"padding": [1], "threads": 2}),
            ("depthwise", (2, 37, 9, 8), (37, 1, 3, 2), {"padding": [1, 2], "stride": [2, 1], "groups": 37}),
            ("pointwise", (2, 19, 3, 5), (7, 19, 1, 1), {}),
            ("tall", (2, 5, 21, 1), (7, 5, 3, 1), {"padding": [1, 0]}),
        ]:
            operands = strided(randn(*x), order), filters(*weight, order=order), strided(randn(weight[0]))
            yield convolution_case(f"{kind}-{name}", *operands, out={"order": order}, activation="silu", **options)
    yield convolution_case("deep", randn(1, 300, 23), filters(40, 300, 5), None, threads=3)
    yield convolution_case("no-batch", randn(0, 3, 9), filters(4, 3, 3), None)
    yield convolution_case("non-finite", spoiled(randn(2, 3, 19)), filters(4, 3, 3), spoiled(randn(4)), padding=[1])


CASES = [*matmul_cases(), *activation_cases(), *attention_cases(), *convolution_cases()]


@pytest.fixture(scope="module", params=ISAS)
def functions(request):
    if not ISAS[request.param].available():
        pytest.skip(f"this CPU has no {request.param}")
    return build(CASES, ISAS[request.param])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_kernel_matches_eager(functions, case):
    case.check(functions[case.name])


def test_kernels_run_at_once_on_threads_with_small_stacks(functions):
    # 128 KB for a kernel, and the rest for Python. The sanitizer pads every frame.
    previous = threading.stack_size(2**23 if os.environ.get(INSTRUMENT) else 192 * 1024)
    try:
        with ThreadPoolExecutor(3) as pool:
            for case in CASES:
                list(pool.map(case.check, [functions[case.name]] * 3))
    finally:
        threading.stack_size(previous)


@pytest.mark.skipif(os.environ.get("FASTEXEC_TEST_SANITIZE") != "1", reason="slow: set FASTEXEC_TEST_SANITIZE=1")
def test_kernels_are_clean_under_address_sanitizer():
    compiler = os.environ.get("CXX", "g++")
    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    settings = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0", INSTRUMENT: "1"}
    command = [sys.executable, "-m", "pytest", "-qs", f"{__file__}::{test_kernel_matches_eager.__name__}"]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:6000]
