"""The passes that spare small instructions: repeats and copies, stacks of columns, and saving before a commit."""

import random
from dataclasses import replace

import pytest
import torch

import fastexec
from fastexec.codegen.program import optimised
from fastexec.graph.nodes import Commit, Kernel
from tests.kernels.trials import Trial
from tests.native import graph_of


def kernels_of(fn, *args):
    """A chain is named by its steps."""
    nodes = optimised(graph_of(fn, *args)[0], exact=False).nodes
    return [node.remark or node.name for node in nodes if type(node) is Kernel]


def test_what_is_computed_twice_runs_once():
    def fn(table, index):
        return table[index].sin() * table[index].sin().clone()

    args = torch.rand(5, 3), torch.tensor([1, 4])
    assert kernels_of(fn, *args) == ["gather", "sin, mul"]
    Trial(0).close(fn, *args)


def test_a_copy_or_a_repeat_does_not_see_later_writes():
    def fn(x, index):
        before, first = x.clone(), x[index] * 2
        x.add_(1)
        return before - x, first, x[index] * 2, x * 0.0, x * -0.0

    Trial(0).same_bits(fn, torch.rand(5, 3), torch.tensor([1, 4]))


def runge_kutta(y):
    def slope(y):
        position, speed = y.unbind(1)
        return torch.stack([speed, -position * position - 0.3 * speed], 1)

    a = slope(y)
    b = slope(y + 0.05 * a)
    c = slope(y + 0.05 * b)
    return y + (a + 2 * b + 2 * c + slope(y + 0.1 * c)) * 0.02


def test_a_step_with_several_stacks_is_one_chain():
    y = torch.rand(13, 2)
    assert [name == "cat" for name in kernels_of(runge_kutta, y)] == [False, True]
    Trial(0).same_bits(runge_kutta, y)


def random_program(rng, width):
    """It stacks columns, takes them apart again, repeats itself, and writes to what it has made and was given."""
    moves = [[rng.randrange(9), *(rng.randrange(100) for _ in range(width + 1))] for _ in range(rng.randint(6, 24))]

    def program(*given):
        wholes, columns, results = list(given), list(given[0].unbind(-1)), []
        for kind, first, *others in moves:
            whole, column = wholes[~(first % 3)], columns[first % len(columns)]
            if kind <= 1:
                wholes.append(torch.stack([columns[each % len(columns)] for each in others], -1))
            elif kind <= 3:
                wholes.append(whole * 0.5 + wholes[others[0] % len(wholes)])
            elif kind == 4:
                columns += whole.unbind(-1)
            elif kind == 5:
                columns.append(column * columns[others[0] % len(columns)] - 1)
            elif kind == 6:
                wholes.append(whole.clone() if first % 2 else whole - column[..., None])
            elif kind == 7:
                (whole if others[0] % 2 else column).mul_(0.75)
            else:
                results.append(whole.flip(-1) if others[0] % 2 else column + 1)
        return *results, wholes[-1] + 1, columns[-1] + 1

    return program


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_of_columns(seed):
    rng, trial = random.Random(seed), Trial(seed)
    for _ in range(10):
        width = rng.randint(2, 4)
        shape = (*rng.choice([(), (1,), (5,), (16,), (3, 1), (2, 7)]), width)
        trial.same_bits(random_program(rng, width), *(trial.tensor(shape) for _ in range(3)))


def test_a_commit_comes_right_after_the_last_risk():
    def fn(table, index, weight):
        return table[index] @ weight + torch.rand(2, 3)

    graph = graph_of(fn, torch.rand(5, 3), torch.tensor([1, 4]), torch.rand(3, 3))[0]
    nodes = optimised(replace(graph, nodes=[*graph.nodes, Commit()]), exact=False).nodes
    assert [getattr(each, "name", "commit") for each in nodes[:3]] == ["gather", "commit", "product"]


def test_a_function_still_catches_the_errors_of_int_and_of_memory():
    @fastexec.jit(compile=True, strict=True)
    def count(total, x, size):
        try:
            total.add_(1)
            return total + int(x.item()) + torch.ones(size).sum()
        except (ValueError, RuntimeError) as error:
            return type(error)

    total = torch.zeros(1)
    assert [count(total, torch.tensor(each), 1) for each in (2.0, torch.nan)] == [4, ValueError]
    assert count(total, torch.tensor(2.0), 2**45) is RuntimeError and total == 3
