"""This process's memory, as Linux reports it."""

import gc
import re
from pathlib import Path


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak():
    """Start VmHWM afresh, and return the present size."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def peak_megabytes(call):
    """Tensors this large go back to the system when freed, so the resident set shows each of them."""
    call()
    before = reset_peak()
    call()
    return megabytes("VmHWM") - before
