"""What the autograd nodes of a Repeat, in runtime/tape_nodes.h, need to know of a linked stage."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.codegen.packed import Program
from fastexec.codegen.program import program_of
from fastexec.compat import thunder_core as core
from fastexec.entry.repeat.code import Unfit
from fastexec.errors import CompileError
from fastexec.graph.calls import facts_of, known_layout, layout_of, nodes_of
from fastexec.graph.measures import depends_on_data
from fastexec.passes.accumulation import adding_to
from fastexec.thunder.link import Passes
from fastexec.thunder.nodes import Node
from fastexec.thunder.regions import Region, graph_of

logger = logging.getLogger("fastexec")

#: How a node keeps a value, in the order of `Derivative::Form`.
_FORMS = ("", ".detach()", ".data")
_MOST_OUTPUTS = 64
#: A record of runtime/tape_nodes.h: its Derivative, its kept values, which of these have been overwritten since, the
#: numbers of its sources, and that of its first output.
_Record = tuple["Derivative", list[Any], list[bool], list[int], int]


def has_grad_dtype(dtype: torch.dtype, tensor: torch.Tensor) -> bool:
    return not tensor.is_leaf or tensor.grad_dtype is dtype


class Linked:
    """A stage whose forward pass is the program of `region`. Raises Unfit unless its backward pass can be one too."""

    def __init__(self, passes: Passes, region: Region, function: Callable[..., Sequence[Any]]) -> None:
        self.passes, self.region, self._function = passes, region, function
        outputs = region.trace.output if isinstance(region.trace.output, (tuple, list)) else [region.trace.output]
        #: The names of the program's inputs and outputs.
        self.operands = [each.name for each in (*region.trace.args, *outputs)]
        layouts = list(map(known_layout, (*region.trace.args, *outputs)))
        if passes.is_exact:
            raise Unfit("only single trips add up a gradient in eager's order")
        if not all(each and each.is_static and not each.dtype.is_complex for each in layouts):
            raise Unfit("it has gradients for sizes that vary, or complex ones")
        if not {each.name for each in (*passes.forward.args, *passes.forward.output)} <= set(self.operands):
            raise Unfit("its forward program does not see all of its stage's tensors")
        self.derivatives = tuple(Derivative(self, node) for node in passes.nodes)

    def by_python(self, *inputs: Any) -> list[Any]:
        """The program's outputs with ordinary nodes, and None for those that are only saved."""
        values, forward = dict(zip(self.operands, inputs, strict=False)), self.passes.forward
        results = self._function(*(values[each.name] for each in forward.args))
        values |= dict(zip((each.name for each in forward.output), results, strict=False))
        return [values.get(name) for name in self.operands[len(inputs) :]]


