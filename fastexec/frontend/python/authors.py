"""Tells from a file's name whose code it is, and so which line to name when a trace fails."""

import functools
import os
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch

from fastexec.compat import interpreter
from fastexec.compat import thunder_core as core

TORCH_AND_THUNDER = tuple(f"{Path(each).parent}{os.sep}" for each in (torch.__file__, core.thunder.__file__))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
#: The ends of the names of functions that only pass a call on.
_PLUMBING = ("__call__", "_call_impl", "<locals>.inner")


@functools.lru_cache(maxsize=256)
def is_users(filename: str) -> bool:
    """Whether the file is neither Python's, torch's nor Thunder's."""
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return not (is_standard or filename.startswith(TORCH_AND_THUNDER) or filename.startswith("<frozen"))


def is_own_code(filename: str) -> bool:
    """Whether the file is the user's, and no installed package's."""
    return is_users(filename) and "-packages" not in filename


class Blamed(NamedTuple):
    frame: interpreter.Frame
    callee: str | None  # the function of a library that its line is calling


def blame(frames: list[interpreter.Frame]) -> Blamed | None:
    """The user's innermost frame, which is outside installed packages if any is."""
    frames = [each for each in frames if each.globals is not interpreter.INTERNAL_GLOBALS]
    users = [at for at, each in enumerate(frames) if is_users(each.code.co_filename)]
    users = [at for at in users if frames[at].code.co_filename != "<string>"] or users
    users = [at for at in users if is_own_code(frames[at].code.co_filename)] or users
    if not users:
        return None
    called = (each.qualname for each in frames[users[-1] + 1 :])
    return Blamed(frames[users[-1]], next((name for name in called if not name.endswith(_PLUMBING)), None))
