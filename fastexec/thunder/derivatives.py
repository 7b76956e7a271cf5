"""Records a trace again at the dispatcher, below autocast and autograd, and then its backward passes.

The casts and the derivatives are thus torch's own.
"""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fastexec.codegen.lean import write_function
from fastexec.compat import symbols, torch_autograd, torch_func, torch_tensors
from fastexec.compat import thunder_core as core
from fastexec.errors import Untraceable
from fastexec.graph.calls import facts_of, layout_of, leaves, make_call, map_leaves, name_of, set_layout, tensors_in
from fastexec.graph.composites import as_in_eager
from fastexec.graph.differentiation import history, leaves_behind
from fastexec.graph.nodes import Arithmetic, Check
from fastexec.graph.recorder import Recorder
from fastexec.graph.scalars import Scalar
from fastexec.graph.values import NUMBER_DTYPES, Value
from fastexec.state import Modes, no_autocast

aten = torch.ops.aten
BELOW = Modes(grad=False, inference=False, autocast=(), autocast_cache=True)
_KINDS = {dtype: kind for kind, dtype in NUMBER_DTYPES.items()}
_RESHAPES_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_")


class _Carried(Scalar):
    """A number of the trace. torch's code gets a stand-in for it, so that no value of it can be baked in."""

    def __init__(self, kind: type) -> None:
        self.example = kind(1)

    def concrete(self) -> Any:
        raise Untraceable("an operation or its derivative needs the value of a number that changes")


def _carried(value: Any) -> Any:
    stand_in = symbols.stood_for(value)
    return stand_in.meaning if stand_in else value


