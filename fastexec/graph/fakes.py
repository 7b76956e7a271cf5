"""Fake tensors that stand in for the user's, and the memory behind them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.compat import symbols, torch_func, torch_tensors
from fastexec.compat import thunder_core as core
from fastexec.errors import Pervasive, Untraceable
from fastexec.graph.values import Buffer, Size, Value, simplified


class _NonLeaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        fake = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device)
        return torch_tensors.with_lazy_bits(fake, leaf.is_conj(), leaf.is_neg())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def non_leaf(leaf: torch.Tensor, obstacle: str = "") -> torch.Tensor:
    """A fake whose true history is unknown. `obstacle` names what made it, unless it comes from outside."""
    fake = _NonLeaf.apply(leaf)
    vars(leaf)["origin"] = obstacle or weakref.ref(fake)
    return fake


def origin_of(leaf: torch.Tensor) -> torch.Tensor | str:
    """What a leaf of the fakes' graph stands for."""
    origin = vars(leaf).get("origin", leaf)
    return origin() if type(origin) is weakref.ref else origin  # type: ignore[return-value]  # the recorder keeps it


def obstacle(real: torch.Tensor) -> Untraceable | None:
    """Why no fake can stand in for `real`, if so."""
    if type(real) not in (torch.Tensor, torch.nn.Parameter):
        return Pervasive(f"{type(real).__name__} is a tensor subclass", "pass a plain tensor")
    if real.layout is not torch.strided or real.is_nested or real.is_quantized:
        return Untraceable("a tensor is sparse, nested or quantized", "pass a dense tensor")
    return None


def fake_like(real: torch.Tensor, fake_mode: Any, sizes: Sequence[Any], strides: Sequence[Any]) -> torch.Tensor:
    device = core.traced_device(real)
    with torch_func.outside_transforms(), torch.inference_mode(real.is_inference()), torch.enable_grad(), fake_mode:
        fake = torch.empty_strided(sizes, strides, dtype=real.dtype, device=device)
        torch_tensors.with_lazy_bits(fake, real.is_conj(), real.is_neg()).requires_grad_(real.requires_grad)
        return fake if real.is_leaf else non_leaf(fake)


def size_of(number: Any) -> Size | None:
    """None if it depends on data."""
    if type(number) is int:
        return number
    expression = symbols.expression_of(number)
    return None if expression is None else simplified(expression)


def has_known_sizes(fake: torch.Tensor) -> bool:
    """Whether none of its sizes and strides depends on data."""
    return all(size_of(each) is not None for each in (*fake.shape, *fake.stride()))


class Memory:
    """The buffers behind the fakes of one trace."""

    def __init__(self) -> None:
        self.inputs: set[Buffer] = set()
        self.zeros: set[Buffer] = set()  # see known_zeros.py
        #: The symbols that depend on data and that a Measure gives a value, or None if there are to be no Measures.
        self.measured: set[Size] | None = None
        #: Called with each fake whose memory is asked for; see placeholders.py.
        self.before_use: Callable[[torch.Tensor], None] = lambda fake: None
        self._buffers: dict[int, tuple[Buffer, Any]] = {}  # with the storage, whose id must not be reused

    @property
    def devices(self) -> set[torch.device]:
        return {buffer.device for buffer, _ in self._buffers.values()}

    def size_of(self, number: Any) -> Size | None:
        """None if it depends on data in a way that no Measure follows."""
        size = size_of(number)
        if size is None and self.measured and symbols.data_symbols_of(symbols.formula_of(number)) <= self.measured:
            return simplified(symbols.formula_of(number))
        return size

    def buffer_of(self, fake: torch.Tensor) -> Buffer:
        self.before_use(fake := torch_func.unwrapped(fake))
        key = torch_tensors.storage_id(fake)
        if key not in self._buffers:
            storage = fake.untyped_storage()
            self._buffers[key] = Buffer(self.size_of(storage.nbytes()), fake.device), storage
        return self._buffers[key][0]

    def place(self, fake: torch.Tensor, buffer: Buffer) -> None:
        """Make a new fake the memory of a buffer that had none."""
        self._buffers[torch_tensors.storage_id(fake)] = buffer, fake.untyped_storage()

    def value_of(self, fake: torch.Tensor) -> Value | None:
        """None unless the tensor is just a window, of sizes that a program can know."""
        fake = torch_func.unwrapped(fake)
        if fake.layout is not torch.strided or fake.is_nested or fake.is_quantized:
            return None
        buffer, rank = self.buffer_of(fake), fake.dim()
        numbers: tuple[Any, ...] = (*fake.shape, *fake.stride(), fake.storage_offset())
        if set(map(type, numbers)) != {int}:
            numbers = tuple(map(self.size_of, numbers))
            if any(each is None for each in numbers):
                return None
        if buffer.nbytes is None:
            return None
        sizes, strides, offset = numbers[:rank], numbers[rank:-1], numbers[-1]
        return Value(buffer, fake.dtype, sizes, strides, offset, fake.is_conj(), fake.is_neg())
