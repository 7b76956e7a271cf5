"""Makes the path of an entry: the guards that are not steady, its computation, its epilogue and its exit."""

import math
import operator
import types
from collections.abc import Sequence
from typing import Any

from fastexec.artifact.schema import SizeTest
from fastexec.bytecode.flow import Flow
from fastexec.bytecode.states import UNBOUND, Exit
from fastexec.entry import native
from fastexec.entry.entries import Entry
from fastexec.entry.repeat.changes import Changes, Steadiness, is_arithmetic
from fastexec.entry.repeat.code import Body, Op, Operation, Path, Registers
from fastexec.entry.repeat.computation import Computation, PathWriter
from fastexec.frontend.python.call import Traced
from fastexec.guards import records
from fastexec.guards.epilogue import Action, Operand, Output, build_dict, build_list, build_tuple
from fastexec.guards.sources import ARGS, Attribute, Call, Fetch, Fixed, Item, Source

_UNARY = ("neg", "abs", "sqrt", "exp", "log", "sin", "cos")


class Passage:
    """An entry that a Repeat can take. Raises Unfit for any other. `arguments` has the registers of its arguments."""

    def __init__(
        self, entry: Entry, traced: Traced, flow: Flow, registers: Registers, arguments: Sequence[int]
    ) -> None:
        assert entry.report is not None and traced.departure is not None
        self.entry, self.traced, self.flow, self.arguments = entry, traced, flow, arguments
        self.exit: Exit = traced.departure.exit
        self.computation = Computation(entry.report.built)
        state = traced.epilogue.result
        assert isinstance(state, Action)
        self.actions = [each for each in traced.epilogue.actions if each is not state]
        places = (*self.exit.stored, *reversed(registers.stack(flow.depths[self.exit.offset])))
        assigned = dict(zip(places, state.operands[1:], strict=True)) | dict.fromkeys(self.exit.deleted, Fixed(UNBOUND))
        unneeded = set(range(len(flow.slot_names))) - flow.needed[self.exit.offset]
        #: The new value of each place that it changes.
        self.moves: dict[int, Operand] = {
            place: value for place, value in assigned.items() if place not in unneeded and self.place_of(value) != place
        }
        self.changes = Changes(set(self.moves))
        for action in self.actions:
            place = self.place_of(action.operands[0]) if action.operands else None
            self.changes.note_action(action, place if place in flow.slots_of(flow.code.co_cellvars) else None)

    def place_of(self, operand: Any) -> int | None:
        """The register of an argument."""
        is_argument = type(operand) is Item and operand.parents[0] is ARGS
        return self.arguments[operand.key] if is_argument else None