class _RecordEachOp(torch_tensors.TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        recorder, kwargs, start = self._recorder, kwargs or {}, len(self._recorder.body)
        op, args = as_in_eager(op, args)
        given = (args, kwargs)
        is_on_meta = any(getattr(each, "is_meta", False) and not recorder.knows(each) for each in leaves(given))
        if op.namespace == "prim" or is_on_meta or name_of(op) in ("is_same_size", "_has_same_storage_numel"):
            return op(*args, **kwargs)
        if op is aten.detach.default:
            result = op(*args)
            recorder.alias(result, recorder.proxy(args[0]))
            return result
        if name_of(op) in _RESHAPES_IN_PLACE:  # of a temporary: the user's own such calls are not lowered
            view = recorder.call(getattr(aten, name_of(op)[:-1]), args, kwargs)
            recorder.alias(result := op(*args, **kwargs), recorder.proxy(view))
        else:
            op = aten.clone.default if op is aten.lift_fresh.default else op
            result = recorder.call(op, *map_leaves(_carried, given))
        recorder.body[start:] = map(_below_modes, recorder.body[start:])
        return result


def _below_modes(bsym: core.BoundSymbol) -> core.BoundSymbol:
    """The same call, to be run without autocast and autograd."""
    facts = facts_of(bsym)
    # Versions are bumped above the dispatch mode, so the recorder saw only those of foreach operators.
    bumps = 0 if "batch_norm" in name_of(bsym.sym.function) else 1
    writes = tuple((buffer, max(bumps, times)) for buffer, times in facts.writes)
    facts = dataclasses.replace(facts, modes=BELOW, uses_grad=False, writes=writes)
    return make_call(bsym.sym.name, bsym.sym.function, facts, bsym.args, bsym.kwargs, bsym.output)


def is_about_numbers(bsym: core.BoundSymbol) -> bool:
    nodes = facts_of(bsym).nodes
    return bool(nodes) and all(type(node) in (Arithmetic, Check) for node in nodes or ())


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Keep fakes from what watches the user's own passes."""
    with (
        torch_autograd.private_saved_tensors(),
        torch.autograd.set_detect_anomaly(False),
        torch_func.outside_transforms(),
        torch_func.without_dispatch_modes(),
    ):
        yield


class Lowering:
    """The fakes of its forward pass keep their graph, so that a backward pass can be recorded when it is needed."""

    def __init__(self, trace: core.TraceCtx, ambient: Modes, needs_grad: Sequence[bool]) -> None:
        """Must be called in the modes `ambient`, and `unwatched`, as must `backward`."""
        self._recorder = recorder = Recorder()
        self._inputs = list(map(self._add_input, trace.args, needs_grad))
        recorder.hand_back_fakes()
        function = write_function(trace, ambient, callee=self._callee)
        with recorder.fake_mode, _RecordEachOp(recorder):
            self._outputs = function(*self._inputs)
        self.forward = recorder.finish(list(map(_carried, self._outputs)), "fastexec, at the dispatcher")
        if any(_needs_grad(each) is not flag for each, flag in zip(self._inputs, needs_grad, strict=True)):
            raise Untraceable("a tensor from outside gets a history by being written to")
        if any(_needs_grad(each) and each.is_leaf for each in self._outputs):
            raise Untraceable("a leaf that it makes is a result, or is used after the derivative that it serves")

    def _add_input(self, proxy: core.Proxy, needs_grad: bool) -> Any:
        if not isinstance(proxy, core.TensorProxy):
            number = self._recorder.add_input(_Carried(_KINDS[layout_of(proxy).dtype]), proxy.name)
            return symbols.stand_in(number.example, number)
        fake = self._recorder.add_input(_example(layout_of(proxy), needs_grad), proxy.name)
        self._recorder.inputs[-1][0].tags.update(proxy.tags)
        return fake

    def _callee(self, bsym: core.BoundSymbol) -> Callable[..., Any] | None:
        """Calls that have nothing to do with autograd are recorded as they are, which knows more of some."""
        if is_about_numbers(bsym):
            return functools.partial(self._compute, bsym)
        facts, function = facts_of(bsym), getattr(bsym.sym, "function", None)
        takes_graph = any(each.requires_grad for each in tensors_in(bsym.flat_proxy_args))
        if not function or facts.uses_grad or facts.writes or (takes_graph and name_of(function) != "tensor"):
            return None
        return functools.partial(self._call, function)

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch_func.without_dispatch_modes():
            return self._recorder.call(function, *map_leaves(_carried, (args, kwargs)))

    def _compute(self, bsym: core.BoundSymbol, *args: Any) -> Any:
        recorder, facts = self._recorder, facts_of(bsym)
        given, number, output = map_leaves(lambda each: recorder.proxy(_carried(each)), args), None, None
        pairs = zip(leaves(bsym.args), leaves(given), strict=True)
        renamed = {layout_of(old): layout_of(new) for old, new in pairs if isinstance(old, core.Proxy)}
        (node,) = facts.nodes or ()
        if isinstance(node, Check):
            node = dataclasses.replace(node, value=renamed[node.value])
        elif isinstance(node, Arithmetic):
            operands = tuple(renamed[each] if isinstance(each, Value) else each for each in node.operands)
            node = dataclasses.replace(node, operands=operands)
            number, output = _Carried(_KINDS[node.out.dtype]), core.value_proxy(recorder.trace)
            set_layout(output, node.out)
            recorder.alias(number, output)
        recorder.append(bsym.sym.function, dataclasses.replace(facts, nodes=(node,)), given, {}, output)
        return None if number is None else symbols.stand_in(number.example, number)

    def groups(self, wanted: Sequence[bool]) -> list[list[int]]:
        """The differentiable outputs, so grouped that eager too allows only one backward pass for each group."""
        groups: list[dict[int, set[Any]]] = []
        for at, output in enumerate(self._outputs):
            if wanted[at] and _needs_grad(output):
                saving = set(filter(torch_autograd.saves_tensors, history([output.grad_fn])))
                group = next((each for each in groups if all(saving & other for other in each.values())), None)
                if group is None:
                    groups.append(group := {})
                group[at] = saving
        return [list(group) for group in groups]

    def sources(self, outputs: Sequence[int]) -> list[int]:
        """The inputs in the history of these outputs."""
        reached = set(map(id, leaves_behind(self._outputs[at] for at in outputs)))
        return [at for at, each in enumerate(self._inputs) if id(each) in reached]

    def backward(self, strides: Mapping[int, Sequence[int] | None], sources: Sequence[int]) -> core.TraceCtx:
        """From gradients of these outputs, with these strides, and from forward's values, to those of `sources`."""
        recorder, outputs = self._recorder, [self._outputs[at] for at in strides]
        recorder.body, recorder.inputs = [], []
        layouts = [Value.fresh(each.shape, each.dtype, each.device) for each in outputs]
        layouts = [
            each.window(each.sizes, given or each.strides)
            for each, given in zip(layouts, strides.values(), strict=True)
        ]
        grads = [recorder.add_input(_example(each, False), "grad") for each in layouts]
        recorder.hand_back_fakes()
        wanted = [self._inputs[at] for at in sources]
        with torch.autograd.set_multithreading_enabled(False), recorder.fake_mode, _RecordEachOp(recorder):
            found = no_autocast(torch.autograd.grad)(outputs, wanted, grads, retain_graph=True, allow_unused=True)
        return recorder.finish(found, "torch's derivatives")

    def inexactness(self, groups: Sequence[Sequence[int]]) -> str | None:
        """What would round otherwise than in eager, with one backward pass for each of these groups."""
        histories = [list(history(self._outputs[at].grad_fn for at in group)) for group in groups]
        edges = [
            Counter(parent for node in nodes for parent, _ in node.next_functions if parent) for nodes in histories
        ]
        total, groups_at = sum(edges, Counter[Any]()), Counter(node for each in edges for node in each)
        if any(count > 1 and total[node] > 2 for node, count in groups_at.items()):
            return "a gradient that separate graphs add to"
        return torch_autograd.inexact_among(node for nodes in histories for node in nodes)


def _needs_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _example(layout: Value, requires_grad: bool) -> torch.Tensor:
    """A tensor with this layout that takes no memory."""
    example = torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device="meta")
    return core.on_traced_device(example.requires_grad_(requires_grad), layout.device)
