"""Writes the header and the libraries of the C interface into a folder.

python -m fastexec.standalone FOLDER [INSTRUCTION_SET ...]
"""

import argparse
import shutil
from pathlib import Path

from fastexec.runtime import build

parser = argparse.ArgumentParser("python -m fastexec.standalone", description="Write the C interface into a folder.")
parser.add_argument("folder", type=Path)
parser.add_argument("sets", nargs="*", metavar="instruction_set", help=f"by default {' '.join(build.machines_sets())}")
given = parser.parse_args()
if unknown := set(given.sets) - set(build.machines_sets()):
    parser.error(f"expected instruction sets among {', '.join(build.machines_sets())}; got {', '.join(unknown)}")
files = {"fastexec.h": Path(__file__).with_name("fastexec.h"), "libfastexec.so": build.path_of(build.standalone())}
for name in given.sets or build.machines_sets():
    files[f"libfastexec-{name}.so"] = build.path_of(build.kernels(name))
given.folder.mkdir(parents=True, exist_ok=True)
for name, path in files.items():
    (given.folder / name).unlink(missing_ok=True)  # writing over it would crash a process that has it loaded
    shutil.copy(path, given.folder / name)
