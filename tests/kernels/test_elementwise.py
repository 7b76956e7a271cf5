"""Each elementwise rule against eager: its values over the whole range, its promotion, and what it must decline."""

import math

import pytest
import torch
import torch.nn.functional as F

import fastexec
from tests.native import instruction_sets, run_natively
from tests.step_harness import assert_one_program

aten = torch.ops.aten
FLOATS = [torch.float32, torch.float64]
HALVES = [torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *HALVES]
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.0,
    -2.0,
    2.5,
    3.0,
    -3.0,
    1e-40,
    -1e-10,
    1e30,
    math.inf,
    -math.inf,
    math.nan,
]


def ordinary(dtype, count=301, seed=0):
    values = torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    if dtype is torch.bool:
        return values > 0
    return (values * 3).to(dtype) if dtype.is_floating_point else (values * 40).long().to(dtype)


def pair(dtype):
    """Each special value meets each other one."""
    special = torch.tensor(SPECIAL if dtype.is_floating_point else [0, 1, -1, 7, -128, 2**31 - 1, -(2**63)]).to(dtype)
    grids = torch.meshgrid(special, special, indexing="ij")
    return [torch.cat([grid.flatten(), ordinary(dtype, seed=seed)]) for seed, grid in enumerate(grids)]


def whole_range(dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(0, 256, (4000 * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    scales = [torch.randn(2000, dtype=dtype, generator=generator) * scale for scale in (1, 30, 1e4)]
    edges = torch.tensor([88.7, 89.3, -89.3, -103, 709.7, 710.4, -745, 8, 0.125, math.pi, math.pi / 2], dtype=dtype)
    return torch.cat([pair(dtype)[seed % 2], edges, *scales, bits.view(dtype)])


def assert_same_bits(got, want, name):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{name}: {text}")
    assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan()), name


def run_each(functions, *args, **options):
    """One program for all. Yields the name, the result and eager's of each function."""
    got, program = run_natively(lambda *given: [each(*given) for each in functions.values()], *args, **options)
    assert not program.dispatched
    return zip(functions, got, [each(*args) for each in functions.values()], strict=True)


def named(names, module=torch):
    return {name: getattr(module, name) for name in names.split()}


def of_first(functions):
    return {name: lambda x, _, function=function: function(x) for name, function in functions.items()}


FOR_ALL = {
    **named("add mul eq ne lt le gt ge logical_and logical_or logical_xor"),
    **of_first(named("logical_not clone zeros_like ones_like")),
    "where": lambda x, y: torch.where(x > y, x, y),
    "masked_fill": lambda x, y: x.masked_fill(x > y, 1),
    "full_like": lambda x, _: torch.full_like(x, 3),
    "with numbers": lambda x, _: (x + 2) * 3 > 7,
    "triangles": lambda x, y: x[:300].view(3, 10, 10).tril(1) + y[:300].view(3, 10, 10).triu(-2),
}
FOR_NUMBERS = {
    **named("sub div"),
    **of_first(named("neg abs floor ceil round trunc relu isnan")),
    "rsub": lambda x, _: 1 - x,
    "by floats": lambda x, _: (x + 0.3) * 0.7 / 0.9,
    "clamp": lambda x, _: x.clamp(0, 2),
    "clamp_max": lambda x, _: x.clamp_max(0),
    "in place": lambda x, y: x.clone().mul_(y).add_(y).sub_(2).clamp_(min=1).neg_(),
}
FOR_INTEGERS = {
    **named("bitwise_and bitwise_or bitwise_xor maximum minimum"),
    **of_first(named("bitwise_not sign square")),
    "alpha": lambda x, y: torch.add(x, y, alpha=3),
    "by a constant": lambda x, _: torch.div(x, 7, rounding_mode="trunc") + x // 3 + x % 5 + x.fmod(9),
    "clamp by tensors": lambda x, y: x.clamp(y, y + 9),
}
FOR_FLOATS = {
    **named("tanh_backward sigmoid_backward", aten),
    **of_first(named("reciprocal rsqrt sign frac nan_to_num isinf isposinf isneginf")),
    **of_first(named("hardtanh leaky_relu relu6", F)),
    **{f"power {power}": lambda x, _, power=power: x**power for power in (0, 1, 2, 3, -1, -2, -0.5)},
    **{f"lerp {weight}": lambda x, y, weight=weight: x.lerp(y, weight) for weight in (0.1, 0.5, 0.9, -2)},
    "alpha": lambda x, y: torch.add(x, y, alpha=0.3),
    "negative alpha": lambda x, y: torch.sub(x, y, alpha=0.3),
    "addcmul": lambda x, y: torch.addcmul(x, y, y, value=0.001),
    "addcdiv": lambda x, y: torch.addcdiv(y, x, y, value=-0.3),
    "threshold": lambda x, _: F.threshold(x, 0.5, -2),
    "threshold_backward": lambda x, y: aten.threshold_backward(x, y, 0),
    "leaky_relu_backward": lambda x, y: aten.leaky_relu_backward(x, y, 0.1, False),
    "dropout_backward": lambda x, y: aten.native_dropout_backward(x, y > 0, 1.1),
}


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("dtype", DTYPES)
def test_exact_rules_give_eagers_bits(dtype, instruction_set):
    functions = FOR_ALL | (FOR_NUMBERS if dtype is not torch.bool else {})
    functions |= FOR_INTEGERS if dtype in INTEGERS else FOR_FLOATS if dtype in FLOATS else {}
    for name, got, want in run_each(functions, *pair(dtype), exact=True, instruction_set=instruction_set):
        assert_same_bits(got, want, name)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_conversions(instruction_set):
    # What lies outside an integer dtype is undefined for floats.
    sources = [ordinary(each).abs() if each.is_floating_point else pair(each)[0] for each in DTYPES]
    sources += [pair(each)[0] for each in (*FLOATS, *HALVES)]
    functions = {
        f"{index}: {source.dtype} to {dtype}": lambda *given, index=index, dtype=dtype: given[index].to(
            dtype, copy=True
        )
        for index, source in enumerate(sources)
        for dtype in (DTYPES if index < len(DTYPES) else (torch.bool, *FLOATS, *HALVES))
    }
    for name, got, want in run_each(functions, *sources, exact=True, instruction_set=instruction_set):
        assert_same_bits(got, want, name)


def test_promotion():
    kinds = [torch.bool, torch.uint8, torch.int64, torch.float32, torch.float64, torch.bfloat16, torch.float16]
    tensors = [ordinary(dtype, 20, seed) for seed, dtype in enumerate(kinds)]
    operands = [*tensors, *(each[3].clone() for each in tensors), True, 3, 0.3]
    functions = {
        f"{op.__name__} of {first} and {second}": lambda *given, op=op, at=(first, second): op(*(given[i] for i in at))
        for first in range(2 * len(kinds))
        for second in range(len(operands))
        for op in [(torch.add, torch.mul, torch.lt)[(first + second) % 3]]
    }
    for name, got, want in run_each(functions, *operands):
        assert_same_bits(got, want, name)


ELEMENTARY = "sqrt exp expm1 log log1p log2 sin cos tan asin acos atan tanh atanh"


def assert_within_ulp(got, want, name, ulp):
    """`want` is of at least the same precision."""
    want, kind = want.to(got.dtype), torch.finfo(got.dtype)
    torch.testing.assert_close(
        got,
        want,
        rtol=ulp * kind.eps,
        atol=ulp * kind.eps * kind.tiny,
        equal_nan=True,
        msg=lambda text: f"{name}: {text}",
    )
    assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0]), name


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_over_their_whole_range(dtype, instruction_set):
    functions = of_first(named(ELEMENTARY)) | named("atan2")
    functions |= {name: lambda x, _, f=each: f(x.clamp(-88, 88)) for name, each in named("sinh cosh").items()}
    functions |= named("fmod remainder floor_divide")
    if dtype is torch.float32:
        functions |= of_first(named("erf")) | named("pow") | {"power of a number": lambda x, _: 2.5**x}
    x, y = whole_range(dtype), whole_range(dtype, seed=1)
    for name, got, want in run_each(functions, x, y, instruction_set=instruction_set):
        # On these ATen asks the C library. Its vector loop has no remainder where the quotient overflows.
        strided = [torch.stack([each, each], 1)[:, 0] for each in (x, y)]
        if name in ("fmod", "remainder", "floor_divide"):
            assert_same_bits(got, functions[name](*strided), name)
        else:
            assert got.dtype is want.dtype
            assert_within_ulp(got, functions[name](*strided), name, ulp=3)


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_the_c_library_take_only_small_tensors(dtype):
    functions = of_first(named("exp2 log10 asinh acosh erf erfc lgamma")) | named("hypot pow")
    x, y = (torch.cat([torch.tensor(SPECIAL, dtype=dtype), ordinary(dtype, 50, seed)]) for seed in (0, 1))
    for name, got, want in run_each(functions, x, y):
        assert_within_ulp(got, want, name, ulp=8)
    assert run_natively(torch.lgamma, ordinary(dtype, 5000))[1].dispatched


