"""Rewrites a function so that CPython runs some of its operations, and traced segments do the others.

The rewritten function has the user's variables, lines and exception handlers, so a host call sees the frame that it
would see in eager. In outline:

    def rewritten(parcel):
        entrance:       state = parcel.pop()
        dispatch:       jump to the stub of the exit state[0]
        each exit:      store the state's values in the frame; jump to the exit's operation
        host code:      the user's own operations
        resume point:   state = segment(*stack, *needed variables); jump to dispatch

A state, which states.py describes, arrives in a list, so that the caller holds none of its values. No signal handler
runs before it is stored in the frame, since the user's `finally` blocks would miss what the segment has done.
"""

import dis
import inspect
import operator
import sys
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any, Protocol

from fastexec.bytecode.assembler import JUMP, Assembler, Catch
from fastexec.bytecode.flow import CALLS, SLOT_OPCODES, Flow, Operation
from fastexec.bytecode.states import MOVE, UNBOUND, Exit, Moved, Stop

#: CPython keeps a null pointer below a callable on the stack. That cannot be put in a tuple, so this takes its place.
NO_SELF = operator.call
_JUMP_IF_FALSE = "POP_JUMP_FORWARD_IF_FALSE" if sys.version_info < (3, 12) else "POP_JUMP_IF_FALSE"
_METHOD_FLAGS = ("LOAD_ATTR", "LOAD_SUPER_ATTR") if sys.version_info >= (3, 12) else ()
#: How many values the generated instructions need on the stack, beyond a copy of the frame.
_SPARE_STACK = 8
#: The argument of RESUME after a `yield from`, with which it runs no signal handler.
_WITHOUT_SIGNALS = 2


def _raise_if_any(error: BaseException | None) -> None:
    """As in any call of Python code, signal handlers and other threads get their turn here."""
    try:
        if error is not None:
            raise error
    finally:
        del error  # or its traceback would hold it


class Applier:
    """`applier[function, args]` is `function(*args)`. No signal handler runs after a subscript, unlike a call."""

    def __getitem__(self, pair: tuple[Callable[..., Any], tuple[Any, ...]]) -> Any:
        return pair[0](*pair[1])


class Division(Protocol):
    """Says which operations CPython runs, and what the rewritten function calls."""

    #: A weak proxy of a list of callables. The first is given each Moved, and the methods give the places of others.
    callables: Any
    applier: Applier
    #: Is given what a `for` is about to iterate over, and returns that or an equal iterable. It may be None.
    before_iterating: Callable[[Any], Any] | None

    def segment_at(self, offset: int) -> int | None:
        """What serves the call from this operation on. None if the operation is host code."""

    def host_call_at(self, offset: int) -> int:
        """What makes the call of this operation, given the callee and its arguments."""


def rewrite(flow: Flow, scope: dict[str, Any], exits: Collection[Exit], division: Division) -> Callable[[Any], Any]:
    """A function of a list that holds a state with one of `exits`."""
    code = _Rewriter(flow, exits, division).code()
    return types.FunctionType(code, scope, closure=tuple(types.CellType() for _ in code.co_freevars))


def arguments_at(flow: Flow, offset: int) -> list[int]:
    """The slots whose values a segment that starts here is given, after those on the stack."""
    return sorted(flow.needed[offset])


