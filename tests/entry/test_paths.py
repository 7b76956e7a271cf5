"""The way from one path through a function's branches on data to another."""

import pytest
import torch

import fastexec
from fastexec.entry import jitted as entry
from tests.entry.harness import calls_of, traces_of

import thunder


def count_down(x):
    trips = 0
    while x > 0:
        x, trips = x - 1, trips + 1
    return trips


def runs_of(jitted):
    return sum(each.native_guards.checks for each in thunder.compile_stats(jitted).jitted().table.entries)


def test_a_loop_is_not_run_again_for_each_trip():
    jitted = fastexec.jit(count_down, strict=True)
    for trips in reversed(range(12)):
        jitted(torch.tensor(trips))
    for trips, most_runs in [(11, 3), (11, 1), (0, 2), (9, 4), (9, 1), (4, 2)]:
        before = runs_of(jitted)
        assert jitted(torch.tensor(trips)) == trips
        assert runs_of(jitted) - before <= most_runs
    assert (thunder.cache_hits(jitted), thunder.cache_misses(jitted)) == (6, 12)


def test_paths_have_a_limit_of_their_own(native_guards, monkeypatch):
    monkeypatch.setattr(entry, "MOST_PATHS", 4)
    jitted = fastexec.jit(count_down, fastexec_recompile_limit=2, fastexec_native=native_guards)
    with pytest.warns(fastexec.FallbackWarning, match="limit of 4 paths") as caught:
        assert [jitted(torch.tensor(trips)) for trips in [*range(7)] * 2] == [*range(7)] * 2
    stats = thunder.compile_stats(jitted)
    assert (len(caught), stats.cache_hits, stats.cache_misses, stats.counters.fallbacks) == (1, 4, 4, 6)
    assert "had a new outcome" in stats.miss_reasons[-1]


def test_each_path_has_its_own_guards(native_guards):
    scales = {"up": 2, "down": 3}
    jitted = fastexec.jit(lambda x: x * scales["up" if x > 0 else "down"], strict=True, fastexec_native=native_guards)
    for scales["down"] in (3, 5, 3):
        assert [jitted(torch.tensor(sign)).item() for sign in (1, -1)] == [2, -scales["down"]]
    assert thunder.cache_misses(jitted) == 3


@pytest.mark.parametrize("first", [1, -1])
def test_a_path_that_cannot_be_traced_costs_the_others_nothing(first, capsys):
    def function(x):
        if x < 0:
            print(x)
        return x + 1

    jitted, signs = fastexec.jit(function), [first] * 20 + [1] * 20 + [1, -1] * 10
    assert [jitted(torch.tensor(sign)).item() for sign in signs] == [sign + 1 for sign in signs]
    assert capsys.readouterr().out.count("tensor") == signs.count(-1)
    assert thunder.cache_hits(jitted) == len(signs) - 2


def test_a_path_that_keeps_falling_back_is_rarely_traced_again():
    class Odd(torch.Tensor):
        pass

    ones = torch.ones(2).as_subclass(Odd)
    jitted = fastexec.jit(lambda x: ones * x if x.sum() < 0 else x + 1)
    with pytest.warns(fastexec.FallbackWarning):
        for _ in range(100):
            assert jitted(-torch.ones(2)).tolist() == [-1, -1]
    assert thunder.cache_misses(jitted) == 2


def test_branches_add_up_once_there_are_many_paths():
    def signs(x):
        for at in range(8):
            x = x * 2 if x[at] > 0 else x + 0.5
        return x

    jitted = fastexec.jit(signs)
    for x in torch.randn(300, 8):
        assert jitted(x).equal(signs(x))
    assert traces_of(jitted) <= entry.PATHS_BEFORE_EXITS + 12 and not calls_of(jitted)["fallback"]
