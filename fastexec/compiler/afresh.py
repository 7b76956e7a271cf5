"""The way of a region that no cache holds: trace, lower, link, build.

Importing this module imports Dynamo and Inductor, which takes seconds.
"""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fastexec.compat import inductor, inductor_build, inductor_runtime
from fastexec.compiler import extension, program, toolchain
from fastexec.compiler.linker import link
from fastexec.compiler.lowering import Lowered, lower
from fastexec.compiler.program import Linked, Loaded, Program, Unlinked
from fastexec.compiler.region import CompileError, Region, Spec
from fastexec.compiler.settings import FAITHFUL
from fastexec.compiler.steps import Buffer, Unlinkable, View
from fastexec.compiler.torch_compile import Capture, capture, compile_plainly
from fastexec.compiler.wrapper import read_wrapper
from fastexec.progress import timed

logger = logging.getLogger("fastexec")

_toolchain_started = False


def compile_afresh(
    region: Region, inputs: Sequence[torch.Tensor], native: bool, threads: int, seconds: dict[str, float]
) -> tuple[Loaded, Program | None]:
    """Return the compiled region and, if it has one, its form for the disk cache. Add each stage to `seconds`."""
    specs = [Spec.of(tensor) for tensor in inputs]
    on_cpu = all(spec.device.type == "cpu" for spec in specs)
    if on_cpu:
        toolchain.require_compiler()
    if not inductor.LOWERING.met:
        with timed(seconds, "torch_compile"):
            return _compile_by_public_means(region, inputs, threads), None
    native = native and on_cpu and inductor_build.BUILDING.met and inductor_runtime.can_link()

    def backend(module: GraphModule, examples: list[torch.Tensor]) -> Lowered:
        if on_cpu:
            with timed(seconds, "toolchain"):
                toolchain.vector_bits()
        return lower(module, examples, threads, native, seconds)

    with _toolchain_in_background() if native else contextlib.nullcontext():
        with timed(seconds, "dynamo"):
            captured = capture(region, inputs, backend)
        if captured is None:
            return program.check_in_python("", lambda *tensors: (), specs, [], {}, {}, threads), None
        common, unlinked = _describe(region, captured)
        lasting = True
        if native:
            try:
                with timed(seconds, "link"):
                    linked: Program = {**common, "linked": _link(captured.result, common, unlinked, specs, threads)}
                with timed(seconds, "build"):
                    return program.load(linked, specs, threads), linked
            except (Unlinkable, CompileError) as cause:
                logger.info("a region runs through Inductor's Python wrapper: %s", cause)
                # A failed build may be down to a full disk or a killed compiler.
                lasting = isinstance(cause, Unlinkable)
        with timed(seconds, "build"):
            wrapped: Program = {**common, "unlinked": unlinked}
            return program.load(wrapped, specs, threads), wrapped if lasting else None


def _describe(region: Region, captured: Capture[Lowered]) -> tuple[Program, Unlinked]:
    constants = dict(captured.result.constants)
    arguments: list[int | str] = []
    for argument in captured.arguments:
        if isinstance(argument, torch.Tensor):
            arguments.append(f"constant_{len(constants)}")
            constants[f"constant_{len(constants)}"] = argument
        else:
            arguments.append(argument)
    bumps = dict(region.bumps)
    for mutated in (arguments[position] for position in captured.result.mutated):
        if isinstance(mutated, str):
            raise CompileError("the region mutates a tensor that is not among its inputs")
        bumps.setdefault(mutated, 1)
    common = Program(
        outputs=[spec.to_data() for spec in captured.outputs],
        bumps=sorted(bumps.items()),
        constants={name: program.pack_constant(tensor) for name, tensor in constants.items()},
    )
    return common, Unlinked(source=captured.result.source, arguments=arguments, order=captured.order)


def _link(lowered: Lowered, common: Program, unlinked: Unlinked, specs: Sequence[Spec], threads: int) -> Linked:
    if any(spec.device.type != "cpu" for spec in lowered.layouts.values()):
        raise Unlinkable("it uses a device other than the CPU")
    inputs = [Buffer(f"input_{position}", spec, "input") for position, spec in enumerate(specs)]
    constants = {
        name: Buffer(name, Spec.from_data(data), "constant") for name, (data, _) in common["constants"].items()
    }
    arguments = [constants[item] if isinstance(item, str) else inputs[item] for item in unlinked["arguments"]]
    steps, results = read_wrapper(
        lowered.source,
        [View.whole(buffer) for buffer in arguments],
        {name: View.whole(buffer) for name, buffer in constants.items()},
        lowered.layouts,
        threads,
    )
    results = [results[position] for position in unlinked["order"]]
    outputs = [Spec.from_data(data) for data in common["outputs"]]
    return link(steps, inputs, list(constants.values()), results, outputs, toolchain.vector_bits())


def _compile_by_public_means(region: Region, inputs: Sequence[torch.Tensor], threads: int) -> Loaded:
    def refuse_integers(module: GraphModule, examples: list[torch.Tensor]) -> None:
        # Indices and integer divisions are where unedited Inductor differs from eager, or kills the process.
        for value in map(inductor.example_value, module.graph.nodes):
            if isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.dtype is torch.bool):
                raise CompileError(f"on this version of torch, fastexec cannot safely compile ops on {value.dtype}")

    captured = capture(region, inputs, refuse_integers)
    body = compile_plainly(region, inputs, inductor.known_settings(FAITHFUL)) if captured else lambda *tensors: ()
    specs, outputs = [Spec.of(tensor) for tensor in inputs], captured.outputs if captured else []
    return program.check_in_python(region.source, body, specs, outputs, dict(region.bumps), {}, threads)


@contextlib.contextmanager
def _toolchain_in_background() -> Iterator[None]:
    """While the first region is traced, probe the compiler and build what every region needs."""
    global _toolchain_started
    tasks = () if _toolchain_started else (toolchain.precompile_header, extension.runtime)
    _toolchain_started = True
    # Inductor's config lives in context variables.
    workers = [threading.Thread(target=contextvars.copy_context().run, args=(_attempt, task)) for task in tasks]
    for worker in workers:
        worker.start()
    try:
        yield
    finally:
        for worker in workers:
            worker.join()


def _attempt(task: Callable[[], Any]) -> None:
    # The region's own thread repeats a task that failed, and reports the cause.
    with contextlib.suppress(Exception):
        task()
