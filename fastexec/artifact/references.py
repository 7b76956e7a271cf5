"""Turns the constants, objects and functions that an artifact holds into JSON, and back."""

import builtins
import functools
import struct
import sys
import types
from typing import Any

import numpy
import torch

from fastexec.artifact import functions
from fastexec.artifact.fingerprints import Fingerprints
from fastexec.compat import torch_modules
from fastexec.errors import DoesNotFit, NotStorable

#: Objects that a trace reaches with no guard on the way, and of which each process has one.
_WELL_KNOWN: dict[str, Any] = {
    "builtins": vars(builtins),
    "sys.modules": sys.modules,
    "torch.default_generator": torch.default_generator,
    "...": ...,
    "NotImplemented": NotImplemented,
    **torch_modules.GLOBAL_HOOKS,
}
#: A class or function from these is found by its name. For any other, an edit could make the name lead elsewhere.
_TRUSTED_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "fastexec"}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_CACHED_FUNCTION = type(functools.cache(abs))
_LARGEST_IN_JSON = 2**63


def constant_as_data(value: Any) -> Any:
    """Raises NotStorable for anything but a value, or a tuple of values."""
    kind = type(value)
    if value is None or kind in (bool, str) or (kind is int and abs(value) < _LARGEST_IN_JSON):
        return value
    if kind is int:
        return ["int", hex(value)]
    if kind is float:
        return ["float", struct.pack("d", value).hex()]
    if kind is complex:
        return ["complex", constant_as_data(value.real), constant_as_data(value.imag)]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind in (tuple, torch.Size):
        return [kind.__name__, *map(constant_as_data, value)]
    if kind in (slice, range):
        return [kind.__name__, *map(constant_as_data, (value.start, value.stop, value.step))]
    if kind is torch.device:
        return ["device", str(value)]
    if kind in _TORCH_CONSTANTS:
        return ["torch", str(value).removeprefix("torch.")]
    if issubclass(kind, (numpy.number, numpy.bool_)) and kind is value.dtype.type:
        return ["numpy", value.dtype.char, value.tobytes().hex()]
    if issubclass(kind, numpy.dtype) and value.isbuiltin == 1:
        return ["dtype", value.char]
    raise NotStorable(f"it holds a {kind.__name__}, which another process could not find")


def constant_from_data(data: Any) -> Any:
    match data:
        case ["int", text]:
            return int(text, 16)
        case ["float", text]:
            return struct.unpack("d", bytes.fromhex(text))[0]
        case ["bytes", text]:
            return bytes.fromhex(text)
        case ["tuple" | "Size" as kind, *items]:
            return (tuple if kind == "tuple" else torch.Size)(map(constant_from_data, items))
        case ["complex" | "slice" | "range" as kind, *parts]:
            return getattr(builtins, kind)(*map(constant_from_data, parts))
        case ["device", text]:
            return torch.device(text)
        case ["torch", name] if type(vars(torch)[name]) in _TORCH_CONSTANTS:
            return vars(torch)[name]
        case ["numpy", char, text]:
            return numpy.frombuffer(bytes.fromhex(text), char)[0]
        case ["dtype", char]:
            return numpy.dtype(char)
        case None | bool() | int() | str():
            return data
    raise ValueError("expected a constant")


class References:
    """Refers to the objects of one artifact. Most have been met by a guard, and are known by their number."""

    def __init__(self) -> None:
        self.fingerprints = Fingerprints()

    def as_data(self, value: Any) -> Any:
        """Raises NotStorable."""
        if (number := self.fingerprints.number_of(value)) is not None:
            return ["object", number]
        if type(value) is tuple:
            return ["tuple", *map(self.as_data, value)]
        if address := _address_of(value):
            return ["found", address, self.fingerprints.of(value)]
        return constant_as_data(value)

    def from_data(self, data: Any) -> Any:
        """Raises DoesNotFit, or LookupError if a module is not imported."""
        match data:
            case ["object", int(number)]:
                return self.fingerprints.objects[number]
            case ["tuple", *items]:
                return tuple(map(self.from_data, items))
            case ["found", address, fingerprint]:
                if self.fingerprints.of(value := _found_at(address)) != fingerprint:
                    raise DoesNotFit(f"{'.'.join(address[1:])} has changed")
                return value
        return constant_from_data(data)

    def function_as_data(self, function: Any) -> Any:
        """Raises NotStorable."""
        if name := functions.name_of(function):
            return name
        if type(function) is functools.partial:
            arguments = [self._argument_as_data(each) for each in function.args]
            keywords = {name: self.as_data(each) for name, each in function.keywords.items()}
            return ["partial", self.function_as_data(function.func), arguments, keywords]
        if type(function) is types.MethodWrapperType and type(function.__self__) in _SLOTS:
            slot = function.__self__
            return ["slot", self.as_data(slot.__objclass__), slot.__name__, function.__name__]  # type: ignore[attr-defined]
        if _is_called_as_found(function):
            return ["found", self.as_data(function)]
        name = getattr(function, "__qualname__", type(function).__name__)
        raise NotStorable(f"each call needs {name}(), which a stored trace may not name")

    def function_from_data(self, data: Any) -> Any:
        match data:
            case ["partial", function, arguments, keywords]:
                arguments = [self._argument_from_data(each) for each in arguments]
                keywords = {name: self.from_data(each) for name, each in keywords.items()}
                return functools.partial(self.function_from_data(function), *arguments, **keywords)
            case ["slot", owner, name, "__get__" | "__set__" | "__delete__" as method]:
                if type(slot := vars(self.from_data(owner))[name]) in _SLOTS:
                    return getattr(slot, method)
            case ["found", reference] if _is_called_as_found(function := self.from_data(reference)):
                return function
            case str():
                return functions.named(data)
        raise ValueError("expected a function that a stored trace may name")

    def _argument_as_data(self, value: Any) -> Any:
        """An argument that is bound in a partial may be called in turn."""
        return {"function": self.function_as_data(value)} if callable(value) else self.as_data(value)

    def _argument_from_data(self, data: Any) -> Any:
        return self.function_from_data(data["function"]) if type(data) is dict else self.from_data(data)


def _is_called_as_found(function: Any) -> bool:
    """The user's own cached functions, which guards call, and the classes of torch's named results."""
    return type(function) is _CACHED_FUNCTION or (type(function) is type and hasattr(function, "n_fields"))


def _address_of(value: Any) -> list[str] | None:
    kind, candidates = type(value), [["known", name] for name, each in _WELL_KNOWN.items() if each is value]
    if issubclass(kind, types.ModuleType):
        candidates.append(["named", vars(value).get("__name__", "")])
    elif issubclass(kind, (type, types.FunctionType)) and str(value.__module__).partition(".")[0] in _TRUSTED_PACKAGES:
        candidates.append(["named", value.__module__, *value.__qualname__.split(".")])
    for address in candidates:
        try:
            if _found_at(address) is value:
                return address
        except (LookupError, TypeError):
            continue
    return None


def _found_at(address: list[str]) -> Any:
    """It imports nothing, and runs no `__getattr__`."""
    kind, first, *path = address
    return functools.reduce(
        lambda owner, name: vars(owner)[name], path, (_WELL_KNOWN if kind == "known" else sys.modules)[first]
    )