@pytest.mark.parametrize("dtype", FLOATS)
def test_hyperbolic_functions_overflow_where_eagers_do(dtype):
    x = torch.tensor([1, 88.9, -89.3, 709.9, -710.3] * 8, dtype=dtype)
    for name, got, want in run_each(named("sinh cosh"), x):
        assert_same_bits(got, want, name)


def test_exact_points():
    x = torch.tensor([0.0, 8.0, 2.0**-140, 2.0**100])
    (cosine, power, logarithm), _ = run_natively(lambda x: (x.cos(), x.exp(), x.log2()), x)
    assert (cosine[0], power[0], logarithm[1:].tolist()) == (1, 1, [3, -140, 100])


ACTIVATIONS = {
    **named("sigmoid tanh silu gelu softplus elu selu celu mish leaky_relu hardtanh hardsigmoid logsigmoid relu", F),
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus with options": lambda x: F.softplus(x, 2, 3),
    "elu in place": lambda x: F.elu(x.clone(), 0.7, inplace=True),
}


@pytest.mark.parametrize("dtype", [*FLOATS, *HALVES])
def test_activations_and_their_derivatives(dtype):
    x = torch.cat([torch.tensor([0, -0.0, 30, -30, 100, -100, math.nan], dtype=dtype), ordinary(dtype, 57)])
    skipped = ("logsigmoid", "hardtanh") if dtype in HALVES else ()
    functions = {
        name: lambda x, g, function=function: (y := function(x), *torch.autograd.grad(y, x, g))
        for name, function in ACTIVATIONS.items()
        if name not in skipped
    }
    loose = {"rtol": 0.02, "atol": 0.02} if dtype in HALVES else {}
    for name, got, want in run_each(functions, x.requires_grad_(), ordinary(dtype, 64, seed=1)):
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}", **loose)


