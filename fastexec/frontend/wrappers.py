"""Records a call on tensors that wrap others as a call on their parts."""

import contextlib
from typing import Any

import torch

from fastexec.compat.torch_tensors import FakeTensor
from fastexec.compat.wrapper_tensors import Blueprint, unwrapping
from fastexec.errors import Untraceable
from fastexec.graph.calls import facts_of, leaves, map_leaves, name_of
from fastexec.graph.recorder import Recorder

_REMEDY = "use plain tensors there"


class Parts:
    """Stands in for a wrapper among the inputs. What it wraps are inputs of the trace."""

    def __init__(self, recorder: Recorder, wrapper: torch.Tensor, hint: str) -> None:
        self.blueprint = Blueprint(wrapper)
        self.tensors = [recorder.add_input(getattr(wrapper, name), f"{hint}_{name}") for name in self.blueprint.names]


class _Hole:
    """Where a wrapper goes among the arguments of a call."""

    def __init__(self, blueprint: Blueprint, start: int) -> None:
        self.blueprint, self.parts = blueprint, slice(start, start + len(blueprint.names))


def on_wrappers(function: Any, parts: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
    def filled(each: Any) -> Any:
        return each.blueprint.around(parts[each.parts]) if type(each) is _Hole else each

    is_recording = any(type(each) is FakeTensor for each in parts)
    overrides = any(type(each) is _Hole and each.blueprint.overrides for each in leaves((args, kwargs)))
    with unwrapping(overrides) if is_recording else contextlib.nullcontext():
        result = function(*map_leaves(filled, args), **map_leaves(filled, kwargs))
    if is_recording and any(isinstance(each, torch.Tensor) and type(each) is not FakeTensor for each in leaves(result)):
        raise Untraceable(f"{name_of(function)}() returns a tensor subclass", _REMEDY)
    return result


def record(recorder: Recorder, function: Any, args: Any, kwargs: Any) -> Any:
    parts: list[Any] = []

    def hole(each: Any) -> Any:
        if type(each) is not Parts:
            return each
        parts.extend(each.tensors)
        return _Hole(each.blueprint, len(parts) - len(each.tensors))

    holed, start = map_leaves(hole, (args, kwargs)), len(recorder.body)
    result = recorder.call(on_wrappers, (function, parts, *holed), {})
    if any(facts_of(bsym).writes for bsym in recorder.body[start:]):  # the wrapper's own version would not advance
        raise Untraceable(f"{name_of(function)}() writes to a tensor, and takes a subclass", _REMEDY)
    return result
