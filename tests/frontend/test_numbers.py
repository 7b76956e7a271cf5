"""Numbers that change from call to call: beside NumPy's scalars, in sum(), and past 64 bits."""

import enum
import math
import operator
import warnings

import numpy as np
import pytest
import torch

import fastexec
from tests.python_harness import FEW, MANY, compare, equals_eager, outcome, traced

NUMPY_TYPES = [np.bool_, np.uint8, np.int32, np.int64, np.uint64, np.float16, np.float32, np.float64, np.complex64]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]
UFUNCS = [np.add, np.maximum, np.true_divide, np.less]


@pytest.mark.parametrize("kind", NUMPY_TYPES)
@pytest.mark.parametrize("number", [int, float])
@pytest.mark.parametrize("is_item", [False, True])
def test_a_numpy_scalar_on_either_side_keeps_its_rules(kind, number, is_item):
    scalar = kind(3)
    candidates = (*ARITHMETIC, *COMPARISONS, *BITWISE, *UFUNCS)
    functions = [each for each in candidates if outcome(each, scalar, number(2)) is not TypeError]

    def both_sides(given):
        value = given.item() if is_item else given
        return [(function(scalar, value), function(value, scalar)) for function in functions]

    def story(jit):
        jitted = jit(both_sides)
        for value in map(number, (1, 2, 4, 5, 6, 7, 3, 0)):
            with np.errstate(all="ignore"):
                yield jitted(torch.tensor(value) if is_item else value)

    compare(story, strict=True)


@traced
def test_the_dtype_of_a_tensor_follows_a_numpy_factor(jit):
    wide, narrow = np.sqrt(2.0), np.float16(1.5)
    jitted = jit(lambda t: (torch.tensor(wide * t), torch.tensor([narrow * t]), torch.ones(2) * (narrow * t)), **FEW)
    yield from (jitted(step + 0.5) for step in MANY)


@traced
def test_inverting_numpys_bool_is_a_logical_not(jit):
    limit = np.float32(6)
    of_number, of_item = jit(lambda t: ~(limit < t), **FEW), jit(lambda x: ~(limit < x.item()), **FEW)
    yield from ((of_number(step + 0.5), of_item(torch.tensor(step + 0.5))) for step in MANY)


@traced
def test_powers_of_and_by_numpy_scalars(jit):
    decay = np.float32(0.5)
    jitted = jit(lambda x, t: (decay**t, t**decay, decay ** x.item(), x.item() ** decay, np.int64(2) ** t), **FEW)
    yield from (jitted(torch.tensor(step / 4), step) for step in MANY)


@traced
def test_maths_tests_of_a_numpy_result_give_pythons_bool(jit):
    jitted = jit(lambda x: [test(np.float32(2) * x.item()) for test in (math.isnan, math.isinf, math.isfinite)])
    yield from (jitted(torch.tensor(value)) for value in (1.0, math.nan, math.inf))


@traced
def test_numpy_scalars_inside_builtins(jit):
    half = np.float32(0.5)
    jitted = jit(lambda x, t: (sum([half, t, x.item()]), math.prod([half, t]), max(half, t), min([x.item(), half])))
    yield from (jitted(torch.tensor(step / 8), step / 10) for step in MANY)


@equals_eager
def test_other_kinds_of_number_compare_by_value_inside_containers(jit):
    level = enum.IntEnum("Level", {"HIGH": 9})
    jitted = jit(lambda t: ((t,) == (level.HIGH,), [t] == [10 + 0j], (t,) == (np.uint8(11),)))
    yield from map(jitted, MANY)


def test_sum_rounds_as_pythons_own(jit):
    def sums(x, big):
        items = x.tolist()
        return sum(items), sum(items, big), sum([1, big, 0.1, -big]), sum(each for each in (*items, x, 1.0, -big))

    jitted = jit(sums, strict=True, **FEW)
    for step in MANY:
        x, big = torch.tensor([1e16, step + 0.1, -1e16], dtype=torch.float64), 1e17 * step
        actual, expected = jitted(x, big), sums(x, big)
        assert actual[:3] == expected[:3] and torch.equal(actual[3], expected[3])


SEEDS = (3, 12345, 2**31, -(2**40), 2**62, 2**63 - 1, -(2**63), 0)
PAST_64_BITS = {
    "generator": lambda n: (n * 6364136223846793005 + 1442695040888963407) % 1009,
    "result": lambda n: (n * n * n, n + n, -n, abs(n), n - 1, n // -1),
    "shifts": lambda n: (n << 70, (n << 70) >> 68, (n * 0x9E3779B97F4A7C15 & 0xFFFFFFFF) ^ n, n | 1 << 62),
    "powers": lambda n: (n**5, 3 ** (n % 100), n**5 / 7, math.log(n**6 + 1)),
    "comparisons": lambda n: (n * n > 2**62, n * n == n * n + 1, max(n * n, n), min(n * n * n, n), n * n > 1e30),
    "conversions": lambda n: (float(n * n), int(n * 1e20), bool(n << 64), int(n * n), n * n * 0.5),
    "branch": lambda n: n + 1 if n * n * n > 10**30 else n - 1,
    "literal": lambda n: torch.tensor([n * n, n], dtype=torch.float64).tolist(),
}


@pytest.mark.parametrize("name", PAST_64_BITS)
def test_ints_grow_past_64_bits(jit, name):
    compute = PAST_64_BITS[name]
    jitted = jit(lambda x: compute(x.item()), strict=True)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for seed in SEEDS:
            assert repr(jitted(torch.tensor(seed))) == repr(compute(seed))


def test_big_ints_stay_in_the_program_after_a_write(jit):
    def advance(state):
        state.add_(1)
        state.fill_((state.item() * 6364136223846793005 + 1) % 2147483647)

    jitted, state, expected = jit(advance, strict=True), torch.tensor(7), torch.tensor(7)
    for _ in range(5):
        jitted(state), advance(expected)
        assert (state.item(), state._version) == (expected.item(), expected._version)
    assert "5 natively" in str(fastexec.explain(jitted))


def test_a_check_tells_big_ints_apart(jit):
    def digits(x):
        return len(str(range(x.item() * 2**62).stop))

    jitted = jit(digits, strict=True)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for x in map(torch.tensor, (0, 1, 4, 400, -4, 4, 0)):
            assert jitted(x) == digits(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_torch_takes_or_refuses_a_big_int_as_in_eager(jit, dtype):
    def scale(x, n):
        return (x * (n.item() * 4)).tolist()

    jitted, x = jit(scale, strict=True), torch.ones(2, dtype=dtype)
    for n in map(torch.tensor, (5, 2**61 + 1, 2**62, -(2**62), 6)):
        assert outcome(jitted, x, n) == outcome(scale, x, n)


def test_items_of_uint64(jit):
    def mix(x):
        return [(each * 3) % 1000 + each for each in x.tolist()]

    jitted = jit(mix, strict=True)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for values in ([1, 2], [2**64 - 1, 2**63]):
            x = torch.tensor(values, dtype=torch.uint64)
            assert jitted(x) == mix(x)


@equals_eager
def test_inputs_and_sizes_grow_past_64_bits(jit):
    jitted = jit(lambda x, n: (x.sum() + (n**20 + len(x) * 2**62) % 7, len(x) * 2**62, len(x) << 70, n**20))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield from (jitted(torch.ones(step + 1), step) for step in MANY)
