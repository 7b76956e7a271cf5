"""torch's private views of its own state: modes, transforms and guards."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad, profiler

from fastexec.compat.probe import TRACING, Needs, probe

_MODES = Needs(TRACING.without)
_TESTS = {
    "a TorchFunctionMode": _MODES("torch._C:_is_torch_function_mode_enabled"),
    "a TorchDispatchMode": _MODES("torch._C:_len_torch_dispatch_stack"),
    "a torch.func transform": _MODES("torch._C:_are_functorch_transforms_active"),
    "torch.jit.trace": _MODES("torch._C:_is_tracing"),
}
_MODES("torch.autograd.forward_ad:_current_level")
_profiler_flag = probe("torch.autograd.profiler:_is_profiler_enabled", without="profiles do not name regions")
_function_modes = _MODES("torch.overrides:_get_current_function_mode_stack")
_private_backend_name = probe("torch._C:_get_privateuse1_backend_name", without="a renamed backend gets no programs")
_DeviceContext = probe("torch.utils._device:DeviceContext", without="a default device means a fallback")
_TensorGuards = probe("torch._C._dynamo.guards:TensorGuards", without="tensors are checked in Python")
_GlobalStateGuard = probe("torch._C._dynamo.guards:GlobalStateGuard", without="global state is checked in Python")
without_dispatch_modes = TRACING("torch._C:_DisableTorchDispatch") or contextlib.nullcontext
set_grad_enabled = TRACING("torch._C:_set_grad_enabled") or torch.set_grad_enabled
with (_block := torch.inference_mode(False)):
    TRACING("torch:inference_mode._inference_mode_context", instance=_block)


def _getters(*names: str) -> dict[str, Callable[[], Any]]:
    return {name: getter for name in names if (getter := TRACING(f"torch._C:_get_{name}"))}


#: The settings that choose which operators a torch call reaches, and that GlobalStateGuard leaves out.
DISPATCH_SETTINGS = _getters(
    *(f"{name}_sdp_enabled" for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")),
    *("sdp_priority_order", "math_sdp_allow_fp16_bf16_reduction", "mkldnn_enabled", "cudnn_enabled"),
)
_SETTERS = [
    TRACING(f"torch._C:_set_{'sdp_use_' + name.removesuffix('_sdp_enabled') if '_sdp_enabled' in name else name}")
    for name in DISPATCH_SETTINGS
]
_SETTINGS = DISPATCH_SETTINGS | _getters(
    *("deterministic_algorithms", "deterministic_algorithms_warn_only"),
    *(f"cublas_allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
)
_READERS = [(lambda read=read: tuple(read())) if type(read()) is list else read for read in _SETTINGS.values()]

#: The source of a test for "someone is watching or transforming this call", and the names that it uses.
UNUSUAL_TEST = " or ".join(
    [
        *(["profiler._is_profiler_enabled"] if _profiler_flag is not None else []),
        "forward_ad._current_level >= 0",
        "function_mode() or dispatch_modes() or functorch() or jit_tracing()",
    ]
    if _MODES.met
    else ["True"]
)
UNUSUAL_TEST_NAMES = {
    "profiler": profiler,
    "forward_ad": forward_ad,
    **dict(zip(("function_mode", "dispatch_modes", "functorch", "jit_tracing"), _TESTS.values(), strict=True)),
}


def usual_flags() -> tuple[Any, ...] | None:
    """The Python flags of `UNUSUAL_TEST`: for each, its dict, its key and its value in a usual call."""
    if not _MODES.met or _profiler_flag is None:
        return None
    return (vars(profiler), "_is_profiler_enabled", False), (vars(forward_ad), "_current_level", -1)


def settings() -> tuple[tuple[str, Any], ...]:
    """The process's settings that a trace may depend on, by name. All of them lie in at::Context."""
    return tuple(zip(_SETTINGS, values_of_settings(), strict=True))


def values_of_settings() -> tuple[Any, ...]:
    return tuple(map(operator.call, _READERS))


def dispatch_settings() -> list[Any]:
    return [getter() for getter in DISPATCH_SETTINGS.values()]


@contextlib.contextmanager
def using_dispatch_settings(values: list[Any]) -> Iterator[None]:
    """Go back to what `dispatch_settings` has returned, for the block. Only settings that differ are touched."""
    with contextlib.ExitStack() as undo:
        for setter, now, wanted in zip(_SETTERS, dispatch_settings(), values, strict=True):
            if now != wanted:
                undo.callback(setter, now)
                setter(wanted)
        yield


def is_profiling() -> bool:
    return _profiler_flag is not None and profiler._is_profiler_enabled


def interceptor() -> str | None:
    """Name what expects to see this thread's operations one by one. A default device does not count."""
    if not _MODES.met:
        return "a torch whose modes fastexec cannot read"
    if forward_ad._current_level >= 0:
        return "forward-mode AD"
    only_devices = all(type(mode) is _DeviceContext for mode in _function_modes())
    for name, is_active in _TESTS.items():
        if is_active() and not (name == "a TorchFunctionMode" and only_devices):
            return name
    return None


def private_backend_name() -> str:
    """The device type that torch keeps for a backend from another package, which may rename it."""
    return _private_backend_name() if _private_backend_name else "privateuseone"


def default_device() -> torch.device | None:
    modes = _function_modes() if _MODES.met else ()
    return next((mode.device for mode in reversed(modes) if type(mode) is _DeviceContext), None)


def global_state_check() -> Callable[[], bool] | None:
    """Return a fast test that grad mode, autocast, the default dtype and the thread count are as they are now."""
    return _GlobalStateGuard().check if _GlobalStateGuard else None


def tensor_check(examples: Sequence[torch.Tensor]) -> Callable[..., bool] | None:
    """Return a fast test that tensors are distinct objects with the types and metadata of `examples`.

    It covers dtype, device, sizes, strides, layout, requires_grad and the neg and conj bits.
    """
    if _TensorGuards is None:
        return None
    sizes: list[Any] = [list(tensor.shape) for tensor in examples]
    strides: list[Any] = [list(tensor.stride()) for tensor in examples]
    return _TensorGuards(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Set a default device aside, so that it does not reach the tensors that compiling makes."""
    modes = list(_function_modes()) if _MODES.met else []
    for mode in reversed(modes):
        torch.overrides.TorchFunctionMode.__exit__(mode, None, None, None)
    try:
        yield
    finally:
        for mode in modes:
            torch.overrides.TorchFunctionMode.__enter__(mode)


def close_inference_mode(value: Any) -> None:
    """Leave the block that `value` stands for, if it is an inference mode that is still open."""
    if isinstance(value, torch.inference_mode) and hasattr(value, "_inference_mode_context"):
        value.__exit__(None, None, None)
        del value._inference_mode_context
