"""Finds the parts of the native library, and builds those that are missing.

A file's name has a digest of all that decides its code, and one of its content. So a part that was built for another
torch or from other sources is not found, and one that is damaged or does not load is built again.

`fastexec.load` comes here too. So torch, and what only a build needs, are imported where they are used.
"""

import contextlib
import functools
import os
import platform
import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from fastexec.cache.folder import (
    cache_folder,
    can_write_in,
    digest,
    make_private,
    require_private,
    temporary_cache_folder,
)
from fastexec.errors import CompileError

T = TypeVar("T")

_RUNTIME = Path(__file__).parent
#: Where a wheel has its parts. New ones go here too if they can, as bytecode does, so they outlast the cache.
BUILT = _RUNTIME / "built"
_FLAGS = ("-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall", "-Wextra", "-Wno-psabi")
_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
#: The flags of each instruction set that the kernels are built for. On 64-bit Arm, "portable" uses NEON.
INSTRUCTION_SETS = {
    "portable": ("-DFASTEXEC_VECTOR_BYTES=16",),
    "avx2": ("-DFASTEXEC_VECTOR_BYTES=32", *_AVX2),
    "avx512": ("-DFASTEXEC_VECTOR_BYTES=64", *_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
}


@dataclass(frozen=True)
class Part:
    """One shared library, made of all the C++ files in a folder, or for the kernels, in its subfolders too."""

    name: str
    folder: Path
    flags: tuple[str, ...]
    uses_torch: bool = False
    uses_core: bool = False
    has_subfolders: bool = False
    cross_compiler: str = ""

    def built_by(self, cross_compiler: str) -> "Part":
        """The same part for another machine, or for this one if no compiler is named."""
        return replace(self, name=f"{self.name}-cross", cross_compiler=cross_compiler) if cross_compiler else self

    def files(self, suffix: str) -> list[Path]:
        return sorted(self.folder.glob(f"**/*{suffix}" if self.has_subfolders else f"*{suffix}"))

    @functools.cached_property
    def stem(self) -> str:
        shared = [_RUNTIME / "tensor.h", _RUNTIME / "kernels" / "kernel.h"] if self.uses_torch else []
        shared += [_RUNTIME / "kernels" / "kernel.h"] if self.uses_core and not self.uses_torch else []
        shared += sorted((_RUNTIME / "core").glob("*.h")) if self.uses_core else []
        files = [*self.files(".cpp"), *self.files(".h"), *shared]
        builds = _torch_abi().builds() if self.uses_torch else []
        identity = [_FLAGS, self.flags, sys.platform, platform.machine(), builds, [each.read_text() for each in files]]
        identity += [self.cross_compiler] if self.cross_compiler else []
        return f"{self.name}-{digest(repr(identity))[:16]}"


def _torch_abi() -> ModuleType:
    from fastexec.compat import torch_abi

    return torch_abi


def machines_sets(cross_compiler: str = "") -> list[str]:
    """The instruction sets of this kind of machine, or of the one that a compiler builds for. Raises CompileError."""
    machine = platform.machine()
    if cross_compiler:
        import subprocess

        try:
            machine = subprocess.check_output([*shlex.split(cross_compiler), "-dumpmachine"], text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(f"expected a compiler like g++ or clang++; {cross_compiler} failed: {error}") from error
    return list(INSTRUCTION_SETS) if machine.startswith("x86_64") else ["portable"]


def kernels(instruction_set: str) -> Part:
    flags = ("-std=c++20", "-fno-math-errno", "-fno-strict-aliasing", *INSTRUCTION_SETS[instruction_set])
    return Part(f"kernels-{instruction_set}", _RUNTIME / "kernels", flags, has_subfolders=True)


def extension(room: str) -> Part:
    """The Python extension `fastexec_<room>`, from the C++ files of that room."""
    flags = ("-std=c++20", "-DNDEBUG")
    return Part(f"fastexec_{room}", _RUNTIME.with_name(room), flags, uses_torch=True, uses_core=room == "runtime")


def standalone() -> Part:
    """The C library that runs exported files."""
    return Part("standalone", _RUNTIME.with_name("standalone"), ("-std=c++20", "-DNDEBUG", "-pthread"), uses_core=True)


def parts(instruction_sets: Sequence[str]) -> list[Part]:
    return [extension("entry"), extension("runtime"), standalone(), *map(kernels, instruction_sets)]


def loaded(part: Part, load: Callable[[Path], T]) -> T:
    """Find or build the part, and return what `load` makes of its file. Raises CompileError with the cause.

    `load` raises ImportError or OSError for a file that does not load here, as when it was built on a newer system.
    The part is then built again. That file stays, since it may serve another machine which shares the folder.
    """
    failures: dict[Path, str] = {}
    for path in _files_of(part):
        try:
            return load(path)
        except (ImportError, OSError) as error:
            failures[path] = str(error)
    for path, failure in failures.items():
        if _read_note(path) == _note_on(failure):  # a build would only give the same file
            raise _failure_to_load(path, failure)
    try:
        path = _build(part, _writable_folder(), rejected=failures)
    except OSError as error:
        raise CompileError(f"its native library cannot be built ({error}). Set FASTEXEC_CACHE_DIR") from error
    except CompileError as error:
        if not failures:
            raise
        raise CompileError(
            f"its native library failed to load ({next(iter(failures.values()))}), and {error}"
        ) from error
    try:
        return load(path)
    except (ImportError, OSError) as error:
        with contextlib.suppress(OSError):  # without the note, the next process builds again
            _note_file(path).write_text(_note_on(str(error)))
        raise _failure_to_load(path, str(error)) from error


def path_of(part: Part) -> Path:
    """The file of a part that is only to be copied, so it may be for another processor. Raises CompileError."""
    return loaded(part, lambda path: path)


def _note_file(library: Path) -> Path:
    """A library that failed to load straight after its build has a note beside it, which spares later builds."""
    return library.with_suffix(".failed")


def _note_on(failure: str) -> str:
    return f"{shlex.join(_compiler())}\n{failure}\n"


def _read_note(library: Path) -> str | None:
    try:
        return _note_file(library).read_text()
    except OSError:
        return None


def _failure_to_load(library: Path, failure: str) -> CompileError:
    return CompileError(
        f"its native library failed to load, even when newly built by {shlex.join(_compiler())} ({failure}). "
        f"Name a compiler in CXX that suits this Python and torch, or delete {_note_file(library)} to build again"
    )


def _private_folders() -> Iterator[Path]:
    """Where parts go if the package is read-only, the best first."""
    for folder_for in (cache_folder, temporary_cache_folder):
        try:
            folder = folder_for("library")
        except OSError:  # there is no such place on this system
            continue
        yield folder


def _files_of(part: Part) -> Iterator[Path]:
    """Every whole copy of the part in a folder that can be trusted."""
    yield from _files_in(BUILT, part)
    for folder in _private_folders():
        try:
            require_private(folder)
        except OSError:  # it is missing, or not ours
            continue
        yield from _files_in(folder, part)


def _files_in(folder: Path, part: Part) -> list[Path]:
    readable = [each for each in sorted(folder.glob(f"{part.stem}-*.so")) if os.access(each, os.R_OK)]
    return [each for each in readable if each.stem.endswith(digest(each.read_bytes())[:16])]


def _writable_folder() -> Path:
    if can_write_in(BUILT):
        BUILT.mkdir(mode=0o755, exist_ok=True)
        return BUILT
    obstacles = [f"{BUILT} is read-only"]
    for folder in _private_folders():
        try:
            make_private(folder, mode=0o755)  # others may read it, as when root builds an image for another user
        except OSError as error:
            obstacles.append(str(error))
            continue
        if can_write_in(folder):
            return folder
        obstacles.append(f"{folder} is read-only")
    raise PermissionError("; ".join(obstacles))


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _link_flags(part: Part) -> list[str]:
    """Unlike Linux, macOS wants each symbol found when it links, and notes in a library where it is to be found."""
    if sys.platform != "darwin" or part.cross_compiler:
        return []
    if part.uses_torch:
        return ["-undefined", "dynamic_lookup"]  # for Python's functions, which are in the executable
    return ["-Wl,-install_name,@rpath/libfastexec.so"] if part.name == "standalone" else []


def _build(part: Part, folder: Path, rejected: Collection[Path]) -> Path:
    import shutil
    import tempfile
    from concurrent.futures import ThreadPoolExecutor

    import filelock

    from fastexec import interrupts
    from fastexec.runtime.objects import KeptObjects

    compiler = shlex.split(part.cross_compiler) or _compiler()
    if not shutil.which(compiler[0]):
        raise CompileError(
            "its native library is not built, and there is no C++ compiler. Install g++ (or name another in CXX), "
            "or a wheel of fastexec that was made for this torch"
        )
    with interrupts.allowed(), filelock.FileLock(folder / f"{part.name}.lock"):
        if found := [each for each in _files_in(folder, part) if each not in rejected]:
            return found[0]  # another process has just built it
        print(f"fastexec: building {part.name} for this machine, once ...", file=sys.stderr, flush=True)
        flags, libraries = _torch_abi().build_flags() if part.uses_torch else ((), ())
        command = [*compiler, *_FLAGS, *part.flags, *flags]
        includes = (_RUNTIME, part.folder) if part.has_subfolders else (_RUNTIME,)
        # Only a checkout gets edited. And a part that did not load may have been linked from the kept objects.
        keeps_objects = folder == BUILT and (_RUNTIME.parents[1] / ".git").exists() and not rejected
        kept = KeptObjects(folder / "objects", includes, (command, part.uses_torch and _torch_abi().builds()))
        with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor(os.cpu_count()) as workers:

            def object_of(number: int, source: Path) -> str:
                place = kept.place_of(source) if keeps_objects else None
                if place and place.exists():
                    return str(place)
                made = Path(scratch, f"{number}.o")
                _run([*command, *(f"-I{each}" for each in includes), "-c", str(source), "-o", str(made)])
                return str(kept.keep(made, source, place) if place else made)

            sources = sorted(part.files(".cpp"), key=lambda each: -each.stat().st_size)
            objects = list(workers.map(object_of, range(len(sources)), sources))
            library = Path(scratch, "library.so")
            _run([*command, "-shared", *objects, *libraries, *_link_flags(part), "-o", str(library)])
            return library.replace(folder / f"{part.stem}-{digest(library.read_bytes())[:16]}.so")


def _run(command: Sequence[str]) -> None:
    import subprocess

    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CompileError(f"its native library failed to build. It needs C++20 and Python.h:\n{done.stderr[:4000]}")
    sys.stderr.write(done.stderr)
