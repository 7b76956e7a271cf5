"""The keys under which the artifacts of a jitted function are stored."""

import functools
import sys
import types
from typing import Any

import numpy
import torch

from fastexec.artifact.fingerprints import Fingerprints
from fastexec.cache import keys
from fastexec.options import Options, Policy
from fastexec.runtime import library
from fastexec.state import Modes

#: A trace has run built-in functions of these, and relies on their answers.
PYTHON = sys.hexversion, numpy.__version__


class FunctionKeys:
    """Gives the key for a call of one function. Any two calls may share a key, since the guards tell them apart."""

    def __init__(self, fn: Any, policy: Policy, options: Options) -> None:
        self._fn, self._policy, self._options = fn, policy, options

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        kinds = [*map(_kind_of, args), *((name, _kind_of(each)) for name, each in kwargs.items())]
        return key_of({"function": self._function, "arguments": kinds, "modes": [Modes.current()]}, self._policy)

    @functools.cached_property
    def _function(self) -> list[Any]:
        """Many models have one class, such as `nn.Sequential`, so their submodules count too."""
        owner = self._fn.__self__ if type(self._fn) is types.MethodType else self._fn
        members = torch.nn.Module.modules(owner) if isinstance(owner, torch.nn.Module) else ()
        return [Fingerprints().of(self._fn), self._options, *(type(each).__qualname__ for each in members)]


def _kind_of(value: Any) -> Any:
    if type(value) is torch.Tensor:
        return str(value.dtype), value.dim()
    return value if type(value) is bool else type(value).__qualname__


def key_of(components: dict[str, Any], policy: Policy) -> str:
    """It adds the versions and the instruction set."""
    components = {**components, "python": PYTHON}
    return keys.key_of(components, not policy.compiles, library.instruction_set()).digest
