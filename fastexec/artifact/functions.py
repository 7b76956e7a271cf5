"""The functions that a stored artifact may call. It has no code, only names from this list."""

import _abc
import builtins
import collections
import contextvars
import functools
import logging
import math
import operator
import sys
import threading
import types
import weakref
from collections.abc import Iterable
from typing import Any

import numpy
import torch

from fastexec import state
from fastexec.compat import public_names, state_functions
from fastexec.graph import devices
from fastexec.guards import arrays, epilogue, records, sources
from fastexec.runtime import library
from fastexec.threads import has_other_threads

_BUILTINS = "abs bool divmod float frozenset getattr hasattr int len max min pow round set setattr slice tuple vars"
_CLASSES = (dict, list, tuple, set, frozenset, collections.OrderedDict, collections.defaultdict, collections.deque)
_OTHERS: tuple[Any, ...] = (
    *(object.__new__, object.__getattribute__, type.__setattr__, types.MemberDescriptorType.__get__),
    *(types.MethodType, types.CellType, types.SimpleNamespace.__new__, weakref.ref, _abc._abc_subclasscheck),
    *(contextvars.ContextVar.get, contextvars.ContextVar.set, logging.getLogger, logging.Logger.isEnabledFor),
    *(sys.exception, sys.getrecursionlimit, threading.get_ident, has_other_threads),
    *(torch.Size, torch.cuda.is_available, torch.cuda.device_count, torch.accelerator.current_accelerator),
    *(sources.stored_item, records.keys_of, records.all_distinct, records.GlobalState.current, state.leave_autocast),
    *(epilogue.build_tuple, epilogue.build_list, epilogue.build_dict),
    *(arrays.numbers_in, arrays.tensor_of, arrays.with_keywords, devices.current_index),
)
#: Of the module `operator`, those that would call anything that they are given.
_CALLERS = ("call", "attrgetter", "methodcaller")


def _callables_of(owner: Any, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names if callable(getattr(owner, name, None))}


def _by_name(functions: Iterable[Any]) -> dict[str, Any]:
    return {getattr(each, "__qualname__", each.__name__): each for each in functions}


@functools.cache
def _functions() -> dict[str, Any]:
    states = (*state_functions.STATE_QUERIES, *state_functions.WATCHER_QUERIES, *state_functions.MODE_SETTERS)
    groups = {
        "builtins": _callables_of(builtins, _BUILTINS.split()),
        "operator": _callables_of(operator, (name for name in operator.__all__ if name not in _CALLERS)),
        "math": _callables_of(math, vars(math)),
        **{cls.__name__: {"": cls, **_callables_of(cls, vars(cls))} for cls in _CLASSES},
        "torch": public_names.operator_functions(),
        "Tensor": _callables_of(torch.Tensor, {*vars(torch.Tensor), *vars(public_names.TensorBase)}),
        "state": _by_name(states),
        "numpy": _by_name(
            (*arrays.PURE_FUNCTIONS, *(each for each in vars(numpy).values() if type(each) is numpy.ufunc))
        ),
        "runtime": _by_name([library.runtime()[0].have_node_hooks]),
        "other": _by_name(_OTHERS),
    }
    return {f"{group}.{name}": each for group, members in groups.items() for name, each in members.items()}


@functools.cache
def _names() -> dict[int, str]:
    return {id(function): name for name, function in _functions().items()}


def name_of(function: Any) -> str | None:
    """None if the function is not on the list."""
    if name := public_names.name_of_operator(function):
        return name
    return _names().get(id(function))


def named(name: str) -> Any:
    """Raises LookupError if no function on the list has that name."""
    return public_names.operator_named(name) if name.startswith("aten.") else _functions()[name]
