"""Generated programs give what eager gives. FASTEXEC_SEEDS=100:200 tries others."""

import os

import pytest

from fastexec.entry import payoff
from fastexec.entry.repeat import front
from tests.entry.generated import CALLS, loop_source_for, source_for, story_for
from tests.entry.harness import calls_of, compare, program_runs, repeated

SEEDS = range(*map(int, os.environ.get("FASTEXEC_SEEDS", "0:16").split(":")))
SEEDS_OF_FAULTS = [96]


@pytest.mark.filterwarnings("ignore::fastexec.SlowPathWarning")
@pytest.mark.parametrize("seed", [*SEEDS, *SEEDS_OF_FAULTS])
def test_a_generated_program(seed, monkeypatch):
    monkeypatch.setattr(payoff, "MOST_UNROLLED", 20)
    monkeypatch.setattr(front, "TRIPS_BEFORE_REPEAT", 3)
    print(source_for(seed))
    (jitted,) = compare(story_for(seed), compile=bool(seed % 2), most_traces=200)
    assert program_runs(jitted) or calls_of(jitted)["fallback"] == CALLS  # as when each call is wrong in eager


@pytest.mark.filterwarnings("ignore::fastexec.SlowPathWarning", "ignore:fastexec runs some calls operation by")
@pytest.mark.parametrize("first", SEEDS[::4])
def test_generated_loops(first, monkeypatch):
    monkeypatch.setattr(payoff, "MOST_UNROLLED", 20)
    monkeypatch.setattr(front, "TRIPS_BEFORE_REPEAT", 3)
    segments = 0
    for seed in range(first, first + 4):
        print(seed, loop_source_for(seed))
        segments += repeated(*compare(story_for(seed, loop_source_for, 5), compile=bool(seed % 4), most_traces=200))
    assert segments
