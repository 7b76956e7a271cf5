"""A call that raises, changes its path or meets another thread leaves the state that eager would."""

import contextlib
import functools
import io
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import fastexec
from fastexec.threads import has_other_threads
from tests.entry.harness import caches_of, calls_of, compare, program_runs, split
from tests.step_harness import BOTH, native, raised

INDICES = [torch.tensor([at]) for at in (0, 1, 99, 1)]


def in_threads(work, count=4):
    threads = [threading.Thread(target=work, args=(number,)) for number in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@native
def test_an_exit_method_is_told_of_the_error(jit):
    seen = []

    @contextlib.contextmanager
    def watched():
        try:
            yield
        except IndexError:
            seen.append("error")
            raise

    class Watch:
        def __enter__(self):
            pass

        def __exit__(self, kind, error, traceback):
            if kind is not None:
                seen.append(kind.__name__)

    @jit
    def pick(table, index):
        with Watch(), watched():
            return table[index]

    yield from ((raised(pick, torch.arange(4.0), index), seen) for index in INDICES)


@native
def test_a_finally_block_restores_a_tensor(jit):
    weight = torch.arange(3.0)

    @jit
    def perturbed(index):
        weight.add_(torch.rand(3))
        try:
            return weight[index].sum()
        finally:
            weight.mul_(0.5)

    yield from ((raised(perturbed, index), weight, weight._version) for index in INDICES)


@native
def test_writes_before_a_bad_label_stay_and_later_ones_are_not_made(jit):
    model, log = nn.Sequential(nn.Dropout(0.1), nn.BatchNorm1d(3), nn.Linear(3, 2)), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @jit
    def step(x, label):
        log.append("before")
        optimizer.zero_grad()
        F.cross_entropy(model(x), label.expand(4)).backward()
        optimizer.step()
        log.append("after")

    for index in INDICES:
        yield raised(step, torch.randn(4, 3), index), log, model.state_dict(), model[2].weight.grad


@native
def test_an_error_in_pythons_arithmetic(jit):
    total, log = torch.zeros(()), []

    @jit
    def step(x):
        log.append("before")
        total.add_(1)
        return 1 / x.item()

    yield from ((raised(step, torch.tensor(x)), total, log) for x in (1.0, 0.0, 2.0))


WRITES = {
    "subscript": lambda cache, at, rows: cache.__setitem__((slice(None), at), rows),
    "index_add_": lambda cache, at, rows: cache.index_add_(1, at, rows),
    "index_copy_": lambda cache, at, rows: cache.index_copy_(-2, at, rows),
    "scatter_add_": lambda cache, at, rows: cache.scatter_add_(1, at.expand(rows.shape), rows),
}


@pytest.mark.parametrize("write", WRITES)
@BOTH
def test_a_large_tensor_is_undone_by_the_rows_that_were_written(write, compile):
    def story(jit):
        cache, log = torch.randn(2, 50, 100), []

        @jit
        def step(at, index):
            log.append("before")
            WRITES[write](cache, at, torch.rand(2, 1, 100))
            return cache[0, 0, :4][index]

        yield from ((raised(step, torch.tensor([7]), index), cache, log) for index in INDICES)

    (jitted,) = compare(story, compile)
    assert "to undo:" in fastexec.explain(jitted, source=True) and program_runs(jitted) == 3


def test_lean_code_starts_again_too():
    total, log = torch.zeros(2), []

    def step(index):
        log.append("before")
        total.add_(1)
        return total[index]

    jitted = fastexec.jit(step, fastexec_native=False)
    assert [type(raised(jitted, index)) is tuple for index in INDICES] == [False, False, True, False]
    assert (total.tolist(), total._version, log) == ([4, 4], 4, ["before"] * 4)


@split
def test_a_branch_after_an_input_is_detached(jit):
    weight = torch.randn(2, requires_grad=True)

    @jit
    def step(state, x):
        y = (state.tanh() * weight).sum()
        state.detach_()
        return y if x.sum() > 0 else -y

    yield from (torch.autograd.grad(step(weight * 3, torch.ones(2) * sign), weight) for sign in (1, 1, -1, 1, -1))


@pytest.mark.parametrize("first_call", ["reads", "draws"])
@BOTH
def test_the_first_call_of_a_cached_function_comes_in_its_turn(first_call, compile):
    def story(jit):
        weight = torch.ones(3)
        anchor = functools.cache(weight.clone if first_call == "reads" else lambda: torch.randn(3))

        @jit
        def step():
            return weight.add_(torch.rand(3)) - anchor()

        yield from (step() for _ in range(4))

    (jitted,) = compare(story, compile)
    assert program_runs(jitted) == 3


STATE = {"factor": 1}


@fastexec.custom_op("cut_short::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * STATE["factor"]


scaled.register_fake(torch.empty_like)


@split
def test_a_custom_op_sees_earlier_python_writes(jit):
    @jit
    def step(x, factor):
        STATE["factor"] = factor
        return scaled(x + 1).cos()

    yield from (step(torch.ones(2), factor) for factor in (2, 3, 2))


@pytest.mark.parametrize("strict", [False, True])
def test_writes_around_a_custom_op_stay_if_an_operation_raises(strict):
    def story(jit):
        log = []

        @jit
        def step(table, index):
            STATE["factor"] = len(table)
            twice = scaled(table)
            log.append("between")
            picked = twice[index]
            log.append("after")
            return picked

        return [(raised(step, torch.ones(2), index), log[:]) for index in INDICES], step

    (actual, jitted), (expected, _) = story(fastexec.jit(strict=strict)), story(lambda function: function)
    assert repr(actual) == repr(expected) and program_runs(jitted) >= 3


@split
def test_a_finally_block_runs_if_an_operation_raises_after_a_custom_op(jit):
    weight = torch.ones(2)

    @jit
    def step(index):
        weight.add_(1)
        try:
            return scaled(weight)[index]
        finally:
            weight.mul_(0.5)

    yield from ((raised(step, index), weight) for index in INDICES)


@pytest.mark.parametrize("strict", [False, True])
def test_writes_stay_if_lean_code_raises_after_writing_to_many_tensors(strict):
    totals, log = [torch.zeros(2) for _ in range(12)], []

    @fastexec.jit(fastexec_native=False, strict=strict)
    def step(index):
        log.append("before")
        for total in totals:
            total.add_(1)
        return totals[0][index]

    assert [type(raised(step, index)) is tuple for index in INDICES] == [False, False, True, False]
    assert (totals[-1].tolist(), log) == ([4, 4], ["before"] * 4)
    assert any(entry.report.built.copies_inputs for entry in caches_of(step)[0].table.entries) == strict


@pytest.mark.parametrize("strict", [False, True])
def test_the_body_of_a_cached_function_always_runs_in_its_turn(strict):
    log = []

    @functools.lru_cache(4)
    def scale(name, *, unit):
        log.append("scale")
        return len(log) * unit

    def step(x):
        log.append("step")
        return x * scale("x", unit=2)

    def story(function):
        log.clear()
        results = []
        for _ in range(3):
            scale.cache_clear()
            results += [function(torch.ones(1)).item() for _ in range(3)]
        return results, log[:]

    assert story(jitted := fastexec.jit(step, strict=strict)) == story(step) and program_runs(jitted) >= 6


def interrupt(call, count=20):
    """Yields after each time that Ctrl-C has ended a series of calls."""
    for _ in range(3):
        call()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(count):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                while True:
                    call()
            yield
    finally:
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("native", [False, True])
def test_ctrl_c_in_lean_code_loses_no_write(native):
    state, weight = SimpleNamespace(started=0, done=torch.zeros(())), torch.ones(64, 64)

    @fastexec.jit(fastexec_native=native)
    def step():
        state.started += 1
        state.done.add_(1)
        return np.sort((weight @ weight).numpy())

    assert all(state.started == state.done.item() for _ in interrupt(step))


def test_ctrl_c_in_a_segment_reaches_the_finally_block():
    depth, weight = torch.zeros(()), torch.ones(256, 256)
    seen = []

    @fastexec.jit
    def step():
        try:
            depth.add_((weight @ weight).mean().sign())
            time.monotonic()
            stage = depth.add_((weight @ weight).mean().sign()).item()
            time.monotonic()
        finally:
            seen.append(depth.item() < 2 or stage == 2)
            depth.zero_()

    # An interrupt may also fall into the short `finally` block itself, as in eager.
    cleaned = [not depth.item() or bool(depth.zero_()) for _ in interrupt(step)]
    assert sum(cleaned) >= 15 and all(seen)


def test_ctrl_c_never_comes_between_a_program_and_its_writes():
    state, weight = SimpleNamespace(started=0, done=torch.zeros((), dtype=torch.int64)), torch.ones(64, 64)

    @fastexec.jit
    def step():
        state.started += 1
        state.done.add_((weight @ weight).mean().sign().long())

    assert all(state.started == state.done.item() for _ in interrupt(step))


def test_a_counter_counts_the_calls_of_all_threads():
    model, state, x = nn.Linear(256, 256).requires_grad_(False), SimpleNamespace(calls=0), torch.ones(64, 256)

    @fastexec.jit
    def serve():
        state.calls += 1
        return model(x)

    for _ in range(4):
        serve()
    in_threads(lambda _: [serve() for _ in range(100)])
    assert state.calls == program_runs(serve) == 404


def test_undoing_a_write_spares_the_columns_of_other_threads():
    table, signals = torch.zeros(20000, 4), [torch.ones(100000), -torch.ones(100000)]
    columns = table.unbind(1)

    @fastexec.jit(strict=True)
    def step(column, x):
        column.add_(1)
        return 1 if x.exp().sum() > 1e5 else 0

    for x in signals:
        step(columns[0], x)
    table.zero_()
    in_threads(lambda number: [step(columns[number], signals[at % 2]) for at in range(50)])
    assert table.unique().tolist() == [50]


def test_no_number_is_drawn_twice_by_threads_that_branch():
    signals, drawn = [torch.ones(200000), -torch.ones(200000)], []

    @fastexec.jit
    def sample(x):
        noise = torch.rand(1, dtype=torch.float64)
        return noise if x.exp().sum() > 1e5 else noise * 1

    for x in signals:
        sample(x)
    in_threads(lambda _: [drawn.append(sample(signals[at % 2]).item()) for at in range(50)])
    assert len(set(drawn)) == 200 <= program_runs(sample)


@contextlib.contextmanager
def another_thread():
    """Gives a function that has this thread draw a number, and returns that."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda: pool.submit(torch.rand, 1).result()


@pytest.mark.parametrize("is_traced_alone", [False, True])
def test_an_error_does_not_rewind_the_draws_of_another_thread(is_traced_alone):
    drawn, log = [], []

    @fastexec.jit
    def step(x, index):
        log.append("started")
        noise = torch.rand(1)
        logarithms = np.log(x.numpy())  # whose complaint lets the other thread draw at a known moment
        return (torch.from_numpy(logarithms) + noise)[index]

    if is_traced_alone:
        step(torch.ones(1), torch.tensor([0]))
    with another_thread() as draw:
        step(torch.ones(1), torch.tensor([0]))
        torch.manual_seed(0)
        with np.errstate(divide="call", call=lambda *_: drawn.append(draw())), pytest.raises(IndexError):
            step(torch.zeros(1), torch.tensor([5]))
    drawn.append(torch.rand(1))
    torch.manual_seed(0)
    assert drawn == [torch.rand(1) for _ in range(3)][1:] and len(log) == 2 + is_traced_alone


@BOTH
def test_a_distribution_after_a_draw_is_checked_natively_beside_another_thread(compile):
    def story(jit):
        log = []

        @jit
        def act(scale):
            mean = torch.randn(3)
            log.append("drawn")
            return torch.distributions.Normal(mean, scale).log_prob(torch.zeros(3))

        for scale in (1.0, 2.0, -1.0, 3.0):
            yield act(torch.tensor(scale)) if scale > 0 else raised(act, torch.tensor(scale))[0], len(log)

    with another_thread():
        (jitted,) = compare(story, compile)
    assert calls_of(jitted)["lean"] == 0 and program_runs(jitted) >= 3


def test_a_progress_bar_is_no_thread_that_draws():
    with tqdm(total=1, file=io.StringIO()):
        assert threading.active_count() > 1 and not has_other_threads()
        with another_thread():
            assert has_other_threads()
