"""The entries of a function for one default device, and the way from one path through its branches to another."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence, Set
from typing import Any

from fastexec.entry import native, without_library
from fastexec.entry.entries import Entry
from fastexec.entry.lookup import Node, Tree
from fastexec.entry.miss import MISS, Miss, Serve
from fastexec.guards.sources import Fetch

Decisions = tuple[Any, ...]
_MOST_REMEMBERED = 1024
#: Trying the guards of this many entries in vain takes about a microsecond.
_MOST_NEIGHBOURS = 4
#: A trace can cost as much as a hundred eager calls, so one that is likely to fail again waits for this many.
_CALLS_BETWEEN_GUESSES = 1024
_clock = itertools.count()


def _starts_with(decisions: Decisions, start: Decisions) -> bool:
    return decisions[: len(start)] == start


def agree(one: Decisions, other: Decisions) -> bool:
    return _starts_with(one, other) or _starts_with(other, one)


class Table:
    """Holds entries, in trees for the look-up and in lists for the calls that have left a path."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.fallbacks: list[Entry] = []
        #: Of the tree of the traced entries, and of that of the fallbacks that hold whatever the data.
        self.roots: list[Node] = [None, None]
        self.look_up: Serve = lambda args, kwargs: MISS
        #: How many entries were ever added, by which a thread sees that another has added one.
        self.additions = 0
        self._trees = Tree(), Tree()
        self._served_at: dict[Entry, int] = {}
        self._on_path: dict[Decisions, list[Entry]] = {}
        self._guesses: Counter[Decisions] = Counter()

    def add(self, entry: Entry, fetch: Fetch) -> None:
        is_fallback = entry.report is None
        self._served_at[entry] = next(_clock)
        if (extension := native.extension()) and not (is_fallback and entry.decisions):
            self._trees[is_fallback].add(entry, fetch, extension)
            self.roots[is_fallback] = self._trees[is_fallback].root
        (self.fallbacks if is_fallback else self.entries).append(entry)
        self._note_change()
        self.additions += 1

    def remove(self, entries: Set[Entry]) -> None:
        for is_fallback, tree in enumerate(self._trees):
            tree.remove(entries)
            self.roots[is_fallback] = tree.root
        self.entries = [each for each in self.entries if each not in entries]
        self.fallbacks = [each for each in self.fallbacks if each not in entries]
        self._served_at = {each: time for each, time in self._served_at.items() if each not in entries}
        self._note_change()

    def _note_change(self) -> None:
        self._on_path = {}
        sure_fallbacks = [each for each in self.fallbacks if not each.decisions]
        if len(self.entries) + len(sure_fallbacks) == 1:
            self.look_up = (self.entries or sure_fallbacks)[0].serve
        elif extension := native.extension():
            self.look_up = functools.partial(extension.look_up, self.roots)
        else:
            candidates = [*reversed(self.entries), *sure_fallbacks]
            self.look_up = functools.partial(without_library.look_up, [each.serve for each in candidates])

    def slows_look_up(self, entry: Entry) -> bool:
        return any(tree.neighbours(entry) > _MOST_NEIGHBOURS for tree in self._trees)

    def on_path(self, known: Decisions) -> list[Entry]:
        """The traced entries that do not contradict `known`. One that exits before a branch fits each outcome."""
        remembered = self._on_path  # before the entries are read, since another thread may add one
        if (found := remembered.get(known)) is None:
            if len(remembered) >= _MOST_REMEMBERED:
                remembered.clear()
            found = remembered[known] = [each for each in self.entries if agree(each.decisions, known)]
        return found

    def serve(
        self, known: Decisions, turns: int, profiling: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Serve a call whose first decisions are `known`, which took `turns` wrong paths to learn."""
        if known or profiling:
            for entry in self._likeliest_first(self.on_path(known), turns):
                result = (entry.profiled if profiling else entry.serve)(args, kwargs)
                if type(result) is not Miss:
                    self._served_at[entry] = next(_clock)
                    self._trees[0].prefer(entry)
                if result is not MISS:
                    return result
        elif (result := self.look_up(args, kwargs)) is not MISS:
            return result
        for entry in self._fallbacks_for(known):
            if (result := entry.serve(args, kwargs)) is not MISS:
                return result
        return MISS

    def _likeliest_first(self, entries: Sequence[Entry], turns: int) -> Sequence[Entry]:
        """Order the entries by how likely each is to fit: the one that served last comes first.

        After two wrong paths the branch may be that of a loop. Then the longest path comes first, since it finds the
        loop's end in one run, where the others would take a run for each trip.
        """
        if len(entries) < 2:
            return entries
        recent_first = sorted(entries, key=lambda entry: self._served_at.get(entry, 0), reverse=True)
        return sorted(recent_first, key=lambda entry: -len(entry.decisions)) if turns > 1 else recent_first

    def _fallbacks_for(self, known: Decisions) -> list[Entry]:
        """The fallback entries that may serve a call whose first decisions are `known`.

        A path that failed further on may not be this call's, and only a trace tells. So such an entry is left out at
        its first use, and then ever more rarely.
        """
        sure = [each for each in self.fallbacks if _starts_with(known, each.decisions)]
        unsure = [each for each in self.fallbacks if each not in sure and _starts_with(each.decisions, known)]
        if not unsure:
            return sure
        rounds, calls = divmod(self._guesses[known], _CALLS_BETWEEN_GUESSES)
        self._guesses[known] += 1
        traces_again = calls == 0 and rounds.bit_count() <= 1
        return sure if traces_again else sure + unsure
