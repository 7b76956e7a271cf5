"""Ordinary Python gives the same answers traced as it does in CPython."""

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import logging
import math
import operator
import re
import sys
import typing

import pytest
import torch

from tests.python_harness import compare, equals_eager, outcome, traced, untraceable

X = torch.arange(4.0)


class Mode(enum.Enum):
    ADD, SCALE = 1, 2


class Access(enum.IntFlag):
    READ, WRITE = 1, 2


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: object
    y: int = 2


@dataclasses.dataclass
class State:
    value: object
    notes: list = dataclasses.field(default_factory=list)

    def __rmul__(self, other):
        return State(other * self.value)

    def __radd__(self, other):
        return [*other, self.value]


class Output(typing.NamedTuple):
    value: object
    size: int = 0


class Base:
    def __init__(self, n):
        self.n = n

    @classmethod
    def make(cls, n):
        return cls(n)

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        if index >= self.n:
            raise IndexError(index)
        return index


class Derived(Base):
    def __init__(self, n):
        super().__init__(n + 1)


@functools.singledispatch
def describe(value):
    return "other"


describe.register(int, lambda value: "int")


@functools.cache
def table(n):
    return torch.arange(n)


@contextlib.contextmanager
def noting(log):
    log.append("enter")
    try:
        yield log
    finally:
        log.append("exit")


def matches(x, n):
    found = []
    for value in (Point(x, n), {"a": n, "b": 1}, [n, 2, 3], Mode(n), n, "text", Output(x), x):
        match value:
            case Point(_, y=1) | Output(size=1):
                found.append("one")
            case {"a": a, **rest}:
                found.append((a, rest))
            case [first, *rest]:
                found.append((first, rest))
            case Mode.ADD | int(2) | str():
                found.append("simple")
            case torch.Tensor(ndim=rank):
                found.append(rank)
    return found


def exceptions(x, n):
    log = []
    try:
        try:
            with noting(log), contextlib.nullcontext(), contextlib.ExitStack() as stack:
                stack.callback(log.append, "callback")
            log.append({1: "one"}[n])
        except KeyError as error:
            log.append(error.args)
            raise ValueError("again") from error
        else:
            log.append("else")
        finally:
            log.append("finally")
    except ValueError as error:
        log.append((str(error), type(error.__cause__), sys.exc_info()[0]))
    with contextlib.suppress(ZeroDivisionError):
        log.append(1 / (n - 1))
    return log


def generators(x, n):
    def inner():
        received = yield x
        yield from (x * k for k in range(n + (received or 0)))

    running = inner()
    first, *middle, last = *inner(), x
    return next(running), running.send(1), first, middle, last


def closures(x, n):
    total = 0

    def add(k, *, scale=n):
        nonlocal total
        total += k * scale

    late = [lambda: k for k in range(3)]  # noqa: B023
    return [add(k) or total for k in range(3)], [each() for each in late], [y for k in range(n) if (y := k * 2)]


def slices(x, n):
    items, y = list(range(6)), x.clone()
    items[1:n], y[1:3] = "ab", n
    del items[::2]
    y[0] += 1
    return items, y, y[..., None][:n], +n, ~n, 0 < n < 2, items[::-1]


