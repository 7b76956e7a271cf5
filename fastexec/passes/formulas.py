"""Lets the rule of an elementwise operator be a formula. Promotion, broadcasting and in-place variants come with it."""

import functools
import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fastexec.graph.nodes import Primitive
from fastexec.graph.values import Number, Value
from fastexec.passes.chains import chain_of
from fastexec.passes.select import Emitter
from fastexec.passes.table import DTYPES, FLOATS, HALVES, INTEGERS, require, rule

REALS = FLOATS | HALVES
NUMBERS = REALS | INTEGERS
#: Up to this many elements, the C library's functions beat a call of ATen's vectorized ones.
_FEW = 96
#: Beyond this many, one pass of ATen beats several steps with masks.
_MANY = 4096

F = TypeVar("F", bound=Callable[..., Any])


def _operator(name: str, reflected: bool = False) -> Callable[..., "Term"]:
    return lambda self, other: apply(name, other, self) if reflected else apply(name, self, other)


def _comparison(name: str, reflected: bool = False) -> Callable[..., "Term"]:
    def compare(term: "Term", other: Any) -> "Term":
        if is_constant(term.value) and is_constant(getattr(other, "value", other)):
            term = apply("copy", term)  # a step takes the dtype of its operands from a tensor among them
        return Term(name, (other, term) if reflected else (term, other), torch.bool)

    return compare


@dataclass(eq=False, slots=True)
class Term:
    """A step of a formula, whose operands are terms and Python numbers; or else a given `value`."""

    name: str
    operands: tuple[Any, ...]
    dtype: torch.dtype
    value: Any = None

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _comparison("lt"), _comparison("lt", reflected=True)
    __le__, __ge__ = _comparison("le"), _comparison("le", reflected=True)
    equals, differs_from = _comparison("eq"), _comparison("ne")

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def __abs__(self) -> "Term":
        return apply("abs", self)

    def to(self, dtype: torch.dtype) -> "Term":
        return self if dtype is self.dtype else Term("copy", (self,), dtype)


def apply(name: str, *operands: Any) -> Term:
    """A step whose result has the dtype of its operands."""
    return Term(name, operands, next(each.dtype for each in reversed(operands) if type(each) is Term))


def where(condition: Term, chosen: Any, other: Any) -> Term:
    return apply("where", condition, chosen, other)


def is_constant(scalar: Any, *among: float) -> bool:
    return isinstance(scalar, (int, float)) and (not among or scalar in among)


def dtype_of(operand: Any) -> torch.dtype:
    """That which a tensor has, or which promotion takes a number to have."""
    if isinstance(operand, Value) and not isinstance(operand, Number):
        return operand.dtype
    require(not isinstance(operand, complex))
    if isinstance(operand, float) or (isinstance(operand, Number) and operand.dtype.is_floating_point):
        return torch.get_default_dtype()
    if isinstance(operand, (bool, Number)):
        return torch.bool if isinstance(operand, bool) else operand.dtype
    require(isinstance(operand, int) or getattr(operand, "is_integer", False))
    return torch.int64


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


def result_type(*operands: Any) -> torch.dtype:
    """As torch's: 0-dim tensors, and after them numbers, count only if they are of a higher category."""
    ranks: list[list[torch.dtype]] = [[], [], []]
    for each in operands:
        ranks[2 if type(each) is not Value else 0 if each.sizes else 1].append(dtype_of(each))
    dtypes = [functools.reduce(torch.promote_types, rank) if len(set(rank)) > 1 else rank[0] for rank in ranks if rank]
    return max(dtypes, key=_category)


def _rounded(number: float, dtype: torch.dtype) -> float:
    (bits,) = struct.unpack("I", struct.pack("f", number))
    if dtype is torch.bfloat16 and number == number:
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    (single,) = struct.unpack("f", struct.pack("I", bits))
    return float(single if dtype is torch.bfloat16 else struct.unpack("e", struct.pack("e", single))[0])


