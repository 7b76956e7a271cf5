"""Arithmetic with `out=`, as in a target network's update: the usual operator and a copy, which are fused."""

from typing import Any

import torch

from fastexec.compat.torch_ops import overload_name, schema_of
from fastexec.graph.nodes import AtenCall
from fastexec.graph.values import Value
from fastexec.passes.select import Emitter
from fastexec.passes.table import FLOATS, require, rule

aten = torch.ops.aten


@rule("add.out sub.out mul.out div.out", dtypes=FLOATS, exact=True)
def _arithmetic_into(emit: Emitter, first: Any, second: Any, *rest: Any) -> None:
    *options, out = rest
    require(
        type(first) is Value and all(type(each) is not Value or each.dtype is out.dtype for each in (first, second))
    )
    usual = getattr(aten, overload_name(emit.call.op).partition(".")[0]).Tensor
    names = [each.name for each in schema_of(usual).arguments[2:]]
    result = Value.fresh(out.sizes, out.dtype)
    emit.aten(usual, result, first, second, **dict(zip(names, options, strict=True)))
    require(all(type(node) is not AtenCall for node in emit.nodes))
    emit.aten(aten.copy_.default, out, out, result)
