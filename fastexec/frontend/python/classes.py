"""`isinstance` and `issubclass`, with guards on all that decides them: bases, ABC registrations and attributes."""

import _abc
import abc
import sys
import types
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastexec.errors import Untraceable
from fastexec.frontend.python import attributes, kinds
from fastexec.frontend.python.contents import MISSING
from fastexec.graph.scalars import example_of
from fastexec.guards import records
from fastexec.guards.sources import Call, Fixed

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

_TYPING = ("typing", "typing_extensions")


def _alternatives(classes: Any) -> tuple[Any, ...] | None:
    if type(classes) is tuple:
        return classes
    is_union = type(classes) is types.UnionType or (
        type(classes).__module__ == "typing" and typing.get_origin(classes) is typing.Union
    )
    return classes.__args__ if is_union else None


def is_instance(tracer: "Tracer", value: Any, classes: Any) -> bool:
    if (alternatives := _alternatives(classes)) is not None:
        return any(is_instance(tracer, value, each) for each in alternatives)
    if tracer.type_of(value) is classes:
        return True
    if type(classes) is type(torch.FloatTensor):  # these go by the dtype and the device
        return kinds.is_tensor(value) and tracer.call(torch.Tensor.type, value) == _name_of(classes)
    if classes is torch.nn.Parameter:  # its metaclass would cost a guard on the dict of each tensor
        return isinstance(value, classes) if kinds.is_tensor(value) else False
    check = tracer.class_attribute(type(classes), "__instancecheck__")
    if check is type.__instancecheck__:
        return _inherits(tracer, classes, value)
    if check is abc.ABCMeta.__instancecheck__:
        return _belongs_to_abc(tracer, classes, value)
    if check is MISSING:
        return isinstance(example_of(value), classes)  # which raises
    if getattr(check, "__module__", None) in _TYPING:
        return _is_instance_for_typing(tracer, value, classes)
    return tracer.call(bool, tracer.special(classes, "__instancecheck__", value))


def _name_of(tensor_type: Any) -> str:
    return f"{tensor_type.__module__}.{tensor_type.__name__}"


def _claimed_class(tracer: "Tracer", value: Any) -> type:
    """Proxies and mocks have a `__class__` that is not their type, and count as instances of both."""
    cls = tracer.type_of(value)
    claimed = attributes.get_attribute(tracer, value, "__class__", cls) if kinds.can_change(cls) else cls
    return claimed if issubclass(type(claimed), type) else cls


def _inherits(tracer: "Tracer", cls: type, value: Any) -> bool:
    return _derives(tracer, cls, tracer.type_of(value)) or _derives(tracer, cls, _claimed_class(tracer, value))


def _derives(tracer: "Tracer", base: type, cls: type) -> bool:
    answer = type.__subclasscheck__(base, cls)
    if issubclass(type(cls), type):
        tracer.reads.mro_of(cls)
    return answer


def _belongs_to_abc(tracer: "Tracer", base: type, value: Any) -> bool:
    classes = dict.fromkeys((_claimed_class(tracer, value), tracer.type_of(value)))
    return any(is_subclass(tracer, each, base) for each in classes)


def _derives_from_abc(tracer: "Tracer", base: type, cls: type) -> bool:
    """Python keeps a yes for good, and a no until some class is registered. entry/memo.h knows this guard."""
    answer = _abc._abc_subclasscheck(base, cls)
    label = f"issubclass({cls.__name__}, {base.__name__})"
    question = Call(_abc._abc_subclasscheck, Fixed(base), Fixed(cls), label=label)
    tracer.reads.add(records.Premise(question, True) if answer else records.Is(question, False))
    return answer


def is_subclass(tracer: "Tracer", cls: Any, classes: Any) -> bool:
    if (alternatives := _alternatives(classes)) is not None:
        return any(is_subclass(tracer, cls, each) for each in alternatives)
    check = tracer.class_attribute(type(classes), "__subclasscheck__")
    if check is type.__subclasscheck__:
        return _derives(tracer, classes, cls)
    if check is abc.ABCMeta.__subclasscheck__:
        return _derives_from_abc(tracer, classes, cls)
    if check is not MISSING and getattr(check, "__module__", None) not in _TYPING:
        return tracer.call(bool, tracer.special(classes, "__subclasscheck__", cls))
    answer = issubclass(cls, classes)  # typing raises here for what it does not allow
    base = typing.get_origin(classes) or classes
    return _derives_from_abc(tracer, base, cls) if isinstance(base, abc.ABCMeta) else answer


def _is_instance_for_typing(tracer: "Tracer", value: Any, cls: Any) -> bool:
    """For a protocol, a class that implements one, or an alias such as `typing.Sequence`."""
    if not isinstance(cls, abc.ABCMeta):
        return is_subclass(tracer, tracer.type_of(value), cls)
    if not getattr(cls, "_is_protocol", False):
        return _belongs_to_abc(tracer, cls, value)
    if not getattr(cls, "_is_runtime_protocol", False):
        raise Untraceable(f"it asks isinstance() about {cls.__name__}, a protocol that is not runtime_checkable")
    # From Python 3.12 on, and in typing_extensions, the members are listed, and looking for them runs no code.
    is_static = sys.version_info >= (3, 12) or type(cls).__module__ != "typing"
    members = cls.__protocol_attrs__ if is_static else typing._get_protocol_attrs(cls)  # type: ignore[attr-defined]

    def has(name: str) -> bool:
        found = _stored(tracer, value, name) if is_static else attributes.get_attribute(tracer, value, name, MISSING)
        return found is not MISSING and (found is not None or not callable(getattr(cls, name, None)))

    if all(map(has, sorted(members))):
        return True
    tracer.reads.mro_of(tracer.type_of(value))
    return abc.ABCMeta.__instancecheck__(cls, example_of(value))


def _stored(tracer: "Tracer", value: Any, name: str) -> Any:
    """`inspect.getattr_static`."""
    cls = tracer.type_of(value)
    in_class = tracer.class_attribute(cls, name)
    if issubclass(cls, type):
        found = tracer.class_attribute(value, name)
    elif hasattr(type(in_class), "__set__") or (own := attributes.instance_dict(tracer, value)) is None:
        found = MISSING
    else:
        found = tracer.contents.read_key(own, name)
    return in_class if found is MISSING else found


BUILTINS: dict[Any, Callable[..., Any]] = {
    isinstance: is_instance,
    issubclass: is_subclass,
    type.__instancecheck__: _inherits,
    type.__subclasscheck__: _derives,
    _abc._abc_instancecheck: _belongs_to_abc,
    _abc._abc_subclasscheck: _derives_from_abc,
}
