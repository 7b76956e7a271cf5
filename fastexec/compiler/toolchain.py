"""Turns C++ text into a shared library in Inductor's code cache, and never hands out a damaged one."""

import contextlib
import functools
import json
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from fastexec.compat import inductor_runtime
from fastexec.compiler import machine
from fastexec.compiler.region import CompileError, summarize

# These follow Inductor's own flags, which give up signed zeros and may be configured to give up more.
REGION_FLAGS = (
    "-fno-unsafe-math-optimizations",
    "-fsigned-zeros",
    "-ffp-contract=off",
    "-fmath-errno",  # without it, GCC rewrites pairs such as sin(atan(x)) and loses NaNs
    "--param=vect-max-peeling-for-alignment=0",  # skipping a few elements never aligns an input at an odd address
)
EXTENSION_FLAGS = ("-O2", "-lc10", *(["-Wl,--no-as-needed"] if sys.platform == "linux" else []))

_TOOLCHAIN_SETTINGS = ("cpp.cxx", "cpp.march", "cpp.simdlen", "cpp.vec_isa_ok")
_choosing_vectors = threading.Lock()


def build_library(source: str, flags: Sequence[str], *, precompiled: bool = False) -> str:
    """Return the path of the library built from `source`. Inductor's builder is imported only if that takes a build.

    Each finished library gets a receipt with its checksum. One without a receipt may be the work of a killed process.
    """
    try:
        receipt = _receipt_for(source, flags)
        if path := _vouched_for(receipt):
            return path
        import filelock

        with filelock.FileLock(receipt.with_suffix(".lock")):
            if not (path := _vouched_for(receipt)):
                path = _build(source, flags, precompiled)
                _write_receipt(receipt, [path])
            return path
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(f"the C++ build failed with {summarize(error)}") from error


@contextlib.contextmanager
def intact_artifacts(source: str) -> Iterator[list[str]]:
    """Around Inductor's own loading of `source`, delete the files that were damaged since they were last listed."""
    receipt = _receipt_for(source, ())
    for path, intact in _audit(receipt).items():
        if not intact:
            Path(path).unlink(missing_ok=True)
            Path(path).with_suffix(".cpp").unlink(missing_ok=True)
    artifacts: list[str] = []
    yield artifacts
    with contextlib.suppress(OSError):  # Inductor may have served, from memory, a file that is gone
        _write_receipt(receipt, artifacts)


@functools.cache
def text_of(file: str) -> str:
    """Return one of this package's C++ files."""
    return resources.files(__package__).joinpath(file).read_text()


def require_compiler() -> None:
    """Raise CompileError if there is no C++ compiler."""
    from fastexec.compat import inductor_build

    if not inductor_build.has_compiler():
        raise CompileError("no C++ compiler was found (install g++, or name one in CXX)")


def vector_bits() -> int:
    """Return the width of the vectors that Inductor writes and builds for. The first call probes the compiler."""
    from fastexec.compat import inductor_build

    with _choosing_vectors:
        return inductor_build.vector_bits() if inductor_build.BUILDING.met else 0


def precompile_header() -> None:
    """Get Inductor's precompiled header ready for the first region."""
    from fastexec.compat import inductor_build

    vector_bits()
    inductor_build.plan_build("", REGION_FLAGS, precompiled=True)


def _toolchain() -> list[object]:
    if not inductor_runtime.CONFIG.met:
        return []
    settings = inductor_runtime.config_defaults() | dict(inductor_runtime.config_overrides())
    return [settings.get(name) for name in _TOOLCHAIN_SETTINGS]


def _receipt_for(source: str, flags: Sequence[str]) -> Path:
    if inductor_runtime.artifact_directory is None:
        raise CompileError("this version of torch has no C++ code cache that fastexec knows")
    directory = Path(inductor_runtime.artifact_directory(), "fastexec")
    directory.mkdir(exist_ok=True)
    identity = (source, flags, machine.versions(), machine.cpu(), _toolchain())
    return directory / f"{machine.digest(repr(identity))}.json"


def _write_receipt(receipt: Path, paths: Sequence[str]) -> None:
    receipt.write_text(json.dumps({path: machine.digest(Path(path).read_bytes()) for path in paths}))


def _audit(receipt: Path) -> dict[str, bool]:
    """Return whether each file on a receipt is intact. A receipt that is itself damaged lists none."""
    try:
        checksums = json.loads(receipt.read_text()).items()
    except (OSError, ValueError, AttributeError):
        return {}
    return {
        path: os.path.isfile(path) and machine.digest(Path(path).read_bytes()) == checksum
        for path, checksum in checksums
    }


def _vouched_for(receipt: Path) -> str | None:
    return next((path for path, intact in _audit(receipt).items() if intact), None)


def _build(source: str, flags: Sequence[str], precompiled: bool) -> str:
    from fastexec.compat import inductor_build

    if not inductor_build.BUILDING.met:
        raise CompileError("this version of torch has no C++ code cache that fastexec knows")
    require_compiler()
    vector_bits()
    try:
        missing, build = inductor_build.plan_build(source, flags, precompiled=precompiled)
        path = build()
        if missing and Path(path).with_suffix(".cpp").read_text() == source:
            return path
    except Exception as error:
        # The header may have been wiped or cut short. A real error in the source comes back below.
        inductor_build.distrust_precompiled_header(error)
        precompiled = False
    # Inductor trusts any file that exists. A new name makes it write the source and build the library afresh.
    _, build = inductor_build.plan_build(f"{source}\n// {os.urandom(8).hex()}\n", flags, precompiled=precompiled)
    return build()


def _after_fork() -> None:
    global _choosing_vectors
    _choosing_vectors = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
