"""What a call of torch.compile would leave behind, and the settings of Inductor that keep eager's results."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import torch

from fastexec.compat.probe import probe

probe("torch.distributions:Distribution._validate_args", without="compiling turns on the checks of distributions")

_FAITHFUL: dict[str, Any] = {
    "cpp.enable_floating_point_contract_flag": "off",
    "cpp.enable_unsafe_math_opt_flag": False,
    "emulate_precision_casts": True,  # or it skips the rounding of 16-bit results that it fuses, and their overflow
    "freezing": False,
    "joint_graph_constant_folding": False,  # it turns NaN * 0 into 0
    "pattern_matcher": False,  # its rewrites change rounding and NaNs, and take seconds to set up
    "comprehensive_padding": False,
    "triton.cudagraphs": False,  # a replay overwrites the outputs of the call before
}


def has_backend(device_type: str) -> bool:
    """Whether Inductor can generate code for a device type. Importing Inductor to ask would take seconds.

    Another package's backend has registered its generator with Inductor, or offers it as `Scheduling` in its module.
    """
    if device_type in ("cuda", "xpu"):
        return importlib.util.find_spec("triton") is not None
    registered = getattr(sys.modules.get("torch._inductor.codegen.common"), "device_codegens", ())
    return device_type in ("cpu", "mps", *registered) or hasattr(getattr(torch, device_type, None), "Scheduling")


def faithful_options() -> dict[str, Any]:
    """Those of them that this Inductor has."""
    known = set(torch._inductor.list_options())
    return {name: value for name, value in _FAITHFUL.items() if name in known}


@contextlib.contextmanager
def keeping_distribution_checks() -> Iterator[None]:
    """The first `torch.compile` of a process switches the argument checks of torch.distributions off, for good."""
    validates = getattr(torch.distributions.Distribution, "_validate_args", True)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validates)
