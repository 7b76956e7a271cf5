"""What our executors do in a trace that Thunder's own pipeline runs."""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from fastexec.codegen.lean import write_function
from fastexec.compat import thunder_core as core
from fastexec.compat import thunder_passes as passes
from fastexec.entry.shapes import ShapeCache
from fastexec.options import Options
from fastexec.thunder.fusion import bind_region
from fastexec.thunder.partition import inputs_of, names_in, outputs_of
from fastexec.thunder.settings import SETTINGS, Settings


def fusion_pass(executor: Any, trace: core.TraceCtx) -> core.TraceCtx:
    """Join the calls that Thunder's torch executor took, keeping their order."""
    if not hasattr(passes.get_compile_data(), SETTINGS):
        _warn_of_thunders_entry()
    kinds = itertools.groupby(trace.bound_symbols, lambda b: (passes.is_plain_torch(b), passes.is_backward(b)))
    runs = [(is_plain, list(run)) for (is_plain, _), run in kinds]
    needed: set[str] = set()
    fused: list[core.BoundSymbol] = []
    for index, (is_plain, run) in reversed(list(enumerate(runs))):
        if is_plain:
            region = _region(executor, trace, index, inputs_of(run), run, outputs_of(run, needed))
            region.tags.update(set.intersection(*(bsym.tags for bsym in run)))
        fused += [region] if is_plain else reversed(run)
        needed |= names_in(proxy for bsym in run for proxy in bsym.flat_proxy_args)
    return core.replace_operations(trace, fused[::-1], f"the {executor.name} executor")


def fuse(executor: Any, region: Any, fusion_counter: int) -> core.BoundSymbol:
    inputs, outputs = ([each.proxy for each in part] for part in (region.inputs, region.outputs))
    return _region(executor, core.TraceCtx(), fusion_counter, inputs, region.bound_symbols, outputs)


def _region(
    executor: Any, like: core.TraceCtx, index: int, inputs: Sequence[Any], body: Sequence[Any], outputs: Sequence[Any]
) -> core.BoundSymbol:
    trace = core.assemble(like, f"{executor.name}{index}", inputs, body, tuple(outputs), "fastexec")
    settings = getattr(passes.get_compile_data(), SETTINGS, None) or Settings(executor, Options())

    # Thunder fuses a region more than once, and runs only the last.
    @functools.cache
    def made() -> Callable[..., Any]:
        if executor.compiles:
            return ShapeCache(trace, settings, {at: {} for at in range(len(inputs))}, at_once=True)
        return write_function(trace, None)

    return bind_region(lambda *values: made()(*values), trace, executor)


@functools.cache
def _warn_of_thunders_entry() -> None:
    warnings.warn(
        "This function gets fastexec's regions but not its entry and guards, because `thunder.jit` was bound "
        "before fastexec was imported. Import fastexec first, or call fastexec.jit.",
        stacklevel=2,
    )
