"""Finds the parts of the native library, and builds those that are missing.

A file's name has a digest of all that decides its code, and one of its content. So a part that was built for another
torch or from other sources is not found, and a damaged one is built again.
"""

import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import filelock
import torch

from fastexec.cache.folder import cache_folder, digest, require_private
from fastexec.compat import torch_abi
from fastexec.errors import CompileError

_RUNTIME = Path(__file__).parent
#: Where a wheel has its parts. New ones go here too if they can, as bytecode does, so they outlast the cache.
BUILT = _RUNTIME / "built"
_FLAGS = ("-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall", "-Wextra", "-Wno-psabi")
_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
#: The flags of each instruction set that the kernels are built for.
INSTRUCTION_SETS = {
    "portable": ("-DFASTEXEC_VECTOR_BYTES=16",),
    "avx2": ("-DFASTEXEC_VECTOR_BYTES=32", *_AVX2),
    "avx512": ("-DFASTEXEC_VECTOR_BYTES=64", *_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
}


@dataclass(frozen=True)
class Part:
    """One shared library, made of all the C++ files in a folder."""

    name: str
    folder: Path
    flags: tuple[str, ...]
    uses_torch: bool = False

    @functools.cached_property
    def stem(self) -> str:
        shared = [_RUNTIME / "tensor.h", _RUNTIME / "kernels" / "kernel.h"] if self.uses_torch else []
        files = [*sorted(self.folder.glob("*.cpp")), *sorted(self.folder.glob("*.h")), *shared]
        builds = [torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")] * self.uses_torch
        identity = [_FLAGS, self.flags, sys.platform, platform.machine(), builds, [each.read_text() for each in files]]
        return f"{self.name}-{digest(repr(identity))[:16]}"


def kernels(instruction_set: str) -> Part:
    flags = ("-std=c++20", "-fno-math-errno", "-fno-strict-aliasing", *INSTRUCTION_SETS[instruction_set])
    return Part(f"kernels-{instruction_set}", _RUNTIME / "kernels", flags)


def extension(room: str) -> Part:
    """The Python extension `fastexec_<room>`, from the C++ files of that room."""
    return Part(f"fastexec_{room}", _RUNTIME.with_name(room), ("-std=c++20", "-fopenmp", "-DNDEBUG"), uses_torch=True)


def parts(instruction_sets: Sequence[str]) -> list[Part]:
    return [extension("entry"), extension("runtime"), *map(kernels, instruction_sets)]


def path_of(part: Part) -> Path:
    """Raises CompileError if the part is not there and cannot be built."""
    try:
        if found := _find(part, BUILT):
            return found
        folder = BUILT if os.access(BUILT if BUILT.exists() else _RUNTIME, os.W_OK) else cache_folder("library")
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        if folder is not BUILT:
            require_private(folder)
        return _find(part, folder) or build(part, folder)
    except OSError as error:
        raise CompileError(f"its native library cannot be built ({error}). Set FASTEXEC_CACHE_DIR") from error


def _find(part: Part, folder: Path) -> Path | None:
    candidates = folder.glob(f"{part.stem}-*.so")
    return next((each for each in candidates if each.stem.endswith(digest(each.read_bytes())[:16])), None)


def build(part: Part, folder: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise CompileError(
            "its native library is not built, and there is no C++ compiler. Install g++ (or name another in CXX), "
            "or a wheel of fastexec that was made for this torch"
        )
    with filelock.FileLock(folder / f"{part.name}.lock"):
        if found := _find(part, folder):  # another process has just built it
            return found
        print(f"fastexec: building {part.name} for this machine, once ...", file=sys.stderr, flush=True)
        flags, libraries = torch_abi.build_flags() if part.uses_torch else ((), ())
        command = [*compiler, *_FLAGS, *part.flags, *flags, f"-I{_RUNTIME}"]
        with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor(os.cpu_count()) as workers:
            sources = sorted(part.folder.glob("*.cpp"), key=lambda each: -each.stat().st_size)
            objects = [f"{scratch}/{each.stem}.o" for each in sources]
            commands = [[*command, "-c", str(one), "-o", out] for one, out in zip(sources, objects, strict=True)]
            list(workers.map(_run, commands))
            library = Path(scratch, "library.so")
            _run([*command, "-shared", *objects, *libraries, "-o", str(library)])
            return library.replace(folder / f"{part.stem}-{digest(library.read_bytes())[:16]}.so")


def _run(command: Sequence[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CompileError(f"its native library failed to build. It needs C++20 and Python.h:\n{done.stderr[:4000]}")
    sys.stderr.write(done.stderr)
