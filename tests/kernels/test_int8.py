"""The kernel "int8_linear", and the pass that finds its calls, which are spelled here as torchao spells them."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.native import run_natively

HALVES = (torch.bfloat16, torch.float16)


def weight_only(x, weight, scales, bias=None):
    y = torch.mm(x.reshape(-1, x.shape[-1]), weight.t().to(x.dtype)) * scales.to(x.dtype).flatten()
    y = y.reshape(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


def quantized(x, lowest=-128, highest=127):
    least, greatest = x.amin([-1], True), x.amax([-1], True)
    least, greatest = torch.min(least, torch.zeros_like(least)), torch.max(greatest, torch.zeros_like(greatest))
    step = torch.max(-least, greatest) / ((highest - lowest) / 2)
    zero = torch.full_like(step, 0).to(torch.int8)
    step = step.clamp(min=torch.finfo(torch.float32).eps).float()
    return torch.clamp(torch.round(x * (1.0 / step)) + zero, lowest, highest).to(torch.int8), step


def scaled_product(whole, step, weight, scales, bias=None, dtype=torch.float32):
    sums = torch._int_mm(whole.reshape(-1, whole.shape[-1]), weight.t())
    y = ((sums.float() * step.reshape(-1, 1)).to(dtype) * scales.flatten()).reshape(*whole.shape[:-1], -1)
    return (y if bias is None else y.add_(bias)).to(dtype)


def dynamic(x, *parameters, bounds=()):
    return scaled_product(*quantized(x, *bounds), *parameters, dtype=x.dtype)


def layer(trial, columns, depth, dtype=torch.float32):
    """A weight at any address, with gaps between its rows, and its scales and perhaps a bias."""
    weight = torch.randint(-128, 128, (columns, depth + trial.choice([0, 0, 3])), dtype=torch.int8)[:, -depth:]
    return weight, torch.rand(columns, 1) / 100, *[trial.tensor([columns], dtype)] * trial.flag()


def run(trial, function, cases, kernels=("int8_linear",)):
    """The results of all cases, from one program that has only these kernels."""
    results, program = run_natively(
        lambda *cases: [function(*each) for each in cases], *cases, instruction_set=trial.instruction_set
    )
    assert set(program.kernels) == set(kernels) and not program.dispatched
    return results


def assert_same_bits(trial, function, cases, **options):
    for result, case in zip(run(trial, function, cases, **options), cases, strict=True):
        torch.testing.assert_close(result, function(*case), rtol=0, atol=0, equal_nan=True)


def remainders(trial):
    """Rows, columns and depths: each remainder of each, several blocks and panels, and each shape of tile."""
    sizes = [(rows, columns, 64) for rows, columns in itertools.product(range(1, 8), range(1, 6))]
    sizes += [(trial.randint(1, 14), depth % 35 + 2, depth) for depth in range(2, 67)]
    return [*sizes, (1, 1555, 64), (2, 300, 129), (13, 290, 700), (101, 19, 33)]


def test_weight_only_on_every_remainder(trial):
    cases = [(trial.tensor([rows, depth]), *layer(trial, *shape, depth)) for rows, *shape, depth in remainders(trial)]
    for result, (x, weight, *others) in zip(run(trial, weight_only, cases), cases, strict=True):
        expected = weight_only(x.double(), weight, *others)
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=2e-6 * max(expected.abs().max(), 10))


def test_dynamic_on_every_remainder_has_eagers_bits(trial):
    cases = [(torch.randn(rows, depth), *layer(trial, *shape, depth)) for rows, *shape, depth in remainders(trial)]
    assert_same_bits(trial, dynamic, cases)


def test_many_rows_on_every_remainder_have_eagers_bits(trial):
    """Their weight is packed. How many products are first added in 16 bits depends on the size of the activations."""
    cases = []
    for at in range(40):
        rows, columns, depth = 14 + at % 13, 64 + 3 * at, 2 + 19 * at  # with VNNI, eager is wrong at depth 1
        x = torch.randn(rows, depth) ** (1 + at % 4) + trial.choice([0, 0, 3])
        cases.append((x, *layer(trial, columns, depth)))
    assert_same_bits(trial, dynamic, cases)


def test_sums_in_16_bits_do_not_overflow(trial):
    """Small activations make long sums. Runs of large ones in them meet the largest weights."""
    x, cases = torch.zeros(18, 1024, dtype=torch.int8), []
    for row, value in enumerate((-128, -127, -86, -85, -65, -64, -16, -15, 15, 16, 63, 64, 65, 85, 86, 127)):
        x[row, 2 * row :: 32] = x[row, 2 * row + 1 :: 64] = value
    for value in (-128, 127):
        cases.append((x, torch.ones(18), torch.full((64, 1024), value, dtype=torch.int8), torch.ones(64)))
    assert_same_bits(trial, scaled_product, cases)


def test_the_largest_integers_do_not_saturate(trial):
    def extreme(rows, value):
        return torch.full((rows, 4096), value, dtype=torch.int8)

    pairs = itertools.product((-128, -65, -64, 64, 65, 127), (-128, 127))  # up to 64, pairs need no split
    cases = [(extreme(rows, a), torch.ones(rows), extreme(64, b), torch.ones(64)) for a, b in pairs for rows in (7, 14)]
    for result, (x, _, weight, _) in zip(run(trial, scaled_product, cases), cases, strict=True):
        assert torch.equal(result, (x.double() @ weight.double().t()).float())


def test_rows_that_are_hard_to_quantize(trial):
    x = torch.randn(1, 8, 40)
    x[0, 0], x[0, 1, 3], x[0, 2, 39], x[0, 3, 0] = 0, torch.nan, torch.inf, -1e30
    x[0, 4] *= 1e-9
    x[0, 5] = torch.arange(40) - 127.5  # all ties, and the lowest integer
    cases = [(x, *layer(trial, 9, 40)), (x.repeat(1, 2, 1), *layer(trial, 70, 40))]
    assert_same_bits(trial, dynamic, cases)
    assert_same_bits(trial, partial(dynamic, bounds=(-64, 63)), cases)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_types_are_at_least_as_accurate_as_eager(trial, dtype):
    cases = [(torch.randn(2, rows, 70, dtype=dtype), *layer(trial, 45, 70, dtype)) for rows in (1, 5)]
    for function, kernels in (weight_only, ["int8_linear", "chain"]), (dynamic, ["int8_linear"]):
        for result, (x, *others) in zip(run(trial, function, cases, kernels), cases, strict=True):
            best = scaled_product(*quantized(x), *others) if function is dynamic else weight_only(x.float(), *others)
            assert result.dtype is dtype
            assert (result - best).norm() <= 1.05 * (function(x, *others) - best).norm()


def test_threads_share_columns_or_panels(trial):
    torch.set_num_threads(2)
    cases = [
        (torch.randn(rows, 200), *layer(trial, columns, 200))
        for rows, columns in ((1, 1000), (9, 530), (800, 17), (20, 530), (800, 70))
    ]
    assert_same_bits(trial, dynamic, cases)


def test_the_form_for_processors_with_vnni(trial):
    def unsigned(x, weight, scales):
        whole, step = quantized(x)
        sums = torch._int_mm((whole.to(torch.int32) + 128).to(torch.uint8), weight.t())
        sums.sub_(weight.t().sum(0, keepdim=True, dtype=torch.int32) * 128)
        return sums.float() * step * scales.flatten()

    case = torch.randn(5, 48), *layer(trial, 20, 48)[:2]
    try:
        expected = unsigned(*case)
    except RuntimeError:
        pytest.skip("this torch multiplies only signed integers")
    assert torch.equal(run(trial, unsigned, [case])[0], expected)


def also_returns_the_integers(x, weight, scales):
    whole, step = quantized(x)
    return scaled_product(whole, step, weight, scales), whole


def also_returns_the_unscaled_product(x, weight, scales):
    y = F.linear(x, weight.to(x.dtype))
    return y * scales.flatten(), y


def changes_x_before_the_scales(x, weight, scales):
    y = F.linear(x, weight.to(x.dtype))
    x.mul_(2)
    return (y * scales.flatten(),)


def uses_another_step(x, weight, scales):
    whole, step = quantized(x)
    return (scaled_product(whole, step * 2, weight, scales),)


def adds_a_matrix(x, weight, scales):
    return (weight_only(x, weight, scales) + x,)


def scales_twice_after_the_bias(x, weight, scales):
    return (weight_only(x, weight, scales, x[0]) * scales.flatten() * scales,)


def rounds_in_between(x, weight, scales):
    return (dynamic(x, weight, scales).bfloat16().float(),)


@pytest.mark.parametrize(
    "function",
    [
        *(also_returns_the_integers, also_returns_the_unscaled_product, changes_x_before_the_scales),
        *(uses_another_step, adds_a_matrix, scales_twice_after_the_bias, rounds_in_between),
    ],
)
def test_what_does_not_fit_stays_outside_the_kernel(function):
    x, others = torch.randn(16, 16), (torch.randint(-128, 128, (16, 16), dtype=torch.int8), torch.rand(16, 1) / 100)
    results, program = run_natively(function, x.clone(), *others)
    torch.testing.assert_close(list(results), list(function(x.clone(), *others)), rtol=1e-5, atol=1e-3)
    assert "int8_linear" in program.kernels


def test_a_weight_is_converted_first_if_that_is_seen():
    def function(x, weight):
        converted = weight.float()
        weight.neg_()
        return x @ converted.t()

    x, weight = torch.randn(3, 16), torch.randint(-127, 128, (5, 16), dtype=torch.int8)
    result, program = run_natively(function, x, weight.clone())
    torch.testing.assert_close(result, function(x, weight), rtol=1e-4, atol=1e-3)
    assert "int8_linear" not in program.kernels


def test_the_exact_executor_keeps_eagers_product():
    case = torch.randn(3, 64), torch.randint(-128, 128, (9, 64), dtype=torch.int8), torch.rand(9, 1)
    result, program = run_natively(weight_only, *case, exact=True)
    assert torch.equal(result, weight_only(*case)) and "int8_linear" not in program.kernels
