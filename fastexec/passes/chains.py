"""Writes steps as a call of the chain kernel. runtime/kernels/chain/program.h describes the encoding."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

import torch

from fastexec.graph.nodes import Kernel, Primitive
from fastexec.graph.values import Buffer, Value
from fastexec.passes.table import DTYPES, HALVES

_OPERAND, _REGISTER, _FLOAT, _INTEGER = range(4)
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}

Window = tuple[object, ...]


def window_of(value: Value) -> Window:
    """Equal for two values of one chain if they are the same elements."""
    strides = value.strides
    if 1 in value.sizes:
        strides = tuple(stride for size, stride in zip(value.sizes, strides, strict=True) if size != 1)
    return value.buffer, value.dtype, value.offset, strides


def in_float(step: Primitive) -> Iterator[Primitive]:
    """The chain kernel only moves 16-bit floats, and converts them to and from float32."""
    dtypes = {each.dtype for each in (step.out, *step.reads)}
    is_move = step.name == "copy" and (len(dtypes) == 1 or torch.float32 in dtypes)
    if dtypes.isdisjoint(HALVES) or is_move or step.name == "where":
        yield step
        return
    operands = [Value.fresh(each.sizes, torch.float32) if isinstance(each, Value) else each for each in step.operands]
    for wide, each in zip(operands, step.operands, strict=True):
        if isinstance(wide, Value):
            yield Primitive("copy", wide, (each,))
    result = operands[0]
    if step.name != "copy":
        result = Value.fresh(step.out.sizes, torch.float32)
        yield Primitive(step.name, result, tuple(operands))
    yield Primitive("copy", step.out, (result,))


class _Registers:
    """Hands out the chain's registers. One keeps its dtype, so that a step may write over what it reads."""

    def __init__(self) -> None:
        self.count = 0
        self.free: defaultdict[torch.dtype, list[int]] = defaultdict(list)

    def take(self, dtype: torch.dtype) -> int:
        if self.free[dtype]:
            return self.free[dtype].pop()
        self.count += 1
        return self.count - 1


def chain_of(steps: Sequence[Primitive], private: Container[Buffer] = ()) -> Kernel:
    """Buffers in `private` are used by these steps alone, and become registers."""
    writes: dict[Window, Value] = {}
    reads: dict[Window, Value] = {}
    for step in steps:
        for each in step.operands:
            if isinstance(each, Value) and each.buffer not in private and (window := window_of(each)) not in writes:
                reads[window] = each
        if step.out.buffer not in private:
            writes[window_of(step.out)] = step.out
    # What is both read and written is addressed as the operand that is written.
    places = {window: (_OPERAND, index) for index, window in enumerate(reads, len(writes))}
    places |= {window: (_OPERAND, index) for index, window in enumerate(writes)}
    floats: list[float] = []
    registers = _Registers()

    def place_of(operand: Value | float) -> tuple[int, int]:
        if isinstance(operand, Value):
            if (window := window_of(operand)) not in places:
                places[window] = _REGISTER, registers.take(operand.dtype)
            return places[window]
        if isinstance(operand, int):
            return _INTEGER, int(operand)
        floats.append(operand)
        return _FLOAT, len(floats) - 1

    # Backwards, so that a register is taken at its last use and is free before the step that writes it.
    encoded = []
    for step in reversed(steps):
        kind, index = place_of(step.out)
        if kind == _REGISTER:
            del places[window_of(step.out)]
            registers.free[step.out.dtype].append(index)
        dtype = step.out.dtype
        given = [kind, index]
        for each in step.operands:
            given += place_of(each)
            if isinstance(each, Value) and step.name != "where":
                dtype = each.dtype
        encoded.append((int(step.name, 36), _DTYPE_CODES[step.out.dtype], _DTYPE_CODES[dtype], *given))
    return Kernel(
        "chain",
        tuple(map(Value.squeezed, writes.values())),
        tuple(map(Value.squeezed, reads.values())),
        tuple(itertools.chain.from_iterable(reversed(encoded))),
        tuple(floats),
        remark=", ".join(step.name for step in steps),
    )
