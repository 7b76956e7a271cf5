"""Writes keep their order against reads, through any view and for any overlap of the arguments."""

import random

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import fastexec

import thunder


@fastexec.custom_op("mutation::accumulate", mutates_args=("target",))
def accumulate(target: Tensor, source: Tensor) -> None:
    target.numpy()[...] += source.sum().item() / 16


@torch.library.custom_op("mutation::halve", mutates_args=("target",))
def halve(target: Tensor) -> None:
    target.mul_(0.5)


INDEX = torch.tensor([0])
MAKE = [
    lambda a, b: a + b.mean(),
    lambda a, b: a.clone(),
    lambda a, b: a.t(),
    lambda a, b: a[:1],
    lambda a, b: a[:, -2:],
    lambda a, b: a.reshape(1, -1),
    lambda a, b: a.contiguous(),
    lambda a, b: a.detach(),
    lambda a, b: a[INDEX] * 2,
]
WRITE = [
    lambda a, b: a.add_(1),
    lambda a, b: a.mul_(b.mean().tanh()),
    lambda a, b: a.copy_(b.sum() / 8),
    lambda a, b: a.__setitem__(0, 3.0),
    lambda a, b: a.index_fill_(1, INDEX, -1),
    lambda a, b: accumulate(a, b.clone()),
    lambda a, b: torch.ops.mutation.halve(a),
    lambda a, b: torch.ops.aten.sub_.Scalar(a, 2),
]
ARGUMENTS = [
    lambda t: (t[:3].clone(), t[3:].clone()),
    lambda t: (t[:3], t[3:]),
    lambda t: (t[:3], t[1:4]),
    lambda t: (t[2:5], t[:3]),
    lambda t: (t[:3],) * 2,
]


def random_program(seed):
    chance, steps, count = random.Random(seed), [], 2
    for _ in range(10):
        makes = chance.random() < 0.55
        steps.append((chance.choice(MAKE if makes else WRITE), makes, chance.randrange(count), chance.randrange(count)))
        count += makes

    def program(a, b):
        values = [a, b]
        for step, makes, first, second in steps:
            result = step(values[first], values[second])
            if makes:
                values.append(result)
        return values

    return program


def observe(route, split):
    whole = torch.arange(24.0).view(6, 4) / 8
    args = split(whole)
    values = route(*args)
    memory = [each.untyped_storage().data_ptr() for each in values]
    return values, whole, [each._version for each in args], [memory.index(each) for each in memory]


def check(seed, compile, splits):
    program = random_program(seed)
    jitted = fastexec.jit(program, compile)
    for split in splits:
        assert_close(observe(jitted, split), observe(program, split))


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    check(seed, False, ARGUMENTS)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_compiled(seed):
    check(seed, True, ARGUMENTS[:-1])


@pytest.mark.parametrize(
    "write",
    [
        lambda table, index, row: table.index_copy_(0, index, row),
        lambda table, index, row: table.__setitem__(index, row),
        lambda table, index, row: table.__setitem__(7, row[0]),
        lambda table, index, row: table.index_put_((index,), row),
        lambda table, index, row: table.scatter_(0, index.expand(1, 4), row),
        lambda table, index, row: table[7:8].copy_(row),
        lambda table, index, row: accumulate(table[7], row),
    ],
)
def test_a_write_does_not_copy_the_buffer(jit, write):
    def fn(table, index, row):
        write(table, index, row * 2)
        return table[7] + 1

    table, expected, args = torch.zeros(50_000, 4), torch.zeros(50_000, 4), (torch.tensor([7]), torch.ones(1, 4))
    jitted = jit(fn)
    assert_close(jitted(table, *args), fn(expected, *args))
    with torch.profiler.profile(profile_memory=True) as profile:
        result = jitted(table, *args)
    assert_close((result, table, table._version), (fn(expected, *args), expected, expected._version))
    assert max(event.cpu_memory_usage for event in profile.events()) < 1000


def test_in_place_state_updates_share_one_compiled_region():
    def steps(position, speed):
        for _ in range(3):
            speed.sub_(position.sin() * 0.1)
            position += speed * 0.1

    jitted, ours, eager = fastexec.jit(steps, compile=True), torch.ones(2, 5), torch.ones(2, 5)
    jitted(ours[0], ours[1])
    steps(eager[0], eager[1])
    assert_close((ours, ours._version), (eager, eager._version))
    assert [bsym.sym.name for bsym in thunder.last_traces(jitted)[-1].bound_symbols if bsym.sym.is_fusion] == [
        "fastexec_compile0"
    ]


def test_a_write_before_an_error_happens_once(jit):
    def fn(counter, table, index):
        counter.add_(1)
        return table[index] * counter

    jitted, counter = jit(fn), torch.zeros(1)
    with pytest.raises(IndexError):
        jitted(counter, torch.ones(2), torch.tensor([9]))
    assert counter.item() == 1


def test_shapes_changed_in_place(jit):
    def fn(x):
        y = x * 2
        x.unsqueeze_(0).t_()
        return x + y, x.shape

    ours, eager = torch.arange(3.0), torch.arange(3.0)
    assert_close((jit(fn)(ours), ours), (fn(eager), eager))
