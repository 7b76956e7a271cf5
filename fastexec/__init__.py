"""Lightning Thunder executors that remove the host overhead of small PyTorch programs.

Import this before Thunder: it repairs Thunder's import on current torch. All else is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fastexec.api import backend
from fastexec.compat import dynamo_frames, late, thunder_import, versions
from fastexec.errors import FallbackError, FallbackWarning, SlowPathWarning

if TYPE_CHECKING:
    from fastexec.api.explanation import explain
    from fastexec.api.jitting import jit
    from fastexec.ops import custom_op
    from fastexec.state import no_autocast
    from fastexec.thunder.executors import compile_executor, executor

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "SlowPathWarning",
    "compile_executor",
    "custom_op",
    "executor",
    "explain",
    "jit",
    "no_autocast",
]

_WITHOUT_THUNDER = {"custom_op": "ops", "no_autocast": "state"}
_WITH_THUNDER = {
    "compile_executor": "thunder.executors",
    "executor": "thunder.executors",
    "explain": "api.explanation",
    "jit": "api.jitting",
}


def __getattr__(name: str) -> Any:
    if name in _WITHOUT_THUNDER:
        home = importlib.import_module(f"fastexec.{_WITHOUT_THUNDER[name]}")
    elif name in _WITH_THUNDER:
        home = thunder_import.after_thunder(_WITH_THUNDER[name])
    else:
        raise AttributeError(f"module 'fastexec' has no attribute {name!r}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


versions.require_supported(versions.installed_versions())
late.register_backends(fastexec=backend.lean_backend, fastexec_compile=backend.compile_backend)
late.once_imported(
    "torch._dynamo",
    lambda: dynamo_frames.adapt_tracing_for(
        (backend.lean_backend, backend.compile_backend), backend.may_trace_recurrent_layers
    ),
)
# Whoever imports Thunder, we or the user, it is ready for our executors by the end of that import.
late.once_imported("fastexec.compat.thunder_core", lambda: importlib.import_module("fastexec.api.registration"))
late.once_imported("thunder", lambda: importlib.import_module("fastexec.compat.thunder_core"), thunder_import.repaired)
# A traced function may read these names, and a trace cannot import.
late.once_imported("fastexec.api.jitting", lambda: [*map(__getattr__, _WITHOUT_THUNDER | _WITH_THUNDER)])
