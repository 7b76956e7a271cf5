"""The key of a program: all that decides it. No path or thread count does, so a cache can be moved."""

import functools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastexec.cache.folder import digest

logger = logging.getLogger("fastexec")


class Key(NamedTuple):
    digest: str
    #: A line for each item that it was made from, if DEBUG logging was on. They cost more than the key itself.
    lines: tuple[str, ...] = ()


def key_of(graph: Mapping[str, Sequence[Any]], exact: bool, instruction_set: str) -> Key:
    components = {
        **graph,
        "policy": ("exact" if exact else "fused", instruction_set),
        "torch": (
            torch.backends.cpu.get_cpu_capability(),
            str(torch.get_default_dtype()),
            torch.are_deterministic_algorithms_enabled(),
        ),
        "versions": (str(torch.__version__), torch.version.git_version, _own_version()),
    }
    key = Key(digest(repr(components)))
    if logger.isEnabledFor(logging.DEBUG):
        key = key._replace(lines=tuple(debug_lines(components)))
        logger.debug("region cache key %s:\n%s", key.digest[:12], "\n".join(key.lines))
    return key


def debug_lines(components: Mapping[str, Sequence[Any]]) -> Iterator[str]:
    """Each has a digest, for comparing the logs of two processes."""
    for name, items in components.items():
        for position, item in enumerate(items):
            yield f"{name}[{position}]: {item} [{digest(repr(item))[:8]}]"


@functools.cache
def _own_version() -> str:
    """A digest of fastexec's source. A release number would miss an edit."""
    files = (f"{folder}/{name}" for folder, _, names in os.walk(Path(__file__).parent.parent) for name in names)
    sources = sorted(each for each in files if each.endswith((".py", ".h", ".cpp")))
    return digest(b"".join(Path(each).read_bytes() for each in sources))
