"""The operators on lists of tensors. On a CPU, each is its plain operator on one tensor after another."""

import functools
from typing import Any

import torch

from fastexec.compat.torch_ops import schema_of
from fastexec.graph.nodes import AtenCall
from fastexec.graph.values import Value
from fastexec.passes.select import Emitter, lowered
from fastexec.passes.table import DTYPES, require, rule

_UNARY = (
    "abs acos asin atan ceil cos cosh erf exp expm1 floor frac log log1p log2 neg reciprocal round rsqrt sigmoid sign "
    "sin sinh sqrt tan tanh trunc"
)
_BY_NUMBER_OR_TENSOR = {"Scalar": "Scalar", "ScalarList": "Scalar", "List": "Tensor", "Tensor": "Tensor"}
_BOUNDS = {"Scalar": "default", "ScalarList": "default", "List": "Tensor"}
#: For each operator: the plain one, and its overload for each of the operator's.
_PLAIN = {
    **{name: (name, {"": "default"}) for name in (*_UNARY.split(), "zero", "copy")},
    **{name: (name, _BY_NUMBER_OR_TENSOR) for name in ("add", "sub", "mul", "div", "lerp")},
    **{name: (name, {"Scalar": "default", "ScalarList": "default"}) for name in ("addcmul", "addcdiv")},
    **dict.fromkeys(("clamp_min", "maximum"), ("clamp_min", _BOUNDS)),
    **dict.fromkeys(("clamp_max", "minimum"), ("clamp_max", _BOUNDS)),
    "pow": ("pow", {"Scalar": "Tensor_Scalar", "ScalarList": "Tensor_Scalar", "List": "Tensor_Tensor"}),
}


def _lower(emit: Emitter, tensors: list[Value], *others: Any, name: str, overload: str) -> None:
    in_place = name.endswith("_")
    op = getattr(getattr(torch.ops.aten, name), overload.removeprefix("Tensor_") if in_place else overload)
    defaults = [each.default_value for each in schema_of(op).arguments[1 + len(others) :]]
    columns = [each if isinstance(each, (list, tuple)) else [each] * len(tensors) for each in others]
    results = tensors if in_place else emit.call.results
    require(tensors and all(len(column) == len(tensors) for column in (results, *columns)))
    require(all(not each.sizes for each in others if isinstance(each, Value)))
    for out, *args in zip(results, tensors, *columns, strict=True):
        # Subtraction of bools has a check of its own here.
        require(all(each.dtype is not torch.bool for each in args if isinstance(each, Value)))
        nodes = lowered(AtenCall(op, (*args, *defaults), (out,), (args[0],) if in_place else ()), emit.exact)
        require(not any(isinstance(each, AtenCall) for each in nodes))  # one call for all is cheaper
        emit.nodes += nodes


for _name, (_plain, _overloads) in _PLAIN.items():
    for _overload, _plain_overload in _overloads.items():
        for _mark in ("", "_"):
            _rule = functools.partial(_lower, name=_plain + _mark, overload=_plain_overload)
            rule(f"_foreach_{_name}{_mark}.{_overload}".rstrip("."), dtypes=DTYPES, exact=True)(_rule)
