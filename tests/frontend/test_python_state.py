"""What a call reads is guarded, and what it writes happens once, as in eager."""

import contextvars
import copy
import functools
import math
import types
import warnings
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from datetime import date

import pytest
import torch

import fastexec
from tests.python_harness import FEW, MANY, equals_eager, outcome, traced, untraceable

X = torch.arange(4.0)
Pair = namedtuple("Pair", "first second")


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@traced
def test_arithmetic_on_a_varying_number(jit):
    @functools.partial(jit, **FEW)
    def f(x, n):
        return x * n**0.5 + 0.9**n + math.sin(n) * max(n / 4, 0.1) + round(n / 3), n & 1, -n, n // 2, n > 0

    yield [f(X, n) for n in MANY]


@traced
def test_special_values_of_a_varying_number(jit):
    f = jit(lambda x, n: (1 / (x * n), n * 1, n if n else "zero", n in (1, 2.5), type(n), x.long() * n))
    yield [f(X + 1, n) for n in (0.5, 1.5, 2.5, 3.5, 4.5, -0.0, 0.0, math.nan, math.inf, 1, True, 2**40, 1.0)]


@traced
def test_varying_numbers_inside_containers(jit):
    def f(x, state, pair, listed, options):
        (position, time), (first, _) = state, listed
        return position + x * time + pair.second + first + torch.add(x, x, **options), time + 1

    f = jit(f, **FEW)
    yield [f(X, (X, n / 2), Pair(0, n), [n, 0], {"alpha": n}) for n in MANY]


@traced
def test_varying_sizes_and_keys(jit):
    table = {(n % 3, "a"): n for n in range(3)}
    f = jit(lambda x, n: (x.new_full((n,), fill_value=2.0).shape, x[n % 4] * table[n % 3, "a"], {n: 1}, [0] * n))
    yield [f(X, n) for n in MANY]


@equals_eager
def test_errors_of_a_varying_number(jit):
    f = jit(lambda x, n: x[n] / math.sqrt(n + 1) + 1 / (n - 2))
    yield [outcome(f, torch.arange(9.0), n) for n in (3, 4, 5, 6, 7, 8, 2, -3, 9, 1)]


@traced
def test_counter_and_growing_history(jit):
    box = Box(time=0.0, history=[], window=deque(maxlen=2))

    def f(x):
        for _ in range(30):
            box.time += 0.1
        previous = box.history[-1] if box.history else x
        box.history.append(previous + box.time)
        box.window.append(x)
        return box.history[-1] / len(box.history)

    f = jit(f, **FEW)
    yield [f(X) for _ in MANY], box


@traced
def test_reads_after_writes_to_sequences(jit):
    @jit
    def f(items, window):
        items.append(7)
        window.appendleft(items[-2])
        window.append(len(items))
        return items[0], items[-1], window[0], window[-2], len(window), list(items)

    for items, window in (([1], deque()), ([1], deque([2, 3], 2)), ([1, 2], deque([2, 3])), ([3, 2], deque([4, 3]))):
        yield f(items, window), items, window


@traced
def test_sets_sorting_and_default_dicts(jit):
    seen, order, counts = set(), [1, 3], defaultdict(int)

    @jit
    def f(key):
        seen.update([key, 0])
        extra = {9}
        seen.__ior__(extra)
        extra.add(10)
        order.append(key)
        order.sort(reverse=True)
        counts[key] += 1
        return len(seen), order[1]

    yield [(f(key), sorted(seen), list(order), dict(counts)) for key in (2, 2, 5)]


@traced
def test_in_place_operator_comes_before_a_subclass(jit):
    def f(table):
        table |= OrderedDict(b=2)

    yield jit(f)(table := {"a": 1}), table


@traced
def test_objects_that_become_one(jit):
    @jit
    def f(a, b):
        vars(a)["n"] = 5
        return b.n

    yield f(Box(n=1), Box(n=1)), f(box := Box(n=1), box), f(Box(n=1), Box(n=1))
    g = jit(lambda table: len(set(table.values())) + 10 * len({*iter(table.values())}))
    yield g({1: Box(), 2: Box()}), g({1: box, 2: box})
    h = jit(lambda a, b: a.append(1) or len(b))
    yield h([], []), h(items := [], items), items


@traced
def test_identity_of_equal_values(jit):
    f = jit(lambda a, b: a is b)
    pair, text = (X, 1), "ab" * 20
    yield f(pair, pair), f(pair, (X, 1)), f(text, text), f(text, "".join(text)), f(1, True)
    yield jit(lambda a: a)(pair) is pair
    g = jit(lambda a, items: a in items)
    yield g(math.nan, [math.nan]), g(math.nan, [float("nan")])


@traced
def test_nested_containers_behind_iterators(jit):
    rows = [[2], [1]]
    f = jit(lambda: (sorted(iter(rows))[0][0], max(zip(rows, "ab", strict=True))[1], list(map(sum, rows))))
    yield f()
    rows[1][0] = 3
    yield f()


@equals_eager
def test_state_that_only_c_code_sees(jit):
    box = Box(n=1)
    proxy, copy_of = weakref.proxy(box), copy.copy
    functions = [
        lambda: "{0.n}".format(box),  # noqa: UP030, UP032
        lambda: getattr(proxy, "n", None),
        lambda: types.SimpleNamespace(n=1) == spaces[0],
        lambda: days.index(min(days)),
        lambda: copy_of(box).n,
    ]
    jitted = list(map(jit, functions))
    for box.n in (1, 2):
        spaces, days = [types.SimpleNamespace(n=box.n)], [date(2000, box.n, 2), date(2000, 2, 1)]
        yield [each() for each in jitted]


