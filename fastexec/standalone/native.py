"""The C library of fastexec.h, through ctypes."""

import ctypes
import functools
import os
import struct
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from fastexec.runtime import build

#: In the order of `fastexec_dtype`.
DTYPES = ("bool", "int64", "float32", "float64", "bfloat16", "float16", "int32", "int16", "int8", "uint8")
#: By `fastexec_status`.
ERRORS = {1: TypeError, 2: ValueError, 3: IndexError, 4: RuntimeError}
MOST_DIMENSIONS = 8
#: A `fastexec_tensor`, by its rank: the data, the dtype, the rank and the sizes.
TENSORS = [struct.Struct(f"Pii{rank}q") for rank in range(MOST_DIMENSIONS + 1)]
TENSOR_BYTES = TENSORS[MOST_DIMENSIONS].size

CallTorch = ctypes.CFUNCTYPE(c_int, c_int, c_int, POINTER(c_int64), POINTER(c_void_p))


class Options(ctypes.Structure):
    _fields_ = (("threads", c_int32), ("memory_limit", c_int64))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "free": (None, c_void_p),
    "describe": (c_char_p, c_void_p),
    "input_count": (c_int, c_void_p),
    "output_count": (c_int, c_void_p),
    "writes_input": (c_int, c_void_p, c_int),
    "run": (c_int, c_void_p, c_void_p, c_int, c_void_p, c_int),
    "reset": (None, c_void_p),
    "last_error": (c_char_p,),
    "internal_instruction_set": (c_char_p,),
    "internal_load": (c_void_p, c_char_p, c_void_p, c_size_t, POINTER(Options), c_char_p, CallTorch),
    "internal_bytes": (c_void_p, c_void_p, c_char_p, POINTER(c_size_t)),
    "internal_checksum": (c_uint64, c_void_p, c_size_t),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Raises CompileError if it is not built and cannot be."""
    loaded = build.loaded(build.standalone(), lambda path: ctypes.CDLL(str(path)))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"fastexec_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


def instruction_set() -> str:
    return library().fastexec_internal_instruction_set().decode()


@functools.cache
def kernels(instruction_set: str) -> bytes:
    """The path of their library."""

    def opened(path: Path) -> bytes:
        ctypes.CDLL(str(path))
        return os.fsencode(path)

    return build.loaded(build.kernels(instruction_set), opened)


def last_error() -> str:
    return library().fastexec_last_error().decode(errors="replace")


def memory_at(address: int, size: int) -> Any:
    """A buffer on memory that it does not own."""
    return (ctypes.c_char * size).from_address(address)


def address_of(data: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))
