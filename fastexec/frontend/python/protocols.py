"""Python's built-in protocols, dispatched so that special methods written in Python are interpreted."""

import inspect
import operator
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from fastexec.errors import Untraceable
from fastexec.frontend.python import attributes, classes, containers, kinds
from fastexec.frontend.python.contents import MISSING
from fastexec.graph.draft import is_array
from fastexec.graph.scalars import Scalar, TracedNumber, concrete, example_of, is_number
from fastexec.guards.records import exactly

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

BINARY = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "@": "matmul", "**": "pow"},
    **{"&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift"},
}
COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_PLAIN_ITERATORS: tuple[type, ...] = (types.GeneratorType, type(iter([0])), type(iter(())), type(iter(range(0))))
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}


def _try(tracer: "Tracer", receiver: Any, name: str, *args: Any) -> Any:
    method = tracer.class_attribute(tracer.type_of(receiver), name)
    return NotImplemented if method is MISSING else tracer.special(receiver, name, *args)


def binary(tracer: "Tracer", name: str, left: Any, right: Any, in_place: bool = False) -> Any:
    """`name` is that of an arithmetic or comparison method, without its underscores."""
    if is_number(left) and is_number(right):
        if tracer.portability.addresses:
            tracer.portability.note_operands(f"__{name}__", (left, right))
        if traced := [each for each in (left, right) if isinstance(each, TracedNumber)]:
            tracer.stakes.note()
            # A complex power would end in an error in any of torch's optimizers, so its base needs no check.
            if name == "pow" and isinstance(example_of(left), float) and tracer.is_inside("torch.optim."):
                return traced[0].compute(operator.pow, left, right)
        return getattr(operator, f"__{name}__")(left, right)
    reflected = _MIRRORED.get(name, f"r{name}")
    attempts = [(left, name, right), (right, reflected, left)]
    left_type, right_type = tracer.type_of(left), tracer.type_of(right)
    overrides = getattr(right_type, f"__{reflected}__", None) is not getattr(left_type, f"__{reflected}__", None)
    if left_type is right_type and name not in _MIRRORED:
        del attempts[1]
    elif left_type is not right_type and left_type in right_type.__mro__ and (overrides or name in _MIRRORED):
        attempts.reverse()
    elif (kinds.is_tensor(right) or is_array(right)) and (is_number(left) or kinds.is_value(left)):
        del attempts[0]
    elif (kinds.is_tensor(left) or left_type in (list, tuple)) and _is_users_object(tracer, right):
        del attempts[0]  # these leave an operand that they do not know to its own method
    if in_place:
        attempts.insert(0, (left, f"i{name}", right))
    for receiver, method, other in attempts:
        result = _try(tracer, concrete(receiver), f"__{method}__", other)
        if result is not NotImplemented:
            return result
    if name in ("eq", "ne"):
        return is_same(tracer, left, right) == (name == "eq")
    raise TypeError(f"unsupported operand types for {name}: {left_type.__name__!r} and {right_type.__name__!r}")


def _is_users_object(tracer: "Tracer", value: Any) -> bool:
    cls = tracer.type_of(value)
    has_meaning = any(hasattr(cls, name) for name in ("__torch_function__", "__index__", "__array__"))
    return cls is not object and kinds.built_in_base(cls) is object and not has_meaning


def is_same(tracer: "Tracer", left: Any, right: Any) -> bool:
    if tracer.type_of(left) is not tracer.type_of(right):
        return False
    if left is not right or not isinstance(left, Scalar):
        left, right = concrete(left), concrete(right)
    if type(left) is tuple or (kinds.is_value(left) and exactly(left) == exactly(right)):
        tracer.reads.pin_value(left)
        tracer.reads.pin_value(right)
    else:
        tracer.reads.compared_by_identity(left)
        tracer.reads.compared_by_identity(right)
    return left is right