CASES = {
    **{each.__name__: each for each in (matches, exceptions, generators, closures, slices)},
    "enums": lambda x, n: (Mode(n), Mode(n).name, Mode["ADD"].value, list(Mode), Access(n) | Access.READ, {Mode(n): 1}),
    "dataclasses": lambda x, n: (State(x), dataclasses.replace(Point(1), y=n).y, Point(n) == Point(1), repr(State(n))),
    "fields": lambda x, n: ([each.name for each in dataclasses.fields(State)], dataclasses.asdict(State(n))),
    "named_tuples": lambda x, n: (Output(x)._replace(size=n), Output(x, n)._asdict(), Output._make([x, n])),
    "classes": lambda x, n: (list(Derived.make(n)), 2 in Derived(n), bool(Base(n - 1)), list(reversed(Base(n)))),
    "reflected": lambda x, n: (x * State(n), [1] + State(n), x == State(n), x != None),  # noqa: E711, RUF005
    "text": lambda x, n: (f"{n:03d} {x.shape!r} {x.dtype} {n / 3:.{n}f}", "%s" % n, ",".join(map(str, x.shape))),  # noqa: UP031
    "patterns": lambda x, n: (re.match(r"a(\d)", f"a{n}").group(1), re.sub("a", "b", "aa" * n)),
    "itertools": lambda x, n: (
        list(itertools.chain.from_iterable([[x], [n]])),
        list(itertools.accumulate([x] * n, operator.add)),
        [(key, list(group)) for key, group in itertools.groupby(range(4), lambda k: k // n)],
        list(itertools.product(range(n), repeat=2)),
        list(itertools.islice(itertools.cycle([x, n]), 3)),
        list(itertools.pairwise(itertools.repeat(x, 3))),
        list(itertools.zip_longest([x], range(n))),
    ),
    "functools": lambda x, n: (functools.reduce(torch.add, [x] * n), describe(n), describe(x), table(n) * 2),
    "not_iterated": lambda x, n: (functools.reduce(torch.mul, [n, x], x), max(Base(1), Base(n), key=len), sum([x], x)),
    "builtins": lambda x, n: (
        sorted({"b": n, "a": 2}.items(), key=operator.itemgetter(1)),
        (sum(x * k for k in range(n)), any(k > 1 for k in range(n + 1)), math.prod(x.shape), divmod(7, n)),
        (dict(zip("ab", (x, n), strict=True)), dict.fromkeys("ab", n) | {"c": x}, {n, 1} - {2}, max([n, 1.5])),
    ),
    "collections": lambda x, n: (collections.Counter("ab" * n).most_common(1), collections.ChainMap({1: n})[1]),
    "logging": lambda x, n: (logging.getLogger(__name__).debug("got %s", x), x + n),
    "typing": lambda x, n: (typing.cast(list[int], n), isinstance(n, int | None), isinstance([], typing.Sequence)),
}


@pytest.mark.parametrize("name", CASES)
def test_is_traced(name):
    def story(jit):
        jitted = jit(CASES[name])
        yield [jitted(X + n, n) for n in (1, 2, 1)]

    compare(story, strict=True)


@untraceable
def test_exception_passes_through_a_generator(jit):
    @jit
    def f(log):
        with contextlib.suppress(KeyError), noting(log):
            raise KeyError

    yield f(log := []), f(log), log


@untraceable
def test_abandoned_generator_runs_its_cleanup(jit):
    def numbers(log):
        try:
            yield from range(3)
        finally:
            log.append("closed")

    f = jit(lambda log: next(numbers(log)))
    yield f(log := []), f(log), log


@equals_eager
def test_exit_keeps_the_writes_before_it(jit):
    @jit
    def f(log):
        log.append(1)
        raise SystemExit

    yield outcome(f, log := []), log


@traced
def test_context_managers_swallow_errors_that_depend_on_data(jit):
    @contextlib.contextmanager
    def forgiving():
        try:  # noqa: SIM105
            yield
        except IndexError:
            pass

    for manager in (forgiving, functools.partial(contextlib.suppress, IndexError)):

        @jit
        def f(x, index, manager=manager):
            with manager():
                x = x[index]
            return x

        yield f(X, torch.tensor([1])), f(X, torch.tensor([9]))


@equals_eager
def test_deep_recursion_is_not_caught_as_an_error(jit):
    def depth(n):
        return n and depth(n - 1) + 1

    @jit
    def f():
        try:
            return depth(300)
        except Exception:
            return None

    yield f()


@equals_eager
def test_stop_iteration_inside_a_generator(jit):
    yield outcome(jit(lambda: list(next(iter(())) for _ in range(2))))  # noqa: C400
