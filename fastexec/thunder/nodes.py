"""The nodes that stand in autograd's graph for the operations of a program.

Autograd must not be able to tell the difference, so a node has edges to just the tensors that its outputs depend on,
and saves what eager saves. Its backward passes are recorded from the graph of the fakes when they are first needed.

Under `create_graph=True` the backward pass is recorded with a graph too. It is then a pass like the forward one: a
program, and nodes of its own for the next derivative. Nothing runs twice, so random draws and writes do no harm.

Where sizes are symbols, recording takes its decisions for the sizes of one example. A backward pass that is first
needed at other sizes is therefore recorded by a *twin*: the same node of a forward pass that is recorded for those.
"""

import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastexec.compat import batches, torch_autograd
from fastexec.compat import thunder_core as core
from fastexec.compat.dynamo_marks import never_traced
from fastexec.compat.torch_state import without_function_modes
from fastexec.errors import FallbackError
from fastexec.graph.calls import leaves
from fastexec.graph.differentiation import leaves_behind
from fastexec.source import define, tuple_of
from fastexec.thunder import node_source
from fastexec.thunder.builder import Builder
from fastexec.thunder.derivatives import Derivative, unwatched
from fastexec.thunder.groups import group_outputs, needs_grad, sources_of
from fastexec.thunder.nesting import Nesting, contiguous_nesting, nesting_of
from fastexec.thunder.partition import inputs_of, names_in, without_dead_code
from fastexec.thunder.pass_recorder import MOST_SIZES_KEPT, Conditions, Example, Sizes
from fastexec.thunder.rewrite import without_round_trips
from fastexec.thunder.saving import Views

logger = logging.getLogger("fastexec")

Gradients = Sequence[torch.Tensor | None]

_CANNOT_RECORD = (
    "fastexec cannot record this backward pass ({}). "
    "Pass fastexec_trace_backward=False to let torch's autograd record each operation."
)


class _Request(NamedTuple):
    """What tells one backward pass of a node from another."""

    nestings: tuple[Nesting | None, ...]  # of each output's gradient; None if it has none
    wanted: tuple[bool, ...]  # for each source, whether the engine has a use for its gradient
    #: Under `create_graph=True`, whether each output's gradient needs a gradient itself.
    with_graph: tuple[bool, ...] | None = None
    finds_nan: bool = False


@dataclass
class _BackwardPass:
    """How to serve a request."""

    derivative: Derivative
    run: Callable[..., Any]
    reads: set[int]  # the positions of the saved tensors that it needs
    conditions: Conditions | None = None  # None if it serves all the sizes that its node does
    nodes: Sequence["Node"] = ()  # for its results, under `create_graph=True`
    #: Each makes a leaf like one that the pass itself makes, as `once_differentiable` does in order to raise later.
    own_leaves: Sequence[Callable[[], torch.Tensor]] = ()


class Outline(NamedTuple):
    """What a node reads and keeps, for a Repeat that stands in for it."""

    sources: list[int]  # positions among the candidates
    outputs: list[int]  # positions among the results
    kept: list[tuple[core.Proxy, str]]  # as `Views.origin_of` gives them
    checked: int  # how many of the first must keep their version


