"""Functions that are split into traced segments and host code, which Python runs between them.

A function starts out whole. When one of its traces ends at an exit, it gets a SplitFunction, which owns the rewritten
code of bytecode/rewrite.py. Each resume point in that code has a cache of its own, a Segment, whose traces may end at
new exits. The code is rewritten for each, and a running frame moves over to the new code.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from fastexec.bytecode.flow import RETURNS, Flow
from fastexec.bytecode.rewrite import Applier, rewrite
from fastexec.bytecode.states import Exit, Moved, Stop
from fastexec.entry import generators, native
from fastexec.entry.host_calls import HostCall
from fastexec.entry.jitted import Jitted
from fastexec.entry.miss import Handover
from fastexec.entry.pipeline import Pipeline
from fastexec.entry.repeat.front import Repeat
from fastexec.entry.rows import lazily_if_tensor
from fastexec.entry.segments import Segment
from fastexec.entry.stats import Stats
from fastexec.frontend.python.exits import CodePoint, Departure
from fastexec.frontend.python.loops import LoopHead
from fastexec.frontend.recurrent import Sequences
from fastexec.frontend.sweeps import sweep
from fastexec.progress import compiling

#: These only pass a value on or drop it. Python runs them after host code, which spares the next segment a guard.
_PLUMBING = (
    *(*RETURNS, "STORE_FAST", "STORE_DEREF", "POP_TOP", "UNPACK_SEQUENCE", "SWAP", "NOP"),
    *("JUMP_", "POP_JUMP_", "FOR_ITER", "END_FOR", "YIELD_VALUE", "RESUME"),
)


class Splits:
    """The split functions behind one jitted function, which owns this. Their segments refer to it weakly."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.functions: dict[tuple[int, int], SplitFunction] = {}
        self.long_loops: set[LoopHead] = set()
        self.sequences = Sequences(functools.partial(Splits._traced_sweep, weakref.proxy(self)))
        self._sweeps: tuple[Jitted, Callable[..., Any]] | None = None

    def _traced_sweep(self) -> Callable[..., Any]:
        """The loop of the recurrent layers has a cache of its own, which all of them share. `self` is a weak proxy."""
        if self._sweeps is None:
            name, place = "a recurrent layer", (sweep.__code__.co_filename, sweep.__code__.co_firstlineno)
            cache = Jitted(self.pipeline, Stats.new(), self, start=sweep, slow_path=sweep, name=name, definition=place)
            self._sweeps = cache, cache.new_front()
        return self._sweeps[1]

    def keeper(self) -> "Splits":
        """Gives a strong reference to whoever has a weak proxy."""
        return self

    def generator_starter(self, function: Any) -> Callable[..., Any] | None:
        return functools.partial(generators.start, self, function) if generators.can_split(function) else None

    def is_known_exit(self, place: CodePoint) -> bool:
        split = self.functions.get(_key(place))
        return split is not None and place.offset in split.causes

    def split_at(self, departure: Departure) -> "SplitFunction":
        split = self.function_of(departure.place)
        split.add_exit(departure)
        return split

    def function_of(self, place: CodePoint) -> "SplitFunction":
        if _key(place) not in self.functions:
            self.functions[_key(place)] = SplitFunction(weakref.proxy(self), place.flow, place.scope)
        return self.functions[_key(place)]

    def parts(self) -> list[Jitted]:
        """The caches of the segments after the first, and of the host calls that are traced by themselves."""
        parts: list[Jitted] = [self._sweeps[0]] if self._sweeps else []
        for split in self.functions.values():
            parts += split.segments.values()
            parts += [call.callee for call in split.host_calls.values() if call.callee and call.is_traced]
        return parts


def _key(place: CodePoint) -> tuple[int, int]:
    return id(place.flow.code), id(place.scope)


class _Callables(list[Any]):
    """Unlike a list, it can be referred to weakly, as the constants of a code object must."""


