"""The private names that a cached region needs. None of them imports Inductor's lowering or its C++ builder."""

import ctypes
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from fastexec.compat.probe import probe

_UNLINKED = "regions run through Inductor's Python wrapper"
_UNCACHED = "compiled regions are not cached"

_reinterpret_tensor = probe("torch._C:_dynamo.guards._reinterpret_tensor", without=_UNLINKED)
_empty_strided_cpu = probe("torch._C:_dynamo.guards._empty_strided_cpu", without=_UNLINKED)
_assert_size_stride = probe("torch._C:_dynamo.guards.assert_size_stride", without=_UNLINKED)
_impl_address = probe("torch._C:TensorBase._cdata", without=_UNLINKED)
artifact_directory = probe("torch._inductor.runtime.cache_dir_utils:cache_dir", without=_UNLINKED)
_config_entries = probe("torch._inductor.config:_config", without=_UNCACHED)
_UNSET = probe("torch.utils._config_module:_UNSET_SENTINEL", without=_UNCACHED)

#: What Inductor's wrappers call these helpers.
WRAPPER_HELPERS = {
    "assert_size_stride": _assert_size_stride,
    "empty_strided_cpu": _empty_strided_cpu,
    "reinterpret_tensor": _reinterpret_tensor,
}

CAN_READ_CONFIG = _config_entries is not None and _UNSET is not None


def can_link() -> bool:
    """Whether every name that linked regions need was found."""
    return None not in (*WRAPPER_HELPERS.values(), artifact_directory, impl_offset())


@functools.cache
def impl_offset() -> int | None:
    """Return where a Tensor object holds the address of its TensorImpl. That moved when cdata lost its MaybeOwned."""
    if _impl_address is None:
        return None
    tensor = torch.empty(0, device="cpu")
    word = ctypes.sizeof(ctypes.c_void_p)
    for offset in (object.__basicsize__, object.__basicsize__ + word):
        if ctypes.c_void_p.from_address(id(tensor) + offset).value == _impl_address.__get__(tensor):
            return offset
    return None


@functools.cache
def config_defaults() -> dict[str, Any]:
    """Return Inductor's settings as its source and the environment gave them, uncopied."""
    defaults = {}
    for name, entry in _config_entries.items():
        candidates = (entry.env_value_force, entry.env_value_default, entry.default)
        defaults[name] = next((value for value in candidates if value is not _UNSET), None)
    return defaults


def config_overrides() -> Iterator[tuple[str, Any]]:
    """Yield the settings that were assigned in this thread's view, uncopied, without warning of deprecated ones."""
    for name, entry in _config_entries.items():
        value = entry.user_override
        if type(value) is ContextVar:  # torch 2.9 holds the value itself
            value = value.get()
        if value is not _UNSET:
            yield name, value
