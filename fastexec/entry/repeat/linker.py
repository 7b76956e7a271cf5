"""Finds the stations and paths that lead from a loop's segment back to it, and writes them as the code of a Repeat."""

import types
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from fastexec.bytecode.rewrite import arguments_at
from fastexec.bytecode.states import stop_at
from fastexec.entry.repeat.changes import Changes
from fastexec.entry.repeat.code import Body, Code, Operation, Path, Registers, Station, Unfit
from fastexec.entry.repeat.entry_paths import EntryPathWriter, Passage
from fastexec.entry.repeat.host_code import HostCode

if TYPE_CHECKING:
    from fastexec.entry.split import SplitFunction


class _Place(NamedTuple):
    """Where a station is. A segment may hand the very operation at which it starts to Python."""

    offset: int
    is_segment: bool


class _Route(NamedTuple):
    """A path before it is written. Its `operations` are those of host code, which follow the entry if it has one."""

    passage: Passage | None
    operations: tuple[Operation, ...]
    next: _Place


class Linker:
    """Makes the code that starts at the segment at `offset`. Raises Unfit if no path comes back there."""

    def __init__(self, split: "SplitFunction", offset: int) -> None:
        self._split, self._flow = split, split.flow
        self._registers = Registers(split.flow)
        self._host_code = HostCode(split.flow, split.scope, self._registers)
        self._loop = self._outermost_loop(offset)
        #: What keeps paths out, each with its line.
        self._obstacles: list[str] = []
        self._routes = self._rounds_from(_Place(offset, True))
        if not self._routes:
            raise Unfit(self._obstacles[0] if self._obstacles else "no trip has come back to its start")

    def code(self, extension: types.ModuleType, single_trip: Callable[..., Any], counts: "array[int]") -> Code:
        changes, bodies, registers = Changes(), list[Body](), self._registers
        for route in (each for routes in self._routes.values() for each in routes):
            if route.passage:
                changes.update(route.passage.changes)
            for operation in route.operations:
                changes.note_operation(operation)
        numbers = {place: number for number, place in enumerate(self._routes)}

        def path_of(route: _Route) -> Path:
            if route.passage is None:
                return Path(route.operations, numbers[route.next])
            writer = EntryPathWriter(route.passage, changes, registers, bodies)
            return writer.path(extension, route.operations, numbers[route.next])

        stations = []
        for (offset, is_segment), routes in self._routes.items():
            stored = tuple(sorted(self._flow.needed[offset] & changes.places))
            stop, stack = stop_at(offset, stored, is_segment), registers.stack(self._flow.depths[offset])
            stations.append(
                Station(tuple(map(path_of, routes)), is_segment, self._arguments(offset), stop, stored, stack)
            )
        return Code(registers.count, registers.constants, tuple(bodies), tuple(stations), single_trip, counts)

    def _outermost_loop(self, offset: int) -> range:
        """The offsets of all loops around this one."""
        loops = [each for each in self._flow.loops if offset in each]
        return range(min(each.start for each in loops), max(each.stop for each in loops))

    def _arguments(self, offset: int) -> tuple[int, ...]:
        return (*self._registers.stack(self._flow.depths[offset]), *arguments_at(self._flow, offset))

    def _rounds_from(self, start: _Place) -> dict[_Place, list[_Route]]:
        """The stations that lie on a way from `start` back to it, `start` first, with the routes between them."""
        found: dict[_Place, list[_Route]] = {}
        pending = [start]
        while pending:
            if (place := pending.pop()) not in found:
                found[place] = self._routes_from(place) if place.offset in self._loop else []
                pending += [each.next for each in found[place]]
        returning: set[_Place] = set()
        ends = {start}
        while ends:
            ends = {place for place, routes in found.items() if any(each.next in ends for each in routes)} - returning
            returning |= ends
        return {
            place: [each for each in routes if each.next in returning]
            for place, routes in found.items()
            if place in returning
        }

    def _routes_from(self, place: _Place) -> list[_Route]:
        offset, line = place.offset, self._flow.location(place.offset)[1]
        if not place.is_segment:
            if not (ways := self._host_code.ways(offset)):
                self._obstacles.append(f"Python runs line {line}")
            return [self._route(None, each.operations, self._place_of(each.next)) for each in ways]
        segment, routes, obstacles = self._split.segments[offset], list[_Route](), list[str]()
        for entry in sorted(segment.table.entries, key=lambda each: -each.calls):
            try:
                passage = Passage(entry, segment.trace_of(entry), self._flow, self._registers, self._arguments(offset))
            except Unfit as obstacle:
                obstacles.append(f"from line {line} on, {obstacle}")
                continue
            routes.append(self._route(passage, (), _Place(passage.exit.offset, False)))
        self._obstacles += [] if routes else obstacles[:1]
        return routes

    def _place_of(self, offset: int) -> _Place:
        return _Place(offset, offset in self._flow.seams and self._split.segment_at(offset) is not None)

    def _route(self, passage: Passage | None, operations: tuple[Operation, ...], place: _Place) -> _Route:
        """It goes on from `place` through all host code that cannot fail."""
        passed: set[_Place] = set()
        while not place.is_segment and place not in passed:
            ways = self._host_code.ways(place.offset)
            if len(ways) != 1 or not ways[0].cannot_fail:
                break
            passed.add(place)
            operations, place = operations + ways[0].operations, self._place_of(ways[0].next)
        return _Route(passage, operations, place)
