"""Records a trace again at the dispatcher, below autocast and autograd, and then its backward passes.

The casts and the derivatives are thus torch's own.
"""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fastexec.codegen.lean import write_function
from fastexec.compat import symbols, torch_autograd, torch_func, torch_tensors
from fastexec.compat import thunder_core as core
from fastexec.errors import Untraceable
from fastexec.graph.calls import facts_of, layout_of, leaves, make_call, map_leaves, name_of, set_layout, tensors_in
from fastexec.graph.composites import as_in_eager, checking_later
from fastexec.graph.differentiation import history
from fastexec.graph.fakes import size_of
from fastexec.graph.nodes import Arithmetic, Check, Commit
from fastexec.graph.recorder import Recorder
from fastexec.graph.scalars import Scalar
from fastexec.graph.size_formulas import size_in
from fastexec.graph.values import NUMBER_DTYPES, Value
from fastexec.state import Modes, no_autocast
from fastexec.thunder.groups import needs_grad
from fastexec.thunder.nesting import Nesting, strides_with
from fastexec.thunder.pass_recorder import Example, PassRecorder, computes_sizes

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
        is_uncounted = bool(args) and recorder.is_unversioned(args[0])
        recorder.body[start:] = [_below_modes(each, is_uncounted) for each in recorder.body[start:]]
        return result


def _below_modes(bsym: core.BoundSymbol, is_uncounted: bool) -> core.BoundSymbol:
    """The same call, to be run without autocast and autograd. `is_uncounted` is for a write through `.data`."""
    facts = facts_of(bsym)
    # Versions are bumped above the dispatch mode, so the recorder saw only those of foreach operators.
    bumps = 0 if is_uncounted or "batch_norm" in name_of(bsym.sym.function) else 1
    writes = tuple((buffer, max(bumps, times)) for buffer, times in facts.writes)
    facts = dataclasses.replace(facts, modes=BELOW, uses_grad=False, writes=writes)
    return make_call(bsym.sym.name, bsym.sym.function, facts, bsym.args, bsym.kwargs, bsym.output)


def is_about_numbers(bsym: core.BoundSymbol) -> bool:
    nodes = facts_of(bsym).nodes
    return bool(nodes) and all(type(node) in (Arithmetic, Check, Commit) for node in nodes or ())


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


@dataclasses.dataclass
class Derivative:
    """A recorded backward pass. Its trace returns the gradients, and then one tensor for each of `nan_complaints`."""

    trace: core.TraceCtx
    grads: list[torch.Tensor]  # the fakes of the trace's arguments
    found: Sequence[Any]  # the fakes of the gradients that it computes; None for a source that gets none
    nan_complaints: list[str]


