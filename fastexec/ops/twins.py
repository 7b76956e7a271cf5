"""Lets a program make the direct call of one of our ops.

A program calls operators through the dispatcher, where `torch.library.custom_op` has put layers of Python that take far
longer than a small kernel. So it calls a *twin* instead: an operator of the same schema with none of those layers.
"""

import operator
from typing import Any

import torch

from fastexec.compat import torch_ops
from fastexec.ops.op import direct_call

#: By an op's name: the schema of its twin, and the library that keeps that twin defined.
_TWINS: dict[str, tuple[str, Any]] = {}


def twin_of(overload: Any) -> Any:
    """The operator that a program is to call for this one, which is itself unless it is ours."""
    if direct_call(overload) is None:
        return overload
    namespace, _, schema = str(torch_ops.schema_of(overload)).partition("::")
    name, _, variant = schema.partition("(")[0].partition(".")
    path = f"{namespace}.{name}.{variant or 'default'}"
    if overload.name() not in _TWINS:
        library = torch.library.Library(f"fastexec_{namespace}", "FRAGMENT")
        library.define(schema)
        library.impl(schema.partition("(")[0], _caller_of(path), "CompositeExplicitAutograd")
        _TWINS[overload.name()] = schema, library
    is_current = _TWINS[overload.name()][0] == schema
    return operator.attrgetter(f"fastexec_{path}")(torch.ops) if is_current else overload


def _caller_of(path: str) -> Any:
    look_up = operator.attrgetter(path)

    def call(*args: Any, **kwargs: Any) -> Any:
        current = look_up(torch.ops)  # since it may have been defined again
        return (direct_call(current) or current)(*args, **kwargs)

    return call