def truth(tracer: "Tracer", value: Any = False) -> bool:
    if value is None or isinstance(value, Scalar) or is_number(value):
        return bool(value)
    if type(value) in kinds.CONTAINERS:
        return tracer.contents.read_truth(value)
    result = _try(tracer, value, "__bool__")
    if result is NotImplemented:
        return tracer.class_attribute(tracer.type_of(value), "__len__") is MISSING or bool(length(tracer, value) != 0)
    if tracer.type_of(result) is not bool:
        raise TypeError(f"__bool__ should return bool, returned {tracer.type_of(result).__name__}")
    return bool(result)


def length(tracer: "Tracer", value: Any) -> Any:
    result = tracer.special(value, "__len__")
    if tracer.type_of(result) is not int:
        result = int(tracer.call(operator.index, result))
    if type(value) not in kinds.CONTAINERS and result < 0:
        raise ValueError("__len__() should return >= 0")
    return result


def iterate(tracer: "Tracer", value: Any) -> Iterator[Any]:
    in_order = tracer.class_attribute(tracer.type_of(value), "__iter__") in (list.__iter__, tuple.__iter__)
    if in_order and tracer.reads.source_of(value) is not None:
        return _stored_items(tracer, value)
    iterator = _try(tracer, value, "__iter__")
    if iterator is NotImplemented:
        if tracer.class_attribute(tracer.type_of(value), "__getitem__") is MISSING:
            raise TypeError(f"{tracer.type_of(value).__name__!r} object is not iterable")
        return _by_index(tracer, value)
    if isinstance(tracer.class_attribute(type(iterator), "__next__"), types.FunctionType):
        return _by_next(tracer, iterator)
    if tracer.reads.source_of(iterator) is not None:
        raise Untraceable("it advances an iterator that outlives the call")
    return iterator


def _stored_items(tracer: "Tracer", sequence: Any) -> Iterator[Any]:
    """Read one at a time, numbers among the items can vary."""
    tracer.contents.read_outline(sequence)
    index = 0
    while index < kinds.container_base(sequence).__len__(tracer.contents.copies.now(sequence)):
        yield tracer.contents.read_index(sequence, index)
        index += 1


def unread_items(iterator: Any) -> int | None:
    """How many items are left, if `iterate` has made this iterator for a sequence from outside."""
    if type(iterator) is not types.GeneratorType or iterator.gi_code is not _stored_items.__code__:
        return None
    variables = inspect.getgeneratorlocals(iterator)
    sequence = variables.get("sequence", ())
    return int(kinds.container_base(sequence).__len__(sequence) - variables.get("index", -1) - 1)


def _by_index(tracer: "Tracer", sequence: Any, start: int = 0, step: int = 1) -> Iterator[Any]:
    while start >= 0:
        try:
            item = tracer.special(sequence, "__getitem__", start)
        except IndexError:
            return
        yield item
        start += step


def _by_next(tracer: "Tracer", iterator: Any) -> Iterator[Any]:
    while (item := advance(tracer, iterator, MISSING)) is not MISSING:
        yield item


def advance(tracer: "Tracer", iterator: Any, *default: Any) -> Any:
    try:
        # These draw items that are guarded already, or run code that guards its own reads.
        if type(iterator) in _PLAIN_ITERATORS and tracer.reads.source_of(iterator) is None:
            return next(iterator)
        return tracer.special(iterator, "__next__")
    except StopIteration:
        if not default:
            raise
        return default[0]


def backwards(tracer: "Tracer", sequence: Any) -> Any:
    iterator = NotImplemented if tracer.contents.holds_floats(sequence) else _try(tracer, sequence, "__reversed__")
    if iterator is not NotImplemented:
        return iterator
    return _by_index(tracer, sequence, concrete(tracer.special(sequence, "__len__")) - 1, -1)


def contains(tracer: "Tracer", container: Any, item: Any) -> bool:
    is_nan = type(item) is float and item != item  # which is found only by identity
    is_sequence = type(container) in (list, tuple) and (is_nan or not kinds.is_constant(item))
    result = NotImplemented if is_sequence else _try(tracer, container, "__contains__", item)
    if result is not NotImplemented:
        return truth(tracer, result)
    candidates = iterate(tracer, container)
    return any(_matches(tracer, each, item) for each in candidates)