@traced
def test_copies(jit):
    box = Box(n=1, items=[1])

    @jit
    def f():
        shallow, deep = copy.copy(box), copy.deepcopy(Box(items=[box.n]))
        shallow.n += 1
        return shallow, deep, shallow.items is box.items

    for box.n in (1, 2):
        yield f(), box


@traced
def test_attributes_behind_descriptors_and_methods(jit):
    class Subproperty(property):
        pass

    class Model:
        n = 1
        doubled = Subproperty(lambda self: self.n * 2)

        @functools.cached_property
        def first(self):
            return X * self.n

        def method(self):
            return n

    model, reference = Model(), weakref.ref(Model)
    f = jit(
        lambda: (model.doubled, model.first, model.method.tag, Model.method.__closure__[0].cell_contents, reference().n)
    )
    for n in (1, 2, 3):
        Model.n = Model.method.tag = n
        yield f()


@traced
def test_dict_whose_attributes_are_its_items(jit):
    class Record(dict):
        __getattr__, __setattr__ = dict.get, dict.__setitem__

    @jit
    def f(record):
        record.twice = record.once * 2
        return Record(value=record.twice)

    for once in (1, 2, X):
        yield f(record := Record(once=once)), record


@traced
def test_counter_on_a_class(jit):
    class Counted:
        calls = 0

    def f(x):
        Counted.calls += 1
        return x * Counted().calls

    f = jit(f, **FEW)
    yield [f(X) for _ in MANY], Counted.calls


@traced
def test_instance_check_of_a_metaclass(jit):
    class Meta(type):
        def __instancecheck__(cls, value):
            return value.n > 1

    large = Meta("Large", (), {})
    f = jit(lambda box: isinstance(box, large))
    yield f(Box(n=1)), f(Box(n=2))


@equals_eager
def test_key_with_its_own_hash(jit):
    class Key(Box):
        def __hash__(self):
            return 0

        def __eq__(self, other):
            return self.n == other.n

    f = jit(lambda a, b: len({a, b}))
    yield f(Key(n=1), Key(n=1)), f(Key(n=1), Key(n=2))


@untraceable
def test_finalizer(jit):
    log = []

    class Temporary:
        def __del__(self):
            log.append("gone")

    f = jit(lambda: Temporary() and None)
    yield f(), f(), log


@traced
def test_context_variable_that_is_reset(jit):
    variable = contextvars.ContextVar("scale", default=1)

    @jit
    def f(x):
        token = variable.set(variable.get() + 1)
        try:
            return x * variable.get()
        finally:
            variable.reset(token)

    yield f(X), variable.get()
    variable.set(5)
    yield f(X), variable.get()


@traced
def test_context_variable_that_stays_set(jit):
    variable = contextvars.ContextVar("scale", default=1)
    f = jit(lambda: variable.set(variable.get() + 1) and None)
    yield f(), f(), variable.get()


@untraceable
def test_aborted_trace_leaves_nothing_behind(jit):
    class Slotted:
        __slots__ = ("value",)
        calls = 0

    box, slotted, total = Box(items=[1], table=OrderedDict(a=1, b=2), old=0), Slotted(), 0

    @jit
    def f(x):
        nonlocal total
        total, slotted.value = total + x, x * 2
        Slotted.calls += 1
        box.items.insert(0, x + 1)
        box.table.move_to_end("a")
        box.table[len(box.table)] = vars(box).pop("old", x * 3)
        return repr(x)

    for _ in range(2):
        yield f(X), box, slotted.value, total, Slotted.calls


@traced
def test_lambdas_and_methods(jit):
    class Model(Box):
        @jit
        def scale(self, x, activation):
            self.calls += 1
            return activation(x) * self.factor

    def wrapped(n):
        return functools.wraps(abs)(lambda x: x + n)

    for n in MANY:
        model = Model(calls=n, factor=n / 2)
        yield model.scale(X, lambda x, n=n % 2: x + n), model.scale(X, torch.nn.Tanh()), model
    f = jit(lambda x, function: function(x), **FEW)
    yield [f(X, wrapped(n)) for n in MANY]


@traced
def test_warning_names_the_line_that_warns(jit):
    f = jit(lambda: warnings.warn("careful", stacklevel=1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f(), f()
    yield [(each.category, each.filename, each.lineno) for each in caught if str(each.message) == "careful"]


def returns_a_function(x):
    y = x + 1
    return lambda: y  # here


def stores_a_function(x, box=Box()):  # noqa: B008
    box.later = lambda: x  # here
    return x


def fails_in_a_callee(x):
    y = x + 1
    return torch.random.initial_seed(), y  # here


def creates_a_class(x):
    y = x + 1
    return y, namedtuple("Made", "a")(1).a  # here


@pytest.mark.parametrize("function", [returns_a_function, stores_a_function, fails_in_a_callee, creates_a_class])
def test_strict_names_the_users_line(function):
    with pytest.raises(fastexec.FallbackError, match="# here"):
        fastexec.jit(function, strict=True)(X)
