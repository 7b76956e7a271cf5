"""Records a trace again at the dispatcher, below autocast and autograd, with its backward pass if asked.

The casts and the derivatives are thus torch's own.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.codegen.lean import write_function
from fastexec.compat import thunder_core as core
from fastexec.compat import torch_autograd, torch_tensors
from fastexec.compat.torch_autograd import private_saved_tensors
from fastexec.errors import Untraceable
from fastexec.graph.calls import facts_of, layout_of, make_call, name_of
from fastexec.graph.recorder import Recorder
from fastexec.graph.values import Value
from fastexec.state import Modes, no_autocast

aten = torch.ops.aten


class _RecordEachOp(torch_tensors.TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if op is aten.detach.default:
            result = op(*args)
            recorder.alias(result, recorder.proxy(args[0]))
            return result
        if op is aten.lift_fresh.default:
            op = aten.clone.default
        elif op is aten.empty_like.default:
            # It needs no data, so dropout's mask can be drawn before the region that uses it.
            like = op(*args, **kwargs)
            op, args, kwargs = (
                torch.empty_strided,
                (like.shape, like.stride()),
                {"dtype": like.dtype, "device": like.device},
            )
        return recorder.call(op, args, kwargs)


@dataclass
class Lowered:
    forward: core.TraceCtx
    differentiable: list[bool]  # for each output
    backward: core.TraceCtx | None  # from the gradients of the chosen outputs, and forward's values, to input gradients


def require_lowerable(trace: core.TraceCtx, ambient: Modes) -> None:
    for bsym in core.body_of(trace):
        facts = facts_of(bsym)
        takes_tensors = all(
            isinstance(each, core.TensorProxy) for each in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs)
        )
        if (
            facts.opaque
            or facts.irregular
            or not takes_tensors
            or (facts.modes or ambient).inference != ambient.inference
        ):
            raise Untraceable(f"{bsym.sym.name.removeprefix('torch_')}() has to run as it is")


def _example(layout: Value, requires_grad: bool) -> torch.Tensor:
    """A tensor with this layout that takes no memory."""
    example = torch.empty_strided(layout.sizes, layout.strides, dtype=layout.dtype, device="meta").requires_grad_(
        requires_grad
    )
    return core.on_traced_device(example, layout.device)


def lower(trace: core.TraceCtx, ambient: Modes, with_grads_of: Sequence[bool] | None = None) -> Lowered:
    """Must be called in the modes `ambient`. Backward covers the differentiable outputs that `with_grads_of` picks."""
    recorder = Recorder()
    function = write_function(trace, ambient)
    inputs = [recorder.add_input(_example(layout_of(each), each.requires_grad), each.name) for each in trace.args]
    for (lowered, _), proxy in zip(recorder.inputs, trace.args, strict=True):
        lowered.tags.update(proxy.tags)
    recorder.hand_back_fakes()
    with private_saved_tensors(), recorder.fake_mode, _RecordEachOp(recorder):
        outputs = function(*inputs)
    differentiable = [output.requires_grad for output in outputs]
    forward = recorder.finish(outputs, "fastexec, at the dispatcher")
    forward = core.with_body(forward, map(_below_modes, core.body_of(forward)), "fastexec, at the dispatcher")
    chosen = [each for each, wanted in zip(outputs, with_grads_of or (), strict=False) if wanted and each.requires_grad]
    if not chosen:
        return Lowered(forward, differentiable, None)
    if any(each.requires_grad != proxy.requires_grad for each, proxy in zip(inputs, trace.args, strict=True)):
        raise Untraceable("an input becomes part of the graph")
    if not _share_history(chosen) and all(with_grads_of or ()):
        raise Untraceable("its outputs have separate graphs, each of which may run backward once")
    recorder.body, recorder.inputs = [], []
    grads = [
        recorder.add_input(_example(Value.fresh(each.shape, each.dtype, each.device), False), "grad") for each in chosen
    ]
    recorder.hand_back_fakes()
    wanted = [each for each in inputs if each.requires_grad]
    with torch.autograd.set_multithreading_enabled(False), recorder.fake_mode, _RecordEachOp(recorder):
        found = iter(no_autocast(torch.autograd.grad)(chosen, wanted, grads, allow_unused=True))
    backward = recorder.finish([next(found) if each.requires_grad else None for each in inputs], "fastexec")
    body = map(_below_modes, core.body_of(backward))
    backward = core.assemble(backward, "backward", backward.args, body, backward.output, "torch's derivatives")
    return Lowered(forward, differentiable, backward)


def _share_history(outputs: Sequence[torch.Tensor]) -> bool:
    """Whether some operation lies behind all of `outputs`, so that eager too allows only one backward pass."""
    histories = []
    for output in outputs:
        seen, pending = set(), [output.grad_fn]
        while pending:
            node = pending.pop()
            if node is not None and node not in seen and node.next_functions:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
        histories.append(seen)
    return any(map(torch_autograd.saves_tensors, set.intersection(*histories))) or len(outputs) == 1


def _below_modes(bsym: core.BoundSymbol) -> core.BoundSymbol:
    """The same call, to be run without autocast and autograd."""
    facts = facts_of(bsym)
    # Versions are bumped above the dispatch mode, so the recorder saw none.
    bumps = 0 if "batch_norm" in name_of(bsym.sym.function) else 1
    writes = tuple((storage, bumps) for storage, _ in facts.writes)
    facts = dataclasses.replace(facts, modes=None, uses_grad=False, writes=writes)
    return make_call(bsym.sym.name, bsym.sym.function, facts, bsym.args, bsym.kwargs, bsym.output)
