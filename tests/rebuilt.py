"""Builds a copy of the native library with another compiler, with warnings as errors, and runs tests on it.

python -m tests.rebuilt COMPILER [PYTEST_ARGUMENTS]
"""

import os
import shutil
import subprocess
import sys
import tempfile

from tests.processes import ROOT

#: Those of the runtime, the kernels, the entry and exported files.
TESTS = (
    "tests/runtime/test_programs.py",
    "tests/runtime/test_mutation.py",
    "tests/product/test_jobs.py",
    "tests/entry/test_repeat.py",
    "tests/entry/test_repeat_gradients.py",
    "tests/kernels",
    "tests/export",
)


def run_tests_on_a_copy(pytest_arguments, **variables):
    """The copy has no built parts, so it builds them with these environment variables. Returns the exit status."""
    with tempfile.TemporaryDirectory() as copy:
        for name in ("fastexec", "tests", "benchmarks", "examples"):
            shutil.copytree(ROOT / name, f"{copy}/{name}", ignore=shutil.ignore_patterns("built", "__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        environment = os.environ | variables | {"PYTHONPATH": copy, "FASTEXEC_CACHE_DIR": f"{copy}/cache"}

        def run(*arguments):
            return subprocess.run([sys.executable, "-m", *arguments], cwd=copy, env=environment).returncode

        return run("fastexec.runtime") or run("pytest", "-q", "-s", *(pytest_arguments or TESTS))


if __name__ == "__main__":
    sys.exit(run_tests_on_a_copy(sys.argv[2:], CXX=f"{sys.argv[1]} -Werror"))
