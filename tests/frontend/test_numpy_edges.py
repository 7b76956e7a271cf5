"""NumPy and Python's numbers on their way into and out of a trace."""

import math
import types

import numpy as np
import pytest
import torch

import fastexec
from tests.python_harness import equals_eager
from tests.step_harness import compare, in_turn, native, raised

SPACE = types.SimpleNamespace(high=np.array([2.0, 3.0], dtype=np.float32), shape=(1, 3))
WAYS_IN = {
    "from_numpy": lambda a: torch.from_numpy(a).float(),
    "as_tensor": lambda a: torch.as_tensor(a, dtype=torch.float32),
    "tensor": lambda a: torch.tensor(a),
    "FloatTensor": lambda a: torch.FloatTensor(a),
    "Tensor": lambda a: torch.Tensor(a.reshape(1, -1)),
    "astype": lambda a: torch.from_numpy(a.astype(np.float32)[None]),
    "array": lambda a: torch.as_tensor(np.array([a, a], dtype=np.float32)),
    "arithmetic": lambda a: torch.as_tensor(np.clip((a - a.mean()) / 2, -1, a_max=SPACE.high[0])),
    "concatenate": lambda a: torch.as_tensor(np.concatenate([a, SPACE.high, np.zeros(2)])),
    "items": lambda a: torch.tensor([np.cos(a[0]), a[1], 1]),
    "unpacked": lambda a: (lambda x, y, z: torch.tensor([x * y, float(z)], dtype=torch.float32))(*a),
    "tolist": lambda a: torch.tensor(a.tolist()),
    "constants": lambda a: torch.from_numpy(a).view(int(np.prod(SPACE.shape))) * SPACE.high[0],
    "index": lambda a: torch.arange(5.0)[np.argmax(a) * np.ones(2, dtype=np.int64)],
}


@in_turn("way", WAYS_IN)
def test_arrays_in(way, compile):
    def story(jit):
        step, random = jit(lambda a: WAYS_IN[way](a) * 2), np.random.default_rng(0)
        for _ in range(3):
            yield step(random.normal(size=3))

    compare(story, compile, most_traces=1)


@native(most_traces=4)
def test_arrays_of_other_layouts(jit):
    step, table = jit(lambda a: torch.as_tensor(a) + 1), np.arange(12.0).reshape(3, 4)
    for array in (table, table[::-1], table.T, table.astype(np.int32), table + 1):
        yield raised(step, array)


@native
def test_a_constant_array_is_read_on_each_call(jit):
    high = np.ones(2)
    step = jit(lambda x: x * high[0] + torch.as_tensor(high))
    for _ in range(3):
        high += 1
        yield step(torch.ones(2))


@native(in_one_program=False)
def test_memory_is_shared_as_in_eager(jit):
    def step(a):
        before = torch.tensor(a)
        torch.from_numpy(a).add_(1)
        return before, torch.tensor(a), a[0], a * 2, torch.as_tensor(a)

    step, array = jit(step), np.zeros(2)
    for _ in range(3):
        results = step(array)
        array += 10
        yield results, array


@native(most_traces=1)
def test_arrays_out(jit):
    def step(x):
        y = x * 2
        array = y.detach().cpu().numpy()
        y.add_(1)
        return array, array.shape, y.sum().item(), x.numpy()

    step = jit(step)
    for start in range(3):
        x = torch.arange(3.0) + start
        results = step(x)
        x.zero_()
        yield results


@native(most_traces=1, in_one_program=False)
def test_numpy_after_torch(jit):
    def step(x):
        y = x * 2
        copy = y.numpy().copy()
        y.add_(1)
        action = np.clip(y.numpy(), -SPACE.high, SPACE.high).flatten()
        return copy, action, y.argmax().numpy().item(), y.numpy()[0, 1], torch.from_numpy(np.abs(action)) + 1

    step = jit(step)
    for start in range(3):
        yield step(torch.tensor([[-3.0, 0.5]]) + 2 * start)


@native
def test_numpy_of_a_tensor_that_needs_grad_raises(jit):
    step = jit(lambda x: (x * 2).numpy())
    yield raised(step, torch.ones(1, requires_grad=True)), step(torch.ones(1))


