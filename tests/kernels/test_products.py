import random
from functools import partial

import pytest
import torch

from tests.kernels.product_cases import DTYPES, at_odd_address, check, strided
from tests.native import instruction_sets, run_natively


def random_case(rng, dtype, m, k, n):
    operand = partial(strided, rng, dtype=dtype)
    scales = {"alpha": rng.choice([1, 1, 1, -0.5]), "beta": rng.choice([1, 1, 1, 0, 2])}
    batch = rng.randint(1, 3)
    bias = operand(rng.choice([(n,), (n,), (m, n), (m, 1), (1,), ()]))
    kind = rng.choice(["mm", "addmm", "addmm", "bmm", "baddbmm", "shared"])
    if kind == "mm":
        return torch.mm, (operand((m, k)), operand((k, n)))
    if kind == "addmm":
        return partial(torch.addmm, **scales), (bias, operand((m, k)), operand((k, n)))
    if kind == "bmm":
        return torch.bmm, (operand((batch, m, k)), operand((batch, k, n)))
    if kind == "shared":
        return (lambda a, b: torch.bmm(a, b.expand(batch, k, n))), (operand((batch, m, k)), operand((k, n)))
    return partial(torch.baddbmm, **scales), (bias, operand((batch, m, k)), operand((batch, k, n)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_small_products(instruction_set, dtype):
    rng, cases = random.Random(f"{instruction_set} {dtype}"), []
    while len(cases) < 60:
        m, k, n = (rng.randint(1, rng.choice([4, 4, 16, 40, 150])) for _ in range(3))
        if m * k * n <= 5000:
            cases.append(random_case(rng, dtype, m, k, n))
    assert set(check(cases, instruction_set).kernels) == {"product"}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("instruction_set", instruction_sets()[:-1])
def test_products_in_blocks(instruction_set, dtype, threads):
    """Weights that are streamed, packed or taken in bands, in both of their layouts."""
    rng, cases = random.Random(f"{instruction_set} {dtype} {threads}"), []
    shapes = [(1, 576, 400), (3, 515, 531), (6, 1100, 270), (13, 700, 150), (61, 390, 700), (1, 17000, 33)]
    for m, k, n in [*shapes, (5, 4500, 40), (300, 2100, 20), (2100, 9, 140), (400, 300, 3)]:
        for order in ((0, 1), (1, 0)):
            weight = rng.choice([strided(rng, (k, n), dtype, order), torch.randn(n, k).to(dtype).t()])
            cases.append((torch.addmm, (strided(rng, (n,), dtype), strided(rng, (m, k), dtype), weight)))
    cases.append(random_case(rng, dtype, 50, 70, 90))
    check(cases, instruction_set, threads=threads)


@pytest.mark.parametrize("instruction_set", instruction_sets()[:-1])
def test_linear_layers_on_the_rows_of_a_query(instruction_set):
    """The depths suit the unrolled loop wholly, in some bands, or not at all."""
    shapes = [(19, 384, 130), (28, 16, 3100), (47, 1536, 40), (64, 1544, 37), (33, 392, 131)]
    cases = [(torch.nn.functional.linear, (torch.randn(m, k), torch.randn(n, k), torch.randn(n))) for m, k, n in shapes]
    assert set(check(cases, instruction_set).kernels) == {"product"}


@pytest.mark.parametrize("instruction_set", instruction_sets()[:2])
def test_large_products(instruction_set):
    """Which of these the kernel takes depends on the processor."""
    rng = random.Random(0)
    shapes = [(300, 530, 150), (130, 270, 1100)]
    cases = [random_case(rng, dtype, *shape) for dtype in DTYPES[:3] for shape in shapes for _ in range(2)]
    check(cases, instruction_set, native=False)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_a_small_matrix_times_a_vector_on_every_remainder(instruction_set, dtype):
    """One case in three adds to its own result."""
    rng, cases = random.Random(0), []
    for length in (*range(2, 36), 47, 48, 49, 63, 64, 65, 97, 128):
        for order in ((0, 1), (1, 0)):
            depth = 5 + length * 7 % 29
            matrix, vector = strided(rng, (length, depth), dtype, order), strided(rng, (depth,), dtype, (0,))
            bias = strided(rng, (length,), dtype, (0,))
            functions = [
                lambda _, *given: torch.mv(*given),
                torch.addmv,
                lambda bias, *given: (bias + 1).addmv_(*given),
            ]
            cases.append((functions[(length + order[0]) % 3], (bias, matrix, vector)))
    check(cases, instruction_set)


@pytest.mark.parametrize("dtype", DTYPES)
def test_vectors(dtype):
    operand = partial(strided, random.Random(0), dtype=dtype)
    cases = []
    for m, k in [(1, 1), (3, 3), (40, 2), (7, 33), (50, 64)]:
        cases += [(torch.mv, (operand((m, k)), operand((k,)))), (torch.dot, (operand((k,)), operand((k,))))]
        for bias in ((m,), (1,), ()):
            cases.append((partial(torch.addmv, beta=0.5, alpha=2), (operand(bias), operand((m, k)), operand((k,)))))
    check(cases)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_nan_and_infinity_reach_only_their_own_results(instruction_set):
    rng, cases = random.Random(0), []
    for m, k, n in [(3, 3, 3), (1, 19, 21), (7, 33, 10), (13, 5, 35), (9, 70, 9)]:
        for order in ((0, 1), (1, 0)):
            a, b = strided(rng, (m, k), torch.float32), strided(rng, (k, n), torch.float32, order)
            a[-1, -1], b[-1, 0], b[0, -1] = torch.inf, torch.nan, -torch.inf
            cases += [(torch.mm, (a, b)), (partial(torch.addmm, beta=0), (torch.full((n,), torch.nan), a, b))]
    check(cases, instruction_set)


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_weights_at_odd_addresses(dtype):
    weights = [at_odd_address(torch.randn(size, dtype=dtype)) for size in ((20, 32), (32, 20), (20,))]
    for rows in (1, 9):
        x = torch.randn(rows, 32, dtype=dtype)
        check([(lambda x, one, other, bias: (torch.addmm(bias, x, one.t()), x @ other), (x, *weights))])


@pytest.mark.skipif(len(instruction_sets()) == 1, reason="the portable kernels leave large products to ATen")
@pytest.mark.parametrize(("m", "n", "transposed"), [(1, 1, False), (2, 8, False), (4, 4, True)])
def test_a_million_terms_are_summed_accurately(m, n, transposed):
    a, b = torch.rand(m, 10**6), torch.rand(n, 10**6).t() if transposed else torch.rand(10**6, n)
    result, program = run_natively(torch.mm, a, b)
    assert not program.dispatched
    torch.testing.assert_close(result.double(), a.double() @ b.double(), rtol=4e-6, atol=0)


@pytest.mark.parametrize("scales", [{}, {"beta": 0}, {"alpha": 2, "beta": 0.5}])
@pytest.mark.parametrize(("m", "k", "n"), [(3, 4, 4), (7, 20, 33), (2, 700, 9)])
def test_products_in_place(m, k, n, scales):
    for out in (torch.randn(m, n), torch.randn(n, m).t()):
        a, b = torch.randn(m, k), torch.randn(k, n)
        expected = torch.addmm(out, a, b, **scales)
        _, program = run_natively(partial(torch.Tensor.addmm_, **scales), out, a, b)
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-5)
        assert program.kernels == ["product"]


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_empty_products(m, k, n):
    operands = torch.randn(n), torch.randn(m, k), torch.randn(k, n)
    torch.testing.assert_close(run_natively(torch.addmm, *operands)[0], torch.addmm(*operands))


def test_an_exact_program_leaves_products_to_aten():
    a, b = torch.randn(5, 40), torch.randn(40, 7)
    result, program = run_natively(torch.mm, a, b, exact=True)
    assert torch.equal(result, a @ b) and not program.kernels
