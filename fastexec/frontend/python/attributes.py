"""Python's attribute protocol, spelled out so that each dict that it consults is guarded."""

import contextlib
import ctypes
import functools
import sys
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import torch_ops, torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds, operators
from fastexec.frontend.python.contents import MISSING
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
#: The interpreter links and unwinds exceptions in its own way, so these are not what Python would have set.
_EXCEPTION_LINKS = (vars(BaseException)["__context__"], vars(BaseException)["__traceback__"])
_CLASS = vars(object)["__class__"]
_slot_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_GETATTRO_SLOT, _SETATTRO_SLOT = 58, 69  # Py_tp_getattro and Py_tp_setattro, in Python's stable ABI


def class_attribute(tracer: "Tracer", cls: type, name: str, after: type | None = None) -> Any:
    reads = tracer.reads
    remembered = None if after else reads.class_attributes
    if remembered is not None and (cls, name) in remembered:
        found, uses = remembered[cls, name]
        reads.uses += uses
        return found
    mro, found, first_use = reads.mro_of(cls), MISSING, len(reads.uses)
    for base in mro[mro.index(after) + 1 :] if after else mro:
        if (found := reads.contents.read_key(reads.class_dict(base), name)) is not MISSING:
            break
    if remembered is not None:
        # A template must know each path by which it has reached a tensor, or an object that a module may hold too.
        is_fixed = found is MISSING or type(found) is types.FunctionType or kinds.is_atom(found)
        remembered[cls, name] = found, [] if is_fixed else reads.uses[first_use:]
    return found


def override_of(tracer: "Tracer", cls: type, name: str) -> Any:
    """The class's own `__getattribute__`, `__setattr__` or `__delattr__`, or None if it has the usual one."""
    found = class_attribute(tracer, cls, name)
    if type(found) is not types.WrapperDescriptorType or found.__name__ != name:
        return found
    if not _is_modelled(found.__objclass__, name):
        raise Untraceable(f"a {cls.__name__} has a {name} of its own, which is written in C")
    return None


@functools.lru_cache(maxsize=1024)
def _is_modelled(cls: type, name: str) -> bool:
    """Many built-in classes list the method, though their C function is that of `object`."""
    slot = _GETATTRO_SLOT if name == "__getattribute__" else _SETATTRO_SLOT
    return issubclass(cls, (type, types.ModuleType, threading.local)) or _slot_of(cls, slot) == _slot_of(object, slot)


def get_attribute(tracer: "Tracer", owner: Any, name: str, *default: Any) -> Any:
    try:
        return _get(tracer, concrete(owner), name)
    except AttributeError:
        if not default:
            raise
        return default[0]


def _get(tracer: "Tracer", owner: Any, name: str) -> Any:
    cls = tracer.type_of(owner)
    if issubclass(type(owner), kinds.StandIn):
        return owner.attribute(name)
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
    override = override_of(tracer, cls, "__getattribute__")
    try:
        return tracer.special(owner, "__getattribute__", name) if override else default_get(tracer, owner, name)
    except AttributeError:
        if class_attribute(tracer, cls, "__getattr__") is MISSING:
            raise
    return tracer.special(owner, "__getattr__", name)


def default_get(tracer: "Tracer", owner: Any, name: str) -> Any:
    """The `__getattribute__` of `object`, of `type` and of modules."""
    if not issubclass(type(owner), types.ModuleType):
        return _look_up(tracer, owner, name)
    try:
        return _look_up(tracer, owner, name)
    except AttributeError:
        fallback = tracer.contents.read_key(instance_dict(tracer, owner), "__getattr__")
        if fallback is MISSING:
            raise
    return tracer.call(fallback, name)


def _is_data_descriptor(tracer: "Tracer", found: Any) -> bool:
    names = () if found is MISSING else ("__set__", "__delete__")
    return any(class_attribute(tracer, tracer.type_of(found), name) is not MISSING for name in names)


