"""Runs a traced forward pass as a program, and joins its results to autograd."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fastexec.codegen.lean import write_function
from fastexec.compat import thunder_core as core
from fastexec.compat import torch_tensors
from fastexec.errors import Untraceable
from fastexec.graph.calls import facts_of, layout_of
from fastexec.state import Modes
from fastexec.thunder.builder import Builder, Listing
from fastexec.thunder.derivatives import Lowering
from fastexec.thunder.groups import group_outputs, inexactness
from fastexec.thunder.nodes import Node
from fastexec.thunder.partition import names_in, without_dead_code
from fastexec.thunder.pass_recorder import Example
from fastexec.thunder.saving import Views
from fastexec.thunder.settings import Settings

_HAS_GRAD_DTYPE = "torch's autograd records each operation for the backward pass, because a leaf has a grad_dtype"


class Stage(NamedTuple):
    """A part of a trace that is to run without autograd's bookkeeping inside it."""

    trace: core.TraceCtx  # its outputs share no memory
    needs_grad: Sequence[bool]  # for each input
    #: The position of each output that is to have a history, with the inputs that any backward pass through it visits.
    wanted: Mapping[int, set[int]]
    ambient: Modes


class Passes(NamedTuple):
    """The parts of a link's function, for a Repeat that runs them itself. The function has this as its `passes`."""

    forward: core.TraceCtx  # in regions. It returns the stage's results, and then what is saved
    nodes: Sequence[Node]
    dtypes_of_sums: Sequence[tuple[int, torch.dtype]]  # the `grad_dtype` that some inputs must have, if they are leaves
    is_exact: bool


class Link:
    """`function` runs a stage, at the sizes that `conditions` admit. `unlinked` does so with autograd, at any sizes.

    `link_for` makes another link of the same stage.
    """

    def __init__(
        self,
        stage: Stage,
        example: Example,
        settings: Settings,
        listing: Listing,
        link_for: Callable[[Example], "Link"],
    ) -> None:
        trace, needs_grad, wanted, ambient = stage
        lowering = Lowering(trace, ambient, needs_grad, example)
        builder = Builder(lowering, settings)
        fakes = [each if at in wanted else None for at, each in enumerate(lowering.outputs)]
        groups = group_outputs(fakes, lowering.inputs, wanted)
        if not settings.executor.compiles and (name := inexactness(fakes, groups)):
            raise Untraceable(f"only autograd gives the very bits of {name}", "use compile=True")
        body, inputs, outputs = core.body_of(lowering.forward), lowering.forward.args, lowering.forward.output
        writes = [each for bsym in body for each in facts_of(bsym).writes]
        buffers, versioned = {buffer for buffer, _ in writes}, {buffer for buffer, bumps in writes if bumps}
        written = [at for at, each in enumerate(inputs) if layout_of(each).buffer in buffers]
        if any(needs_grad[at] and layout_of(inputs[at]).buffer in versioned for at in written):
            raise Untraceable("a tensor from outside that needs a gradient is written to")
        views = Views().with_pass(lowering.forward, inputs)
        nodes: list[Node] = []
        for group in groups:
            make_twin = functools.partial(_node_of_twin, link_for, len(nodes))
            nodes.append(Node(builder, views, {at: lowering.outputs[at] for at in group}, lowering.inputs, make_twin))
        self.nodes, self.conditions = nodes, lowering.recorder.conditions()
        present = names_in((*inputs, *outputs))
        saved = {each.name: each for node in nodes for each in node.needs if each.name not in present}
        returned = (*outputs, *saved.values())
        body = without_dead_code(body, names_in(returned))
        forward = core.assemble(lowering.forward, "forward", inputs, body, returned, "fastexec, with what to save")
        run = builder.forward_callable(forward, ambient)
        results = range(len(inputs), len(inputs) + len(outputs))
        for node in nodes:
            node.bind([*inputs, *returned], results)
        # Autograd forbids in-place changes to a view that a Function returns.
        made_as_views = names_in(proxy for bsym in body if facts_of(bsym).is_view for proxy in bsym.flat_proxy_outs)
        detached = [at for at, each in zip(results, outputs, strict=True) if each.name in made_as_views]
        self.unlinked = unlinked = write_function(trace, ambient)
        attaches, is_anomaly_enabled = [node.attach for node in nodes], torch.is_anomaly_enabled
        result_slice, dtypes = slice(results.start, results.stop), lowering.dtypes_of_sums()

        def forward_pass(*given: Any) -> Sequence[Any]:
            # Anomaly mode is there to tell which line made the operation that failed, which only autograd notes.
            if is_anomaly_enabled() or (written and _overlaps(given, written)):
                return unlinked(*given)
            for at, dtype in dtypes:
                if given[at].is_leaf and given[at].grad_dtype is not dtype:
                    settings.report_slow_path(_HAS_GRAD_DTYPE, "leave grad_dtype as it is by default")
                    return unlinked(*given)
            values = [*given, *run(*given)]
            for at in detached:
                values[at] = values[at].detach()
            for attach in attaches:
                attach(values, given)
            return values[result_slice]

        self.function = forward_pass
        passes = Passes(builder.listing.forward_traces[-1], nodes, dtypes, not settings.executor.compiles)
        forward_pass.passes = passes  # type: ignore[attr-defined]
        builder.list_in(listing)


def _node_of_twin(link_for: Callable[[Example], Link], position: int, example: Example) -> Node:
    return link_for(example).nodes[position]


def _overlaps(inputs: Sequence[Any], written: Sequence[int]) -> bool:
    storages = [isinstance(each, torch.Tensor) and torch_tensors.storage_id(each) for each in inputs]
    uses = Counter(storages)
    return any(uses[storages[position]] > 1 for position in written)
