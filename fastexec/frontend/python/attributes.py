"""Python's attribute protocol, spelled out so that each dict that it consults is guarded."""

import threading
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import torch_ops, torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds, operators
from fastexec.frontend.python.reads import MISSING
from fastexec.graph.scalars import concrete
from fastexec.guards import records
from fastexec.guards.sources import Attribute, Call, Fixed, Item, Source

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

_SLOTS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_IMMUTABLE = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.GenericAlias)
#: Binding one of these runs no code and reads no state.
_METHODS = (
    types.FunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)


def class_attribute(tracer: "Tracer", cls: type, name: str, after: type | None = None) -> Any:
    mro = cls.__mro__
    for base in mro[mro.index(after) + 1 :] if after else mro:
        found = tracer.reads.read_key(tracer.reads.class_dict(base), name)
        if found is not MISSING:
            return found
    return MISSING


def _override(tracer: "Tracer", cls: type, name: str) -> Any:
    """Nearly no class has its own `__getattribute__`, so that is guarded only where it exists."""
    found = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
    is_default = type(found) is types.WrapperDescriptorType and found.__name__ == name
    return None if is_default else class_attribute(tracer, cls, name)


def get_attribute(tracer: "Tracer", owner: Any, name: str, *default: Any) -> Any:
    try:
        return _get(tracer, concrete(owner), name)
    except AttributeError:
        if not default:
            raise
        return default[0]


def _get(tracer: "Tracer", owner: Any, name: str) -> Any:
    cls = tracer.type_of(owner)
    if cls is super:
        return _from_super(tracer, owner, name)
    if torch_ops.is_op_registry(owner):
        return tracer.reads.read(getattr(owner, name), Attribute(tracer.reads.adopt(owner, "torch.ops"), name))
    if cls is types.MethodType and (name == "__doc__" or not hasattr(cls, name)):
        return _get(tracer, owner.__func__, name)
    if cls in _IMMUTABLE or kinds.is_value(owner):
        return getattr(owner, name)  # their parts are guarded already
    if cls in weakref.ProxyTypes:
        raise Untraceable("it reads through a weakref.proxy")
    override = _override(tracer, cls, "__getattribute__")
    try:
        return tracer.call(override, owner, name) if override else default_get(tracer, owner, name)
    except AttributeError:
        fallback = class_attribute(tracer, cls, "__getattr__")
        if fallback is MISSING and issubclass(cls, types.ModuleType):
            fallback = tracer.reads.read_key(instance_dict(tracer, owner), "__getattr__")
            if fallback is not MISSING:
                return tracer.call(fallback, name)
        if fallback is MISSING:
            raise
    return tracer.call(fallback, owner, name)


def default_get(tracer: "Tracer", owner: Any, name: str) -> Any:
    """`object.__getattribute__` and `type.__getattribute__`."""
    cls = tracer.type_of(owner)
    if name == "__class__":
        return cls
    if issubclass(cls, threading.local):
        return _from_thread_local(tracer, owner, name)
    if name == "__dict__" and (found := instance_dict(tracer, owner)) is not None:
        return found
    in_class = class_attribute(tracer, cls, name)
    if in_class is not MISSING and hasattr(type(in_class), "__set__"):
        return bind(tracer, in_class, owner, cls, name)
    if issubclass(cls, type):
        found = class_attribute(tracer, owner, name)
        found = found if found is MISSING else bind(tracer, found, None, owner, name)
    elif issubclass(cls, torch.Tensor) and in_class is not MISSING:
        found = MISSING
    else:
        attributes = instance_dict(tracer, owner)
        found = MISSING if attributes is None else tracer.reads.read_key(attributes, name)
    if found is not MISSING:
        return found
    if in_class is MISSING:
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    return bind(tracer, in_class, owner, cls, name)


