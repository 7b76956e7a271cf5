"""Runs the tests of the runtime, the kernels and the entry on a copy of the library built with AddressSanitizer.

python -m tests.sanitize [PYTEST_ARGUMENTS]
"""

import subprocess
import sys

from tests.rebuilt import run_tests_on_a_copy


def library_file(name):
    return subprocess.run(["g++", f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()


if __name__ == "__main__":
    status = run_tests_on_a_copy(
        sys.argv[1:],
        CXX="env -u LD_PRELOAD g++ -fsanitize=address -g1",
        # The sanitizer must find the C++ library when it starts, to see exceptions.
        LD_PRELOAD=f"{library_file('libasan.so')} {library_file('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0:alloc_dealloc_mismatch=0:allocator_may_return_null=1",
    )
    sys.exit(status)
