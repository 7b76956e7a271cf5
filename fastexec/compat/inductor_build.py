"""Inductor's C++ toolchain: the compiler, its flags, the precompiled header and the code cache.

Importing this module imports Inductor, which takes seconds.
"""

import platform
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fastexec.compat.probe import Needs

BUILDING = Needs("regions run through Inductor's Python wrapper")
_config = BUILDING("torch._inductor:config")
_code_cache = BUILDING("torch._inductor.codecache:CppCodeCache")
_precompile_header = BUILDING("torch._inductor.codecache:_precompile_header")
_cpp_compiler = BUILDING("torch._inductor.cpp_builder:get_cpp_compiler")
_pick_vec_isa = BUILDING("torch._inductor.cpu_vec_isa:pick_vec_isa")
BUILDING("torch._inductor.codecache:CppCodeCache._load_library")
BUILDING("torch._inductor.codecache:CppCodeCache._get_uncompiled_header")

PREFIX_HEADER = "torch/csrc/inductor/cpp_prefix.h"


def has_compiler() -> bool:
    """Whether Inductor finds a C++ compiler. If that cannot be asked, a build will tell."""
    try:
        return _cpp_compiler is None or bool(_cpp_compiler())
    except (RuntimeError, OSError):
        return False


def vector_bits() -> int:
    """Choose the instruction set as Inductor does, and return its width, or 0 if there is none."""
    # Inductor test-builds ATen's vector headers for each x86 instruction set, at seconds apiece, to detect
    # compilers older than any that can build torch's headers at all. The choice is the same without that.
    trusted = platform.machine() == "x86_64" and getattr(_config.cpp, "vec_isa_ok", False) is None
    with _config.patch({"cpp.vec_isa_ok": True} if trusted else {}):
        return _pick_vec_isa().bit_width()


def plan_build(source: str, flags: Sequence[str], *, precompiled: bool) -> tuple[bool, Callable[[], str]]:
    """Return whether the code cache lacks the library, and a function that builds it if so and returns its path.

    With `precompiled`, this makes the precompiled header first.
    """

    # A class for each build, so that no table in memory outlives the files or answers for them.
    class Paths(_code_cache):  # type: ignore[misc, valid-type]
        cache: dict[str, Any] = {}  # noqa: RUF012
        cpp_compile_command_flags = {"include_pytorch": False, "shared": True}  # noqa: RUF012

        @classmethod
        def _load_library(cls, path: str, key: str) -> str:
            return path  # a truncated library would crash the process that loads it

        @classmethod
        def _get_uncompiled_header(cls, device: str) -> str | None:
            return PREFIX_HEADER if precompiled else None

    missing: list[object] = []
    # Inductor submits the build only if its result is missing. With no future to wait for, `build` runs it.
    build = Paths.load_async(source, "cpu", submit_fn=missing.append, extra_flags=tuple(flags))
    return bool(missing), build


def distrust_precompiled_header(error: Exception) -> None:
    """After a failed build, have the next one look for the precompiled header again, and remake a damaged one."""
    _precompile_header.cache_clear()
    header = re.search(r"-include (\S+\.h)", str(error))
    if header and "PCH" in str(error):
        Path(f"{header.group(1)}.gch").unlink(missing_ok=True)
