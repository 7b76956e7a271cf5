"""Runs stories (see python_harness) on both executors, with the random stream, and checks how their calls ran."""

import pytest
import torch

import fastexec
from fastexec.thunder.fusion import regions_in
from tests.python_harness import assert_same, snapshot

import thunder

BOTH = pytest.mark.parametrize("compile", [False, True], ids=["exact", "compiled"])


def in_turn(name, cases):
    """For cases that differ only in how they are traced: each runs on one of the executors."""
    return pytest.mark.parametrize((name, "compile"), [(case, bool(at % 2)) for at, case in enumerate(cases)], ids=str)


def assert_one_program(jitted):
    """The latest call ran one native program, and at most some views after it."""
    regions = regions_in(thunder.last_traces(jitted)[-1:])
    programs = [each for each in regions if each.program is not None and not each.declined.reasons]
    others = [bsym.sym for each in regions if each not in programs for bsym in each.trace.bound_symbols]
    slow = [(each.name, each.facts.obstacle) for each in others if hasattr(each, "facts") and not each.facts.is_view]
    assert len(programs) == 1, (slow, [(each.status, each.declined.reasons) for each in regions])
    assert [name for name, obstacle in slow if obstacle != "tells autograd of a result"] == []


def assert_bits(actual, expected, where):
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda s: f"{where}: {s}")
    elif isinstance(expected, (list, tuple)) and type(actual) is type(expected) and len(actual) == len(expected):
        for pair in zip(actual, expected, strict=True):
            assert_bits(*pair, where)
    else:
        assert actual == expected, where


def rounded(told):
    """Snapshots hold Python's floats as text, which fused arithmetic may change in its last digits."""
    if isinstance(told, tuple) and len(told) == 2 and told[0] in ("float", "float32", "float64"):
        return told[0], torch.tensor(float(told[1].rstrip(")").rpartition("(")[2]))
    return type(told)(map(rounded, told)) if isinstance(told, (list, tuple)) else told


def compare(story, compile, *, most_traces=None, in_one_program=True):
    made = []

    def jit(function):
        made.append(fastexec.jit(function, compile=compile, strict=True))
        return made[-1]

    def tell(jit):
        torch.manual_seed(0)
        return [snapshot((each, torch.get_rng_state())) for each in story(jit)]

    expected, actual = tell(lambda function: function), tell(jit)
    assert expected and made and len(actual) == len(expected)
    for step, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same(*map(rounded, pair), f"step {step}") if compile else assert_bits(*pair, f"step {step}")
    for jitted in made:
        if in_one_program:
            assert_one_program(jitted)
        if most_traces is not None:
            assert thunder.cache_misses(jitted) <= most_traces


def native(story=None, **demands):
    """Make a test in which no call falls back, and the last call of each function is one program."""
    if story is None:
        return lambda story: native(story, **demands)

    def test(compile):
        compare(story, compile, **demands)

    return BOTH(test)


def raised(function, *args):
    """The result of a call, or the class and the text of its exception."""
    try:
        return function(*args)
    except fastexec.FallbackError:
        raise
    except Exception as error:
        return type(error).__name__, str(error)
