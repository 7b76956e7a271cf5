"""The evaluator of guards remembers what it has checked, and must still see every change."""

import collections
import random
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fastexec

import thunder


def entries_of(jitted):
    return thunder.compile_stats(jitted).jitted().table.entries


class Box:
    shared = 1

    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value * self.shared


class OtherBox(Box):
    def get(self):
        return self.value + 100


class Slotted:
    __slots__ = ("value",)


def make_world():
    """A function that reads from each kind of place, and a way to change each."""
    cell, slotted = 1, Slotted()
    slotted.value = 1

    class Own(Box):
        pass

    def helper(a=1, *, b=1):
        return a + 2 * b

    world = types.SimpleNamespace(box=Own(1), items=[1, 2], pair=(1, [2]), table={"a": 1}, weight=torch.ones(2))
    world.ordered, world.other = collections.OrderedDict(a=1, b=2), torch.ones(2)

    def function(x):
        numbers = [cell, slotted.value, helper(), world.box.get(), world.items[-1], len(world.items), world.pair[0]]
        numbers += [world.pair[1][0], world.table.get("b", 0), *world.table.values(), *world.ordered.values()]
        numbers += [world.weight is world.other, world.weight.requires_grad, world.weight.stride(0)]
        return x * world.weight + world.other, sum(number * 7**at for at, number in enumerate(numbers))

    def set_cell(number):
        nonlocal cell
        cell = number

    def replace_at_same_address(number):
        world.pair = None
        world.pair = (number, [number + 1])

    def resize(number):
        world.items[:] = range(number * 9)

    changes = [
        set_cell,
        replace_at_same_address,
        resize,
        lambda number: setattr(slotted, "value", number),
        lambda number: setattr(helper, "__defaults__", (number,)),
        lambda number: helper.__kwdefaults__.update(b=number),
        lambda number: setattr(helper, "__code__", [lambda a, *, b: a - b, lambda a, *, b: a * b][number % 2].__code__),
        lambda number: setattr(world.box, "value", number),
        lambda number: setattr(world.box, "__dict__", {"value": number}),
        lambda number: setattr(world.box, "__class__", [Own, OtherBox][number % 2]),
        lambda number: setattr(world, "box", Own(number)),
        lambda number: setattr(Own, "shared", number),
        lambda number: world.items.__setitem__(-1, number),
        lambda number: world.pair[1].__setitem__(0, number),
        lambda number: world.table.pop("b", None) or world.table.update(b=number),
        lambda number: world.ordered.move_to_end(next(iter(world.ordered))),
        lambda number: setattr(world, "weight", torch.full((2,), float(number))),
        lambda number: setattr(world, "other", world.weight if number % 2 else torch.zeros(2)),
        lambda number: setattr(world.weight, "data", torch.ones(2 * number)[::number]),
        lambda number: world.weight.requires_grad_(not world.weight.requires_grad),
    ]
    return world, function, changes


@pytest.mark.parametrize("which", range(len(make_world()[2])))
@pytest.mark.parametrize("restless", [False, True], ids=["still", "restless"])
@torch.no_grad()
def test_each_change_shows_in_the_next_call(which, restless):
    """Where a dict keeps changing, its items are looked up one by one."""
    world, function, changes = make_world()
    jitted, x = fastexec.jit(function, strict=True), torch.ones(2)
    for number in (2, 3, None):
        for turn in range(8):
            assert_close(jitted(x), function(x))
            if restless:
                world.unread = world.box.unread = type(world.box).unread = turn
        number and changes[which](number)
    assert thunder.cache_misses(jitted) <= 3


@torch.no_grad()
def test_random_changes(native_guards):
    (_, function, changes), chance = make_world(), random.Random(0)
    jitted, x = fastexec.jit(function, strict=True, fastexec_native=native_guards), torch.ones(2)
    for _ in range(8):
        change = chance.choice(changes)
        for _ in range(20):
            change(chance.choice((1, 2)))
            assert jitted(x)[1] == function(x)[1]
    assert thunder.cache_hits(jitted) > 100


@torch.no_grad()
def test_what_a_step_rewrites_does_not_cost_the_other_guards():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.hidden, self.steps = nn.Linear(2, 2), torch.zeros(2), 0

        def forward(self, x):
            self.steps += 1
            self.hidden = self.layer(self.hidden + x).tanh()
            return self.hidden

    model, x = Recurrent(), torch.ones(2)
    jitted = fastexec.jit(model, strict=True)
    for _ in range(200):
        expected = model.layer(model.hidden + x).tanh()
        assert_close(jitted(x), expected)
    assert (model.steps, entries_of(jitted)[-1].native_guards.whole_runs < 10) == (200, True)
    model.layer.register_forward_hook(lambda module, args, output: output * 0)
    assert jitted(x).tolist() == [0, 0]


