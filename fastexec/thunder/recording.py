"""The part of a ShapeCache's work that needs Thunder. A restart that finds its graphs on disk never imports it."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastexec.codegen.cheapen import cheapen
from fastexec.codegen.lean import write_function
from fastexec.codegen.packed import Program
from fastexec.codegen.program import program_of
from fastexec.compat import thunder_core as core
from fastexec.compat.torch_state import without_function_modes
from fastexec.frontend.fx import from_fx, specialise
from fastexec.frontend.script import Script
from fastexec.graph.nodes import Graph
from fastexec.state import Modes
from fastexec.thunder.build import Built, build
from fastexec.thunder.settings import Settings


def trace_of(graph: Script | core.TraceCtx) -> core.TraceCtx:
    return from_fx(graph) if isinstance(graph, Script) else graph


def unrecorded(generic: core.TraceCtx) -> Built:
    cheap = core.with_body(generic, map(cheapen, core.body_of(generic)), "fastexec")
    return Built(write_function(cheap, None), [generic])


def size_test_program(size_conditions: Graph) -> Program:
    return program_of(size_conditions, exact=True, disk_cache=False)


def record(
    generic: core.TraceCtx, inputs: Sequence[Any], varying: Mapping[int, Any], settings: Settings
) -> tuple[Built, list[Any], Program | None]:
    """Returns what is built, the positions of the inputs that it takes, and the test of the sizes that vary."""
    with settings.stage("tracing"):
        trace, positions, recorder = specialise(generic, inputs, varying, exact=not settings.executor.compiles)
    with without_function_modes():
        size_test = size_test_program(recorder.size_conditions()) if varying else None
        built = build(trace, Modes.current(), settings, [inputs[at] if type(at) is int else None for at in positions])
    built.traces.insert(0, generic)
    return built, positions, size_test
