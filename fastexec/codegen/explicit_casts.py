"""Writes out the casts that autocast makes, so that a function gives the same results with autocast off.

A trace has the torch calls that the user made, and autocast casts below those. So the calls run once more on fake
tensors, and each operator that reaches the dispatcher becomes a line of the new function.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.compat import torch_tensors
from fastexec.graph.calls import leaves, name_of
from fastexec.graph.values import Value
from fastexec.source import Namespace, define, tuple_of
from fastexec.state import Modes, entered

aten = torch.ops.aten


class _OperatorWriter(torch_tensors.TorchDispatchMode):
    """Writes a line of Python for each ATen operator that makes a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.names = Namespace(reserved=("region",))
        self.lines: list[str] = []
        self._variables: dict[int, tuple[str, torch.Tensor]] = {}  # with the tensor, whose id must not be reused

    def target(self, result: Any) -> str:
        """Gives a variable to each new tensor in `result`, and returns what stands left of the equals sign."""
        if isinstance(result, (tuple, list)):
            return tuple_of(map(self.target, result))
        if not isinstance(result, torch.Tensor):
            return "_"
        return self._variables.setdefault(id(result), (self.names.fresh("t"), result))[0]

    def expression(self, value: Any) -> str:
        if isinstance(value, tuple):
            return tuple_of(map(self.expression, value))
        if isinstance(value, list):
            return f"[{', '.join(map(self.expression, value))}]"
        if isinstance(value, torch_tensors.FakeTensor):
            return self._variables[id(value)][0]
        return self.names.constant(value, str(value) if isinstance(value, torch.dtype) else "constant")

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if any(isinstance(each, torch.Tensor) for each in leaves(result)):
            # `torch.tensor` hands its new tensor to lift_fresh. Here that is a constant, which no result may share.
            written = aten.clone.default if op is aten.lift_fresh.default else op
            arguments = [*map(self.expression, args)]
            arguments += [f"{name}={self.expression(each)}" for name, each in kwargs.items()]
            call = f"{self.names.bind(written, f'aten_{name_of(written)}')}({', '.join(arguments)})"
            self.lines.append(f"{self.target(result)} = {call}")
        return result


def with_explicit_casts(function: Callable[..., Any], inputs: Sequence[Value], modes: Modes) -> types.FunctionType:
    """A function of ATen's operators that does with autocast off what `function` does when called in `modes`.

    `function` takes tensors with the layouts `inputs`, and writes to none of them.
    """
    writer = _OperatorWriter()
    # In inference mode, a composite operator would arrive whole, and hide the casts inside it.
    with torch.inference_mode(False), torch_tensors.new_fake_mode(), entered(modes):
        fakes = [each.empty() for each in inputs]
        parameters = ", ".join(map(writer.target, fakes))
        with writer:
            result = function(*fakes)
    body = "".join(f"    {line}\n" for line in (*writer.lines, f"return {writer.expression(result)}"))
    return define("region", f"def region({parameters}):\n{body}", writer.names.bindings)
