"""Cuts a trace that trains into stages that are linked to autograd, and calls between them that run as they are."""

import dataclasses
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from fastexec.codegen.cheapen import ARITHMETIC
from fastexec.compat import thunder_core as core
from fastexec.errors import Untraceable
from fastexec.graph import differentiation
from fastexec.graph.branches import buffer_of, written_by
from fastexec.graph.calls import (
    LINKED,
    UNKNOWN,
    Facts,
    facts_of,
    known_layout,
    leaves,
    make_call,
    name_of,
    set_layout,
    tensors_in,
)
from fastexec.graph.measures import depends_on_data
from fastexec.graph.size_formulas import Origin, origins_of_symbols, size_in, symbols_in
from fastexec.graph.values import Number, Size
from fastexec.state import Modes
from fastexec.thunder.builder import Listing
from fastexec.thunder.closure import Histories, given_a_graph, obstacle_of, spans_of
from fastexec.thunder.derivatives import is_about_numbers
from fastexec.thunder.heads import Heads
from fastexec.thunder.link import Stage
from fastexec.thunder.links import Links
from fastexec.thunder.partition import inputs_of, names_in, outputs_of, split_off_views
from fastexec.thunder.settings import Settings

logger = logging.getLogger("fastexec")

#: The calls that hand a number on to the dispatcher, as do their derivatives.
_PASS_NUMBERS = ARITHMETIC | {"clamp", "clip", "clamp_min", "clamp_max", "where", "masked_fill", "rdiv", "rtruediv"}
_SPLITS = (torch.Tensor.chunk, torch.chunk, torch.Tensor.unbind, torch.unbind)
_READERS = {"size": torch.Tensor.size, "stride": torch.Tensor.stride}
_REMEDY = "do that outside the jitted function (torch.where can replace a mask), or pass fastexec_trace_backward=False"


