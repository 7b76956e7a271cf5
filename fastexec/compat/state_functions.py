"""torch's C functions that read or set its state, by what a trace may do with a call of one."""

from typing import Any

import torch


def _existing(*names: str) -> frozenset[Any]:
    return frozenset(getattr(torch._C, name) for name in names if hasattr(torch._C, name))


#: Functions that read state without changing it. A trace that calls one is guarded on its answer.
STATE_QUERIES = _existing(
    "_get_cudnn_enabled",
    "_get_mkldnn_enabled",
    "_get_deterministic_algorithms",
    "_get_float32_matmul_precision",
    "_cuda_getDeviceCount",
    "get_num_threads",
)
#: Functions that tell whether something expects to see autograd at work.
WATCHER_QUERIES = (
    torch.is_anomaly_enabled,
    *filter(None, [getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)]),
)
#: Functions whose answer the state guard and the test for unusual calls already fix, or that change nothing.
SETTLED_QUERIES = _existing(
    "_get_tracing_state",
    "_is_tracing",
    "_len_torch_dispatch_stack",
    "_are_functorch_transforms_active",
    "_is_torch_function_enabled",
    "_get_privateuse1_backend_name",
    "_is_autocast_available",
    "_is_any_autocast_enabled",
    "_log_api_usage_once",
    "_infer_size",
    "_autocast_supported_devices",
    "is_grad_enabled",
    "is_inference_mode_enabled",
    "is_autocast_enabled",
    "is_autocast_cpu_enabled",
    "is_autocast_cache_enabled",
    "get_autocast_dtype",
    "get_default_dtype",
)
#: Functions that switch the modes that each recorded call notes.
MODE_SETTERS = _existing(
    "_set_grad_enabled",
    "set_autocast_enabled",
    "set_autocast_dtype",
    "set_autocast_cache_enabled",
    "autocast_increment_nesting",
    "autocast_decrement_nesting",
)
