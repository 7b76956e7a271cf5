"""What cannot be traced runs as Python, once and in its place, and the rest of the function stays native."""

import contextlib
import functools
import gc
import io
import logging
import pickle
import random
import re
import sys
import tempfile
import threading
import time
import traceback
import weakref
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tqdm
from torch import nn

import fastexec
from tests.entry.harness import calls_of, program_runs, split
from tests.step_harness import raised

CALLS = range(12)


def classifier():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))
    return model, torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(6, 4), torch.randint(3, (6,))


@split
def test_three_random_streams(jit):
    table = torch.randn(10, 3)

    @jit
    def sample():
        rows = np.random.randint(10, size=4)
        noisy = table[torch.from_numpy(rows)] + torch.randn(3)
        return noisy * random.random()

    yield from (sample() for _ in CALLS)


@split
def test_an_environment_is_stepped(jit):
    policy, environment = nn.Linear(4, 2).requires_grad_(False), gymnasium.make("CartPole-v1")

    @jit
    def step(observation):
        action = torch.distributions.Categorical(logits=policy(torch.from_numpy(observation))).sample().item()
        observation, reward, is_over, _, _ = environment.step(action)
        return environment.reset()[0] if is_over else observation, reward

    observation = environment.reset(seed=0)[0]
    for _ in range(60):
        observation, reward = step(observation)
        yield observation, reward


@split
def test_printing_logging_and_a_progress_bar(jit):
    sink, logger, bar = io.StringIO(), logging.Logger("test"), tqdm.tqdm(file=io.StringIO())
    logger.addHandler(logging.StreamHandler(sink))

    @jit
    def step(x):
        y = x * 2
        print(f"mean {y.mean():.2f}", y, file=sink)
        logger.warning("most %.1f", y.max().item())
        bar.update()
        return y + 1

    yield from ((step(torch.ones(2) * number), sink.getvalue(), bar.n) for number in CALLS)


@split
def test_a_call_between_the_forward_and_the_backward_pass(jit):
    (model, optimizer, x, labels), sink = classifier(), io.StringIO()

    @jit
    def step():
        loss = F.cross_entropy(model(x), labels)
        print(loss.requires_grad, model[0].weight.grad is None, file=sink)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    yield from ((step(), sink.getvalue(), list(model.state_dict().values())) for _ in CALLS)


@split
def test_the_host_sees_earlier_writes_and_modes(jit):
    state, weight, seen = SimpleNamespace(calls=0), torch.ones(2, requires_grad=True), []

    def look():
        time.monotonic()
        seen.append((state.calls, weight.grad.tolist(), weight._version, torch.is_grad_enabled()))

    @jit
    def step(x):
        state.calls += 1
        (weight * x).sum().backward()
        with torch.no_grad():
            weight.sub_(x)
            look()
            return weight * 2

    yield from ((step(torch.ones(2)), seen, torch.is_grad_enabled()) for _ in CALLS)


@split(most_traces=12)
def test_the_host_may_change_what_the_rest_relies_on(jit):
    holder = SimpleNamespace(weight=torch.ones(2), activation=torch.neg)

    def change():
        holder.weight = torch.full((2,), random.random(), dtype=random.choice([torch.float32, torch.float64]))
        holder.activation = random.choice([torch.neg, torch.abs])

    @jit
    def step(x):
        before = holder.activation(holder.weight * x)
        change()
        return before, holder.activation(holder.weight * x)

    yield from (step(torch.ones(2)) for _ in range(30))


@split
def test_an_array_that_shares_memory_is_written_to(jit):
    array = np.zeros(3, np.float32)
    tensor = torch.from_numpy(array)

    @jit
    def step(x):
        before = tensor + x
        array[1] += 1
        return before, tensor + x

    yield from (step(torch.ones(3)) for _ in CALLS)


