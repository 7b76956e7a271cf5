"""Refuses a torch or Thunder that fastexec was not tested with."""

from importlib import metadata

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

SUPPORTED = {"torch": ">=2.9.1,<2.17", "lightning-thunder": "==0.2.6"}


def installed_versions() -> dict[str, str | None]:
    try:
        thunder_version = metadata.version("lightning-thunder")
    except metadata.PackageNotFoundError:
        thunder_version = None
    return {"torch": str(torch.__version__), "lightning-thunder": thunder_version}


def require_supported(versions: dict[str, str | None]) -> None:
    wrong = {
        name: version or "none"
        for name, version in versions.items()
        if version is None or Version(version).base_version not in SpecifierSet(SUPPORTED[name])
    }
    if wrong:
        needs = " and ".join(f"{name}{SUPPORTED[name]} (found {version})" for name, version in wrong.items())
        specifiers = " ".join(f"'{name}{SUPPORTED[name]}'" for name in wrong)
        raise ImportError(f"fastexec needs {needs}. Try: pip install {specifiers}")
