"""Builds and registers the accelerator of stand_in.cpp, as the device type "standin".

That cannot be undone, and makes it torch's accelerator. So only a process of its own may call `register`.
"""

import contextlib
import ctypes
import functools
import os
import shlex
import subprocess
import types
from pathlib import Path

import torch

from fastexec.cache.folder import cache_folder, digest, make_private
from fastexec.compat import torch_abi

NAME, DEVICES = "standin", 2


class State(ctypes.Structure):
    """`launches` counts the kernels of each stream. `waits` counts where the host would wait for a GPU."""

    _fields_ = (
        ("is_idle", ctypes.c_int64),
        ("waits", ctypes.c_int64),
        ("launches", ctypes.c_int64 * 8),
        ("bytes_in_use", ctypes.c_int64),
    )


def _built():
    source, folder = Path(__file__).with_suffix(".cpp"), cache_folder("library")
    library = folder / f"stand_in-{digest(repr([source.read_text(), torch_abi.builds()]))[:16]}.so"
    if not library.exists():
        make_private(folder, mode=0o755)
        flags, libraries = torch_abi.build_flags()
        compiler, unfinished = shlex.split(os.environ.get("CXX") or "c++"), library.with_suffix(f".{os.getpid()}")
        command = [*compiler, "-std=c++20", "-O1", "-DNDEBUG", "-fPIC", "-shared", *flags, source, *libraries]
        subprocess.run([*command, "-o", unfinished], check=True)
        unfinished.replace(library)
    return library


def _module():
    """What torch expects of `torch.standin`. Like `torch.mps`, it has no list of generators."""
    module = types.ModuleType(NAME)

    def generator(device):
        return _library().stand_in_default_generator(torch.device(device).index)

    def manual_seed_all(seed):
        for index in range(DEVICES):
            generator(f"{NAME}:{index}").manual_seed(seed)

    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.device_count = lambda: DEVICES
    module.current_device = torch.accelerator.current_device_index
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.manual_seed_all = manual_seed_all
    module.get_rng_state = lambda device: generator(device).get_state()
    module.set_rng_state = lambda state, device: generator(device).set_state(state)
    return module


@functools.cache
def _library():
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _module())
    library = ctypes.PyDLL(str(_built()))
    library.stand_in_default_generator.restype = ctypes.py_object
    return library


def register():
    """Returns the device's State."""
    return State.in_dll(_library(), "stand_in_state")


@contextlib.contextmanager
def idle(step):
    """Run `step` once for real. Within the block kernels do nothing, and it reads the same values each time."""
    _library().stand_in_forget_values()
    step()
    register().is_idle = True
    try:
        yield
    finally:
        register().is_idle = False
