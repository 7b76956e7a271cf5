"""Handlers for the opcodes in which Thunder's interpreter would act on a value without any lookaside."""

import builtins
import dis
import inspect
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fastexec.compat import interpreter
from fastexec.compat.interpreter import PROCEED, Frame
from fastexec.errors import Untraceable
from fastexec.frontend.python import attributes, containers, protocols
from fastexec.frontend.python.contents import MISSING

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

Handler = Callable[["Tracer", dis.Instruction, Frame], Any]


def _pop(frame: Frame, count: int) -> list[Any]:
    return [frame.interpreter_stack.pop() for _ in range(count)][::-1]


def _calling(function: Callable[..., Any], count: int, pushes: bool = True) -> Handler:
    def handle(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
        result = tracer.call(function, *_pop(frame, count))
        if pushes:
            frame.interpreter_stack.append(result)

    return handle


def _binary_op(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    sign = instruction.argrepr
    left, right = _pop(frame, 2)
    name = protocols.BINARY[sign.removesuffix("=")]
    frame.interpreter_stack.append(protocols.binary(tracer, name, left, right, in_place=sign.endswith("=")))


def _compare_op(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    sign, to_bool = interpreter.comparison_of(instruction)
    result = protocols.binary(tracer, protocols.COMPARISONS[sign], *_pop(frame, 2))
    frame.interpreter_stack.append(protocols.truth(tracer, result) if to_bool else result)


def _is_op(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    frame.interpreter_stack.append(protocols.is_same(tracer, *_pop(frame, 2)) != bool(instruction.arg))


def _contains_op(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    item, container = _pop(frame, 2)
    frame.interpreter_stack.append(protocols.contains(tracer, container, item) != bool(instruction.arg))


def _store_subscr(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    value, container, key = _pop(frame, 3)
    tracer.special(container, "__setitem__", key, value)


def _load_attr(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    value = attributes.get_attribute(tracer, frame.interpreter_stack.pop(), instruction.argval)
    interpreter.push_attribute(instruction, frame, value)


def _format_value(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    convert, has_format = instruction.argval
    value, *rest = _pop(frame, 1 + has_format)
    frame.interpreter_stack.append(tracer.call(format, tracer.call(convert, value) if convert else value, *rest))


def _store_attr(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    value, owner = _pop(frame, 2)
    attributes.set_attribute(tracer, owner, instruction.argval, value)


def _load_global(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    name, reads = instruction.argval, tracer.reads
    for scope in (frame.globals, vars(builtins)):
        if frame.globals is interpreter.INTERNAL_GLOBALS:
            value = scope.get(name, MISSING)
        else:
            reads.adopt(scope, "globals")
            value = reads.contents.read_key(scope, name, label=name)
        if value is not MISSING:
            return interpreter.push_global(instruction, frame, value)
    raise NameError(f"name {name!r} is not defined")


def _write_global(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> Any:
    tracer.reads.adopt(frame.globals, "globals")
    return PROCEED


def _store_deref(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    cell = frame.localsplus[instruction.arg or 0]
    attributes.default_set(tracer, cell, "cell_contents", frame.interpreter_stack.pop())


def _load_deref(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    cell = frame.localsplus[instruction.arg or 0]
    try:
        frame.interpreter_stack.append(attributes.default_get(tracer, cell, "cell_contents"))
    except ValueError:
        tracer.give_up(Untraceable(f"{instruction.argval} has no value yet"), may_be_users_error=True)


def _unpack_into_list(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> Any:
    frame.interpreter_stack[-1] = tracer.items(frame.interpreter_stack[-1])
    return PROCEED


def _unpack_into_dict(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> Any:
    frame.interpreter_stack[-1] = dict(containers.pairs_of(tracer, frame.interpreter_stack[-1]))
    return PROCEED


def _call_function_ex(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> Any:
    """Keyword arguments have been through DICT_MERGE by now."""
    at = -2 if (instruction.arg or 0) & 1 else -1
    interpreter.restore_null(frame, 2 - at)  # in a resumed frame
    if type(frame.interpreter_stack[at]) is not tuple:
        frame.interpreter_stack[at] = tuple(tracer.items(frame.interpreter_stack[at]))
    return PROCEED


def _hashing(count: Callable[[int], int], step: int = 1) -> Handler:
    """For opcodes that hash values near the top of the stack."""

    def handle(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> Any:
        for depth in range(step, step * count(instruction.arg or 0) + 1, step):
            tracer.check_key(frame.interpreter_stack[-depth])
        return PROCEED

    return handle


def _return(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> Any:
    value = instruction.argval if instruction.opname == "RETURN_CONST" else frame.interpreter_stack[-1]
    if frame.code.co_flags & inspect.CO_GENERATOR and value is not None:
        raise Untraceable("a generator returns a value, which Thunder's interpreter would lose")
    return PROCEED


def _suspend(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> Any:
    if interpreter.has_handlers(frame.code):
        tracer.suspended[id(frame)] = frame
    return PROCEED


def _resume(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    tracer.suspended.pop(id(frame), None)


def _set_update(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> Any:
    frame.interpreter_stack[-1] = items = tracer.items(frame.interpreter_stack[-1])
    tracer.check_key(tuple(items))
    return PROCEED


def _match_class(tracer: "Tracer", instruction: dis.Instruction, frame: Frame) -> None:
    subject, cls, keywords = _pop(frame, 3)
    found: list[Any] | None = None
    if tracer.call(isinstance, subject, cls):
        positional = tracer.call(getattr, cls, "__match_args__", None)
        names = (*(positional or ())[: instruction.arg], *keywords)
        found = [subject] if positional is None and instruction.arg == 1 else []
        found += [tracer.call(getattr, subject, name, MISSING) for name in names]
    frame.interpreter_stack.append(None if found is None or any(each is MISSING for each in found) else tuple(found))


HANDLERS: dict[str, Handler] = {
    "BINARY_OP": _binary_op,
    "COMPARE_OP": _compare_op,
    "IS_OP": _is_op,
    "CONTAINS_OP": _contains_op,
    "BINARY_SUBSCR": _calling(operator.getitem, 2),
    "DELETE_SUBSCR": _calling(operator.delitem, 2, pushes=False),
    "STORE_SUBSCR": _store_subscr,
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), _load_attr),
    "STORE_ATTR": _store_attr,
    "UNARY_NEGATIVE": _calling(operator.neg, 1),
    "UNARY_INVERT": _calling(operator.invert, 1),
    "UNARY_NOT": _calling(operator.not_, 1),
    "FORMAT_VALUE": _format_value,
    "FORMAT_SIMPLE": _calling(format, 1),
    "FORMAT_WITH_SPEC": _calling(format, 2),
    "LOAD_GLOBAL": _load_global,
    "STORE_GLOBAL": _write_global,
    "DELETE_GLOBAL": _write_global,
    "LOAD_DEREF": _load_deref,
    "STORE_DEREF": _store_deref,
    "CALL_FUNCTION_EX": _call_function_ex,
    "MATCH_CLASS": _match_class,
    **dict.fromkeys(("UNPACK_EX", "LIST_EXTEND"), _unpack_into_list),
    **dict.fromkeys(("DICT_MERGE", "DICT_UPDATE"), _unpack_into_dict),
    **dict.fromkeys(("RETURN_VALUE", "RETURN_CONST"), _return),
    "YIELD_VALUE": _suspend,
    "RESUME": _resume,
    "SET_UPDATE": _set_update,
    "SET_ADD": _hashing(lambda arg: 1),
    "BUILD_SET": _hashing(lambda arg: arg),
    "BUILD_MAP": _hashing(lambda arg: arg, step=2),
    "MAP_ADD": _hashing(lambda arg: 1, step=2),
}
