"""Traces a call for an export: along every path through its branches on data, with its free sizes as symbols."""

import dataclasses
import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from fastexec import interrupts
from fastexec.codegen.encoding import Encoder
from fastexec.compat import thunder_core as core
from fastexec.entry import methods
from fastexec.errors import CompileError, ExportError, LongLoop
from fastexec.exporter.examples import Examples, Port
from fastexec.frontend.python.call import ExitRules, Failed, Location, Request, Traced, capture
from fastexec.frontend.python.tracer import Language
from fastexec.graph import branches
from fastexec.graph.calls import facts_of, leaves, name_of, nodes_of
from fastexec.graph.evaluation import FailsOnData
from fastexec.graph.nodes import Bump, Commit, Graph
from fastexec.graph.size_formulas import evaluate, origins_of_symbols
from fastexec.graph.values import Size, Value
from fastexec.guards.records import Guard
from fastexec.guards.sources import Fetch, Source
from fastexec.progress import collecting_once
from fastexec.thunder.partition import names_in
from fastexec.thunder.regions import graph_of

#: A loop is unrolled up to this many operations. A loop over layers, each with weights of its own, has no such limit.
MOST_UNROLLED = 20_000
#: For one set of sizes: the ways through the branches on data, and the branches on one way.
MOST_PATHS, MOST_BRANCHES = 32, 64
_LANGUAGE = Language(dict(methods.LOOKASIDES), lambda function: False, exact=False, native=True, measures_sizes=False)


def refusal(cause: str, location: Location, remedy: str) -> ExportError:
    where = f" at {location[0]}:{location[1]}" if location else ""
    return ExportError(f"The function cannot be exported{where}, because {cause}. To export it, {remedy}.")


@dataclass
class Branch:
    outcome: bool
    location: Location
    follows_draw: bool
    error: str = ""  # what the function raises on the other side, if it does


@dataclass
class Trace:
    """One path through the function, for the sizes that meet the graph's conditions."""

    graph: Graph  # its inputs are the arguments, in the order of the ports
    outside: list[tuple[Source, torch.Tensor, Value]]  # the other tensors that it uses
    branches: list[Branch]
    traced: Traced
    guards: list[Guard]
    fetch: Fetch
    tensors: list[torch.Tensor]  # the arguments that it was traced on
    #: The free sizes that it serves at only one value above 1, each with the cause if one is known.
    fixed: dict[str, str] = field(default_factory=dict)

    def admits(self, tensors: list[torch.Tensor]) -> bool:
        inputs = self.graph.inputs
        values = {symbol: origin.read(tensors) for symbol, origin in origins_of_symbols(inputs).items()}
        shapes = [tuple(evaluate(size, values) for size in each.sizes) for each in inputs]
        fits = shapes == [tuple(each.shape) for each in tensors]
        return fits and all(evaluate(each, values) for each in self.graph.conditions)


class Explorer:
    """Makes the traces of one function."""

    def __init__(self, fn: Any, examples: Examples) -> None:
        self._fn, self._examples = fn, examples

    def traces_of(self, tensors: list[torch.Tensor]) -> list[Trace]:
        """One for each path. If the sizes cannot stay free, the traces are for just these. Raises ExportError."""
        free = {
            id(tensor): _free_sizes(port, tensor) for tensor, port in zip(tensors, self._examples.ports, strict=True)
        }
        if not any(free.values()):
            return self._paths(tensors, {})
        try:
            return self._paths(tensors, free)
        except ExportError as error:
            traces, cause = self._paths(tensors, {}), str(error).removeprefix("The function cannot be exported")
            for trace in traces:
                trace.fixed = {name: f"It cannot be free{cause}" for each in free.values() for name in each.values()}
            return traces

    def _paths(self, tensors: list[torch.Tensor], free: dict[int, dict[Hashable, str]]) -> list[Trace]:
        first = self._trace(tensors, free, ())
        if isinstance(first, Failed):
            raise _refusal_of(first)
        traces, pending = [first], [(first, 0)]
        while pending:
            trace, known = pending.pop()
            for at, branch in enumerate(trace.branches[known:], known):
                assumed = (*(each.outcome for each in trace.branches[:at]), not branch.outcome)
                other = self._trace(tensors, free, assumed)
                if isinstance(other, Failed):
                    branch.error = _error_on_other_side(other)
                    continue
                if branch.follows_draw:  # the other side would run from the start, and draw again
                    raise refusal("it branches on data after a random draw", branch.location, "use torch.where")
                other.branches[:at] = trace.branches[:at]
                traces.append(other)
                pending.append((other, at + 1))
                if len(traces) > MOST_PATHS:
                    cause = f"it has more than {MOST_PATHS} paths through its branches on data"
                    raise refusal(cause, branch.location, "use torch.where, and loops with a fixed number of trips")
        return traces

    def _trace(
        self, tensors: list[torch.Tensor], free: dict[int, dict[Hashable, str]], assumed: tuple[bool, ...]
    ) -> Trace | Failed:
        args = self._examples.args_of(tensors)
        never = lambda given: False  # noqa: E731
        request = Request(self._fn, args, {}, never, None, _LANGUAGE, assumed=assumed)
        rules = ExitRules(never, never, never, MOST_BRANCHES, MOST_UNROLLED, long_loops=set())
        varying = (lambda source, tensor: free.get(id(tensor), {})) if free else None
        captured = None
        while captured is None:  # a signal's handler may end the block without raising
            with interrupts.held(), collecting_once():
                captured = capture(dataclasses.replace(request, exits=rules, varying_sizes=varying))
        guards, traced = captured
        if isinstance(traced, Failed):
            return traced
        body, fetch = _needed_calls(traced.trace), Fetch(args, {})
        trace = Trace(_graph_of(traced.trace, body), [], _branches_in(body), traced, guards, fetch, tensors)
        self._sort_inputs(trace, free)
        return trace

    def _sort_inputs(self, trace: Trace, free: dict[int, dict[Hashable, str]]) -> None:
        """Leave just the arguments as the graph's inputs, all of them, and add the conditions on their sizes."""
        graph, size_conditions = trace.graph, trace.traced.size_conditions
        arguments: dict[int, Value | None] = dict.fromkeys(map(id, trace.tensors))
        for source, value in zip(trace.traced.inputs, graph.inputs, strict=True):
            given = trace.fetch(source)
            if id(given) in arguments:
                arguments[id(given)] = value
            elif isinstance(given, torch.Tensor) and not source.from_arguments:
                trace.outside.append((source, given, value))
            else:
                raise refusal(f"it computes with {source.label}", None, "make that a tensor argument or a buffer")
        graph.conditions = list(size_conditions.graph.conditions) if size_conditions else []
        graph.inputs = [
            arguments[id(each)] or _unused_argument(each, free.get(id(each), {}), graph.conditions)
            for each in trace.tensors
        ]
        try:
            Encoder(Graph(graph.inputs, [], [], graph.conditions))
        except CompileError as error:
            raise refusal(str(error), None, "compute with sizes only as integers") from None
        for source, _, dim in size_conditions.pinned if size_conditions else ():
            trace.fixed[free[id(trace.fetch(source))][dim]] = (
                "The function, or an operator in it, needs its very value."
            )


