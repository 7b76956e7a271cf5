"""Looks up private names, so that a missing one costs speed and not the import."""

import pkgutil
import warnings
from typing import Any

#: Every name that was asked for, and whether it was found.
PROBED: dict[str, bool] = {}


def probe(path: str, *, without: str) -> Any:
    """Return the object at `path` ("package.module:attribute.attribute"), or None.

    `without` names the slower path that the caller then takes; it is reported once.
    """
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        if PROBED.get(path, True):
            warnings.warn(f"fastexec: {path.replace(':', '.')} is missing here, so {without}.", stacklevel=2)
        PROBED[path] = False
        return None
    PROBED[path] = True
    return found
