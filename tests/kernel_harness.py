"""Builds many kernel calls into one library, on tensors with awkward layouts, for each instruction set."""

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch._inductor import config
from torch._inductor.codecache import CppCodeCache

from fastexec.compiler import kernels
from fastexec.compiler.kernels.operand import Operand

# Set for the process that runs under AddressSanitizer.
INSTRUMENT = "FASTEXEC_TEST_INSTRUMENT"
# Tracking the scope of every inlined temporary would keep them all in memory, and take g++ many minutes.
SANITIZER_FLAGS = ("-fsanitize=address", "-fno-sanitize-address-use-after-scope", "-O1")
# Floats of NaN on each side of a tensor. The sanitizer brings its own margins, which must touch the data.
MARGIN = 0 if os.environ.get(INSTRUMENT) else 32


@dataclass(frozen=True)
class Isa:
    bits: int  # Inductor's cpp.simdlen; 1 turns its vector types off
    capabilities: tuple[str, ...]  # those of torch's that can run it; none means any
    flags: tuple[str, ...] = ()

    def available(self) -> bool:
        return not self.capabilities or torch.backends.cpu.get_cpu_capability() in self.capabilities


ISAS = {
    "avx512": Isa(512, ("AVX512",)),
    "avx2": Isa(256, ("AVX2", "AVX512"), ("-mno-avx512f",)),
    "portable": Isa(1, ()),
}


def strided(values: torch.Tensor, order: Sequence[int] | None = None, gap: int = 0, step: int = 1, offset: int = 0):
    """A copy with its dimensions in ``order`` in memory, and NaN in all the space around its elements.

    Neighbours in the innermost dimension are ``step`` apart, and ``gap`` unused floats follow that dimension.
    """
    strides, stride = [0] * values.dim(), step
    for dim in reversed(order or range(values.dim())):
        strides[dim] = stride
        stride, gap = stride * max(1, values.shape[dim]) + gap, 0
    last = sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    storage = torch.full((offset + (last + 1 if values.numel() else 0) + 2 * MARGIN,), math.nan)
    return storage.as_strided(values.shape, strides, offset + MARGIN).copy_(values)


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0).set_(tensor.untyped_storage())


@dataclass
class Case:
    """One statement, the tensors that it names, and what eager puts in its outputs."""

    name: str
    statement: str | None = None
    tolerance: dict[str, float] = field(default_factory=lambda: {"rtol": 1e-5, "atol": 1e-5})
    tensors: list[torch.Tensor] = field(default_factory=list)
    expected: dict[int, torch.Tensor] = field(default_factory=dict)

    def input(self, tensor: torch.Tensor | None, element: str = "const float") -> Operand | None:
        if tensor is None:
            return None
        self.tensors.append(tensor)
        pointer = f"static_cast<{element}*>(tensors[{len(self.tensors) - 1}])"
        return Operand(pointer, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def output(self, expected: torch.Tensor, **layout) -> Operand:
        self.expected[len(self.tensors)] = expected
        return self.input(strided(expected, **layout), "float")

    def fresh_tensors(self) -> list[torch.Tensor]:
        """The inputs, and new outputs that hold a value which no result is likely to be."""
        tensors = list(self.tensors)
        for index in self.expected:
            model = tensors[index]
            storage = torch.full_like(whole_storage(model), -777.0)
            tensors[index] = storage.as_strided(model.shape, model.stride(), model.storage_offset())
        return tensors

    def check(self, function: Callable) -> None:
        tensors = self.fresh_tensors()
        function((ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors)))
        for index, expected in self.expected.items():
            torch.testing.assert_close(tensors[index], expected, equal_nan=True, **self.tolerance)
            tensors[index].fill_(-777.0)
            assert (whole_storage(tensors[index]) == -777.0).all(), "wrote outside the output"


def build(cases: Sequence[Case], isa: Isa) -> dict[str, Callable]:
    """Each case's statement as a function of an array of its tensors' addresses."""
    lines = ["#include <torch/csrc/inductor/cpp_prefix.h>", kernels.prelude()]
    lines.append(f"static_assert({'!FASTEXEC_X86' if isa.bits == 1 else f'fastexec::kLanes == {isa.bits // 32}'});")
    for index, case in enumerate(cases):
        assert case.statement is not None, f"no kernel for {case.name}"
        lines.append(f'extern "C" void case_{index}(void** tensors) {{ {case.statement} }}')
    flags = (*isa.flags, "-g0", *(SANITIZER_FLAGS if os.environ.get(INSTRUMENT) else ()))
    with config.patch({"cpp.simdlen": isa.bits}):
        library = CppCodeCache.load("\n".join(lines), extra_flags=flags)
    return {case.name: getattr(library, f"case_{index}") for index, case in enumerate(cases)}
