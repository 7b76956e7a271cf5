"""Builds and loads CPython extensions."""

import importlib.machinery
import importlib.util
import os
import threading
from types import ModuleType

from fastexec.compat import inductor_runtime
from fastexec.compiler.region import CompileError, summarize
from fastexec.compiler.toolchain import EXTENSION_FLAGS, build_library, text_of

_loaded: dict[tuple[str, str], ModuleType] = {}
_loading = threading.Lock()


def load_extension(name: str, cpp_text: str) -> ModuleType:
    """Return the module that `cpp_text` defines with PyInit_<name>, built once for this machine.

    The text may use torch's and c10's headers. tensor.h comes before it, with a much lighter way to a TensorImpl
    than python_variable.h.
    """
    with _loading:
        if (name, cpp_text) not in _loaded:
            _loaded[name, cpp_text] = _load(name, cpp_text)
        return _loaded[name, cpp_text]


def runtime() -> ModuleType:
    """Return the extension that checks a region's inputs, allocates its outputs and calls its code."""
    return load_extension("fastexec_runtime", text_of("runtime.cpp"))


def _load(name: str, cpp_text: str) -> ModuleType:
    offset = inductor_runtime.impl_offset()
    if offset is None:
        raise CompileError("this version of torch lays out its Tensor objects in an unknown way")
    source = f"#define FASTEXEC_IMPL_OFFSET {offset}\n{text_of('tensor.h')}\n{cpp_text}"
    path = build_library(source, EXTENSION_FLAGS)
    loader = importlib.machinery.ExtensionFileLoader(name, path)
    try:
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=path))
        loader.exec_module(module)
    except ImportError as error:
        raise CompileError(f"loading {name} failed with {summarize(error)}") from error
    return module


def _after_fork() -> None:
    global _loading
    _loading = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