class SplitFunction:
    """One function's host code, segments and host calls. It is the `Division` by which that function is rewritten."""

    def __init__(self, splits: Splits, flow: Flow, scope: dict[str, Any]) -> None:
        self.splits, self.flow, self.scope = splits, flow, scope
        #: For each operation at which traces stop, why they do.
        self.causes: dict[int, str] = {}
        self.segments: dict[int, Segment] = {}
        self.host_calls: dict[int, HostCall] = {}
        self.repeats: dict[int, Repeat] = {}  # by the offset of their segment
        #: The latest rewritten function.
        self.function: Callable[[Any], Any]
        self._host_code: set[int] = set()
        self._exits: dict[Exit, None] = {}
        self._owned = _Callables([functools.partial(_hand_over, weakref.proxy(self))])
        self.callables = weakref.proxy(self._owned)
        self.applier = extension.Applier() if (extension := native.extension()) else Applier()
        settings = splits.pipeline.settings
        has_rows = settings.options.native and settings.has_library
        self.before_iterating: Callable[[Any], Any] | None = lazily_if_tensor if has_rows else None

    def add_exit(self, departure: Departure) -> None:
        offset, retreat = departure.place.offset, departure.retreat
        if retreat is not None:
            is_elsewhere = retreat.location not in (None, self.flow.location(offset))
            place = ", at {}:{}".format(*retreat.location) if retreat.location and is_elsewhere else ""
            self.causes.setdefault(offset, retreat.cause + place)
            if retreat.busy_call is not None:
                self._host_call(retreat.busy_call).trace_callee()
        host_code = (
            offset,
            *(retreat.host_code if retreat else ()),
            *(() if departure.is_worthwhile else departure.visited),
        )
        self.give_to_python(host_code, departure.exit)

    def give_to_python(self, offsets: Iterable[int], exit: Exit) -> None:
        """Make these operations host code, and `exit` a way into it."""
        before = len(self._host_code), len(self._exits)
        self._host_code.update(offsets)
        self._exits[exit] = None
        if before != (len(self._host_code), len(self._exits)):
            self.function = rewrite(self.flow, self.scope, self._exits, self)

    def add_stops(self, stops: Collection[Stop]) -> None:
        if not self._exits.keys() >= set(stops):
            self._exits |= dict.fromkeys(stops)
            self.function = rewrite(self.flow, self.scope, self._exits, self)

    def function_for(self, exit: Exit) -> Callable[[Any], Any]:
        """The latest rewritten function. The exit by which a segment is skipped is added when it is first taken."""
        if exit.skips_segment:
            with compiling(self.flow.code.co_qualname):
                self.give_to_python((), exit)
        return self.function

    @property
    def is_all_host_code(self) -> bool:
        """Whether tracing has found nothing in it that is worth a segment."""
        has_callees = any(call.replacement[0] for call in self.host_calls.values())
        return not has_callees and all(self.segment_at(offset) is None for offset in list(self.segments))

    def segment_at(self, offset: int) -> int | None:
        segment = self.segments.get(offset)
        is_in_use = segment is not None and segment.has_entries and not segment.has_stopped
        if not is_in_use and (offset in self._host_code or self._is_plumbing(offset)):
            return None
        if segment is None:
            segment = self.segments[offset] = Segment(weakref.proxy(self), offset, len(self._owned))
            self._owned.append(segment.new_front())
        return segment.place_in_callables

    def _is_plumbing(self, offset: int) -> bool:
        """Besides `_PLUMBING`, that is the call of `__exit__` at the end of a block that Python began."""
        name = self.flow.operations[offset].name
        return (name.startswith(_PLUMBING) and "LOAD" not in name) or offset in self.flow.block_ends

    def host_call_at(self, offset: int) -> int:
        return self._host_call(offset).place_in_callables

    def _host_call(self, offset: int) -> HostCall:
        if offset not in self.host_calls:
            call = self.host_calls[offset] = HostCall(self.splits, self.flow.location(offset), len(self._owned))
            self._owned.append(call.caller)
        return self.host_calls[offset]


def _hand_over(split: SplitFunction, moved: Moved) -> Handover:
    return Handover((split.function_for(moved.state[0]), [moved]))
