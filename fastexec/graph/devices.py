"""What traces and programs need to know of a device other than the CPU."""

import functools
from typing import Any

import torch

from fastexec.compat import torch_state

#: Their tensors are strided windows on a storage, as a program's are. Those of XLA, for one, are not.
_WITH_PROGRAMS = ("cpu", "cuda", "xpu", "mps")


def has_programs(device: torch.device) -> bool:
    return device.type in _WITH_PROGRAMS or device.type == torch_state.private_backend_name()


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def current_index(device_type: str) -> int:
    """The device that a name without an index means. Asking does not start a backend that has not started yet."""
    module = getattr(torch, device_type, None)
    has_started = hasattr(module, "current_device") and getattr(module, "is_initialized", lambda: True)()
    return module.current_device() if module and has_started else 0


def with_index(device: torch.device) -> torch.device:
    """The device on which a tensor would be made now."""
    is_open = device.index is None and is_accelerator(device)
    return torch.device(device.type, current_index(device.type)) if is_open else device


class _ModulesGenerator:
    """The default generator of a device whose module, as `torch.mps`, gives access only to its state."""

    def __init__(self, device: torch.device) -> None:
        module = torch.get_device_module(device)
        self.get_state = functools.partial(module.get_rng_state, device)
        self.set_state = functools.partial(module.set_rng_state, device=device)


@functools.cache
def default_generator(device: torch.device) -> Any:
    """Something with the `get_state` and `set_state` of a generator. It is the same object each time."""
    if device.type == "cpu":
        return torch.default_generator
    generators = getattr(torch.get_device_module(device), "default_generators", None)
    return generators[device.index or 0] if generators else _ModulesGenerator(device)