def _free_sizes(port: Port, tensor: torch.Tensor) -> dict[Hashable, str]:
    return {dim: size for dim, size in enumerate(port.sizes) if isinstance(size, str) and tensor.size(dim) > 1}


def _unused_argument(tensor: torch.Tensor, free: dict[Hashable, str], conditions: list[Size]) -> Value:
    """It may still be returned. Adds to `conditions` that its free sizes are at least 2, as the passes assume."""
    symbols = {dim: sympy.Dummy(name, integer=True, positive=True) for dim, name in free.items()}
    conditions += [sympy.Lt(1, each, evaluate=False) for each in symbols.values()]
    return Value.fresh([symbols.get(dim, size) for dim, size in enumerate(tensor.shape)], tensor.dtype)


def _refusal_of(failed: Failed) -> ExportError:
    if isinstance(failed.error, LongLoop):
        cause = f"its loop would unroll to more than {MOST_UNROLLED:,} operations"
        return refusal(cause, failed.location, "export the body of the loop, and call that in a loop")
    if failed.may_be_users_error:
        return refusal(failed.error.cause, failed.location, "see first that it runs on the examples")
    return refusal(failed.error.cause, failed.location, failed.error.remedy.replace("jitted", "exported"))


def _error_on_other_side(failed: Failed) -> str:
    """What the program is to say where the function raises. If it only cannot be traced, the export is refused."""
    if not failed.may_be_users_error or isinstance(failed.error, FailsOnData):
        raise _refusal_of(failed)
    where = f" at {os.path.basename(failed.location[0])}:{failed.location[1]}" if failed.location else ""
    error = failed.error.cause.rpartition("tracing it raised ")[2]
    is_known = error != failed.error.cause
    return f"for these inputs the function raises{where}" + (f" {error[:300].rstrip('.')}" if is_known else "")


def _needed_calls(trace: core.TraceCtx) -> list[core.BoundSymbol]:
    needed, kept = names_in(leaves(trace.output)), []
    for bsym in reversed(core.body_of(trace)):
        if facts_of(bsym).must_run or needed & names_in(bsym.flat_proxy_outs):
            kept.append(bsym)
            needed |= names_in(bsym.flat_proxy_args)
    return kept[::-1]


def _graph_of(trace: core.TraceCtx, body: list[core.BoundSymbol]) -> Graph:
    remedy = "write that with torch's operators, or do it outside the exported function"
    for bsym in body:
        if nodes_of(bsym) is None:
            facts, name = facts_of(bsym), name_of(getattr(bsym.sym, "function", bsym.sym))
            raise refusal(f"{name}() {facts.obstacle or 'cannot be part of a program'}", facts.location, remedy)
    try:
        graph = graph_of(core.with_body(trace, body, "fastexec"))
    except CompileError as error:
        raise refusal(str(error), None, remedy) from None
    # These two are for Python's sake: its tensors' versions, and its handlers of exceptions.
    graph.nodes = [node for node in graph.nodes if type(node) not in (Bump, Commit)]
    devices = {each.device.type for node in graph.nodes for each in (*node.reads, *node.writes)}
    if others := devices - {"cpu"}:
        raise refusal(f"it has tensors on {others.pop()}", None, "move the model to the CPU")
    return graph


def _branches_in(body: list[core.BoundSymbol]) -> list[Branch]:
    found, has_drawn = [], False
    for bsym in body:
        facts = facts_of(bsym)
        has_drawn |= facts.random
        if getattr(bsym.sym, "function", None) is not branches.expect:
            continue
        if type(outcome := bsym.args[1]) is not bool:
            cause = "Python code needs the very value of an integer in a tensor"
            raise refusal(cause, facts.location, "compare it, or index a tensor with it")
        found.append(Branch(outcome, facts.location, has_drawn))
    return found
