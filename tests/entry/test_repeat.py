"""A Repeat makes many trips of a rolled loop in one call, and leaves all as single trips would."""

import gc
import math
import os
import signal
import threading
import weakref
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastexec
from fastexec.entry import payoff
from fastexec.entry.repeat import front
from tests.entry.harness import compare, repeated, repeats_of, traces_of
from tests.step_harness import BOTH, in_turn, raised

TRIPS = 100


@pytest.fixture(autouse=True)
def early_repeats(monkeypatch):
    monkeypatch.setattr(payoff, "MOST_UNROLLED", 30)
    monkeypatch.setattr(front, "TRIPS_BEFORE_REPEAT", 5)
    monkeypatch.setattr(front, "_PATHS_TO_PAY", 0)  # or a Repeat is laid aside on a busy machine


def in_a_repeat(story=None, least=TRIPS // 2, executors=BOTH):
    """Make a test in which a Repeat of each function stands in for so many calls of segments."""
    if story is None:
        return lambda story: in_a_repeat(story, least, executors)

    def test(compile):
        for jitted in compare(story, compile, most_traces=16):
            assert repeated(jitted) >= least, fastexec.explain(jitted)

    return executors(test)


#: For what does not depend on the kernels.
exact = in_a_repeat(executors=pytest.mark.parametrize("compile", [False]))


def twice(items):
    iterator = iter(items)
    return zip(iterator, iterator, strict=False)


ITERABLES = {
    "range": lambda rows: zip(range(3, 2 * TRIPS, 2), rows, strict=False),
    "enumerate": lambda rows: enumerate(list(rows), 7),
    "reversed": lambda rows: zip(reversed(range(TRIPS)), reversed(list(rows)), strict=True),
    "pairs": lambda rows: [(0.5 * at, row) for at, row in enumerate(rows)],
    "one iterator twice": lambda rows: twice([each for at, row in enumerate(rows) for each in (at % 7, row)]),
}


@in_turn("kind", ITERABLES)
def test_what_is_iterated_over(kind, compile):
    def story(jit):
        @jit
        def fold(items):
            total, kept = torch.zeros(2, dtype=torch.float64), []
            for number, row in items:
                total = total.sin() + row * number
                kept.append(total)
            return torch.stack(kept), number

        yield fold(ITERABLES[kind](torch.rand(TRIPS, 2, dtype=torch.float64) / 100))

    (jitted,) = compare(story, compile)
    assert repeated(jitted) >= TRIPS - 10
    assert "a Repeat has run" in fastexec.explain(jitted)


@exact
def test_a_zip_ends_as_in_python(jit):
    @jit
    def fold(total, longer, shorter, strict):
        try:
            for a, b in zip(longer, shorter, strict=strict):
                total = total.sin() + a * b
        except ValueError as error:
            return total, str(error)
        return total

    for strict in (False, True):
        longer = iter(range(TRIPS + 5))
        yield fold(torch.zeros(2), longer, [0.5] * TRIPS, strict), list(longer)


@in_a_repeat
def test_numbers_draws_writes_and_every_seventh_trip(jit):
    @jit
    def simulate(y):
        t, seen, kept = 0.0, torch.zeros(TRIPS, 2, dtype=torch.float64), []
        for i in range(TRIPS):
            y, t = 0.9 * y + math.cos(t) * torch.rand_like(y), t + 0.1
            seen[i] = y
            if i % 7 == 0:
                kept.append(y.sum().item())
        return seen, kept, t, seen._version, y._version

    yield from (simulate(torch.ones(2, dtype=torch.float64)) for _ in range(2))


@exact
def test_views_by_the_counter_stay_where_they_were_taken(jit):
    @jit
    def slide(table, pairs):
        kept, total = [], torch.zeros(2)
        for i in range(TRIPS):
            row, window, pair = table[-1 - i], table[i : i + 3], pairs[i]
            row.add_(window.sum(0))
            total = total + pair
            if i % 9 == 0:
                kept.append(window)
        return kept, row, window, pair, total

    table, pairs = torch.rand(TRIPS + 1, 2) / 100, torch.view_as_real(torch.rand(TRIPS, dtype=torch.complex64))
    for _ in range(2):
        kept, *last, total = slide(table, pairs)
        yield kept, last, total, table, table._version
        yield [(each.storage_offset(), each._base is table) for each in (*kept, *last)]


@exact
def test_rows_are_the_views_that_torch_makes_at_the_start(jit):
    @jit
    def fold(table):
        kept, total = [], torch.zeros(2)
        for row in table:
            total = total.sin() + row.mul_(2)
            if len(kept) < 3:
                kept.append(row)
                table.data = torch.zeros(1, 2)
        return kept, row, total

    weight = torch.ones(2, requires_grad=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        base = torch.rand(2 * TRIPS, 3)
        with mode():
            kept, last, total = fold(base[::2, 1:])
        yield kept, last, total, base, base._version
        yield [(each.storage_offset(), each._base is base) for each in (*kept, last)]
        yield raised(last.add_, weight)[1].split("is a view")[-1][:60]


def test_a_loop_over_rows_makes_few_views():
    @fastexec.jit(compile=True)
    def fold(table):
        total = torch.zeros(2)
        for row in table:
            total = total.sin() + row
            if total[0] > 100:
                break
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    before = sum(type(each) is torch.Tensor for each in gc.get_objects())
    assert fold(torch.arange(40_000.0).view(-1, 2)) < before + 1000 and repeated(fold) > 10


@in_a_repeat
def test_gradients_that_are_replaced_or_kept(jit):
    weight = nn.Parameter(torch.ones(3, dtype=torch.float64))

    @jit
    def descend(x):
        kept = []
        for i in range(TRIPS):
            weight.grad = None
            (weight * x).square().sum().backward()
            weight.data.sub_(0.01 * weight.grad)
            if i % 11 == 5:
                kept.append(weight.grad)
        return kept

    for _ in range(2):
        before = weight.grad
        yield descend(torch.rand(3, dtype=torch.float64)), before, weight.grad, weight.grad._version


@exact
def test_variables_that_trade_places(jit):
    @jit
    def rotate(a, b, c, d):
        for _ in range(TRIPS):
            a, b, c, d = b, c, a, d.sin() + a
        return a, b, c, d

    yield rotate(*torch.rand(4, 2))


@exact
def test_numbers_that_grow_large_or_divide_by_zero(jit):
    @jit
    def count(y, log):
        power = 1
        for i in range(TRIPS):
            y, power = y.sin() + 1 / (TRIPS - 5 - i), power * -3
            log.append((power, power // 7, i % -4, min(i, 9.5)))

    log = []
    yield raised(count, torch.ones(2), log), log


@in_a_repeat
def test_a_while_on_data(jit):
    @jit
    def shrink(x, least):
        steps = 0
        while x.max() > least:
            x, steps = x * 0.9, steps + 1
        return x, steps

    yield from (shrink(torch.ones(2), torch.tensor(least)) for least in (1e-6, 2e-6, 3e-7, 0.5, 1e-8))


@pytest.fixture
def only_thread(monkeypatch):
    """Other tests leave threads behind, such as tqdm's, and beside those Python takes a branch after a draw."""
    monkeypatch.setattr(threading, "_active", {threading.get_ident(): threading.current_thread()})


@pytest.mark.usefixtures("only_thread")
@in_a_repeat(least=2 * TRIPS)
def test_branches_on_data_join_and_a_list_gets_the_very_tensors(jit):
    @jit
    def sample(w):
        chain, current, accepted = [], -w.square().sum(), 0
        for _ in range(3 * TRIPS):
            proposal = w + torch.randn_like(w)
            density = -proposal.square().sum()
            if torch.rand(()).log() < density - current:
                w, current = proposal, density
                accepted += 1
            chain.append(w)
        return chain, accepted

    chain, accepted = sample(torch.zeros(2, dtype=torch.float64))
    yield torch.stack(chain), accepted, len(set(map(id, chain))), len({each.data_ptr() for each in chain})


@pytest.mark.usefixtures("only_thread")
@in_a_repeat
def test_a_rare_branch_after_a_write_and_a_draw(jit):
    table = torch.zeros(3, dtype=torch.float64)

    @jit
    def walk(x):
        for _ in range(2 * TRIPS):
            x = x + torch.rand_like(x)
            table.add_(x)
            if x.sum() > 60:
                x = x * 0.01
        return x

    yield walk(torch.zeros(3, dtype=torch.float64)), table, table._version


@exact
def test_an_error_in_a_late_trip_finds_the_frame_as_in_eager(jit):
    table, log = torch.zeros(TRIPS - 10), []

    @jit
    def fill(y):
        try:
            for i in range(TRIPS):
                log.append(i)
                y = y.sin() + 1
                table.add_(torch.rand(()))
                table[i] = 0
        finally:
            log.append((i, y))

    yield raised(fill, torch.ones(2)), table, table._version, log


@exact
def test_an_error_that_the_body_catches(jit):
    @jit
    def factor(y, matrix):
        for i in range(TRIPS):
            try:
                y = (y + torch.linalg.cholesky(matrix * (1.0 - 2 * (i == 70)))[0]).tanh()
            except RuntimeError:
                y = -y
        return y

    yield factor(torch.zeros(2), torch.eye(2))


@in_turn("keys", [[0], [0, 1]])
def test_a_while_inside_a_for_that_indexes_a_list(keys, compile):
    def story(jit):
        @jit
        def fold(y, keys, weights):
            trips = 0
            for key in keys:
                y, trips, inner = y + 1, trips + 1, 0
                while inner < 3:
                    y, inner = y + weights[key], inner + 1
            return y, trips

        yield fold(torch.zeros(1), keys * TRIPS, [torch.ones(1), torch.full((1,), 2.0)])

    assert repeated(*compare(story, compile, most_traces=20)) >= TRIPS


class Slotted:
    __slots__ = ("position",)


@in_a_repeat
def test_state_in_attributes_slots_cells_and_the_ends_of_containers(jit):
    plant, slotted, gain = SimpleNamespace(state=torch.ones(2), steps=0), Slotted(), 0.5
    slotted.position, history = torch.zeros(2), [torch.ones(2), torch.zeros(2)]

    @jit
    def run():
        nonlocal gain
        for _ in range(TRIPS):
            plant.state, plant.steps, gain = plant.state.cos() * gain, plant.steps + 1, gain * 0.99
            slotted.position = slotted.position * 0.5 + plant.state * len(history) / 100
            history.append((history[-1] + history[-2]).sin() + slotted.position)

    yield from ((run(), plant, slotted.position, gain, history) for _ in range(2))


@exact
def test_a_loop_variable_that_a_closure_reads(jit):
    @jit
    def fold(rows, y):
        def scaled(x):
            return x * row

        for row in rows:
            y = sum(scaled(y) + each * row for each in (1, 2)).sin()
        return y

    yield fold(torch.randn(TRIPS, 2), torch.ones(2))


@in_a_repeat
def test_a_loss_that_outlives_its_backward_pass(jit):
    weight = torch.ones(2, requires_grad=True)

    @jit
    def fit(x):
        for _ in range(TRIPS):
            loss = (weight * x).sin().sum()
            loss.backward()
        return loss

    loss = fit(torch.randn(2))
    yield loss, weight.grad, raised(loss.backward)


@exact
def test_a_write_under_another_name_is_seen(jit):
    @jit
    def run(y, written, read):
        for i in range(TRIPS):
            if i % 3 == 0:
                written["rate"] = written["rate"] + 1.0
            else:
                y = y.sin() + read["rate"] + read.get("late", 0.0)
            if i % 60 == 59:
                y, written["late"] = y.cos(), 5.0
        return y

    for is_shared in (False, True, False, True):
        written = {"rate": 1.0}
        yield run(torch.ones(2), written, written if is_shared else {"rate": 2.0})


@in_a_repeat
def test_an_optimizer_with_a_schedule(jit):
    model = nn.Linear(2, 1).double()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    @jit
    def fit(x):
        losses = []
        for _ in range(TRIPS):
            optimizer.zero_grad()
            loss = (model(x) - x[:, :1]).square().mean()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
        return losses

    yield fit(torch.randn(5, 2, dtype=torch.float64)), [(each, each.grad, each._version) for each in model.parameters()]
    yield schedule.state_dict(), optimizer.state_dict()


@pytest.mark.filterwarnings("error")
@in_a_repeat
def test_views_that_are_carried_and_kept_share_memory(jit):
    @jit
    def run(table, y):
        kept, previous = [], table[0]
        for i in range(1, TRIPS):
            y = (y * previous + table[i - 1]).sin()
            previous = table[i]
            kept.append(y[:1])
        return y, previous, kept

    y, previous, kept = run(table := torch.rand(TRIPS, 2), torch.ones(2))
    y.add_(1), table.add_(1)
    yield y, previous, kept


@in_a_repeat(least=TRIPS // 3)
def test_items_whose_sizes_change(jit):
    @jit
    def fold(batches):
        total = torch.zeros((), dtype=torch.float64)
        for batch in batches:
            total = total.sin() + batch.square().mean()
        return total

    yield fold([torch.randn(2 + at // 20, dtype=torch.float64) for at in range(2 * TRIPS)])


@exact
def test_an_item_that_is_or_overlaps_a_tensor_that_the_body_writes_to(jit):
    @jit
    def fold(total, items):
        for item in items:
            total.mul_(0.5).add_(item.flip(0))
            total += item

    total, items = torch.ones(2), list(torch.randn(TRIPS, 2))
    items[50], items[70] = total, total[:]
    yield fold(total, items), total


@pytest.mark.filterwarnings("ignore:fastexec runs some calls operation by operation")
@pytest.mark.parametrize("writes", [False, True])
@BOTH
def test_steady_work_is_done_once_unless_its_input_changes(writes, compile):
    def story(jit):
        @jit
        def run(y, matrix, alias):
            for i in range(TRIPS):
                y = (torch.linalg.matrix_exp(matrix) @ y).tanh()
                if i % 25 == 24:
                    alias.mul_(0.9)
            return y

        matrix = torch.randn(3, 3, dtype=torch.float64)
        for _ in range(2):
            yield run(torch.ones(3, dtype=torch.float64), matrix, matrix.data if writes else matrix.clone())
            matrix.add_(0.1)

    (jitted,) = compare(story, compile)
    assert repeated(jitted) >= TRIPS
    assert any(body.is_hoisted for each in repeats_of(jitted) for body in each.code.bodies)


def test_a_generator_makes_no_trip_ahead():
    def story(jit):
        total = torch.zeros(())

        @jit
        def count():
            for _ in range(TRIPS):
                yield total.add_(1) * 2

        yield from ((item, total) for item in count())

    assert repeated(*compare(story, compile=False)) == 0


@pytest.mark.parametrize("obstacle", ["generator", "host call"])
def test_loops_that_go_trip_by_trip_say_why(obstacle, monkeypatch):
    monkeypatch.setattr(front, "_PATHS_TO_PAY", 3)

    def story(jit):
        @jit
        def fold(items):
            total = torch.zeros(2)
            for row in items:
                total = total.sin() + row
                if obstacle == "host call":
                    print(end="")
            return total

        rows = list(torch.randn(TRIPS, 2))
        yield fold((row for row in rows) if obstacle == "generator" else rows)

    assert "it goes trip by trip, because" in fastexec.explain(*compare(story, compile=False, most_traces=10))


def test_a_profiler_sees_each_trip():
    jitted = fastexec.jit(until_told)
    jitted(SimpleNamespace(stops=False, trips=0), torch.zeros(()), TRIPS)
    before = repeated(jitted)
    with torch.profiler.profile() as profile:
        jitted(SimpleNamespace(stops=False, trips=0), torch.zeros(()), TRIPS)
    assert sum(each.name == "aten::add" for each in profile.events()) == TRIPS
    assert repeated(jitted) == before > 0


def until_told(state, total, most):
    trips = 0
    try:
        while not state.stops and trips < most:
            total, trips = total + 1, trips + 1
            state.trips += 1
    except KeyboardInterrupt:
        state.stops = "interrupted"
    return total, trips


@pytest.mark.parametrize("by", ["interrupted", True])
def test_ctrl_c_and_other_threads_reach_a_loop_that_never_leaves_its_repeat(by):
    jitted, state = fastexec.jit(until_told, compile=True), SimpleNamespace(stops=False, trips=0)
    for most in range(TRIPS, TRIPS + 4):
        jitted(SimpleNamespace(stops=False, trips=0), torch.zeros((), dtype=torch.int64), most)
    before = repeated(jitted)

    def stop():
        while repeated(jitted) < before + 10_000:
            pass
        os.kill(os.getpid(), signal.SIGINT) if by == "interrupted" else setattr(state, "stops", True)

    (thread := threading.Thread(target=stop)).start()
    total, trips = jitted(state, torch.zeros((), dtype=torch.int64), 10**15)
    thread.join()
    assert (state.stops, total.item(), trips) == (by, state.trips, state.trips)


def test_a_model_that_holds_its_jitted_loop_can_be_collected():
    class Model(nn.Linear):
        def run(self, x):
            for _ in range(TRIPS):
                x = self(x).tanh()
            return x

    model = Model(2, 2)
    model.jitted = fastexec.jit(model.run, compile=True)
    model.jitted(torch.ones(2)).sum().backward()
    assert repeated(model.jitted) > 0
    reference, model = weakref.ref(model.weight), None
    gc.collect()
    assert reference() is None


def inserts_in_front(x, count):
    kept = []
    for _ in range(count):
        kept.insert(0, x := x.tanh() + 0.1)
    return torch.stack(kept)


def appends_on_the_left(x, count):
    kept = deque()
    for _ in range(count):
        kept.appendleft(x := x.tanh() + 0.1)
    return torch.stack(list(kept))


def fills_until_long_enough(x, count):
    kept = []
    while len(kept) < count:
        kept.append(x := x.tanh() + 0.1)
    return torch.stack(kept)


def counts_in_an_attribute(x, count):
    clock = SimpleNamespace(time=0)
    while clock.time < count:
        x = x.tanh() + 0.1
        clock.time += 1
    return x


def unzips(x, count):
    pairs = []
    for _ in range(count):
        pairs.append((x := x.tanh() + 0.1, x * 2))
    first, second = zip(*pairs, strict=True)
    return torch.stack(first) + torch.stack(second)


def keeps_lists_in_a_dict(x, count):
    history = {"states": [], "sums": []}
    for _ in range(count):
        history["states"].append(x := x.tanh() + 0.1)
        history["sums"].append(x.sum().item())
    return torch.stack(history["states"]) + sum(history["sums"])


def fills_a_tensor(x, count):
    rows = torch.zeros(count + 1, 3)
    for at in range(count):
        rows[at + 1] = rows[at].tanh() + x
    return rows


COLLECTING = (
    fills_a_tensor,
    inserts_in_front,
    appends_on_the_left,
    fills_until_long_enough,
    counts_in_an_attribute,
    unzips,
    keeps_lists_in_a_dict,
)


@pytest.mark.parametrize("function", COLLECTING, ids=lambda function: function.__name__)
def test_another_count_needs_no_trace_however_the_results_are_kept(function):
    jitted, x, traces = fastexec.jit(function), torch.randn(3), []
    for count in range(TRIPS + 10, TRIPS + 18):
        torch.testing.assert_close(jitted(x, count), function(x, count), rtol=0, atol=0)
        traces.append(traces_of(jitted))
    assert traces[-3] == traces[-1], fastexec.explain(jitted)
    assert repeated(jitted) >= 7 * TRIPS


@BOTH
def test_a_new_optimizer_in_each_call_needs_no_new_trace(compile):
    table = torch.randn(16, 3)

    def fit(goals):
        weight, bias = torch.zeros(3, requires_grad=True), torch.zeros((), requires_grad=True)
        optimizer = torch.optim.Adam([weight, bias], lr=0.01)
        for _ in range(TRIPS):
            optimizer.zero_grad()
            (table @ weight + bias - goals).square().mean().backward()
            optimizer.step()
        return weight.detach(), bias.detach()

    jitted, traces, tolerance = fastexec.jit(fit, compile=compile), [], 1e-4 * compile
    for goals in torch.randn(5, 16):
        torch.testing.assert_close(jitted(goals), fit(goals), rtol=tolerance, atol=tolerance)
        traces.append(traces_of(jitted))
    assert traces[2] == traces[-1], fastexec.explain(jitted)
    assert repeated(jitted) >= 4 * TRIPS
