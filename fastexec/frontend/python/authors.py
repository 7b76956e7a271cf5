"""Tells from a file's name whose code it is."""

import functools
import os
import sysconfig
from pathlib import Path

import torch

from fastexec.compat import thunder_core as core

TORCH_AND_THUNDER = tuple(f"{Path(each).parent}{os.sep}" for each in (torch.__file__, core.thunder.__file__))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@functools.lru_cache(maxsize=256)
def is_users(filename: str) -> bool:
    """Whether the file is neither Python's, torch's nor Thunder's."""
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return not (is_standard or filename.startswith(TORCH_AND_THUNDER) or filename.startswith("<frozen"))


def is_own_code(filename: str) -> bool:
    """Whether the file is the user's, and no installed package's."""
    return is_users(filename) and "-packages" not in filename
