"""Builds the native library ahead of its first use: for this processor, or with a folder, into it for all of them."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastexec.runtime import build, library

sets = build.machines_sets() if sys.argv[1:] else [library.instruction_set()]
with ThreadPoolExecutor() as workers:
    paths = list(workers.map(build.path_of, build.parts(sets)))
# Loading builds a part again if the one that was found does not load here.
library.extension("entry")
library.runtime()
for folder in map(Path, sys.argv[1:]):
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        shutil.copy(path, folder)