def _look_up(tracer: "Tracer", owner: Any, name: str) -> Any:
    cls = tracer.type_of(owner)
    in_class = class_attribute(tracer, cls, name)
    if in_class is _CLASS:
        return cls
    if issubclass(cls, threading.local):
        return _from_thread_local(tracer, owner, name)
    if name == "__dict__" and type(in_class) in _SLOTS and (found := instance_dict(tracer, owner)) is not None:
        return found
    if _is_data_descriptor(tracer, in_class) and hasattr(type(in_class), "__get__"):
        return bind(tracer, in_class, owner, cls, name)
    if issubclass(cls, type):
        found = class_attribute(tracer, owner, name)
        found = found if found is MISSING else bind(tracer, found, None, owner, name)
    elif issubclass(cls, torch.Tensor) and in_class is not MISSING and not _shadows_method(tracer, owner, name):
        found = MISSING  # the tensor's own guard notices a method that is set on it later
    else:
        attributes = instance_dict(tracer, owner)
        found = MISSING if attributes is None else tracer.contents.read_key(attributes, name)
    if found is not MISSING:
        return found
    if in_class is MISSING:
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    return bind(tracer, in_class, owner, cls, name)


def _shadows_method(tracer: "Tracer", tensor: torch.Tensor, name: str) -> bool:
    own = tracer.contents.copies.now(object.__getattribute__(tensor, "__dict__"))
    return type(tensor) is not torch_tensors.FakeTensor and name in own


def instance_dict(tracer: "Tracer", owner: Any) -> Any:
    reads, cls = tracer.reads, type(owner)
    if issubclass(cls, type):
        return reads.class_dict(owner)
    if not cls.__dictoffset__:
        return None
    reads.unlogged += issubclass(cls, torch.Tensor)
    if issubclass(cls, torch_tensors.FakeTensor):
        original = tracer.recorder.original(owner)
        if original is not owner:
            return instance_dict(tracer, original)
        return tracer.tensor_attributes.setdefault(id(owner), (owner, {}))[1]
    if type(class_attribute(tracer, cls, "__dict__")) not in (*_SLOTS, type(MISSING)):
        raise Untraceable(f"a {cls.__name__} hides its attributes behind a __dict__ of its own")
    attributes, source = object.__getattribute__(owner, "__dict__"), reads.source_of(owner)
    if source is not None and issubclass(cls, types.ModuleType):
        reads.adopt(attributes, f"{owner.__name__}.__dict__")
    elif source is not None:
        reads.register(attributes, _slot_source(tracer, owner, source, "__dict__"))
    return attributes


def _slot_source(tracer: "Tracer", owner: Any, source: Source, name: str) -> Source:
    if override_of(tracer, type(owner), "__getattribute__"):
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
    if found in (type.__instancecheck__, type.__subclasscheck__):  # so that the call finds what replaces them
        return types.MethodType(found, instance)
    if kind.__name__ == "_lru_cache_wrapper":
        reads.pin(found)
    elif kind not in _METHODS and kind.__name__ not in ("instancemethod", "partial"):
        raise Untraceable(f"{cls.__name__}.{name} is a {kind.__name__}, whose state cannot be guarded")
    return found.__get__(instance, cls)


def _bind_built_in(tracer: "Tracer", getter: Any, descriptor: Any, instance: Any, cls: Any = None) -> Any:
    if getter is property.__get__:
        return descriptor if instance is None else tracer.call(_held(tracer, descriptor, property, "fget"), instance)
    if getter is staticmethod.__get__:
        return _held(tracer, descriptor, staticmethod, "__func__")
    function = _held(tracer, descriptor, classmethod, "__func__")
    if sys.version_info < (3, 13) and type(function) is not types.FunctionType:  # these bind what they wrap
        if hasattr(type(function), "__get__"):
            return bind(tracer, function, cls, cls, "a class method")
    return types.MethodType(function, cls)


def _held(tracer: "Tracer", descriptor: Any, base: type, name: str) -> Any:
    """The function that C code finds in a built-in descriptor, whatever a subclass has under that name."""
    function = vars(base)[name].__get__(descriptor)
    if function is None:
        raise AttributeError("property has no getter or setter")
    tracer.reads.adopt(function, getattr(function, "__qualname__", "function"))
    return function


