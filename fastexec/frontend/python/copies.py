"""A trace's own copies of the containers and slots from outside that it writes to.

The real objects stay as they are, so no other thread sees a fake tensor in them or loses a write of its own.
"""

import gc
import types
from collections import defaultdict, deque
from typing import Any

from fastexec.frontend.python import kinds
from fastexec.guards.records import keys_of


def contents_of(container: Any) -> list[Any]:
    """The items of a container, or the pairs of a mapping, past any method of a subclass."""
    base = kinds.container_base(container)
    if base in kinds.MAPPINGS:
        return [(key, base.get(container, key)) for key in keys_of(container)]
    return list(base.__iter__(container))


def _behind(container: Any) -> Any:
    """A class shows its dict only through a read-only proxy."""
    return gc.get_referents(container)[0] if type(container) is types.MappingProxyType else container


def _plain_copy(container: Any) -> Any:
    base, contents = kinds.container_base(container), contents_of(container)
    if base is deque:
        return deque(contents, vars(deque)["maxlen"].__get__(container))
    if base is defaultdict:
        return defaultdict(vars(defaultdict)["default_factory"].__get__(container), contents)
    return base(contents)


class Copies:
    """A trace's Reads own this. A copy has the container's built-in class, and the traced code never holds it."""

    def __init__(self) -> None:
        self._containers: dict[int, tuple[Any, Any]] = {}  # each with its copy
        #: By the owner's id and the slot's name, what the trace has stored there: a value in a tuple, or none.
        self.slots: dict[tuple[int, str], tuple[Any, ...]] = {}

    def now(self, container: Any) -> Any:
        """What has the contents that the container has for the trace. Any other value stays as it is."""
        found = self._containers.get(id(_behind(container)))
        return container if found is None else found[1]

    def own(self, container: Any) -> Any:
        """The copy, which is made if there is none yet."""
        real = _behind(container)
        if id(real) not in self._containers:
            self._containers[id(real)] = real, _plain_copy(real)
        return self._containers[id(real)][1]

    def fork(self) -> "Copies":
        """For another trace, which is to see this one's writes."""
        other = Copies()
        other._containers = {key: (real, _plain_copy(copy)) for key, (real, copy) in self._containers.items()}
        other.slots = dict(self.slots)
        return other