class Formula:
    """What the formula of one call turns its arguments into terms with."""

    #: What eager computes in, though 16-bit floats are widened, and rounded at the end. `promote` sets it.
    dtype: torch.dtype

    def __init__(self, emit: Emitter, dtypes: Collection[torch.dtype], exact: Collection[torch.dtype]) -> None:
        self.emit, self.out, self._dtypes, self._exact = emit, emit.out, dtypes, exact
        require(self.out.device.type == "cpu")

    def computes_in(self, dtype: torch.dtype) -> None:
        require(dtype in self._dtypes and (dtype in self._exact or not self.emit.exact))
        self.dtype = dtype

    @property
    def wide(self) -> torch.dtype:
        return torch.float32 if self.dtype in HALVES else self.dtype

    def promote(self, *operands: Any, floating: bool = False) -> list[Term]:
        """Tensors, and numbers in the place of tensors, in their common dtype."""
        dtype = result_type(*operands)
        self.computes_in(torch.get_default_dtype() if floating and not dtype.is_floating_point else dtype)
        return [self.widened(each) for each in operands]

    def alike(self, *tensors: Any) -> list[Term]:
        """For operators that do not promote."""
        require(all(type(each) is Value and each.dtype is tensors[0].dtype for each in tensors))
        return self.promote(*tensors)

    def widened(self, operand: Any, *, checked: bool = False) -> Term:
        term = self.given(operand, self.dtype, checked=checked)
        if self.dtype in HALVES and is_constant(term.value):
            return Term("", (), torch.float32, _rounded(term.value, self.dtype))
        return term.to(self.wide)

    def scalar(self, scalar: Any) -> Term:
        """A Scalar argument that eager converts straight to the dtype of its arithmetic."""
        return self.given(scalar, self.wide, checked=True)

    def given(self, operand: Any, dtype: torch.dtype, *, checked: bool = False) -> Term:
        if type(operand) is Value:
            sizes, wanted = operand.sizes, self.out.sizes
            if sizes != wanted:
                require(len(sizes) <= len(wanted))
                require(all(size in (1, want) for size, want in zip(sizes[::-1], wanted[::-1], strict=False)))
            require(operand.device.type == "cpu")
            return Term("", (), operand.dtype, operand).to(dtype)
        dtype_of(operand)
        require(not isinstance(operand, int) or -(2**63) <= operand < 2**63)
        if dtype in HALVES and not checked and not is_constant(operand):
            return self.given(operand, torch.float32).to(dtype)
        checked |= dtype not in FLOATS and not isinstance(operand, Number)  # an int from 2**63 on wraps around
        return Term("", (), dtype, self.emit.scalar(operand, dtype, checked=checked))

    def approximates(self) -> None:
        require(not self.emit.exact)

    def uses_libm(self) -> None:
        require(type(count := self.out.numel) is int and count <= _FEW)

    def uses_masks(self) -> None:
        require(type(count := self.out.numel) is not int or count <= _MANY)

    def evaluate(self, term: Any) -> Any:
        if type(term) is not Term:
            return term
        if term.value is None:
            operands = [self.evaluate(each) for each in term.operands]
            is_scalar = not any(isinstance(each, Value) and each.sizes for each in operands)
            out = Value.fresh(() if is_scalar else self.out.sizes, term.dtype)
            term.value = self.emit.step(term.name, out, *operands)
        return term.value

    def store(self, term: Term, out: Value) -> None:
        if term.value is not None or term.dtype is not out.dtype:
            self.emit.step("copy", out, self.evaluate(term))
        else:
            self.emit.step(term.name, out, *map(self.evaluate, term.operands))

    def finish(self, term: Term) -> None:
        if term.dtype is not torch.bool or self.dtype is torch.bool:
            in_place = bool(self.emit.call.written)
            require(_category(self.dtype) <= _category(self.out.dtype) if in_place else self.dtype is self.out.dtype)
            term = term.to(self.dtype)
        self.store(term.to(self.out.dtype), self.out)

    def alone(self, name: str, *operands: Any, may_fail: bool = False) -> None:
        """The whole call as one step that leaves some data to ATen, and so cannot be fused."""
        require(not self.emit.call.written and self.out.dtype is self.wide is self.dtype)
        values = [self.evaluate(each) for each in operands]
        require(not self.emit.nodes)
        step = Primitive(
            name, self.out, tuple(v.expanded(self.out.sizes) if isinstance(v, Value) else v for v in values)
        )
        chain = chain_of([step])
        chain.otherwise, chain.may_fail = self.emit.call, may_fail
        self.emit.nodes.append(chain)


def pointwise(names: str, dtypes: Collection[torch.dtype], *, exact: Collection[torch.dtype] = ()) -> Callable[[F], F]:
    """Enter a formula for these overloads and their in-place variants. It takes a `Formula`, then the arguments.

    `dtypes` are those that it may compute in, and `exact` those in which it gives eager's very bits.
    """

    def enter(formula: F) -> F:
        in_place = ["{}_{}{}".format(*name.partition(".")) for name in names.split()]

        @rule(" ".join([names, *in_place]), dtypes=frozenset(DTYPES), exact=bool(exact))
        def lower(emit: Emitter, *args: Any) -> None:
            terms = Formula(emit, dtypes, exact)
            if (term := formula(terms, *args)) is not None:
                terms.finish(term)

        return formula

    return enter
