"""Loads the native library."""

import ctypes
import functools
import importlib.machinery
import importlib.util
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fastexec.errors import CompileError
from fastexec.runtime import build


def instruction_set() -> str:
    """The one that torch's own kernels use, which ATEN_CPU_CAPABILITY can lower."""
    found = torch.backends.cpu.get_cpu_capability().lower()
    return found if found in build.INSTRUCTION_SETS else "portable"


def _load_extension(name: str, path: Path) -> ModuleType:
    loader = importlib.machinery.ExtensionFileLoader(name, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader, origin=str(path)))
    loader.exec_module(module)
    return module


def _load_kernels(path: Path) -> str:
    """The runtime opens the file by its path. Opening it here first finds out whether that will work."""
    ctypes.CDLL(str(path))
    return str(path)


@functools.cache
def _outcome(part: build.Part) -> Any:
    """What the part loads as, or else the CompileError. A build that has failed is thus not tried on each trace."""
    load = functools.partial(_load_extension, part.name) if part.uses_torch else _load_kernels
    try:
        return build.loaded(part, load)
    except CompileError as error:
        return CompileError(str(error))  # without its traceback, which would keep the caller's frames alive


def _loaded(part: build.Part) -> Any:
    outcome = _outcome(part)
    if isinstance(outcome, CompileError):
        raise CompileError(str(outcome))
    return outcome


@functools.cache
def extension(room: str) -> ModuleType:
    """The C++ of a room, as a module. Raises CompileError with the cause, which is looked into only once."""
    return _loaded(build.extension(room))


@functools.cache
def _kernels(instruction_set: str) -> str:
    return _loaded(build.kernels(instruction_set))


def runtime() -> tuple[ModuleType, str]:
    """The module that runs programs, and the path of the kernels for this processor. Raises CompileError."""
    return extension("runtime"), _kernels(instruction_set())
