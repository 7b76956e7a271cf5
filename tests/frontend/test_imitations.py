"""What the tracer runs in place of Python's and torch's functions must do as they do, for subclasses too."""

import collections
import contextvars
import copy
import functools
import sys
import types
import typing
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import fastexec
from tests.python_harness import equals_eager, outcome, traced

X = torch.arange(3.0)


@traced
def test_a_partial_calls_what_it_stores(jit):
    class Slotted(functools.partial):
        __slots__ = ("func",)

        def __init__(self, func):
            self.func = func

    class Disguised(functools.partial):
        args = ()
        keywords = property(lambda self: {"scale": 100})

    def total(*terms, scale=1):
        return sum(terms) * scale

    jitted = jit(lambda bound: bound(X))
    yield jitted(Slotted(functools.partial(total, 10)))
    yield from (jitted(Disguised(total, offset, scale=2)) for offset in (1, 2))


@typing.runtime_checkable
class Scaled(typing.Protocol):
    scale: float


@typing.runtime_checkable
class Resettable(typing.Protocol):
    def reset(self): ...


@traced
def test_a_protocol_follows_the_members_of_each_object(jit):
    class Lazy:
        def __getattr__(self, name):
            return 1

    class Declared(Resettable):
        pass

    space = types.SimpleNamespace
    jitted = jit(
        lambda each: (isinstance(each, Scaled), isinstance(each, Resettable | int), isinstance(each, Declared))
    )
    objects = space(), space(scale=2), space(reset=abs), space(reset=None), space(scale=None), Lazy(), Declared(), X, 1
    yield from map(jitted, objects * 2)


@traced
def test_a_protocol_sees_what_the_call_has_written(jit):
    def fn(config):
        before = isinstance(config, Scaled)
        config.scale = 2
        return before, isinstance(config, Scaled)

    jitted, config = jit(fn), types.SimpleNamespace()
    yield from (jitted(config), jitted(config))


@traced
def test_isinstance_asks_metaclasses_and_claimed_classes(jit):
    class Proxy:
        def __init__(self, claimed):
            self.claimed = claimed

        __class__ = property(lambda self: self.claimed)

    jitted = jit(lambda each: (isinstance(each, dict), isinstance(each, typing.Sequence), each.__class__))
    yield from (jitted(Proxy(claimed)) for claimed in (dict, list, int))
    jitted = jit(lambda x: [(isinstance(each, torch.FloatTensor), isinstance(each, nn.Buffer)) for each in (x, x * 2)])
    yield from map(jitted, (X, X.double(), nn.Buffer(X), nn.Parameter(X)))


@traced
def test_callable_follows_the_class(jit):
    class Config:
        pass

    jitted, config = jit(lambda each: callable(each)), Config()
    yield jitted(config), jitted(X), jitted(len), jitted(Config)
    Config.__call__ = lambda self: 1
    yield jitted(config)


@traced
def test_a_module_runs_its_own_call_path(jit):
    class Doubled(nn.Tanh):
        def _call_impl(self, *args):
            return super()._call_impl(*args) * 2

    jitted, layer = jit(lambda module: module(X)), nn.Tanh()
    yield jitted(Doubled()), jitted(layer)
    layer._call_impl = torch.neg
    yield jitted(layer)


@traced
def test_a_table_of_members_runs_its_own_methods(jit):
    class Doubling(dict):
        def __getitem__(self, name):
            return super().__getitem__(name) * 2

    module = nn.Module()
    vars(module)["_buffers"] = Doubling(offset=X)
    yield jit(lambda: module.offset + 1)()


@traced
def test_a_dict_of_attributes_is_an_alias_of_its_object(jit):
    def through_object(config, options):
        config.scale = 5
        return X * options["scale"]

    def through_dict(config, options):
        options["scale"] = 7
        return X * config.scale

    for jitted in map(jit, (through_object, through_dict)):
        config = types.SimpleNamespace(scale=1)
        yield jitted(types.SimpleNamespace(scale=1), {"scale": 1}), jitted(config, vars(config))


@traced
def test_two_objects_may_share_their_attributes(jit):
    class Plain:
        def __init__(self):
            self.scale = 1

    def fn(first, second):
        first.scale = 3
        return X * second.scale

    jitted, first, second = jit(fn), Plain(), Plain()
    second.__dict__ = first.__dict__
    yield jitted(Plain(), Plain()), jitted(first, second)


@equals_eager
def test_exceptions_are_linked_as_in_python(jit):
    def links(explicit):
        try:
            try:
                {}["key"]
            except KeyError as error:
                if explicit:
                    raise ValueError from error
                int("text")
        except ValueError as error:
            return type(error.__context__), type(error.__cause__), error.__traceback__.tb_lineno

    yield from map(jit(links), (False, True))


@traced
def test_the_cause_of_an_exception_is_kept(jit):
    def cause(given):
        try:
            raise ValueError from (given and given())
        except ValueError as error:
            return type(error.__cause__), error.__suppress_context__

    yield from map(jit(cause), (KeyError, None))


@equals_eager
def test_the_callers_exception_shows_inside(jit):
    jitted = jit(lambda: sys.exc_info()[0])
    yield jitted()
    try:
        raise KeyError
    except KeyError:
        yield jitted()


