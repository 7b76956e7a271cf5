"""Where derived files go, and how they are named."""

import hashlib
import os
from pathlib import Path

import platformdirs


def digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def cache_folder(name: str) -> Path:
    """The user may name a folder that holds other things, so each kind of file gets one of its own within it."""
    return Path(os.environ.get("FASTEXEC_CACHE_DIR") or platformdirs.user_cache_dir("fastexec"), name).expanduser()


def require_private(folder: Path) -> None:
    """What is in it gets run, so no other user may have written it. The superuser builds container images."""
    status = folder.stat()
    if hasattr(os, "geteuid") and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022):
        raise PermissionError(f"{folder} belongs to another user, or others may write to it")
