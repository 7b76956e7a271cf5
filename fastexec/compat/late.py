"""Acts when a module is imported, so that `import fastexec` need not import it."""

import contextlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fastexec.compat.probe import Needs


class _Watcher:
    """A finder that only decorates what the others find. Looking for a module without importing it does nothing."""

    def __init__(self) -> None:
        self.waiting: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {}

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        others = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None:
            spec.loader = _Loader(spec.loader, *self.waiting[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, then: Callable[[], Any], within: Callable[[], Any]) -> None:
        self._loader, self._then, self._within = loader, then, within

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._within():
            self._loader.exec_module(module)
        _watcher.waiting.pop(module.__name__, None)
        self._then()


_watcher = _Watcher()
sys.meta_path.insert(0, _watcher)


def once_imported(name: str, then: Callable[[], Any], within: Callable[[], Any] = contextlib.nullcontext) -> None:
    """Call `then` now if that module is there, and else as the last step of its import, which runs in `within()`."""
    if name in sys.modules:
        then()
    else:
        _watcher.waiting[name] = then, within


def register_backends(**backends: Callable[..., Any]) -> None:
    """Importing Dynamo takes as long as importing torch."""

    def register() -> None:
        needs = Needs("backends are found by entry point only")
        known = needs("torch._dynamo.backends.registry:_BACKENDS")
        add = needs("torch._dynamo.backends.registry:register_backend")
        for name, backend in backends.items():
            if needs.met and name not in known:  # or it has come from our entry point, which Dynamo registers itself
                add(backend, name=name)

    once_imported("torch._dynamo.backends.registry", register)
