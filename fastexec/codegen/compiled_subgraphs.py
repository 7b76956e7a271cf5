"""The operator by which a program calls torch.compile. subgraphs.py chooses what it is to compute.

Its last argument describes the work, so a program stays plain data that another process can load. That is JSON of:

device   of all tensors
inputs   [sizes, strides, dtype] of each. They are the first tensors
steps    [an overload of ATen, all its arguments, how many tensors it makes]. Those are the next tensors
outputs  tensors
"""

import functools
import json
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch

from fastexec.codegen import inductor
from fastexec.compat import torch_ops
from fastexec.errors import SlowPathWarning
from fastexec.graph.values import Buffer, Value
from fastexec.source import Namespace, define, source_of, tuple_of
from fastexec.state import no_autocast

Step = tuple[str, list[Any], int]


def _constant(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    return torch.device(given["device"]) if "device" in given else vars(torch)[given["torch"]]


def _function_of(inputs: int, steps: Sequence[Step], outputs: Sequence[int]) -> FunctionType:
    names = Namespace(reserved=("region",))
    tensors = [names.fresh("x") for _ in range(inputs)]
    lines = [f"def region({', '.join(tensors)}):"]

    def expression(given: Any) -> str:
        if isinstance(given, list):
            return f"[{', '.join(map(expression, given))}]"
        is_tensor = isinstance(given, dict) and "tensor" in given
        return tensors[given["tensor"]] if is_tensor else names.constant(_constant(given))

    for name, arguments, count in steps:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        pairs = zip(torch_ops.schema_of(op).arguments, map(expression, arguments), strict=True)
        passed = ", ".join(f"{each.name}={text}" if each.kwarg_only else text for each, text in pairs)
        made = [names.fresh("t") for _ in range(count)]
        lines.append(f"{', '.join(made)} = {names.bind(op, f'aten_{packet}')}({passed})")
        tensors += made
    lines.append(f"return {tuple_of(tensors[at] for at in outputs)}")
    return define("region", "\n    ".join(lines) + "\n", names.bindings)


class CompiledSubgraph:
    """Runs one subgraph. It is compiled when it is first needed, and runs uncompiled once that has failed."""

    def __init__(self, text: str) -> None:
        device, inputs, steps, outputs = json.loads(text)
        memory = Buffer(0, torch.device(device))
        self._layouts = [
            Value(memory, _constant(dtype), tuple(sizes), tuple(strides)) for sizes, strides, dtype in inputs
        ]
        self._function = _function_of(len(inputs), steps, outputs)
        self._has_failed = False

    @property
    def source(self) -> str:
        return source_of(self._function)

    def compile(self) -> None:
        """Raises CompileError."""
        with torch.no_grad():
            self._compiled  # noqa: B018

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return inductor.compiled(self._function, self._layouts, self._with_layouts_as_recorded)

    def _with_layouts_as_recorded(self, reason: str, tensors: tuple[torch.Tensor, ...]) -> Any:
        """A program hands on an operator's result as it comes, and its strides may not be the predicted ones."""
        pairs = zip(tensors, self._layouts, strict=True)
        return self._compiled(*[_laid_out(tensor, layout) for tensor, layout in pairs])

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.no_grad():
            if self._has_failed:
                return list(no_autocast(self._function)(*tensors))
            try:
                return list(self._compiled(*tensors))
            except Exception as error:  # Dynamo, Inductor and the compiler each have their own
                results = list(no_autocast(self._function)(*tensors))  # which raises if the fault is not theirs
                self._has_failed = True
                cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}"
                message = f"fastexec takes a slow path: a part of a program runs uncompiled, after {cause}"
                warnings.warn(message, SlowPathWarning, stacklevel=2)
                return results


def _laid_out(tensor: torch.Tensor, layout: Value) -> torch.Tensor:
    if (tensor.stride(), tensor.device) == (layout.strides, layout.device):
        return tensor
    copy = layout.empty()
    distinct = tuple(slice(None if stride else 1) for stride in layout.strides)
    copy[distinct] = tensor[distinct]
    return copy


@functools.lru_cache(maxsize=256)
def subgraph_of(text: str) -> CompiledSubgraph:
    return CompiledSubgraph(text)


_library = torch.library.Library("fastexec", "FRAGMENT")
_library.define("subgraph(Tensor[] inputs, str text) -> Tensor[]")
_library.impl("subgraph", lambda inputs, text: subgraph_of(text)(inputs), "CompositeImplicitAutograd")
OPERATOR = torch.ops.fastexec.subgraph.default