@equals_eager
def test_text_comes_from_the_method_that_python_uses(jit):
    class Name(str):
        def __repr__(self):
            return "repr"

    class Loud(str):
        def __str__(self):
            return "str"

    class Plain:
        def __repr__(self):
            return "plain"

    for convert in (str, repr, format, lambda each: format(each, ">8"), lambda each: f"{each:>6}"):
        jitted = jit(lambda each, convert=convert: convert(each))
        yield [outcome(jitted, each) for each in (Name("name"), Loud("loud"), Plain())]


@equals_eager
def test_special_methods_are_checked_as_in_python(jit):
    class Odd:
        __iter__ = __reversed__ = __contains__ = None

        def __init__(self, answer):
            self.answer = answer

        def __getitem__(self, at):
            return (1, 2)[at]

        def __len__(self):
            return self.answer

        def __radd__(self, other):
            return 1

    class Truthy(Odd):
        def __bool__(self):
            return self.answer

    uses = (len, bool, lambda a: [*a], lambda a: [*reversed(a)], lambda a: 1 in a, lambda a: a + a, lambda a: vars(1))
    for use in uses:
        jitted = jit(lambda each, use=use: use(each))
        yield [outcome(jitted, cls(answer)) for cls in (Odd, Truthy) for answer in (2, True, -1, 1.5)]


@traced
def test_a_subclass_compares_first(jit):
    class Base:
        def __lt__(self, other):
            return "lt"

        def __gt__(self, other):
            return "gt"

    class Derived(Base):
        pass

    yield jit(lambda a, b: a < b)(Base(), Derived())


@traced
def test_descriptors_of_other_kinds(jit):
    class Kept(functools.cached_property):
        def __set__(self, instance, value):
            vars(instance)[self.attrname] = value

    class Renamed(property):
        fget = None

        def __delete__(self, instance):
            instance.deleted = True

    class SetOnly:
        def __set__(self, instance, value):
            vars(instance)["tagged"] = value * 2

    class Owner:
        kept, renamed, tagged = Kept(lambda self: 1), Renamed(lambda self: 2), SetOnly()
        __getattr__ = staticmethod(lambda name: name)

        def __class_getitem__(cls, key):
            return key * cls.factor

    def fn(owner):
        owner.kept, owner.tagged = 5, 4
        del owner.renamed
        return owner.kept, owner.renamed, owner.tagged, owner.deleted, owner.other, Owner[2]

    jitted = jit(fn)
    for Owner.factor in (2, 3):
        yield jitted(Owner())


@equals_eager
def test_a_copy_keeps_the_slots_of_a_base(jit):
    class Base:
        __slots__ = ("scale",)

    class Derived(Base):
        __slots__ = ()

    config = Derived()
    config.scale = 2
    yield jit(lambda: getattr(copy.copy(config), "scale", None))()


@equals_eager
def test_a_token_resets_its_own_variable_once(jit):
    first, second = contextvars.ContextVar("first"), contextvars.ContextVar("second")

    def crossed():
        tokens = first.set(1), second.set(2)
        first.reset(tokens[1])
        second.reset(tokens[0])

    yield contextvars.copy_context().run(outcome, jit(crossed))


@traced
def test_a_counter_adds_to_what_it_holds(jit):
    def fn(counter):
        counter.update("aab")
        return counter["a"], counter["b"]

    yield jit(fn)(collections.Counter(a=X))


@equals_eager
def test_a_warning_keeps_its_class_and_text(jit):
    class Detailed(UserWarning):
        def __init__(self, name, count):
            super().__init__(f"{name}: {count}")

    for make in (lambda: Detailed("steps", 3), lambda: FutureWarning("soon"), lambda: KeyError("key")):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            jit(lambda make=make: warnings.warn(make(), stacklevel=1))()
        yield [(each.category.__name__, str(each.message)) for each in caught if "fast path" not in str(each.message)]


@equals_eager
def test_an_object_may_take_over_torchs_functions(jit):
    class Duck:
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function.__name__

    yield jit(lambda each: torch.overrides.has_torch_function((each,)))(Duck())
    yield jit(lambda each: nn.functional.softsign(each))(Duck())


@traced
def test_context_managers_of_torch_from_outside_and_derived(jit):
    class Counted(torch.inference_mode):
        def __enter__(self):
            entered.append(1)
            super().__enter__()

    block, entered = torch.autocast("cpu"), []

    def fn():
        with block, Counted():
            return (X[None] @ X[:, None]).dtype

    jitted = jit(fn)
    yield jitted(), entered
    block.fast_dtype = torch.float16
    yield jitted(), entered


@traced
def test_a_method_set_on_a_tensor_runs(jit):
    x = X.clone()
    x.sum = x.max
    yield jit(lambda: x.sum())()


def test_a_mock_is_an_instance_of_its_spec():
    double = mock.Mock(spec=dict)
    assert fastexec.jit(lambda: isinstance(double, dict), strict=True)()


def test_an_attribute_hook_in_c_is_left_to_python():
    alias = int | str
    with pytest.raises(fastexec.FallbackError, match="written in C"):
        fastexec.jit(lambda: alias.__module__, strict=True)()
    assert fastexec.jit(lambda: alias.__module__)() == alias.__module__
