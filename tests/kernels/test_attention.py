import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.product_cases import DTYPES, check, strided
from tests.native import instruction_sets, run_natively

flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def forward(query, key, value, mask=None, *, causal=False, scale=None):
    return flash(query, key, value, is_causal=causal, attn_mask=mask, scale=scale)


def backward(grad, query, key, value, mask=None, *, causal=False, scale=None):
    saved = forward(query, key, value, mask, causal=causal, scale=scale)
    return flash_backward(grad, query, key, value, *saved, 0.0, causal, attn_mask=mask, scale=scale)


def random_case(rng, dtype, queries, keys, width, function=forward):
    batch, key_heads, group = rng.randint(1, 2), rng.randint(1, 2), rng.choice([1, 1, 3])
    order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3)])
    shapes = [(batch, key_heads * group, queries, width), *[(batch, key_heads, keys, width)] * 2]
    operands = [strided(rng, shape, dtype, order) for shape in shapes]
    if rng.random() < 0.6:
        sizes = [rng.choice([1, each]) for each in shapes[0][:3]][rng.choice([0, 0, 2]) :]
        mask = torch.randn(*sizes, keys).masked_fill(torch.rand(*sizes, keys) < 0.3, -torch.inf)
        if sizes[-1] > 1:
            mask[..., 1, :] = -torch.inf  # a query that sees nothing
        operands.append(mask.to(dtype))
    if function is backward:
        operands.insert(0, rng.choice([strided(rng, shapes[0], dtype), torch.ones((), dtype=dtype).expand(shapes[0])]))
    return partial(function, causal=rng.random() < 0.4, scale=rng.choice([None, 0.3])), tuple(operands)


def small_cases(rng, dtype, function):
    shapes = [(1, 1, 1), (1, 19, 8), (1, 40, 16), (2, 33, 5), (8, 8, 16), (5, 3, 4), (13, 13, 12), (17, 9, 3)]
    return [random_case(rng, dtype, *shape, function) for shape in shapes for _ in range(3)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_small_attention(instruction_set, dtype):
    cases = small_cases(random.Random(f"{instruction_set} {dtype}"), dtype, forward)
    assert set(check(cases, instruction_set).kernels) == {"attention"}


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_small_backward_pass(instruction_set, dtype):
    cases = small_cases(random.Random(f"{instruction_set} {dtype}"), dtype, backward)
    assert set(check(cases, instruction_set).kernels) == {"attention", "attention_backward"}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("instruction_set", instruction_sets()[:-1])
def test_long_sequences(instruction_set, threads):
    rng = random.Random(f"{instruction_set} {threads}")
    shapes = [(1, 2500, 64), (3, 700, 32), (70, 70, 32), (150, 131, 20), (100, 260, 64)]
    cases = [random_case(rng, dtype, *shape) for shape in shapes for dtype in (torch.float32, *DTYPES[:3])]
    cases += [random_case(rng, torch.float32, *shape, backward) for shape in shapes for _ in range(2)]
    check(cases, instruction_set, threads=threads)


def test_a_float32_mask_on_bfloat16():
    operands = (*torch.randn(3, 1, 2, 9, 16).bfloat16(), torch.randn(9, 9))
    check([(forward, tuple(each.clone() for each in operands))])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize(("length", "causal"), [(3, False), (20, True), (100, True)])
def test_nan_and_infinity_spread_as_in_eager(length, causal, operand, value):
    operands = [torch.randn(1, 2, length, 8) for _ in range(3)]
    operands[operand][0, 1, -1, 2] = value
    for function, given in ((forward, operands), (backward, (torch.randn(1, 2, length, 8), *operands))):
        results, _ = run_natively(partial(function, causal=causal), *given)
        torch.testing.assert_close(results, function(*given, causal=causal), equal_nan=True, atol=1e-4, rtol=1e-4)


def test_the_public_function_reaches_the_kernel():
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    operands = torch.randn(1, 4, 8, 16), torch.randn(1, 2, 8, 16), torch.randn(1, 2, 8, 16)
    assert list(check([(attend, operands)]).kernels) == ["attention"]