class Derivative:
    """One node of a linked stage. The lists that C++ reads have positions among the operands of the forward program."""

    def __init__(self, link: Linked, node: Node) -> None:
        forward, outline = link.passes.forward, node.outline()
        self._node, self._options = node, link.region.build_options
        self._values = [*forward.args, *forward.output]
        self._input_count = len(forward.args)
        names = [each.name for each in self._values]
        #: The same three lists as positions among the values that the node's `attach` takes.
        self._sources = outline.sources
        self._outputs = [self._input_count + at for at in outline.outputs]
        self._kept = [names.index(proxy.name) for proxy, _ in outline.kept]
        self.sources = [link.operands.index(names[at]) for at in self._sources]
        self.outputs = [link.operands.index(names[at]) for at in self._outputs]
        self.kept = [(link.operands.index(proxy.name), _FORMS.index(form)) for proxy, form in outline.kept]
        self.checked = outline.checked
        self._programs: list[Program] = []
        if len(self.outputs) > _MOST_OUTPUTS or not _fits_a_program(node.plain_pass([True] * len(self.outputs))):
            raise Unfit("its backward pass is not one program")

    def backward(self, present: int) -> tuple[Any, list[int]] | None:
        """The `Backward` of tape_nodes.h, for the outputs that the bits of `present` name. None if there is none."""
        try:
            trace = self._node.plain_pass([bool(present >> at & 1) for at in range(len(self.outputs))])
            if trace is None or not _fits_a_program(trace):
                return None
            touched = [at for at, each in enumerate(trace.output) if each is not None]
            found = tuple(trace.output[at] for at in touched)
            graph = graph_of(core.assemble(trace, "backward", trace.args, core.body_of(trace), found, "fastexec"))
            self._programs.append(program_of(adding_to(graph), **self._options))
        except (CompileError, RuntimeError):  # the ordinary nodes serve the pass, or raise the error again
            logger.debug("a backward pass of a loop is no program", exc_info=True)
            return None
        return self._programs[-1].loaded, touched

    @staticmethod
    def by_autograd(
        records: list[_Record],
        given: list[tuple[int, torch.Tensor]],
        wanted: list[bool],
        join: Callable[[torch.Tensor, int], None],
    ) -> list[torch.Tensor | None]:
        """The gradient for each edge of a node, by way of an ordinary node for each of its records.

        `given` has the gradients of some values. `join` makes a tensor's gradient go along an edge.
        """
        tensors = _with_ordinary_nodes(records, join)
        edges = [edge for edge, is_wanted in enumerate(wanted) if is_wanted and ~edge in tensors]
        outputs, grads = [tensors[number] for number, _ in given], [grad for _, grad in given]
        inputs = [tensors[~edge] for edge in edges]
        found: Sequence[torch.Tensor] = ()
        if inputs:
            found = torch.autograd.grad(outputs, inputs, grads, create_graph=torch.is_grad_enabled(), allow_unused=True)
        return list(map(dict(zip(edges, found, strict=True)).get, range(len(wanted))))


def _fits_a_program(trace: core.TraceCtx | None) -> bool:
    calls = list(map(nodes_of, core.body_of(trace))) if trace else [None]
    has_custom_op = trace is not None and any(facts_of(call).custom_op for call in core.body_of(trace))
    return not has_custom_op and all(nodes is not None and not depends_on_data(nodes) for nodes in calls)


def _without_history(kept: Any, proxy: core.Proxy, has_own_version: bool) -> Any:
    """A bytearray is the memory of a tensor that only the backward pass reads."""
    if isinstance(kept, torch.Tensor):
        return kept.data if has_own_version else kept.detach()
    if type(kept) is not bytearray:
        return kept
    layout = layout_of(proxy)
    if not kept:
        return layout.empty()
    return torch.frombuffer(kept, dtype=layout.dtype).clone().as_strided(layout.sizes, layout.strides, layout.offset)


def _with_ordinary_nodes(records: list[_Record], join: Callable[[torch.Tensor, int], None]) -> dict[int, torch.Tensor]:
    """A tensor for each value and each edge, by its number. One that no record has kept only carries history."""
    contents: dict[int, torch.Tensor] = {}
    spoilt: list[torch.Tensor] = []
    values_of_records = []
    for derivative, kept, overwritten, sources, first in records:
        values: list[Any] = [None] * len(derivative._values)
        for at, value, is_overwritten in reversed(list(zip(derivative._kept, kept, overwritten, strict=True))):
            values[at] = _without_history(value, derivative._values[at], is_overwritten)
            spoilt += [values[at]] if is_overwritten else []
        numbers = dict(zip(derivative._sources, sources, strict=True))
        numbers |= {at: number for number, at in enumerate(derivative._outputs, start=first)}
        contents |= {number: values[at] for at, number in numbers.items() if values[at] is not None}
        values_of_records.append((derivative, values, numbers))
    tensors: dict[int, torch.Tensor] = {}
    for derivative, values, numbers in values_of_records:
        for at, number in numbers.items():
            if number not in tensors:
                content = contents[number] if number in contents else layout_of(derivative._values[at]).empty()
                tensors[number] = content.detach()
                if number < 0:
                    join(tensors[number], ~number)
            values[at] = tensors[number]
        with torch.enable_grad():
            derivative._node.attach(values, values[: derivative._input_count])
    # The nodes have saved them at their present versions, and must find that those have changed.
    torch.autograd.graph.increment_version(spoilt)
    return tensors
