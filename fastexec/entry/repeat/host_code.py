"""Translates the operations that Python runs between a loop's segments: moves, jumps, arithmetic and a few more."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from fastexec.bytecode import flow as bytecode
from fastexec.bytecode.flow import Flow
from fastexec.bytecode.states import UNBOUND
from fastexec.entry.repeat.code import Op, Operation, Registers
from fastexec.frontend.python.loops import SEQUENCE_ITERATORS
from fastexec.frontend.python.protocols import BINARY, COMPARISONS

_DO_NOTHING = ("NOP", "POP_TOP")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK")
_FAST_ACCESSES = (*_LOADS, "STORE_FAST", "STORE_FAST_STORE_FAST", "STORE_FAST_LOAD_FAST", "LOAD_FAST_LOAD_FAST")


class Way(NamedTuple):
    """One way through some of Python's operations."""

    operations: tuple[Operation, ...]
    next: int  # the offset at which it goes on

    @property
    def cannot_fail(self) -> bool:
        return all(each.op is Op.MOVE for each in self.operations)


def is_plain_iterator(iterator: Any) -> bool:
    """Whether it gives its items without running any Python code."""
    if type(iterator) in (enumerate, zip):
        return all(is_plain_iterator(each) for each in iterator.__reduce__()[1] if type(each) is not int)
    return type(iterator) in SEQUENCE_ITERATORS


