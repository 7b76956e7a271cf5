"""Joins a traced forward and backward pass to autograd as one node."""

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
from fastexec.thunder.derivatives import Lowered, lower
from fastexec.thunder.fusion import callable_of, fuse
from fastexec.thunder.partition import inputs_of, names_in, without_dead_code
from fastexec.thunder.rewrite import without_round_trips
from fastexec.thunder.settings import Settings

BELOW = Modes(grad=False, inference=False, autocast=(), autocast_cache=True)


class Link:
    """Runs `trace`, whose outputs are tensors that share no memory, without autograd's bookkeeping inside it.

    `on_pass` is told of each callable that is built: the forward pass now, backward passes when first needed.
    """

    def __init__(
        self, trace: core.TraceCtx, ambient: Modes, settings: Settings, on_pass: Callable[[Any], None]
    ) -> None:
        self._trace, self._ambient, self._settings, self._on_pass = trace, ambient, settings, on_pass
        self._unlinked = write_function(trace, ambient)  # with autograd recording each operation
        lowered = lower(trace, ambient, [True] * len(trace.output))
        if lowered.backward is None:
            raise Untraceable("no output needs a gradient")
        self._differentiable = lowered.differentiable
        body, outputs = core.body_of(lowered.forward), lowered.forward.output
        self._saved = self._values_needed(lowered)[1]
        self._is_random = any(facts_of(bsym).random for bsym in body)
        written = {storage for bsym in body for storage, _ in facts_of(bsym).writes}
        arguments = lowered.forward.args
        self._written = [position for position, each in enumerate(arguments) if layout_of(each).buffer in written]
        if any(arguments[position].requires_grad for position in self._written):
            raise Untraceable("an input that needs a gradient is modified")
        saved_at = {proxy.name: position for position, proxy in enumerate(self._saved)}
        self._input_places = [saved_at.get(proxy.name) for proxy in arguments]
        views = names_in(proxy for bsym in body if facts_of(bsym).is_view for proxy in bsym.flat_proxy_outs)
        self._view_outputs = [position for position, proxy in enumerate(outputs) if proxy.name in views]
        returned = (*outputs, *self._saved)
        body = without_dead_code(body, names_in(returned))
        forward = core.assemble(lowered.forward, "forward", arguments, body, returned, "fastexec, with what to save")
        self.forward_traces = self._fused(forward)
        self.backward_traces = self._backward_traces(lowered)
        self._backwards: dict[tuple[bool, ...], Callable[..., Any]] = {}
        on_pass(forward_pass := callable_of(self.forward_traces[-1], BELOW))
        self.function = self._make_function(forward_pass)

    def _fused(self, trace: core.TraceCtx) -> list[core.TraceCtx]:
        fused = fuse(trace, BELOW, self._settings)
        return [trace, fused, *self._settings.post_optimise(fused)]

    def _values_needed(self, lowered: Lowered) -> tuple[list[core.BoundSymbol], list[core.Proxy], Any]:
        """Backward's operations, the values that they take from forward, and its results."""
        assert lowered.backward is not None
        views = [bsym for bsym in core.body_of(lowered.forward) if facts_of(bsym).is_view]
        # Views are made again rather than saved: they cost nothing inside a compiled region, and many cancel out.
        body, output = without_round_trips([*views, *core.body_of(lowered.backward)], lowered.backward.output)
        body = without_dead_code(body, names_in(leaves(output)))
        grads = names_in(lowered.backward.args)
        return body, [proxy for proxy in inputs_of(body) if proxy.name not in grads], output

    def _backward_traces(self, lowered: Lowered) -> list[core.TraceCtx]:
        assert lowered.backward is not None
        body, _, output = self._values_needed(lowered)
        inputs = (*self._saved, *lowered.backward.args)
        return self._fused(core.assemble(lowered.backward, "backward", inputs, body, output, "torch's derivatives"))

    def _build_backward(self, given: tuple[bool, ...]) -> Callable[..., Any]:
        """An output that has no gradient is left out: zeros in its place could turn into NaN."""
        with self._settings.stage("building callables"), without_function_modes():
            traces = self.backward_traces
            if list(given) != self._differentiable:
                with entered(self._ambient):
                    traces = self._backward_traces(lower(self._trace, self._ambient, given))
            self._on_pass(backward_pass := callable_of(traces[-1], BELOW, consumes_list=True))
            self._backwards[given] = no_autocast(torch_autograd.below_autograd(backward_pass))
            return self._backwards[given]

    def _overlaps(self, inputs: Sequence[torch.Tensor]) -> bool:
        storages = [torch_tensors.storage_id(each) for each in inputs]
        return any(storages.count(storages[position]) > 1 for position in self._written)

    def _differentiate_again(self, ctx: Any, grads: Sequence[torch.Tensor | None]) -> tuple[Any, ...]:
        """Under `create_graph=True` the gradients need a graph, so forward is run again with one."""
        saved, unsaved = ctx.saved_tensors, iter(ctx.unsaved)
        inputs = []
        for place in self._input_places:
            reference, version = next(unsaved) if place is None else (None, 0)
            value = saved[place] if reference is None else reference()
            stale = value is None or (reference is not None and torch_tensors.version_of(value) != version)
            if stale or self._is_random or self._written:
                raise RuntimeError(
                    "fastexec cannot differentiate this backward pass: create_graph=True runs the forward pass again, "
                    "but that draws random numbers, modifies its inputs, or has an input that was since modified or "
                    "freed. Pass fastexec_trace_backward=False to let torch's autograd record each operation."
                )
            # A view of its own stops each gradient at this input, even if another input was computed from it.
            inputs.append(value.view_as(value))
        with entered(self._ambient):
            outputs = self._unlinked(*inputs)
        given = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if grad is not None]
        wanted = [each for each in inputs if each.requires_grad]
        outputs, output_grads = zip(*given, strict=True)
        found = iter(torch.autograd.grad(outputs, wanted, output_grads, create_graph=True, allow_unused=True))
        return tuple(next(found) if each.requires_grad else None for each in inputs)

    def _make_function(self, forward_pass: Callable[..., Any]) -> Callable[..., Any]:
        count, views, backwards = len(self._differentiable), self._view_outputs, self._backwards
        constant = [position for position, flag in enumerate(self._differentiable) if not flag]
        unsaved = [position for position, place in enumerate(self._input_places) if place is None]
        run_forward = no_autocast(forward_pass) if self._ambient.autocast else forward_pass
        no_grads = (None,) * len(self._input_places)
        link, reference, version_of = self, weakref.ref, torch_tensors.version_of

        class Fastexec(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
                results = run_forward(*inputs)
                ctx.save_for_backward(*results[count:])
                ctx.set_materialize_grads(False)
                ctx.unsaved = [(reference(inputs[at]), version_of(inputs[at])) for at in unsaved]
                outputs = results[:count]
                if views:  # autograd forbids in-place changes to a view that a Function returns
                    outputs = tuple(each.detach() if at in views else each for at, each in enumerate(outputs))
                if constant:
                    ctx.mark_non_differentiable(*[outputs[at] for at in constant])
                return outputs

            @staticmethod
            def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
                given = tuple([grad is not None for grad in grads])
                if True not in given:
                    return no_grads
                if torch.is_grad_enabled():
                    return link._differentiate_again(ctx, grads)
                inputs = [*ctx.saved_tensors, *[grad.contiguous() for grad in grads if grad is not None]]
                torch_autograd.release_saved_tensors(ctx)
                return (backwards.get(given) or link._build_backward(given))(inputs)

        apply = torch_autograd.fast_apply(Fastexec)
        if not self._written:
            return apply
        return lambda *inputs: link._unlinked(*inputs) if link._overlaps(inputs) else apply(*inputs)
