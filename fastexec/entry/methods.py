"""Lets a model's other methods, such as `predict` and `generate`, reach the jitted `forward`.

They get a double for `self`: an object of a subclass of the model's class, with the model's own `__dict__`.
"""

import functools
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from fastexec.compat import torch_modules
from fastexec.compat.thunder_marks import is_jitted_object, is_tracing, stats_of
from fastexec.errors import FallbackWarning

_HEAP_TYPE = 1 << 9
#: A submodule that runs outside the jitted `forward` is worth a warning if it has this share of the weights.
_LARGE_SHARE = 0.1
#: The most ways of calling its methods that are watched, for one module.
_MOST_WATCHED = 64


class _Watch:
    """Finds a large submodule that a method calls by itself, where the jitted `forward` does not cover it.

    It is a profile function, and not a hook, so that the model, its guards and other threads see no change.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.found: str | None = None
        self._names = {id(module): name for name, module in _large_submodules(model)}
        self._thread = threading.get_ident()
        self._is_on = False

    def switch(self, is_on: bool) -> bool:
        """Returns whether it was on."""
        was_on = self._is_on
        if threading.get_ident() == self._thread and (was_on or sys.getprofile() is None):
            self._is_on = is_on and self.found is None and bool(self._names)
            sys.setprofile(self._note if self._is_on else None)
        return was_on

    def _note(self, frame: types.FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if event == "call" and code.co_name == "forward" and code.co_argcount:
            self.found = self._names.get(id(frame.f_locals.get(code.co_varnames[0])))
            if self.found is not None:
                self.switch(False)


def _large_submodules(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Those that are not jitted themselves, nor part of one that is."""

    def weights(module: torch.nn.Module) -> int:
        return sum(each.numel() for each in module.parameters() if not torch.nn.parameter.is_lazy(each))

    least, pending = _LARGE_SHARE * weights(model), list(model.named_children())
    for name, module in pending:
        if not (is_jitted_object(module) or is_jitted_object(module.forward)) and weights(module) >= least:
            yield name, module
            pending += [(f"{name}.{inner}", child) for inner, child in module.named_children()]


@dataclass
class _Parts:
    """What a double stands for, and what it has seen of the method that it was made for."""

    model: torch.nn.Module
    jitted: torch.nn.Module
    was_called: bool = False
    watch: _Watch | None = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.was_called, watch = True, self.watch
        if watch is None:
            return self.jitted(*args, **kwargs)
        was_on = watch.switch(False)
        try:
            return self.jitted(*args, **kwargs)
        finally:
            watch.switch(was_on)


class _ModelProxy:
    """Stands for the model as `self`, and sends calls to the jitted module. It precedes the model's class as a base."""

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
        return self.fastexec_parts.model == (other.fastexec_parts.model if isinstance(other, _ModelProxy) else other)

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
    return type(cls)(cls.__name__, (_ModelProxy, cls), {"__slots__": ("fastexec_parts",), **names})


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
        return _run_method(method, self, parts, args, kwargs)

    return types.MethodType(call, double)


def _run_method(method: Any, double: Any, parts: _Parts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run it on the double, and warn once if much of its work has not reached the jitted module."""
    jitted, name, watch = parts.jitted, method.__name__, None
    if _is_new_use(jitted, (name, len(args), *kwargs)):
        watch = parts.watch = _Watch(parts.model)
        watch.switch(True)
    try:
        result = method.__func__(double, *args, **kwargs)
    finally:
        if watch is not None:
            parts.watch = None
            watch.switch(False)
    if not (parts.was_called or isinstance(result, types.GeneratorType)) and _may_compute(name, args, kwargs):
        remedy = "Jit the methods that do its work, as in model.method = fastexec.jit(model.method)."
        _tell(jitted, f"{name}() did not reach the jitted forward()", f"so it ran as the original method. {remedy}")
    elif watch is not None and watch.found is not None:
        part = "model" + "".join(f"[{each}]" if each.isdigit() else f".{each}" for each in watch.found.split("."))
        remedy = f"Jit it too, as in {part}.forward = fastexec.jit({part}.forward)."
        _tell(jitted, f"{name}() calls {watch.found} outside the jitted forward()", f"so that ran eagerly. {remedy}")
    return jitted if result is double else result


def _is_new_use(jitted: Any, use: tuple[Any, ...]) -> bool:
    """Watching slows a call, so only the first with each set of arguments is watched."""
    seen = jitted.fastexec_watched
    if use in seen or len(seen) >= _MOST_WATCHED:
        return False
    seen.add(use)
    return True


def _may_compute(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    has_data = any(isinstance(each, (torch.Tensor, numpy.ndarray)) for each in (*args, *kwargs.values()))
    return has_data or name in ("predict", "generate")


def _tell(jitted: torch.nn.Module, reason: str, rest: str) -> None:
    reasons = stats_of(jitted).fallback_reasons
    if reason not in reasons:
        reasons.append(reason)
        warnings.warn(f"{reason}, {rest}", FallbackWarning, stacklevel=4)


#: A trace goes through `forward` anyway.
LOOKASIDES: dict[Any, Callable[..., Any]] = {
    on_double: lambda method, jitted: method,
    _run_method: lambda method, double, parts, args, kwargs: method(*args, **kwargs),
}
