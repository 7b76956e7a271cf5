"""The key of the region cache: all that decides a region's code."""

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fastexec.compat import inductor_runtime
from fastexec.compiler import machine
from fastexec.compiler.region import Region, Spec
from fastexec.compiler.settings import PINNED

logger = logging.getLogger("fastexec")

_IMMUTABLE = (type(None), bool, int, float, str, bytes, torch.dtype)
# Settings that do not reach a region's code. Lowering or Inductor itself assigns some of them.
_IRRELEVANT_PREFIXES = (
    "allow_buffer_reuse",
    "aot_inductor.",
    "autotune_local_cache",
    "autotune_remote_cache",
    "compile_threads",
    "cpp.threads",
    "fx_graph_",
    "trace.",
    "worker_",
)


class Key(NamedTuple):
    """A digest, and the immutable values that it was made from."""

    digest: str
    components: dict[str, Any]


class _Opaque(Exception):
    """A setting holds an object, such as a custom pass, whose effect on the code cannot be told."""


def key_of(region: Region, inputs: Sequence[Spec], native: bool, threads: int) -> Key | None:
    """Return the key of a region under the present settings, or None if it cannot be cached."""
    if not inductor_runtime.CONFIG.met:
        return None
    try:
        config = changed_config()
    except _Opaque as opaque:
        logger.info("regions are not cached while Inductor's config holds %s", opaque)
        return None
    components = {
        "source": region.source,
        "inputs": tuple(inputs),
        "schemas": region.schemas,
        "bumps": region.bumps,
        "options": (("native", native), ("threads", threads)),
        "torch config": _torch_config(),
        "inductor defaults": _defaults_digest(),
        "inductor config": config,
        "versions": (*machine.versions(), machine.own_version()),
        "cpu": machine.cpu(),
        "accelerators": _accelerators(inputs),
    }
    key = Key(machine.digest(repr(components)), components)
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("region cache key %s:\n%s", key.digest[:12], "\n".join(debug_lines(key)))
    return key


def debug_lines(key: Key) -> Iterator[str]:
    """Yield a line for each item of each component, with a digest, for comparing the logs of two processes."""
    for component, value in key.components.items():
        for position, item in enumerate(_items(value)):
            yield f"[{machine.digest(repr(item))[:8]}] {component}[{position}]: {item}"


def log_miss(key: Key, cached: Iterable[Key]) -> None:
    """At DEBUG, say how `key` differs from the nearest of the `cached` ones."""
    if not logger.isEnabledFor(logging.DEBUG):
        return
    nearest = min((list(_differences(other, key)) for other in cached), key=len, default=["nothing is in memory"])
    logger.debug("region cache miss for %s: %s", key.digest[:12], "; ".join(nearest))


def _differences(old: Key, new: Key) -> Iterator[str]:
    for component, value in new.components.items():
        if old.components[component] != value:
            before, after = _items(old.components[component]), _items(value)
            gone, come = [item for item in before if item not in after], [item for item in after if item not in before]
            yield f"{component} differed: {(gone or before)[:3]} became {(come or after)[:3]}"


def _items(value: Any) -> Sequence[Any]:
    return value.splitlines() if isinstance(value, str) else value


def changed_config() -> tuple[tuple[str, Any], ...]:
    """Return the Inductor settings that differ from their defaults. Only mutable values are copied."""
    defaults = inductor_runtime.config_defaults()
    # Merely reading a mutable setting makes torch store a copy of its default, which is no change.
    return tuple(
        (name, _frozen(name, value))
        for name, value in inductor_runtime.config_overrides()
        if value != defaults[name] and _is_relevant(name)
    )


def _is_relevant(name: str) -> bool:
    return name not in PINNED and not name.startswith(_IRRELEVANT_PREFIXES)


def _frozen(name: str, value: Any) -> Any:
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, dict):
        return tuple((_frozen(name, key), _frozen(name, item)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return tuple(sorted((_frozen(name, item) for item in value), key=repr))
    if isinstance(value, tuple | list):
        items = tuple(_frozen(name, item) for item in value)
        return value if items == value else items
    raise _Opaque(f"{type(value).__name__} in {name}")


@functools.cache
def _defaults_digest() -> str:
    """Defaults come from the environment too, so they may differ between two processes of one torch."""
    values = []
    for name, value in inductor_runtime.config_defaults().items():
        # An object among the defaults comes from torch's source, which the version covers.
        try:
            values.append((name, _frozen(name, value) if _is_relevant(name) else None))
        except _Opaque:
            continue
    return machine.digest(repr(values))


def _torch_config() -> tuple[tuple[str, Any], ...]:
    """The global state that tracing reads. Attention's switches live under cuda, but hold for the CPU too."""
    return (
        ("default dtype", torch.get_default_dtype()),
        ("default device", torch.get_default_device()),
        ("deterministic", torch.are_deterministic_algorithms_enabled()),
        ("mkldnn", torch.backends.mkldnn.enabled),
        ("cudnn", torch.backends.cudnn.enabled),
        ("cuda matmul precision", torch.backends.cuda.matmul.fp32_precision),
        ("flash attention", torch.backends.cuda.flash_sdp_enabled()),
        ("efficient attention", torch.backends.cuda.mem_efficient_sdp_enabled()),
        ("cudnn attention", torch.backends.cuda.cudnn_sdp_enabled()),
        ("math attention", torch.backends.cuda.math_sdp_enabled()),
        ("half math attention", torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()),
    )


def _accelerators(inputs: Sequence[Spec]) -> tuple[str, ...]:
    devices = {spec.device for spec in inputs if spec.device.type != "cpu"}
    return tuple(sorted(map(machine.accelerator, devices)))
