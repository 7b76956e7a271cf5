"""State between calls, loops, and branches on data."""

import itertools
import re
import types

import pytest
import torch
from torch import nn

import fastexec
from tests.export.helpers import exported_like_eager, line_of


def calls(count, *shape):
    return [(torch.randn(shape),) for _ in range(count)]


class Streaming(nn.Module):
    """Keeps state in every way that a module can."""

    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 4)
        self.memory = torch.zeros(1, 4), torch.zeros(1, 4)
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("cache", torch.zeros(8, 4))
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))
        self.latest, self.previous = torch.zeros(1, 4), torch.ones(1, 4)

    def forward(self, x):
        self.memory = self.cell(x, self.memory)
        self.mean = 0.9 * self.mean + 0.1 * x[0]
        self.cache.index_copy_(0, self.position % 8, x)
        self.position += 1
        oldest, self.previous, self.latest = self.previous, self.latest, x
        self.for_debugging = x * 2
        return self.memory[0] + self.mean, self.cache.sum(0), oldest


def test_state_is_kept_and_reset(tmp_path):
    model, inputs = Streaming(), calls(12, 1, 4)
    program = exported_like_eager(model, inputs[:1], inputs[1:])
    assert model.position == 0 and not model.memory[0].any() and not hasattr(model, "for_debugging")
    program.save(tmp_path / "file")
    program.reset()
    first = model(*inputs[0])
    torch.testing.assert_close([program(*inputs[0]), fastexec.load(tmp_path / "file")(*inputs[0])], [first, first])


def test_state_in_a_closure():
    total = torch.zeros(2)

    def accumulate(x):
        nonlocal total
        total = total + x
        return total

    program = fastexec.export(accumulate, [(torch.ones(2),)])
    assert [program(torch.ones(2)).tolist() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]


class Plain:
    pass


class Slotted:
    __slots__ = ("total",)


def in_attribute(holder, x):
    holder.total = holder.total + x
    return holder.total


def in_item(holder, x):
    holder[-1] = holder[len(holder) - 1 if isinstance(holder, list) else -1] + x
    return holder[-1]


def read_by_iteration(holder, x):
    holder[-1] = sum(holder.values() if isinstance(holder, dict) else holder[:]) + x
    return holder[-1]


