"""Joins a traced forward pass and its backward passes to autograd, with one node for each separate graph."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.codegen.lean import write_function
from fastexec.compat import thunder_core as core
from fastexec.compat import torch_autograd, torch_tensors
from fastexec.compat.torch_state import without_function_modes
from fastexec.errors import Untraceable
from fastexec.graph.calls import facts_of, layout_of, leaves
from fastexec.state import Modes, entered, no_autocast
from fastexec.thunder.derivatives import BELOW, Lowering
from fastexec.thunder.fusion import callable_of, fuse, sole_region
from fastexec.thunder.partition import inputs_of, names_in, without_dead_code
from fastexec.thunder.rewrite import without_round_trips
from fastexec.thunder.settings import Settings

_CANNOT_RUN_AGAIN = (
    "fastexec cannot differentiate this backward pass: create_graph=True runs the forward pass again, but that draws "
    "random numbers, modifies its inputs, or has an input that was since modified or freed. "
    "Pass fastexec_trace_backward=False to let torch's autograd record each operation."
)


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
        self.ambient, self.settings, self.on_pass = ambient, settings, on_pass
        self.lowering = lowering = Lowering(trace, ambient, needs_grad)
        if not settings.executor.compiles and (name := lowering.inexact_derivative()):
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
        nodes = [_Node(self, group) for group in lowering.groups(wanted)]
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
        return any(storages.count(storages[position]) > 1 for position in self._written)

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
        self._usual = dict.fromkeys(outputs)
        self._recorded, needed = self._record(self._usual)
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

    def _build_backward(self, key: tuple[Any, ...]) -> Callable[..., Any]:
        link = self._link
        with link.settings.stage("building callables"), without_function_modes():
            traces = self._usual_traces
            if key != tuple(layout_of(each).strides for each in self._recorded[0].args):
                given = {at: strides for at, strides in zip(self._outputs, key, strict=True) if strides is not None}
                with torch_autograd.private_saved_tensors():
                    traces = self._traces(*self._record(given)[0])
                link.backward_traces += traces
            link.on_pass(backward := callable_of(traces[-1], BELOW, consumes_list=True))
            backward = backward if sole_region(traces[-1]) else torch_autograd.below_autograd(backward)
            return self._backwards.setdefault(key, no_autocast(backward))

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
        place = {proxy.name: at for at, proxy in reversed(list(enumerate(values)))}
        is_tensor = [isinstance(each, core.TensorProxy) for each in values]
        saved = [place[each.name] for each in self.saved]
        tensors, numbers = [at for at in saved if is_tensor[at]], [at for at in saved if not is_tensor[at]]
        outputs = [first + at for at in self._outputs]
        # Holding another node's output could close a cycle.
        last = first + len(self._link.lowering.forward.output)
        foreign = [index for index, at in enumerate(tensors) if first <= at < last and at not in outputs]
        unsaved = [at for at in range(first) if at not in saved and self._link.can_run_again]
        loose, held = [at for at in unsaved if is_tensor[at]], [*numbers, *(at for at in unsaved if not is_tensor[at])]
        tensors_of, held_of, outputs_of, loose_of = map(_picker, (tensors, held, outputs, loose))
        node, backwards, no_grads = self, self._backwards, (None,) * (1 + len(self._sources))
        reference, version_of, strided = weakref.ref, torch_tensors.version_of, torch.strided

        def inputs_again(ctx: Any) -> list[Any]:
            if not node._link.can_run_again or ctx.loose is None:
                raise RuntimeError(_CANNOT_RUN_AGAIN)
            found = dict(zip((*tensors, *held), (*(ctx.saved_tensors if tensors else ()), *ctx.held), strict=True))
            for at, (kept, version) in zip(loose, ctx.loose, strict=True):
                found[at] = kept() if isinstance(kept, reference) else kept
                if found[at] is None or version_of(found[at]) != version:
                    raise RuntimeError(_CANNOT_RUN_AGAIN)
            return [found[at] for at in range(first)]

        class Fastexec(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, values: list[Any], *sources: torch.Tensor) -> Sequence[torch.Tensor]:
                kept = tensors_of(values)
                if foreign:
                    kept = [each.detach() if index in foreign else each for index, each in enumerate(kept)]
                ctx.save_for_backward(*kept)
                ctx.set_materialize_grads(False)
                ctx.held = held_of(values)
                # The graph holds its leaves anyway, and `swap_tensors` refuses a tensor that has a weak reference.
                ctx.loose = [
                    (each if each.requires_grad and each.is_leaf else reference(each), version_of(each))
                    for each in loose_of(values)
                ]
                return tuple(outputs_of(values))

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
                grads = tuple([each if each is None or each.layout is strided else each.to_dense() for each in grads])
                given = [each for each in grads if each is not None]
                if not given:
                    return no_grads
                if torch.is_grad_enabled():
                    return None, *node._differentiate_again(inputs_again(ctx), grads)
                key = tuple([None if each is None else each.stride() for each in grads])
                inputs = [*(ctx.saved_tensors if tensors else ()), *ctx.held[: len(numbers)], *given]
                if torch_autograd.release_saved_tensors(ctx):
                    ctx.loose = None
                return None, *(backwards.get(key) or node._build_backward(key))(inputs)

        return torch_autograd.fast_apply(Fastexec), _picker(self._sources)
