"""In which form a node keeps the tensors that its backward passes read.

A backward pass makes its views again, so only the tensor behind a view is saved. If that tensor is an input, the user
can still reach it, and the form shows. Eager's saved `weight.t()` stays on its memory when `weight.data` is assigned,
whereas a saved `weight` moves along. A view of an input is therefore made again from an *alias* of the input, which is
taken during the forward pass.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fastexec.compat import thunder_core as core
from fastexec.graph.calls import facts_of, layout_of, name_of, set_layout
from fastexec.thunder.partition import names_in
from fastexec.thunder.pass_recorder import computes_sizes


@dataclass
class Views:
    """The views that a pass and the passes before it have made, and the sizes that they have computed."""

    calls: list[core.BoundSymbol] = field(default_factory=list)
    #: By the name of each alias of the latest pass: its input, and the source text that takes it from the input.
    aliases: dict[str, tuple[core.Proxy, str]] = field(default_factory=dict)
    #: The names of the aliases that do not share their input's version counter.
    unversioned: set[str] = field(default_factory=set)

    def with_pass(self, trace: core.TraceCtx, inputs: Sequence[core.Proxy]) -> "Views":
        """These views and those of `trace`, which is given `inputs`."""
        views, given = Views(list(self.calls), {}, set(self.unversioned)), names_in(inputs)
        detached: dict[str, core.Proxy] = {}
        for bsym in (each for each in core.body_of(trace) if facts_of(each).is_view or computes_sizes(each)):
            base = bsym.args[0] if bsym.args else None
            if not isinstance(base, core.TensorProxy) or base.name not in given:
                views.calls.append(bsym)
            elif name_of(bsym.sym.function) == "data":
                views.aliases[bsym.output.name] = base, ".data"
                views.unversioned.add(bsym.output.name)
            else:
                if base.name not in detached:
                    alias = detached[base.name] = core.copy_proxy(trace, base)
                    set_layout(alias, layout_of(base))
                    views.aliases[alias.name] = base, ".detach()"
                views.calls.append(bsym.from_bsym(args=(detached[base.name], *bsym.args[1:])))
        return views

    def roots(self, proxies: Iterable[core.Proxy]) -> list[core.Proxy]:
        """What has to be saved so that these can be made again."""
        bases = {made.name: bsym.flat_proxy_args[0] for bsym in self.calls for made in bsym.flat_proxy_outs}
        roots = []
        for proxy in proxies:
            while proxy.name in bases:
                proxy = bases[proxy.name]
            roots.append(proxy)
        return roots

    def origin_of(self, saved: core.Proxy) -> tuple[core.Proxy, str]:
        """The value of the pass that `saved` comes from, and the source text to put after that value."""
        return self.aliases.get(saved.name, (saved, ""))