def _read_slot(tracer: "Tracer", slot: Any, instance: Any, name: str) -> Any:
    reads, source = tracer.reads, tracer.reads.source_of(instance)
    if slot in _EXCEPTION_LINKS or type(instance) is types.TracebackType:
        tracer.give_up(Untraceable(f"it reads the {name} of an exception"), may_be_users_error=True)
    if source is None:
        return slot.__get__(instance)
    if (written := reads.contents.copies.slots.get((id(instance), name))) is not None:
        reads.reads_of_writes += 1
        if written:
            return written[0]
        if type(instance) is types.CellType:
            raise ValueError("Cell is empty")
        raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}")
    if type(instance) is types.FunctionType and name == "__closure__":
        return _closure(tracer, instance, source)
    if class_attribute(tracer, type(instance), name) is not slot:  # a subclass hides it
        reads.adopt(slot, name)
        place: Source = Call(type(slot).__get__, Fixed(slot, name), source, label=f"{source.label}.{name}")
        try:
            return reads.read(slot.__get__(instance), place)
        except AttributeError:
            raise Untraceable(f"it reads {place.label}, an empty slot that a subclass hides") from None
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
    if override_of(tracer, tracer.type_of(owner), method):
        tracer.special(owner, method, name, *values)
    else:
        default_set(tracer, owner, name, value)


def default_set(tracer: "Tracer", owner: Any, name: str, value: Any = MISSING) -> None:
    cls, values = tracer.type_of(owner), () if value is MISSING else (value,)
    tracer.reads.unlogged += issubclass(cls, torch.Tensor)
    if issubclass(cls, torch.Tensor) and name in ("grad", "data", "requires_grad") and (values or name == "grad"):
        getattr(tracer.gradients, f"set_{name}")(tracer.recorder.original(owner), *values)
        return
    found = class_attribute(tracer, cls, name)
    is_tensors_own = issubclass(cls, torch.Tensor) and found is not MISSING
    if is_tensors_own or issubclass(cls, threading.local) or name in ("__class__", "__dict__"):
        raise Untraceable(f"it assigns to the attribute {name} of a {cls.__name__}")
    method = "__set__" if values else "__delete__"
    if class_attribute(tracer, tracer.type_of(found), method) is vars(property)[method]:
        tracer.call(_held(tracer, found, property, "fset" if values else "fdel"), owner, *values)
    elif type(found) in _SLOTS:
        _write_slot(tracer, found, owner, name, values)
    elif _is_data_descriptor(tracer, found):
        if class_attribute(tracer, type(found), method) is MISSING:
            raise AttributeError(method)
        tracer.special(found, method, owner, *values)
    elif issubclass(cls, type):
        _write_class(tracer, owner, name, values)
    else:
        attributes = instance_dict(tracer, owner)
        if attributes is None or (not values and tracer.contents.read_key(attributes, name) is MISSING):
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
        tracer.writes.set_key(attributes, name, value)


def _write_slot(tracer: "Tracer", slot: Any, owner: Any, name: str, values: tuple[Any, ...]) -> None:
    write = slot.__set__ if values else slot.__delete__
    if tracer.reads.source_of(owner) is None:
        write(owner, *values)
        return
    if type(owner) is not types.CellType and not (
        type(slot) is types.MemberDescriptorType and kinds.can_change(slot.__objclass__)
    ):
        raise Untraceable(f"it assigns to the attribute {name} of a {type(owner).__name__}")
    if not values and type(owner) is not types.CellType:
        _read_slot(tracer, slot, owner, name)  # which raises if it is empty
    with contextlib.suppress(AttributeError, ValueError):
        tracer.reads.overwritten_in_slots.append(slot.__get__(owner))
    tracer.reads.overwritten_in_slots += tracer.contents.copies.slots.get((id(owner), name), ())
    tracer.contents.copies.slots[id(owner), name] = values
    tracer.reads.compared_by_identity(owner)
    tracer.writes.replay((write, (owner, *values)))


def _write_class(tracer: "Tracer", cls: type, name: str, values: tuple[Any, ...]) -> None:
    reads, attributes = tracer.reads, tracer.reads.class_dict(cls)
    if not kinds.is_assignable(cls):
        raise TypeError(f"cannot set {name!r} attribute of immutable type {cls.__name__!r}")
    if not values and reads.contents.read_key(attributes, name) is MISSING:
        raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
    copy, reads.class_attributes = reads.contents.before_write(attributes, name), None
    (copy.__setitem__ if values else copy.__delitem__)(name, *values)
    tracer.writes.replay((type.__setattr__ if values else type.__delattr__, (cls, name, *values)))