class _Rewriter:
    """Writes one rewritten function. An operation has two labels: "before" its resume point, if any, and "at" it."""

    def __init__(self, flow: Flow, exits: Collection[Exit], division: Division) -> None:
        self._flow, self._exits, self._division, self._out = flow, exits, division, Assembler(flow.code)
        # The state arrives in the first slot. Code without variables gets one for that, which moves its cells up.
        self._shift = 0 if flow.code.co_varnames else 1
        # From Python 3.12 on, a comprehension keeps the old value of its variable on the stack, bound or not.
        self._saved = {each.argument for each in flow.operations.values() if each.name == "LOAD_FAST_AND_CLEAR"}
        self._unbound_cases: list[Hashable] = []
        self._segments: dict[int, int | None] = {}
        self._host_code: set[int] = set()
        self._in_place_of_segments: set[int] = set()

    def code(self) -> types.CodeType:
        out, original = self._out, self._flow.code
        self._find_host_code()
        self._find_skipped_code()
        self._write_entrance()
        self._write_dispatch()
        for offset, operation in self._flow.operations.items():
            self._act_as(operation)
            out.label(("before", offset))
            if (segment := self._segments.get(offset)) is not None:
                self._write_resume_point(offset, segment)
            out.label(("at", offset))
            if offset in self._host_code or offset in self._in_place_of_segments:
                self._write_operation(operation)
        self._write_unbound_cases()
        names = original.co_varnames or (".state",)
        return out.code(
            co_argcount=1,
            co_posonlyargcount=0,
            co_kwonlyargcount=0,
            co_flags=original.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS),
            co_varnames=names,
            co_nlocals=len(names),
            co_stacksize=2 * original.co_stacksize + len(self._flow.slot_names) + _SPARE_STACK,
        )

    def _act_as(self, operation: Operation) -> None:
        """What is written next has the line and the handler of this operation."""
        handler = operation.handler
        self._out.positions = operation.instruction.positions
        self._out.catch = handler and Catch(("before", handler.offset), handler.depth, handler.pushes_offset)

    def _find_host_code(self) -> None:
        resumed = [each for each in self._exits if isinstance(each, Stop) and each.resumes]
        pending = [each.offset for each in self._exits if not each.skips_segment and each not in resumed]
        for stop in resumed:
            pending += self._host_code_from(stop.offset)
        while pending:
            if (offset := pending.pop()) in self._host_code:
                continue
            self._host_code.add(offset)
            operation = self._flow.operations[offset]
            for following in (*operation.successors, *self._handler_of(offset)):
                pending += self._host_code_from(following)

    def _host_code_from(self, offset: int) -> list[int]:
        """What Python may run first once the call has come to this operation."""
        segment = self._segments[offset] = self._division.segment_at(offset) if offset in self._flow.seams else None
        return [offset] if segment is None else self._handler_of(offset)

    def _find_skipped_code(self) -> None:
        """What Python runs in the place of a segment. It gets no new resume points, and its calls are not watched."""
        pending = [each.offset for each in self._exits if each.skips_segment]
        while pending:
            if (offset := pending.pop()) in self._host_code or offset in self._in_place_of_segments:
                continue
            self._in_place_of_segments.add(offset)
            followers = (*self._flow.operations[offset].successors, *self._handler_of(offset))
            pending += [each for each in followers if self._segments.get(each) is None]

    def _handler_of(self, offset: int) -> list[int]:
        handler = self._flow.operations[offset].handler
        return [handler.offset] if handler else []

    def _write_entrance(self) -> None:
        out = self._out
        *setup, resume = (each for each in self._flow.operations.values() if each.offset < self._flow.start)
        if self._flow.is_suspendable:  # its state is always a Moved, which brings the cells
            for operation in (each for each in (*setup, resume) if each.name != "MAKE_CELL"):
                out.positions = operation.instruction.positions
                self._write_as_it_is(operation)
            self._unpack_parcel()
            return
        for operation in (each for each in setup if each.name == "COPY_FREE_VARS"):
            self._write_as_it_is(operation)
        self._unpack_parcel()
        for operation in (each for each in setup if each.name == "MAKE_CELL"):
            self._write_as_it_is(operation)
        out.positions = resume.instruction.positions
        out.emit("RESUME", _WITHOUT_SIGNALS)

    def _unpack_parcel(self) -> None:
        out = self._out
        for subscript in ("BINARY_SUBSCR", "DELETE_SUBSCR"):
            out.emit("LOAD_FAST", 0)
            out.load(0)
            out.emit(subscript)
        out.emit("DELETE_FAST", 0)

    def _write_dispatch(self) -> None:
        """The stack holds just a state. The newest exits come first, since older ones often serve only early calls."""
        out, slots = self._out, range(len(self._flow.slot_names))
        out.label("dispatch")
        out.emit("COPY", 1)
        out.load(0)
        out.emit("BINARY_SUBSCR")
        newest_first = list(self._exits)[::-1]
        for each in (*sorted(newest_first, key=lambda each: isinstance(each, Stop)), MOVE):
            self._jump_unless_top_is(each, ("not", each))
            out.emit("POP_TOP")
            if isinstance(each, Stop):
                self._write_stop(each)
            else:
                self._write_arrival() if each is MOVE else self._write_exit(each)
            out.label(("not", each))
        out.emit("POP_TOP")
        for depth, slot in enumerate(slots, start=1):
            self._load_or_unbound(slot, depth)
        out.emit("BUILD_TUPLE", len(slots))
        out.load(MOVE)
        self._sink(3)
        out.load(Moved)
        self._sink(4)
        self._call(2)
        self._load_callable(0)
        out.emit("SWAP", 2)
        self._call(0)
        out.emit("RETURN_VALUE")

    def _write_exit(self, exit: Exit) -> None:
        out = self._out
        out.emit("UNPACK_SEQUENCE", 1 + len(exit.stored) + self._flow.depths[exit.offset])
        out.emit("POP_TOP")
        for slot in exit.stored:
            out.emit("STORE_FAST", slot + self._shift)
        for slot in exit.deleted:
            out.load(None)
            out.emit("STORE_FAST", slot + self._shift)
            out.emit("DELETE_FAST", slot + self._shift)
        out.jump(JUMP, ("at", exit.offset))

    def _write_stop(self, stop: Stop) -> None:
        out, positions = self._out, self._out.positions
        out.emit("UNPACK_SEQUENCE", 2 + len(stop.stored) + self._flow.depths[stop.offset])
        out.emit("POP_TOP")
        for slot in stop.stored:
            self._store_or_unbind(slot + self._shift)
        self._act_as(self._flow.operations[stop.offset])
        out.load(_raise_if_any)
        out.emit("SWAP", 2)
        self._call(0)
        out.emit("POP_TOP")
        out.positions, out.catch = positions, None
        out.jump(JUMP, ("before" if stop.resumes else "at", stop.offset))

    def _write_arrival(self) -> None:
        """Take over the frame in a Moved, and dispatch on its state."""
        out, count = self._out, len(self._flow.slot_names)
        out.emit("UNPACK_SEQUENCE", len(Moved._fields))
        out.emit("POP_TOP")
        out.emit("SWAP", 2)
        out.emit("UNPACK_SEQUENCE", count)
        for slot in range(count):
            self._store_or_unbind(slot)
        out.jump(JUMP, "dispatch")

    def _write_resume_point(self, offset: int, segment: int) -> None:
        """The stack stays during the call, since the handlers of its exceptions need the open blocks on it."""
        out, depth, slots = self._out, self._flow.depths[offset], arguments_at(self._flow, offset)
        out.emit("JUMP_BACKWARD", 0)  # which goes nowhere, but lets signal handlers and other threads run
        out.load(self._division.applier)
        self._load_callable(segment)
        for _ in range(depth):
            out.emit("COPY", depth + 2)
        for loaded, slot in enumerate(slots):
            self._load_or_unbound(slot, 2 * depth + 2 + loaded)
        out.emit("BUILD_TUPLE", depth + len(slots))
        out.emit("BUILD_TUPLE", 2)
        out.emit("BINARY_SUBSCR")
        out.catch, catch = None, out.catch
        for _ in range(depth):
            self._replace(1)
        out.jump(JUMP, "dispatch")
        out.catch = catch

    def _write_operation(self, operation: Operation) -> None:
        """One of the user's operations, changed only so that the stack never holds a null pointer."""
        out, name, argument = self._out, operation.name, operation.argument
        if name == "PUSH_NULL":
            out.load(NO_SELF)
            if sys.version_info >= (3, 13):  # where it comes after the callable
                out.emit("SWAP", 2)
        elif name == "LOAD_GLOBAL" and argument & 1:
            out.load(NO_SELF)
            out.emit(name, argument - 1)
        elif name == "LOAD_METHOD" or (name in _METHOD_FLAGS and argument & 1):
            out.emit(*(("LOAD_ATTR", argument) if name == "LOAD_METHOD" else (name, argument - 1)))
            out.load(NO_SELF)
            out.emit("SWAP", 2)
        elif name == "LOAD_FAST_AND_CLEAR":
            self._load_or_unbound(argument, self._flow.depths[operation.offset])
        elif any(overwrites and slot in self._saved for slot, overwrites in operation.accesses):
            for slot, overwrites in operation.accesses:
                self._store_or_unbind(slot) if overwrites else out.emit("LOAD_FAST", slot)
        elif name == "GET_ITER" and self._division.before_iterating and self._starts_loop(operation):
            out.load(self._division.before_iterating)
            out.emit("SWAP", 2)
            self._call(0)
            self._write_as_it_is(operation)
        elif name == "CALL_FUNCTION_EX":
            self._write_unpacking_call(operation)
        elif name in CALLS and operation.offset in self._host_code:
            self._load_callable(self._division.host_call_at(operation.offset))
            self._sink(argument + (4 if name == "CALL_KW" else 3))
            self._write_as_it_is(operation, argument + 1)
        else:
            self._write_as_it_is(operation)

    def _starts_loop(self, operation: Operation) -> bool:
        """Any other iterator may be passed on to code that can see its type."""
        return operation.following is not None and self._flow.operations[operation.following].name == "FOR_ITER"

    def _write_unpacking_call(self, operation: Operation) -> None:
        """`f(*args, **kwargs)` insists on its null pointer."""
        out, callee = self._out, 2 + (operation.argument & 1)  # its depth
        if operation.offset in self._host_code:
            out.load(types.MethodType)
            self._load_callable(self._division.host_call_at(operation.offset))
            out.emit("COPY", callee + 2)
            self._call(1)
            self._replace(callee)
        null = callee + 1
        if sys.version_info >= (3, 13):
            out.emit("COPY", callee)
            self._replace(callee + 1)
            null = callee
        out.emit("PUSH_NULL")
        self._replace(null)
        self._write_as_it_is(operation)

    def _write_as_it_is(self, operation: Operation, count: int | None = None) -> None:
        """`count` is another number of arguments for a call."""
        for part in operation.parts:
            if part.opcode in dis.hasjrel:
                self._out.jump(part.opname, ("before", part.argval))
            elif part.opcode in SLOT_OPCODES:
                self._out.emit(part.opname, (part.arg or 0) + self._shift)
            elif count is not None and part.opname in ("PRECALL", *CALLS):
                self._out.emit(part.opname, count)
            elif part.opcode != dis.EXTENDED_ARG:
                self._out.emit(part.opname, part.arg or 0)

    def _load_or_unbound(self, slot: int, depth: int) -> None:
        """Push a variable, or UNBOUND, on a stack of this depth. Catching the error costs nothing until it comes."""
        out, label = self._out, object()
        self._unbound_cases.append(label)
        out.catch, catch = Catch(("unbound", label), depth), out.catch
        out.emit("LOAD_FAST_CHECK" if sys.version_info >= (3, 12) else "LOAD_FAST", slot + self._shift)
        out.catch = catch
        out.label(("loaded", label))

    def _write_unbound_cases(self) -> None:
        out = self._out
        out.catch = None
        for label in self._unbound_cases:
            out.label(("unbound", label))
            out.emit("POP_TOP")
            out.load(UNBOUND)
            out.jump(JUMP, ("loaded", label))

    def _store_or_unbind(self, slot: int) -> None:
        out, is_bound = self._out, object()
        out.emit("COPY", 1)
        out.emit("STORE_FAST", slot + self._shift)
        self._jump_unless_top_is(UNBOUND, is_bound)
        out.emit("DELETE_FAST", slot + self._shift)
        out.label(is_bound)
        out.emit("POP_TOP")

    def _jump_unless_top_is(self, constant: Any, label: Hashable) -> None:
        self._out.emit("COPY", 1)
        self._out.load(constant)
        self._out.emit("IS_OP", 0)
        self._out.jump(_JUMP_IF_FALSE, label)

    def _load_callable(self, place: int) -> None:
        self._out.load(self._division.callables)
        self._out.load(place)
        self._out.emit("BINARY_SUBSCR")

    def _call(self, count: int) -> None:
        """Call with the `count + 2` top values: the lowest is the callable, and the others are its arguments."""
        if sys.version_info < (3, 12):
            self._out.emit("PRECALL", count)
        self._out.emit("CALL", count)

    def _sink(self, depth: int) -> None:
        """Move the top value down, so that it is the lowest of the top `depth`."""
        for each in range(depth, 1, -1):
            self._out.emit("SWAP", each)

    def _replace(self, depth: int) -> None:
        """Pop the top value, and put it in the place of the one that then has this depth."""
        self._out.emit("SWAP", depth + 1)
        self._out.emit("POP_TOP")