def instance_dict(tracer: "Tracer", owner: Any) -> Any:
    reads, cls = tracer.reads, type(owner)
    if issubclass(cls, type):
        return reads.class_dict(owner)
    if not cls.__dictoffset__:
        return None
    if issubclass(cls, torch_tensors.FakeTensor):
        return types.MappingProxyType({})
    attributes, source = object.__getattribute__(owner, "__dict__"), reads.source_of(owner)
    if source is not None and issubclass(cls, types.ModuleType):
        reads.adopt(attributes, f"{owner.__name__}.__dict__")
    elif source is not None:
        reads.register(attributes, _slot_source(tracer, owner, source, "__dict__"))
    return attributes


def _slot_source(tracer: "Tracer", owner: Any, source: Source, name: str) -> Source:
    if _override(tracer, type(owner), "__getattribute__"):
        return Call(object.__getattribute__, source, Fixed(name), label=f"{source.label}.{name}")
    return Attribute(source, name)


def bind(tracer: "Tracer", found: Any, instance: Any, cls: type, name: str) -> Any:
    """Apply the descriptor protocol to `found`, an attribute of `cls`."""
    kind, reads = type(found), tracer.reads
    getter = class_attribute(tracer, kind, "__get__")
    if getter in (property.__get__, staticmethod.__get__, classmethod.__get__):
        return _bind_built_in(tracer, getter, found, instance, cls)
    if instance is not None and (kind in _SLOTS or kind.__name__ == "_tuplegetter"):
        if kinds.is_tensor(instance):
            return operators.tensor_property(tracer, instance, found)
        return _read_slot(tracer, found, instance, name)
    if isinstance(getter, types.FunctionType):
        return tracer.call(getter, found, instance, cls)
    if getter is MISSING or (instance is None and kind is not types.ClassMethodDescriptorType):
        return found
    if kind.__name__ == "_lru_cache_wrapper":
        reads.pin(found)
    elif kind not in _METHODS and kind.__name__ not in ("instancemethod", "partial"):
        raise Untraceable(f"{cls.__name__}.{name} is a {kind.__name__}, whose state cannot be guarded")
    return found.__get__(instance, cls)


def _bind_built_in(tracer: "Tracer", getter: Any, descriptor: Any, instance: Any, cls: Any = None) -> Any:
    if getter is property.__get__:
        return descriptor if instance is None else tracer.call(_adopted(tracer, descriptor.fget), instance)
    function = _adopted(tracer, descriptor.__func__)
    return function if getter is staticmethod.__get__ else types.MethodType(function, cls)


def _adopted(tracer: "Tracer", function: Any) -> Any:
    if function is None:
        raise AttributeError("property has no getter or setter")
    tracer.reads.adopt(function, getattr(function, "__qualname__", "function"))
    return function


def _read_slot(tracer: "Tracer", slot: Any, instance: Any, name: str) -> Any:
    reads, source = tracer.reads, tracer.reads.source_of(instance)
    if source is None or (id(instance), name) in tracer.written_slots:
        reads.reads_of_writes += source is not None
        return slot.__get__(instance)
    if type(instance) is types.FunctionType and name == "__closure__":
        return _closure(tracer, instance, source)
    place = _slot_source(tracer, instance, source, name)
    if type(instance) is types.CellType:
        place.label = source.label
    try:
        return reads.read(slot.__get__(instance), place)
    except AttributeError:
        reads.add(records.Is(Call(hasattr, source, Fixed(name, repr(name))), False))
        raise


def _closure(tracer: "Tracer", function: Any, source: Source) -> Any:
    tracer.reads.add(records.Is(Attribute(source, "__code__"), function.__code__))
    for index, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)):
        if source.from_arguments:
            tracer.reads.register(cell, Item(Attribute(source, "__closure__"), index, label=name))
        else:
            tracer.reads.adopt(cell, name)
    return function.__closure__


