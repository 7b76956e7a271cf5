"""Joins a traced forward pass and its backward passes to autograd, with one node for each separate graph."""

import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.codegen.lean import write_function
from fastexec.compat import dynamo, torch_autograd, torch_tensors
from fastexec.compat import thunder_core as core
from fastexec.compat.torch_state import without_function_modes
from fastexec.errors import Untraceable
from fastexec.graph.calls import facts_of, layout_of, leaves
from fastexec.source import define, tuple_of
from fastexec.state import Modes, entered, no_autocast
from fastexec.thunder.derivatives import BELOW, Lowering, unwatched
from fastexec.thunder.fusion import callable_of, fuse, sole_region
from fastexec.thunder.partition import inputs_of, names_in, without_dead_code
from fastexec.thunder.rewrite import without_round_trips
from fastexec.thunder.settings import Settings

_CANNOT_RUN_AGAIN = (
    "fastexec cannot differentiate this backward pass: create_graph=True runs the forward pass again, but that draws "
    "random numbers, modifies its inputs, or has an input that was since modified or freed. "
    "Pass fastexec_trace_backward=False to let torch's autograd record each operation."
)
_METHODS = {
    "forward": """\
def forward(ctx, values, *sources):
    ctx.save_for_backward({tensors})
    ctx.set_materialize_grads(False)
    ctx.numbers = {numbers}
    ctx.loose = [{loose}]
    return {outputs}
""",
    "backward": """\
def backward(ctx, {grads}):
    run = backwards.get({key})
    if run is None or is_grad_enabled():
        return unusual(ctx, {grads})
    inputs = [{inputs}{given}]
    if release_saved_tensors(ctx):
        ctx.loose = None
    return None, *run(inputs)
""",
}
_BINDINGS = {
    **{each.__name__: each for each in (torch.is_grad_enabled, torch_autograd.release_saved_tensors)},
    **{"version_of": torch_tensors.version_of, "weak": weakref.ref, "strided": torch.strided},
}


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Link:
    """Runs `trace`, whose outputs share no memory, without autograd's bookkeeping inside it.

    `needs_grad` is for its inputs and `wanted` for its outputs. `on_pass` is told of each callable that is built: the
    forward pass now, backward passes when first needed.
    """

    def __init__(
        self,
        trace: core.TraceCtx,
        needs_grad: Sequence[bool],
        wanted: Sequence[bool],
        ambient: Modes,
        settings: Settings,
        on_pass: Callable[[Any], None],
    ) -> None:
        self.needs_grad, self.ambient, self.settings, self.on_pass = needs_grad, ambient, settings, on_pass
        self.lowering = lowering = Lowering(trace, ambient, needs_grad)
        groups = lowering.groups(wanted)
        if not settings.executor.compiles and (name := lowering.inexactness(groups)):
            raise Untraceable(f"only autograd gives the very bits of {name}", "use compile=True")
        self.unlinked = write_function(trace, ambient)  # with autograd recording each operation
        self.attention_choice = torch_autograd.attention_choice()
        body, inputs, outputs = core.body_of(lowering.forward), lowering.forward.args, lowering.forward.output
        written = {buffer for bsym in body for buffer, _ in facts_of(bsym).writes}
        self._written = [at for at, each in enumerate(inputs) if layout_of(each).buffer in written]
        if any(needs_grad[at] for at in self._written):
            raise Untraceable("a tensor from outside that needs a gradient is written to")
        self.can_run_again = not (self._written or any(facts_of(bsym).random for bsym in body))
        self.backward_traces: list[core.TraceCtx] = []
        nodes = [_Node(self, group) for group in groups]
        present = names_in((*inputs, *outputs))
        saved = {each.name: each for node in nodes for each in node.saved if each.name not in present}
        returned = (*outputs, *saved.values())
        body = without_dead_code(body, names_in(returned))
        forward = core.assemble(lowering.forward, "forward", inputs, body, returned, "fastexec, with what to save")
        self.forward_traces = self.fused(forward, ambient)
        views = names_in(proxy for bsym in body if facts_of(bsym).is_view for proxy in bsym.flat_proxy_outs)
        self.function = self._make_function(nodes, [*inputs, *returned], views)

    def fused(self, trace: core.TraceCtx, ambient: Modes) -> list[core.TraceCtx]:
        fused = fuse(trace, ambient, self.settings)
        return [trace, fused, *self.settings.post_optimise(fused)]

    def _overlaps(self, inputs: Sequence[Any]) -> bool:
        storages = [isinstance(each, torch.Tensor) and torch_tensors.storage_id(each) for each in inputs]
        uses = Counter(storages)
        return any(uses[storages[position]] > 1 for position in self._written)

    def _make_function(self, nodes: list["_Node"], values: list[core.Proxy], views: set[str]) -> Callable[..., Any]:
        self.on_pass(forward := callable_of(self.forward_traces[-1], self.ambient))
        first, count = len(self.lowering.forward.args), len(self.lowering.forward.output)
        # Autograd forbids in-place changes to a view that a Function returns.
        detached = [at for at in range(first, first + count) if values[at].name in views]
        applications = [node.application(values, first) for node in nodes]

        def forward_pass(*inputs: Any) -> Sequence[Any]:
            values = [*inputs, *forward(*inputs)]
            for at in detached:
                values[at] = values[at].detach()
            for apply, sources_of in applications:
                apply(values, *sources_of(inputs))
            return values[first : first + count]

        if not self._written:
            return forward_pass
        return lambda *inputs: (self.unlinked if self._overlaps(inputs) else forward_pass)(*inputs)


