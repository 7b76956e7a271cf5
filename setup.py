"""With FASTEXEC_WITH_LIBRARY=1, as in `make wheel`, the wheel holds the native library for the torch that is installed.

That is not the default, since an isolated build would fetch another torch than the user's.
"""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py


class WithLibrary(build_py):
    def run(self) -> None:
        super().run()
        folder = Path(self.build_lib, "fastexec", "runtime", "built").resolve()
        subprocess.run([sys.executable, "-m", "fastexec.runtime", folder], check=True)


class ForOnePlatform(Distribution):
    def has_ext_modules(self) -> bool:
        return True


if os.environ.get("FASTEXEC_WITH_LIBRARY"):
    setup(cmdclass={"build_py": WithLibrary}, distclass=ForOnePlatform)
else:
    setup()
