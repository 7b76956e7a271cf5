"""torch's symbolic numbers: the expressions behind sizes, and stand-ins for Python numbers."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from fastexec.compat.probe import Needs

VARYING = Needs("each set of sizes gets a program of its own")
_Source = VARYING("torch._dynamo.source:ConstantSource")
_DYNAMIC = VARYING("torch.fx.experimental.symbolic_shapes:DimDynamic.DYNAMIC")
_python_dispatcher = VARYING("torch._dispatch.python:enable_python_dispatcher")
_check = VARYING("torch:_check")
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
FIX_SIZES = ("pad", "constant_pad_nd", "lstm_cell", "gru_cell", "cell_by_cell")


class NeedsValue(Exception):
    """torch's own code computes with a stand-in, where it was only to hand it on."""


class _StandIn:
    """The least of a SymNode that lets a number pass through torch's C++ to the dispatcher."""

    def __init__(self, example: Any, meaning: Any) -> None:
        self.example, self.meaning = example, meaning

    def __getattr__(self, name: str) -> Any:
        kinds = {"is_int": int, "is_float": float, "is_bool": bool, "is_nested_int": None, "is_constant": None}
        if name in kinds:
            return lambda: type(self.example) is kinds[name]
        if name in ("maybe_as_int", "constant_int", "nested_int"):
            return lambda: None
        if name.startswith("__"):
            raise AttributeError(name)
        raise NeedsValue(name)


def stand_in(example: float, meaning: Any) -> Any:
    """A symbolic float or int that `stood_for` knows again."""
    return (torch.SymInt if type(example) is int else torch.SymFloat)(_StandIn(example, meaning))


def stood_for(number: Any) -> _StandIn | None:
    return number.node if isinstance(number, SYMBOLIC) and type(number.node) is _StandIn else None


def expression_of(number: Any) -> Any:
    """The sympy expression of a symbolic number, or None if it depends on data."""
    return number.node.expr if number.node.has_hint() else None


def new_size(fake_mode: Any, hint: int, name: str) -> torch.SymInt:
    """A size of at least 2, which is `hint` in the call that is being recorded."""
    shapes = fake_mode.shape_env
    return shapes.create_symintnode(shapes.create_symbol(hint, _Source(name), _DYNAMIC), hint=hint)


def keeping_sizes(name: str) -> Any:
    """The context for a call of this name on fakes. For some, torch's C++ would fix the sizes."""
    return _python_dispatcher() if name in FIX_SIZES else contextlib.nullcontext()


def size_from(fake_mode: Any, expression: Any) -> Any:
    """The inverse of `expression_of`."""
    return expression if type(expression) is int else fake_mode.shape_env.create_symintnode(expression, hint=None)


def hint_of(size: torch.SymInt) -> int:
    """Its value in the call that is being recorded. One that depends on data gets some value."""
    if size.node.has_hint():
        return int(size.node.hint)
    return int(size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, 3)))


def copy_of(size: torch.SymInt) -> torch.SymInt:
    return torch.SymInt(size.node)


def original_expression(size: torch.SymInt) -> Any:
    """Its symbol, even if a condition has since made it equal to something else."""
    return size.node._expr


def conditions_of(fake_mode: Any) -> list[Any]:
    """All that torch's code has assumed of the symbols."""
    return [guard.expr for guard in fake_mode.shape_env.guards]


def operation_of(size: Any) -> tuple[str | None, tuple[Any, ...]]:
    """A sympy expression or condition as one of a program's operations on sizes, and its operands."""
    name, operands = type(size).__name__, size.args
    if name == "Mul" and operands[0].is_Rational and not operands[0].is_Integer:
        return "//", (size * operands[0].q, operands[0].q)
    if name == "Pow" and operands[1].is_Integer and operands[1] > 0:
        return "*", (operands[0],) * int(operands[1])
    if name in ("Unequality", "LessThan", "GreaterThan", "Not"):
        return "==", (operands[0] if name == "Not" else size.negated, 0)
    if name in ("BooleanTrue", "BooleanFalse"):
        return "+", (int(bool(size)),)
    if name == "StrictGreaterThan":
        return "<", operands[::-1]
    kinds = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%", "Max": "max"}
    kinds |= {"Min": "min", "Equality": "==", "StrictLessThan": "<", "And": "min", "Or": "max"}
    return kinds.get(name), operands


def float_operation_of(number: Any) -> tuple[Callable[..., Any] | None, tuple[Any, ...]]:
    """A sympy expression of a float as Python's function that computes it from one or two operands, and those."""
    functions: dict[str, Any] = {"ToFloat": float, "Add": operator.add, "Mul": operator.mul}
    functions |= dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), operator.truediv)
    return functions.get(type(number).__name__) if len(number.args) <= 2 else None, number.args


def formula_of(number: Any) -> Any:
    """The sympy expression of a symbolic number, even if it depends on data."""
    return number.node.expr


def data_symbols_of(formula: Any) -> set[Any]:
    """Its symbols that depend on data."""
    return {each for each in formula.free_symbols if each.name.startswith(("u", "zuf"))}


def assume(*conditions: Any) -> None:
    """Add conditions on sizes that depend on data to `assumptions_of`."""
    for condition in conditions:
        _check(condition)


def assumptions_of(fake_mode: Any) -> list[Any]:
    """All that torch's code has assumed of the symbols that depend on data."""
    shapes = fake_mode.shape_env
    asserted = [each.expr for assertions in shapes.deferred_runtime_asserts.values() for each in assertions]
    return asserted + [sympy.Eq(old, new) for old, new in shapes.replacements.items() if data_symbols_of(old)]
