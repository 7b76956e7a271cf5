"""The region cache on disk: a file for each key, private to its user, written atomically, least recently used out.

A file is a line with the format, the key and a checksum, then compressed JSON.
"""

import contextlib
import json
import math
import os
import tempfile
import time
import warnings
import zlib
from pathlib import Path
from typing import Any

from fastexec.compiler import machine

FORMAT = 1
DEFAULT_SIZE_MB = 256

_ENTRY = ".region"
_PARTIAL = ".partial"
# A partial file of this age belongs to a process that was killed.
_ABANDONED_SECONDS = 600

_warned = False


def read(key: str) -> Any:
    """Return the data under `key`, or None if it is missing or damaged."""
    if not _limit():
        return None
    path = _directory() / f"{key}{_ENTRY}"
    try:
        _require_private(path.parent)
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
    return json.loads(zlib.decompress(payload))


def write(key: str, data: Any) -> None:
    """Store `data` under `key`, and evict down to the size limit."""
    limit = _limit()
    if not limit:
        return
    payload = zlib.compress(json.dumps(data).encode())
    content = _header(key, payload) + b"\n" + payload
    if len(content) > limit:
        return
    directory = _directory()
    try:
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        _require_private(directory)
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=directory)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            os.replace(partial, directory / f"{key}{_ENTRY}")
        finally:
            Path(partial).unlink(missing_ok=True)
        _evict(directory, limit)
    except OSError as error:
        _warn(f"cannot write to the disk cache in {directory}, so a restart will compile again: {error}")


def _header(key: str, payload: bytes) -> bytes:
    return f"fastexec {FORMAT} {key} {machine.digest(payload)}".encode()


def _directory() -> Path:
    """The user may name a directory that holds other things, so the entries get one of their own within it."""
    root = os.environ.get("FASTEXEC_CACHE_DIR")
    if not root:
        import platformdirs

        root = platformdirs.user_cache_dir("fastexec")
    return Path(os.path.expanduser(root), "regions")


def _limit() -> int:
    text = os.environ.get("FASTEXEC_CACHE_SIZE_MB") or str(DEFAULT_SIZE_MB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 2**20)
    _warn(f"FASTEXEC_CACHE_SIZE_MB is {text!r}, not a number of megabytes, so the limit is {DEFAULT_SIZE_MB}")
    return DEFAULT_SIZE_MB * 2**20


def _require_private(directory: Path) -> None:
    """Entries become code, so nobody else may have written them."""
    status = directory.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"{directory} belongs to another user, or others may write to it")


def _evict(directory: Path, limit: int) -> None:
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


def _warn(message: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(f"fastexec: {message}", RuntimeWarning, stacklevel=3)
