"""Runs a story, a generator that takes `jit`, in eager and twice jitted, and compares all that it yields."""

import enum
import functools
import warnings
from collections import deque

import numpy as np
import pytest
import torch

import fastexec

#: Enough different values for a number to become an input of the trace, and to be used as one.
MANY = range(1, 13)
#: Fewer compilations than MANY has values.
FEW = {"fastexec_recompile_limit": 8}


def snapshot(value):
    """A copy that later changes do not reach, and in which types and the signs of zeros count."""
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        return kind, value.requires_grad, value.detach().clone() if not value.is_meta else ("meta", *value.shape)
    if isinstance(value, dict):
        return kind, [snapshot(pair) for pair in value.items()]
    if isinstance(value, (list, tuple, deque)):
        return kind, [snapshot(item) for item in value]
    if hasattr(value, "__dict__") and not isinstance(value, (type, enum.Enum)):
        return kind, snapshot(vars(value))
    return kind, repr(value.tolist() if isinstance(value, np.ndarray) else value)


def assert_same(actual, expected, where):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda text: f"{where}: {text}")
    elif isinstance(expected, (list, tuple)) and type(actual) is type(expected) and len(actual) == len(expected):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, where)
    else:
        assert actual == expected, where


def tell(story, jit):
    torch.manual_seed(0)
    return [snapshot(each) for each in story(jit)]


def compare(story, **options):
    expected = tell(story, lambda function, **_: function)
    for run in ("traced", "from stored traces"):
        actual = tell(story, functools.partial(fastexec.jit, **options))
        assert expected and len(actual) == len(expected)
        for step, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"step {step}, {run}")


def traced(story):
    """Make a test in which no call may fall back."""
    return lambda: compare(story, strict=True)


def untraceable(story):
    """Make a test in which a call cannot be traced whole, so that Python runs a part of it or all."""

    def test():
        with pytest.raises(fastexec.FallbackError):
            compare(story, strict=True)
        equals_eager(story)()

    return test


def equals_eager(story):
    """Make a test that leaves open whether calls fall back."""

    def test():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", fastexec.FallbackWarning)
            compare(story)

    return test


def outcome(function, *args):
    """The result of a call, or the class of its exception."""
    try:
        return function(*args)
    except (Exception, SystemExit) as error:
        return type(error)
