"""The calls that Python makes in a split function. One that computes with tensors is traced by itself."""

import functools
import operator
import statistics
import types
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from fastexec.entry import generators, native
from fastexec.entry.jitted import Jitted
from fastexec.entry.stats import Stats
from fastexec.frontend.python.authors import is_own_code
from fastexec.frontend.python.call import Failed
from fastexec.frontend.python.exits import OPERATIONS_WORTH_TRACING

if TYPE_CHECKING:
    from fastexec.entry.split import Splits

#: A host call with this many operations on tensors gets a warning if no part of it can be traced.
_OPERATIONS_WORTH_A_WARNING = 32
#: How many of a host call's latest times `explain` goes by.
_TIMES_KEPT = 9


class HostCall:
    """One call in host code. It is watched now and then, and traced by itself if it computes with tensors."""

    def __init__(self, splits: "Splits", location: tuple[str, int], place_in_callables: int) -> None:
        self.location, self.place_in_callables = location, place_in_callables
        #: The most operations on tensors that a watched call has made.
        self.operations = 0
        self.seconds = deque[float](maxlen=_TIMES_KEPT)
        self.callee: Callee | None = None
        #: Holds what makes the call in the place of Python, or None.
        self.replacement: list[Any] = [None]
        self._splits = splits
        extension = native.extension()
        #: What the rewritten function calls, with the callee and its arguments.
        self.caller: Any = operator.call
        if extension is not None:
            self.caller = extension.HostCall(self.replacement, self._meet, self._note_work, operator.call)

    @property
    def is_traced(self) -> bool:
        return self.callee is not None and self.replacement[0] is not None

    @property
    def total_seconds(self) -> float:
        """What Python has taken to make its calls, going by those that were watched."""
        is_plain = self.seconds and self.replacement[0] is None
        return statistics.median(self.seconds) * self.caller.calls if is_plain else 0.0

    def _note_work(self, callee: Any, operations: int, seconds: float) -> None:
        self.operations = max(self.operations, operations)
        self.seconds.append(seconds)
        if operations >= OPERATIONS_WORTH_TRACING and not isinstance(callee, types.BuiltinFunctionType):
            self.trace_callee()

    def _meet(self, callee: Any) -> None:
        """The generator functions of libraries, such as `parameters()`, hardly ever compute."""
        if generators.can_split(callee) and (
            callee.__name__ == "<genexpr>" or is_own_code(callee.__code__.co_filename)
        ):
            self.replacement[0] = functools.partial(generators.start, self._splits)

    def trace_callee(self) -> None:
        if self.callee is None:
            self.callee = Callee(self._splits, weakref.proxy(self))
            self.replacement[0] = self.callee.new_front()


class Callee(Jitted):
    """The cache of one host call that computes with tensors. Its arguments are the callable and that one's own."""

    def __init__(self, splits: "Splits", call: HostCall) -> None:
        name, definition = f"the call in line {call.location[1]}", call.location
        pipeline, stats = splits.pipeline, Stats.new()
        super().__init__(
            pipeline, stats, splits, start=operator.call, slow_path=operator.call, name=name, definition=definition
        )
        self._call, self.maker.makes_parts = call, True

    def accepts_exit(self, failed: Failed) -> bool:
        return True

    def report(self, failed: Failed) -> None:
        """Where it falls back, it is the host call that it was."""
        if not failed.has_entered_python and not self.has_entries:
            self._call.replacement[0] = None
        elif failed.has_entered_python and self._call.operations >= _OPERATIONS_WORTH_A_WARNING:
            super().report(failed)
