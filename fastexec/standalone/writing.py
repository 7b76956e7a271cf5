"""Writes the file that docs/export.md describes and file.h reads.

It is a safetensors file. That library's writer is not used, since it neither aligns tensors to cache lines nor lets
the checksum come last.
"""

import contextlib
import json
import os
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastexec.standalone import native

#: Raise it, here and in file.h, for any change that an earlier release would misread. Earlier files must still load.
VERSION = 1
INTERFACE, PROGRAMS, CHECKSUM = "fastexec.interface", "fastexec.programs", "fastexec.checksum"
_ALIGNMENT = 64
_WORD = struct.Struct("<Q")
_DTYPES = dict(zip(native.DTYPES, ("BOOL", "I64", "F32", "F64", "BF16", "F16", "I32", "I16", "I8", "U8"), strict=True))


class Tensor(NamedTuple):
    dtype: str  # among native.DTYPES
    shape: Sequence[int]
    data: bytes | memoryview  # of bytes


def _of_bytes(data: bytes) -> Tensor:
    return Tensor("uint8", [len(data)], data)


def _json(data: Any) -> bytes:
    return json.dumps(data, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def file_of(interface: Any, programs: Any, tensors: Mapping[str, Tensor]) -> bytearray:
    parts: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        parts[name] = tensor
        if gap := -len(tensor.data) % _ALIGNMENT:  # safetensors allows no holes
            parts[f"fastexec.padding.{len(parts)}"] = _of_bytes(bytes(gap))
    parts |= {INTERFACE: _of_bytes(_json(interface)), PROGRAMS: _of_bytes(_json(programs))}
    parts[CHECKSUM] = _of_bytes(bytes(_WORD.size))
    entries: dict[str, Any] = {"__metadata__": {"format": "fastexec", "version": str(VERSION)}}
    end = 0
    for name, (dtype, shape, data) in parts.items():
        entries[name] = {"dtype": _DTYPES[dtype], "shape": list(shape), "data_offsets": [end, end := end + len(data)]}
    header = _json(entries)
    header += b" " * (-(_WORD.size + len(header)) % _ALIGNMENT)
    file = bytearray().join([_WORD.pack(len(header)), header, *(each.data for each in parts.values())])
    seal(file)
    return file


def seal(file: bytearray) -> None:
    """Make its last eight bytes the checksum of all others."""
    length = len(file) - _WORD.size
    _WORD.pack_into(file, length, native.library().fastexec_internal_checksum(native.address_of(file), length))


def write_atomically(path: str | os.PathLike[str], data: Any) -> None:
    """Whatever happens meanwhile, `path` has either its old content or all of the new."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError(f"Expected a path for a regular file; {os.fspath(path)} is something else.")
    temporary = os.path.join(os.path.dirname(target), f".fastexec-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(FileNotFoundError):  # a private file stays private
                os.chmod(temporary, os.stat(target).st_mode & 0o777)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):  # as a rule it has been renamed
            os.unlink(temporary)