class HostCode:
    """Gives the ways through each operation of one function."""

    def __init__(self, flow: Flow, scope: dict[str, Any], registers: Registers) -> None:
        self._flow, self._scope, self._registers = flow, scope, registers

    def ways(self, offset: int) -> list[Way]:
        """There are none through an operation that only Python can run."""
        operation = self._flow.operations[offset]
        *stack, free, above = self._registers.stack(self._flow.depths[offset] + 2)
        name, target, following = operation.name, operation.target, operation.following
        if name in _JUMPS and target is not None:
            return [Way((), target)]
        if following is None:
            return []
        if "JUMP" in name and target is not None:
            return self._branch(name, stack[-1], target, following)
        if name in ("LOAD_METHOD", "LOAD_ATTR"):
            return self._append(operation, stack[-1])
        if name in _FAST_ACCESSES:
            return [Way(self._accesses(operation, [*stack, free, above]), following)]
        found = self._operations(operation, stack, free)
        return [] if found is None else [Way(tuple(found), following)]

    def _branch(self, name: str, top: int, target: int, following: int) -> list[Way]:
        if name.endswith("NONE"):
            tests = [Operation(op, (top, self._registers.constant(None))) for op in (Op.IS, Op.IS_NOT)]
            jumps, stays = reversed(tests) if name.endswith("NOT_NONE") else tests
        else:
            tests = [Operation(Op.TRUTH_IS, (top,), setting=truth) for truth in (1, 0)]
            jumps, stays = tests if "IF_TRUE" in name else reversed(tests)
        return [Way((stays,), following), Way((jumps,), target)]

    def _accesses(self, operation: bytecode.Operation, stack: list[int]) -> tuple[Operation, ...]:
        """`stack` has two free places. A store that a load follows can be made twice, should the load fail."""
        depth, found = len(stack) - 2, list[Operation]()
        for slot, overwrites in operation.accesses:
            if overwrites:
                depth -= 1
                found.append(Operation(Op.MOVE, (stack[depth],), slot))
            else:
                found.append(Operation(Op.IS_NOT, (slot, self._registers.constant(UNBOUND))))
                found.append(Operation(Op.MOVE, (slot,), stack[depth]))
                depth += 1
        return tuple(found)

    def _append(self, operation: bytecode.Operation, owner: int) -> list[Way]:
        """`items.append(item)` as a whole statement, from the look-up of the method on."""
        rest = [operation]
        while len(rest) < 4 and rest[-1].following is not None:
            rest.append(self._flow.operations[rest[-1].following])
        is_method = (
            operation.name == "LOAD_METHOD" or self._flow.depths[rest[1].offset] > self._flow.depths[rest[0].offset]
        )
        if not (is_method and operation.instruction.argval == "append" and len(rest) == 4 and rest[1].name in _LOADS):
            return []
        if (rest[2].name, rest[2].argument, rest[3].name) != ("CALL", 1, "POP_TOP") or rest[3].following is None:
            return []
        if any(each.opname == "KW_NAMES" for each in rest[2].parts):
            return []
        item = rest[1].argument
        is_bound = Operation(Op.IS_NOT, (item, self._registers.constant(UNBOUND)))
        return [Way((is_bound, *_appending(owner, item)), rest[3].following)]

    def _operations(self, operation: bytecode.Operation, stack: list[int], free: int) -> list[Operation] | None:
        name, argument, meaning = operation.name, operation.argument, operation.instruction.argval
        constant, new = self._registers.constant, self._registers.new
        if name in _DO_NOTHING:
            return []
        if name == "LOAD_CONST":
            return [Operation(Op.MOVE, (constant(meaning),), free)]
        if name == "COPY":
            return [Operation(Op.MOVE, (stack[-argument],), free)]
        if name == "SWAP":
            moves = (stack[-1], free), (stack[-argument], stack[-1]), (free, stack[-argument])
            return [Operation(Op.MOVE, (source,), out) for source, out in moves]
        if name == "LOAD_DEREF":
            return [Operation(Op.CALL, (argument, constant("cell_contents")), free, getattr)]
        if name == "STORE_DEREF" and argument in self._flow.slots_of(self._flow.code.co_cellvars):
            return [Operation(Op.WRITE, (argument, constant("cell_contents"), stack[-1]), new(), setattr)]
        if name == "LOAD_GLOBAL" and not argument & 1 and type(self._scope) is dict:
            return [Operation(Op.CALL, (constant(self._scope), constant(meaning)), free, operator.getitem)]
        if name == "FOR_ITER":
            return [Operation(Op.NEXT, (stack[-1],), free, is_plain_iterator)]
        if name == "UNPACK_SEQUENCE":
            places = self._registers.stack(len(stack) - 1 + argument)[len(stack) - 1 :]
            return [Operation(Op.UNPACK, (stack[-1], *reversed(places)))]
        if name == "BUILD_TUPLE" and argument:
            return [Operation(Op.TUPLE, tuple(stack[-argument:]), stack[-argument])]
        if name == "LIST_APPEND":
            return _appending(stack[-1 - argument], stack[-1])
        if name == "BUILD_SLICE":
            return [Operation(Op.CALL, tuple(stack[-argument:]), stack[-argument], slice)]
        if name == "BINARY_SLICE":
            part = new()
            return [Operation(Op.CALL, tuple(stack[-2:]), part, slice), _subscript(stack[-3], part)]
        if name == "BINARY_SUBSCR":
            return [_subscript(stack[-2], stack[-1])]
        if name == "TO_BOOL":
            return _arithmetic(bool, stack[-1:])
        if name in ("BINARY_OP", "COMPARE_OP"):
            method = COMPARISONS[meaning] if name == "COMPARE_OP" else BINARY[operation.instruction.argrepr.rstrip("=")]
            return _arithmetic(getattr(operator, f"__{method}__"), stack[-2:])
        return None


def _appending(items: int, item: int) -> list[Operation]:
    return [Operation(Op.TYPE_IS, (items,), object=list), Operation(Op.APPEND, (items, item))]


def _subscript(container: int, key: int) -> Operation:
    return Operation(Op.SUBSCRIPT, (container, key), container, operator.getitem)


def _arithmetic(function: Callable[..., Any], operands: list[int]) -> list[Operation]:
    tests = [Operation(Op.IS_NUMBER, (each,)) for each in operands]
    return [*tests, Operation(Op.COMPUTE, tuple(operands), operands[0], function, function.__name__)]
