"""Cuts a trace into regions, in program order, so that no write moves past a read."""

import enum
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from fastexec.compat.thunder_core import BoundSymbol, Proxy
from fastexec.graph.branches import buffer_of, is_commit
from fastexec.graph.calls import TorchCall, facts_of, known_layout, leaves, tensors_in
from fastexec.graph.nodes import AtenCall, Measure
from fastexec.passes import rules  # noqa: F401  (fills the table)
from fastexec.passes.select import lowered

Engine = enum.Enum("Engine", "LEAN NATIVE INDUCTOR")
_MOST_COPIED_BYTES = 2**16


@dataclass
class Run:
    body: list[BoundSymbol]
    engine: Engine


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


def _may_be_refused(bsym: BoundSymbol) -> bool:
    """Fake tensors miss some errors, whereas a rule takes only what eager accepts."""
    calls = (node for node in facts_of(bsym).nodes or () if type(node) is AtenCall)
    return any(type(each) is AtenCall for call in calls for each in lowered(call, exact=False))


def without_dead_code(body: Sequence[BoundSymbol], needed: set[str]) -> list[BoundSymbol]:
    needed, kept = set(needed), []
    for bsym in reversed(body):
        if facts_of(bsym).must_run or needed & names_in(bsym.flat_proxy_outs) or _may_be_refused(bsym):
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
        seen = Counter(layout.buffer for layout in map(known_layout, visible) if layout)
        sole = {p.name for p in visible if (layout := known_layout(p)) and layout.is_whole and seen[layout.buffer] == 1}
    needed, tail = set(needed), []
    for bsym in reversed(body):
        if facts_of(bsym).is_view and (needed & (made := names_in(bsym.flat_proxy_outs))) - sole:
            tail.append(bsym)
            needed -= made
            needed |= names_in(bsym.flat_proxy_args)
    return without_dead_code(body, needed), tail[::-1]


def _stretches(body: Sequence[BoundSymbol]) -> Iterator[int]:
    """Number the calls, with a new number where a region must end.

    A region copies the inputs that it writes to before it measures a size, to undo that. Large ones are spared.
    """
    number, has_large_write, inputs = 0, False, set(map(buffer_of, inputs_of(body)))
    for bsym in body:
        facts = facts_of(bsym)
        if has_large_write and any(type(node) is Measure for node in facts.nodes or ()):
            number, has_large_write = number + 1, False
        sizes = (buffer.nbytes for buffer, _ in facts.writes if buffer in inputs)
        has_large_write |= any(type(each) is not int or each > _MOST_COPIED_BYTES for each in sizes)
        yield number


def partition(
    body: Sequence[BoundSymbol], output: object, engine_for: Callable[[BoundSymbol], Engine], keep_sole_views: bool
) -> list[Run]:
    """Runs of our own calls, compiled where possible; another executor's operation is a run by itself."""
    # Once shapes or memory are rearranged in place, what was recorded of a tensor no longer holds throughout.
    rearranged = any(facts.irregular and facts.writes and not facts.opaque for facts in map(facts_of, body))
    engines = [Engine.LEAN if rearranged else engine_for(bsym) for bsym in body]
    grouped = itertools.groupby(zip(engines, _stretches(body), body, strict=True), lambda each: each[:2])
    needed = names_in(leaves(output))
    reversed_runs = []
    for engine, calls in reversed([(engine, [each[2] for each in group]) for (engine, _), group in grouped]):
        core, tail = ([], calls) if engine is Engine.LEAN else split_off_views(calls, needed, keep_sole_views)
        if all(facts_of(bsym).is_view or is_commit(bsym) for bsym in core):
            core, tail = [], calls
        reversed_runs += [Run(tail, Engine.LEAN), Run(core, engine)]
        needed = (needed - names_in(outputs_of(tail, needed))) | names_in(inputs_of(tail))
        needed |= names_in(inputs_of(core))
    merged: list[Run] = []
    for engine, group in itertools.groupby((run for run in reversed(reversed_runs) if run.body), lambda r: r.engine):
        if engine is not Engine.LEAN:
            merged += group
            continue
        lean = (bsym for run in group for bsym in run.body)
        merged += [Run(list(same), engine) for _, same in itertools.groupby(lean, _ours_or_itself)]
    return merged


def _ours_or_itself(bsym: BoundSymbol) -> int:
    return 0 if isinstance(bsym.sym, TorchCall) else id(bsym)
