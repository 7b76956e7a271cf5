"""Reads an op's schema once, into the records that its direct call is generated from."""

import keyword
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.compat import dispatcher

#: Schema types whose values a direct call can pass as the dispatcher would. SymInt prints as int, Scalar as number.
_ELEMENTS = frozenset({"Tensor", "int", "float", "bool", "str", "number", "ScalarType", "Device"})
REQUIRED: Any = object()


@dataclass(frozen=True)
class Kind:
    """A schema type: an element or a list of them, either of which may be optional."""

    element: str
    optional: bool = False
    is_list: bool = False
    optional_items: bool = False


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    default: Any
    keyword_only: bool
    mutated: bool


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    returns: tuple[Kind, ...]


def read_signature(schema: Any) -> Signature | None:
    """Return the records for `schema`, or None if only the dispatcher can call such an op."""
    parameters, returns = [], []
    for argument in schema.arguments:
        kind = _read_kind(argument)
        if kind is None or not _is_python_name(argument.name):
            return None
        default = argument.default_value if argument.has_default_value() else REQUIRED
        if kind.element == "ScalarType" and default is not None and default is not REQUIRED:
            default = None if kind.is_list else dispatcher.dtype_from_code(default)
            if default is None:
                return None
        parameters.append(Parameter(argument.name, kind, default, argument.kwarg_only, _is_mutated(argument)))
    for returned in schema.returns:
        kind = _read_kind(returned)
        if kind is None:
            return None
        returns.append(kind)
    if returns_aliases(schema) or not any(parameter.kind.element == "Tensor" for parameter in parameters):
        return None
    return Signature(tuple(parameters), tuple(returns))


def returns_aliases(schema: Any) -> bool:
    """Return whether the op declares a result to be a view of an argument, or the argument itself."""
    return any(returned.alias_info is not None for returned in schema.returns)


def mutated_tensors(schema: Any) -> Callable[[Sequence[Any]], list[torch.Tensor]]:
    """Return a function that picks the mutated tensors from a dispatcher kernel's positional arguments."""
    positions = [position for position, argument in enumerate(schema.arguments) if _is_mutated(argument)]

    def pick(args: Sequence[Any]) -> list[torch.Tensor]:
        tensors = []
        for position in positions:
            if position >= len(args):  # the dispatcher drops trailing defaults
                break
            value = args[position]
            if isinstance(value, torch.Tensor):
                tensors.append(value)
            elif isinstance(value, list | tuple):
                tensors += [item for item in value if isinstance(item, torch.Tensor)]
        return tensors

    return pick


def _read_kind(argument: Any) -> Kind | None:
    optional, rest = _unwrap("Optional", str(argument.real_type))
    is_list, rest = _unwrap("List", rest)
    optional_items, element = _unwrap("Optional", rest)
    if element not in _ELEMENTS or argument.N is not None:
        return None
    return Kind(element, optional, is_list, optional_items)


def _unwrap(wrapper: str, text: str) -> tuple[bool, str]:
    return (True, text[len(wrapper) + 1 : -1]) if text.startswith(f"{wrapper}[") else (False, text)


def _is_mutated(argument: Any) -> bool:
    return argument.alias_info is not None and bool(argument.alias_info.is_write)


def _is_python_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name != "__debug__"
