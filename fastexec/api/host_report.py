"""The part of `fastexec.explain` that is about split functions and their host calls."""

import linecache
import statistics
from collections import defaultdict
from collections.abc import Iterator

from fastexec.entry.host_calls import HostCall
from fastexec.entry.split import Splits

Location = tuple[str, int]


def computes_in_python(splits: Splits) -> bool:
    """Whether Python has been seen to make operations on tensors between the segments."""
    calls = (call for split in splits.functions.values() for call in split.host_calls.values())
    has_fallen_back = any(part.stats.counters.fallbacks for part in splits.parts())
    return has_fallen_back or any(call.operations and not call.is_traced for call in calls)


def loop_lines(splits: Splits) -> Iterator[str]:
    """One item for each rolled loop: how much of it a Repeat has run, or why none has."""
    for split in splits.functions.values():
        loops = defaultdict(list)
        for offset, repeat in split.repeats.items():
            loops[split.flow.loop_around(offset)].append(repeat)
        for loop, repeats in loops.items():
            taken = sum(each.paths_taken for each in repeats)
            obstacles = [each.obstacle for each in repeats if each.obstacle]
            facts = [f"a Repeat has run {taken} segments"] if taken else []
            facts += [f"it goes trip by trip, because {obstacles[0]}"] if len(obstacles) == len(repeats) else []
            if loop and facts:
                yield "{}:{}: {}".format(*split.flow.location(loop.start), "; ".join(facts))


def host_lines(splits: Splits) -> Iterator[str]:
    """One item for each line at which Python takes over: what its calls take, and why it is not traced."""
    causes: dict[Location, list[str]] = defaultdict(list)
    calls: dict[Location, list[HostCall]] = defaultdict(list)
    for split in splits.functions.values():
        for offset, cause in split.causes.items():
            causes[split.flow.location(offset)].append(cause)
        for call in split.host_calls.values():
            calls[call.location].append(call)
    for location in dict.fromkeys([*causes, *calls]):
        untraced = [call for call in calls[location] if call.seconds and not call.is_traced]
        operations = sum(call.operations for call in untraced)
        if not (causes[location] or operations):
            continue
        facts = []
        if untraced:
            facts.append(f"{1e6 * sum(statistics.median(call.seconds) for call in untraced):.1f} µs")
        if operations:
            facts.append(f"{operations} operations on tensors")
        if any(call.is_traced for call in calls[location]):
            facts.append("its callee is traced by itself")
        facts += causes[location][:1]
        yield f"{location[0]}:{location[1]}: `{linecache.getline(*location).strip():.60}`: {'; '.join(facts)}"


def host_seconds(splits: Splits) -> float:
    return sum(call.total_seconds for split in splits.functions.values() for call in split.host_calls.values())
