"""The keys under which the artifacts of one of Dynamo's graphs are stored."""

import functools
import types
from typing import Any

import torch

from fastexec.artifact.keys import key_of
from fastexec.artifact.references import constant_as_data
from fastexec.compat import public_names, torch_state
from fastexec.errors import NotStorable
from fastexec.frontend.script import Script, Slot
from fastexec.guards.records import TensorFacts
from fastexec.options import Policy
from fastexec.state import Modes

_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)


class ScriptKeys:
    """Gives the key for a call of one graph. Our guards leave most to Dynamo's, so the key must tell all that apart."""

    def __init__(self, script: Script, policy: Policy) -> None:
        self._script, self._policy = script, policy
        #: The positions of the inputs whose sizes are symbols in the entry that is looked for.
        self.symbolic: list[int] = []

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        components = {
            "calls": self._calls,
            "tensors": [_metadata(each, at in self.symbolic) for at, each in enumerate(args)],
            "modes": (Modes.current(), torch_state.default_device()),
        }
        return key_of(components, self._policy)

    @functools.cached_property
    def _calls(self) -> list[Any]:
        calls = [(_name_of(function), _as_data(parts)) for function, *parts in self._script.calls]
        return [*calls, _as_data(self._script.output)]


def _as_data(value: Any) -> Any:
    if type(value) is Slot:
        return ["value", value.number]
    if isinstance(value, (tuple, list)):
        return ["tuple" if isinstance(value, tuple) else "list", *map(_as_data, value)]
    if isinstance(value, dict):
        return ["dict", *map(_as_data, value.items())]
    if type(value) is slice:
        return ["slice", *map(_as_data, (value.start, value.stop, value.step))]
    return ["ellipsis"] if value is Ellipsis else constant_as_data(value)


@functools.lru_cache(maxsize=1024)
def _name_of(function: Any) -> str:
    """Only torch's and Python's own functions do no more than their name says."""
    if name := public_names.name_of_operator(function):
        return name
    if isinstance(function, _DESCRIPTORS):
        return function.__qualname__
    module = getattr(function, "__module__", None) or ""
    if isinstance(function, types.FunctionType):
        module = function.__globals__["__name__"]  # which `functools.wraps` does not copy
    elif not isinstance(function, (types.BuiltinFunctionType, type)):
        raise NotStorable(f"it calls a {type(function).__name__}")
    if module.partition(".")[0] not in ("torch", "fastexec", "_operator", "math", "builtins"):
        raise NotStorable(f"it calls {function.__name__}(), which Dynamo has not looked into")
    return f"{module} {function.__qualname__} {function.__name__}"


def _metadata(value: Any, is_symbolic: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return type(value).__name__ if is_symbolic else _as_data(value)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided or value.is_nested:
        raise NotStorable(f"it takes a {type(value).__name__}")
    facts = TensorFacts.of(value)
    return facts.sizeless() if is_symbolic else facts, value.is_leaf
