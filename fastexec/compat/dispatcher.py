"""The private names that a direct call of a custom op needs, to act as torch's dispatcher would."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.compat.probe import Needs

#: With any of these missing, ops stay as torch made them.
DIRECT_CALLS = Needs("every call of a custom op goes through the dispatcher")

#: Devices whose dense tensors need nothing from the dispatcher but the choice of a kernel.
_BACKENDS = {"cpu": "CPU", "cuda": "CUDA", "xpu": "XPU", "mps": "MPS"}

dispatch_mode_count = DIRECT_CALLS("torch._C:_len_torch_dispatch_stack")
functorch_is_active = DIRECT_CALLS("torch._C:_are_functorch_transforms_active")
increment_versions = DIRECT_CALLS("torch._C:_increment_version")
outputs_alias = DIRECT_CALLS("torch._C:_any_output_is_alias_to_input_or_output")
profiler_is_on = DIRECT_CALLS("torch._C:_autograd._profiler_enabled")
storage_address = DIRECT_CALLS("torch._C:_storage_address")
storage_users = DIRECT_CALLS("torch._C:_storage_Use_Count")
#: "namespace/name/key" of every kernel that is registered from Python. torch updates this set in place.
python_kernels = DIRECT_CALLS("torch.library:_impls")

_Exclusion = DIRECT_CALLS("torch._C:_ExcludeDispatchKeyGuard")
_FrameAction = DIRECT_CALLS("torch._C:_dynamo.eval_frame._FrameAction")
_FrameStrategy = DIRECT_CALLS("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_Key = DIRECT_CALLS("torch._C:DispatchKey")
_KeySet = DIRECT_CALLS("torch._C:DispatchKeySet")
_TensorGuards = DIRECT_CALLS("torch._C:_dynamo.guards.TensorGuards")
_after_version_counting = DIRECT_CALLS("torch._C:_after_ADInplaceOrView_keyset")
_below_version_counting = DIRECT_CALLS("torch._C:_AutoDispatchBelowADInplaceOrView")
_excluded_keys = DIRECT_CALLS("torch._C:_dispatch_tls_local_exclude_set")
_has_kernel = DIRECT_CALLS("torch._C:_dispatch_has_kernel_for_dispatch_key")
_included_keys = DIRECT_CALLS("torch._C:_dispatch_tls_local_include_set")
_keys_of = DIRECT_CALLS("torch._C:_dispatch_keys")
_parse_schema = DIRECT_CALLS("torch._C:parse_schema")
_set_frame_strategy = DIRECT_CALLS("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
DIRECT_CALLS("torch._ops:OpOverload._schema", instance=torch.ops.aten.relu.default)


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Keep Dynamo from starting a graph at `function` or at anything it calls. Dynamo can still inline it."""
    if DIRECT_CALLS.met:
        _set_frame_strategy(function.__code__, _FrameStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def library_of(op: Any) -> Any:
    """Return the Library that holds a CustomOpDef's registrations, or None.

    Its attribute `m` turns None when the op is defined again.
    """
    library = DIRECT_CALLS("torch._library.custom_ops:CustomOpDef._lib", instance=op)
    return library if library and DIRECT_CALLS("torch.library:Library.m", instance=library) else None


def dtype_from_code(code: int) -> torch.dtype | None:
    """Return the dtype that an integer stands for among a schema's defaults, or None."""
    for name, value in list(vars(torch).items()):
        if isinstance(value, torch.dtype):
            with contextlib.suppress(RuntimeError):  # schemas cannot spell every dtype
                if _parse_schema(f"f(ScalarType dtype={name}) -> ()").arguments[0].default_value == code:
                    return value
    return None


def matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a test for as many distinct tensors that dispatch as `tensors` do now, whatever their sizes.

    It compares class, dtype, rank, device, requires_grad and dispatch keys, the thread's included, but may overlook
    a dispatch mode. It aborts the process on a nested tensor, also one wrapped by vmap: rule those out first.
    """
    free = [[None] * tensor.dim() for tensor in tensors]
    check: Callable[..., bool] = _TensorGuards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free).check
    return check


@dataclass(frozen=True)
class Passage:
    """What the dispatcher does on the way to a kernel, when it has nothing unusual to do."""

    device: str
    backend: str
    through_autograd: bool
    counts_versions: bool
    #: A kernel registered for one of these keys would change the outcome.
    open_keys: tuple[str, ...]


def passage_of(tensors: Sequence[torch.Tensor]) -> Passage | None:
    """Describe a call on `tensors` in this thread, or return None if it involves any other dispatch key."""
    device = tensors[0].device.type
    backend = _BACKENDS.get(device)
    if backend is None or any(tensor.device.type != device for tensor in tensors):
        return None
    keys = _included_keys()
    for tensor in tensors:
        keys = keys | _keys_of(tensor)
    keys = keys - _excluded_keys()
    usual = (f"Autocast{backend}", f"Autograd{backend}", "ADInplaceOrView", "BackendSelect")
    passed = [name for name in usual if hasattr(_Key, name) and keys.has(getattr(_Key, name))]
    for name in passed:
        keys = keys - _KeySet(getattr(_Key, name))
    if keys != _KeySet(getattr(_Key, backend)):
        return None
    open_keys = tuple(name for name in passed if name != "ADInplaceOrView")
    return Passage(device, backend, f"Autograd{backend}" in passed, "ADInplaceOrView" in passed, open_keys)


def exclusion(*, version_counting: bool) -> Any:
    """Return a context manager that switches autograd off, and if asked version counting too, as for a kernel.

    It can be entered again once it has been left, which torch's _AutoDispatchBelowAutograd cannot.
    """
    keys = _KeySet(_Key.AutogradFunctionality) | _KeySet(_Key.AutogradOther) | _KeySet(_Key.AutogradNestedTensor)
    return _Exclusion(keys | _KeySet(_Key.ADInplaceOrView) if version_counting else keys)


def has_kernel(qualname: str, key: str) -> bool:
    """Return whether the op has a kernel for exactly this dispatch key."""
    return bool(_has_kernel(qualname, key))


def kernel_label(qualname: str, key: str) -> str:
    """Return the entry that a kernel for `key` has in `python_kernels`."""
    return f"{qualname.replace('::', '/')}/{key}"


def call_backend(overload: Any, backend: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call the op's kernel for `backend`, past autograd and the version bump."""
    return overload.redispatch(_KeySet(getattr(_Key, backend)), *args, **kwargs)


@functools.cache
def kernels_count_own_writes() -> bool:
    """Return whether torch.library.custom_op lets in-place ops in a mutable op's kernel bump versions again.

    torch 2.9 does not and torch 2.13 does, and no name tells them apart, so this asks a small op.
    """
    counted: list[bool] = []

    def observe(x: torch.Tensor) -> None:
        counted.append(not _excluded_keys().has(_Key.ADInplaceOrView))

    op = torch.library.custom_op("fastexec::version_probe", observe, mutates_args=("x",), device_types=())
    # Registered by hand, as the first call of one of custom_op's own kernels imports Dynamo.
    library = torch.library.Library("fastexec", "FRAGMENT")
    library.impl("version_probe", observe, "CPU")
    # A new thread has none of the caller's modes.
    thread = threading.Thread(target=lambda: op(torch.empty(0, device="cpu")))
    thread.start()
    thread.join()
    return all(counted)


def replace_version_bump(library: Any, overload: Any, written: Callable[[Sequence[Any]], list[torch.Tensor]]) -> None:
    """Have the dispatcher bump the versions of `written(args)`, in one call, in place of its own bump."""
    redispatch = overload.redispatch

    def bump(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        increment_versions(written(args))
        return redispatch(keys & _after_version_counting, *args, **kwargs)

    def bump_and_stop_counting(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _below_version_counting():
            return bump(keys, *args, **kwargs)

    kernel = bump if kernels_count_own_writes() else bump_and_stop_counting
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Warning only once for all operators")
        library.impl(overload, kernel, "ADInplaceOrView", with_keyset=True, allow_override=True)
