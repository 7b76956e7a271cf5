"""Tells a story on both executors and in eager, and compares the tensors' values, layouts and versions."""

import re
import warnings

import torch

import fastexec
from fastexec.graph.calls import facts_of, map_leaves
from fastexec.thunder.fusion import regions_in

import thunder


def _tell(story, jit):
    def frozen(each):
        if not isinstance(each, torch.Tensor):
            return each
        strides = [stride for size, stride in zip(each.shape, each.stride(), strict=True) if size > 1]
        return (
            each.detach().clone(),
            each.requires_grad,
            strides,
            each._version if each.requires_grad and each.is_leaf else None,
        )

    torch.manual_seed(0)
    return [map_leaves(frozen, each) for each in story(jit)]


def _assert_same(actual, expected, exact, where):
    if isinstance(expected, dict):
        actual, expected = list(actual.items()), list(expected.items())
    if isinstance(expected, (list, tuple)) and type(actual) is type(expected) and len(actual) == len(expected):
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            _assert_same(*pair, exact, f"{where}[{at}]")
    elif isinstance(expected, (torch.Tensor, float)):
        limit = 0 if exact else 1e-4
        torch.testing.assert_close(actual, expected, rtol=limit, atol=limit, msg=lambda text: f"{where}: {text}")
    else:
        assert actual == expected, where


def compare(story, check=None):
    """`check` is given each jitted function, and whether it is on `compile_executor`."""
    expected = _tell(story, lambda function, **_: function)
    for compiles in (False, True):
        made = []

        def jit(function, made=made, compiles=compiles, **options):
            made.append(fastexec.jit(function, compile=compiles, **options))
            return made[-1]

        _assert_same(_tell(story, jit), expected, not compiles, f"compile={compiles}: steps")
        for jitted in made if check else ():
            check(jitted, compiles)


def _is_plumbing(facts):
    return facts.is_view or "autograd" in facts.obstacle


def assert_native(jitted, compiles=True):
    """Its latest entry ran programs, and otherwise only made views and handed results to autograd."""
    stats = thunder.compile_stats(jitted)
    assert not stats.counters.fallbacks, stats.fallback_reasons
    built = stats.counters.last.built
    regions = regions_in([*built.traces, *built.backward_traces])
    assert not built.note, built.note
    assert any(each.program and each.program.calls for each in regions)
    for region in regions:
        assert not (cause := region.failure or region.declined.reasons), cause
        lean = [facts_of(bsym) for bsym in region.trace.bound_symbols if hasattr(bsym.sym, "facts")]
        assert region.is_compiled or not (causes := [each.obstacle for each in lean if not _is_plumbing(each)]), causes


def natively(story):
    """Make a test in which all the arithmetic must be done by programs."""

    def test():
        with warnings.catch_warnings(action="error", category=fastexec.FallbackWarning):
            compare(story, assert_native)

    return test


def right(story):
    """Make a test that leaves open which path the calls take."""

    def test():
        with warnings.catch_warnings(action="ignore", category=fastexec.FallbackWarning):
            compare(story)

    return test


def untraceable(story, match):
    """Make a test in which Python must run a part of some call, for the reason `match`."""

    def test():
        reports = []
        with warnings.catch_warnings(action="ignore", category=fastexec.FallbackWarning):
            compare(story, lambda jitted, compiles: reports.append(fastexec.explain(jitted, source=True)))
        assert re.search(match, "\n".join(reports))

    return test
