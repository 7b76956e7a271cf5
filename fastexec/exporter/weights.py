"""The tensors that go into the file: copies of the model's weights and state, and what is computed from them."""

import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch

from fastexec.compat import torch_tensors
from fastexec.exporter.tracing import refusal
from fastexec.graph.values import Buffer, Value
from fastexec.standalone import native, writing


@dataclass(eq=False)
class Stored:
    """The content of a buffer."""

    data: torch.Tensor  # contiguous, and all of its storage
    name: str = ""  # in the model; none if it is computed
    original: torch.Tensor | None = None
    is_written: bool = False  # in place, by some trace
    is_replaced: bool = False

    @property
    def is_state(self) -> bool:
        return self.is_written or self.is_replaced

    def view(self, value: Value) -> torch.Tensor:
        empty = torch.empty(0, dtype=value.dtype, device="cpu")
        return empty.set_(self.data.untyped_storage(), value.offset, value.sizes, value.strides)

    @property
    def bytes(self) -> memoryview:
        return self.data.view(-1).view(torch.uint8).numpy().data


def blank(value: Value) -> Stored:
    """Zeros for the whole buffer of a value, in that value's shape if it has it."""
    count, rest = divmod(value.buffer.nbytes, value.dtype.itemsize)
    if rest:
        return Stored(torch.zeros(value.buffer.nbytes, dtype=torch.uint8, device="cpu"))
    shape = value.sizes if value.is_whole and value.is_contiguous else (count,)
    return Stored(torch.zeros(shape, dtype=value.dtype, device="cpu"))


def value_like(tensor: torch.Tensor) -> Value:
    """With its layout, at the start of a new buffer."""
    count = _extent(tensor) // tensor.itemsize
    return Value.fresh((count,), tensor.dtype).window(tuple(tensor.shape), tensor.stride())


def _extent(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def copy_of(tensor: torch.Tensor, value: Value) -> Stored:
    """`value` has the tensor's layout. What lies between its elements is not copied."""
    stored = blank(value)
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # it may be expanded
    stored.view(value)[once].copy_(tensor.detach()[once])
    return stored


def constant_of(buffer: Buffer) -> Stored:
    """Takes the content out of a buffer that has it, which makes that an ordinary one."""
    assert buffer.constant is not None
    storage, buffer.constant = buffer.constant.untyped_storage(), None
    return Stored(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).clone())


class Weights:
    """Those of all traces of one export."""

    def __init__(self) -> None:
        self._outside: dict[Hashable, Stored] = {}
        self._names: dict[Stored, str] = {}
        self._by_content: dict[bytes, str] = {}
        #: What the file needs, by name.
        self.tensors: dict[str, writing.Tensor] = {}

    def of(self, tensor: torch.Tensor, label: str) -> Stored:
        """The one copy of a tensor of the model."""
        if not tensor.is_cpu or tensor.layout is not torch.strided or torch_tensors.is_lazy(tensor):
            raise refusal(f"{label} is no plain tensor on the CPU", None, "make it one")
        key = tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()
        if key not in self._outside:
            stored = self._outside[key] = copy_of(tensor, value_like(tensor))
            stored.name, stored.original = label.removeprefix("self."), tensor
        return self._outside[key]

    def require_separate_state(self, tensors: Iterable[torch.Tensor]) -> None:
        """Each tensor is copied apart, so a write to one would no longer show in another on the same memory."""
        # Two objects with one layout share a copy, which replacing either would change.
        objects: dict[Stored, set[int]] = {}
        for tensor in tensors:
            objects.setdefault(self.of(tensor, ""), set()).add(id(tensor))
        spans = {each: _span(each.original) for each in self._outside.values() if each.original is not None}
        for state in (each for each in spans if each.is_state and each.data.numel()):
            start, end = spans[state]
            overlaps = any(max(start, a) < min(end, b) for each, (a, b) in spans.items() if each is not state)
            if (state.is_written and overlaps) or (state.is_replaced and len(objects.get(state, ())) > 1):
                cause = f"it changes {state.name}, which shares its memory with another of its tensors"
                raise refusal(cause, None, "clone one of them, or take the view inside the function")

    def name_in_file(self, stored: Stored) -> str:
        """Enters it in `tensors`. What several traces have computed alike is there once."""
        if stored in self._names:
            return self._names[stored]
        name = stored.name.replace("fastexec.", "fastexec_") or "constant"
        name += f".{len(self.tensors)}" if not stored.name or name == "__metadata__" else ""
        while name in self.tensors:
            name += "_"
        if not stored.name:
            name = self._by_content.setdefault(hashlib.sha256(stored.bytes).digest(), name)
        dtype, data = str(stored.data.dtype).removeprefix("torch."), stored.bytes
        layout = (dtype, tuple(stored.data.shape)) if dtype in native.DTYPES else ("uint8", (len(data),))
        self.tensors.setdefault(name, writing.Tensor(*layout, data))
        if stored.name:  # the others belong to one trace, and need not outlive it
            self._names[stored] = name
        return name


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + _extent(tensor)