@pytest.mark.parametrize("dtype", FLOATS)
def test_other_formulas(dtype):
    functions = {
        **named("xlogy logaddexp"),
        **of_first(named("logit") | named("hardswish silu sigmoid softplus elu mish", F)),
        "xlogy of a number": lambda x, _: torch.xlogy(0.5, x),
        "xlog1py": torch.special.xlog1py,
        "logit with a margin": lambda x, _: x.logit(1e-3),
        "glu": lambda x, _: F.glu(x[-300:].view(10, 30)),
        "prelu": lambda x, y: F.prelu(x[-300:].view(10, 3, 10), y[-3:]),
        "lerp by a tensor": lambda x, y: x[-300:].lerp(y[-300:], x[-300:]),
        "powers": lambda x, _: x**4 + x**0.5,
        "truncated quotient": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        "linspace": lambda x, _: torch.linspace(-1, 2, 31, dtype=x.dtype),
    }
    for name, got, want in run_each(functions, *pair(dtype)):
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}")


def test_factories():
    functions = {
        "past int32": lambda _: torch.arange(20) * 700_000_000,
        "downwards": lambda _: torch.arange(9, -30, -4, dtype=torch.int32),
        "of floats": lambda _: torch.arange(1.0, 21.0),
        "nothing": lambda _: torch.arange(0),
        "eye": lambda _: torch.eye(3, 5),
        "full": lambda _: torch.full((2, 3), 2**62 + 1),
        "full of a half": lambda _: torch.full((70,), 0.1, dtype=torch.bfloat16),
        "new": lambda x: x.new_ones(4) + x.new_zeros(4) + x.new_full((4,), -0.25) + torch.scalar_tensor(2),
        "filled": lambda x: torch.empty_like(x).fill_(x[1]) + torch.empty(5).zero_(),
    }
    for name, got, want in run_each(functions, ordinary(torch.float32, 5), exact=True):
        assert_same_bits(got, want, name)


@pytest.mark.parametrize("count", [2, 32, 35])
def test_zeros_of_both_signs_have_eagers_extremes(count):
    x = torch.tensor([0.0, -0.0] * 20)[:count]
    for name, got, want in run_each(named("maximum minimum"), x, -x, exact=True):
        assert_same_bits(got, want, name)


