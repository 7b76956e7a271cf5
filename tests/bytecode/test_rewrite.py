"""A rewritten function does what the original does, wherever it is left and entered again."""

import contextlib
import inspect
import operator
import sys
import traceback
import types
import weakref

import pytest

from fastexec.bytecode.flow import flow_of
from fastexec.bytecode.rewrite import Applier, rewrite
from fastexec.bytecode.states import Exit, Moved, state_of


class Callables(list):
    pass


class ResumeEverywhere:
    """A division with a resume point before each operation, whose segment does nothing and exits where it started."""

    applier = Applier()
    before_iterating = staticmethod(lambda iterable: iterable)

    def __init__(self, function):
        self.function, self.flow, self.owned = (
            function,
            flow_of(function.__code__),
            Callables([lambda moved: moved, operator.call]),
        )
        self.callables, self.exits, self.segments_run = weakref.proxy(self.owned), {}, 0

    def exit_at(self, offset):
        return self.exits.setdefault(offset, Exit(offset))

    def segment_at(self, offset):
        def segment(*values):
            self.segments_run += 1
            return state_of(self.exit_at(offset), (), values[: self.flow.depths[offset]])

        self.owned.append(segment)
        return len(self.owned) - 1

    def host_call_at(self, offset):
        return 1

    def __call__(self, *args):
        code, names = self.function.__code__, self.flow.slot_names
        values = dict(inspect.signature(self.function).bind(*args).arguments)
        values |= {name: types.CellType(values[name]) for name in code.co_cellvars if name in values}
        values |= dict(zip(code.co_freevars, self.function.__closure__ or (), strict=True))
        first = Exit(self.flow.start, tuple(map(names.index, values)))
        state = state_of(first, values.values(), ())
        while True:
            state = rewrite(self.flow, self.function.__globals__, [first, *self.exits.values()], self)([state])
            if type(state) is not Moved:
                return state


def loops(count):
    found = []
    for i in range(count):
        if i == 1:
            continue
        while len(found) < 2 * i:
            found.append(f"{i!r:>3}|{len(found)}")
        if i > 3:
            break
    else:
        found.append("else")
    return found


def calls(count):
    options = {"reverse": count > 1}
    return sorted(*[range(count)], **options), max(*range(count + 2)), "a b c".split(" ", maxsplit=count)


def blocks(count):
    seen = []
    try:
        with contextlib.suppress(KeyError), contextlib.ExitStack() as stack:
            stack.callback(seen.append, "closed")
            seen.append({0: 1, 2: 0}[count])
            return 1 / seen[0], seen
    except ZeroDivisionError as error:
        seen.append((str(error), sys.exception() is error))
    finally:
        seen.append("finally")
    return seen


def unbound(count):
    if count:
        late = count
    if count == 2:
        del late
    return late


def closures(count):
    i = "outer"

    def bump():
        nonlocal count
        count += 1

    bump()
    return [count + i for i in range(3)], {j: [k * j for k in range(j)] for j in range(count)}, i


def introspection(count):
    squares = [each * each for each in range(count)]
    return sorted(locals()), len(squares)


class Child(dict):
    def get(self, count):
        return super().get(count, "default"), super().__len__()


def with_only_cells(items):
    return lambda: items.append(len(items)) or items[-2:]


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return type(error), place.name, place.lineno, place.colno


@pytest.mark.parametrize("function", [loops, calls, blocks, unbound, closures, introspection])
def test_results_and_errors_are_the_originals(function):
    rewritten = ResumeEverywhere(function)
    for count in (0, 1, 2, 6):
        assert outcome(rewritten, count) == outcome(function, count)
    assert rewritten.segments_run > 10


def test_super_finds_its_class_and_object():
    assert ResumeEverywhere(Child.get)(Child(a=1), "b") == ("default", 1)


def test_code_without_variables():
    assert ResumeEverywhere(with_only_cells([7]))() == [7, 1]


def test_long_jumps_and_many_variables():
    lines = [f"        v{i} = total = total + {i}.5" for i in range(270)]
    scope = {}
    exec("\n".join(["def f(total):", "    for _ in range(2):", *lines, "    return total, v0, v269"]), scope)
    division = ResumeEverywhere(scope["f"])
    first = Exit(division.flow.start, (0,), skips_segment=True)
    assert rewrite(division.flow, scope, [first], division)([state_of(first, [1], ())]) == scope["f"](1)
