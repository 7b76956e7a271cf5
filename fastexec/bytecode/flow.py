"""The operations of a code object, and what holds before each: the depth of the stack and the variables still needed.

A *slot* is the place of a local variable or a closure's cell in a frame.
"""

import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

#: They only prepare the instruction after them, and are one operation with it.
_PREFIXES = ("EXTENDED_ARG", "KW_NAMES", "PRECALL")
RETURNS = ("RETURN_VALUE", "RETURN_CONST")
CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_NEVER_FALL_THROUGH = (
    *RETURNS,
    "RAISE_VARARGS",
    "RERAISE",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_BACKWARD_NO_INTERRUPT",
)
#: Code that names one of these can read any of its variables.
_INTROSPECTION = frozenset(("locals", "vars", "dir", "eval", "exec", "breakpoint", "_getframe", "currentframe"))
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
SLOT_OPCODES = frozenset((*dis.haslocal, *dis.hasfree))


class Handler(NamedTuple):
    """Where an exception goes, as a row of the code's exception table says."""

    offset: int
    depth: int  # to which the stack is cut
    pushes_offset: bool  # that of the instruction that raised, below the exception


@dataclass(frozen=True, eq=False)
class Operation:
    """One instruction with its prefixes. It is known by the offset of the first of them."""

    offset: int
    parts: tuple[dis.Instruction, ...]
    following: int | None  # the operation that it falls through to
    handler: Handler | None

    @property
    def instruction(self) -> dis.Instruction:
        return self.parts[-1]

    @property
    def name(self) -> str:
        return self.instruction.opname

    @property
    def argument(self) -> int:
        return self.instruction.arg or 0

    @property
    def target(self) -> int | None:
        """The operation that it may jump to."""
        return self.instruction.argval if self.instruction.opcode in dis.hasjrel else None

    @functools.cached_property
    def successors(self) -> tuple[int, ...]:
        """The operations that may come next if it raises nothing."""
        return tuple(offset for offset in (self.following, self.target) if offset is not None)

    def stack_effect(self, jumps: bool) -> int:
        return sum(dis.stack_effect(part.opcode, part.arg, jump=jumps) for part in self.parts)

    @functools.cached_property
    def accesses(self) -> tuple[tuple[int, bool], ...]:
        """The slots that it touches, in order, each with whether it only overwrites that slot."""
        if self.instruction.opcode not in SLOT_OPCODES:
            return ()
        if self.name.count("_FAST") == 2:  # Python 3.13 packs two accesses into one instruction
            first, second = divmod(self.argument, 16)
            return (first, self.name.startswith("STORE")), (second, self.name.endswith("STORE_FAST"))
        return ((self.argument, self.name == "STORE_FAST"),)


