"""A trace writes to copies, which its own reads see and no other thread does."""

import collections
import threading
from types import SimpleNamespace
from unittest import mock

import torch

import fastexec
from fastexec.graph.observer import Observer
from tests.python_harness import traced, untraceable

CALLS = range(3)


class Slotted:
    __slots__ = ("value",)
    shared = 0


def test_another_thread_sees_no_write_of_a_trace_and_loses_none():
    state, slotted, queue, members, total = SimpleNamespace(loss=None), Slotted(), [1, 2], {1}, 0
    slotted.value, seen = 0, []

    def step(x):
        nonlocal total
        state.loss = slotted.value = Slotted.shared = total = x * 2
        queue.insert(0, x)
        members.add(2)
        return x.sin()

    def other():
        seen.append((state.loss, slotted.value, Slotted.shared, total, queue[0], 2 in members))
        state.note = "kept"

    def dispatch(self, op, *rest, **options):
        if op is torch.ops.aten.sin.default:
            (thread := threading.Thread(target=other)).start()
            thread.join()
        return observe(self, op, *rest, **options)

    observe = Observer.__torch_dispatch__
    with mock.patch.object(Observer, "__torch_dispatch__", dispatch), mock.patch.object(Slotted, "shared", 0):
        fastexec.jit(step, strict=True)(torch.ones(1))
        assert state.loss == slotted.value == Slotted.shared == total == 2
    assert seen == [(None, 0, 0, 0, 1, False)] and state.note == "kept" and len(queue) == 3


@traced
def test_every_way_of_reading_sees_the_writes(jit):
    history, table, members = [torch.ones(2)], collections.OrderedDict(a=1), {1}
    pair, layer = collections.namedtuple("Pair", "first second"), torch.nn.Identity()

    @jit
    def step(x):
        view = table.items()
        history.append(x)
        table["b"] = 2
        members.add(2)
        layer._forward_pre_hooks[0] = lambda module, args: args[0] + 1
        found = [torch.stack(history), len(history), list(view), sorted(members), 2 in members, {**table}, layer(x)]
        found += [repr([table]), [table] == [{"a": 1, "b": 2}], list(reversed(history)), ",".join(table), history * 2]
        found += [pair(history, 1).first is history, members | {3}, max(table.values()), [*enumerate(table)]]
        del table["b"], layer._forward_pre_hooks[0]
        history.pop()
        return found

    yield from ((step(torch.rand(2)), history, table) for _ in CALLS)


@untraceable
def test_built_in_code_that_would_miss_a_write(jit):
    first, second = [1], [2]

    @jit
    def step(x):
        first[0] += 2
        return x + max([first, second])[0]

    yield from (step(torch.ones(1)) for _ in CALLS)


def test_writes_that_cancel_out_are_not_replayed():
    stack, state = [], SimpleNamespace(busy=False)

    def step(x):
        stack.append(SimpleNamespace(value=x.cos()))
        state.busy = x.tan()
        state.busy = False
        return stack.pop().value + 1

    jitted = fastexec.jit(step, strict=True)
    assert jitted(torch.zeros(1)) == 2 and stack == [] and state.busy is False
    epilogue = fastexec.explain(jitted, source=True).partition("after the computation")[2].partition("program")[0]
    assert "append" not in epilogue and epilogue.count("setitem") == 1
