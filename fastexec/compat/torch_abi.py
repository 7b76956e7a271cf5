"""What C++ needs in order to build against this torch."""

import ctypes
import sys
import sysconfig
from pathlib import Path

import torch

from fastexec.compat.probe import probe
from fastexec.errors import CompileError

_impl_address = probe("torch._C:TensorBase._cdata", without="the native library cannot be built")


def _impl_offset() -> int:
    """Where a Tensor object holds the address of its TensorImpl. That moved when cdata lost its MaybeOwned."""
    tensor, word = torch.empty(0, device="cpu"), ctypes.sizeof(ctypes.c_void_p)
    for offset in (object.__basicsize__, object.__basicsize__ + word) if _impl_address else ():
        if ctypes.c_void_p.from_address(id(tensor) + offset).value == _impl_address.__get__(tensor):
            return offset
    raise CompileError("this torch lays out its Tensor objects in an unknown way")


def builds() -> list[str]:
    """What tells this torch and this Python from any with another binary interface."""
    return [torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")]


def build_flags() -> tuple[list[str], list[str]]:
    """The flags for compiling and for linking. torch has loaded its libraries by then, so Linux needs no path."""
    from torch.utils import cpp_extension  # it imports setuptools, which only a build should wait for

    # The compiler searches /usr/include anyway, and naming it would put it before the headers of the C++ library.
    headers = [each for each in cpp_extension.include_paths() if each != "/usr/include"]
    headers.append(sysconfig.get_path("include"))
    flags = [f"-DFASTEXEC_IMPL_OFFSET={_impl_offset()}", *(f"-isystem{each}" for each in headers)]
    folders = [f"-L{each}" for each in cpp_extension.library_paths()]
    libraries = ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    if sys.platform == "darwin":  # which looks for a symbol only in the libraries that are named, and by their paths
        paths = cpp_extension.library_paths()
        libraries += [f"-Wl,-rpath,{each}" for each in paths]
        libraries += ["-lomp"] if any(Path(each, "libomp.dylib").exists() for each in paths) else []
    return flags, [*folders, *libraries]