def _matches(tracer: "Tracer", candidate: Any, item: Any) -> bool:
    """Of values that equal themselves, identity tells nothing more than equality does."""
    is_reflexive = type(item) is tuple or (is_number(item) and item == item)
    if not is_reflexive and is_same(tracer, candidate, item):
        return True
    return truth(tracer, binary(tracer, "eq", candidate, item))


def _comparing_items(method: Any) -> Callable[..., Any]:
    """For `==` and `!=` of lists and tuples, whose items may have an `__eq__` that is written in Python."""
    base, is_eq = method.__objclass__, method.__name__ == "__eq__"

    def compare(tracer: "Tracer", left: Any, right: Any) -> Any:
        if not issubclass(type(right), base):
            return NotImplemented
        reads = tracer.reads
        reads.contents.read_whole(left)
        reads.contents.read_whole(right)
        left, right = reads.contents.copies.now(left), reads.contents.copies.now(right)
        innermost = reads.contents.read_deep(reads.contents.up_to_date((left, right)))
        if all(kinds.is_constant(each) or isinstance(each, Scalar) for each in innermost):
            return tracer.native(method, (left, right), {})
        ours, theirs = list(base.__iter__(left)), list(base.__iter__(right))
        if base is list and len(ours) != len(theirs):  # tuples compare their items first
            return not is_eq
        are_equal = all(_matches(tracer, *pair) for pair in zip(ours, theirs, strict=False))
        return (are_equal and len(ours) == len(theirs)) == is_eq

    return compare


def subscript(tracer: "Tracer", container: Any, key: Any) -> Any:
    if isinstance(container, type) and tracer.class_attribute(type(container), "__getitem__") is MISSING:
        getter = attributes.get_attribute(tracer, container, "__class_getitem__", None)
        if type(getter) is types.MethodType and getter.__module__ not in ("typing", "types"):
            return tracer.call(getter, key)
        return container[key]  # type: ignore[index]  # a generic alias
    return tracer.special(container, "__getitem__", key)