class _Node:
    """What autograd knows of some outputs."""

    def __init__(self, link: Link, outputs: list[int]) -> None:
        self._link, self._outputs, self._sources = link, outputs, link.lowering.sources(outputs)
        self._recorded, needed = self._record(dict.fromkeys(outputs))
        self.saved = sorted(needed, key=lambda proxy: not isinstance(proxy, core.TensorProxy))  # numbers last
        self._usual_traces = self._traces(*self._recorded)
        link.backward_traces += self._usual_traces
        #: By the strides of the gradients. An output that has none is left out: zeros could turn into NaN.
        self._backwards: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def _record(self, strides: dict[int, Any]) -> tuple[Any, list[core.Proxy]]:
        """A backward pass, and the values that it takes from forward."""
        lowering = self._link.lowering
        backward = lowering.backward(strides, self._sources)
        views = [bsym for bsym in core.body_of(lowering.forward) if facts_of(bsym).is_view]
        # Views are made again rather than saved: they cost nothing inside a compiled region, and many cancel out.
        body, output = without_round_trips([*views, *core.body_of(backward)], backward.output)
        body, grads = without_dead_code(body, names_in(leaves(output))), names_in(backward.args)
        return (backward, body, output), [proxy for proxy in inputs_of(body) if proxy.name not in grads]

    def _traces(self, like: core.TraceCtx, body: list[core.BoundSymbol], output: Any) -> list[core.TraceCtx]:
        trace = core.assemble(like, "backward", (*self.saved, *like.args), body, output, "torch's derivatives")
        return self._link.fused(trace, BELOW)

    def _build_backward(self, key: tuple[Any, ...]) -> None:
        link = self._link
        with link.settings.stage("building callables"), without_function_modes(), unwatched():
            if key in self._backwards:
                return
            traces = self._usual_traces
            if key != tuple(layout_of(each).strides for each in self._recorded[0].args):
                given = {at: strides for at, strides in zip(self._outputs, key, strict=True) if strides is not None}
                traces = self._traces(*self._record(given)[0])
                link.backward_traces += traces
            link.on_pass(backward := callable_of(traces[-1], BELOW, consumes_list=True))
            backward = backward if sole_region(traces[-1]) else torch_autograd.below_autograd(backward)
            self._backwards[key] = no_autocast(backward)

    def _differentiate_again(self, inputs: Sequence[Any], grads: Sequence[torch.Tensor | None]) -> Sequence[Any]:
        """Under `create_graph=True` the gradients need a graph, so forward is run again with one."""
        # A view of its own stops each gradient at this input, even if another input was computed from it.
        inputs = [each.view_as(each) if isinstance(each, torch.Tensor) else each for each in inputs]
        with entered(self._link.ambient), self._link.attention_choice():
            outputs = self._link.unlinked(*inputs)
        given = [(outputs[at], grad) for at, grad in zip(self._outputs, grads, strict=True) if grad is not None]
        outputs, output_grads = zip(*given, strict=True)
        wanted = [inputs[at] for at in self._sources]
        return torch.autograd.grad(outputs, wanted, output_grads, create_graph=True, allow_unused=True)

    def application(self, values: list[core.Proxy], first: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """What makes the node, given the inputs and results of forward, and what picks its other arguments."""
        link, place = self._link, {proxy.name: at for at, proxy in reversed(list(enumerate(values)))}
        saved, outputs = [place[each.name] for each in self.saved], [first + at for at in self._outputs]
        unsaved = [at for at in range(first) if at not in saved and link.can_run_again]
        tensors, loose = ([at for at in part if isinstance(values[at], core.TensorProxy)] for part in (saved, unsaved))
        numbers = [at for at in (*saved, *unsaved) if at not in (*tensors, *loose)]

        def inputs_again(ctx: Any) -> list[Any]:
            if not link.can_run_again or ctx.loose is None:
                raise RuntimeError(_CANNOT_RUN_AGAIN)
            found = dict(
                zip((*tensors, *numbers), (*(ctx.saved_tensors if tensors else ()), *ctx.numbers), strict=True)
            )
            for at, kept, version in zip(loose, ctx.loose[::2], ctx.loose[1::2], strict=True):
                found[at] = kept() if isinstance(kept, weakref.ref) else kept
                if found[at] is None or torch_tensors.version_of(found[at]) != version:
                    raise RuntimeError(_CANNOT_RUN_AGAIN)
            return [found[at] for at in range(first)]

        def unusual(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            grads = tuple([each if each is None or each.layout is torch.strided else each.to_dense() for each in grads])
            if all(each is None for each in grads):
                return (None,) * (1 + len(self._sources))
            if torch.is_grad_enabled():
                return None, *self._differentiate_again(inputs_again(ctx), grads)
            self._build_backward(tuple([None if each is None else each.stride() for each in grads]))
            return functions["backward"](ctx, *grads)

        # Holding another node's output could close a cycle.
        foreign = set(range(first, first + len(link.lowering.forward.output))).difference(outputs)
        grads = [f"grad{at}" for at in self._outputs]
        text = {
            "tensors": ", ".join(f"values[{at}]" + ".detach()" * (at in foreign) for at in tensors),
            "numbers": tuple_of(f"values[{at}]" for at in numbers),
            "loose": "".join(f"{_keeping(at, link.needs_grad[at])}, version_of(values[{at}]), " for at in loose),
            "outputs": tuple_of(f"values[{at}]" for at in outputs),
            "grads": ", ".join(grads),
            "key": tuple_of(
                f"None if {each} is None else {each}.layout is strided and {each}.stride()" for each in grads
            ),
            "inputs": "*ctx.saved_tensors, " * bool(tensors)
            + f"*ctx.numbers[:{len(saved) - len(tensors)}], " * bool(numbers),
            "given": grads[0] if len(grads) == 1 else f"*[each for each in {tuple_of(grads)} if each is not None]",
        }
        bindings = {**_BINDINGS, "backwards": self._backwards, "unusual": unusual}
        functions = {name: define(name, source.format(**text), bindings) for name, source in _METHODS.items()}
        dynamo.never_traced(functions["backward"])  # autograd may call it from a function under torch.compile
        function = type(
            "Fastexec", (torch.autograd.Function,), {name: staticmethod(each) for name, each in functions.items()}
        )
        return torch_autograd.fast_apply(function), _picker(self._sources)


def _keeping(at: int, needs_grad: bool) -> str:
    """The graph holds its leaves anyway, and `swap_tensors` refuses a tensor that has a weak reference."""
    return f"values[{at}] if values[{at}].is_leaf else " * needs_grad + f"weak(values[{at}])"