class EntryPathWriter(PathWriter):
    """Writes the path of one Passage."""

    def __init__(self, passage: Passage, changes: Changes, registers: Registers, bodies: list[Body]) -> None:
        super().__init__(registers, bodies)
        self._passage = passage
        self._steadiness = Steadiness(changes, passage.flow, passage.entry.guards, passage.arguments)
        self._registers_of: dict[Any, int] = {}
        self._fetched: dict[Source, int] = {}
        self._tensors = [each.source for each in passage.entry.guards if type(each) is records.TensorIs]
        self._untested_tensors = set(self._tensors)

    def path(self, extension: types.ModuleType, then: Sequence[Operation], station: int) -> Path:
        """It ends with the operations `then`, and leads to `station`."""
        passage, traced = self._passage, self._passage.traced
        for guard in passage.entry.guards:
            if not self._steadiness.of_guard(guard):
                self._check(guard)
        self._check_distinct(self._tensors)
        for source in traced.epilogue.sources():
            if not self._steadiness.of_source(source):
                self._register(source)  # before anything changes
        inputs = list(map(self._register, traced.inputs))
        self.steady.update(
            at for at, each in zip(inputs, traced.inputs, strict=True) if self._steadiness.of_source(each)
        )
        outputs = passage.computation.write(self, inputs)
        self._registers_of |= {Output(at): each for at, each in enumerate(outputs)}
        for action in passage.actions:
            self._registers_of[action] = self._act(action)
        self._move({place: self._register(value) for place, value in passage.moves.items()})
        sources = dict(zip(inputs, traced.inputs, strict=True))
        conditions = [
            records.Is(Call(test, sources[at]), True)
            for at, test in self.conditions
            if at in self.steady & set(sources)
        ]
        conditions += [
            records.Is(Call(isinstance, each, Fixed(dict)), True) for each in self._steadiness.taken_for_dicts
        ]
        fetch = native.evaluator(extension, conditions, list(self._fetched), Fetch((), {}))
        entry = passage.entry
        operations = (*self.operations, *then)
        return Path(operations, station, entry.native_guards, fetch, tuple(self._fetched.values()), entry.calls_cell)

    def _register(self, operand: Operand) -> int:
        """Where the operand is. A source that is not steady is fetched when it is first asked for."""
        known = self._registers_of

        def is_at_hand(source: Source) -> bool:
            return source in known or self._steadiness.of_source(source) or self._passage.place_of(source) is not None

        if operand in known or not isinstance(operand, Source):
            return known[operand]
        if isinstance(operand, Fixed):
            return self.registers.constant(operand.value)
        if (place := self._passage.place_of(operand)) is not None:
            return place
        if self._steadiness.of_source(operand):
            known[operand] = self._fetched[operand] = self.registers.new()
        for each in operand.lineage(is_at_hand):
            known[each] = self._fetch(each, tuple(map(self._register, each.parents)))
        return known[operand]

    def _fetch(self, source: Source, parents: tuple[int, ...]) -> int:
        constant = self.registers.constant
        if type(source) is Item:
            return self.compute(Op.CALL, (*parents, constant(source.key)), operator.getitem)
        if type(source) is Attribute:
            return self.compute(
                Op.GRAD if source.name == "grad" else Op.CALL, (*parents, constant(source.name)), getattr
            )
        function = source.function if type(source) is Call else source.step
        name = function.__name__ if is_arithmetic(function) and function is not math.pow else ""  # which gives floats
        if name and len(parents) == (1 if name in _UNARY else 2):
            return self.compute(Op.COMPUTE, parents, function, name)
        return self.compute(Op.CALL, parents, function)

    def _check(self, guard: records.Guard) -> None:
        kind, source, expected, constant = type(guard), guard.source, guard.expected, self.registers.constant
        if isinstance(source, SizeTest):  # each of its tensors is tested to be as it was
            return
        if type(source) is Call and source.function is records.all_distinct and expected is True:
            self._check_distinct(source.parents)
            return
        value = self._register(source)
        if kind is records.TypeIs and self._steadiness.has_sure_type(source):
            return
        if kind in (records.TypeIs, records.TensorIs) and source in self._tensors:
            if source in self._untested_tensors:  # one test stands for both guards
                self._untested_tensors.remove(source)
                self.add(Op.TENSOR_IS, (value,))
        elif kind is records.TypeIs:
            self.add(Op.TYPE_IS, (value,), object=expected)
        elif kind is records.Is:
            self.add(Op.IS, (value, constant(expected)))
        elif kind is records.Same:
            self.add(Op.IS, (value, self._register(expected)))
        elif kind is records.Equals:
            self.add(Op.EQUALS, (value, constant(expected)), object=guard.matches)
        elif kind is records.Length:
            self.add(Op.EQUALS, (self.compute(Op.CALL, (value,), len), constant(expected)))
        else:
            observed = self.compute(Op.CALL, (value,), guard.observe)
            self.add(Op.IS, (self.compute(Op.CALL, (observed,), guard.matches), constant(True)))

    def _check_distinct(self, sources: Sequence[Source]) -> None:
        changing = [each for each in sources if not self._steadiness.of_source(each)]
        if changing and len(sources) > 1:
            steady = filter(self._steadiness.of_source, sources)
            self.add(Op.DISTINCT, tuple(map(self._register, (*changing, *steady))), setting=len(changing))

    def _act(self, action: Action) -> int:
        function, operands, out = action.function, tuple(map(self._register, action.operands)), self.registers.new()
        if function is build_tuple or function is build_list:
            self.add(Op.TUPLE if function is build_tuple else Op.LIST, operands, out)
        elif function is build_dict:  # which is written in Python, where a signal's handler could run
            pairs = [self.compute(Op.TUPLE, operands[at : at + 2]) for at in range(0, len(operands), 2)]
            self.add(Op.WRITE, (self.compute(Op.TUPLE, tuple(pairs)),), out, dict)
        elif function is list.append:
            self.add(Op.APPEND, operands)
        elif function is setattr and getattr(action.operands[1], "value", None) == "grad":
            self.add(Op.SET_GRAD, operands, out, function)
        else:
            self.add(Op.WRITE, operands, out, function, setting=int(bool(operands) and function is not dict.update))
        return out

    def _move(self, moves: dict[int, int]) -> None:
        """As if all at once."""
        pending = dict(moves)
        while pending:
            read = set(pending.values())
            if (place := next((each for each in pending if each not in read), None)) is None:  # they form a circle
                place = next(iter(pending))
                old = self.compute(Op.MOVE, (place,))
                pending = {target: old if value == place else value for target, value in pending.items()}
            self.add(Op.MOVE, (pending.pop(place),), place)
