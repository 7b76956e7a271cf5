"""Tells whether an object of this process plays the part that another did in an earlier process.

Within one process, a guard can say "this is that very function". A stored guard cannot, since that function is gone. It
has a *fingerprint* instead, which covers all that a trace takes for granted once it knows an object: a function's code,
a class's bases, an enum's value. What can change within a process has guards of its own, and is left out.

Objects are numbered as they are met, and one that is met again has its number for a fingerprint. So two processes agree
only if the same paths lead to the same object in both, and other paths to other objects.
"""

import collections
import contextvars
import enum
import functools
import hashlib
import marshal
import operator
import re
import struct
import threading
import types
from typing import Any

import numpy
import torch

from fastexec.compat import public_names, thunder_marks
from fastexec.errors import NotStorable
from fastexec.guards.records import GlobalState, TensorFacts

#: Their `repr` says all that there is to them.
_SPELLED_OUT = frozenset(
    (
        *(type(None), bool, str, bytes, range, type(...), type(NotImplemented), torch.Size),
        *(torch.dtype, torch.layout, torch.memory_format, torch.qscheme, torch.device, torch.finfo, torch.iinfo),
    )
)
#: A trace guards whatever it reads of these.
_MUTABLE = (
    *(object, dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque),
    *(types.CellType, types.SimpleNamespace, types.MappingProxyType, functools.partial, contextvars.ContextVar),
    *(threading.local, numpy.ndarray, torch.Generator),
)
#: An instance of a subclass has a value that cannot change.
_IMMUTABLE: tuple[Any, ...] = (int, float, complex, str, bytes, tuple)
_DESCRIPTORS = (
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
#: The attributes by which a trace goes on from such an object, with no guard on the way.
_LINKS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    types.GenericAlias: ("__origin__", "__args__"),
    types.UnionType: ("__args__",),
    type(functools.cache(abs)): ("__wrapped__",),
    type(numpy.prod): ("__module__", "__name__"),
    numpy.ufunc: ("__name__",),
    re.Pattern: ("pattern", "flags"),
    slice: ("start", "stop", "step"),
    **dict.fromkeys(_DESCRIPTORS, ("__name__", "__objclass__")),
}
_IMMUTABLE_TYPE, _HEAP_TYPE, _ABSTRACT_TYPE = 1 << 8, 1 << 9, 1 << 20
_LONGEST_PLAIN = 16


class Fingerprints:
    """Takes the fingerprints of one artifact's objects. Storing and loading must ask for them in the same order."""

    def __init__(self) -> None:
        #: By number, the objects that it has met.
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}

    def number_of(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def of(self, value: Any) -> str:
        """Raises NotStorable if there is more to the value than a fingerprint can tell."""
        text = self._describe(value)
        if len(text) <= _LONGEST_PLAIN:
            return text
        return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=12).hexdigest()

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if (number := self._numbers.get(id(value))) is not None:
            return f"#{number}"
        if kind in _SPELLED_OUT:
            return repr(value)
        if kind is int:
            return hex(value)
        if kind in (float, complex):
            return kind.__name__ + struct.pack("dd", value.real, value.imag).hex()
        if kind is GlobalState:  # a program serves any number of threads
            return self._describe(tuple(value._replace(threads=0)))
        if kind in (tuple, TensorFacts):
            return f"({','.join(map(self._describe, value))})"
        if issubclass(kind, (numpy.number, numpy.bool_, numpy.dtype)) and kind.__module__.startswith("numpy"):
            return repr(value) if issubclass(kind, numpy.dtype) else f"{value.dtype!r} {value.tobytes().hex()}"
        self._numbers[id(value)] = len(self.objects)
        self.objects.append(value)
        return f"<{self._describe((kind, *_traits_of(value)))}>"