class Flow:
    """What is known of a code object without running it. `flow_of` makes and keeps these."""

    def __init__(self, code: types.CodeType) -> None:
        self.code = code
        self.operations = {each.offset: each for each in _operations_of(code)}
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.slot_names = (*code.co_varnames, *cells, *code.co_freevars)
        #: The first operation of the function's body, after those that set up its frame.
        self.start: int = next(each.following or 0 for each in self.operations.values() if each.name == "RESUME")

    @property
    def is_suspendable(self) -> bool:
        return bool(self.code.co_flags & _SUSPENDS)

    def slots_of(self, names: Collection[str]) -> frozenset[int]:
        return frozenset(slot for slot, name in enumerate(self.slot_names) if name in names)

    @functools.cached_property
    def depths(self) -> dict[int, int]:
        """How many values the stack holds before each operation."""
        depths: dict[int, int] = {}
        pending = [(self.start, 0)]
        while pending:
            offset, depth = pending.pop()
            if offset in depths:
                continue
            depths[offset], operation = depth, self.operations[offset]
            pending += [
                (each, depth + operation.stack_effect(each == operation.target)) for each in operation.successors
            ]
            if handler := operation.handler:
                pending.append((handler.offset, handler.depth + handler.pushes_offset + 1))
        return depths

    @functools.cached_property
    def seams(self) -> frozenset[int]:
        """The operations before which a frame may be left or entered.

        Those that only an exception leads to are none, since the thread then holds that exception too. Neither are
        those that end a `for` loop from Python 3.12 on, which CPython skips by counting instructions.
        """
        reached, pending = set(), [self.start]
        while pending:
            if (offset := pending.pop()) not in reached:
                reached.add(offset)
                pending += self.operations[offset].successors
        for operation in self.operations.values():
            if operation.name == "END_FOR":
                reached -= {operation.offset, operation.following if sys.version_info >= (3, 13) else None}
        return frozenset(reached)

    @functools.cached_property
    def block_ends(self) -> frozenset[int]:
        """The operations of each `__exit__(None, None, None)` that ends a `with` block without an exception."""
        operations, found = list(self.operations.values()), set[int]()
        for at, call in enumerate(operations):
            nones = operations[at - 3 : at] if call.name == "CALL" and call.argument == 2 else []
            if nones and all(each.name == "LOAD_CONST" and each.instruction.argval is None for each in nones):
                found.update(each.offset for each in (*nones, call))
        return frozenset(found)

    @functools.cached_property
    def loops(self) -> list[range]:
        """The offsets of each loop, from its head to the last jump back to that.

        From Python 3.12 on, a handler lies at the end of the code and jumps back too, which makes no loop.
        """
        operations = (each for each in self.operations.values() if each.offset in self.seams)
        jumps = (each for each in operations if each.target is not None and each.target <= each.offset)
        ends = {each.target or 0: each.offset for each in jumps}
        return [range(head, end + 1) for head, end in ends.items()]

    def loop_around(self, offset: int) -> range | None:
        """The offsets of the innermost loop that has this operation."""
        return min((loop for loop in self.loops if offset in loop), key=len, default=None)

    @functools.cached_property
    def _operations_in_loops(self) -> list[Operation]:
        return [each for each in self.operations.values() if self.loop_around(each.offset)]

    @functools.cached_property
    def changed_in_loops(self) -> frozenset[int]:
        """The slots that are assigned inside a loop."""
        accesses = (access for each in self._operations_in_loops for access in each.accesses)
        return frozenset(slot for slot, overwrites in accesses if overwrites)

    @functools.cached_property
    def grown_in_loops(self) -> frozenset[int]:
        """The slots whose `append` or `extend` is taken inside a loop."""
        pairs = itertools.pairwise(self._operations_in_loops)
        owners = (owner for owner, name in pairs if name.instruction.argval in ("append", "extend"))
        return frozenset(each.accesses[-1][0] for each in owners if "LOAD_FAST" in each.name)

    @functools.cached_property
    def loop_variables(self) -> frozenset[int]:
        """The slots that a `for` assigns its items to."""
        slots, is_target = set[int](), False
        for operation in self.operations.values():
            is_target = operation.name == "FOR_ITER" or (is_target and operation.name.startswith(("STORE", "UNPACK")))
            slots.update(slot for slot, overwrites in operation.accesses if overwrites and is_target)
        return frozenset(slots)

    @functools.cached_property
    def always_needed(self) -> frozenset[int]:
        """The slots that the code can read without naming them."""
        if any(map(self._may_read_frame, self.operations.values())):
            return frozenset(range(len(self.slot_names)))
        if "__class__" in self.slot_names:  # super() reads it and the first argument
            return frozenset((0, self.slot_names.index("__class__")))
        return frozenset()

    def _may_read_frame(self, operation: Operation) -> bool:
        name = operation.instruction.argval
        if operation.instruction.opcode not in dis.hasname or name not in _INTROSPECTION:
            return False
        if name != "eval" or operation.name not in ("LOAD_METHOD", "LOAD_ATTR"):
            return True
        after = self.operations[operation.following or 0]
        return (after.name, after.argument) != ("CALL", 0)  # `model.eval()` is given no text to evaluate

    @functools.cached_property
    def needed(self) -> dict[int, frozenset[int]]:
        """Before each operation, the slots whose present values may still be read."""
        needed = dict.fromkeys(self.operations, self.always_needed)
        has_changed = True
        while has_changed:
            has_changed = False
            for operation in reversed(self.operations.values()):
                slots = set[int]().union(*(needed[each] for each in operation.successors))
                for slot, overwrites in reversed(operation.accesses):
                    slots = slots - {slot} if overwrites else slots | {slot}
                if operation.handler:
                    slots |= needed[operation.handler.offset]
                if not slots <= needed[operation.offset]:
                    needed[operation.offset] |= slots
                    has_changed = True
        return needed

    def handlers_around(self, offset: int) -> Iterator[Handler]:
        """The handlers that an exception at this operation would pass, innermost first."""
        while handler := self.operations[offset].handler:
            yield handler
            offset = handler.offset

    def is_inside_try(self, offset: int) -> bool:
        """Whether an `except` or `finally` clause would see an exception of the instruction at this offset."""
        while offset not in self.operations:  # it has prefixes
            offset -= 2
        for handler in self.handlers_around(offset):
            first = self.operations[handler.offset]
            if first.name == "PUSH_EXC_INFO" and self.operations[first.following or 0].name != "WITH_EXCEPT_START":
                return True
        return False

    def location(self, offset: int) -> tuple[str, int]:
        positions = self.operations[offset].instruction.positions
        return self.code.co_filename, (positions and positions.lineno) or self.code.co_firstlineno


def flow_of(code: types.CodeType) -> Flow:
    return _flow_of(code, id(code))  # code objects of different files can be equal


@functools.lru_cache(maxsize=256)
def _flow_of(code: types.CodeType, identity: int) -> Flow:
    return Flow(code)


def _operations_of(code: types.CodeType) -> Iterator[Operation]:
    bytecode = dis.Bytecode(code)
    table, instructions = bytecode.exception_entries, list(bytecode)  # type: ignore[attr-defined]
    parts: list[dis.Instruction] = []
    for instruction, after in zip(instructions, [*instructions[1:], None], strict=True):
        parts.append(instruction)
        if instruction.opname in _PREFIXES:
            continue
        following = None if after is None or instruction.opname in _NEVER_FALL_THROUGH else after.offset
        rows = (row for row in table if row.start <= instruction.offset < row.end)
        handler = next((Handler(row.target, row.depth, row.lasti) for row in rows), None)
        yield Operation(parts[0].offset, tuple(parts), following, handler)
        parts = []
