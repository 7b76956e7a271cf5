"""Writes the code that rebuilds a call's result, and replays its writes, from the outputs of the trace."""

import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from fastexec.bytecode.rewrite import UNBOUND
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds, weak
from fastexec.frontend.python.reads import VaryingNumber, contents_of
from fastexec.frontend.python.tracer import Tracer, unbound
from fastexec.graph.scalars import Scalar
from fastexec.guards.sources import Source
from fastexec.source import Namespace, tuple_of
from fastexec.state import Step

_REBUILDABLE = (object, dict, OrderedDict, list, tuple, types.SimpleNamespace)


class ResultWriter:
    """Whatever the traced code made is made anew by each call; whatever it was given is passed on."""

    def __init__(self, tracer: Tracer, names: Namespace, name_for: Callable[[Source], str]) -> None:
        self.lines: list[str] = []
        self.outputs: dict[str, Any] = {}  # what the computation must return, by the name that will hold it
        self.sources: list[Source] = []  # what must be fetched before anything is written
        self._tracer, self._names, self._name_for = tracer, names, name_for
        self._made: dict[int, str] = {}
        #: The ids of the objects that are being rebuilt, outermost first. After a failure, the last is its cause.
        self.under_way: list[int] = []

    def bind(self, value: Any, hint: str) -> str:
        return self._names.bind(value, hint)

    def replay(self, step: Step) -> None:
        self.lines.append(self._call(step[0], *step[1]))

    def _call(self, function: Any, *args: Any) -> str:
        listed = ", ".join(map(self.expression, args))
        return f"{self._names.bind(function, getattr(function, '__name__', 'call'))}({listed})"

    def _assign(self, value: Any, expression: str) -> str:
        name = self._made[id(value)] = self._names.fresh(f"new_{type(value).__name__}")
        self.lines.append(f"{name} = {expression}")
        return name

    def expression(self, value: Any) -> str:
        if id(value) in self._made:
            return self._made[id(value)]
        if kinds.is_value(value) or kinds.is_atom(value) or value is UNBOUND:
            return self._names.constant(value)
        source = value.source if isinstance(value, VaryingNumber) else self._tracer.reads.source_of(value)
        if source is not None:
            self.sources.append(source)
            return self._name_for(source)
        if (tensor := self._tracer.arrays.waiting_tensor(value)) is not None:
            return self._assign(value, self._call(torch.Tensor.numpy, tensor))
        if kinds.is_tensor(value) or isinstance(value, Scalar) or self._tracer.recorder.knows(value):
            self._tracer.recorder.stand_in(value)
            name = self._made[id(value)] = self._names.fresh("output")
            self.outputs[name] = value
            return name
        if id(value) in self.under_way:
            raise Untraceable(f"it makes a {type(value).__name__} that contains itself")
        self.under_way.append(id(value))
        rebuilt = self._rebuild(value)
        self.under_way.pop()
        return rebuilt

    def _listed(self, items: Any) -> str:
        return f"[{', '.join(map(self.expression, items))}]"

    def _mapped(self, pairs: Any) -> str:
        return "{" + ", ".join(f"{self.expression(key)}: {self.expression(item)}" for key, item in pairs) + "}"

    def _rebuild(self, value: Any) -> str:
        kind, bind = type(value), self._names.bind
        if kind is tuple:
            if (source := self._tracer.reads.source_of_tuple(value)) is not None:
                self.sources.append(source)
                return self._name_for(source)
            return tuple_of(map(self.expression, value))
        if kind is torch.Size:
            return self._call(kind, tuple(value))
        if kind is slice:
            return self._call(slice, value.start, value.stop, value.step)
        if kind is types.MethodType:
            return self._call(kind, value.__func__, value.__self__)
        if kind is types.BuiltinMethodType:
            return self._call(unbound(value).__get__, value.__self__)
        if kind is types.CellType:
            return self._rebuild_cell(value)
        if issubclass(kind, weakref.ref):
            return self._assign(value, self._call(*weak.recipe_of(value)))
        if kind is list:
            return self._assign(value, self._listed(value))
        if kind is dict:
            return self._assign(value, self._mapped(value.items()))
        if kind in (set, frozenset, deque) or hasattr(kind, "n_fields"):
            limit = f", {value.maxlen}" if kind is deque else ""
            return self._assign(value, f"{bind(kind, kind.__name__)}({self._listed(value)}{limit})")
        if kind is defaultdict:
            factory = self.expression(value.default_factory)
            return self._assign(value, f"{bind(kind, 'defaultdict')}({factory}, {self._mapped(value.items())})")
        return self._rebuild_instance(value)

    def _rebuild_cell(self, cell: types.CellType) -> str:
        name = self._assign(cell, self._call(types.CellType))
        if cell != types.CellType():  # the empty one
            self.lines.append(f"{name}.cell_contents = {self.expression(cell.cell_contents)}")
        return name

    def _rebuild_instance(self, value: Any) -> str:
        kind, bind = type(value), self._names.bind
        base: Any = kinds.built_in_base(kind)
        if base not in _REBUILDABLE or hasattr(kind, "__del__"):
            raise Untraceable(f"a {kind.__name__} that it makes outlives the call", "return tensors and containers")
        items = f", {self._listed(contents_of(value))}" if base is tuple else ""
        name = self._assign(value, f"{bind(base.__new__, 'new')}({bind(kind, kind.__name__)}{items})")
        if base is list:
            self.lines.append(f"list.extend({name}, {self._listed(contents_of(value))})")
        for key, item in contents_of(value) if base in (dict, OrderedDict) else ():
            self.replay((base.__setitem__, (value, key, item)))
        if kind.__dictoffset__ and (attributes := object.__getattribute__(value, "__dict__")):
            self.lines.append(f"vars({name}).update({self._mapped(attributes.items())})")
        for slot in (each for cls in kind.__mro__ if kinds.can_change(cls) for each in vars(cls).values()):
            if type(slot) is types.MemberDescriptorType and hasattr(value, slot.__name__):
                self.replay((slot.__set__, (value, slot.__get__(value))))
        return name
