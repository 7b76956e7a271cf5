"""Runs stories (see python_harness) whose functions have host calls, and checks that the rest ran natively."""

import random
import re

import numpy as np
import torch

import fastexec
from fastexec.thunder.fusion import regions_in
from tests.python_harness import assert_same, snapshot
from tests.step_harness import BOTH, assert_bits, rounded

import thunder


def calls_of(jitted):
    """How many calls `explain` counts, by how they ran."""
    line = re.search(r"^calls: .*", fastexec.explain(jitted), re.MULTILINE)[0]
    return dict(zip(("native", "torch.compile", "lean", "fallback"), map(int, re.findall(r"\d+", line)), strict=True))


def caches_of(jitted):
    """That of the function, then those of its segments and traced host calls."""
    whole = thunder.compile_stats(jitted).jitted()
    return [whole, *whole.splitter.parts()]


def traces_of(jitted):
    return sum(each.stats.cache_misses for each in caches_of(jitted))


def program_runs(jitted):
    entries = (entry for cache in caches_of(jitted) for table in cache.tables.values() for entry in table.entries)
    regions = (region for entry in entries for region in regions_in(entry.report.built.traces))
    return sum(region.program.calls for region in regions if region.program)


def repeats_of(jitted):
    """Those that are linked."""
    splits = caches_of(jitted)[0].splitter.functions.values()
    return [repeat for split in list(splits) for repeat in list(split.repeats.values()) if repeat.code]


def repeated(jitted):
    """How many calls of segments its Repeats have stood in for."""
    return sum(each.paths_taken for each in repeats_of(jitted))


def tell(story, jit):
    """All that the story yields, each with the three random streams."""
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    streams = (torch.get_rng_state, lambda: np.random.get_state()[2], lambda: hash(random.getstate()))
    return [snapshot((each, [stream() for stream in streams])) for each in story(jit)]


def compare(story, compile, most_traces=8):
    """Returns the jitted functions. A fallback is an error, as in all tests."""
    made = []

    def jit(function):
        made.append(fastexec.jit(function, compile=compile))
        return made[-1]

    expected, actual = tell(story, lambda function: function), tell(story, jit)
    assert expected and len(actual) == len(expected)
    for step, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same(*map(rounded, pair), f"step {step}") if compile else assert_bits(*pair, f"step {step}")
    assert made and all(traces_of(each) <= most_traces for each in made), [traces_of(each) for each in made]
    return made


def split(story=None, **limits):
    """Make a test in which each function has host code, and runs a program in at least half of its calls."""
    if story is None:
        return lambda story: split(story, **limits)

    def test(compile):
        for jitted in compare(story, compile, **limits):
            assert caches_of(jitted)[0].splitter.functions, "nothing was host code"
            assert 2 * program_runs(jitted) >= thunder.compile_stats(jitted).calls, fastexec.explain(jitted)

    return BOTH(test)
