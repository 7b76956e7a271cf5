"""What `thunder.jit` makes and keeps: its compile data, its marks and its module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.compat.thunder_core import CACHE_OPTIONS, CompileData, CompileStats, ThunderModule, stock_jit

from thunder.core.langctxs import Languages, resolve_language
from thunder.core.options import SHARP_EDGES_OPTIONS

#: What a ThunderModule keeps for itself.
MODULE_SLOTS = ("_model", "_forward_fn", "_overrides_parameters", "_overrides_buffers", "_module_cache", "_null")
#: Thunder's interpreter reads the function in this attribute instead of the callable that has it.
INTERPRET_AS = "__thunder_interpreter_orig_fn"
MARK_SLOTS = ("_lc_cd", "_lc_cs", "_lc_transforms")


def prepare(fn: Any, options: dict[str, Any]) -> tuple[Callable[..., Any], CompileData, CompileStats]:
    """Have Thunder check the options. Returns its own entry for `fn`, which shares the compile data and statistics."""
    transforms = list(options.get("transforms") or ())
    stock = stock_jit(fn, **options | {"transforms": []})
    data, stats = stock._lc_cd, stock._lc_cs
    # Added afterwards, so that Thunder does not apply them to a module of its own.
    data.transforms += transforms
    return (stock._forward_fn if isinstance(stock, ThunderModule) else stock), data, stats


def mark(jitted: Any, data: CompileData | None, stats: CompileStats) -> None:
    """Let `thunder.last_traces`, `add_transform` and their kin accept `jitted`."""
    jitted._lc_cd, jitted._lc_cs, jitted._lc_transforms = data, stats, list(data.transforms) if data else []
    if isinstance(jitted, ThunderModule) and data is not None:
        data._thunder_module_map[id(data.fn)] = jitted


def needs_thunders_tracer(data: CompileData) -> bool:
    """Options that are about Thunder's tracer itself."""
    return data.langctx is not resolve_language(Languages.TORCH) or data.sharp_edges is not SHARP_EDGES_OPTIONS.ALLOW


def caches(data: CompileData) -> bool:
    return data.cache_option is not CACHE_OPTIONS.NO_CACHING


def is_symbolic(data: CompileData) -> bool:
    return data.cache_option is CACHE_OPTIONS.SYMBOLIC_VALUES


def with_constant_values(data: CompileData) -> CompileData:
    """Our proxies have plain sizes, which Thunder's symbols accept only under the default cache option."""
    if not is_symbolic(data):
        return data
    plain = CompileData.__new__(CompileData)
    vars(plain).update(vars(data), cache_option=CACHE_OPTIONS.CONSTANT_VALUES)
    return plain


def module_parts(module: ThunderModule) -> tuple[torch.nn.Module, dict[str, Any], dict[str, Any]]:
    """The model, and the parameters and buffers that transforms have put in the place of its own."""
    return module._model, module._overrides_parameters, module._overrides_buffers


def python_entry(module: ThunderModule) -> Callable[..., Any]:
    return module._forward_fn


def fill_module(module: ThunderModule, model: torch.nn.Module, entry: Callable[..., Any], *overrides: Any) -> None:
    """Unlike Thunder's constructor, this takes no snapshot of the model."""
    for name, value in zip(MODULE_SLOTS, (model, entry, *overrides, {}, object()), strict=True):
        object.__setattr__(module, name, value)


def transforms_without(data: CompileData, kinds: Sequence[type]) -> list[Any]:
    return [each for each in data.transforms if not isinstance(each, tuple(kinds))]
