"""Writes the header and the libraries of the C interface into a folder.

python -m fastexec.standalone FOLDER [INSTRUCTION_SET ...] [--compiler COMMAND]
"""

import argparse
import shutil
from pathlib import Path

from fastexec.errors import CompileError
from fastexec.runtime import build

parser = argparse.ArgumentParser("python -m fastexec.standalone", description="Write the C interface into a folder.")
parser.add_argument("folder", type=Path)
parser.add_argument("sets", nargs="*", metavar="instruction_set", help="by default, all of that kind of machine")
parser.add_argument("--compiler", default="", help="a C++ compiler for another machine, as aarch64-linux-gnu-g++")
given = parser.parse_args()
try:
    known = build.machines_sets(given.compiler)
except CompileError as error:
    parser.error(str(error))
if unknown := set(given.sets) - set(known):
    parser.error(f"expected instruction sets among {', '.join(known)}; got {', '.join(unknown)}")
parts = {"libfastexec.so": build.standalone()}
parts |= {f"libfastexec-{name}.so": build.kernels(name) for name in given.sets or known}
files = {"fastexec.h": Path(__file__).with_name("fastexec.h")}
files |= {name: build.path_of(part.built_by(given.compiler)) for name, part in parts.items()}
given.folder.mkdir(parents=True, exist_ok=True)
for name, path in files.items():
    (given.folder / name).unlink(missing_ok=True)  # writing over it would crash a process that has it loaded
    shutil.copy(path, given.folder / name)