class Stages:
    """`body` is that of `trace` with each stage as one call. `obstacles` say why calls are left to autograd.

    `values` are the inputs of the call that is being built for. They are read only if sizes are symbols.
    """

    def __init__(
        self, trace: core.TraceCtx, values: Sequence[Any], ambient: Modes, settings: Settings, is_part: bool
    ) -> None:
        self._trace, self._ambient, self._settings = trace, ambient, settings
        self._calls = _items_first(core.body_of(trace), names_in(trace.args))
        trace = core.with_body(trace, self._calls, "fastexec")
        self._histories = Histories(self._calls)
        self._inputs_with_graph = {buffer_of(each) for each in tensors_in(trace.args) if each.requires_grad}
        self._heads = Heads(trace, self._histories)
        origins = origins_of_symbols(list(map(known_layout, trace.args)))
        self._sizes = tuple(each.read(values) for each in origins.values())
        reads = [_reading(trace, symbol, origin, ambient) for symbol, origin in origins.items()]
        self._symbols = [bsym.output for bsym in reads]
        self.has_symbols = bool(origins)
        self.listing = Listing()
        self.obstacles: dict[str, str] = {}  # with the remedy for each
        self.body = self._calls
        cuts = self._joints()
        while more := self._shared_functions(pieces := self._pieces(cuts)) - cuts:
            cuts |= more
        if not settings.executor.compiles and self._reorders_sums(pieces, is_part):
            self.obstacles["its stages would add up a gradient in another order"] = "use compile=True"
            return
        needed, reversed_body = names_in(leaves(trace.output)), list[core.BoundSymbol]()
        for piece, is_stage in reversed(pieces):
            calls = self._linked(piece, needed) if is_stage else self._calls[piece.start : piece.stop]
            needed |= names_in(inputs_of(calls))
            reversed_body += reversed(calls)
        self.body = [*(bsym for bsym in reads if bsym.output.name in needed), *reversed(reversed_body)]

    def _runs_as_it_is(self, bsym: core.BoundSymbol) -> bool:
        facts, proxies = facts_of(bsym), (*bsym.flat_proxy_args, *bsym.flat_proxy_outs)
        if depends_on_data(facts.nodes) or _takes_moving_item(bsym):
            return True
        if facts.nodes is None or (facts.modes or self._ambient).inference != self._ambient.inference:
            return True
        function, numbers = bsym.sym.function, [each for each in proxies if not isinstance(each, core.TensorProxy)]
        if any(type(known_layout(each)) is not Number for each in numbers):
            return True
        numbers = [each for each in numbers if size_in(known_layout(each)) is None]  # any call can take a size
        name, arguments = name_of(function).strip("_"), tensors_in(bsym.flat_proxy_args)
        takes_graph = facts.uses_grad or any(each.requires_grad for each in arguments)
        if numbers and (takes_graph or facts.writes) and not (name in _PASS_NUMBERS or is_about_numbers(bsym)):
            return True
        if (
            name in ("getitem", "setitem")
            and takes_graph
            and any(not each.ndim for each in tensors_in(leaves(bsym.args[1])))
        ):
            return True
        written = {buffer for buffer, _ in facts.writes}
        updates = any(each.requires_grad and buffer_of(each) in written for each in arguments if written)
        is_closed = name == "with_autograd"
        # Only autograd can add to the history of a tensor from outside, such as an earlier segment's result.
        is_ours = facts.uses_grad and written.isdisjoint(self._inputs_with_graph)
        return is_closed or (updates and not is_ours) or getattr(function, "backward_reads_state", False)

    def _pieces(self, cuts: set[int]) -> list[tuple[range, bool]]:
        calls, histories = self._calls, self._histories
        is_mark = [getattr(bsym.sym, "function", None) is differentiation.set_requires_grad for bsym in calls]
        alone = {at for at, bsym in enumerate(calls) if self._runs_as_it_is(bsym)} | self._returned_data_aliases()
        marks = {at for at, flag in enumerate(is_mark) if flag}
        forks = self._heads.forks()
        for span in spans_of(calls, histories):
            passes = [at for at in span if calls[at].sym.function in differentiation.BACKWARD_PASSES]
            span = range(min(histories.behind((), passes) - marks), span.stop)
            blocked = sorted(alone.intersection(span))
            if blocked or not cuts.isdisjoint(span[1:]):
                cause = obstacle_of(calls[blocked[0]]) if blocked else "a result lies inside a derivative"
                self.obstacles[cause] = _REMEDY
                alone.update(passes if self._is_one_plain_pass(passes) else span)
            else:
                marks.difference_update(span)
                forks.difference_update(span[1:])  # a derivative is recorded in one piece with its forward pass
        alone |= marks
        edges = sorted({0, len(calls), *cuts, *forks, *alone, *(at + 1 for at in alone)})
        return [(range(start, stop), start not in alone) for start, stop in itertools.pairwise(edges)]

    def _returned_data_aliases(self) -> set[int]:
        """The positions of the calls of `.data` whose result autograd may save, on memory that the caller gets.

        Such an alias has its own version. A stage would save another tensor in its place, and so would miss the
        caller's write to the alias, or refuse one to its base.
        """
        returned = set(map(buffer_of, tensors_in(leaves(self._trace.output))))
        recorded = (bsym for bsym in self._calls if facts_of(bsym).uses_grad)
        in_graph = {self._histories.base(each.name) for bsym in recorded for each in bsym.flat_proxy_args}
        aliases = {
            at: bsym.output
            for at, bsym in enumerate(self._calls)
            if name_of(getattr(bsym.sym, "function", None)) == "data"
        }
        return {at for at, alias in aliases.items() if alias.name in in_graph and buffer_of(alias) in returned}

    def _is_one_plain_pass(self, passes: list[int]) -> bool:
        """Whether autograd can run this pass over linked stages, as it does one outside."""
        bsym = self._calls[passes[0]]
        is_plain = bsym.sym.function is differentiation.backward and not (
            bsym.kwargs.get("create_graph") or "inputs" in bsym.kwargs
        )
        return len(passes) == 1 and is_plain and not any(self._histories.carries(each) for each in bsym.args[2])

    def _joints(self) -> set[int]:
        """A stage ends after each result that feeds later ones, so that autograd sees the gradient pass through it."""
        results, base = names_in(leaves(self._trace.output)), self._histories.base
        made_at, last_use, last_write = dict[str, int](), dict[str, int](), dict[str, int]()
        for at, bsym in enumerate(self._calls):
            if facts_of(bsym).uses_grad:
                made_at |= dict.fromkeys(results & names_in(bsym.flat_proxy_outs), at)
                last_use |= dict.fromkeys(results & names_in(bsym.flat_proxy_args), at)
                last_write |= dict.fromkeys(map(base, given_a_graph(bsym)), at)
        ends = {name: max(made_at.get(name, -1), last_write.get(base(name), -1)) for name in last_use}
        return {end + 1 for name, end in ends.items() if 0 <= end < last_use[name]}

    def _shared_functions(self, pieces: Sequence[tuple[range, bool]]) -> set[int]:
        """A stage ends after an autograd Function that returns a view, if both the stage and later code use that.

        Later code gets its views made again, and the Function's backward would then run on each part of the gradient.
        """
        cuts, later = set(), names_in(leaves(self._trace.output))
        for piece, is_stage in reversed(pieces):
            inside = set[str]()  # these two have the tensors that are used there, themselves or through views
            outside = set(later)
            for at in reversed(piece):
                bsym = self._calls[at]
                given, made = names_in(bsym.flat_proxy_args), names_in(bsym.flat_proxy_outs)
                later |= given
                if not facts_of(bsym).is_view:
                    inside |= given
                    continue
                if is_stage and made & inside and made & outside and hasattr(bsym.sym.function, "backward_reads_state"):
                    cuts.add(at + 1)
                inside |= given if made & inside else set()
                outside |= given if made & outside else set()
        return cuts

    def _reorders_sums(self, pieces: Sequence[tuple[range, bool]], is_part: bool) -> bool:
        """Autograd adds the gradients of a tensor's uses from the last one on, and a stage adds up its own first."""
        uses: dict[str, list[int]] = defaultdict(list)
        for piece, _ in pieces:
            calls = (bsym for bsym in self._calls[piece.start : piece.stop] if facts_of(bsym).uses_grad)
            given = (each for bsym in calls for each in tensors_in(leaves((bsym.args, bsym.kwargs))))
            for name, count in Counter(each.name for each in given if each.requires_grad).items():
                uses[name].append(count)
        for each in self._trace.args if is_part else ():
            uses[each.name].append(1)  # the rest of the call may use it again
        return any(count > 1 for counts in uses.values() for count in counts[:-1])

    def _views_to_take_again(
        self, piece: range, body: Sequence[core.BoundSymbol], needed: set[str]
    ) -> list[core.BoundSymbol]:
        """The chunks of an earlier stage's tensor that `body` reads, as an LSTM's output gate is.

        A stage takes them at no cost. Between two stages, Python would, and autograd would get a node for that.
        """
        read, results = names_in(inputs_of(body)), names_in(leaves(self._trace.output))
        written, found = written_by(self._calls), list[core.BoundSymbol]()
        for bsym in self._calls[: piece.start] if self._settings.executor.compiles else ():
            made, is_split = names_in(bsym.flat_proxy_outs), getattr(bsym.sym, "function", None) in _SPLITS
            if not (is_split and made & read and len(bsym.flat_proxy_args) == 1) or self._runs_as_it_is(bsym):
                continue
            (whole,) = bsym.flat_proxy_args
            is_private = (
                not made & needed and whole.name not in results and self._histories.base(whole.name) == whole.name
            )
            found += [bsym] if is_private and buffer_of(whole) not in written else []
        return found

    def _linked(self, piece: range, needed: set[str]) -> list[core.BoundSymbol]:
        """Views that others see are made outside, by the user's own calls, so that they alias as in eager."""
        calls, histories = self._calls[piece.start : piece.stop], self._histories
        body, tail = split_off_views(calls, needed, keep_sole_views=False)
        body = [*self._views_to_take_again(piece, body, needed), *body]
        if all(facts_of(bsym).is_view for bsym in body if facts_of(bsym).uses_grad):
            return calls
        if alias := _alias_given_a_history(calls, tail):
            self.obstacles[f"it writes to the result of {name_of(alias.sym.function)}()"] = "clone() that result first"
            return calls
        needed = (needed - names_in(outputs_of(tail, needed))) | names_in(inputs_of(tail))
        order = {proxy.name: position for position, proxy in enumerate(self._trace.args)}
        inputs = sorted(inputs_of(body), key=lambda proxy: order.get(proxy.name, len(order)))
        sizes = self._sizes if symbols_in(map(known_layout, inputs)) else ()
        inputs += self._symbols[: len(sizes)]
        inner = core.assemble(self._trace, "forward", inputs, body, tuple(outputs_of(body, needed)), "fastexec")
        needs_grad = [getattr(each, "requires_grad", False) or histories.carries(each, piece.start) for each in inputs]
        wanted = {
            at: self._heads.always_reached(each, inputs)
            for at, each in enumerate(inner.output)
            if histories.carries(each, piece.stop)
        }
        try:
            links = Links(Stage(inner, needs_grad, wanted, self._ambient), sizes, self._settings, self.listing)
        except Warning:  # one that the user made an error
            raise
        except Untraceable as failure:
            self.obstacles[failure.cause] = failure.remedy if "compile" in failure.remedy else _REMEDY
            return calls
        except Exception as error:  # whatever it is, the calls themselves will run right or raise eager's error
            logger.debug("not traced at the dispatcher", exc_info=True)
            self.obstacles[f"its backward pass fails on fake tensors ({type(error).__name__}: {error!s:.200})"] = (
                _REMEDY
            )
            return calls
        facts = dataclasses.replace(UNKNOWN, modes=self._ambient, obstacle=LINKED)
        call = make_call(f"forward_pass_{piece.start}", links.function, facts, inner.args, {}, inner.output)
        return [call.from_bsym(subsymbols=tuple(body)), *tail]


