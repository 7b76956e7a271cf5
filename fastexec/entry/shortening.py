"""Spares a call the Python frame of its trace, where that trace is one compiled region and views of tensors.

The entry then calls the region itself, and the views become actions of its epilogue.
"""

import dataclasses
import functools
import operator
import types
from collections.abc import Sequence
from typing import Any

from fastexec.artifact.schema import Artifact, Computation, fix_layouts
from fastexec.codegen.packed import Program
from fastexec.compat import thunder_core as core
from fastexec.graph.calls import TorchCall, facts_of, leaves, tensors_in
from fastexec.guards.epilogue import Action, Epilogue, Operand, Output, build_dict, build_list, build_tuple
from fastexec.guards.sources import Fixed
from fastexec.state import Modes
from fastexec.thunder.build import Built
from fastexec.thunder.fusion import region_of


def with_profiler(whole: Artifact, built: Built) -> Artifact:
    """The artifact that serves under torch.profiler."""
    computation = dataclasses.replace(whole.computation, function=lambda *inputs: built.profiled(*inputs))
    return dataclasses.replace(whole, computation=computation)


def shortened(whole: Artifact, built: Built) -> Artifact:
    """`whole` has `built.function` for its computation. Call this in the modes that it is for."""
    body = core.body_of(built.fused) if built.fused else []
    regions = [region for region in map(region_of, body) if region is not None]
    if not regions or len(regions) < len(body) or not regions[0].is_compiled:
        return whole
    first, views = regions[0], [call for region in regions[1:] for call in region.calls]
    if any(each.is_compiled for each in regions[1:]) or not all(map(_is_plain_view, views)):
        return whole
    assert built.fused is not None
    sources = dict(zip((each.name for each in built.fused.args), whole.computation.inputs, strict=True))
    inputs = [sources[each.name] for each in body[0].args]
    writer = _ViewWriter(sources | {each.name: Output(at) for at, each in enumerate(leaves(first.trace.output))})
    for view in views:
        writer.add(view)
    outputs = [built.fused.output] if whole.computation.returns_one else built.fused.output
    computation = Computation(
        first.unchecked if fix_layouts(whole.guards, inputs) else first.function,
        inputs,
        returns_one=isinstance(first.trace.output, core.Proxy),
        program=first.program if isinstance(first.program, Program) else None,
    )
    return dataclasses.replace(whole, computation=computation, epilogue=writer.before(whole.epilogue, outputs))


def _is_plain_view(call: core.BoundSymbol) -> bool:
    """Whether it cannot fail, and needs no other modes than the caller's. Without a gradient, grad mode is moot."""
    facts, ambient = facts_of(call), Modes.current()
    if not (isinstance(call.sym, TorchCall) and facts.is_view and facts.modes) or facts.must_run:
        return False
    needs_grad = any(each.requires_grad for each in tensors_in((*call.flat_proxy_args, *call.flat_proxy_outs)))
    has_modes = (facts.modes if needs_grad else facts.modes._replace(grad=ambient.grad)) == ambient
    has_constant_keywords = not any(isinstance(each, core.Proxy) for each in leaves(call.kwargs))
    return has_modes and has_constant_keywords and all(isinstance(each, core.Proxy) for each in leaves(call.output))


class _ViewWriter:
    """Writes views as actions. `operands` has what stands for each proxy, by its name."""

    def __init__(self, operands: dict[str, Any]) -> None:
        self._operands, self._actions = operands, list[Action]()

    def add(self, view: core.BoundSymbol) -> None:
        function = view.sym.function
        if isinstance(function, types.GetSetDescriptorType):
            made = self._act(getattr, self._operand(view.args[0]), Fixed(function.__name__))
        else:
            function = functools.partial(function, **view.kwargs) if view.kwargs else function
            made = self._act(function, *map(self._operand, view.args))
        self._assign(view.output, made)

    def before(self, epilogue: Epilogue, outputs: Sequence[Any]) -> Epilogue:
        """These actions and then those of `epilogue`, whose Outputs are places in `outputs`."""
        replaced: dict[Any, Operand] = {Output(at): self._operand(each) for at, each in enumerate(outputs)}
        for action in epilogue.actions:
            replaced[action] = self._act(action.function, *(replaced.get(each, each) for each in action.operands))
        return Epilogue(tuple(self._actions), replaced.get(epilogue.result, epilogue.result))

    def _act(self, function: Any, *operands: Operand) -> Action:
        self._actions.append(Action(function, operands))
        return self._actions[-1]

    def _assign(self, output: Any, made: Action) -> None:
        if isinstance(output, core.Proxy):
            self._operands[output.name] = made
            return
        for at, each in enumerate(output):
            self._assign(each, self._act(operator.getitem, made, Fixed(at)))

    def _operand(self, value: Any) -> Operand:
        if isinstance(value, core.Proxy):
            return self._operands[value.name]
        if isinstance(value, list):
            return self._act(build_list, *map(self._operand, value))
        if isinstance(value, dict):
            return self._act(build_dict, *(self._operand(each) for pair in value.items() for each in pair))
        if isinstance(value, slice):
            return self._built_of(slice, (value.start, value.stop, value.step))
        if isinstance(value, tuple):
            return self._built_of(build_tuple, value)
        return Fixed(core.to_torch_value(value))

    def _built_of(self, build: Any, parts: Sequence[Any]) -> Operand:
        """An immutable value is made in each call only if one of its parts is."""
        operands = list(map(self._operand, parts))
        constants = [each.value for each in operands if isinstance(each, Fixed)]
        return Fixed(build(*constants)) if len(constants) == len(operands) else self._act(build, *operands)
