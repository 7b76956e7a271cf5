"""Writes a trace's epilogue, which rebuilds the call's result and replays its writes from the trace's outputs."""

import operator
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fastexec.bytecode.states import UNBOUND
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds, weak
from fastexec.frontend.python.copies import contents_of
from fastexec.frontend.python.tracer import Tracer, unbound
from fastexec.frontend.python.varying import VaryingNumber
from fastexec.graph.scalars import Scalar
from fastexec.guards.epilogue import Action, Epilogue, Operand, Output, build_dict, build_list, build_tuple
from fastexec.guards.sources import Attribute, Call, Fixed, Item, Source
from fastexec.state import Invocation

_REBUILDABLE = (object, dict, OrderedDict, list, tuple, types.SimpleNamespace)
#: A counter that has been through more additions than this is not read again.
_LONGEST_COUNT = 16


class EpilogueWriter:
    """Whatever the traced code made is made anew by each call; whatever it was given is passed on."""

    def __init__(self, tracer: Tracer) -> None:
        self.outputs: list[Any] = []  # what the computation must return
        #: The ids of the objects that are being rebuilt, outermost first. After a failure, the last is its cause.
        self.under_way: list[int] = []
        #: The actions that change objects from outside, each with the user's line.
        self.writes: list[tuple[Action, tuple[str, int] | None]] = []
        self._tracer = tracer
        self._actions: list[Action] = []
        self._made: dict[int, Operand] = {}
        self._counters = tracer.writes.written_numbers()
        self._counts: dict[Source, Action] = {}

    def epilogue(self, result: Operand) -> Epilogue:
        return Epilogue((*self._counts.values(), *self._actions), result)

    def replay(self, step: Invocation) -> None:
        self.writes.append((self.call(step[0], *step[1]), self._tracer.location))

    def call(self, function: Callable[..., Any], *args: Any) -> Action:
        return self.act(function, *map(self.operand, args))

    def act(self, function: Callable[..., Any], *operands: Operand) -> Action:
        self._actions.append(Action(function, operands))
        return self._actions[-1]

    def operand(self, value: Any) -> Operand:
        """What stands for a value of the trace in each call."""
        if id(value) in self._made:
            return self._made[id(value)]
        if kinds.is_value(value) or kinds.is_atom(value) or value is UNBOUND:
            return Fixed(value)
        if isinstance(value, VaryingNumber):
            return self._counted(value.source) if value.steps <= _LONGEST_COUNT else value.source
        if (source := self._tracer.reads.source_of(value)) is not None:
            return source
        if (tensor := self._tracer.arrays.waiting_tensor(value)) is not None:
            return self._remember(value, self.call(torch.Tensor.numpy, tensor))
        if kinds.is_tensor(value) or isinstance(value, Scalar) or self._tracer.recorder.knows(value):
            self._tracer.recorder.peek(value)
            self.outputs.append(value)
            output = self._remember(value, Output(len(self.outputs) - 1))
            for name, attribute in self._tracer.tensor_attributes.get(id(value), (value, {}))[1].items():
                self.call(setattr, value, name, attribute)
            return output
        if id(value) in self.under_way:
            raise Untraceable(f"it makes a {type(value).__name__} that contains itself")
        self.under_way.append(id(value))
        rebuilt = self._rebuild(value)
        self.under_way.pop()
        return rebuilt

    def _remember(self, value: Any, operand: Operand) -> Operand:
        self._made[id(value)] = operand
        return operand

    def _counted(self, source: Source) -> Operand:
        """A counter is read again before the writes, since another thread may advance it during the computation."""
        if source in self._counts:
            return self._counts[source]
        if source in self._counters and type(source) is Item:
            self._counts[source] = Action(operator.getitem, (*source.parents, Fixed(source.key)))
        elif source in self._counters and type(source) is Attribute:
            self._counts[source] = Action(getattr, (*source.parents, Fixed(source.name)))
        elif type(source) is Call and source.function in (operator.add, operator.sub):
            terms = tuple(map(self._counted, source.parents))
            if any(isinstance(each, Action) for each in terms):
                self._counts[source] = Action(source.function, terms)
        return self._counts.get(source, source)

    def _listed(self, items: Iterable[Any]) -> Action:
        return self.call(build_list, *items)

    def _mapped(self, pairs: Iterable[tuple[Any, Any]]) -> Action:
        return self.call(build_dict, *(each for pair in pairs for each in pair))

    def _rebuild(self, value: Any) -> Operand:
        kind = type(value)
        if issubclass(kind, kinds.StandIn):
            raise Untraceable(f"a {kind.imitates.__name__} that it makes outlives the trace")
        if kind is tuple:
            return self._tracer.reads.source_of_tuple(value) or self.call(build_tuple, *value)
        if kind is torch.Size:
            return self.call(kind, tuple(value))
        if kind is slice:
            return self.call(slice, value.start, value.stop, value.step)
        if kind is types.MethodType:
            return self.call(kind, value.__func__, value.__self__)
        if kind is types.BuiltinMethodType:
            return self.call(unbound(value).__get__, value.__self__)
        if kind is types.CellType:
            return self._rebuild_cell(value)
        if issubclass(kind, weakref.ref):
            return self._remember(value, self.call(*weak.recipe_of(value)))
        if kind is list:
            return self._remember(value, self._listed(value))
        if kind is dict:
            return self._remember(value, self._mapped(value.items()))
        if kind is deque:
            return self._remember(value, self.act(deque, self._listed(value), Fixed(value.maxlen)))
        if kind in (set, frozenset) or hasattr(kind, "n_fields"):
            return self._remember(value, self.act(kind, self._listed(value)))
        if kind is defaultdict:
            factory = self.operand(value.default_factory)
            return self._remember(value, self.act(kind, factory, self._mapped(value.items())))
        return self._rebuild_instance(value)

    def _rebuild_cell(self, cell: types.CellType) -> Operand:
        made = self._remember(cell, self.call(types.CellType))
        if cell != types.CellType():  # the empty one
            self.call(setattr, cell, "cell_contents", cell.cell_contents)
        return made

    def _rebuild_instance(self, value: Any) -> Operand:
        kind = type(value)
        base: Any = kinds.built_in_base(kind)
        if base not in _REBUILDABLE or hasattr(kind, "__del__"):
            raise Untraceable(f"a {kind.__name__} that it makes outlives the call", "return tensors and containers")
        items = [self._listed(contents_of(value))] if base is tuple else []
        made = self._remember(value, self.act(base.__new__, Fixed(kind, kind.__name__), *items))
        if base is list:
            self.act(list.extend, made, self._listed(contents_of(value)))
        for key, item in contents_of(value) if base in (dict, OrderedDict) else ():
            self.call(base.__setitem__, value, key, item)
        if kind.__dictoffset__ and (attributes := object.__getattribute__(value, "__dict__")):
            self.act(dict.update, self.act(vars, made), self._mapped(attributes.items()))
        for slot in (each for cls in kind.__mro__ if kinds.can_change(cls) for each in vars(cls).values()):
            if type(slot) is types.MemberDescriptorType and hasattr(value, slot.__name__):
                self.call(slot.__set__, value, slot.__get__(value))
        return made
