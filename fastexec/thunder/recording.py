"""The part of a ShapeCache's work that needs Thunder. A restart that finds its graphs on disk never imports it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastexec.codegen.cheapen import cheapen
from fastexec.codegen.lean import write_function
from fastexec.codegen.listing import listing
from fastexec.codegen.packed import Program
from fastexec.codegen.program import program_of
from fastexec.compat import thunder_core as core
from fastexec.compat.torch_state import without_function_modes
from fastexec.frontend.fx import from_fx, specialise
from fastexec.frontend.script import Script, Slot
from fastexec.graph.branches import is_check
from fastexec.graph.calls import facts_of, leaves, map_leaves, name_of
from fastexec.graph.nodes import Graph
from fastexec.state import Modes
from fastexec.thunder.build import Built, build
from fastexec.thunder.fusion import RegionSymbol, bind_region, callable_of, regions_in
from fastexec.thunder.partition import Engine
from fastexec.thunder.regions import Region
from fastexec.thunder.settings import Settings
from fastexec.thunder.stored import OWNERS, DiskEntries, NoData, Stored, as_data


def trace_of(graph: Script | core.TraceCtx) -> core.TraceCtx:
    return from_fx(graph) if isinstance(graph, Script) else graph


def unrecorded(generic: core.TraceCtx) -> Built:
    cheap = core.with_body(generic, map(cheapen, core.body_of(generic)), "fastexec")
    return Built(write_function(cheap, None), [generic])


def size_test_program(size_conditions: Graph) -> Program:
    return program_of(size_conditions, exact=True, disk_cache=False)


def record(
    generic: core.TraceCtx,
    inputs: Sequence[Any],
    varying: Mapping[int, Any],
    settings: Settings,
    on_disk: DiskEntries | None,
) -> tuple[Built, list[Any], Program | None]:
    """Returns what is built, the positions of the inputs that it takes, and the test of the sizes that vary."""
    with settings.stage("tracing"):
        trace, positions, recorder = specialise(generic, inputs, varying, exact=not settings.executor.compiles)
    with without_function_modes():
        size_conditions = size_test_program(recorder.size_conditions()) if varying else None
        built = build(trace, Modes.current(), settings, [inputs[at] if type(at) is int else None for at in positions])
    if on_disk:
        on_disk.add(lambda: _entry(built, positions, len(inputs)), size_conditions)
    built.traces.insert(0, generic)
    return built, positions, size_conditions


def _entry(built: Built, positions: Sequence[int], count: int) -> tuple[Program, dict[str, Any]]:
    """Raises NoData unless `built` is one program and views of its results."""
    fused = built.traces[-1]
    regions = [bsym.sym.region for bsym in core.body_of(fused) if isinstance(bsym.sym, RegionSymbol)]
    if built.note or built.backward_traces or not regions or len(regions) != len(core.body_of(fused)):
        raise NoData("autograd")
    first, views = regions[0], [bsym for region in regions[1:] for bsym in region.calls]
    if not isinstance(first.program, Program) or any(map(is_check, first.calls)):
        raise NoData("a region that is no plain program")
    numbers = {f"#{at}": at for at in set(range(count)) - set(positions)}
    numbers |= {proxy.name: at for proxy, at in zip(fused.args, positions, strict=True)}

    def slot(each: Any) -> Any:
        return Slot(numbers.setdefault(each.name, len(numbers))) if isinstance(each, core.Proxy) else each

    def data(value: Any) -> Any:
        return as_data(map_leaves(slot, value))

    inputs, made = [numbers[proxy.name] for proxy in first.trace.args], data(list(leaves(first.trace.output)))
    tail = []
    for bsym in views:
        facts, name = facts_of(bsym), name_of(bsym.sym.function)
        owner = next((key for key, each in OWNERS.items() if getattr(each, name, None) is bsym.sym.function), None)
        is_view = facts.is_view and all(isinstance(each, core.Proxy) for each in leaves(bsym.output))
        if not is_view or facts.must_run or facts.modes != Modes.current() or owner is None:
            raise NoData(f"{name}(), which follows the program")
        tail.append([owner, name, *map(data, (bsym.args, bsym.kwargs, bsym.output))])
    return first.program, {"inputs": inputs, "made": made, "tail": tail, "output": data(fused.output)}


def restored(
    generic: core.TraceCtx, stored: Stored, function: Callable[..., Any], modes: Modes, settings: Settings
) -> Built:
    """The traces of an entry from disk, which runs as `function` in `modes`."""
    name = f"{settings.executor.name}0"
    inner = core.assemble(generic, name, generic.args, core.body_of(generic), generic.output, "fastexec")
    region = _StoredRegion(inner, stored, function, modes, settings)
    fused = core.with_body(generic, [bind_region(region, inner, settings.executor)], "fastexec, from the disk cache")
    return Built(function, [generic, fused], [], lambda: callable_of(fused, modes, name_regions=True))


def declined(built: Built, reason: str, inputs: tuple[Any, ...]) -> Any:
    """Serve a call that the program of what was `restored` has refused."""
    (region,) = regions_in(built.traces)
    return region.declined(reason, inputs)


class _StoredRegion(Region):
    """Its calls are the whole graph's, unrecorded. They run when the program declines."""

    def __init__(
        self, trace: core.TraceCtx, stored: Stored, function: Callable[..., Any], ambient: Modes, settings: Settings
    ) -> None:
        super().__init__(trace, Engine.NATIVE, ambient, settings)
        self._stored, self._function, self.program = stored, function, stored.program

    @property
    def source(self) -> str:
        names = [self.trace.args[at].name for at in self._stored.positions]
        return listing(self.name, self._stored.program.data, names)

    def _compile(self) -> Any:
        return self._function, self._function, None