@pytest.mark.parametrize("dtype", FLOATS)
def test_extremes_of_floats(dtype):
    functions = named("maximum minimum") | {"clamp": lambda x, y: x.clamp(y, y + 1)}
    for name, got, want in run_each(functions, *(each + 0.0 for each in pair(dtype))):
        assert_same_bits(got, want, name)


@pytest.mark.parametrize("function", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_a_tensor(function):
    x, y = ordinary(torch.int64), ordinary(torch.int64, seed=1)
    for name, got, want in run_each({"division": function}, x, y.masked_fill(y == 0, 1), exact=True):
        assert_same_bits(got, want, name)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run_natively(lambda x, y: (function(x, y), x + 1)[1], x, y.masked_fill(y > 50, 0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.long() // 0,
        lambda x: x.clone().fill_(1e300),
        lambda x: x.masked_fill(x > 0, 1e300),
        lambda x: x.clamp(max=1e300),
        lambda x: x.to(torch.int8).fill_(300),
        lambda x: torch.add(x, x, alpha=1e300),
        lambda x: x.half().masked_fill(x > 0, -1e9),
        lambda x: (x > 0).abs(),
        lambda x: F.silu(x.long()),
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[:1].expand(4).mul_(2),
    ],
)
def test_eagers_errors_remain(function):
    with pytest.raises((RuntimeError, NotImplementedError)) as eager:
        function(torch.ones(5))
    with pytest.raises(eager.type):
        run_natively(function, torch.ones(5))


@pytest.mark.parametrize("function", [torch.sqrt, torch.exp, lambda x: torch.add(x, 0.7, alpha=0.3)])
def test_exact_programs_leave_the_rest_to_aten(function):
    x = ordinary(torch.float32).abs()
    got, program = run_natively(function, x, exact=True)
    assert program.dispatched
    assert torch.equal(got, function(x))


def test_foreach_operators():
    def step(parameters, gradients):
        means = torch._foreach_mul(gradients, 0.5)
        torch._foreach_lerp_(means, parameters, 0.1)
        squares = torch._foreach_pow(gradients, 2)
        torch._foreach_addcmul_(squares, gradients, gradients, 0.001)
        torch._foreach_div_(squares, [2.0, 3.0, 4.0])
        torch._foreach_mul_(squares, gradients[1][0].abs())
        torch._foreach_clamp_min_(squares, 0.5)
        torch._foreach_addcdiv_(parameters, means, squares, [-0.1, -0.2, -0.3])
        torch._foreach_sub_(parameters, parameters, alpha=0.25)
        torch._foreach_copy_(means, torch._foreach_neg(parameters))
        torch._foreach_zero_(gradients)
        return means

    def made():
        return [[ordinary(torch.float32, count, seed) for count in (64, 3, 1000)] for seed in (0, 1)]

    ours, eagers = made(), made()
    got, program = run_natively(step, *ours, exact=True)
    assert not program.dispatched
    torch.testing.assert_close((got, ours), (step(*eagers), eagers), rtol=0, atol=0)


def test_sums_of_products_of_one_element():
    functions = {name: FOR_FLOATS[name] for name in ("alpha", "addcmul", "lerp 0.1", "tanh_backward")}
    functions = {
        f"{name} at {at}": lambda x, y, function=function, at=at: function(x[at], y[at])
        for name, function in functions.items()
        for at in (*range(10), *(slice(start, start + 1) for start in range(10)))
    }
    for name, got, want in run_each(functions, *(ordinary(torch.float32, seed=seed) for seed in (0, 1)), exact=True):
        assert_same_bits(got, want, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_numbers_that_are_known_only_at_run_time(dtype):
    def function(x, source):
        number = source.item()
        results = [x * number, number - x, x / number, x < number]
        if dtype in FLOATS:
            results += [x.clamp(max=number), x.lerp(-x, number), x.add(x, alpha=number), x.masked_fill(x > 0, number)]
        return results

    jitted, x = fastexec.jit(function, compile=True, strict=True), ordinary(dtype)
    for number in (0.3, 0.7, -2.0, math.inf, math.nan):
        source = torch.tensor(number, dtype=torch.float64)
        torch.testing.assert_close(jitted(x, source), function(x, source), rtol=0, atol=0, equal_nan=True)
    assert_one_program(jitted)