@split
def test_errors_of_the_host_reach_the_handlers(jit):
    events, batches = [], iter([torch.ones(2)] * 6)

    @contextlib.contextmanager
    def watched():
        try:
            yield
        except ZeroDivisionError:
            events.append("seen")
            raise

    @jit
    def step(x, divisor):
        x.add_(1)
        try:
            batch = next(batches)
        except StopIteration:
            batch = x * 3
        finally:
            events.append("finally")
        with watched():
            return batch * divmod(int(time.time() > 0), divisor)[0]

    x = torch.zeros(2)
    yield from ((raised(step, x, number % 4 and 1), x, events) for number in CALLS)


@split(most_traces=10)
def test_a_loop_over_a_data_loader(jit):
    model, optimizer, x, labels = classifier()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, labels), batch_size=3, shuffle=True)

    @jit
    def epoch():
        total = 0.0
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            total += loss.item()
        return total

    yield from ((epoch(), list(model.parameters())) for _ in range(4))


@split(most_traces=10)
def test_a_host_call_deep_in_a_module(jit):
    class Noisy(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x).relu() * 2 + 1
            return (hidden + random.random()).relu() * 3 - 1

    model = jit(nn.Sequential(nn.Linear(2, 2), Noisy(2, 2), nn.Linear(2, 2)).requires_grad_(False))
    yield from (model(torch.ones(2)) for _ in CALLS)


@split
def test_closures_cells_and_unbound_variables(jit):
    total = 0

    @jit
    def step(x, defines):
        nonlocal total
        scale = x * 2
        if defines:
            extra = 1
        total += len(pickle.dumps(dir(x)[:1]))
        scaled = [scale * each for each in (1, 2)]
        return scaled[1] + extra, total

    yield from (raised(step, torch.ones(2), number % 3 > 0) for number in CALLS)


@split
def test_a_variable_keeps_its_object_alive(jit):
    @jit
    def step(x):
        folder = tempfile.TemporaryDirectory()
        path = Path(folder.name)
        y = x * 2
        return y + path.exists()

    with pytest.warns(ResourceWarning):
        yield from (step(torch.ones(2)) for _ in range(4))


def test_the_host_sees_the_users_frame_and_line():
    def step(x):
        y = x + 1
        return y, look()

    def look():
        frame = sys._getframe(1)
        return frame.f_code.co_name, frame.f_lineno, sorted(frame.f_locals), traceback.extract_stack(frame)[-1].line

    jitted, expected = fastexec.jit(step), step(torch.ones(1))
    assert [jitted(torch.ones(1)) for _ in range(4)] == [expected] * 4


def test_explain_names_each_host_call_and_counts_native_calls():
    def step(x):
        y = x * 2
        time.sleep(0)
        return y + 1

    jitted = fastexec.jit(step, compile=True)
    assert [jitted(torch.ones(1)).item() for _ in range(5)] == [3] * 5
    assert calls_of(jitted) == {"native": 5, "torch.compile": 0, "lean": 0, "fallback": 0}
    assert f"{__file__}:{step.__code__.co_firstlineno + 2}: `time.sleep(0)`" in fastexec.explain(jitted)


def test_strict_refuses_a_host_call(capsys):
    with pytest.raises(fastexec.FallbackError, match="print"):
        fastexec.jit(lambda x: print(x + 1), strict=True)(torch.ones(1))
    assert not capsys.readouterr().out


