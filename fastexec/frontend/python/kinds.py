"""Sorts Python values by how a trace can depend on them."""

import enum
import re
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any, ClassVar

import numpy
import torch

from fastexec.compat import torch_ops, torch_tensors
from fastexec.compat.thunder_core import Symbol
from fastexec.errors import Untraceable

NUMPY_FUNCTION = type(numpy.prod)
_ATOMS = (
    *(type(None), bool, type(...), type(NotImplemented), type, enum.Enum, re.Pattern, Symbol),
    *(torch.dtype, torch.layout, torch.memory_format, torch.qscheme, property, staticmethod, classmethod),
    *(types.ModuleType, types.CodeType, types.UnionType, types.GenericAlias, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.ClassMethodDescriptorType, numpy.ufunc, NUMPY_FUNCTION),
)
_VALUES = (int, float, complex, str, bytes, range, torch.device, torch.Size, torch.finfo, torch.iinfo)
MAPPINGS = (OrderedDict, defaultdict, dict, types.MappingProxyType)
SEQUENCES = (list, deque, tuple)
CONTAINERS = (*MAPPINGS, *SEQUENCES, set, frozenset)
_EXACT_CONTAINERS = frozenset(CONTAINERS)
VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
#: Immutable objects that are guarded by these attributes.
PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    slice: ("start", "stop", "step"),
}
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9


class StandIn:
    """Takes the place of a built-in object that only the real call would make, so it cannot outlive the trace."""

    imitates: ClassVar[type]

    def attribute(self, name: str) -> Any:
        if name not in self.imitates.__dict__ or name not in vars(self):
            raise Untraceable(f"it reads the {name} of a {self.imitates.__name__}")
        return vars(self)[name]


def is_atom(value: Any) -> bool:
    """Whether `value` is one of a kind, so that a guard compares it by identity."""
    kind = type(value)
    if kind is types.BuiltinFunctionType:
        owner = type(value.__self__)  # of a pybind11 function, it is a record of pybind11's
        is_pybind = owner.__name__.startswith(("pybind", "PyCapsule"))
        return is_pybind or issubclass(owner, (type, types.ModuleType, type(None)))
    return issubclass(kind, _ATOMS) or torch_ops.is_op_object(value)


def is_value(value: Any) -> bool:
    """Whether `value` is immutable and has no identity worth keeping, so that a guard compares it by value."""
    kind = type(value)
    if kind.__module__ in ("numpy", "numpy.dtypes"):
        return any(base.__name__ in ("number", "bool", "bool_", "dtype") for base in kind.__mro__)
    return kind in _VALUES and (kind is not torch.Size or all(type(size) is int for size in value))


def is_constant(value: Any) -> bool:
    return is_value(value) or is_atom(value) or (type(value) in (tuple, frozenset) and all(map(is_constant, value)))


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)


def container_base(value: Any) -> Any:
    """The built-in container that `value` is, or derives from; else None."""
    kind = type(value)
    if kind in _EXACT_CONTAINERS:
        return kind
    return next(base for base in CONTAINERS if issubclass(kind, base)) if issubclass(kind, CONTAINERS) else None


def built_in_base(cls: type) -> type:
    """The nearest base class that is not written in Python."""
    return next(base for base in cls.__mro__ if not can_change(base))


def is_assignable(cls: type) -> bool:
    """Whether someone might assign to the attributes of the class."""
    return bool(cls.__flags__ & _HEAP_TYPE and not cls.__flags__ & _IMMUTABLE_TYPE)


def can_change(cls: type) -> bool:
    """Whether the class is like one written in Python. torch's tensor classes count as built in."""
    return is_assignable(cls) and cls not in (torch.Tensor, torch.nn.Parameter, torch_tensors.TensorBase)


def is_scheduled(mapping: Any, key: Any) -> bool:
    """Whether this is a number of an optimizer's parameter group that schedulers change."""
    if type(mapping) is not dict or type(key) is not str or "params" not in mapping:
        return False
    return key == "lr" or (key in ("momentum", "betas") and "max_momentum" in mapping)