def test_guards_that_have_come_to_rest_are_trusted_again():
    box = types.SimpleNamespace(value=1)
    jitted = fastexec.jit(lambda: box.value, strict=True)
    for turn in range(10):
        box.unread = turn
        jitted()
    guards = entries_of(jitted)[0].native_guards
    before = guards.whole_runs
    assert {jitted() for _ in range(40_000)} == {1}
    box.value = 2
    assert (guards.whole_runs - before, jitted()) == (1, 2)


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda: sdpa_kernel(SDPBackend.MATH), "flash_sdp_enabled was True, is False"),
        (lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), "mkldnn_enabled was True, is False"),
        (lambda: torch.autocast("cpu", dtype=torch.float16, enabled=False), "autocast_dtypes"),
        (lambda: torch.autocast("cpu", cache_enabled=False, enabled=False), "autocast_cache"),
        (torch.inference_mode, "inference_mode was False, is True"),
    ],
)
def test_torchs_settings_are_guarded(native_guards, block, reason):
    jitted, x = fastexec.jit(lambda x: x + 1, strict=True, fastexec_native=native_guards), torch.ones(1)
    for _ in range(2):
        jitted(x)
        with block():
            jitted(x)
    assert (thunder.cache_hits(jitted), thunder.cache_misses(jitted)) == (2, 2)
    assert reason in thunder.compile_stats(jitted).miss_reasons[-1]


@pytest.mark.parametrize(
    "function",
    [lambda x, y: x + y, lambda x, y: (y * 2, x - y, y * 2), lambda x, y: x.add_(y), lambda x, y: (y, x + 1)],
)
def test_a_hit_runs_no_python(jit, function):
    jitted, x, y, frames = jit(function, strict=True), torch.ones(3), torch.arange(3.0), []
    jitted(x, y), jitted(x[:1], y[:1])
    expected = function(x.clone(), y)
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        got = jitted(x, y)
    finally:
        sys.setprofile(None)
    assert_close(got, expected)
    assert (frames, thunder.cache_hits(jitted)) == ([], 1)


def test_an_argument_that_is_nested_a_thousand_deep(native_guards):
    def innermost(nest):
        while isinstance(nest, list):
            nest = nest[0]
        return nest + 1

    jitted = fastexec.jit(innermost, strict=True, fastexec_native=native_guards)
    for size in (1, 2, 1) if native_guards else (1, 1):
        nest = torch.ones(size)
        for _ in range(1000):
            nest = [nest]
        assert jitted(nest).tolist() == [2] * size
    assert thunder.cache_hits(jitted) == 1


def test_entries_are_told_apart_by_what_they_read(native_guards):
    box = Box("a")

    def function(x, options=None):
        return x * len(box.value) + (options["shift"] if options else 0)

    jitted = fastexec.jit(function, strict=True, fastexec_native=native_guards)
    calls = [(x, *rest) for x in (torch.ones(2), torch.ones(2, 2)) for rest in ((), (None,), ({"shift": 1},), ({},))]
    for box.value in ("a", "bb", "a", "bb"):
        for call in calls:
            assert_close(jitted(*call), function(*call))
    assert (thunder.cache_hits(jitted), thunder.cache_misses(jitted)) == (16, 16)


def test_an_entry_describes_itself():
    jitted = fastexec.jit(lambda x, n: [x * n])
    jitted(torch.ones(2), 3)
    text = entries_of(jitted)[0].describe()
    assert all(part in text for part in ("natively", "n is 3", "x is torch.float32 on cpu, of shape (2,)", "return"))


def test_tensors_that_are_keys_may_be_others_and_may_be_one(native_guards):
    def count(totals, first, second):
        totals[first] = totals.get(first, torch.zeros(2)) + first
        totals[second] = totals.get(second, torch.zeros(2)) + second * 2
        return totals[first] + 1

    def outcomes(function):
        torch.manual_seed(0)
        for is_one, is_known in [(False, False)] * 3 + [(False, True)] * 3 + [(True, False), (True, True)] * 2:
            first, other = torch.randn(2), torch.randn(2)
            totals = {other: torch.ones(2), first: torch.randn(2)} if is_known else {}
            result = function(totals, first, first if is_one else other)
            yield result, list(totals.values()), [key is first for key in totals]

    jitted = fastexec.jit(count, strict=True, fastexec_native=native_guards)
    torch.testing.assert_close(list(outcomes(jitted)), list(outcomes(count)), rtol=0, atol=0)
    assert thunder.cache_misses(jitted) == 5  # the first call, and then one for each kind