class Node:
    """Makes the autograd node for some results of a pass, and runs that node's backward passes.

    `outputs` and `candidates` are fakes: the results by their position, and all that the pass may depend on. Call this
    `unwatched`. It raises if the usual backward pass cannot be recorded, unless it is `lenient`.
    `make_twin` makes this node again, for another example.
    """

    def __init__(
        self,
        builder: Builder,
        views: Views,
        outputs: dict[int, torch.Tensor],
        candidates: Sequence[Any],
        make_twin: Callable[[Example], "Node"],
        lenient: bool = False,
    ) -> None:
        self._builder, self._views, self._outputs, self._make_twin = builder, views, outputs, make_twin
        self._recorder = builder.lowering.recorder
        self._places = sources_of(list(outputs.values()), candidates)
        self._sources = [candidates[at] for at in self._places]
        self._plans: dict[_Request, list[_BackwardPass]] = {}
        self._chosen: dict[tuple[_Request, Sizes], _BackwardPass] = {}
        self._need_fixed_sizes: set[_Request] = set()
        #: The callables of plain backward passes, by the strides of the gradients and the values of the symbols.
        self._backwards: dict[tuple[Any, ...], Callable[..., Any]] = {}
        fakes = list(outputs.values())
        dense = tuple(contiguous_nesting(each.ndim) for each in fakes)
        self._usual_request = _Request(dense, (True,) * len(self._sources))
        self._usual: tuple[Derivative, core.TraceCtx] | None = None
        try:
            derivative = self._record(self._usual_request)
        except Exception:
            if not lenient:
                raise
            derivative = None  # as in eager, the error waits for a backward pass that comes this way
        body, output = self._body(derivative, derivative.trace.output) if derivative else ([], ())
        grads = names_in(derivative.trace.args if derivative else ())
        read = [each for each in inputs_of(body) if each.name not in grads]
        saved, attributes = map(views.roots, builder.lowering.saved_behind(fakes))
        unchecked = (names_in(attributes) | views.unversioned) - (names_in(saved) - views.unversioned)
        kept = list({each.name: each for each in (*read, *saved)}.values())
        #: The tensors whose versions autograd checks. Then come numbers, tensors that eager does not, and symbols.
        self._checked = [each for each in kept if isinstance(each, core.TensorProxy) and each.name not in unchecked]
        placed = names_in((*self._checked, *self._recorder.symbol_proxies))
        others = [each for each in kept if each.name not in placed]
        self._kept = [*self._checked, *others, *self._recorder.symbol_proxies]
        if derivative:
            inputs = (*self._kept, *derivative.trace.args)
            self._usual = derivative, builder.backward_trace(derivative.trace, inputs, body, output)

    @property
    def needs(self) -> list[core.Proxy]:
        """The inputs and the intermediate values of its pass that it saves."""
        return [self._views.origin_of(each)[0] for each in self._kept]

    def outline(self) -> Outline:
        kept = list(map(self._views.origin_of, self._kept))
        return Outline(self._places, list(self._outputs), kept, len(self._checked))

    def plain_pass(self, present: Sequence[bool]) -> core.TraceCtx | None:
        """The calls of a backward pass, which takes what is kept and then contiguous gradients of these outputs."""
        if self._usual is None:
            return None
        nestings = [each if flag else None for each, flag in zip(self._usual_request.nestings, present, strict=True)]
        request = self._usual_request._replace(nestings=tuple(nestings))
        with self._builder.settings.stage("building callables"), without_function_modes(), unwatched():
            derivative = self._usual[0] if all(present) else self._record(request)
        body, output = self._body(derivative, derivative.trace.output)
        return core.assemble(derivative.trace, "backward", (*self._kept, *derivative.trace.args), body, output, "torch")

    def bind(self, values: Sequence[Any], results: range) -> None:
        """Write `attach(values, sources)`, which gives the outputs among `values` their node.

        `values` has the proxies of the inputs, of the `results` and of what else the pass returns, as it will have
        their tensors. `sources` will have the tensors of the candidates.
        """
        place = {each.name: at for at, each in reversed(list(enumerate(values))) if isinstance(each, core.Proxy)}

        def kept(proxy: core.Proxy) -> str:
            origin, alias = self._views.origin_of(proxy)
            # A result that its own node held would be a cycle, and one of another node could close a cycle.
            is_result = place[origin.name] in results and isinstance(proxy, core.TensorProxy)
            return f"values[{place[origin.name]}]{alias or ('.detach()' if is_result else '')}"

        count, positions = len(self._checked), {each.name: at for at, each in enumerate(self._checked)}
        #: For each source, where it is among the saved tensors, if it is.
        self._saved_at = [positions.get(self._builder.lowering.proxy_of(each).name) for each in self._sources]
        grads = [f"grad{at}" for at in self._outputs]
        strides = list(map(_strides_in_source, grads, self._outputs.values()))
        symbols = len(self._recorder.symbol_proxies)
        text = {
            "checked": ", ".join(map(kept, self._checked)),
            "unchecked": tuple_of(map(kept, self._kept[count:])),
            "outputs": tuple_of(f"values[{results[at]}]" for at in self._outputs),
            "edges": tuple_of(
                f"None if sources[{at}].is_leaf else edge_to{at}(sources[{at}])" if saved_at is None else "None"
                for at, saved_at in zip(self._places, self._saved_at, strict=True)
            ),
            "sources": ", ".join(f"sources[{at}]" for at in self._places),
            "grads": ", ".join(grads),
            "key": tuple_of([*strides, f"*ctx.unchecked[-{symbols}:]"] if symbols else strides),
            "saved": "ctx.saved_tensors" if count else "()",
            "given": grads[0] if len(grads) == 1 else f"*[each for each in {tuple_of(grads)} if each is not None]",
        }
        bindings = {
            **node_source.BINDINGS,
            "backwards": self._backwards,
            "unusual": self._unusual,
            "in_part": self._in_part,
        }
        forward = define("forward", node_source.FORWARD.format(**text), {})
        # Autograd may call it from inside a function that was given to torch.compile.
        self._backward = never_traced(define("backward", node_source.BACKWARD.format(**text), bindings))
        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        apply = torch_autograd.fast_apply(type("Fastexec", (torch.autograd.Function,), methods))
        edge_makers = {f"edge_to{at}": torch_autograd.edge_maker() for at in self._places}
        self.attach = define("attach", node_source.ATTACH.format(**text), {**edge_makers, "apply": apply})

    def _unusual(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        """Any backward pass but a plain one whose gradients have strides that were seen before."""
        grads = tuple([None if each is None else _made_plain(each) for each in grads])
        if all(each is None for each in grads):
            return (None,) * (2 + len(self._sources))
        # Without a usual pass, some source has no derivative. That is an error only if the engine wants it.
        if torch.is_grad_enabled() or torch.is_anomaly_enabled() or self._usual is None:
            return self._in_part(ctx, *grads)
        sizes, strides = self._sizes_in(ctx), [None if each is None else each.stride() for each in grads]
        plan = self._plan(self._usual_request._replace(nestings=_nestings_of(grads)), sizes)
        if len(self._backwards) >= MOST_SIZES_KEPT:
            self._backwards.clear()
        self._backwards[*strides, *sizes] = plan.run
        return self._backward(ctx, *grads)

    def _sizes_in(self, ctx: Any) -> Sizes:
        return ctx.unchecked[len(ctx.unchecked) - len(self._recorder.symbol_proxies) :]

    def _in_part(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        """Compute only the gradients that the engine wants, and touch only the saved tensors that these need."""
        wanted = tuple([torch_autograd.will_run(node) for node, _ in ctx.next_functions])
        if not any(wanted):
            return (None,) * (2 + len(wanted))
        saved = torch_autograd.saved_tensor_reader(ctx)
        serve = functools.partial(self._serve, ctx, saved, wanted)
        # A node cannot be made for a batched tensor.
        found = iter(batches.row_by_row(serve, grads) if torch.is_grad_enabled() else serve(grads))
        return None, None, *[next(found) if is_wanted else None for is_wanted in wanted]

    def _serve(
        self, ctx: Any, saved: Callable[[int], torch.Tensor], wanted: tuple[bool, ...], grads: Gradients
    ) -> Gradients:
        with_graph = tuple([each is not None and each.requires_grad for each in grads])
        finds_nan = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        request = _Request(_nestings_of(grads), wanted, with_graph if torch.is_grad_enabled() else None, finds_nan)
        plan = self._plan(request, self._sizes_in(ctx))
        given = [each for each in grads if each is not None]
        checked = [saved(at) if at in plan.reads else None for at in range(len(self._checked))]
        values: list[Any] = [*checked, *ctx.unchecked, *given]
        first, count = len(values), len(plan.derivative.found)
        with torch.no_grad():
            values += plan.run(list(values))
        for complaint, tensor in zip(plan.derivative.nan_complaints, values[first + count :], strict=False):
            if tensor.isnan().any():
                raise RuntimeError(complaint)
        if plan.nodes:
            # A gradient may be a view, an input, or the same tensor as another. A node's output must be none of these.
            values[first : first + count] = [each if each is None else each.detach() for each in values[first:][:count]]
            sources = [*self._real_sources(ctx, saved, plan), *given, *(make() for make in plan.own_leaves)]
            for node in plan.nodes:
                node.attach(values, sources)
        return values[first : first + count]

    def _real_sources(
        self, ctx: Any, saved: Callable[[int], torch.Tensor], plan: _BackwardPass
    ) -> list[torch.Tensor | None]:
        """For each source that the nodes of `plan` have, a tensor whose gradient goes where the source's does."""
        used = {at for node in plan.nodes for at in node._places}

        def source(at: int, node: Any) -> torch.Tensor:
            if torch_autograd.is_accumulator(node):
                return node.variable
            saved_at = self._saved_at[at]
            edge = ctx.edges[at] if saved_at is None else saved(saved_at)
            return torch.empty(0) if edge is None else edge  # None: a leaf that needs no gradient after all

        return [source(at, node) if at in used else None for at, (node, _) in enumerate(ctx.next_functions)]

    def _plan(self, request: _Request, sizes: Sizes) -> _BackwardPass:
        if plan := self._chosen.get((request, sizes)):
            return plan
        with self._builder.settings.stage("building callables"):
            plans = self._plans.setdefault(request, [])
            plan = next((each for each in plans if not each.conditions or each.conditions.admit(sizes)), None)
            if plan is None:
                with without_function_modes(), unwatched():
                    plans.append(plan := self._best_plan(request, sizes))
            if len(self._chosen) >= MOST_SIZES_KEPT:
                self._chosen.clear()
            self._chosen[request, sizes] = plan
        return plan

    def _best_plan(self, request: _Request, sizes: Sizes) -> _BackwardPass:
        """One with symbols if that works, and else one for just these sizes."""
        if self._usual and request == self._usual_request:
            derivative, trace = self._usual
            return _BackwardPass(derivative, self._builder.backward_callable(trace), set(range(len(self._checked))))
        if self._recorder.example.is_fixed:
            return self._make_plan(request)
        if request not in self._need_fixed_sizes:
            try:
                return self._for(Example(sizes))._make_plan(request)
            except (Warning, FallbackError):
                raise
            except Exception:  # if the symbols are not to blame, it comes again below
                logger.debug("a backward pass is not recorded with symbols", exc_info=True)
                self._need_fixed_sizes.add(request)
        return self._for(Example(sizes, is_fixed=True))._make_plan(request)

    def _for(self, example: Example) -> "Node":
        """This node or a twin, which is recorded for `example` and can work with what this one saves."""
        node = self if example == self._recorder.example else self._make_twin(example)
        if node._labels() != self._labels():
            raise RuntimeError(_CANNOT_RECORD.format("at these sizes, its forward pass would save other tensors"))
        return node

    def _labels(self) -> tuple[Hashable, ...]:
        kept = [(self._recorder.labels.get(each.name), how) for each, how in map(self._views.origin_of, self._kept)]
        return len(self._checked), *self._places, *kept

    def _make_plan(self, request: _Request) -> _BackwardPass:
        builder = self._builder
        try:
            derivative = self._record(request)
        except (Warning, FallbackError):  # as the user has asked
            raise
        except Exception as error:
            raise RuntimeError(_CANNOT_RECORD.format(f"{type(error).__name__}: {error}")) from error
        inputs, results = [*self._kept, *derivative.trace.args], derivative.trace.output
        views = self._views.with_pass(derivative.trace, inputs)
        candidates = [*self._sources, *derivative.grads]
        known = set(map(id, candidates))
        own_leaves = [each for each in leaves_behind(filter(needs_grad, derivative.found)) if id(each) not in known]
        candidates += own_leaves
        nodes: list[Node] = []
        for group in group_outputs(derivative.found, candidates):
            make_twin = functools.partial(self._node_of_twin, request, len(nodes))
            outputs = {at: derivative.found[at] for at in group}
            nodes.append(Node(builder, views, outputs, candidates, make_twin, lenient=True))
        needs = {each.name: each for node in nodes for each in node.needs}
        present = names_in(inputs)
        returned = (*results, *(each for name, each in needs.items() if name not in present))
        body, output = self._body(derivative, returned)
        reads = names_in((*inputs_of(body), *leaves(output))) | set(needs)
        if missing := reads - present - names_in(each for bsym in body for each in bsym.flat_proxy_outs):
            raise RuntimeError(_CANNOT_RECORD.format(f"it needs {', '.join(missing)}, which was not saved"))
        # What is saved is returned on its own, even if it is a result too.
        values = [*inputs, *[None] * len(results), *returned[len(results) :]]
        for node in nodes:
            node.bind(values, range(len(inputs), len(inputs) + len(derivative.found)))
        trace = builder.backward_trace(derivative.trace, inputs, body, output)
        positions = {at for at, each in enumerate(self._checked) if each.name in reads}
        leaf_makers = list(map(_maker_of_leaves_like, own_leaves))
        conditions = self._recorder.conditions()
        return _BackwardPass(derivative, builder.backward_callable(trace), positions, conditions, nodes, leaf_makers)

    def _node_of_twin(self, request: _Request, position: int, example: Example) -> "Node":
        return self._for(example)._make_plan(request).nodes[position]

    def _record(self, request: _Request) -> Derivative:
        """An output that has no gradient is left out: zeros could turn into NaN."""
        fakes, flags = self._outputs.values(), request.with_graph or (False,) * len(self._outputs)
        described = zip(fakes, request.nestings, flags, strict=True)
        given = [(fake, nesting, flag) for fake, nesting, flag in described if nesting is not None]
        sources = [each for each, is_wanted in zip(self._sources, request.wanted, strict=True) if is_wanted]
        return self._builder.lowering.backward(given, sources, request.with_graph is not None, request.finds_nan)

    def _body(self, derivative: Derivative, output: Any) -> tuple[list[core.BoundSymbol], Any]:
        """Views are made again rather than saved: they cost nothing inside a compiled region, and many cancel out."""
        body, output = without_round_trips([*self._views.calls, *core.body_of(derivative.trace)], output)
        return without_dead_code(body, names_in(leaves(output))), output


def _strides_in_source(grad: str, output: torch.Tensor) -> str:
    """An expression for the strides of the variable `grad`, which is false unless that gradient is plain."""
    is_resolved = f" and not {grad}.is_conj()" if output.is_complex() else ""
    return f"None if {grad} is None else {grad}.layout is strided{is_resolved} and {grad}.stride()"


def _made_plain(grad: torch.Tensor) -> torch.Tensor:
    return grad.resolve_conj() if grad.layout is torch.strided else grad.to_dense()


def _nestings_of(grads: Gradients) -> tuple[Nesting | None, ...]:
    return tuple([None if each is None else nesting_of(each.shape, each.stride()) for each in grads])


def _maker_of_leaves_like(fake: torch.Tensor) -> Callable[[], torch.Tensor]:
    shape = tuple(map(int, fake.shape))
    return functools.partial(torch.empty, shape, dtype=fake.dtype, device=fake.device, requires_grad=True)
