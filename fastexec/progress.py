"""What surrounds a compile: one thread at a time, one collection, timing, and word on a terminal if it takes long."""

import concurrent.futures.thread  # noqa: F401  its hook takes a lock that a build needs, so it must run after ours
import contextlib
import ctypes
import gc
import math
import os
import sys
import threading
import time
from collections.abc import Iterator

from fastexec.threads import PROGRESS_THREAD

PATIENCE_SECONDS = 3.0
#: How long a fork waits for another thread's compile, which might in turn be waiting for the thread that forks.
FORK_PATIENCE_SECONDS = 120.0
#: A thread with less stack than the first traces on a borrowed one. If there is none to borrow, it needs the second.
AMPLE_STACK, LEAST_STACK = 2 << 20, 256 << 10


class _Compiler:
    """One thread compiles at a time, since neither Dynamo nor Inductor is thread-safe."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self.activities: list[str] = []
        self.is_slow = self.has_paused_gc = False
        self._forking: set[int] = set()

    def before_fork(self) -> None:
        """A child would inherit a half-made trace, and locks that no thread of its own will release."""
        if self.lock.acquire(timeout=FORK_PATIENCE_SECONDS):
            self._forking.add(threading.get_ident())

    def after_fork(self, in_child: bool = False) -> None:
        if threading.get_ident() in self._forking:
            self._forking.remove(threading.get_ident())
            self.lock.release()
        elif in_child:
            if self.has_paused_gc:
                gc.enable()
            self.reset()

    def announce(self) -> None:
        self.is_slow = True
        if activities := self.activities[:]:
            print(f"fastexec: {': '.join(activities)} ...", file=sys.stderr, flush=True)


_compiler = _Compiler()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiler.before_fork,
        after_in_parent=_compiler.after_fork,
        after_in_child=lambda: _compiler.after_fork(in_child=True),
    )


def is_compiling() -> bool:
    """Whether any thread is."""
    return bool(_compiler.activities)


@contextlib.contextmanager
def compiling(activity: str) -> Iterator[None]:
    with _compiler.lock:
        activities, timer = _compiler.activities, None
        activities.append(activity)
        if len(activities) == 1 and sys.stderr is not None and sys.stderr.isatty():
            timer = threading.Timer(PATIENCE_SECONDS, _compiler.announce)
            timer.name, timer.daemon = PROGRESS_THREAD, True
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
    """Pause the garbage collector, and collect the young objects when the outermost such block ends.

    Tracing leaves cycles that hold the arguments and the model. Kept young, they are cheap to collect.
    """
    if _compiler.has_paused_gc:
        yield
        return
    was_enabled = gc.isenabled()
    _compiler.has_paused_gc = was_enabled
    gc.disable()
    try:
        yield
    finally:
        gc.collect(1)
        if was_enabled:
            gc.enable()
            _compiler.has_paused_gc = False


def stack_bytes() -> float:
    """The size of this thread's stack, where that is fixed and can be told."""
    if sys.platform != "linux" or threading.get_native_id() == os.getpid():
        return math.inf
    libc, attributes, size = ctypes.CDLL(None), (ctypes.c_void_p * 32)(), ctypes.c_size_t()
    if libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes):
        return math.inf
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return size.value
