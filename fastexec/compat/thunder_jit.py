"""What `thunder.jit` makes and keeps: its compile data, its marks and its module."""

from collections.abc import Callable, Sequence
from typing import Any

from fastexec.compat.thunder_core import CACHE_OPTIONS, CompileData, CompileStats, ThunderModule, stock_jit

from thunder.core.langctxs import Languages, resolve_language
from thunder.core.options import SHARP_EDGES_OPTIONS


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


def transforms_without(data: CompileData, kinds: Sequence[type]) -> list[Any]:
    return [each for each in data.transforms if not isinstance(each, tuple(kinds))]
