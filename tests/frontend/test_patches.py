"""A trace that exists already notices patches to classes, modules and single tensors."""

import abc
import collections.abc
import sys
import types

import pytest
import torch
from torch import nn

import fastexec
from tests.python_harness import compare

X = torch.arange(3.0)


def tensor_methods(jit):
    """`__getitem__` is left out: once it has been patched, CPython takes tensors for sequences for good."""
    add = torch.Tensor.__add__
    weight = nn.Parameter(X.clone())
    jitted = jit(lambda x: ((x + x).sin(), x[1:], x.T if x.dim() == 2 else x.split(2), weight.exp()))
    yield jitted(X)
    for owner, name, method in (
        (torch.Tensor, "sin", torch.Tensor.cos),
        (torch.Tensor, "__add__", lambda a, b: add(a, b) * 3),
        (torch.Tensor, "split", lambda a, size: a * size),
        (nn.Parameter, "exp", torch.Tensor.neg),
    ):
        own = vars(owner).get(name)
        setattr(owner, name, method)
        try:
            result = jitted(X)
        finally:
            delattr(owner, name) if own is None else setattr(owner, name, own)
        yield result, jitted(X)


def methods_of_one_tensor(jit):
    x, weight = X.clone(), nn.Parameter(X.clone())
    weight.note = "no method"
    jitted = jit(lambda x: (x.sum(), weight.exp()))
    yield jitted(x), jitted(x)
    x.sum = lambda: X * 2
    yield jitted(x), jitted(X), jitted(x)
    weight.exp = lambda: X * 3
    yield jitted(x), jitted(X)
    x.sum = lambda: X * 4
    del weight.exp
    yield jitted(x), jitted(X)


def bases(jit):
    class First:
        scale = 1

    class Second:
        scale = 2

    class Middle(First):
        pass

    class Config(Middle):
        pass

    config = Config()
    functions = (lambda: X * config.scale, lambda: isinstance(config, Second), lambda: issubclass(Config, Second))
    jitted = list(map(jit, functions))
    for Middle.__bases__ in ((First,), (First,), (Second,)):
        yield [each() for each in jitted]


def modules(jit):
    def fn():
        try:
            from patched_in_a_test import scale
        except ImportError:
            scale = -1
        return X * scale

    jitted = jit(fn)
    yield jitted()
    try:
        for scale in (2, 3):
            sys.modules["patched_in_a_test"] = module = types.ModuleType("patched_in_a_test")
            module.scale = scale
            yield jitted()
    finally:
        del sys.modules["patched_in_a_test"]
    yield jitted()


def registrations(jit):
    class Schedule(abc.ABC):  # noqa: B024
        pass

    class Config:
        pass

    config = Config()
    jitted = jit(lambda: (isinstance(config, collections.abc.Mapping), issubclass(Config, Schedule)))
    yield [jitted() for _ in range(3)]
    for base in (Schedule, collections.abc.Mapping):
        base.register(Config)
        yield [jitted() for _ in range(3)]


def attribute_hooks(jit):
    class Base:
        pass

    class Config(Base):
        scale = 2

    def fn():
        config.last = 1
        return X * config.scale

    jitted, config = jit(fn), Config()
    yield jitted(), jitted(), dict(vars(config))
    Base.__setattr__ = lambda self, name, value: object.__setattr__(self, name, value + 1)
    yield jitted(), dict(vars(config))
    Base.__getattribute__ = lambda self, name: 10 if name == "scale" else object.__getattribute__(self, name)
    yield jitted()


@pytest.mark.parametrize(
    "story", [tensor_methods, methods_of_one_tensor, bases, modules, registrations, attribute_hooks]
)
def test_a_patch_is_noticed(story, native_guards):
    compare(story, strict=True, fastexec_native=native_guards)


def test_registering_another_class_keeps_the_trace():
    jitted = fastexec.jit(lambda x: x + isinstance(x, collections.abc.Mapping), strict=True)
    for _ in range(3):
        assert torch.equal(jitted(X), X)
        collections.abc.Mapping.register(type("Other", (), {}))
    assert "misses: 1," in str(fastexec.explain(jitted))
