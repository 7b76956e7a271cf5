"""The functions that a source may call to compute with NumPy, or to make a tensor of outside values."""

from typing import Any

import numpy
import torch

from fastexec.graph.scalars import NUMBER_TYPES


def _named(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split()]


_SIGNS = "add sub mul truediv floordiv mod pow matmul and or xor"
_DUNDERS = f"{_SIGNS} r{_SIGNS.replace(' ', ' r')} lt le eq ne gt ge neg pos abs invert"
#: The shapes of their results follow from the shapes of their arguments.
ON_ANY_DATA = [
    *_named(numpy, "array asarray ascontiguousarray clip dot outer hstack vstack isclose allclose array_equal"),
    *_named(numpy, "float16 float32 float64 int8 uint8 int16 int32 int64 bool_ nan_to_num"),
    *_named(numpy.ndarray, "clip dot " + " ".join(f"__{name}__" for name in _DUNDERS.split())),
]
#: The same holds for their first argument.
_REDUCTIONS = "sum prod mean std var min max argmin argmax all any cumsum round reshape ravel squeeze transpose copy"
ON_FIRST = [
    *_named(numpy, f"{_REDUCTIONS} concatenate stack expand_dims moveaxis swapaxes flip roll tile diag diff sort"),
    *_named(numpy, "zeros_like ones_like full_like atleast_1d atleast_2d shape ndim size"),
    *_named(numpy.linalg, "norm inv"),
    *_named(numpy.ndarray, f"{_REDUCTIONS} astype flatten swapaxes item __getitem__ __len__"),
    *_named(numpy.ndarray, "__float__ __int__ __bool__ __index__"),
]
#: The shapes of their results may follow from the values of their arguments.
ON_KNOWN_DATA = _named(numpy, "zeros ones full eye arange linspace where append interp polyval cross")
PURE_FUNCTIONS = (*ON_ANY_DATA, *ON_FIRST, *ON_KNOWN_DATA)
PLAIN_NUMBERS = frozenset((*NUMBER_TYPES, bool))


def numbers_in(items: list[Any]) -> list[Any]:
    """`items`, if they are just numbers and lists of numbers, so that converting them runs no other code."""
    if not PLAIN_NUMBERS.issuperset(map(type, items)):
        for item in items:
            if type(item) is not list:
                raise TypeError("expected numbers")
            numbers_in(item)
    return items


def tensor_of(items: list[Any], **options: Any) -> torch.Tensor:
    try:
        return torch.tensor(numbers_in(items), **options)
    except RuntimeError as error:  # a source that cannot be had is a miss, and the next trace reports the error
        raise ValueError(*error.args) from error


def with_keywords(function: Any, names: tuple[str, ...], args: tuple[Any, ...], *values: Any) -> Any:
    return function(*args, **dict(zip(names, values, strict=True)))
