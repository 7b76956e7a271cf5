"""Keeps signal handlers and debuggers from running in the middle of a trace.

torch runs fake tensors' Python from C++ that cannot pass an exception on, so a KeyboardInterrupt there aborts the
process or leaves a mode switched on. A handler could also change what the trace has read.
"""

import contextlib
import functools
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

#: The signals for which a trace is given up at once. The handlers of all others wait until it ends.
_URGENT = (signal.SIGINT, signal.SIGTERM)
_ENDING = (*_URGENT, signal.SIGALRM)


class Interrupted(BaseException):
    """Ends a trace, so that the handler of an urgent signal can run."""


class _Signals:
    """The handlers that are set aside, and the signals that wait for them. Only the main thread has any."""

    def __init__(self) -> None:
        self.handlers: dict[int, Callable[..., Any]] = {}
        self.waiting: dict[int, types.FrameType | None] = {}
        self.is_held = self.is_urgent = False
        self.deliveries = 0

    def hold(self) -> None:
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            if callable(handler) and handler != self._note:
                self.handlers[number] = handler
                signal.signal(number, self._note)
        self.is_held = True

    def _note(self, number: int, frame: types.FrameType | None) -> None:
        if not self.is_held:  # it came while the handlers were being swapped
            self.handlers[number](number, frame)
            return
        self.waiting[number] = frame
        self.is_urgent |= number in _URGENT or self.handlers[number] is signal.default_int_handler

    def release(self) -> None:
        waiting, self.waiting = self.waiting, {}
        self.is_held = self.is_urgent = False
        with contextlib.ExitStack() as handlers_to_run:  # each runs, even if an earlier one raises
            for number, frame in reversed(waiting.items()):
                self.deliveries += 1
                handlers_to_run.callback(self.handlers[number], number, frame)
            for number, handler in self.handlers.items():
                if signal.getsignal(number) == self._note:
                    signal.signal(number, handler)


_signals = _Signals()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Run the handlers of the signals that arrive in this block after it, and call no hook of a debugger in it.

    An urgent signal may end the block early. If its handler then raises nothing, the caller goes on after the block.
    """
    with contextlib.ExitStack() as afterwards:
        if _is_main_thread() and not _signals.is_held:
            afterwards.callback(_signals.release)
            afterwards.enter_context(contextlib.suppress(Interrupted))
            _signals.hold()
        for get_hook, set_hook in ((sys.getprofile, sys.setprofile), (sys.gettrace, sys.settrace)):
            if isinstance(hook := get_hook(), (types.FunctionType, types.MethodType)):  # one in C raises nothing
                afterwards.callback(set_hook, hook)
                set_hook(None)
        yield


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Run the handlers of the signals that end programs after this block. entry/signals.h does the same natively."""
    handlers = {number: signal.getsignal(number) for number in _ENDING} if _is_main_thread() else {}
    with contextlib.ExitStack() as waiting, contextlib.ExitStack() as swaps:
        put_off: Any = waiting.callback
        for number, handler in handlers.items():
            if callable(handler):
                swaps.callback(signal.signal, number, handler)
                signal.signal(number, functools.partial(put_off, handler))
        yield


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Let signals through again inside `held`, for a long wait that an exception may safely end."""
    with contextlib.ExitStack() as afterwards:
        if _is_main_thread() and _signals.is_held:
            afterwards.callback(_signals.hold)
            _signals.release()
        yield


def stop_if_urgent() -> None:
    """Called where a trace can end cleanly."""
    if _signals.is_urgent and _is_main_thread():
        raise Interrupted


def deliveries() -> int:
    """How many handlers have run late so far. One of them may have changed what a trace has just read."""
    return _signals.deliveries