def _alias_given_a_history(
    calls: Sequence[core.BoundSymbol], tail: Sequence[core.BoundSymbol]
) -> core.BoundSymbol | None:
    """A call of `tail` that cannot wait for the end of the stage, since it would miss the history of a later write."""
    aliases, taken = {id(bsym) for bsym in tail if facts_of(bsym).is_alias}, dict[Any, core.BoundSymbol]()
    for bsym in calls if aliases else ():
        if id(bsym) in aliases:
            taken |= dict.fromkeys(map(buffer_of, bsym.flat_proxy_outs), bsym)
        elif given_a_graph(bsym) and (found := [taken[each] for each, _ in facts_of(bsym).writes if each in taken]):
            return found[0]
    return None


def _takes_moving_item(bsym: core.BoundSymbol) -> bool:
    """Whether it is `x[i]` for a number that changes. A stage would take that view in Python, in both passes."""
    if name_of(getattr(bsym.sym, "function", None)) != "__getitem__" or tensors_in(leaves(bsym.args[1:])):
        return False
    layouts = (known_layout(each) for each in leaves(bsym.args[1:]) if isinstance(each, core.Proxy))
    return any(size_in(each) is None for each in layouts)


def _items_first(calls: list[core.BoundSymbol], inputs: set[str]) -> list[core.BoundSymbol]:
    """Take moving items of the inputs before all else, where nothing can tell, so that they cut no stage in two."""
    moves = [_takes_moving_item(each) and names_in(each.flat_proxy_args) <= inputs for each in calls]
    end = next((at for at, each in enumerate(calls) if facts_of(each).must_run and not moves[at]), len(calls))
    return [*(calls[at] for at in sorted(range(end), key=lambda at: not moves[at])), *calls[end:]]


def _reading(trace: core.TraceCtx, symbol: Size, origin: Origin, ambient: Modes) -> core.BoundSymbol:
    """The call that reads the value of a symbol off an input of `trace`."""
    source, value = trace.args[origin.position], core.value_proxy(trace)
    set_layout(value, Number.of_size(symbol))
    function, args = (int, (source,)) if origin.kind == "number" else (_READERS[origin.kind], (source, origin.dim))
    return make_call(f"read_{origin.kind}", function, Facts(ambient, obstacle=LINKED), args, {}, value)
