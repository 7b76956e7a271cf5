"""Traces torch calls on tensor subclasses that can be flattened, such as torchao's quantized weights.

The parts of such a wrapper are inputs like any other tensor, which each call fetches from its attributes. So a part
that is replaced or written to is always seen. All else that the wrapper's code can read is guarded by `Surveyor`.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import torch_func, torch_state, torch_tensors
from fastexec.compat.wrapper_tensors import Blueprint, is_wrapper
from fastexec.errors import Pervasive
from fastexec.frontend import wrappers
from fastexec.frontend.python.reads import Reads
from fastexec.frontend.python.survey import Surveyor
from fastexec.graph.calls import map_leaves
from fastexec.graph.recorder import map_result
from fastexec.graph.scalars import concrete
from fastexec.guards import records
from fastexec.guards.sources import Call

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer


def overrides_functions(tracer: "Tracer", wrapper: torch.Tensor) -> bool:
    """What `has_torch_function` says of it, were there no trace."""
    tracer.class_attribute(type(wrapper), "__torch_function__")
    with torch_state.without_function_modes():
        return torch.overrides.has_torch_function_unary(wrapper)


def record(tracer: "Tracer", function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A wrapper that the call makes is an object of its class whose parts are fakes. It cannot outlive the trace."""
    recorder, reads = tracer.recorder, tracer.reads
    if recorder.scratch_depth or recorder.default_device or torch_func.is_transforming():
        place = "an autograd Function, a torch.func transform or a default device"
        raise Pervasive(f"a tensor subclass is used under {place}", "use plain tensors there")
    surveyor, blueprints = Surveyor(reads), []

    def taken_apart(each: Any) -> Any:
        if not is_wrapper(each):
            return concrete(each)
        surveyor.visit_wrapper(each)
        with surveyor.running():
            parts = wrappers.Parts.of(each, is_whole=True)
        _guard(reads, each, parts.blueprint)
        blueprints.append(parts.blueprint)
        return parts

    args, kwargs = map_leaves(taken_apart, (args, kwargs))
    result = wrappers.record(recorder, function, args, kwargs, surveyor)
    for blueprint in blueprints:
        blueprint.make_private(lambda value: _private(reads, value))
    return map_result(lambda each: each.wrapper if type(each) is wrappers.Parts else each, result)


def _guard(reads: Reads, wrapper: torch.Tensor, blueprint: Blueprint) -> None:
    """Its attributes are guarded already. What is left is what it has as a tensor."""
    attributes, name = vars(wrapper), type(wrapper).__name__
    if not attributes.keys() >= blueprint.inner.keys():
        raise Pervasive(f"a {name} does not keep its inner tensors as plain attributes", "pass a plain tensor")
    if any(isinstance(each, torch.Tensor) and key not in blueprint.inner for key, each in attributes.items()):
        raise Pervasive(f"a {name} holds a tensor that its __tensor_flatten__ leaves out", "list that tensor there")
    if (source := reads.source_of(wrapper)) is not None and source not in reads.guarded_wrappers:
        reads.guarded_wrappers.add(source)
        with torch_tensors.DisableTorchFunction():
            # The usual guard would ask for each fact through `__torch_function__`, which takes many microseconds.
            check, facts = torch_state.tensor_check([wrapper]), records.TensorFacts.of(wrapper)
        if check is None:
            reads.add(records.TensorIs(source, facts))
        else:
            label = f"'{source.label} is {facts.dtype} of shape {facts.shape}, with the same strides and flags'"
            reads.add(records.Is(Call(check, source, label=label), True))
    for key, inner in blueprint.inner.items():
        if inner is not None:
            _guard(reads, attributes[key], inner)


def _private(reads: Reads, value: Any) -> Any:
    """A copy for lean code to build wrappers from. The guards hold for the wrapper of each call, not for this one."""
    if type(value) in (list, tuple, set):
        return type(value)([_private(reads, each) for each in value])
    if type(value) is dict:
        return {key: _private(reads, each) for key, each in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
        twin = object.__new__(type(value))
        vars(twin).update(_private(reads, vars(value)))
        return twin
    reads.pin(value)
    return value
