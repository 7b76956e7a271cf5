"""Loads the native library."""

import functools
import importlib.machinery
import importlib.util
from types import ModuleType

import torch

from fastexec.errors import CompileError
from fastexec.runtime import build


def instruction_set() -> str:
    """The one that torch's own kernels use, which ATEN_CPU_CAPABILITY can lower."""
    found = torch.backends.cpu.get_cpu_capability().lower()
    return found if found in build.INSTRUCTION_SETS else "portable"


@functools.cache
def _outcome(room: str) -> ModuleType | str:
    part = build.extension(room)
    try:
        path = str(build.path_of(part))
        loader = importlib.machinery.ExtensionFileLoader(part.name, path)
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(part.name, loader, origin=path))
        loader.exec_module(module)
        return module
    except CompileError as error:
        return str(error)
    except ImportError as error:
        return f"its native library failed to load ({error})"


def extension(room: str) -> ModuleType:
    """The C++ of a room, as a module. Raises CompileError with the cause, which is looked into only once."""
    outcome = _outcome(room)
    if isinstance(outcome, str):
        raise CompileError(outcome)
    return outcome


@functools.cache
def _kernels(instruction_set: str) -> str:
    return str(build.path_of(build.kernels(instruction_set)))


def runtime() -> tuple[ModuleType, str]:
    """The module that runs programs, and the path of the kernels for this processor. Raises CompileError."""
    return extension("runtime"), _kernels(instruction_set())
