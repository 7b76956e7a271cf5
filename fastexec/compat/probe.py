"""Looks up torch's private names, so that a missing one costs speed and not the import.

A name that is only compared with what the user's code calls needs no probe, and neither does one of Thunder, whose
version is pinned.
"""

import pkgutil
import warnings
from typing import Any

#: Every name that was asked for, and whether it was found.
PROBED: dict[str, bool] = {}


def look_up(path: str, instance: Any) -> Any:
    return pkgutil.resolve_name(path) if instance is None else getattr(instance, path.rpartition(".")[2])


class Needs:
    """Private names that serve one purpose. `without` is the slower path that is taken unless all are `met`."""

    def __init__(self, without: str) -> None:
        self.without, self.met = without, True

    def __call__(self, path: str, *, instance: Any = None) -> Any:
        """Return the object at `path` ("package.module:attribute.attribute"), or say once that there is none.

        For an attribute that the class lacks and its objects have, pass one of them as `instance`.
        """
        try:
            found = look_up(path, instance)
        except (ImportError, AttributeError):
            if PROBED.get(path, True):
                warnings.warn(f"fastexec: {path.replace(':', '.')} is missing here, so {self.without}.", stacklevel=2)
            PROBED[path] = self.met = False
            return None
        PROBED[path] = True
        return found

    def class_at(self, path: str) -> Any:
        """A missing class has no instances, so `isinstance` can go on asking."""
        return self(path) or type("Missing", (), {})


def probe(path: str, *, without: str) -> Any:
    """Return a private name that stands alone, or None."""
    return Needs(without)(path)


#: What no trace can do without.
TRACING = Needs("every call runs the original function")
