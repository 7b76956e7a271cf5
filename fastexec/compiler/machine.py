"""What identifies the software and the hardware that code is compiled for."""

import functools
import hashlib
import os
import platform
import sys
import sysconfig
from pathlib import Path

import torch

_CPU_FIELDS = ("vendor_id", "cpu family", "model", "model name", "flags", "CPU part", "Features")


def digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


@functools.cache
def versions() -> tuple[str, ...]:
    """Return the builds of torch and Python."""
    return str(torch.__version__), str(torch.version.git_version), sys.version, str(sysconfig.get_config_var("SOABI"))


@functools.cache
def own_version() -> str:
    """Return a digest of the files that write a region's code, which a release number would miss while editing."""
    package = Path(__file__).parent
    files = [*package.rglob("*"), *package.with_name("compat").glob("inductor*")]
    return digest(b"".join(file.read_bytes() for file in sorted(files) if file.suffix in (".py", ".h", ".cpp")))


def cpu() -> tuple[str, ...]:
    """Return the model and the features of the CPU, since libraries are built with -march=native."""
    return *_cpu_model(), torch.backends.cpu.get_cpu_capability(), os.environ.get("ATEN_CPU_CAPABILITY", "")


@functools.cache
def _cpu_model() -> tuple[str, ...]:
    fields = []
    try:
        with open("/proc/cpuinfo") as lines:
            for line in iter(lambda: lines.readline().strip(), ""):  # up to the end of the first processor
                name, _, value = line.partition(":")
                if name.strip() in _CPU_FIELDS:
                    fields.append(value.strip())
    except OSError:
        # With no features to go by, code is not shared with other hosts.
        fields = [platform.processor(), platform.node()]
    return platform.machine(), *fields


@functools.cache
def accelerator(device: torch.device) -> str:
    """Return the model of a device other than the CPU."""
    module = getattr(torch, device.type, None)
    queries = (getattr(module, name, None) for name in ("get_device_name", "get_device_capability"))
    return " ".join([str(device), *(str(query(device)) for query in queries if query)])
