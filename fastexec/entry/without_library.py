"""What runner.h does, for use where the native library is missing."""

import contextlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastexec.artifact.schema import Artifact
from fastexec.entry.counters import Report
from fastexec.entry.miss import MISS, Miss, Serve
from fastexec.errors import Mismatch, Restart
from fastexec.guards.emit import Evaluator
from fastexec.guards.sources import Source
from fastexec.interrupts import postponed


def serving_by_trace(
    check: Evaluator,
    places: Mapping[Source, int],
    artifact: Artifact,
    count: "array[int]",
    report: Report,
    last_report: list[Any],
    original: Callable[..., Any],
) -> Serve:
    """`places` says where each source is among the values that `check` gives."""
    computation = artifact.computation
    inputs = [places[each] for each in computation.inputs]
    cause_of_restart = Exception if artifact.reruns_on_error else Restart

    def serve(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (fetched := check(args, kwargs)) is None:
            return MISS
        count[0] += 1
        last_report[0] = report
        with postponed() if artifact.holds_signals else contextlib.nullcontext():
            try:
                outputs = computation.function(*[fetched[at] for at in inputs])
            except Mismatch as error:
                count[0] -= 1
                return Miss(artifact.decisions, error.args)
            except cause_of_restart:
                count[1] += 1  # the original runs after this block, so that this is not the context of its error
            else:
                outputs = [outputs] if computation.returns_one else outputs
                return artifact.epilogue.run(lambda source: fetched[places[source]], outputs)
        return original(*args, **kwargs)

    return serve


def serving_by_original(
    check: Evaluator, count: "array[int]", original: Callable[..., Any], sampler: Serve | None
) -> Serve:
    def serve(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if check(args, kwargs) is None:
            return MISS
        count[0] += 1
        if sampler and count[0].bit_count() == 1:
            sampler(args, kwargs)
        return original(*args, **kwargs)

    return serve


def look_up(entries: Sequence[Serve], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Tries each in turn."""
    for serve in entries:
        if (result := serve(args, kwargs)) is not MISS:
            return result
    return MISS
