"""Tells the values that a loop may change from the steady ones.

Two sources may lead to one object, so this goes by keys alone: a write to any `x["lr"]` counts against each `y["lr"]`.
A write that adds a key to a dict stops the Repeat, so the keys of dicts are steady.
"""

import math
import operator
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fastexec.bytecode.flow import Flow
from fastexec.compat import torch_autograd, torch_tensors
from fastexec.entry.repeat.code import Op, Operation, Unfit
from fastexec.guards import records
from fastexec.guards.epilogue import Action, build_dict, build_list, build_tuple
from fastexec.guards.sources import ARGS, Arguments, Attribute, Call, Fixed, Item, Source, stored_item
from fastexec.runtime import library
from fastexec.threads import has_other_threads

_CELL_CONTENTS = vars(types.CellType)["cell_contents"]
_DICTS = (dict, OrderedDict, defaultdict)
_GROWING = (list.append, list.extend, list.__iadd__)
_MOVING_ITEMS = (list.__setitem__, list.insert, deque.append, deque.appendleft)
_SETTING_KEYS = (dict.__setitem__, OrderedDict.__setitem__)
#: The actions that make a new object, or read a counter again.
_MAKING = (
    *(build_tuple, build_list, build_dict, slice, deque, set, frozenset, types.MethodType, vars),
    *(object.__new__, tuple.__new__, dict.__new__, operator.getitem, getattr, operator.add, operator.sub),
)
#: These give what their first argument has under their second.
_KEYED = (stored_item, hasattr, object.__getattribute__, *(each.__getitem__ for each in (dict, list, tuple, deque)))
_SIZED = (bool, *(each.__len__ for each in (list, tuple, deque, set, *_DICTS)))
_REGULAR_ARITHMETIC = (
    *(getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg")),
    *(getattr(operator, name) for name in ("lt", "le", "eq", "ne", "gt", "ge")),
    *(math.sqrt, math.exp, math.log, math.sin, math.cos),
)
#: No loop that a Repeat runs changes what these give.
_STRUCTURAL = (
    *(tuple, records.keys_of, records.all_distinct, weakref.ref, has_other_threads, sys.exception),
    *(each.__contains__ for each in _DICTS),
    *torch_autograd.WATCHERS,
)


def is_among(function: Any, functions: Iterable[Any]) -> bool:
    return any(function is each for each in functions)


def is_arithmetic(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    is_built_in = is_among(function, (abs, min, max, pow, round, int, float))
    return is_built_in or any(function is getattr(module, name, None) for module in (operator, math))


@dataclass
class Changes:
    """All that the paths of one Repeat may write to, but for the elements of tensors."""

    places: set[int] = field(default_factory=set)  # the registers of slots and of the stack
    keys: set[Hashable] = field(default_factory=set)  # and the names of attributes
    cells: set[int] = field(default_factory=set)  # the slots of the frame's own cells, which are all distinct
    grows_lists: bool = False
    replaces_items: bool = False  # of lists and deques

    def update(self, other: "Changes") -> None:
        self.places |= other.places
        self.keys |= other.keys
        self.cells |= other.cells
        self.grows_lists |= other.grows_lists
        self.replaces_items |= other.replaces_items

    def note_operation(self, operation: Operation) -> None:
        """For one of host code. It counts all that have a result, so `places` also gets other registers."""
        self.grows_lists |= operation.op is Op.APPEND
        if operation.op is Op.WRITE:
            self.cells.add(operation.operands[0])
        elif operation.op is Op.UNPACK:
            self.places.update(operation.operands[1:])
        elif operation.op < Op.APPEND:
            self.places.add(operation.out)

    def note_action(self, action: Action, own_cell: int | None) -> None:
        """`own_cell` is the slot of its first operand, if that is one. Raises Unfit unless its effects are known."""
        function, operands = action.function, action.operands
        key = operands[1].value if len(operands) == 3 and isinstance(operands[1], Fixed) else None
        slot = getattr(function, "__self__", None) if getattr(function, "__name__", "") == "__set__" else None
        if is_among(function, _MAKING) or (function is dict.update and _is_new_objects_dict(operands[0])):
            return
        if is_among(function, _GROWING):
            self.grows_lists = True
        elif is_among(function, _MOVING_ITEMS) and not isinstance(key, slice):
            self.grows_lists = self.replaces_items = True
        elif (is_among(function, _SETTING_KEYS) and key is not None) or (function is setattr and key == "grad"):
            self.keys.add(key)
        elif slot is _CELL_CONTENTS and own_cell is not None:
            self.cells.add(own_cell)
        elif slot is _CELL_CONTENTS or isinstance(slot, types.MemberDescriptorType):
            self.keys.add(slot.__name__)
        else:
            raise Unfit(f"it ends with a call of {getattr(function, '__name__', 'a function')}()")


def _is_new_objects_dict(operand: Any) -> bool:
    return isinstance(operand, Action) and operand.function is vars and isinstance(operand.operands[0], Action)


class Steadiness:
    """Says which sources and guards of one entry are steady. `arguments` has the registers of its arguments."""

    def __init__(self, changes: Changes, flow: Flow, guards: Sequence[records.Guard], arguments: Sequence[int]) -> None:
        self._changes, self._arguments = changes, arguments
        self._cell_slots = flow.slots_of((*flow.code.co_cellvars, *flow.code.co_freevars))
        #: Containers whose type no guard names. Their lengths are steady if they turn out to be dicts, as hooks are.
        self.taken_for_dicts: list[Source] = []
        self._types = {each.source: each.expected for each in guards if type(each) is records.TypeIs}
        self._types |= {each.source: type(each.expected) for each in guards if type(each) is records.Is}
        self._known: dict[Source, bool] = {}

    def of_source(self, source: Source) -> bool:
        known = self._known
        for each in source.lineage(known.__contains__):
            known[each] = all(known[parent] for parent in each.parents) and self._is_steady_step(each)
        return known[source]

    def of_guard(self, guard: records.Guard) -> bool:
        kind = type(guard)
        if kind is records.StateIs:
            return True
        if not self.of_source(guard.source):
            return False
        if kind is records.Same:
            return self.of_source(guard.expected)
        if kind is records.Length and self._changes.grows_lists and self._type_of(guard.source) is object:
            self.taken_for_dicts += [guard.source] if guard.expected == 0 else []
            return guard.expected == 0
        if kind is records.Length:
            return self._keeps_length(guard.source)
        return kind in (records.Is, records.TypeIs, records.Equals, records.Has, records.TensorIs)

    def has_sure_type(self, source: Source) -> bool:
        """Whether it is a number whose type follows from the types of its parents, which have guards."""
        is_regular = type(source) is Call and is_among(source.function, _REGULAR_ARITHMETIC)
        return is_regular and all(self._type_of(each) in (int, float) for each in source.parents)

    def _type_of(self, source: Source) -> type:
        return type(source.value) if isinstance(source, Fixed) else self._types.get(source, object)

    def _keeps_length(self, container: Source) -> bool:
        return not self._changes.grows_lists or issubclass(self._type_of(container), (tuple, dict, set))

    def _keeps_attribute(self, owner: Source, name: str) -> bool:
        cells, is_argument = self._changes.cells, type(owner) is Item and owner.parents[0] is ARGS
        if name == "cell_contents" and cells:  # a function that the loop calls may have the cell in its closure
            slot = self._arguments[owner.key] if is_argument else None  # type: ignore[attr-defined]
            if slot in cells or slot not in self._cell_slots:
                return False
        return name != torch_tensors.VERSION and name not in self._changes.keys

    def _keeps_item(self, container: Source, key: Any) -> bool:
        changes = self._changes
        if issubclass(self._type_of(container), tuple):
            return True
        if type(key) is str:
            return self._keeps_attribute(container, key)
        may_move = type(key) is int and (changes.replaces_items or (key < 0 and changes.grows_lists))
        return not may_move and key not in changes.keys

    def _is_steady_step(self, source: Source) -> bool:
        """Whether it stays the same while its parents do."""
        parents = source.parents
        if isinstance(source, (Fixed, Arguments)):
            return True
        if type(source) is Item:
            if parents[0] is ARGS:
                return self._arguments[source.key] not in self._changes.places  # type: ignore[call-overload]
            return self._keeps_item(parents[0], source.key)
        if type(source) is Attribute:
            return self._keeps_attribute(parents[0], source.name)
        if not isinstance(source, Call):
            return False
        function = source.function
        if is_among(function, _KEYED) and len(parents) == 2 and isinstance(parents[1], Fixed):
            return self._keeps_item(parents[0], parents[1].value)
        if function is stored_item and issubclass(self._type_of(parents[1]), torch.Tensor):
            return not any(issubclass(type(key), torch.Tensor) for key in self._changes.keys)
        if function is types.MemberDescriptorType.__get__ or function is types.GetSetDescriptorType.__get__:
            return isinstance(parents[0], Fixed) and self._keeps_attribute(parents[1], parents[0].value.__name__)
        if all(self._type_of(each) in (int, float, bool) for each in parents) and is_arithmetic(function):
            return True
        if is_among(function, _SIZED):
            return self._keeps_length(parents[0])
        if function is tuple:
            return issubclass(self._type_of(parents[0]), (dict, set))
        return is_among(function, _STRUCTURAL) or function is library.runtime()[0].have_node_hooks
