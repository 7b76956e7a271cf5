"""Records a call on tensors that wrap others as a call on their parts.

The recorded function is `on_wrappers`. It builds the wrappers anew around the parts that it is given, and lets their
own code run. So a trace has only plain tensors, and reads each part where it lies.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from fastexec.compat.torch_state import without_function_modes
from fastexec.compat.torch_tensors import DisableTorchFunction, FakeTensor
from fastexec.compat.wrapper_tensors import Blueprint, is_wrapper, overrides_are_on, unwrapping
from fastexec.errors import Pervasive, Untraceable
from fastexec.graph.calls import facts_of, leaves, map_leaves, name_of
from fastexec.graph.recorder import Recorder, applier, map_result

_REMEDY = "use plain tensors there"
_ANSWERS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout)


@dataclass(eq=False)
class Parts:
    """Stands for a wrapper while a trace is recorded."""

    blueprint: Blueprint
    tensors: Sequence[torch.Tensor]
    #: The wrapper itself. If a recorded call has made it, its parts are fakes.
    wrapper: torch.Tensor

    @staticmethod
    def of(wrapper: torch.Tensor, is_whole: bool = False) -> "Parts":
        blueprint = Blueprint(wrapper, is_whole)
        return Parts(blueprint, blueprint.parts_of(wrapper), wrapper)


class Watch(Protocol):
    """Is told when the wrappers' own code runs."""

    def running(self) -> contextlib.AbstractContextManager[None]: ...
    def paused(self) -> contextlib.AbstractContextManager[None]: ...


class _NoWatch:
    running = paused = staticmethod(contextlib.nullcontext)


class WrappedCall:
    """A call whose wrappers are given as blueprints. It returns the plain tensors that it has made, as a tuple."""

    def __init__(self, function: Any, watch: Watch | None) -> None:
        self._function, self._overrides = function, overrides_are_on()
        self._watch: Any = watch or _NoWatch
        self._places: list[int] | None = None  # of those tensors, among all in the function's result
        self._recorded: tuple[Any, list[torch.Tensor]] | None = None

    def __call__(self, parts: list[torch.Tensor], args: Any, kwargs: Any) -> tuple[torch.Tensor, ...]:
        if not any(type(each) is FakeTensor for each in parts):
            return self._run(parts, args, kwargs)
        with without_function_modes(), unwrapping(self._overrides, self._watch.paused), self._watch.running():
            return self._run(parts, args, kwargs)

    def _run(self, parts: list[torch.Tensor], args: Any, kwargs: Any) -> tuple[torch.Tensor, ...]:
        remaining, wrappers = iter(parts), []

        def rebuilt(each: Any) -> Any:
            if type(each) is not Blueprint:
                return each
            wrappers.append(each.around(remaining))
            return wrappers[-1]

        given = map_leaves(rebuilt, (args, kwargs))
        before = _attributes_in(wrappers) if self._places is None else []
        result = applier(self._function)(*given[0], **given[1])
        tensors = [part for each in leaves(result) for part in _plain_tensors_in(each)]
        if self._places is None:
            if before != _attributes_in(wrappers):
                raise Pervasive(f"{name_of(self._function)}() changes an attribute of a tensor subclass", _REMEDY)
            operands = set(map(id, leaves((parts, args, kwargs))))
            self._places = list({id(each): at for at, each in enumerate(tensors) if id(each) not in operands}.values())
            self._recorded = result, wrappers
        return tuple(tensors[at] for at in self._places)

    def take_recorded(self) -> tuple[Any, list[torch.Tensor]]:
        """What the function returned when it was recorded, and the wrappers that it was given."""
        assert self._recorded is not None
        recorded, self._recorded, self._watch = self._recorded, None, _NoWatch
        return recorded


def _attributes_in(values: Sequence[Any]) -> list[Any]:
    wrappers = filter(is_wrapper, values)
    return [(name, id(each), _attributes_in([each])) for wrapper in wrappers for name, each in vars(wrapper).items()]


def _plain_tensors_in(value: Any) -> Sequence[torch.Tensor]:
    if is_wrapper(value):
        return Parts.of(value).tensors
    return [value] if isinstance(value, torch.Tensor) else []


def on_wrappers(call: WrappedCall, parts: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
    return call(parts, args, kwargs)


def record(recorder: Recorder, function: Any, args: Any, kwargs: Any, watch: Watch | None = None) -> Any:
    """Each wrapper is a `Parts`, among the arguments and in the result."""
    call = WrappedCall(function, watch)
    with DisableTorchFunction():
        return _record(recorder, call, name_of(function), args, kwargs)


def _record(recorder: Recorder, call: WrappedCall, name: str, args: Any, kwargs: Any) -> Any:
    wrapped = [each for each in leaves((args, kwargs)) if type(each) is Parts]
    parts = [tensor for each in wrapped for tensor in each.tensors]
    given = map_leaves(lambda each: each.blueprint if type(each) is Parts else each, (args, kwargs))
    operands = [recorder.stand_in(each) for each in leaves((parts, given)) if isinstance(each, torch.Tensor)]
    start = len(recorder.body)
    made = recorder.call(on_wrappers, (call, parts, *given), {})
    result, rebuilt = call.take_recorded()

    facts = [facts_of(bsym) for bsym in recorder.body[start:]]
    if any(each.writes for each in facts):  # the wrapper's own version would not advance
        raise Untraceable(f"{name}() writes to a tensor, and takes a subclass", _REMEDY)
    if any(type(each) is not FakeTensor for each in made):
        raise Untraceable(f"{name}() returns a tensor subclass that cannot be taken apart", _REMEDY)
    buffers = set(map(recorder.memory.buffer_of, operands))
    if len({recorder.memory.buffer_of(each) in buffers for each in made}) > 1:
        raise Untraceable(f"{name}() returns views along with new tensors, and takes a subclass", _REMEDY)
    if not made and not any(each.random or each.opaque or each.may_fail for each in facts):
        del recorder.body[start:]  # it was a question, such as for the shape
    originals = {id(new): old for new, old in zip(rebuilt, wrapped, strict=True)}

    def as_seen(each: Any) -> Any:
        if id(each) in originals:
            return originals[id(each)]
        if is_wrapper(each) and (new := Parts.of(each)).blueprint.has_fixed_sizes:
            return new
        if type(each) is FakeTensor or all(type(item) in _ANSWERS for item in leaves(each)):
            return recorder.original(each)
        raise Untraceable(f"{name}() of a tensor subclass returns a {type(each).__name__} that may vary", _REMEDY)

    return map_result(as_seen, result)
