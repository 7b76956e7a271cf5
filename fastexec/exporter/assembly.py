"""Exports a function: traces its examples, makes a variant of each trace, and joins them to a file."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fastexec.compat import torch_state
from fastexec.errors import ExportError, ExportWarning, LoadError
from fastexec.exporter.effects import Reads
from fastexec.exporter.examples import Call, Examples, Port
from fastexec.exporter.tracing import Explorer, Trace, refusal
from fastexec.exporter.variants import Variant
from fastexec.exporter.weights import Weights
from fastexec.progress import compiling
from fastexec.standalone import writing
from fastexec.standalone.operators import aten_row
from fastexec.standalone.program import Program
from fastexec.state import no_autocast

logger = logging.getLogger("fastexec")
_NAME = "the exported program"


def export(fn: Any, given: Sequence[tuple[Any, ...]], strict: bool, threads: int) -> Program:
    if not callable(fn):
        raise TypeError(f"Expected a function or a module to export; got {type(fn).__name__}.")
    if interceptor := torch_state.interceptor():
        raise ExportError(f"Nothing can be exported under {interceptor}. Call export outside it.")
    with compiling("exporting"), torch_state.without_function_modes(), torch.no_grad():
        examples = Examples(fn, given)
        with _without_fused_layers():
            traces, calls = _traces_of(fn, examples)
        program = _program_of(traces, calls, examples, threads)
    for note in _notes_on(program, traces):
        if strict:
            raise ExportError(note)
        warnings.warn(note, ExportWarning, stacklevel=3)
    return program


@contextlib.contextmanager
def _without_fused_layers() -> Iterator[None]:
    """torch would run an LSTM or a transformer layer as one operator, for which there is no kernel."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.backends.mkldnn.flags(False, None, None, None):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


def _traces_of(fn: Any, examples: Examples) -> tuple[list[Trace], list[Call]]:
    """Also returns the calls that they serve."""
    explorer, families, calls = Explorer(fn, examples), list[list[Trace]](), []
    for call in examples.calls():
        if not any(all(trace.admits(call.tensors) for trace in family) for family in families):
            try:
                families.append(explorer.traces_of(call.tensors))
            except ExportError as error:
                if call.is_given:
                    raise
                # The program then refuses these sizes, and says which it takes.
                logger.info("not exported for the shapes %s: %s", [tuple(each.shape) for each in call.tensors], error)
                continue
        calls.append(call)
    return [trace for family in families for trace in family], calls


@no_autocast
def _program_of(traces: list[Trace], calls: list[Call], examples: Examples, threads: int) -> Program:
    weights, reads = Weights(), Reads(traces)
    variants = [Variant(each, examples.ports, weights, reads) for each in traces]
    weights.require_separate_state(tensor for each in variants for tensor in each.tensors)
    for each in variants:
        each.require_separate_updates()
    programs: dict[str, Any] = {
        "inputs": list(map(_row_of, examples.ports)),
        "outputs": list(map(_row_of, _output_ports(variants))),
        "variants": [each.encoded() for each in variants],
    }
    instructions = [row for each in programs["variants"] for row in each["program"]["instructions"]]

    def loaded() -> Program:
        operators = sorted({row[1] for row in map(aten_row, instructions) if row})
        interface = {"arguments": examples.arguments, "result": variants[0].result, "torch_operators": operators}
        try:
            return Program(_NAME, writing.file_of(interface, programs, weights.tensors), threads)
        except LoadError as error:
            raise ExportError(f"The function cannot be exported: {error}") from None

    # Only a kernel knows whether it takes its sizes. So all keep their operators for a trial, and most then lose them.
    needed = _operators_called(loaded(), calls, examples)
    for row in instructions:
        if row[0] == "kernel" and row[6] and row[6][1] not in needed:
            row[6] = None
    return loaded()


def _row_of(port: Port) -> list[Any]:
    return [port.name, str(port.dtype).removeprefix("torch."), port.sizes]


def _output_ports(variants: list[Variant]) -> list[Port]:
    kinds = {repr((each.result, [(value.dtype, value.ndim) for value in each.outputs.values()])) for each in variants}
    if len(kinds) > 1:
        cause = "its results differ between its branches or sizes in their nesting, dtypes or numbers of dimensions"
        raise refusal(cause, None, "return the same kind of result from each, and give squeeze() a dimension")
    ports = []
    for name, value in variants[0].outputs.items():
        sizes = zip(*(each.sizes_of(each.outputs[name]) for each in variants), strict=True)
        ports.append(Port(name, value.dtype, tuple(map(_common_size, sizes))))
    return ports


def _common_size(sizes: tuple[int | str, ...]) -> int | str:
    """A variant for a free size of 1 has a number where the others have a formula."""
    formulas = [each for each in sizes if isinstance(each, str)]
    distinct: set[int | str] = set(formulas or sizes)
    return distinct.pop() if len(distinct) == 1 else "?"


def _operators_called(program: Program, calls: list[Call], examples: Examples) -> set[str]:
    """Run the calls on copies of their tensors."""
    with torch.random.fork_rng(devices=[]):
        for at, call in enumerate(calls):
            program.reset()
            try:
                program(*examples.args_of([each.clone() for each in call.tensors]))
            except (RuntimeError, ValueError, IndexError) as error:
                if call.is_given:
                    raise ExportError(f"The exported function fails on example {at}: {error}") from error
    return program.operators_called


def _notes_on(program: Program, traces: list[Trace]) -> Iterator[str]:
    if program.torch_operators:
        yield (
            f"The exported program needs torch for {', '.join(program.torch_operators)}, so loading it imports torch, "
            "and it cannot run from C. For dropout, call eval() first; other random numbers can be arguments."
        )
    for name, cause in {name: cause for each in traces for name, cause in each.fixed.items()}.items():
        yield f"The size {name} of {program!r} differs between the examples, but is served only at theirs. {cause}"
