"""The table of kernels: for each ATen operator, its rule, the dtypes that it takes, and whether it is exact.

Every kernel is built for each instruction set. A rule takes a call only if eager would accept it, since fake tensors
miss some errors; any other call stays with the dispatcher, which raises eager's.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

FLOATS = frozenset((torch.float32, torch.float64))
HALVES = frozenset((torch.bfloat16, torch.float16))
INTEGERS = frozenset((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8))
#: What the library can hold. Their order is that of `DType` in kernel.h.
DTYPES = (
    *(torch.bool, torch.int64, torch.float32, torch.float64, torch.bfloat16, torch.float16),
    *(torch.int32, torch.int16, torch.int8, torch.uint8),
)
MOST_DIMENSIONS = 8


class Rule(NamedTuple):
    #: Called as `lower(emit, *args)` with an `Emitter`. It may raise `Declined`, which discards what it emitted.
    lower: Callable[..., None]
    dtypes: Collection[torch.dtype]  # that every tensor of the call must be among
    #: Whether it gives eager's very bits. One that does so only for some calls declines the others if `emit.exact`.
    exact: bool


class Declined(Exception):
    """A rule leaves a call to the next rule, or to the dispatcher."""


#: By overload, as in "add.Tensor" or "relu". The first rule that takes a call has it.
RULES: dict[str, list[Rule]] = {}


def rule(names: str, *, dtypes: Collection[torch.dtype], exact: bool = False) -> Callable[..., Callable[..., None]]:
    """Enter the decorated function for each overload in `names`, which spaces separate."""

    def enter(lower: Callable[..., None]) -> Callable[..., None]:
        for name in names.split():
            RULES.setdefault(name, []).append(Rule(lower, dtypes, exact))
        return lower

    return enter


def require(condition: object) -> None:
    if not condition:
        raise Declined
