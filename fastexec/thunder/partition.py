"""Cuts a trace into regions, in program order, so that no write moves past a read."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fastexec.compat.thunder_core import BoundSymbol, Proxy
from fastexec.graph.calls import TorchCall, facts_of, layout_of, leaves, tensors_in
from fastexec.state import Modes


@dataclass
class Run:
    body: list[BoundSymbol]
    compiled: bool


def names_in(proxies: Iterable[object]) -> set[str]:
    return {proxy.name for proxy in proxies if isinstance(proxy, Proxy)}


def inputs_of(body: Sequence[BoundSymbol]) -> list[Proxy]:
    made: set[str] = set()
    inputs = {}
    for bsym in body:
        inputs.update({proxy.name: proxy for proxy in bsym.flat_proxy_args if proxy.name not in made})
        made |= names_in(bsym.flat_proxy_outs)
    return list(inputs.values())


def outputs_of(body: Sequence[BoundSymbol], needed: set[str]) -> list[Proxy]:
    outside = names_in(inputs_of(body))
    made = (proxy for bsym in body for proxy in bsym.flat_proxy_outs)
    return list({proxy.name: proxy for proxy in made if proxy.name in needed and proxy.name not in outside}.values())


def without_dead_code(body: Sequence[BoundSymbol], needed: set[str]) -> list[BoundSymbol]:
    needed, kept = set(needed), []
    for bsym in reversed(body):
        if facts_of(bsym).must_run or needed & names_in(bsym.flat_proxy_outs):
            kept.append(bsym)
            needed |= names_in(bsym.flat_proxy_args)
    return kept[::-1]


def split_off_views(
    body: Sequence[BoundSymbol], needed: set[str], keep_sole_views: bool
) -> tuple[list[BoundSymbol], list[BoundSymbol]]:
    """Split `body` into a core whose results share no memory, and a tail that makes the needed views of them.

    With `keep_sole_views`, the core keeps a view that is all that anyone sees of a tensor that it made.
    """
    sole: set[str] = set()
    if keep_sole_views:
        visible = tensors_in((*inputs_of(body), *outputs_of(body, needed)))
        storages = [layout_of(proxy).storage for proxy in visible]
        sole = {p.name for p in visible if layout_of(p).whole and storages.count(layout_of(p).storage) == 1}
    needed, tail = set(needed), []
    for bsym in reversed(body):
        if facts_of(bsym).is_view and (needed - sole) & names_in(bsym.flat_proxy_outs):
            tail.append(bsym)
            needed = (needed - names_in(bsym.flat_proxy_outs)) | names_in(bsym.flat_proxy_args)
    return without_dead_code(body, needed), tail[::-1]


class _OpenRun:
    """A compiled region that is still growing."""

    def __init__(self) -> None:
        self.body: list[BoundSymbol] = []
        self.names: set[str] = set()
        self.touched: set[int] = set()
        self.own: set[int] = set()
        self.writes_outside = self.may_fail = False

    def _writes_outside(self, bsym: BoundSymbol) -> bool:
        return any(storage not in self.own for storage, _ in facts_of(bsym).writes)

    def accepts(self, bsym: BoundSymbol) -> bool:
        # A region that fails is run again, lean, for eager's error; so it must not have written anything.
        may_fail = self.may_fail or facts_of(bsym).may_fail
        return not (may_fail and (self.writes_outside or self._writes_outside(bsym)))

    def add(self, bsym: BoundSymbol) -> None:
        facts = facts_of(bsym)
        self.writes_outside |= self._writes_outside(bsym)
        self.may_fail |= facts.may_fail
        self.touched |= _storages((*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
        if not facts.is_view:
            self.own |= _storages(bsym.flat_proxy_outs)
        self.names |= names_in(bsym.flat_proxy_outs)
        self.body.append(bsym)

    def can_follow(self, bsym: BoundSymbol, unshared: set[int]) -> bool:
        """Whether `bsym`, which comes later, may as well run before the region."""
        facts = facts_of(bsym)
        if facts.opaque or facts.irregular or self.names & names_in(bsym.flat_proxy_args):
            return False
        private = unshared - self.touched
        if self.writes_outside and (facts.may_fail or not _storages(bsym.flat_proxy_args) <= private):
            return False
        return all(storage in private for storage, _ in facts.writes)


def _storages(proxies: Iterable[Proxy]) -> set[int]:
    return {layout_of(proxy).storage for proxy in tensors_in(proxies)}


def _compiled_runs(body: Sequence[BoundSymbol], ambient: Modes) -> list[Run]:
    runs: list[Run] = []
    current = _OpenRun()
    unshared: set[int] = set()  # made by the trace from no other tensor, so no input can overlap them
    for bsym in body:
        facts = facts_of(bsym)
        modes = facts.modes or ambient
        in_plain_modes = modes.inference == ambient.inference and not modes.autocast
        compilable = facts.compilable and in_plain_modes and not facts.uses_grad
        if not (current.accepts(bsym) if compilable else current.can_follow(bsym, unshared)):
            runs.append(Run(current.body, compiled=True))
            current = _OpenRun()
        if compilable:
            current.add(bsym)
        else:
            runs.append(Run([bsym], compiled=False))
            if not (facts.opaque or facts.irregular or tensors_in(bsym.flat_proxy_args)):
                unshared |= _storages(bsym.flat_proxy_outs)
    return [*runs, Run(current.body, compiled=True)]


def partition(body: Sequence[BoundSymbol], output: object, ambient: Modes, compile: bool) -> list[Run]:
    """Runs of our own calls, compiled where possible; another executor's operation is a run by itself."""
    # Once shapes or memory are rearranged in place, what was recorded of a tensor no longer holds throughout.
    rearranged = any(facts.irregular and facts.writes and not facts.opaque for facts in map(facts_of, body))
    runs = _compiled_runs(body, ambient) if compile and not rearranged else [Run(list(body), compiled=False)]
    needed = names_in(leaves(output))
    reversed_runs = []
    for run in reversed(runs):
        core, tail = split_off_views(run.body, needed, keep_sole_views=True) if run.compiled else ([], run.body)
        if all(facts_of(bsym).is_view for bsym in core):
            core, tail = [], run.body
        reversed_runs += [Run(tail, compiled=False), Run(core, compiled=True)]
        needed = (needed - names_in(outputs_of(tail, needed))) | names_in(inputs_of(tail))
        needed |= names_in(inputs_of(core))
    merged: list[Run] = []
    for compiled, group in itertools.groupby(
        filter(lambda run: run.body, reversed(reversed_runs)), lambda r: r.compiled
    ):
        if compiled:
            merged += group
            continue
        lean = (bsym for run in group for bsym in run.body)
        merged += [Run(list(same), False) for _, same in itertools.groupby(lean, _ours_or_itself)]
    return merged


def _ours_or_itself(bsym: BoundSymbol) -> int:
    return 0 if isinstance(bsym.sym, TorchCall) else id(bsym)
