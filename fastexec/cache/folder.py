"""Where derived files go, and how they are named. `fastexec.load` waits for the imports here, so they are few."""

import hashlib
import os
from pathlib import Path


def digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def cache_folder(name: str) -> Path:
    """The folder for one kind of file, which may not exist yet. Raises OSError if there is no place for it.

    The user may name a folder that holds other things, so each kind of file gets one of its own within it.
    """
    if named := os.environ.get("FASTEXEC_CACHE_DIR"):
        try:
            return Path(named, name).expanduser()
        except RuntimeError as error:
            raise FileNotFoundError(f"FASTEXEC_CACHE_DIR is {named!r}, but there is no such home directory") from error
    in_home = _cache_in_home()
    return in_home / name if in_home else temporary_cache_folder(name)


def _cache_in_home() -> Path | None:
    """None if the user has no home directory, or one in which we can neither read a cache nor make one."""
    import platformdirs

    try:
        folder = Path(platformdirs.user_cache_dir("fastexec"))
    except RuntimeError:  # other versions of platformdirs leave a "~" in the path
        return None
    is_usable = folder.is_absolute() and (os.access(folder, os.R_OK | os.X_OK) or can_write_in(folder))
    return folder if is_usable else None


def temporary_cache_folder(name: str) -> Path:
    """Like `cache_folder`, among the system's temporary files. Raises OSError."""
    import tempfile

    user = os.geteuid() if hasattr(os, "geteuid") else "cache"  # on Windows, each user has a temporary folder
    root = Path(tempfile.gettempdir(), f"fastexec-{user}")
    # Anyone could take that name, and swap what is under it later. So we make it now, and follow no link.
    root.mkdir(mode=0o700, exist_ok=True)
    require_private(root, follow_symlinks=False)
    return root / name


def can_write_in(folder: Path) -> bool:
    """Whether files can be made in `folder`, or if it is missing, whether it can be made."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK) and os.access(nearest, os.X_OK)


def make_private(folder: Path, mode: int = 0o700) -> None:
    """Make a folder from `cache_folder` if it is missing. Raises OSError unless only its user can write to it."""
    folder.parent.mkdir(mode=mode, parents=True, exist_ok=True)
    folder.mkdir(mode=mode, exist_ok=True)
    require_private(folder)


def require_private(folder: Path, follow_symlinks: bool = True) -> None:
    """What is in it gets run, so no other user may have written it. The superuser builds container images."""
    status = folder.stat(follow_symlinks=follow_symlinks)
    if hasattr(os, "geteuid") and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022):
        raise PermissionError(f"{folder} belongs to another user, or others may write to it")
