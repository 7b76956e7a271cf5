"""Serves a function from its stored traces for as long as they suffice, so that a restart need not import Thunder."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastexec import interrupts
from fastexec.compat import thunder_marks
from fastexec.entry.cache import EntryCache
from fastexec.entry.counters import Counters
from fastexec.entry.miss import MISS
from fastexec.entry.stored import Restored, StoredTraces
from fastexec.entry.table import Decisions
from fastexec.errors import Untraceable
from fastexec.guards.sources import Fetch
from fastexec.progress import collecting_once, compiling

if TYPE_CHECKING:
    from fastexec.entry.jitted import Jitted


class WarmStart(EntryCache):
    """The cache of a function that was jitted before Thunder was imported.

    Once anything needs Thunder, `make_jitted` makes a Jitted that shares its tables, and it passes all misses on to
    that.
    """

    def __init__(
        self, name: str, fn: Callable[..., Any], stored: StoredTraces, make_jitted: "Callable[[WarmStart], Jitted]"
    ) -> None:
        super().__init__(name, stored.settings.options, Counters(), fn)
        self.stored = stored
        #: What it has loaded, each with the decisions that were known then.
        self.restored: list[tuple[Restored, Decisions]] = []
        self.jitted: Jitted | None = None
        self._make_jitted = make_jitted

    def with_thunder(self) -> "Jitted":
        return self.jitted or self._make_jitted(self)

    def serve_unknown(
        self, additions: int, device: torch.device | None, known: Decisions, args: tuple[Any, ...], kwargs: Any
    ) -> Any:
        restored, fetch = None, Fetch(args, kwargs)
        if device is None and not thunder_marks.imported_core():
            with compiling(self.name), interrupts.held(), collecting_once():
                if additions != self.table.additions or self.jitted:  # another thread has been here meanwhile
                    return MISS
                if restored := self.stored.restore(self.table, known, fetch, self.counters):
                    self.restored.append((restored, known))
                    self.table.add(restored.entry, fetch)
                    self.install_native_hot_function()
        if restored:
            return self.serve_first_call(restored.entry, args, kwargs)
        return self.with_thunder().serve_unknown(additions, device, known, args, kwargs)

    def fall_back(self, cause: Untraceable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.with_thunder().fall_back(cause, args, kwargs)
