"""The latest programs, so that equal regions are built once. It is used by one thread at a time."""

import logging
from collections import OrderedDict

from fastexec.cache.keys import Key

logger = logging.getLogger("fastexec")

MOST_ENTRIES = 256
entries: OrderedDict[str, tuple[Key, bytes]] = OrderedDict()


def read(key: Key) -> bytes | None:
    if key.digest in entries:
        entries.move_to_end(key.digest)
        return entries[key.digest][1]
    if key.lines:
        differences = (sorted(set(key.lines) - set(other.lines)) for other, _ in entries.values() if other.lines)
        nearest = min(differences, key=len, default=["nothing to compare with is in memory"])
        logger.debug("region cache miss for %s; what differed: %s", key.digest[:12], "; ".join(nearest[:8]))
    return None


def write(key: Key, packed: bytes) -> None:
    entries[key.digest] = key, packed
    if len(entries) > MOST_ENTRIES:
        entries.popitem(last=False)