def _traits_of(value: Any) -> tuple[Any, ...]:
    """What a trace knows of an object by its identity alone, besides its class."""
    kind = type(value)
    if kind is types.CodeType:
        return (_digest_of_code(value),)
    if kind is types.FunctionType:
        return _traits_of_function(value)
    if issubclass(kind, type):
        return _traits_of_class(value)
    if issubclass(kind, types.ModuleType):
        return vars(value).get("__name__"), vars(value)
    if issubclass(kind, types.BuiltinFunctionType):
        is_pybind = type(value.__self__).__name__.startswith(("pybind", "PyCapsule"))  # whose owner is a record
        return value.__module__, value.__qualname__, None if is_pybind else value.__self__
    if kind in (operator.itemgetter, operator.attrgetter):
        return tuple(value.__reduce__())
    if thunder_marks.is_jitted_object(value):
        return thunder_marks.original_of(value), thunder_marks.has_transforms(value)
    if name := public_names.name_of_operator(value):
        return (name,)
    return _traits_of_instance(value)


def _traits_of_instance(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return ()
    base = next(each for each in kind.__mro__ if not _is_written_in_python(each))
    member = (value._name_, value._value_) if issubclass(kind, enum.Enum) else ()
    if base in _LINKS:
        return tuple(_stored_attribute(value, base, name) for name in _LINKS[base])
    if base in _IMMUTABLE:
        return *base.__getnewargs__(value), *member  # type: ignore[attr-defined]
    if base is frozenset:
        return tuple(sorted(value, key=repr))
    if base in _MUTABLE:
        return member
    if hasattr(kind, "__members__"):  # an enum of pybind11's
        return (int(value),)
    raise NotStorable(f"it depends on a {kind.__name__}, which another process could not know again")


def _stored_attribute(value: Any, base: type, name: str) -> Any:
    """What the built-in class has under that name, whatever a subclass puts in its place."""
    return vars(base)[name].__get__(value) if type(value) is not base and name in vars(base) else getattr(value, name)


def _is_written_in_python(cls: type) -> bool:
    is_assignable = cls.__flags__ & _HEAP_TYPE and not cls.__flags__ & _IMMUTABLE_TYPE
    return bool(is_assignable) and cls.__name__ != "pybind11_object"


def _traits_of_function(function: types.FunctionType) -> tuple[Any, ...]:
    """A function that is interpreted has guards on its defaults. One that is recorded whole has only this."""
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    plain = (each if type(each) in (type(None), bool, int, float, str) else ... for each in defaults)
    links = function.__code__, function.__globals__, function.__closure__, vars(function).get("__wrapped__")
    return function.__module__, function.__qualname__, *plain, *links, thunder_marks.has_transforms(function)


def _traits_of_class(cls: type) -> tuple[Any, ...]:
    """The tracer asks without a guard whether a class has a slot, or a special method such as `__del__`."""
    members = vars(cls) if _is_written_in_python(cls) else {}
    special = sorted(name for name, member in members.items() if _is_special(name, member))
    # Built-in code is given an enum's members as constants, and may call their methods.
    methods = [each for each in members.values() if type(each) is types.FunctionType and issubclass(cls, enum.Enum)]
    layout = cls.__basicsize__, cls.__flags__ & _ABSTRACT_TYPE
    return cls.__module__, cls.__qualname__, *layout, " ".join(special), cls.__mro__, *methods


def _is_special(name: Any, member: Any) -> bool:
    is_dunder = type(name) is str and name.startswith("__") and name.endswith("__")
    return type(member) is types.MemberDescriptorType or (is_dunder and hasattr(type(member), "__get__"))


def _digest_of_code(code: types.CodeType) -> str:
    """Neither its file nor its lines count, so a function may move."""
    try:
        return hashlib.sha256(marshal.dumps(_without_place(code), 2)).hexdigest()  # later versions note sharing
    except ValueError:
        raise NotStorable(f"the code of {code.co_qualname}() holds objects") from None


def _without_place(code: types.CodeType) -> types.CodeType:
    constants = tuple(_without_place(each) if type(each) is types.CodeType else each for each in code.co_consts)
    return code.replace(co_consts=constants, co_filename="", co_firstlineno=1, co_linetable=b"")
