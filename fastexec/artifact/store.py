"""Keeps artifacts in the disk cache, and finds the one that fits a call.

A *key* says roughly which function and what kind of call an artifact is for, and has a row of numbered places. It only
spares a call most of the search: the guards alone decide whether an artifact fits.
"""

import json
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fastexec.artifact import decoding, encoding
from fastexec.artifact.schema import Artifact
from fastexec.cache import disk
from fastexec.cache.folder import digest
from fastexec.errors import CompileError, DoesNotFit, NotStorable
from fastexec.guards.sources import BROKEN_PATH

logger = logging.getLogger("fastexec")

#: How many artifacts one key has room for. A miss may have to try them all.
MOST_PLACES = 32


class Loaded(NamedTuple):
    artifact: Artifact
    outline: str  # see thunder/outlines.py


class Store:
    """The stored artifacts of one function, as far as this process has to do with them."""

    def __init__(self) -> None:
        #: The objects that the function's traces reach with no guard.
        self.roots: Sequence[Any] = ()
        #: Why the artifact that came nearest did not fit the latest call, if there was any.
        self.misfit = ""
        self._taken: set[str] = set()  # the digests of those that it has loaded or saved
        self._saved: Counter[str] = Counter()

    def load(
        self,
        key: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_wanted: Callable[[tuple[Any, ...]], bool],
        otherwise: decoding.Otherwise,
    ) -> Loaded | None:
        """The oldest that fits, so that a restart uses them as the first run did. `is_wanted` takes decisions."""
        misfits = []
        for payload in _payloads(key):
            if (name := digest(payload)) in self._taken:
                continue
            try:
                document = json.loads(zlib.decompress(payload))
                if is_wanted(decoding.decisions_in(document)):
                    loaded = Loaded(decoding.decode(document, self.roots, args, kwargs, otherwise), document["outline"])
                    self._taken.add(name)
                    return loaded
            except DoesNotFit as misfit:
                misfits.append(misfit)
            except (*BROKEN_PATH, CompileError, NotStorable, zlib.error):
                logger.info("an entry of the disk cache under %s is not valid", key[:12], exc_info=True)
        self.misfit = max(misfits, key=lambda each: each.guards_held).cause if misfits else ""
        return None

    def save(self, key: str, artifact: Artifact, outline: str) -> None:
        """Raises NotStorable."""
        if self._saved[key] >= MOST_PLACES:
            raise NotStorable(f"the function has {MOST_PLACES} stored traces for such calls already")
        payload = zlib.compress(encoding.encode(artifact, self.roots, outline).encode(), 1)
        self._taken.add(name := digest(payload))
        self._saved[key] += 1
        present = list(_payloads(key))
        if payload not in present:  # a full row loses one at random
            disk.write(
                _place(key, len(present) if len(present) < MOST_PLACES else int(name, 16) % MOST_PLACES), payload
            )


def _place(key: str, number: int) -> str:
    return digest(f"{key} {number}")


def _payloads(key: str) -> Iterator[bytes]:
    """Those before the first empty place."""
    for number in range(MOST_PLACES):
        if (payload := disk.read(_place(key, number))) is None:
            return
        yield payload
