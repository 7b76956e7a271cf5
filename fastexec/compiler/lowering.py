"""Takes Dynamo's graph of a region through Inductor, as far as the wrapper source."""

import time
from dataclasses import dataclass

import torch
from torch.fx import GraphModule

from fastexec.compat import inductor
from fastexec.compiler import epilogues, rewrites
from fastexec.compiler.loops import harden_wrapper
from fastexec.compiler.recomputation import Recomputation, share_repeated_values
from fastexec.compiler.region import CompileError, Spec
from fastexec.compiler.settings import PINNED
from fastexec.compiler.torch_compile import output_specs

aten = torch.ops.aten


@dataclass(frozen=True)
class Lowered:
    """Inductor's wrapper for a graph, and what is needed to call or link it."""

    source: str
    constants: dict[str, torch.Tensor]  # globals of the source
    layouts: dict[str, Spec]  # by buffer name
    mutated: list[int]  # positions among the graph's inputs


def lower(
    module: GraphModule, examples: list[torch.Tensor], threads: int, for_linker: bool, seconds: dict[str, float]
) -> Lowered:
    """Lower Dynamo's graph for `threads` threads, and add the time of each stage to `seconds`."""
    _refuse_absolute_offsets(module)
    outputs = output_specs(module)
    started = time.perf_counter()

    checks_errors = False

    def note_error_check(*args: object, **kwargs: object) -> object:
        nonlocal checks_errors
        checks_errors = True
        return NotImplemented  # leaves the op as it is

    def generate(graph: GraphModule) -> Lowered:
        traced = time.perf_counter()
        seconds["aot_autograd"] = traced - started
        if len(graph.graph.output_node().args[0]) != len(outputs):  # type: ignore[arg-type]
            raise CompileError("the region changes the shape or the storage of an input")
        if checks_errors and inductor.check_linalg_errors.name().removeprefix("aten::") not in str(graph.graph):
            raise CompileError("this version of torch compiles linalg without its checks for singular matrices")
        written = {node.args[0] for node in graph.graph.find_nodes(op="call_function", target=aten.copy_.default)}
        placeholders = graph.graph.find_nodes(op="placeholder")
        mutated = [position for position, node in enumerate(placeholders) if node in written]
        inductor.remove_no_ops(graph)
        share_repeated_values(graph)
        if for_linker:
            epilogues.fuse_activations(graph, threads)
        rewrites.refuse_negative_indices(graph)
        rewrites.decompose(graph, postponed, table)
        rewrites.keep_integer_divisions(graph)
        if not inductor.emulates_casts_on_cpu():
            rewrites.keep_half_precision_ops(graph)
        strides = [spec.strides for spec in outputs]
        source, constants, layouts = inductor.generate_wrapper(graph, strides, Recomputation().should_store)
        seconds["inductor"] = time.perf_counter() - traced
        specs = {name: Spec(*layout) for name, layout in layouts.items()}
        return Lowered(harden_wrapper(source), constants, specs, mutated)

    # Inductor holds on to a dead buffer until it can reuse it. The linker's own planning frees it at once.
    with inductor.configured({**PINNED, "cpp.threads": threads, "allow_buffer_reuse": not for_linker}):
        table = inductor.decompositions()
        postponed = table.keys() & {*rewrites.STRICT_INDEX, *epilogues.ACTIVATION_OPS}
        at_once = {op: decomposition for op, decomposition in table.items() if op not in postponed}
        at_once[inductor.check_linalg_errors] = note_error_check
        return inductor.with_aten_graph(module, examples, at_once, generate)


def _refuse_absolute_offsets(module: GraphModule) -> None:
    """Compiled code serves an input at any storage offset, so it cannot address the storage itself."""
    for node in module.graph.nodes:
        name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
        if node.op.startswith("call") and name.startswith("as_strided"):
            position = 4 if "scatter" in name else 3
            if any(offset is not None for offset in (*node.args[position:], node.kwargs.get("storage_offset"))):
                raise CompileError("as_strided with a storage offset depends on where its input lies")
