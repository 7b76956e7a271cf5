"""Builds the native library ahead of its first use: for this processor, or with a folder, into it for all of them."""

import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastexec.runtime import build, library

with ThreadPoolExecutor() as workers:
    if len(sys.argv) > 1:
        (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
        every_set = list(build.INSTRUCTION_SETS) if platform.machine() == "x86_64" else ["portable"]
        list(workers.map(lambda part: build.build(part, folder), build.parts(every_set)))
    else:
        list(workers.map(build.path_of, build.parts([library.instruction_set()])))
