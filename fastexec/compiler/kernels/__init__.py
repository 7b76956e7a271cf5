"""C++ kernels for the matmuls, attention and convolutions on which a library call is mostly overhead.

Each function returns one C++ statement, to be compiled after ``prelude()``, or None where the library should stay.
An output must not overlap an input. ``force=True`` skips the rule, for tests and for measuring it: any supported
call then gets a kernel, on all of ``threads``.
"""

import functools
from importlib import resources

from fastexec.compiler.kernels.convolutions import convolution
from fastexec.compiler.kernels.statements import attention, matmul
from fastexec.compiler.kernels.views import ACTIVATIONS

__all__ = ["ACTIVATIONS", "attention", "convolution", "matmul", "prelude"]

# Each header builds on those before it.
_HEADERS = ("vector.h", "shuffle.h", "activation.h", "tiles.h", "product.h", "matmul.h", "attention.h", "convolution.h")


@functools.cache
def prelude() -> str:
    """The text of the headers, to follow Inductor's ``cpp_prefix.h``."""
    return "\n".join(resources.files(__name__).joinpath(name).read_text() for name in _HEADERS)
