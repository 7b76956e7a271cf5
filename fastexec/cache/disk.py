"""Programs and artifacts on disk: a file for each key, private, written atomically, least recently used out.

A file is a line with the format, the key and a checksum, then compressed JSON.
"""

import contextlib
import math
import os
import tempfile
import time
import warnings
from pathlib import Path

from fastexec.cache.folder import cache_folder, digest, make_private, require_private

FORMAT = 2
DEFAULT_SIZE_MB = 256

_ENTRY = ".region"
_PARTIAL = ".partial"
# A partial file of this age belongs to a process that was killed.
_ABANDONED_SECONDS = 600

_warned = False
# Listing a full folder takes longer than building a program, so it waits until this process has written that much.
_room: dict[tuple[Path, int], int] = {}


def is_on() -> bool:
    return _limit() > 0


def read(key: str) -> bytes | None:
    """Return the data under `key`, or None if it is missing or damaged."""
    if not _limit():
        return None
    try:
        path = cache_folder("regions") / f"{key}{_ENTRY}"
        require_private(path.parent)
        header, _, payload = path.read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    except OSError as error:
        _warn(f"cannot read the disk cache, so regions are compiled afresh: {error}")
        return None
    if header != _header(key, payload):
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return payload


def write(key: str, payload: bytes) -> None:
    """Store `payload` under `key`, and evict down to the size limit."""
    limit = _limit()
    if not limit:
        return
    content = _header(key, payload) + b"\n" + payload
    if len(content) > limit:
        return
    try:
        directory = cache_folder("regions")
        make_private(directory)
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=directory)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            os.replace(partial, directory / f"{key}{_ENTRY}")
        finally:
            Path(partial).unlink(missing_ok=True)
        _room[directory, limit] = _room.get((directory, limit), 0) - len(content)
        if _room[directory, limit] < 0:
            _room[directory, limit] = _evict(directory, limit)
    except OSError as error:
        _warn(f"cannot write to the disk cache, so a restart will compile again: {error}")


def _header(key: str, payload: bytes) -> bytes:
    return f"fastexec {FORMAT} {key} {digest(payload)}".encode()


def _limit() -> int:
    text = os.environ.get("FASTEXEC_CACHE_SIZE_MB") or str(DEFAULT_SIZE_MB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 2**20)
    _warn(f"FASTEXEC_CACHE_SIZE_MB is {text!r}, not a number of megabytes, so the limit is {DEFAULT_SIZE_MB}")
    return DEFAULT_SIZE_MB * 2**20


def _evict(directory: Path, limit: int) -> int:
    """Returns how much may be written before the next time."""
    entries = []
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # other processes evict too
            status = path.stat()
            if path.suffix == _ENTRY:
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif path.suffix == _PARTIAL and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            path.unlink(missing_ok=True)
    return min(limit - total, limit // 64) if limit < 2**24 else limit // 64


def _warn(message: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(f"fastexec: {message}", RuntimeWarning, stacklevel=3)