def _from_super(tracer: "Tracer", proxy: Any, name: str) -> Any:
    instance, cls = proxy.__self__, proxy.__self_class__
    found = class_attribute(tracer, cls, name, after=proxy.__thisclass__)
    if found is MISSING or name == "__class__":
        return getattr(proxy, name)
    return bind(tracer, found, None if instance is cls else instance, cls, name)


def _from_thread_local(tracer: "Tracer", owner: Any, name: str) -> Any:
    source = tracer.reads.source_of(owner)
    if source is None or hasattr(getattr(type(owner), name, None), "__get__"):
        raise Untraceable("it calls a method of a threading.local")
    tracer.reads.add(records.Is(Call(hasattr, source, Fixed(name, repr(name))), hasattr(owner, name)))
    return tracer.reads.read(getattr(owner, name), Attribute(source, name))


def set_attribute(tracer: "Tracer", owner: Any, name: str, value: Any = MISSING) -> None:
    """`setattr`, or `delattr` if `value` is MISSING."""
    method, values = ("__delattr__", ()) if value is MISSING else ("__setattr__", (value,))
    override = _override(tracer, tracer.type_of(owner), method)
    tracer.call(override, owner, name, *values) if override else default_set(tracer, owner, name, value)


def default_set(tracer: "Tracer", owner: Any, name: str, value: Any = MISSING) -> None:
    cls, values = tracer.type_of(owner), () if value is MISSING else (value,)
    if issubclass(cls, torch.Tensor) and name in ("grad", "data", "requires_grad") and (values or name == "grad"):
        getattr(tracer.gradients, f"set_{name}")(tracer.recorder.original(owner), *values)
        return
    if issubclass(cls, (torch.Tensor, threading.local)) or name in ("__class__", "__dict__"):
        raise Untraceable(f"it assigns to the attribute {name} of a {cls.__name__}")
    found = class_attribute(tracer, cls, name)
    if getattr(type(found), "__set__", None) is property.__set__:
        tracer.call(_adopted(tracer, found.fset if values else found.fdel), owner, *values)
    elif type(found) in _SLOTS:
        _write_slot(tracer, found, owner, name, values)
    elif found is not MISSING and hasattr(type(found), "__set__"):
        tracer.special(found, "__set__" if values else "__delete__", owner, *values)
    elif issubclass(cls, type):
        _write_class(tracer, owner, name, values)
    else:
        attributes = instance_dict(tracer, owner)
        if attributes is None or (not values and tracer.reads.read_key(attributes, name) is MISSING):
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
        tracer.writes.set_key(attributes, name, value)


def _write_slot(tracer: "Tracer", slot: Any, owner: Any, name: str, values: tuple[Any, ...]) -> None:
    write = slot.__set__ if values else slot.__delete__
    if tracer.reads.source_of(owner) is None:
        write(owner, *values)
        return
    if type(slot) is types.GetSetDescriptorType and type(owner) is not types.CellType:
        raise Untraceable(f"it assigns to the attribute {name} of a {type(owner).__name__}")
    try:
        before = slot.__get__(owner)
    except (AttributeError, ValueError):
        before = MISSING
    write(owner, *values)
    tracer.written_slots.add((id(owner), name))
    tracer.reads.compared_by_identity(owner)
    tracer.writes.replay(
        (write, (owner, *values)), lambda: slot.__delete__(owner) if before is MISSING else slot.__set__(owner, before)
    )


def _write_class(tracer: "Tracer", cls: type, name: str, values: tuple[Any, ...]) -> None:
    before = vars(cls).get(name, MISSING)
    write: Any = type.__setattr__ if values else type.__delattr__
    if not values:
        tracer.reads.read_key(tracer.reads.class_dict(cls), name)
    tracer.reads.before_write(tracer.reads.class_dict(cls), name)
    write(cls, name, *values)
    tracer.writes.replay(
        (write, (cls, name, *values)),
        lambda: type.__delattr__(cls, name) if before is MISSING else type.__setattr__(cls, name, before),
    )
