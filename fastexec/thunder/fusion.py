"""Replaces the calls of a trace by regions, and joins the regions' callables."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.codegen import inductor
from fastexec.codegen.cheapen import cheapen
from fastexec.codegen.lean import write_function
from fastexec.codegen.phases import can_be_phased
from fastexec.compat import thunder_core as core
from fastexec.graph.calls import TorchCall, facts_of, known_layout, leaves, nodes_of
from fastexec.graph.devices import has_programs
from fastexec.graph.measures import depends_on_data
from fastexec.graph.nodes import Node
from fastexec.graph.size_formulas import origins_of_symbols, symbols_in
from fastexec.graph.values import Number
from fastexec.state import Modes
from fastexec.thunder.partition import Engine, inputs_of, names_in, outputs_of, partition
from fastexec.thunder.regions import Region
from fastexec.thunder.settings import Settings


@dataclass(frozen=True, eq=False, repr=False)
class RegionSymbol(core.Symbol):
    region: Any = None


def bind_region(region: Any, trace: core.TraceCtx, executor: Any) -> core.BoundSymbol:
    """The operation that calls `region`, which computes `trace`."""
    name, body, output = trace.siginfo().name, core.body_of(trace), trace.output
    hook = core.callable_hook(name, region)
    must_run = any(core.has_tags(bsym, {core.KEEP}) for bsym in body)
    symbol = RegionSymbol(
        name=name,
        meta=lambda *inputs: output,
        is_fusion=True,
        executor=core.thunder.get_executor(executor.name),
        tags=[core.KEEP] if must_run else [],
        region=region,
        **hook,
    )
    return symbol.bind(*trace.args, output=output, subsymbols=tuple(body))


def _engine_for(bsym: core.BoundSymbol, ambient: Modes, settings: Settings) -> Engine:
    facts, nodes = facts_of(bsym), nodes_of(bsym)
    if nodes is None or facts.uses_grad or (facts.modes or ambient).inference != ambient.inference:
        return Engine.LEAN
    if any(each is None for each in facts.layouts):
        return Engine.LEAN
    devices = {each.device for each in facts.layouts if each is not None}
    devices |= {each.device for node in nodes for each in node.writes}  # a whole step may visit another device
    if settings.options.native and all(map(has_programs, devices)):
        return Engine.NATIVE if settings.has_library else Engine.LEAN
    is_plain = settings.executor.compiles and not any(type(each) is Number for each in facts.layouts)
    is_compiled = is_plain and inductor.allows(nodes) and all(map(inductor.supports, devices))
    return Engine.INDUCTOR if is_compiled else Engine.LEAN


def fuse(trace: core.TraceCtx, ambient: Modes, settings: Settings) -> core.TraceCtx:
    """Replace our calls in `trace` by regions. Nothing is compiled yet."""
    engine_for = functools.partial(_engine_for, ambient=ambient, settings=settings)
    runs = partition(core.body_of(trace), trace.output, engine_for, keep_sole_views=settings.executor.compiles)
    needed = names_in(leaves(trace.output))
    origins = origins_of_symbols(list(map(known_layout, trace.args)))
    fused = []
    for index, run in reversed(list(enumerate(runs))):
        inputs, outputs = inputs_of(run.body), outputs_of(run.body, needed)
        if origins and run.engine is Engine.NATIVE:
            # A program reads each symbol off an input, so one that is given only `n * m` needs more inputs.
            layouts = list(map(known_layout, inputs))
            used = symbols_in([*layouts, *(each for bsym in run.body for each in facts_of(bsym).layouts)])
            missing = used - set(origins_of_symbols(layouts))
            inputs += [trace.args[at] for at in sorted({origins[each].position for each in missing & set(origins)})]
        if run.engine is Engine.NATIVE and depends_on_data(nodes := _nodes_in(run.body)):
            run.engine = Engine.NATIVE if can_be_phased(list(map(known_layout, inputs)), nodes) else Engine.LEAN
        needed = (needed - names_in(outputs)) | names_in(inputs)
        if not isinstance(run.body[0].sym, TorchCall):
            fused.append(run.body[0])
            continue
        name = f"{'fastexec' if run.engine is Engine.LEAN else settings.executor.name}{index}"
        output = outputs[0] if len(outputs) == 1 else tuple(outputs)
        region_trace = core.assemble(trace, name, inputs, run.body, output, "fastexec")
        fused.append(bind_region(Region(region_trace, run.engine, ambient, settings), region_trace, settings.executor))
    return core.with_body(trace, reversed(fused), f"the {settings.executor.name} executor")


def _nodes_in(body: Sequence[core.BoundSymbol]) -> list[Node]:
    return [node for bsym in body for node in facts_of(bsym).nodes or ()]


def regions_in(traces: Sequence[core.TraceCtx]) -> list[Region]:
    symbols = (bsym.sym for trace in traces for bsym in trace.bound_symbols)
    found = (each.region for each in symbols if isinstance(each, RegionSymbol))
    return list(dict.fromkeys(region for region in found if isinstance(region, Region)))


def region_of(bsym: core.BoundSymbol) -> Region | None:
    """A transform may have replaced the callable of a region, which must then be the one to run."""
    function = core.implementation_of(bsym) if isinstance(bsym.sym, RegionSymbol) else None
    return function if isinstance(function, Region) else None


def is_compiled_region(bsym: core.BoundSymbol) -> bool:
    region = region_of(bsym)
    return region is not None and region.is_compiled


def _named(region: Region) -> Callable[..., Any]:
    """`executor` shows each operation to the profiler, as eager does."""

    def named_region(*inputs: Any) -> Any:
        with torch.profiler.record_function(region.name):
            return (region.function if region.name.startswith("fastexec_") else region.declined.lean)(*inputs)

    return named_region


def sole_region(fused: core.TraceCtx) -> tuple[Region, list[int]] | None:
    """If `fused` is just one compiled region: that region, and the positions of the inputs that it takes."""
    body = core.body_of(fused)
    region = region_of(body[0]) if len(body) == 1 else None
    if region is None or not region.is_compiled:
        return None
    positions = {proxy.name: position for position, proxy in enumerate(fused.args)}
    return region, [positions[proxy.name] for proxy in body[0].args]


def _handing_over(fused: core.TraceCtx, region: Region, positions: list[int]) -> Callable[..., Any]:
    """The program frees each input after its last use, which it cannot while Python holds them as arguments."""
    consume, is_single = region.consuming, isinstance(region.trace.output, core.Proxy)
    made = [proxy.name for proxy in leaves(region.trace.output)]
    handed_on = [at for at, proxy in enumerate(fused.args) if proxy.name in names_in(fused.output)]
    places = {name: at for at, name in enumerate(made + [fused.args[at].name for at in handed_on])}
    picks = [None if proxy is None else places[proxy.name] for proxy in fused.output]
    assert consume is not None

    def backward(inputs: list[Any]) -> tuple[Any, ...]:
        taken, kept = [inputs[at] for at in positions], [inputs[at] for at in handed_on]
        inputs.clear()
        results = [consume(taken), *kept] if is_single else [*consume(taken), *kept]
        return tuple([None if at is None else results[at] for at in picks])

    return backward


def callable_of(
    fused: core.TraceCtx, ambient: Modes, *, name_regions: bool = False, consumes_list: bool = False
) -> Callable[..., Any]:
    """Compile the regions of `fused` and join them. Lean ones are inlined, which keeps their early frees."""
    if consumes_list and (sole := sole_region(fused)) and sole[0].consuming:
        return _handing_over(fused, *sole)
    body: list[core.BoundSymbol] = []
    for bsym in core.body_of(fused):
        region = region_of(bsym)
        inline = region is not None and not region.is_compiled and not name_regions
        body += map(cheapen, bsym.subsymbols if inline else [bsym])

    def callee(bsym: core.BoundSymbol) -> Any:
        region = region_of(bsym)
        return region and (_named(region) if name_regions else region.function)

    return write_function(core.with_body(fused, body, "fastexec"), ambient, callee=callee, consumes_list=consumes_list)
