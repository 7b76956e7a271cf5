"""A view taken under `no_grad` reports its base's `requires_grad`, but gets no `.grad` unless it is given the flag."""

import functools

import pytest
import torch

from tests.training_harness import natively, right, untraceable


def view_under_no_grad(tensor):
    with torch.no_grad():
        return tensor[1:]


def leaf():
    return torch.arange(4.0, requires_grad=True)


@natively
def test_a_returned_view_gets_no_grad(jit):
    def function(x):
        doubled = x * 2
        return view_under_no_grad(x), view_under_no_grad(doubled), doubled

    jitted = jit(function)
    for _ in range(2):
        of_input, of_result, doubled = jitted(x := leaf())
        (of_input.sum() + of_result.sum() + doubled.sum()).backward()
        assert of_input.grad is None and of_result.grad is None
        yield of_input, of_result, x.grad


@natively
def test_a_step_stays_native_if_it_returns_such_a_view_after_its_backward_pass(jit):
    def step(x):
        squares = x * x
        squares.sum().backward()
        return view_under_no_grad(squares)

    view = jit(step)(x := leaf())
    view.sum().backward()
    assert view.grad is None
    yield view, x.grad


@functools.partial(untraceable, match="a backward pass reaches x, a view taken under no_grad")
def test_a_backward_pass_inside_gives_such_an_argument_no_grad(jit):
    def step(x, weight):
        (x * weight).sum().backward()

    jitted = jit(step)
    for x in (leaf()[1:].detach().requires_grad_(), torch.ones(4)[1:].requires_grad_(), view_under_no_grad(leaf())):
        jitted(x, weight := torch.ones(3, requires_grad=True))
        yield x.grad, weight.grad
    assert x.grad is None


@natively
def test_a_view_with_a_flag_of_its_own_is_an_ordinary_leaf(jit):
    def step(x):
        (x.requires_grad_() * x).sum().backward()

    jit(step)(x := torch.arange(4.0)[1:].requires_grad_())
    yield x.grad


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("is_taken_inside", [False, True])
def test_setting_the_flag_of_such_a_view(flag, is_taken_inside):
    def function(x):
        view = (view_under_no_grad(x) if is_taken_inside else x).requires_grad_(flag)
        return view, view * 2

    def story(jit):
        view, doubled = jit(function)(leaf() if is_taken_inside else view_under_no_grad(leaf()))
        doubled.sum().backward()
        assert (view.grad is not None) is flag
        yield doubled, view.grad

    right(story)()
