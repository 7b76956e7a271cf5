"""Assignments to `.data` take effect in the order of the source."""

import pytest
import torch

from tests.python_harness import compare, equals_eager, traced


def rotate(a, b, c):
    a.data = a + 1
    b.data = a
    a.data = a * 2


def hand_down(a, b, c):
    c.data = c + 1
    b.data = a * 3
    c.data = b
    b.data = a
    a.data = c


def swap(a, b, c):
    kept = a.data
    a.data = b
    b.data = kept


def through_a_temporary(a, b, c):
    made = a + b
    c.data = made
    made.data = made * 10
    b.data = made
    made.data = a - 1
    return made


def write_between(a, b, c):
    b.data = a
    a.add_(1)
    a.data = c * 2
    a.add_(1)


def arrays_between(a, b, c):
    first = a.numpy()
    a.data = a + b
    second = a.numpy()
    a.data = a * c
    return first, second, a.numpy(), first + 1


def array_of_a_temporary(a, b, c):
    made = a * b
    array = made.numpy()
    made.data = c + 1
    return array, made


@pytest.mark.filterwarnings("ignore:fastexec runs some calls")
@pytest.mark.parametrize(
    "step", [rotate, hand_down, swap, through_a_temporary, write_between, arrays_between, array_of_a_temporary]
)
def test_each_assignment_takes_the_memory_of_its_moment(step):
    def story(jit):
        jitted, tensors = jit(step), [torch.randn(3) for _ in range(3)]
        for _ in range(3):
            yield jitted(*tensors), tensors, [[a.data_ptr() == b.data_ptr() for a in tensors] for b in tensors]

    compare(story, strict=True)


@traced
def test_a_logged_array_stays_on_its_memory(jit):
    state, log = torch.zeros(2), []

    def step():
        state.data = state + 1
        log.append(state.numpy())
        state.data = state * 10

    jitted = jit(step)
    for _ in range(2):
        yield jitted(), log, state


@equals_eager
def test_reshaping_in_place_after_an_assignment_changes_one_tensor(jit):
    def step(a, b):
        made = a + 1
        b.data = made
        made.t_()

    a, b = torch.randn(2, 2), torch.zeros(2, 2)
    yield jit(step)(a, b), b
