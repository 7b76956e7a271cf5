"""The chain kernel on every kind of layout, and the pass that makes chains."""

import random

import pytest
import torch

from fastexec.codegen.program import program_of
from fastexec.errors import CompileError
from fastexec.graph.nodes import AtenCall, Bump, Check, Graph, Kernel, Primitive
from fastexec.graph.values import Value
from fastexec.passes.chains import chain_of
from fastexec.passes.fuse import fuse
from tests.native import instruction_sets, run_natively

SHAPES = [
    (),
    (0,),
    (3, 0),
    (1,),
    (7,),
    (16,),
    (1001,),
    (5003,),
    (64, 2),
    (2, 64),
    (37, 41),
    (9, 1030),
    (300, 3),
    (130, 150),
]
SHAPES += [(4, 1, 5), (3, 5, 7), (2, 8, 4, 16), (70, 3, 33), (2, 3, 2, 3, 2, 3), (3, 1100, 2)]


def strided(rng, shape, dtype, broadcasts=False):
    """A tensor in a random order, perhaps with gaps and at an odd address, and the storage that it is a part of."""
    shape = [1 if broadcasts and rng.random() < 0.4 else size for size in shape]
    order = list(range(len(shape)))
    if rng.random() < 0.4:
        rng.shuffle(order)
    cuts = [rng.choice([(0, 1)] * 5 + [(1, 1), (0, 2)]) for _ in shape]
    sizes = [start + size * step for size, (start, step) in zip(shape, cuts, strict=True)]
    values = torch.randn([sizes[dim] for dim in order], generator=torch.Generator().manual_seed(rng.randrange(2**31)))
    base = (values * 5).to(dtype)
    view = base.permute([order.index(dim) for dim in range(len(shape))])
    return view[tuple(slice(start, None, step) for start, step in cuts)] if shape else view, base


def work(target, x, y):
    product = x * y
    target.mul_(3).add_(torch.where(x > y, product, x - 2))
    return (product + x) * (product - y), x.clone(memory_format=torch.contiguous_format), y < 1


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def check_layouts(shapes, dtypes, seed, instruction_set=None):
    def made():
        rng = random.Random(seed)
        kinds = [rng.choice(dtypes) for _ in shapes]
        cases = [
            [strided(rng, shape, kind, each == 2) for each in range(3)]
            for shape, kind in zip(shapes, kinds, strict=True)
        ]
        return [[view for view, _ in case] for case in cases], [base for case in cases for _, base in case]

    def every(cases):
        return [work(*case) for case in cases]

    (ours, our_storages), (eagers, eagers_storages) = made(), made()
    got, program = run_natively(every, ours, exact=True, instruction_set=instruction_set)
    assert not program.dispatched
    torch.testing.assert_close((got, our_storages), (every(eagers), eagers_storages), rtol=0, atol=0)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("seed", range(3))
def test_layouts(seed, instruction_set):
    dtypes = [torch.float32] * 4 + [torch.float64, torch.int64, torch.bfloat16, torch.int8]
    check_layouts(SHAPES, dtypes, f"{seed} {instruction_set}", instruction_set)


def test_large_layouts(threads):
    check_layouts([(100_003,), (301, 257), (20_000, 3), (5, 9000), (40, 30, 50)] * 2, [torch.float32], seed=0)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_every_remainder_at_odd_addresses(instruction_set):
    def every(tensors):
        return [(x * 2 + 1) * x for x in tensors]

    memory = bytearray(1) + torch.arange(200.0).numpy().tobytes()
    tensors = [torch.frombuffer(memory, dtype=torch.float32, offset=1, count=count) for count in range(1, 180, 7)]
    got, program = run_natively(every, tensors, exact=True, instruction_set=instruction_set)
    assert set(program.kernels) == {"chain"}
    torch.testing.assert_close(got, every([each.clone() for each in tensors]), rtol=0, atol=0)


