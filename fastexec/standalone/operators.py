"""Runs the instructions of an exported program that have no kernel, by torch's operators on the program's memory."""

from collections.abc import Collection
from typing import Any

import torch

from fastexec.compat import torch_ops, torch_tensors
from fastexec.standalone import native
from fastexec.state import no_autocast

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def operator_named(name: str, overload: str) -> Any:
    """Raises ValueError unless it is one that only computes tensors: a file must not make torch read or print."""
    packet = getattr(torch.ops.aten, name, None)
    op = getattr(packet, overload or "default", None)
    if not isinstance(op, torch_ops.OpOverload):
        raise ValueError(f"this torch has no operator {name}.{overload or 'default'}")
    schema = torch_ops.schema_of(op)
    only_computes = all("Tensor" in str(each.type) for each in schema.returns) and name not in ("save", "_print")
    if not only_computes or any(each.name == "filename" for each in schema.arguments):
        raise ValueError(f"the operator {name} is not allowed in a file")
    return op


class Operators:
    """`programs` is the file's, which the C library has checked. `names` are the operators that the file admits to."""

    def __init__(self, programs: Any, names: Collection[str]) -> None:
        #: The names of those that have run.
        self.called: set[str] = set()
        self._windows = [variant["program"]["windows"] for variant in programs["variants"]]
        self._calls: dict[tuple[int, int], tuple[Any, list[Any]]] = {}
        for variant_at, variant in enumerate(programs["variants"]):
            for at, instruction in enumerate(variant["program"]["instructions"]):
                if row := aten_row(instruction):
                    if row[1] not in names:
                        raise ValueError(f"it does not list the operator {row[1]}")
                    self._calls[variant_at, at] = operator_named(row[1], row[2]), row

    @no_autocast
    def call(self, variant: int, instruction: int, sizes: Any, buffers: Any) -> None:
        op, (_, name, _, arguments, results, *_) = self._calls[variant, instruction]
        frame = _Frame(self._windows[variant], sizes, buffers)
        returned = torch_ops.call_with_all(op, list(map(frame.argument, arguments)))
        parts = returned if isinstance(returned, tuple) else (returned,)
        tensors = [each for part in parts for each in (part if isinstance(part, list) else [part])]
        for window, result in zip(results, tensors, strict=False):
            if window is None or not (target := frame.tensor(window)).numel():
                continue
            if result is None or (result.shape, result.dtype) != (target.shape, target.dtype):
                raise RuntimeError(f"{name}() returns other sizes than it did at the export. Export again.")
            target.copy_(result)
        self.called.add(name)


def aten_row(instruction: list[Any]) -> list[Any] | None:
    """The call of torch that an instruction is, or that serves if its kernel declines."""
    return instruction if instruction[0] == "aten" else instruction[6] if instruction[0] == "kernel" else None


class _Frame:
    """The operands of one call. codegen/encoding.py says how they are written."""

    def __init__(self, windows: list[Any], sizes: Any, buffers: Any) -> None:
        self._windows, self._sizes, self._buffers = windows, sizes, buffers

    def tensor(self, window: int) -> torch.Tensor:
        buffer, dtype_name, _, offset, size_ids, stride_ids, is_conj, is_neg = self._windows[window][:8]
        dtype = getattr(torch, dtype_name)
        sizes, strides = [self._sizes[at] for at in size_ids], [self._sizes[at] for at in stride_ids]
        if 0 in sizes:
            return torch.empty(sizes, dtype=dtype, device="cpu")
        count = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        memory = native.memory_at(self._buffers[buffer] + self._sizes[offset] * dtype.itemsize, count * dtype.itemsize)
        tensor = torch.frombuffer(memory, dtype=dtype).as_strided(sizes, strides)
        return torch_tensors.with_lazy_bits(tensor, is_conj, is_neg)

    def argument(self, row: list[Any]) -> Any:
        kind = row[0]
        if kind in ("tensor", "number"):
            return self.tensor(row[1]) if kind == "tensor" else self.tensor(row[1]).item()
        if kind == "int":
            return self._sizes[row[1]]
        if kind == "wrapped":
            return self.argument(row[1])
        if kind == "list":
            return list(map(self.argument, row[2]))
        if kind == "complex":
            return complex(row[1], row[2])
        if kind == "device":
            return torch.device("cpu")
        if kind == "torch" and isinstance(constant := vars(torch).get(row[1]), _TORCH_CONSTANTS):
            return constant
        if kind in ("none", "bool", "float", "str"):
            return None if kind == "none" else row[1]
        raise RuntimeError(f"The program has an argument of the unknown kind {kind}. Export again.")
