"""Lightning Thunder executors that remove the host overhead of small PyTorch programs.

Import this before Thunder: it repairs Thunder's import on current torch. All else is imported on first use, even
torch, which a process that only loads an exported file never needs.
"""

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

from fastexec.api import backend
from fastexec.api.shipping import export, load
from fastexec.compat import late
from fastexec.errors import ExportError, ExportWarning, FallbackError, FallbackWarning, LoadError, SlowPathWarning

if TYPE_CHECKING:
    from fastexec.api.explanation import explain
    from fastexec.api.jitting import jit
    from fastexec.entry.executors import compile_executor, executor
    from fastexec.ops import custom_op
    from fastexec.state import no_autocast

__all__ = [
    "ExportError",
    "ExportWarning",
    "FallbackError",
    "FallbackWarning",
    "LoadError",
    "SlowPathWarning",
    "compile_executor",
    "custom_op",
    "executor",
    "explain",
    "export",
    "jit",
    "load",
    "no_autocast",
]

_WITHOUT_THUNDER = {"custom_op": "ops", "jit": "api.jitting", "no_autocast": "state"}
_WITH_THUNDER = {
    "compile_executor": "entry.executors",
    "executor": "entry.executors",
    "explain": "api.explanation",
}


def __getattr__(name: str) -> Any:
    if name in _WITHOUT_THUNDER:
        _require_supported_versions()
        home = importlib.import_module(f"fastexec.{_WITHOUT_THUNDER[name]}")
    elif name in _WITH_THUNDER:
        home = _compat("thunder_import").after_thunder(_WITH_THUNDER[name])
    else:
        raise AttributeError(f"module 'fastexec' has no attribute {name!r}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _compat(name: str) -> Any:
    return importlib.import_module(f"fastexec.compat.{name}")


@functools.cache
def _require_supported_versions() -> None:
    versions = _compat("versions")
    versions.require_supported(versions.installed_versions())


def _repairing_thunder() -> Any:
    _require_supported_versions()
    return _compat("thunder_import").repaired()


# Without torch, the check waits for the first thing that needs it: one of our names, Thunder, or a backend.
if "torch" in sys.modules:
    _require_supported_versions()
late.once_imported("fastexec.api.graphs", _require_supported_versions)
late.register_backends(fastexec=backend.lean_backend, fastexec_compile=backend.compile_backend)
late.once_imported(
    "torch._dynamo",
    lambda: _compat("dynamo_frames").adapt_tracing_for(
        (backend.lean_backend, backend.compile_backend), backend.may_trace_recurrent_layers
    ),
)
# Whoever imports Thunder, we or the user, it is ready for our executors by the end of that import.
late.once_imported("fastexec.compat.thunder_core", lambda: importlib.import_module("fastexec.api.registration"))
late.once_imported("thunder", lambda: _compat("thunder_core"), _repairing_thunder)
# A traced function may read these names, and a trace cannot import.
late.once_imported("fastexec.api.with_thunder", lambda: [*map(__getattr__, _WITHOUT_THUNDER | _WITH_THUNDER)])