def random_program(seed):
    """Steps on overlapping rows, columns and broadcasts, between calls that are no steps."""
    views = [
        lambda t: t,
        lambda t: t.t(),
        lambda t: t[0],
        lambda t: t[1],
        lambda t: t[:, 1],
        lambda t: t[:, 2],
        lambda t: t[1:3],
        lambda t: t[:2],
    ]

    def program(*inputs):
        rng, tensors, results = random.Random(seed), list(inputs), []
        for _ in range(60):
            view, first, second = rng.choice(views), rng.choice(tensors), rng.choice(tensors)
            x, y = view(first), rng.choice([view, view, lambda t: t[2], lambda t: t[1, 1]])(second)
            kind = rng.randrange(6)
            if kind < 2:
                rng.choice([x.add_, x.sub_, x.copy_])(y.clone() if first is second else y)
            elif kind == 2:
                x.mul_(0.75)
            else:
                result = (x * 0.5 - y, x.abs() + y, x.sort().values)[kind - 3]
                (tensors if result.shape == (4, 4) else results).append(result)
        return [each.clone() for each in (*results[::3], *tensors[::2])]

    return program


@pytest.mark.parametrize("seed", range(12))
def test_fusion_keeps_the_order_of_what_overlaps(seed):
    ours, eagers = ([torch.randn(4, 4, generator=torch.Generator().manual_seed(n)) for n in range(3)] for _ in range(2))
    got, _ = run_natively(random_program(seed), *ours, exact=True)
    torch.testing.assert_close((got, ours), (random_program(seed)(*eagers), eagers), rtol=0, atol=0)


def test_a_long_chain_is_few_chains():
    def chain(x, y):
        for _ in range(100):
            x, y = x * 0.5 + y, y - x * 0.25
        return x, y

    args = torch.randn(100), torch.randn(100)
    got, program = run_natively(chain, *args, exact=True)
    assert len(program.kernels) <= 8
    torch.testing.assert_close(got, chain(*args), rtol=0, atol=0)


def fused(inputs, nodes, outputs=()):
    nodes = fuse(Graph(inputs, nodes, list(outputs))).nodes
    return [each.remark if isinstance(each, Kernel) else type(each).__name__ for each in nodes]


def test_interleaved_steps_make_a_chain_for_each_tensor():
    a, b = Value.fresh((3,), torch.float32), Value.fresh((5,), torch.float32)
    nodes = [node for name in ("mul", "add") for x in (a, b) for node in (Primitive(name, x, (x, 2.0)), Bump(x, 1))]
    assert fused([a, b], nodes) == ["mul, add", "Bump", "Bump"] * 2


def test_only_writes_to_inputs_come_before_what_may_fail():
    x, y, other = (Value.fresh((3,), torch.float32) for _ in range(3))
    call = AtenCall(torch.ops.aten.sort.default, (other,), ())
    assert fused([x, other], [Primitive("neg", x, (x,)), call, Primitive("abs", x, (x,))]) == ["neg", "AtenCall", "abs"]
    steps = Primitive("neg", y, (x,)), Primitive("abs", y, (y,))
    assert fused([x, other], [steps[0], call, steps[1]], [y]) == ["AtenCall", "neg, abs"]
    assert fused([x, other], [steps[0], Check(other, 1, 0), steps[1]], [y]) == ["neg", "Check", "abs"]


def test_temporaries_become_registers():
    x, temporary, out = (Value.fresh((3,), torch.float32) for _ in range(3))
    (chain,) = fuse(Graph([x], [Primitive("neg", temporary, (x,)), Primitive("mul", out, (temporary, x))], [out])).nodes
    assert (chain.writes, chain.reads) == ((out,), (x,))


def test_columns_are_written_in_one_chain():
    x, matrix = Value.fresh((3,), torch.float32), Value.fresh((3, 2), torch.float32)
    left, right = (matrix.window((3,), (2,), skip) for skip in (0, 1))
    assert fused([x, matrix], [Primitive("neg", left, (x,)), Primitive("abs", right, (left,))]) == ["neg, abs"]


@pytest.mark.parametrize(
    ("position", "damage"), [(0, 1), (1, 3), (2, 99), (3, 2), (4, 7), (5, 9), (6, -1), (8, 1), (slice(7, None), [])]
)
def test_a_malformed_chain_is_refused(position, damage):
    x, out = (Value.fresh((3,), torch.float32) for _ in range(2))
    chain = chain_of([Primitive("add", out, (x, 1.0))])
    assert program_of(Graph([x], [chain], [out]), exact=True, disk_cache=False).kernels == ["chain"]
    ints = list(chain.ints)
    ints[position] = damage
    chain.ints = tuple(ints)
    with pytest.raises(CompileError, match="refused"):
        program_of(Graph([x], [chain], [out]), exact=True, disk_cache=False)
