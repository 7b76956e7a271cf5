"""The private names that a cached region needs. None of them imports Inductor's lowering or its C++ builder."""

import ctypes
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from fastexec.compat.probe import Needs

_LINKING = Needs("regions run through Inductor's Python wrapper")
CONFIG = Needs("compiled regions are not cached")

_reinterpret_tensor = _LINKING("torch._C:_dynamo.guards._reinterpret_tensor")
_empty_strided_cpu = _LINKING("torch._C:_dynamo.guards._empty_strided_cpu")
_assert_size_stride = _LINKING("torch._C:_dynamo.guards.assert_size_stride")
_impl_address = _LINKING("torch._C:TensorBase._cdata")
artifact_directory = _LINKING("torch._inductor.runtime.cache_dir_utils:cache_dir")
_config_entries = CONFIG("torch._inductor.config:_config")
_UNSET = CONFIG("torch.utils._config_module:_UNSET_SENTINEL")
for _name in ("default", "env_value_default", "env_value_force", "user_override") if CONFIG.met else ():
    CONFIG(f"torch.utils._config_module:_ConfigEntry.{_name}", instance=next(iter(_config_entries.values())))

#: What Inductor's wrappers call these helpers.
WRAPPER_HELPERS = {
    "assert_size_stride": _assert_size_stride,
    "empty_strided_cpu": _empty_strided_cpu,
    "reinterpret_tensor": _reinterpret_tensor,
}


def can_link() -> bool:
    """Whether every name that linked regions need was found."""
    return _LINKING.met and impl_offset() is not None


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