@pytest.mark.parametrize(
    ("make", "step"),
    [
        *((make, in_attribute) for make in (Plain, Slotted, types.SimpleNamespace, lambda: types.ModuleType("name"))),
        *itertools.product((lambda: [torch.zeros(1)], lambda: {-1: torch.zeros(1)}), (in_item, read_by_iteration)),
    ],
)
def test_state_in_any_object(make, step):
    holder = make()
    if step is in_attribute:
        holder.total = torch.zeros(1)
    program = fastexec.export(lambda x: step(holder, x), [(torch.ones(1),)])
    assert [program(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("read", [sum, max, lambda items: torch.tensor(items), lambda items: items[:1][0]])
def test_a_number_that_is_read_with_its_whole_list_is_no_state(read):
    numbers = [0.5]

    def step(x):
        result = x * read(numbers)
        numbers[0] = 2.0
        return result

    with pytest.raises(fastexec.ExportError, match="keep state in tensors"):
        fastexec.export(step, [(torch.ones(1),)])


def test_a_tensor_that_the_function_makes_is_no_state():
    def fn(x):
        literal, folded = torch.tensor([1.0, 2.0]), torch.ones(2) * 3
        return literal.add_(x) + folded.mul_(x)

    exported_like_eager(fn, calls(1, 2), calls(3, 2))


def test_a_weight_that_one_branch_writes_is_not_folded_in_another():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.seen = torch.ones(3), torch.zeros(())

        def forward(self, x):
            self.seen += 1  # before the branch, so that a wrong turn must take it back
            if x.sum() > 0:
                self.gain.mul_(1.1)
            return x * self.gain.log() + self.seen

    inputs = calls(20, 3)
    exported_like_eager(Model(), inputs[:1], inputs[1:])


class Holder(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.count, self.lazy, self.log = step, 0, None, []
        self.cache = self.start = torch.zeros(1, 2)
        self.past, self.whole = torch.zeros(1, 2), torch.zeros(4)
        self.part = self.whole[:2]

    def forward(self, x):
        return self.step(self, x)


def counts(self, x):
    self.count += 1
    return x * self.count


def starts_lazily(self, x):
    self.lazy = x if self.lazy is None else self.lazy + x
    return self.lazy


def starts_unset(self, x):
    self.unset = getattr(self, "unset", 0) + x
    return self.unset


def grows(self, x):
    self.past = torch.cat([self.past, x])
    return self.past.sum()


def appends(self, x):
    self.log.append(x)
    return x


def has_two_names(self, x):
    self.cache = self.cache + self.start + x
    return self.cache


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (counts, "count is a int"),
        (starts_lazily, "lazy is None"),
        (starts_unset, "unset is not set yet"),
        (grows, r"replaces past, which is torch.float32 of shape \(1, 2\), by .*\(2, 2\)"),
        (appends, r"append\(\) on .*log"),
        (has_two_names, "also reads by another name"),
    ],
)
def test_state_that_a_program_cannot_keep_is_refused(step, cause):
    with pytest.raises(fastexec.ExportError, match=f"at {re.escape(line_of(step, 'self.'))}, because .*{cause}"):
        fastexec.export(Holder(step), [(torch.ones(1, 2),)])


def test_state_that_shares_memory_is_refused():
    def through_a_view(self, x):
        self.part.add_(x[0])
        return self.whole * 2

    def through_an_assignment(self, x):
        self.past.add_(x)
        before = self.cache + 0
        self.cache = self.past
        return before

    for step in (through_a_view, through_an_assignment):
        with pytest.raises(fastexec.ExportError, match=r"shares? (its )?memory"):
            fastexec.export(Holder(step), [(torch.ones(1, 2),)])


def test_a_loop_is_unrolled():
    def simulate(y):
        for step in range(300):
            y = y + 0.01 * (step / 300 - y.sin())
        return y

    exported_like_eager(simulate, calls(1, 4), calls(2, 4))


def test_both_sides_of_each_branch():
    def fn(x):
        if x[0] > 0:
            return x[1:] * 2, x.sum().item() > 1
        for _ in range(2):
            if x.max() > 0.5:
                x = x - 1
        return x, False

    exported_like_eager(fn, calls(1, 3) + calls(1, 5), calls(60, 4))


def test_a_side_that_raises():
    def fn(x):
        if (x < 0).any():
            raise ValueError("negative input")
        return torch.distributions.Normal(x, x).log_prob(x.sqrt())

    program = exported_like_eager(fn, [(torch.rand(3) + 1,)])
    with pytest.raises(ValueError, match=r"the function raises at test_state.py:\d+ ValueError: negative input"):
        program(-torch.ones(3))
    with pytest.raises(ValueError, match="the function raises"):
        program(torch.zeros(3))


def until_small(x):
    while x.sum() > 0.1:
        x = x / 2
    return x


def by_value(x):
    return [x, -x, x * 2][x.argmax().item()]


def after_a_draw(x):
    return x if torch.rand(()) > 0.5 else -x


def host_call_on_the_other_side(x):
    if x.sum() > 0:
        return x
    return x + len(open(__file__).name)


@pytest.mark.parametrize(
    ("fn", "line", "cause"),
    [
        (until_small, "while", "more than 32 paths"),
        (by_value, "argmax", "very value of an integer"),
        (after_a_draw, "rand", "after a random draw"),
        (host_call_on_the_other_side, "open", "open"),
    ],
)
def test_branches_that_are_refused(fn, line, cause):
    with pytest.raises(fastexec.ExportError, match=f"at {re.escape(line_of(fn, line))}, because .*{cause}"):
        fastexec.export(fn, [(torch.ones(2),)])
