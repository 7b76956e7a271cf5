"""The C++ statement for a convolution."""

from collections.abc import Sequence

from fastexec.compiler.layout import Operand


def convolution(
    out: Operand,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str | None = None,
    threads: int,
) -> str | None:
    """A convolution that is not transposed, or None to keep the library."""
    return None
