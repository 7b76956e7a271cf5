"""What jitting a function returns."""

import functools
import pkgutil
import types
from collections.abc import Callable
from typing import Any

from fastexec.compat import thunder_marks


class JittedFunction(functools.partial[Any]):
    """To tracers, a partial of the hot function. Unlike that function, it pickles."""

    # As a slot, `__call__` reaches the entry with no Python frame in between.
    __slots__ = ("__call__", "fastexec_add_thunder")

    #: Set if it was jitted before Thunder was imported.
    fastexec_add_thunder: Callable[[], Any]
    fastexec_rebuild: Callable[..., Any]
    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __getattr__(self, name: str) -> Any:
        """Only Thunder can make its marks."""
        if name in thunder_marks.MARK_SLOTS:
            self.fastexec_add_thunder()
        return object.__getattribute__(self, name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property
    def __self__(self) -> Any:
        return self.__wrapped__.__self__  # type: ignore[attr-defined]

    @property
    def __func__(self) -> Callable[..., Any]:
        """A jitted method can be taken apart and bound again, as an LR scheduler does with `optimizer.step`."""
        method: Any = self.__wrapped__

        @functools.wraps(method.__func__)
        def function(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs) if owner is method.__self__ else method.__func__(owner, *args, **kwargs)

        return function

    def __reduce__(self) -> Any:
        """By name if it took the place of a function, as a decorator does; else jitted afresh."""
        try:
            if pkgutil.resolve_name(f"{self.__module__}:{self.__qualname__}") is self:
                return self.__qualname__
        except (AttributeError, ImportError, ValueError):
            pass
        return self.fastexec_rebuild, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"<jitted {self.__wrapped__!r}>"


thunder_marks.JITTED_CLASSES.append(JittedFunction)
