"""Puts into words why a call missed the cache, and where its function is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastexec.entry.table import Decisions, Table
from fastexec.guards import records
from fastexec.guards.sources import Fetch

#: A miss is explained against this many of the latest entries.
_COMPARED = 8


class MissReason(NamedTuple):
    text: str
    guard: records.Guard | None = None  # the one that failed
    guards: Sequence[records.Guard] = ()  # all those of the nearest entry


def why_missed(table: Table, known: Decisions, fetch: Fetch) -> MissReason:
    """Compare the call with the nearest of the latest entries. The arguments are not kept, so this cannot wait."""
    entries = table.on_path(known) if known else table.fallbacks + table.entries
    failures = [(entry, *records.first_failure(entry.guards, fetch)) for entry in entries[-_COMPARED:]]
    if not failures:
        return MissReason(
            f"branch {len(known)} on data had a new outcome, {known[-1]}" if known else "nothing was cached yet"
        )
    entry, held, text = max(reversed(failures), key=lambda failure: failure[1])
    if entry.report is None and entry.decisions and held > len(entry.guards):
        return MissReason("one path through its branches on data fell back, and this call might take another")
    return MissReason(text, entry.guards[held] if held < len(entry.guards) else None, entry.guards)


def name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def definition_of(function: Any) -> tuple[str, int]:
    code = getattr(getattr(function, "forward", function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)
