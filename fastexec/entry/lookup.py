"""Finds the entry for a call, in a tree that asks just for the values in which the entries differ.

runner.h walks the tree. An answer only chooses which entries to try: each has its own guards.
"""

from collections.abc import Callable, Hashable, Set
from types import ModuleType
from typing import Any, NamedTuple

from fastexec.entry.entries import Entry
from fastexec.entry.miss import Serve
from fastexec.entry.native import evaluator
from fastexec.guards import records
from fastexec.guards.sources import Call, Fetch, Source

#: A source, and the function of its value that is asked for; None for the value itself.
Question = tuple[Source, Callable[[Any], Any] | None]
Answers = dict[Question, Any]
#: A new entry is told apart from this many of the latest in its leaf, which keeps adding one linear in its guards.
_COMPARED = 4


class Leaf(list[Serve]):
    """First the entry that served last, then all of them."""

    def __init__(self, entry: Entry) -> None:
        super().__init__([entry.serve, entry.serve])
        self.entries = [entry]


class Fork(NamedTuple):
    ask: Serve  # gives the answer in a tuple, if the call has one
    branches: dict[Hashable, "Node"]
    others: "Node"  # the entries that do not depend on the answer
    question: Question
    types: Answers  # that `ask` checks on its way, since reading from any other object might change it


Node = Fork | Leaf | None


def _answers(entry: Entry, fetch: Fetch, native: ModuleType) -> Answers:
    """What all calls that the entry serves have in common."""
    answers: Answers = {}
    for guard in entry.guards:
        kind, source, expected = type(guard), guard.source, guard.expected
        if kind is records.TypeIs:
            answers[source, type] = expected
        elif kind is records.Length:
            answers[source, len] = expected
        elif kind is records.Is:
            answers[source, type], answers[source, id] = type(expected), id(expected)
        elif kind is records.Equals:
            answers[source, type] = type(expected)
            if records.compares_plainly(expected):
                answers[source, None] = expected
        elif type(guard) is records.TensorIs and not guard.any_size and expected.shape:
            answers[source, native.tensor_key] = native.tensor_key(fetch(source))
    return answers


class Tree:
    """Sorts entries by the values in which they differ, so that a look-up tries few. A Table owns two."""

    def __init__(self) -> None:
        self.root: Node = None
        self._answers: dict[Entry, Answers] = {}
        self._leaves: dict[Entry, Leaf] = {}

    def add(self, entry: Entry, fetch: Fetch, native: ModuleType) -> None:
        self._answers[entry] = _answers(entry, fetch, native)
        self.root = self._insert(self.root, entry, lambda node: self._split(node, entry, fetch, native))

    def prefer(self, entry: Entry) -> None:
        if leaf := self._leaves.get(entry):  # another thread may have removed the entry
            leaf[0] = entry.serve

    def neighbours(self, entry: Entry) -> int:
        """How many entries the look-up cannot tell from this one, so that a call tries their guards in turn."""
        return len(leaf.entries) - 1 if (leaf := self._leaves.get(entry)) else 0

    def remove(self, entries: Set[Entry]) -> None:
        self.root = self._without(self.root, entries)
        for entry in entries:
            self._answers.pop(entry, None)
            self._leaves.pop(entry, None)

    def _without(self, node: Node, entries: Set[Entry]) -> Node:
        """A new tree, since other threads may be walking this one."""
        if isinstance(node, Fork):
            pruned = ((answer, self._without(branch, entries)) for answer, branch in node.branches.items())
            branches: dict[Hashable, Node] = {answer: branch for answer, branch in pruned if branch is not None}
            others = self._without(node.others, entries)
            return node._replace(branches=branches, others=others) if branches else others
        leaf = None
        for entry in node.entries if node else ():
            if entry not in entries:
                leaf = self._insert(leaf, entry)
        return leaf

    def _insert(self, node: Node, entry: Entry, split: Callable[[Leaf], Node] = lambda leaf: None) -> Node:
        """Other threads may be walking the tree, so each change leaves it whole."""
        answers = self._answers[entry]
        if isinstance(node, Fork):
            if node.question not in answers or not node.types.items() <= answers.items():
                return node._replace(others=self._insert(node.others, entry, split))
            answer = answers[node.question]
            node.branches[answer] = self._insert(node.branches.get(answer), entry, split)
            return node
        if node is None:
            node = Leaf(entry)
        elif fork := split(node):
            for each in (*node.entries, entry):
                fork = self._insert(fork, each)
            return fork
        else:
            node.entries.append(entry)
            node.append(entry.serve)
        self._leaves[entry] = node
        self.prefer(entry)
        return node

    def _split(self, leaf: Leaf, entry: Entry, fetch: Fetch, native: ModuleType) -> Fork | None:
        answers, others = self._answers[entry], [self._answers[each] for each in leaf.entries[-_COMPARED:]]
        for question, answer in answers.items():
            if any(other.get(question, answer) != answer for other in others):
                return _fork(question, answers, fetch, native)
        return None


def _fork(question: Question, answers: Answers, fetch: Fetch, native: ModuleType) -> Fork:
    (source, function), path = question, dict[Source, None]()
    for each in source.lineage(path.__contains__):
        path[each] = None
    if function in (type, id):
        del path[source]
    types: Answers = {(each, type): answers[each, type] for each in path if (each, type) in answers}
    guards = [records.TypeIs(each, kind) for (each, _), kind in types.items()]
    asked = source if function is None else Call(function, source)
    return Fork(evaluator(native, guards, [asked], fetch), {}, None, question, types)
