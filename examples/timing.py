"""Times several callables side by side."""

import time
from collections.abc import Callable


def batch_seconds(call: Callable[[], object], size: int) -> float:
    """Seconds a call, over one batch."""
    started = time.perf_counter()
    for _ in range(size):
        call()
    return (time.perf_counter() - started) / size


def batch_size(call: Callable[[], object], seconds: float) -> int:
    """How many calls fill about `seconds`. Finding out warms the callable up.

    The faster of two batches decides. One slow call, such as a late trace, would otherwise make all batches tiny.
    """
    size = 1
    while (each := batch_seconds(call, size)) * size < seconds / 2:
        size *= 2
    return max(1, round(seconds / min(each, batch_seconds(call, size))))


def best_seconds(contenders: dict[str, Callable[[], object]], rounds: int = 10) -> dict[str, float]:
    """The best time of each. Their batches take turns, so that a slow spell of the machine hits all alike."""
    for call in contenders.values():
        call()
    sizes = {name: batch_size(call, 0.02) for name, call in contenders.items()}
    times = [{name: batch_seconds(call, sizes[name]) for name, call in contenders.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in contenders}
