"""Running ATen itself while a program is being made."""

import contextlib
from collections.abc import Iterator

from fastexec.compat.probe import TRACING
from fastexec.compat.torch_tensors import DisableTorchFunction

_disable_current_modes = TRACING("torch.utils._python_dispatch:_disable_current_modes")


@contextlib.contextmanager
def plain_eager() -> Iterator[None]:
    """Hide the calls in this block from fake tensors and from the caller's modes."""
    with _disable_current_modes(), DisableTorchFunction():
        yield
