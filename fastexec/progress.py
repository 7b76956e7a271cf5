"""What surrounds a compile: one thread at a time, one collection, timing, and word on a terminal if it takes long."""

import contextlib
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator

PATIENCE_SECONDS = 3.0


class _Compiler:
    """Tracing writes to the user's objects for a moment, and neither Dynamo nor Inductor is thread-safe."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.activities: list[str] = []
        self.is_slow = False

    def announce(self) -> None:
        self.is_slow = True
        if activities := self.activities[:]:
            print(f"fastexec: {': '.join(activities)} ...", file=sys.stderr, flush=True)


_compiler = _Compiler()
if hasattr(os, "register_at_fork"):
    # The thread that holds the lock does not exist in the child.
    os.register_at_fork(after_in_child=_compiler.reset)


@contextlib.contextmanager
def compiling(activity: str) -> Iterator[None]:
    with _compiler.lock:
        activities, timer = _compiler.activities, None
        activities.append(activity)
        if len(activities) == 1 and sys.stderr is not None and sys.stderr.isatty():
            timer = threading.Timer(PATIENCE_SECONDS, _compiler.announce)
            timer.daemon = True
            timer.start()
        elif _compiler.is_slow:
            _compiler.announce()
        try:
            yield
        finally:
            activities.pop()
            if timer is not None:
                timer.cancel()
                timer.join()
                _compiler.is_slow = False


@contextlib.contextmanager
def timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Add the time of the block to a stage, less that of the stages within it."""
    started, recorded = time.perf_counter(), sum(seconds.values())
    seconds.setdefault(stage, 0.0)
    try:
        yield
    finally:
        seconds[stage] += time.perf_counter() - started - (sum(seconds.values()) - recorded)


@contextlib.contextmanager
def collecting_once() -> Iterator[None]:
    """Tracing leaves cycles that hold the arguments and the model. Kept young, they are cheap to collect."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(1)
        if was_enabled:
            gc.enable()
