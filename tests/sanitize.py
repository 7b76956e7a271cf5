"""Runs the tests of the runtime, the kernels and the entry on a copy of the library built with AddressSanitizer.

python -m tests.sanitize [PYTEST_ARGUMENTS]
"""

import os
import shutil
import subprocess
import sys
import tempfile

from tests.processes import ROOT

TESTS = ("tests/test_programs.py", "tests/test_mutation.py", "tests/test_jobs.py", "tests/kernels")


def library_file(name):
    return subprocess.run(["g++", f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as copy:
        for name in ("fastexec", "tests", "benchmarks", "examples"):
            shutil.copytree(ROOT / name, f"{copy}/{name}", ignore=shutil.ignore_patterns("built", "__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        environment = os.environ | {
            "CXX": "env -u LD_PRELOAD g++ -fsanitize=address -g1",
            # The sanitizer must find the C++ library when it starts, to see exceptions.
            "LD_PRELOAD": f"{library_file('libasan.so')} {library_file('libstdc++.so')}",
            "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",
            "PYTHONPATH": copy,
        }
        command = [sys.executable, "-m", "pytest", "-q", "-s", *(sys.argv[1:] or TESTS)]
        sys.exit(subprocess.run(command, cwd=copy, env=environment).returncode)