class Lowering:
    """A forward pass as ATen operations, and the means to record its derivatives.

    The fakes `inputs` and `outputs` keep their graph, so that a backward pass can be recorded when it is needed.
    """

    def __init__(self, trace: core.TraceCtx, ambient: Modes, flags: Sequence[bool], example: Example) -> None:
        """`flags` say which inputs need a gradient. Call it in the modes `ambient`, and always `unwatched`.

        The last inputs of `trace` are its symbols, one for each of the example's sizes.
        """
        count = len(trace.args) - len(example.sizes)
        outer = [size_in(layout_of(each)) for each in trace.args[count:]]
        self.recorder = recorder = PassRecorder(outer, example)
        self.inputs = list(map(self._add_input, trace.args[:count], flags))
        for symbol, proxy in zip(outer, trace.args[count:], strict=True):
            self.inputs.append(recorder.add_size(symbol, proxy.name, is_symbol=True))
        function = write_function(trace, ambient, callee=self._callee)
        with recorder.fake_mode, _RecordEachOp(recorder):
            self.outputs = function(*self.inputs)
        results = [
            _carried(each) if size_in(layout_of(proxy)) is None else recorder.size_proxy(size_of(each))
            for each, proxy in zip(self.outputs, trace.output, strict=True)
        ]
        self.forward = recorder.finish(results, "fastexec, at the dispatcher")
        if any(needs_grad(each) is not flag for each, flag in zip(self.inputs, flags, strict=True)):
            raise Untraceable("a tensor from outside gets a history by being written to")
        if any(needs_grad(each) and each.is_leaf for each in self.outputs):
            raise Untraceable("a leaf that it makes is a result, or is used after the derivative that it serves")

    def _add_input(self, proxy: core.Proxy, requires_grad: bool) -> Any:
        recorder, layout = self.recorder, layout_of(proxy)
        if (size := size_in(layout)) is not None:
            return recorder.add_size(size, proxy.name)
        if not isinstance(proxy, core.TensorProxy):
            number = recorder.add_input(_Carried(_KINDS[layout.dtype]), proxy.name)
            return symbols.stand_in(number.example, number)
        sizes, strides = map_leaves(recorder.size_like, (layout.sizes, layout.strides))
        fake = recorder.add_tensor(layout, sizes, strides, requires_grad, proxy.name)
        recorder.inputs[-1][0].tags.update(proxy.tags)
        return fake

    def _callee(self, bsym: core.BoundSymbol) -> Callable[..., Any] | None:
        """Calls that have nothing to do with autograd are recorded as they are, which knows more of some."""
        if computes_sizes(bsym):
            return lambda *args, **kwargs: map_leaves(self._size_for, bsym.output)
        if is_about_numbers(bsym):
            return functools.partial(self._compute, bsym)
        facts, function = facts_of(bsym), getattr(bsym.sym, "function", None)
        takes_graph = any(each.requires_grad for each in tensors_in(bsym.flat_proxy_args))
        drops_graph = name_of(function) in ("tensor", "detach", "data")
        if not function or facts.uses_grad or facts.writes or (takes_graph and not drops_graph):
            equivalent = function and checking_later(name_of(function), self.recorder.keeping_symbols(function))
            return None if equivalent is function else equivalent
        return functools.partial(self._call, function)

    def _size_for(self, proxy: core.Proxy | None) -> Any:
        return None if proxy is None else self.recorder.size_like(size_in(layout_of(proxy)))

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with torch_func.without_dispatch_modes():
            return self.recorder.call(function, *map_leaves(_carried, (args, kwargs)))

    def _compute(self, bsym: core.BoundSymbol, *args: Any) -> Any:
        recorder, facts = self.recorder, facts_of(bsym)

        def operand(value: Any, old: Any) -> Any:
            is_size = isinstance(old, core.Proxy) and size_in(layout_of(old)) is not None
            return recorder.size_proxy(size_of(value)) if is_size else recorder.proxy(_carried(value))

        olds = leaves(bsym.args)
        given, number, output = map_leaves(lambda each: operand(each, next(olds)), args), None, None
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

    def proxy_of(self, fake: torch.Tensor) -> core.Proxy:
        return self.recorder.proxy(fake)

    def dtypes_of_sums(self) -> list[tuple[int, torch.dtype]]:
        """The inputs whose gradient a `grad_dtype` would change by more than a last cast, each with its dtype.

        The engine casts every part of a leaf's gradient to that dtype as it comes, and then adds the parts.
        """
        if not hasattr(torch.Tensor, "grad_dtype"):
            return []
        nodes = history(each.grad_fn for each in self.outputs if needs_grad(each))
        parents = (parent for node in nodes for parent, _ in node.next_functions)
        parts = Counter(id(each.variable) for each in parents if torch_autograd.is_accumulator(each))
        made = (each for bsym in core.body_of(self.forward) for each in tensors_in(bsym.flat_proxy_outs))
        dtypes = {dtype for each in made if (dtype := layout_of(each).dtype).is_floating_point or dtype.is_complex}
        used = [(at, each) for at, each in enumerate(self.inputs) if id(each) in parts]
        return [(at, each.dtype) for at, each in used if parts[id(each)] > 1 or dtypes != {each.dtype}]

    def saved_behind(self, outputs: Sequence[torch.Tensor]) -> tuple[list[core.Proxy], list[core.Proxy]]:
        """What eager saves in the history of these fakes, and the tensors that Functions there keep on their `ctx`."""
        recorder, nodes = self.recorder, list(history(each.grad_fn for each in outputs))

        def proxies(values: Any) -> list[core.Proxy]:
            tensors = (each for each in leaves(values) if isinstance(each, torch.Tensor))
            return [recorder.proxy(each) for each in tensors if recorder.knows(each)]

        with recorder.fake_mode, _RecordEachOp(recorder):  # which follows a saved output through its copies
            saved = list(map(torch_autograd.saved_by, nodes))
        return proxies(saved), proxies(list(map(torch_autograd.attributes_of, nodes)))

    def backward(
        self,
        given: Sequence[tuple[torch.Tensor, Nesting, bool]],
        sources: Sequence[torch.Tensor],
        create_graph: bool,
        finds_nan: bool,
    ) -> Derivative:
        """Record the way from the gradients of some fakes to those of `sources`.

        `given` has each of those fakes, the nesting of its gradient, and whether that needs a gradient itself.
        """
        recorder, outputs, grads = self.recorder, [output for output, _, _ in given], []
        recorder.start_pass()
        for output, nesting, flag in given:
            like, strides = Value.fresh((), output.dtype, output.device), strides_with(nesting, output.shape)
            grads.append(recorder.add_tensor(like, output.shape, strides, flag, "grad"))
        with (
            _watching(outputs if finds_nan else ()) as watched,
            torch.autograd.set_multithreading_enabled(False),
            recorder.fake_mode,
            _RecordEachOp(recorder),
        ):
            found = no_autocast(torch.autograd.grad)(
                outputs, sources, grads, retain_graph=True, create_graph=create_graph, allow_unused=True
            )
        trace = recorder.finish([*found, *(tensor for _, tensor in watched)], "torch's derivatives")
        return Derivative(trace, grads, found, [complaint for complaint, _ in watched])


@contextlib.contextmanager
def _watching(outputs: Sequence[torch.Tensor]) -> Iterator[list[tuple[str, torch.Tensor]]]:
    """Collect what the nodes behind `outputs` return, each with what anomaly mode would say if it held a NaN."""
    watched: list[tuple[str, torch.Tensor]] = []

    def note(name: str, returned: Sequence[Any], received: Any) -> None:
        for at, each in enumerate(returned):
            if each is not None:
                watched.append((f"Function '{name}' returned nan values in its {at}th output.", each))

    with contextlib.ExitStack() as hooks:
        for node in history(each.grad_fn for each in outputs):
            hooks.enter_context(node.register_hook(functools.partial(note, node.name())))
        yield watched
