"""Lets a model's other methods, such as `predict` and `generate`, reach the jitted `forward`.

They get a double for `self`: an object of a subclass of the model's class, with the model's own `__dict__`.
"""

import functools
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from fastexec.compat import torch_modules
from fastexec.compat.thunder_core import is_tracing, thunder
from fastexec.errors import FallbackWarning

_HEAP_TYPE = 1 << 9


@dataclass
class _Parts:
    model: torch.nn.Module
    jitted: torch.nn.Module
    was_called: bool = False

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.was_called = True
        return self.jitted(*args, **kwargs)


class _Double:
    """It comes before the model's class among the bases."""

    __slots__ = ()
    fastexec_parts: _Parts

    def __init_subclass__(cls) -> None:
        """The model's class is not told, since it may keep a registry."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fastexec_parts.call(args, kwargs)

    @property
    def forward(self) -> Callable[..., Any]:
        parts, own = self.fastexec_parts, self.fastexec_parts.model.forward

        @functools.wraps(own)  # `generate` reads its signature
        def forward(*args: Any, **kwargs: Any) -> Any:
            return parts.call(args, kwargs) if _call_is_just(own, parts.model) else own(*args, **kwargs)

        return forward

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.fastexec_parts.model)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.fastexec_parts.model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.fastexec_parts.model, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fastexec_parts.model.__reduce_ex__(protocol)

    def __eq__(self, other: object) -> bool:
        return self.fastexec_parts.model == (other.fastexec_parts.model if isinstance(other, _Double) else other)

    def __hash__(self) -> int:
        return hash(self.fastexec_parts.model)

    def __del__(self) -> None:
        """The model lives on."""


def _call_is_just(forward: Any, model: torch.nn.Module) -> bool:
    """The jitted module stands for the whole call, with its hooks."""
    hooks = [*(vars(model)[name] for name in torch_modules.HOOKS), *torch_modules.GLOBAL_HOOKS.values()]
    return model.forward == forward and type(model).__call__ is torch.nn.Module.__call__ and not any(hooks)


def _from_model(slot: Any) -> property:
    return property(lambda self: slot.__get__(self.fastexec_parts.model))


@functools.lru_cache(maxsize=64)
def _class_of_doubles(cls: type) -> Any:
    members = (each for base in cls.__mro__ for each in vars(base).items())
    names = {name: _from_model(each) for name, each in members if type(each) is types.MemberDescriptorType}
    names |= {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls)(cls.__name__, (_Double, cls), {"__slots__": ("fastexec_parts",), **names})


def on_double(method: types.MethodType, jitted: torch.nn.Module) -> Callable[..., Any]:
    """`method`, which is bound to the model, bound to a double instead."""
    if torch.compiler.is_compiling() or is_tracing():
        return method
    model: Any = method.__self__
    cls: Any = type(model)
    parts, double = _Parts(model, jitted), model
    if all(base.__flags__ & _HEAP_TYPE for base in cls.__mro__[:-1]):  # else it has state that cannot be shared
        double = object.__new__(_class_of_doubles(cls))
        object.__setattr__(double, "__dict__", vars(model))
        object.__setattr__(double, "fastexec_parts", parts)

    @functools.wraps(method.__func__)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return method(*args, **kwargs)
        result = method.__func__(self, *args, **kwargs)
        if not (parts.was_called or isinstance(result, types.GeneratorType)):
            _tell_if_it_computes(call.__name__, jitted, [*args, *kwargs.values()])
        return jitted if result is self else result

    return types.MethodType(call, double)


def _tell_if_it_computes(name: str, jitted: torch.nn.Module, arguments: list[Any]) -> None:
    reason, reasons = f"{name}() did not reach the jitted forward()", thunder.compile_stats(jitted).fallback_reasons
    has_data = any(isinstance(each, (torch.Tensor, numpy.ndarray)) for each in arguments)
    if (has_data or name in ("predict", "generate")) and reason not in reasons:
        reasons.append(reason)
        message = f"{reason}, so it ran as the original method. Jit the methods that do its work, "
        warnings.warn(f"{message}as in model.method = fastexec.jit(model.method).", FallbackWarning, stacklevel=3)


#: A trace goes through `forward` anyway.
LOOKASIDES = {on_double: lambda method, jitted: method}
