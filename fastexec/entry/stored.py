"""Keeps the traces of one function on disk, and makes entries of them again after a restart."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from fastexec.artifact import decoding
from fastexec.artifact.schema import Artifact
from fastexec.artifact.store import Loaded, Store
from fastexec.cache import disk
from fastexec.codegen.packed import Program
from fastexec.compat import torch_state
from fastexec.compat.thunder_import import after_thunder
from fastexec.entry import native
from fastexec.entry.counters import Counters, Report
from fastexec.entry.entries import Entry, traced_entry
from fastexec.entry.sizes import Specialiser, is_worth_specialising
from fastexec.entry.table import Decisions, Table, agree
from fastexec.errors import NotStorable, Restart
from fastexec.graph.scalars import NUMBER_TYPES
from fastexec.guards import records
from fastexec.guards.sources import ARGS, KWARGS, Fetch
from fastexec.progress import collecting_once, compiling
from fastexec.thunder.settings import Settings

#: Gives the key under which the traces for a call's arguments are stored. Raises NotStorable.
KeyOf = Callable[[tuple[Any, ...], dict[str, Any]], str]


class Restored(NamedTuple):
    entry: Entry
    #: Its guards, with the very sizes and numbers of the call for which it was loaded. Later traces learn from them.
    seen: list[records.Guard]


class StoredTraces:
    """One function's view of the disk cache. Its owner asks it before each trace, and hands it each new one."""

    def __init__(self, settings: Settings, slow_path: Callable[..., Any], key_of: KeyOf) -> None:
        self.settings, self.store = settings, Store()
        self.loaded = 0
        #: For `explain`: why a trace was not stored, or a stored one not used.
        self.notes: dict[str, None] = {}
        self._slow_path, self._key_of = slow_path, key_of
        self._specialiser = Specialiser()

    @property
    def _is_on(self) -> bool:
        options = self.settings.options
        return options.disk_cache and disk.is_on() and options.native and native.extension() is not None

    def restore(
        self, table: Table, known: Decisions, fetch: Fetch, counters: Counters, takes_branches: bool = True
    ) -> Restored | None:
        """A new entry for a call whose first decisions are `known`. The caller adds it to `table`."""
        if not self._is_on or torch_state.is_profiling():  # a stored trace has no calls to show to the profiler
            return None
        args, kwargs, retire = fetch(ARGS), fetch(KWARGS), _Retire(table, self.notes)

        def is_wanted(decisions: Decisions) -> bool:
            return agree(decisions, known) and (takes_branches or not decisions)

        with self.settings.stage("reading the disk cache"), torch_state.without_function_modes(), collecting_once():
            try:
                loaded = self.store.load(self._key_of(args, kwargs), args, kwargs, is_wanted, retire)
            except NotStorable:
                return None
            if loaded is None:
                return None
            self.loaded += 1
            maker = _EntryMaker(loaded, self.settings, counters, self._slow_path, retire)
            return Restored(maker.entry(fetch, self._specialiser), _as_seen(loaded.artifact.guards, fetch))

    def keep(self, entry: Entry, fetch: Fetch, obstacle: str = "") -> None:
        """Store the trace of a new entry, unless there is an `obstacle`, or it is not just data."""
        if not self._is_on:
            return
        if self.store.misfit:
            self.notes[f"a stored trace did not fit, because {self.store.misfit}"] = None
        assert entry.artifact is not None and entry.report is not None
        outlines, built = after_thunder("thunder.outlines"), entry.report.built
        if entry.report.departure:
            obstacle = obstacle or "Python runs a part of it"
        try:
            if obstacle or entry.artifact.computation.program is None:
                raise NotStorable(obstacle or outlines.why_not_one_program(built))
            with self.settings.stage("writing the disk cache"), collecting_once():
                key = self._key_of(fetch(ARGS), fetch(KWARGS))
                self.store.save(key, entry.artifact, outlines.outline_of(built))
        except NotStorable as cause:
            self.notes[f"a restart will trace again, because {cause}"] = None


class _Retire:
    """Runs in the place of a stored program that refuses its inputs. Such calls need the trace's lean code.

    So it removes the entry, for the next call to be traced, and leaves this one to the slow path.
    """

    def __init__(self, table: Table, notes: dict[str, None]) -> None:
        self.table, self._notes = weakref.ref(table), notes
        self.entries = weakref.WeakSet[Entry]()

    def __call__(self, reason: str, inputs: tuple[Any, ...]) -> NoReturn:
        if reason and (table := self.table()):
            self._notes[f"a stored trace was given up, because {reason}"] = None
            with compiling("giving up a stored trace"):
                table.remove(set(self.entries))
        raise Restart


@dataclasses.dataclass
class _EntryMaker:
    """Makes the entries of one loaded artifact: the first, and those for sizes that come often."""

    loaded: Loaded
    settings: Settings
    counters: Counters
    slow_path: Callable[..., Any]
    retire: _Retire

    def entry(self, fetch: Fetch, specialiser: Specialiser) -> Entry:
        artifact, sampler = self.loaded.artifact, None
        if is_worth_specialising(artifact.guards, artifact.operations):
            sampler = specialiser.sampler(artifact.guards, self._specialise)
        return self._entry_of(artifact, fetch, sampler)

    def _specialise(self, guards: list[records.Guard], fetch: Fetch) -> None:
        artifact, old = self.loaded.artifact, self.loaded.artifact.computation
        assert old.program is not None
        if table := self.retire.table():
            with compiling("specialising a stored trace"):
                program = Program(old.program.packed, "disk", [])
                computation = decoding.computation_of(program, guards, old.inputs, old.returns_one, self.retire)
                entry = self._entry_of(dataclasses.replace(artifact, guards=guards, computation=computation), fetch)
                table.add(entry, fetch)

    def _entry_of(self, artifact: Artifact, fetch: Fetch, sampler: Any = None) -> Entry:
        report = Report(functools.partial(_described, self.loaded.outline, artifact, self.settings))
        count = self.counters.new_cell(True)
        entry = traced_entry(artifact, None, fetch, report, count, self.counters, self.slow_path, sampler)
        self.retire.entries.add(entry)
        return entry


def _described(outline: str, artifact: Artifact, settings: Settings) -> Any:
    return after_thunder("thunder.outlines").built_from(outline, artifact.computation, settings)


def _as_seen(guards: Sequence[records.Guard], fetch: Fetch) -> list[records.Guard]:
    def exact(guard: records.Guard) -> records.Guard:
        if type(guard) is records.TensorIs and guard.any_size:
            return records.TensorIs(guard.source, records.TensorFacts.of(fetch(guard.source)))
        if type(guard) is records.TypeIs and guard.expected in NUMBER_TYPES:
            return records.Equals(guard.source, fetch(guard.source))
        return guard

    return list(map(exact, guards))
