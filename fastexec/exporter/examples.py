"""What the examples of an export have in common, and which calls are to be traced for them."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from fastexec.errors import ExportError
from fastexec.passes.table import DTYPES, MOST_DIMENSIONS
from fastexec.standalone import structures
from fastexec.standalone.structures import Structure

#: With more free sizes than this, not every combination of them is traced at size 1.
_MOST_COMBINED = 3


class Port(NamedTuple):
    """An input or an output of the program. A size that is free has a name instead of a number."""

    name: str
    dtype: torch.dtype
    sizes: tuple[int | str, ...]


class Call(NamedTuple):
    """The tensors of one call: contiguous copies, in the order of the ports."""

    tensors: list[torch.Tensor]
    is_given: bool  # or else it is made up, and the function may refuse it


class Examples:
    def __init__(self, fn: Any, examples: Sequence[tuple[Any, ...]]) -> None:
        if not isinstance(examples, list) or not examples or not all(isinstance(each, tuple) for each in examples):
            raise TypeError(
                "Expected examples to be a list of tuples of arguments, such as [(x,)] or [(x, y), (z, w)]."
            )
        names = _parameter_names(fn, len(examples[0]))
        #: The name and the structure of each argument.
        self.arguments, first = _flattened(names, examples[0])
        self._given = [list(first.values())]
        for at, example in enumerate(examples[1:], 1):
            arguments, tensors = _flattened(names, example) if len(example) == len(names) else (None, {})
            if repr(arguments) != repr(self.arguments):
                raise ExportError(
                    f"Example {at} differs from example 0 in more than its tensors. Numbers, strings and the lengths "
                    "of containers are fixed at the export, so pass a number that varies as a 0-dim tensor."
                )
            self._given.append(list(tensors.values()))
        #: The free sizes, by the values that they have in the examples. Sizes that are always equal are one.
        self._free: dict[tuple[int, ...], str] = {}
        self.ports = [self._port(name, column) for name, *column in zip(first, *self._given, strict=True)]

    def _port(self, name: str, column: Sequence[torch.Tensor]) -> Port:
        if len({(each.dtype, each.dim()) for each in column}) > 1:
            seen = ", ".join(f"{each.dtype} of shape {tuple(each.shape)}" for each in column)
            raise ExportError(f"Expected {name} to have one dtype and rank in all examples; got {seen}.")
        sizes = [
            values[0] if len(set(values)) == 1 else self._free.setdefault(values, f"n{len(self._free)}")
            for values in zip(*(each.shape for each in column), strict=True)
        ]
        return Port(name, column[0].dtype, tuple(sizes))

    def args_of(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        return tuple(structures.builder_of(each, len(tensors))(tensors) for _, each in self.arguments)

    def calls(self) -> Iterator[Call]:
        """The examples, and then calls with free sizes of 1, since torch traces that size apart from all others."""
        yield from (Call(each, is_given=True) for each in self._given)
        largest = {name: max(*values, 2) for values, name in self._free.items()}
        source = next((each for each in self._given if all(tensor.numel() for tensor in each)), None)
        if not largest or source is None:
            return
        counts = range(len(largest) + 1) if len(largest) <= _MOST_COMBINED else (0, 1, len(largest))
        for ones in (each for count in counts for each in itertools.combinations(largest, count)):
            sizes = largest | dict.fromkeys(ones, 1)
            yield Call([_resized(*each, sizes) for each in zip(source, self.ports, strict=True)], is_given=False)


def _parameter_names(fn: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters.values())
    except (TypeError, ValueError):  # as for a built-in function
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[at] if at < len(names) else f"args[{at}]" for at in range(count)]


def _flattened(names: list[str], args: tuple[Any, ...]) -> tuple[list[tuple[str, Structure]], dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}

    def leaf(value: Any, name: str) -> Structure:
        if type(value) in structures.CONSTANTS:
            return ["constant", value]
        tensors[name] = _tensor_of(value, name)
        return ["tensor", len(tensors) - 1]

    return [(name, structures.structure_of(arg, name, leaf)) for name, arg in zip(names, args, strict=True)], tensors


def _tensor_of(value: Any, name: str) -> torch.Tensor:
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        value = torch.from_numpy(numpy.array(value, order="C"))
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        raise ExportError(
            f"Expected {name} to be a tensor, an array, a number, a string, None, or a tuple, list or dict of those; "
            f"got a {type(value).__name__}. Export a function that makes it from tensors."
        )
    is_dense = value.is_cpu and value.layout is torch.strided and not value.is_nested
    if not is_dense or value.dtype not in DTYPES or value.dim() > MOST_DIMENSIONS:
        raise ExportError(
            f"Expected {name} to be a dense CPU tensor of real numbers, with up to {MOST_DIMENSIONS} dimensions; "
            f"got {value.dtype} on {value.device}, with {value.dim()} dimensions and the layout {value.layout}."
        )
    return torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())


def _resized(tensor: torch.Tensor, port: Port, sizes: dict[str, int]) -> torch.Tensor:
    """Its elements are cut off or repeated, so that they stay valid, as token ids must."""
    for dim, size in enumerate(port.sizes):
        if isinstance(size, str):
            tensor = tensor.index_select(dim, torch.arange(sizes[size], device="cpu") % tensor.size(dim))
    return _tensor_of(tensor, port.name)
