"""Random draws from the default generator, which runtime/draws.h makes without the dispatcher."""

from typing import Any

import torch

from fastexec.compat.torch_ops import schema_of
from fastexec.graph.values import Value, is_static
from fastexec.passes.select import Emitter
from fastexec.passes.table import FLOATS, require, rule

_INTEGERS_AND_FLOATS = FLOATS | {torch.int64}


def _draw(emit: Emitter, name: str, *reads: Value, ints: tuple[Any, ...] = (), floats: tuple[float, ...] = ()) -> None:
    """`reads` are probabilities, and the draw fails if they are not valid."""
    given = dict(zip((each.name for each in schema_of(emit.call.op).arguments), emit.call.args, strict=True))
    require(given.get("generator") is None and not given.get("pin_memory") and emit.out.device.type == "cpu")
    require(all(each.is_contiguous for each in (emit.out, *reads)))
    emit.kernel(name, [emit.out], reads, ints, floats, may_fail=bool(reads), draws=True)


@rule("rand rand_like", dtypes=FLOATS, exact=True)
def _rand(emit: Emitter, *_: Any) -> None:
    _draw(emit, "draw_uniform")


@rule("randn randn_like", dtypes=FLOATS, exact=True)
def _randn(emit: Emitter, *_: Any) -> None:
    _draw(emit, "draw_normal")


@rule("uniform_", dtypes=FLOATS, exact=True)
def _uniform(emit: Emitter, _: Value, low: Any, high: Any, __: Any) -> None:
    """Other bounds are applied with or without a fused multiply-add, as torch happens to be built."""
    require((low, high) == (0, 1))
    _rand(emit)


@rule("normal_", dtypes=FLOATS, exact=True)
def _normal(emit: Emitter, _: Value, mean: Any, deviation: Any, __: Any) -> None:
    require((mean, deviation) == (0, 1))
    _randn(emit)


@rule("bernoulli_.float", dtypes=FLOATS, exact=True)
def _bernoulli_by_number(emit: Emitter, _: Value, probability: Any, __: Any) -> None:
    require(type(probability) is float and 0 <= probability <= 1)
    _draw(emit, "draw_bernoulli", floats=(probability,))


@rule("bernoulli", dtypes=FLOATS, exact=True)
def _bernoulli_by_tensor(emit: Emitter, probabilities: Value, _: Any) -> None:
    _draw(emit, "draw_bernoulli_each", probabilities)


@rule("randint.low", dtypes=[torch.int64], exact=True)
def _randint_between(emit: Emitter, low: Any, high: Any, *_: Any) -> None:
    require(is_static(low, high) and -(2**62) < low < high < 2**62)
    _draw(emit, "draw_integer", ints=(low, high))


@rule("randint", dtypes=[torch.int64], exact=True)
def _randint(emit: Emitter, high: Any, *_: Any) -> None:
    _randint_between(emit, 0, high)


@rule("multinomial", dtypes=_INTEGERS_AND_FLOATS, exact=True)
def _multinomial(emit: Emitter, weights: Value, count: Any, *_: Any) -> None:
    require(count == 1 and weights.dtype in FLOATS and weights.ndim in (1, 2))
    _draw(emit, "draw_category", weights)
