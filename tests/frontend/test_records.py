"""TypedDicts and dataclasses trace whole."""

import dataclasses
import typing

import pytest
import torch
import typing_extensions

from tests.python_harness import FEW, MANY, compare, traced

X = torch.arange(3.0)


@pytest.mark.parametrize("module", [typing, typing_extensions])
def test_a_typed_dict_is_a_plain_dict(module):
    class Batch(module.TypedDict, total=False):
        x: torch.Tensor
        scale: int

    def story(jit):
        jitted = jit(lambda batch: (Batch(x=batch["x"] * batch["scale"]), Batch(batch, scale=0), Batch()))
        for scale in (1, 2):
            yield jitted(Batch(x=X, scale=scale))

    compare(story, strict=True)


@dataclasses.dataclass(frozen=True, order=True)
class Shape:
    width: int
    kind: str = "flat"


@dataclasses.dataclass(slots=True)
class Config:
    shape: Shape
    rates: list[float]
    extra: dict[str, int] = dataclasses.field(default_factory=dict)
    note: str = dataclasses.field(default="", compare=False)


@traced
def test_dataclasses_compare_by_their_fields(jit):
    usual = Config(Shape(2), [0.5], {"a": 1})

    def fn(config):
        made = Config(Shape(config.shape.width), [0.5], {"a": 1}, "made")
        results = config == usual, config != made, config == config.shape, config in [None, usual]
        return X * results[0], results, config.shape < Shape(2, "round"), config.shape >= usual.shape

    jitted = jit(fn)
    for width, rate, extra in ((2, 0.5, 1), (3, 0.5, 1), (2, 0.1, 1), (2, 0.5, 2), (1, 0.5, 1), (2, 0.5, 1)):
        yield jitted(Config(Shape(width), [rate], {"a": extra}))
    usual.rates.append(1.0)
    yield jitted(Config(Shape(2), [0.5], {"a": 1}))


@traced
def test_a_field_that_keeps_changing(jit):
    jitted = jit(lambda shape: X * (shape == Shape(7)) + (shape < Shape(9)), **FEW)
    yield from (jitted(Shape(width)) for width in MANY)


@traced
def test_fields_that_are_tensors(jit):
    jitted, one = jit(lambda a, b: a == b), torch.ones(1)
    for other in (one, torch.ones(1), torch.zeros(1)):
        yield bool(jitted(Config(Shape(1), one), Config(Shape(1), other)))


@traced
def test_a_frozen_dataclass_is_a_key(jit):
    tables = {Shape(1): X}

    def fn(shape):
        if shape not in tables:
            tables[shape] = X * shape.width
        local = {shape: 1, Shape(2): 2}
        return tables[shape] + tables.get(Shape(2), 0) + local[shape], len(local)

    jitted = jit(fn)
    for width in (1, 1, 2, 3, 2, 1):
        yield jitted(Shape(width)), tables