def test_threads_share_a_split_function():
    lock, results = threading.Lock(), []

    @fastexec.jit
    def step(x):
        y = x * 2
        with lock:
            results.append(int(y.item()))
        return y + 1

    def work(first):
        assert [step(torch.tensor(first + n)).item() for n in range(50)] == [2 * (first + n) + 1 for n in range(50)]

    threads = [threading.Thread(target=work, args=(first,)) for first in range(0, 200, 50)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert sorted(results) == list(range(0, 400, 2))


def test_a_split_function_keeps_no_argument_and_is_freed():
    model, x = nn.Linear(2, 2), torch.ones(2)
    jitted = fastexec.jit(lambda x, model=model: model(x * random.random()))
    for _ in range(4):
        jitted(x)
    argument, weight = weakref.ref(x), weakref.ref(model.weight)
    del x
    gc.collect()
    assert argument() is None
    del jitted, model
    gc.collect()
    assert weight() is None


def test_a_split_function_can_be_pickled():
    jitted = fastexec.jit(noisy)
    jitted(torch.ones(1))
    random.seed(0)
    result = pickle.loads(pickle.dumps(jitted))(torch.ones(1))
    random.seed(0)
    assert result.equal(noisy(torch.ones(1)))


def noisy(x):
    return x * 2 + random.random()


def test_a_caught_error_sends_only_its_own_trip_to_python(jit):
    def walk(y, table, indices):
        for index in indices:
            try:
                y = (y + table[index]).tanh()
            except IndexError:
                y = -y
            random.random()
        return y

    arguments = torch.zeros(1), torch.arange(3.0), [torch.tensor([9 if at in (5, 20) else 1]) for at in range(40)]
    jitted = jit(walk)
    torch.testing.assert_close(jitted(*arguments), walk(*arguments))
    assert program_runs(jitted) >= 38 and "restarts: 2 " in fastexec.explain(jitted)


@split
def test_a_tensor_dies_when_its_variable_lets_go(jit):
    watched = []

    def watch(tensor=None):
        random.random()
        watched.append(weakref.ref(torch.Tensor if tensor is None else tensor))
        return [each() is not None for each in watched]

    @jit
    def step(x):
        h, other = x * 2, x * 3
        seen = [watch(h), watch(other)]
        h = h + 1
        seen.append(watch(h))
        del other
        h = h.sin()
        return seen, h.sum(), watch()[:3]

    for _ in range(3):
        watched.clear()
        yield step(torch.ones(3))


def test_recursion_goes_as_deep_as_in_eager():
    @fastexec.jit
    def descend(x, depth):
        return descend((x + random.random()).tanh(), depth - 1) if depth else x.cos()

    room = sys.getrecursionlimit() - len(traceback.extract_stack())
    assert descend(torch.ones(2), room - 40).shape == (2,) and program_runs(descend) >= room - 40
    with pytest.raises(RecursionError):
        descend(torch.ones(2), room)


def test_explain_tells_where_the_time_goes():
    @fastexec.jit(compile=True)
    def step(x):
        y = torch.from_numpy(np.sort(x.sin().numpy())).cos()
        return y * random.random()

    for _ in CALLS:
        step(torch.ones(3))
    times = fastexec.explain(step).partition("Time of a call")[2].partition("\n\n")[0]
    assert all(re.search(rf"{kind}.*: [\d.]+ µs", times) for kind in ("programs", "lean code", "host calls"))
    assert re.search(r"native program.*; 12 runs of [\d.]+ µs", fastexec.explain(step))


@split
def test_a_tensor_with_a_graph_is_changed_in_place_after_a_host_call(jit):
    first, second = nn.Linear(3, 3), nn.Linear(3, 1)

    @jit
    def forward(x):
        hidden = first(x)
        hidden += random.random()
        return second(hidden.relu_()).sum()

    yield from (torch.autograd.grad(forward(torch.randn(4, 3)), [first.weight, second.weight]) for _ in range(4))


def with_a_host_call(x):
    random.random()
    return x.sin().cos().tanh().exp()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return with_a_host_call(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Made:
    def __new__(cls, x):
        with_a_host_call(x)
        return object.__new__(cls)

    def __init__(self, x):
        self.value = x * 2


#: Each calls `with_a_host_call`, and has more to do after it has returned.
CALLERS = {
    "autograd Function": lambda x: Reversed.apply(x),
    "constructor": lambda x: Made(x).value,
    "reduce": lambda x: functools.reduce(lambda total, _: with_a_host_call(total), range(3), x),
    "grad": lambda x: torch.func.grad(lambda x: with_a_host_call(x).sum())(x),
    "vmap": lambda x: torch.vmap(with_a_host_call)(x),
}


@pytest.mark.parametrize("kind", CALLERS)
def test_an_exit_from_a_callback_does_not_skip_the_rest_of_its_caller(kind):
    jitted = fastexec.jit(CALLERS[kind])
    for _ in range(5):
        x = torch.randn(3, requires_grad=True)
        actual, expected = jitted(x), CALLERS[kind](x)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (actual, expected)))
        torch.testing.assert_close(actual, expected)
