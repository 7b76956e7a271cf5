"""Regions: the fusions of our executors, each with the callable that runs it."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastexec import compiler
from fastexec.codegen.cheapen import cheapen
from fastexec.codegen.lean import TraceWriter, write_function
from fastexec.compat import thunder_core as core
from fastexec.graph.calls import TorchCall, facts_of, layout_of, leaves
from fastexec.progress import compiling
from fastexec.source import source_of
from fastexec.state import Modes, no_autocast
from fastexec.thunder.partition import inputs_of, names_in, outputs_of, partition
from fastexec.thunder.settings import Settings

_reported_causes: set[str] = set()


class _Tally:
    calls = 0

    def counting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*inputs: Any) -> Any:
            self.calls += 1
            return function(*inputs)

        return counted


class Region:
    def __init__(self, trace: core.TraceCtx, compiled: bool, ambient: Modes | None, settings: Settings) -> None:
        self.trace, self.is_compiled = trace, compiled
        self.name: str = trace.siginfo().name
        self.status = "not built yet" if compiled else "lean"
        self.compiled_source = ""
        self._declined = _Tally()
        self._ambient, self._settings = ambient, settings
        self._function: Callable[..., Any] | None = None

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*inputs)

    def _lean(self) -> Callable[..., Any]:
        cheap = core.with_body(self.trace, map(cheapen, core.body_of(self.trace)), "fastexec")
        return write_function(cheap, self._ambient)

    @property
    def function(self) -> Callable[..., Any]:
        if self._function is None:
            self._function = self._build()
        return self._function

    def _build(self) -> Callable[..., Any]:
        if not self.is_compiled:
            return self._lean()
        try:
            with compiling(f"compiling {self.name}, of {len(core.body_of(self.trace))} operations"):
                compiled = self._compile()
        except compiler.CompileError as error:
            self.status = f"lean, because {error}"
            if str(error) not in _reported_causes:
                _reported_causes.add(str(error))
                warnings.warn(f"fastexec could not compile a region, and runs it uncompiled: {error}", stacklevel=2)
            return self._lean()
        self.status = "compiled" if compiled.origin == "compiled" else f"compiled, from the {compiled.origin} cache"
        self.compiled_source = compiled.source
        for stage, seconds in compiled.seconds.items():
            self._settings.seconds[f"regions: {stage}"] += seconds
        return compiled.bind(self._declined.counting(self._lean()), single=isinstance(self.trace.output, core.Proxy))

    def describe(self) -> str:
        text = f"region {self.name}: {len(core.body_of(self.trace))} operations, {self.status}"
        if not self._declined.calls:
            return text
        causes = "an error, the thread count, or inputs that overlap or have another layout or alignment"
        return f"{text}; calls that ran lean: {self._declined.calls} (for {causes})"

    @no_autocast
    def _compile(self) -> compiler.Compiled:
        body, inputs, writer = core.body_of(self.trace), self.trace.args, TraceWriter(canonical=True)
        canonical = core.assemble(self.trace, "region", inputs, body, tuple(leaves(self.trace.output)), "fastexec")
        function = write_function(canonical, None, writer=writer)
        bumps: Counter[int] = Counter()
        for storage, count in (write for bsym in body for write in facts_of(bsym).writes):
            sharing = [position for position, proxy in enumerate(inputs) if layout_of(proxy).storage == storage]
            bumps.update({position: count * (position == sharing[0]) for position in sharing})
        schemas = tuple(dict.fromkeys(schema for bsym in body for schema in facts_of(bsym).schemas))
        region = compiler.Region(function, source_of(function) + writer.description(), schemas, tuple(bumps.items()))
        options = self._settings.options
        with torch.inference_mode(False), torch.no_grad():
            examples = [layout_of(proxy).empty() for proxy in inputs]
            return compiler.compile_region(region, examples, native=options.native, disk_cache=options.disk_cache)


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
        executor=executor,
        tags=[core.KEEP] if must_run else [],
        region=region,
        **hook,
    )
    return symbol.bind(*trace.args, output=output, subsymbols=tuple(body))


def fuse(trace: core.TraceCtx, ambient: Modes, settings: Settings) -> core.TraceCtx:
    """Replace our calls in `trace` by regions. Nothing is compiled yet."""
    runs = partition(core.body_of(trace), trace.output, ambient, settings.executor.compiles)
    needed = names_in(leaves(trace.output))
    fused = []
    for index, run in reversed(list(enumerate(runs))):
        inputs, outputs = inputs_of(run.body), outputs_of(run.body, needed)
        needed = (needed - names_in(outputs)) | names_in(inputs)
        if not isinstance(run.body[0].sym, TorchCall):
            fused.append(run.body[0])
            continue
        name = f"fastexec_compile{index}" if run.compiled else f"fastexec{index}"
        output = outputs[0] if len(outputs) == 1 else tuple(outputs)
        region_trace = core.assemble(trace, name, inputs, run.body, output, "fastexec")
        fused.append(
            bind_region(Region(region_trace, run.compiled, ambient, settings), region_trace, settings.executor)
        )
    return core.with_body(trace, reversed(fused), f"the {settings.executor.name} executor")


def regions_in(traces: Sequence[core.TraceCtx]) -> list[Region]:
    symbols = (bsym.sym for trace in traces for bsym in trace.bound_symbols)
    found = (each.region for each in symbols if isinstance(each, RegionSymbol))
    return list(dict.fromkeys(region for region in found if isinstance(region, Region)))


def _region_of(bsym: core.BoundSymbol) -> Region | None:
    """A transform may have replaced the callable of a region, which must then be the one to run."""
    function = core.implementation_of(bsym) if isinstance(bsym.sym, RegionSymbol) else None
    return function if isinstance(function, Region) else None


def _named(region: Region) -> Callable[..., Any]:
    def named_region(*inputs: Any) -> Any:
        with torch.profiler.record_function(region.name):
            return region.function(*inputs)

    return named_region


def sole_region(fused: core.TraceCtx) -> tuple[Region, list[int]] | None:
    """If `fused` is just one compiled region: that region, and the positions of the inputs that it takes."""
    body = core.body_of(fused)
    region = _region_of(body[0]) if len(body) == 1 else None
    if region is None or not region.is_compiled:
        return None
    positions = {proxy.name: position for position, proxy in enumerate(fused.args)}
    return region, [positions[proxy.name] for proxy in body[0].args]


def callable_of(
    fused: core.TraceCtx, ambient: Modes, *, name_regions: bool = False, consumes_list: bool = False
) -> Callable[..., Any]:
    """Compile the regions of `fused` and join them. Lean ones are inlined, which keeps their early frees."""
    body: list[core.BoundSymbol] = []
    for bsym in core.body_of(fused):
        region = _region_of(bsym)
        inline = region is not None and not region.is_compiled and not name_regions
        body += map(cheapen, bsym.subsymbols if inline else [bsym])

    def callee(bsym: core.BoundSymbol) -> Any:
        region = _region_of(bsym)
        return region and (_named(region) if name_regions else region.function)

    return write_function(core.with_body(fused, body, "fastexec"), ambient, callee=callee, consumes_list=consumes_list)
