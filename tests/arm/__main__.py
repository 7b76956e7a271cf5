"""Builds the C library and the kernels for 64-bit Arm, and tests them under qemu-user. That shows nothing of speed.

python -m tests.arm [PYTEST_ARGUMENTS]

On Debian it needs the packages g++-aarch64-linux-gnu and qemu-user.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.processes import ROOT

HERE, TARGET = Path(__file__).parent, "aarch64-linux-gnu"
#: The tests for each emulated core. Of these two, only the first has the dot product instruction.
TESTS = {
    "cortex-a76": ("tests/kernels", "tests/arm/files.py"),
    "cortex-a53": ("tests/kernels/test_int8.py", "tests/arm/files.py"),
}


def build(folder):
    def run(*command):
        subprocess.run(command, check=True, cwd=ROOT)

    run(sys.executable, "-m", "fastexec.standalone", folder, "--compiler", f"{TARGET}-g++ -Werror")
    flags = ("-std=c++20", "-O1", f"-I{ROOT}/fastexec/runtime/kernels")
    run(f"{TARGET}-g++", *flags, HERE / "server.cpp", "-o", folder / "server")
    run("c++", *flags, "-shared", "-fPIC", HERE / "proxy.cpp", "-o", folder / "proxy.so")
    linked = (f"-I{folder}", f"-L{folder}", "-lfastexec", "-Wl,-rpath,$ORIGIN")
    run(f"{TARGET}-gcc", HERE / "run_file.c", *linked, "-o", folder / "run_file")


def run_tests(folder, core, arguments):
    print(f"On a {core}:", flush=True)
    qemu = f"qemu-aarch64 -cpu {core} -L /usr/{TARGET}"
    environment = os.environ | {"FASTEXEC_ARM_FOLDER": str(folder), "FASTEXEC_ARM_QEMU": qemu}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.arm.emulator", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment).returncode


def main(arguments):
    if missing := [each for each in (f"{TARGET}-g++", "qemu-aarch64") if not shutil.which(each)]:
        return f"{' and '.join(missing)} must be on the PATH. On Debian, install g++-{TARGET} and qemu-user."
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        runs = {"cortex-a76": arguments} if arguments else TESTS
        return max(run_tests(folder, core, tests) for core, tests in runs.items())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
