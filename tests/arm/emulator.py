"""A plugin of pytest that gives every test the kernels for Arm, as the instruction set "neon", under qemu-user."""

import ctypes
import os
import shlex
import subprocess
from pathlib import Path

from fastexec.runtime import library
from tests import native

#: What __main__.py has built, and the command that runs a program for Arm.
FOLDER, QEMU = Path(os.environ["FASTEXEC_ARM_FOLDER"]), shlex.split(os.environ["FASTEXEC_ARM_QEMU"])
_PROXY = str(FOLDER / "proxy.so")
_server = subprocess.Popen(
    [*QEMU, FOLDER / "server", FOLDER / "libfastexec-portable.so"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
)
ctypes.CDLL(_PROXY).connect_to_server(_server.stdout.fileno(), _server.stdin.fileno())
library.instruction_set = lambda: "neon"
library.runtime = lambda: (library.extension("runtime"), _PROXY)
# Tests of large sizes leave out the last set, which as a rule is one that declines them.
native.instruction_sets = lambda: ["neon", "left_out"]


def pytest_collection_modifyitems(items):
    items[:] = [each for each in items if "left_out" not in each.name]
