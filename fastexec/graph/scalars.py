"""Python numbers whose value is known only when the trace runs."""

import math
import numbers
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy

if TYPE_CHECKING:
    from fastexec.graph.draft import Draft

#: The types of number that can be an input of a trace.
NUMBER_TYPES = (int, float, numpy.float64, numpy.float32, numpy.int64, numpy.int32)
#: The types of number that a Scalar can compute with: Python's real ones, and all of NumPy's.
_OPERAND_TYPES = frozenset((int, float, bool, *(numpy.dtype(code).type for code in "?bBhHiIlLqQefdgFDG")))
_BITWISE = (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
_NEED_THE_VALUE = ("index", "int", "float", "hash", "round", "floor", "ceil", "trunc", "format", "str", "repr")
_OTHER_BINARY = ("pow", "and", "or", "xor", "lshift", "rshift", "divmod")


class Scalar:
    """Stands in for an int, a float or a bool. Arithmetic stays symbolic; any other use asks for the value."""

    example: Any  # of the right type
    #: Makes a NumPy scalar on the left leave the operation to this class. It would turn itself into a Python number.
    __array_ufunc__ = None

    def concrete(self) -> Any:
        """Commit the trace to one value and return it, or raise Untraceable."""
        raise NotImplementedError

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply `function` to `operands`, among which is this scalar."""
        raise NotImplementedError

    def compute_any(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Like `compute`, for a function such as `max` or `pow`, the type of whose result depends on the values."""
        return function(*map(concrete, operands))

    def compare(self, function: Callable[..., Any], *operands: Any) -> Any:
        return self.compute(function, *operands)

    def __bool__(self) -> bool:
        return bool(self.compare(operator.truth, self) if type(self.example) is not bool else self.concrete())

    def __neg__(self) -> Any:
        return self.compute(operator.neg, self)

    def __abs__(self) -> Any:
        return self.compute(operator.abs, self)


class TracedNumber(Scalar):
    """A number that the trace computes, such as the result of `Tensor.item()`."""

    def __init__(self, recorder: "Draft", example: Any) -> None:
        self._recorder, self.example = recorder, example
        self._outcome: Any = None

    def concrete(self) -> Any:
        if self._outcome is None:
            kind = type(self.example)
            plain = bool if kind is numpy.bool_ else int if issubclass(kind, numpy.integer) else kind
            self._outcome = kind(self._recorder.path.decide(self if plain is kind else self.compute(plain, self)))
        return self._outcome

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        # Only the type matters, and examples of 2 cannot divide by zero.
        with numpy.errstate(all="ignore"):
            kind = type(function(*(type(example_of(each))(2) for each in operands)))
        return self._recorder.number(function, operands, kind)

    def compute_any(self, function: Callable[..., Any], *operands: Any) -> Any:
        kinds = {type(example_of(each)) for each in operands}
        if function in (min, max) and len(operands) > 1:
            if len(kinds) == 1:
                return self.compute(function, *operands)
            return function(operands)  # whose comparisons are branches
        if function in (pow, operator.pow) and len(operands) == 2:
            base, exponent = operands
            is_whole = isinstance(exponent, float) and exponent.is_integer()
            if kinds <= {int, bool}:
                return self.compute(function, *operands) if exponent >= 0 else (base * 1.0) ** exponent
            if is_whole or isinstance(example_of(exponent), int) or not base < 0:  # else the power is complex
                return self.compute(function, *operands)
        elif function in _TESTS_OF_FLOATS:
            return _TESTS_OF_FLOATS[function](self if kinds == {float} else self.compute(float, self))
        elif function in (round, sum_of, *_BITWISE) or function in _PLAIN_MATH:
            return self.compute(function, *operands)
        return super().compute_any(function, *operands)


_TESTS_OF_FLOATS: dict[Any, Callable[..., Any]] = {
    math.isnan: lambda number: number != number,
    math.isinf: lambda number: abs(number) == math.inf,
    math.isfinite: lambda number: abs(number) < math.inf,
}
_PLAIN_MATH = frozenset(
    getattr(math, name)
    for name in "sqrt exp log log2 log10 log1p expm1 sin cos tan tanh atan atan2 hypot pow fabs floor ceil".split()  # noqa: SIM905
)


def example_of(value: Any) -> Any:
    return value.example if isinstance(value, Scalar) else value


def concrete(value: Any) -> Any:
    return value.concrete() if isinstance(value, Scalar) else value


def is_number(value: Any) -> bool:
    return type(example_of(value)) in _OPERAND_TYPES


def sum_of(start: Any, *terms: Any) -> Any:
    return sum(terms, start)


def total(start: Any, terms: list[Any]) -> Any:
    """`sum(terms, start)` of numbers. From Python 3.12 on it makes up for rounding, unlike adding in turn."""
    operands = (start, *terms)
    scalars = [each for each in operands if isinstance(each, Scalar)]
    if sys.version_info < (3, 12) or not scalars or all(type(example_of(each)) is not float for each in operands):
        return sum(terms, start)
    return scalars[0].compute_any(sum_of, *operands)


def _symbolic(how: str, function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        if is_number(other):
            return getattr(self, how)(function, *operands)
        return function(*map(concrete, operands)) if isinstance(other, numbers.Number) else NotImplemented

    return method


def _on_value(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.concrete(), name)(*map(concrete, args))


for _name in _ARITHMETIC:
    setattr(Scalar, f"__{_name}__", _symbolic("compute", getattr(operator, _name)))
    setattr(Scalar, f"__r{_name}__", _symbolic("compute", getattr(operator, _name), reflected=True))
for _name in _COMPARISONS:
    setattr(Scalar, f"__{_name}__", _symbolic("compare", getattr(operator, _name)))
for _name in _NEED_THE_VALUE:
    setattr(Scalar, f"__{_name}__", _on_value(f"__{_name}__"))
for _name in _OTHER_BINARY:
    _function = getattr(operator, f"__{_name}__", divmod)
    setattr(Scalar, f"__{_name}__", _symbolic("compute_any", _function))
    setattr(Scalar, f"__r{_name}__", _symbolic("compute_any", _function, reflected=True))

_POINTWISE = frozenset(
    (
        *(*_ARITHMETIC, *_COMPARISONS, "div", "true_divide", "rsub", "pow", "remainder", "fmod", "lerp", "fill"),
        *("clamp", "clip", "clamp_min", "clamp_max", "addcmul", "addcdiv", "masked_fill", "where", "leaky_relu"),
        *("tensor", "as_tensor", "scalar_tensor", "full_like", "new_tensor", "item"),
        *("maximum", "minimum", "addmm", "addmv", "addr", "baddbmm", "nan_to_num", "normal", "uniform"),
        *("fused_adam", "fused_adamw", "fused_sgd", "fused_adagrad"),
        *("batch_norm", "elu", "softplus", "hardtanh", "threshold"),
        *(prefix + name for prefix in "ri" for name in (*_ARITHMETIC, "div", "pow")),
    )
)


def fix_shaping_scalars(name: str, args: tuple[Any, ...], fix: Callable[[Any], Any]) -> tuple[Any, ...] | None:
    """Apply `fix` to the arguments of the call `name` that decide shapes; None means that all of them may."""
    if name in ("randint", "randint_like", "random_", "normal"):
        return tuple(fix(each) if isinstance(each, (tuple, list)) else each for each in args)
    if name.strip("_").removeprefix("foreach_") in _POINTWISE:
        return args
    if name in ("checkpointed", "gradients"):  # they hand numbers on to recorded calls, which have fixed theirs
        return args
    if (name, len(args)) in (("full", 2), ("new_full", 3)):
        return (*fix(args[:-1]), args[-1])
    if name in ("__getitem__", "__setitem__", "getitem", "setitem"):
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        kept = tuple(part if type(example_of(part)) is int else fix(part) for part in parts)
        return (args[0], kept if isinstance(args[1], tuple) else kept[0], *args[2:])
    return None