def _to_number(kind: type) -> Callable[..., Any]:
    def convert(tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and kinds.is_tensor(args[0]):
            tracer.stakes.note()
            return tracer.recorder.number(kind, args, kind)
        if len(args) == 1 and is_array(args[0]):
            return tracer.special(args[0], f"__{kind.__name__}__")
        if len(args) == 1 and isinstance(args[0], Scalar):
            return args[0].compute(kind, args[0])
        return tracer.native(kind, args, kwargs)

    return convert


def _to_text(function: Any, *methods: str) -> Callable[..., Any]:
    def convert(tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
        if args and (kinds.is_tensor(args[0]) or isinstance(args[0], TracedNumber)):
            raise Untraceable("it turns a tensor into text", "return the value, and print or log it outside")
        # Each of these methods, as `object` has it, leaves the work to the next, unless there is a format to apply.
        for name in methods if args and not kwargs and not kinds.is_constant(args[0]) else ():
            method, rest = tracer.class_attribute(tracer.type_of(args[0]), name), args[1:]
            if isinstance(method, types.FunctionType) and name == "__format__":
                return _text(tracer.special(args[0], name, *(rest or ("",))))
            if rest not in ((), ("",)):
                break
            if isinstance(method, types.FunctionType):
                return _text(tracer.special(args[0], name))
            if method is not getattr(object, name):
                break
        return tracer.native(function, args, kwargs)

    return convert


def _text(result: Any) -> str:
    if not isinstance(result, str):
        raise TypeError(f"a method that makes text returned a {type(result).__name__}")
    return result


def _unary(name: str) -> Callable[..., Any]:
    def apply(tracer: "Tracer", value: Any) -> Any:
        if isinstance(value, Scalar) and hasattr(value, name):
            return getattr(value, name)()
        return tracer.special(concrete(value), name)

    return apply


def _vars(tracer: "Tracer", owner: Any = MISSING) -> Any:
    found = tracer.call(locals) if owner is MISSING else attributes.get_attribute(tracer, owner, "__dict__", MISSING)
    if found is MISSING:
        raise TypeError("vars() argument must have __dict__ attribute")
    return found


def _iter(tracer: "Tracer", value: Any, *sentinel: Any) -> Iterator[Any]:
    if sentinel:
        raise Untraceable("it calls iter() with a sentinel", "use a while loop")
    return iterate(tracer, value)


def _type(tracer: "Tracer", value: Any, *rest: Any) -> type:
    if rest:
        raise Untraceable("it creates a class")
    return tracer.type_of(value)


def _make_dict(tracer: "Tracer", *args: Any, **kwargs: Any) -> dict[Any, Any]:
    made: dict[Any, Any] = {}
    containers.call_method(tracer, dict.update, made, args, kwargs)
    return made


def _binary_function(name: str, in_place: bool = False) -> Callable[..., Any]:
    return lambda tracer, left, right: binary(tracer, name, left, right, in_place)


def _has_attribute(tracer: "Tracer", owner: Any, name: str) -> bool:
    return attributes.get_attribute(tracer, owner, name, MISSING) is not MISSING


#: What to run, with the tracer as its first argument, in place of a built-in.
BUILTINS: dict[Any, Callable[..., Any]] = {
    getattr: attributes.get_attribute,
    hasattr: _has_attribute,
    setattr: attributes.set_attribute,
    delattr: attributes.set_attribute,
    vars: _vars,
    **dict.fromkeys((object.__getattribute__, type.__getattribute__), attributes.default_get),
    **dict.fromkeys(
        (object.__setattr__, object.__delattr__, type.__setattr__, type.__delattr__), attributes.default_set
    ),
    object.__ne__: lambda tracer, left, right: _negated(tracer, _try(tracer, left, "__eq__", right)),
    types.FunctionType.__get__: lambda tracer, function, *owner: function.__get__(*owner),
    **{each: _comparing_items(each) for each in (list.__eq__, list.__ne__, tuple.__eq__, tuple.__ne__)},
    type: _type,
    **classes.BUILTINS,
    callable: lambda tracer, value: tracer.class_attribute(tracer.type_of(value), "__call__") is not MISSING,
    bool: truth,
    len: length,
    iter: _iter,
    next: advance,
    reversed: backwards,
    dict: _make_dict,
    int: _to_number(int),
    float: _to_number(float),
    str: _to_text(str, "__str__", "__repr__"),
    repr: _to_text(repr, "__repr__"),
    format: _to_text(format, "__format__", "__str__", "__repr__"),
    abs: _unary("__abs__"),
    pow: lambda tracer, *args: binary(tracer, "pow", *args) if len(args) == 2 else tracer.native(pow, args, {}),
    operator.getitem: subscript,
    operator.setitem: lambda tracer, container, *args: tracer.special(container, "__setitem__", *args),
    operator.delitem: lambda tracer, container, key: tracer.special(container, "__delitem__", key),
    operator.contains: contains,
    operator.is_: is_same,
    operator.is_not: lambda tracer, left, right: not is_same(tracer, left, right),
    operator.truth: truth,
    operator.not_: lambda tracer, value: not truth(tracer, value),
    operator.call: lambda tracer, *args, **kwargs: tracer.call(*args, **kwargs),
    **{getattr(operator, name): _unary(name) for name in ("__neg__", "__pos__", "__invert__", "__abs__")},
    **{getattr(operator, f"__{name}__"): _binary_function(name) for name in (*BINARY.values(), *_MIRRORED)},
    **{getattr(operator, f"__i{name}__"): _binary_function(name, in_place=True) for name in BINARY.values()},
}


def _negated(tracer: "Tracer", result: Any) -> Any:
    return result if result is NotImplemented else not truth(tracer, result)