REFUSED = {
    "assignment": lambda a, x: a.__setitem__(0, a[0] + 1),
    "in place": lambda a, x: a.__iadd__(1),
    "out": lambda a, x: np.add(a, 1, a),
    "positional out": lambda a, x: a.clip(a + 1, 100, a),
    "random": lambda a, x: np.random.default_rng(0).normal(),
    "sum of items": lambda a, x: sum((x * 2).numpy().flat),
    "text": lambda a, x: str((x * 2).numpy()),
    "mask": lambda a, x: a[x.numpy() > 1].shape,
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_numpy_is_host_code(name):
    jitted, arrays = fastexec.jit(REFUSED[name]), (np.zeros(2), np.zeros(2))
    for x in (torch.ones(2), torch.arange(2.0) * 3):
        np.testing.assert_equal(jitted(arrays[0], x), REFUSED[name](arrays[1], x))
    assert "Host calls" in fastexec.explain(jitted)
    np.testing.assert_equal(*arrays)


@native(most_traces=1)
def test_a_matrix_of_tensors(jit):
    def rotate(angle, point):
        c, s = angle.cos(), angle.sin()
        return torch.tensor([[c, -s, 0], [s, c, 0.1]]) @ point, torch.tensor([angle > 0, True])

    step = jit(rotate)
    for angle in (0.3, -1.0):
        yield step(torch.tensor(angle), torch.ones(3))


@native(most_traces=4)
def test_a_list_of_floats_is_an_input(jit):
    step = jit(lambda values: torch.tensor(values) * 2)
    for values in (*([k / 3, 1e40, k] for k in range(8)), [1, 2**70], [1, "2"], [1, 2, 3], [0.5, 1, 2]):
        yield raised(step, values)


@native(most_traces=5)
def test_python_computes_with_a_list_of_floats(jit):
    def returns_of(rewards):
        total, returns = 0, []
        for reward in rewards[::-1]:
            total = reward + 0.9 * total
            returns.insert(0, total)
        return torch.tensor(returns) / sum(rewards[-3:]) + next(reversed(rewards))

    step = jit(returns_of)
    for _ in range(8):
        yield step(torch.rand(120).tolist())


@native
def test_statistics_that_read_their_own_results(jit):
    step = jit(lambda x: (torch.cov(x.T), torch.corrcoef(x.T) * 1, torch.cov(x[0], correction=0)))
    for _ in range(2):
        yield step(torch.randn(6, 2))


@pytest.mark.filterwarnings("ignore:cov.*degrees of freedom")
@equals_eager
def test_the_covariance_of_one_weighted_observation_may_write_to_it(jit):
    step = jit(lambda x, weights: (torch.cov(x, aweights=weights), x + 1))
    for count in (2, 3, 4, 1, 5, 1):
        yield step(x := torch.randn(2, count), torch.ones(count)), x, x._version


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it reads values even on fakes")
@native
def test_quantile(jit):
    step = jit(lambda x: x.quantile(0.3) * 1)
    for _ in range(2):
        yield step(torch.randn(6, 2))


def increment(table, k):
    table[k, k % 3] += 0.1 * (table[k - 1].max() - table[k, k % 3])


CHANGING = {
    "np.sin": lambda x, k: x * np.sin(k / 3),
    "np.float32": lambda x, k: x + torch.as_tensor(np.float32(k / 3)),
    "list": lambda x, k: x[0, :2] + torch.tensor([math.cos(k), k]),
    "randint": lambda x, k: x[torch.randint(0, k, (4,))],
    "normal": lambda x, k: x.clone().normal_(0, k / 3),
    "row": lambda x, k: x[k] * 2,
    "column": lambda x, k: x[..., k % 3, None].exp().sum(),
    "two indices": lambda x, k: x[-k, k % 3] + 1,
    "tensor index": lambda x, k: (x * k)[x[:, 0].argmax()] + 1,
    "item as index": lambda x, k: x[(x[:, 0] * k).argmax().item()] + 1,
    "window": lambda x, k: x[k : k + 2, 1:].sum(0),
    "assigned window": lambda x, k: x.__setitem__(slice(k - 1, k + 1), x[0] + k),
    "incremented": increment,
    "shifted": lambda x, k: x.__setitem__(k, x[k - 1]),
    "assigned row": lambda x, k: x.__setitem__(k, x[k - 1] + 1),
    "assigned number": lambda x, k: x.__setitem__((slice(1, 4), k % 3), k / 7),
    "assigned ints": lambda x, k: x.__setitem__(k, torch.arange(3)[None]),
}


@in_turn("use", CHANGING)
def test_a_changing_number_is_an_input(use, compile):
    def story(jit):
        step, x = jit(CHANGING[use]), torch.randn(12, 3)
        for k in (*range(1, 10), 12, 10):
            yield raised(step, x, k), x, x._version

    compare(story, compile, most_traces=6)


VIEWS = {
    "returned": lambda x, k: x[k],
    "written": lambda x, k: x[k].add_(1).sum(),
    "stale": lambda x, k: (lambda row: (x.mul_(2), row + 1))(x[k]),
    "of a tensor index": lambda x, k: x[torch.tensor(k)].add_(1).sum(),
    "window": lambda x, k: x[k : k + 2],
    "kept after +=": lambda x, k: (lambda row: (x.__setitem__(k, row.add_(1)), x.mul_(2), row + 1)[2])(x[k]),
    "beside its whole": lambda x, k: (lambda y: (y[k], y))(x + 1),
}


@pytest.mark.filterwarnings("ignore:fastexec runs some calls")
@in_turn("use", VIEWS)
def test_an_item_at_a_changing_place_is_a_view(use, compile):
    def story(jit):
        step, x = jit(VIEWS[use]), torch.randn(9, 3)
        for k in range(9):
            result = step(x, k)
            (result[0] if isinstance(result, tuple) else result).add_(1)
            yield result, x

    compare(story, compile, in_one_program=False)
