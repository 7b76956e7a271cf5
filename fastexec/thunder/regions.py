"""Regions: the fusions of our executors, each with the callable that runs it."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from fastexec.codegen import inductor
from fastexec.codegen.cheapen import cheapen
from fastexec.codegen.compiled_subgraphs import subgraph_of
from fastexec.codegen.explicit_casts import with_explicit_casts
from fastexec.codegen.lean import TraceWriter, write_function
from fastexec.codegen.listing import listing
from fastexec.codegen.packed import Program
from fastexec.codegen.phases import PhasedProgram
from fastexec.codegen.program import program_of
from fastexec.codegen.subgraphs import subgraphs_in, with_subgraphs
from fastexec.compat import thunder_core as core
from fastexec.errors import CompileError, SlowPathWarning
from fastexec.graph.branches import undoing, undone_by_python
from fastexec.graph.calls import facts_of, layout_of, leaves, nodes_of
from fastexec.graph.measures import depends_on_data
from fastexec.graph.nodes import AtenCall, Bump, Graph
from fastexec.source import source_of
from fastexec.state import Modes
from fastexec.thunder.partition import Engine
from fastexec.thunder.settings import Settings


def graph_of(trace: core.TraceCtx) -> Graph:
    """Join the nodes of the calls of a trace. Raises CompileError if they reach memory that it does not have."""
    graph = Graph(list(map(layout_of, trace.args)), [], list(map(layout_of, leaves(trace.output))))
    known = {each.buffer for each in graph.inputs}
    for bsym in core.body_of(trace):
        nodes, facts = nodes_of(bsym), facts_of(bsym)
        assert nodes is not None
        for node in nodes:
            if any(each.buffer not in known and each.buffer.constant is None for each in node.reads):
                raise CompileError(f"{bsym.sym.name.removeprefix('torch_')}() uses a tensor that torch keeps for it")
            known.update([each.buffer for each in node.writes])
        graph.nodes += nodes
        if facts.writes:
            written = {each.buffer: each for node in nodes for each in node.writes}
            graph.nodes += [Bump(written[buffer], times) for buffer, times in facts.writes if times]
    return graph


class _Declined:
    """Runs the lean callable on the inputs that a program or a compiled function has refused, and counts why."""

    def __init__(self, trace: core.TraceCtx, ambient: Modes | None, warns: bool) -> None:
        self.reasons = Counter[str]()
        self._trace, self._ambient, self._warns = trace, ambient, warns

    @functools.cached_property
    def lean(self) -> Callable[..., Any]:
        cheap = core.with_body(self._trace, map(cheapen, core.body_of(self._trace)), "fastexec")
        return undoing(write_function(cheap, self._ambient), undone_by_python(cheap.args, core.body_of(self._trace)))

    def __call__(self, reason: str, inputs: tuple[Any, ...]) -> Any:
        result = self.lean(*inputs)
        self.reasons[reason or "a mode was watching"] += 1
        if reason and self._warns and self.reasons[reason] == 1:
            warnings.warn(f"fastexec runs some calls operation by operation: {reason}.", RuntimeWarning, stacklevel=2)
        return result


class Region:
    """A run of a trace's calls that is compiled and called as one.

    `engine` is what is to run it, and once `function` has been asked for, what does.
    """

    def __init__(self, trace: core.TraceCtx, engine: Engine, ambient: Modes | None, settings: Settings) -> None:
        self.trace, self.engine = trace, engine
        self.name: str = trace.siginfo().name
        self.program: Program | PhasedProgram | None = None
        self.failure = ""
        self.compiled_calls = 0
        #: What its program leaves to torch.compile on a device, as the texts of `subgraph_of`.
        self.subgraphs: list[str] = []
        self.declined = _Declined(trace, ambient, settings.executor.compiles)
        self._source = ""
        self._ambient, self._settings = ambient, settings

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*inputs)

    @property
    def calls(self) -> list[core.BoundSymbol]:
        return core.body_of(self.trace)

    @property
    def is_compiled(self) -> bool:
        return self.engine is not Engine.LEAN

    @property
    def build_options(self) -> dict[str, bool]:
        """The keyword arguments of `program_of` for its program."""
        return {"exact": not self._settings.executor.compiles, "disk_cache": self._settings.options.disk_cache}

    @property
    def function(self) -> Callable[..., Any]:
        return self._callables[0]

    @property
    def unchecked(self) -> Callable[..., Any]:
        """For a caller that has checked the inputs' types and layouts."""
        return self._callables[1]

    @property
    def consuming(self) -> Callable[..., Any] | None:
        """If there is one: a function of a list of the inputs, which it empties so that it can free them."""
        return self._callables[2]

    @functools.cached_property
    def _callables(self) -> Any:
        if self.is_compiled:
            try:
                return self._compile()
            except CompileError as error:
                self.engine, self.failure = Engine.LEAN, str(error)
                self._settings.report_uncompiled(self.failure)
        return self.declined.lean, self.declined.lean, None

    def _compile(self) -> Any:
        settings, graph = self._settings, graph_of(self.trace)
        if self.engine is Engine.INDUCTOR or (settings.executor.compiles and inductor.is_better_at(graph)):
            try:
                with settings.stage("torch.compile"):
                    function = self._through_inductor(graph)
                self.engine = Engine.INDUCTOR
                return function, function, None
            except CompileError:
                if self.engine is Engine.INDUCTOR:  # otherwise a program serves, as where there is no compiler
                    raise

        def build(graph: Graph) -> Program:
            graph = self._with_compiled_subgraphs(graph) if settings.executor.compiles else graph
            with settings.stage("building programs"):
                return program_of(graph, **self.build_options)

        self.program = PhasedProgram(graph, build) if depends_on_data(graph.nodes) else build(graph)
        return self.program.bind(self.declined, single=isinstance(self.trace.output, core.Proxy))

    def _with_compiled_subgraphs(self, graph: Graph) -> Graph:
        """If torch.compile fails, the program makes all the calls itself."""
        if all(node.is_on_host for node in graph.nodes if type(node) is AtenCall):
            return graph
        changed = with_subgraphs(graph)
        try:
            for text in subgraphs_in(changed):
                with self._settings.stage("torch.compile"):
                    subgraph_of(text).compile()
        except CompileError as error:
            cause = f"operations on a device are not fused, because {error}"
            self._settings.slow_paths[cause] = ""
            warnings.warn(f"fastexec takes a slow path: {cause}", SlowPathWarning, stacklevel=2)
            return graph
        self.subgraphs += subgraphs_in(changed)
        return changed

    def _through_inductor(self, graph: Graph) -> Callable[..., Any]:
        """The compiled function runs with autocast off, so a region that autocast acts on has its casts written out."""
        ambient = self._ambient
        if ambient and any((facts_of(bsym).modes or ambient).autocast for bsym in self.calls):
            function = with_explicit_casts(write_function(self.trace, ambient), graph.inputs, ambient)
        else:
            function = write_function(self.trace, None, writer=TraceWriter(for_dynamo=True))
        compiled, self._source = inductor.compiled(function, graph.inputs, self.declined), source_of(function)

        def counted(*inputs: Any) -> Any:
            self.compiled_calls += 1
            return compiled(*inputs)

        return counted

    @property
    def status(self) -> str:
        if not self.is_compiled:
            return f"lean, because {self.failure}" if self.failure else "lean"
        if self.program is None:
            return "compiled by torch.compile" if self._source else "not built yet"
        origin = "" if self.program.origin == "built" else f", from the {self.program.origin} cache"
        parts = f", with {len(self.subgraphs)} of its subgraphs by torch.compile" if self.subgraphs else ""
        return f"compiled to a native program{origin}{parts}"

    @property
    def source(self) -> str:
        """Its program, or what torch.compile was given."""
        names = [each.name for each in self.trace.args]
        subgraphs = "".join(f"\n{subgraph_of(text).source}" for text in self.subgraphs)
        if isinstance(self.program, PhasedProgram):
            return self.program.listing(self.name, names) + subgraphs
        return listing(self.name, self.program.data, names) + subgraphs if self.program else self._source
