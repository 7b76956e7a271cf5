"""Turns the traces of a link into callables, and lists both for `explain`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastexec.compat import thunder_core as core
from fastexec.compat import torch_autograd
from fastexec.state import Modes, no_autocast
from fastexec.thunder.derivatives import BELOW, Lowering
from fastexec.thunder.fusion import callable_of, fuse, sole_region
from fastexec.thunder.settings import Settings


@dataclass
class Listing:
    """What has been built for the stages of one trace. It grows as calls need more passes."""

    forward_traces: list[core.TraceCtx] = field(default_factory=list)
    backward_traces: list[core.TraceCtx] = field(default_factory=list)
    functions: list[Callable[..., Any]] = field(default_factory=list)


@dataclass
class Builder:
    """Builds the passes that one Lowering records."""

    lowering: Lowering
    settings: Settings
    listing: Listing = field(default_factory=Listing)

    def list_in(self, listing: Listing) -> None:
        """Move what has been built to `listing`, and go on there. A link that fails thus leaves nothing behind."""
        listing.forward_traces += self.listing.forward_traces
        listing.backward_traces += self.listing.backward_traces
        listing.functions += self.listing.functions
        self.listing = listing

    def _fused(self, trace: core.TraceCtx, ambient: Modes) -> list[core.TraceCtx]:
        fused = fuse(trace, ambient, self.settings)
        return [trace, fused, *self.settings.post_optimise(fused)]

    def forward_callable(self, trace: core.TraceCtx, ambient: Modes) -> Callable[..., Any]:
        self.listing.forward_traces += (traces := self._fused(trace, ambient))
        self.listing.functions.append(forward := callable_of(traces[-1], ambient))
        return forward

    def backward_trace(
        self, like: core.TraceCtx, inputs: Sequence[core.Proxy], body: Sequence[core.BoundSymbol], output: Any
    ) -> core.TraceCtx:
        traces = self._fused(core.assemble(like, "backward", inputs, body, output, "torch's derivatives"), BELOW)
        self.listing.backward_traces += traces
        return traces[-1]

    def backward_callable(self, trace: core.TraceCtx) -> Callable[..., Any]:
        """It takes a list of the inputs, and empties it so that it can free them."""
        self.listing.functions.append(backward := callable_of(trace, BELOW, consumes_list=True))
        return no_autocast(backward if sole_region(trace) else torch_autograd.below_autograd(backward))
