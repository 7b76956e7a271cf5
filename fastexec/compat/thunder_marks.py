"""The attributes by which Thunder knows a jitted function or module. It does not import Thunder."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

#: What a ThunderModule keeps for itself.
MODULE_SLOTS = ("_model", "_forward_fn", "_overrides_parameters", "_overrides_buffers", "_module_cache", "_null")
#: The methods that a ThunderModule has and other modules lack.
MODULE_METHODS = ("set_buffer", "no_sync", "original_state_dict")
#: Thunder's interpreter reads the function in this attribute instead of the callable that has it.
INTERPRET_AS = "__thunder_interpreter_orig_fn"
MARK_SLOTS = ("_lc_cd", "_lc_cs", "_lc_transforms")
#: The classes of jitted functions and modules. Each is added where it is defined or imported.
JITTED_CLASSES: list[type] = []


def imported_core() -> Any:
    """The module `thunder_core` if Thunder has been imported, and else None."""
    return sys.modules.get("fastexec.compat.thunder_core")


def is_tracing() -> bool:
    """Whether Thunder's own tracer is running."""
    ask = getattr(imported_core(), "is_tracing", None)
    return ask is not None and bool(ask())


def is_jitted_object(value: Any) -> bool:
    return issubclass(type(value), tuple(JITTED_CLASSES))


def original_of(jitted: Any) -> Any:
    """What was jitted, given one of the JITTED_CLASSES or a function that Thunder has marked."""
    if isinstance(jitted, torch.nn.Module):
        return jitted._model
    return vars(jitted)["__wrapped__"] if isinstance(jitted, functools.partial) else jitted._lc_cd.fn


def has_transforms(jitted: Any) -> bool:
    """One that has no marks yet has none."""
    try:
        return bool(object.__getattribute__(jitted, "_lc_transforms"))
    except AttributeError:
        return False


def stats_of(jitted: Any) -> Any:
    return jitted._lc_cs


def module_parts(module: Any) -> tuple[torch.nn.Module, dict[str, Any], dict[str, Any]]:
    """The model, and the parameters and buffers that transforms have put in the place of its own."""
    return module._model, module._overrides_parameters, module._overrides_buffers


def python_entry(module: Any) -> Callable[..., Any]:
    return module._forward_fn


def fill_module(module: torch.nn.Module, model: torch.nn.Module, entry: Callable[..., Any], *overrides: Any) -> None:
    """Unlike Thunder's constructor, this takes no snapshot of the model."""
    for name, value in zip(MODULE_SLOTS, (model, entry, *overrides, {}, object()), strict=True):
        object.__setattr__(module, name, value)
