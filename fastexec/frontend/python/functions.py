"""Custom autograd Functions. One that is seen to hold only calls of torch can be part of a program."""

import itertools
import math
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fastexec import ops
from fastexec.compat import interpreter, torch_autograd, torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import attached, kinds, operators
from fastexec.graph.calls import TorchCall, facts_of, leaves, map_leaves
from fastexec.graph.draft import Scratch
from fastexec.graph.fakes import non_leaf
from fastexec.graph.nodes import AtenCall
from fastexec.graph.scalars import Scalar
from fastexec.graph.values import Buffer
from fastexec.guards import records
from fastexec.state import Invocation

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

#: A Function whose gradients can be None in more patterns than this is not looked into, and runs as it is.
_MOST_PATTERNS = 8


@dataclass
class _Forward:
    """What the interpreter has seen of a Function's forward."""

    ctx: Any
    outputs: Any
    scratch: Scratch
    effects: list[Invocation]  # its writes to Python objects from outside
    #: Why it cannot run after the trace, whose Python writes come last. Empty if it can.
    obstacle: str
    is_plain: bool  # whether running it again on fakes would show all that it does


def apply_function(tracer: "Tracer", cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Record a call of a Function in the first of three ways that fits.

    A plain one is recorded like a function of torch. One whose backward is plain is recorded as the calls of its
    forward, with that backward attached. Any other runs as it is, and is interpreted only for shapes and guards.
    """
    if not kwargs and (cls in tracer.approach.functions_in_line or _has_new_object(tracer, args)):
        return _apply_in_line(tracer, cls, args)
    recorder, seen = tracer.recorder, list[tuple[_Forward, list[records.Guard] | None]]()
    obstacle = f"the autograd Function {cls.__name__}, which does more than to call torch on its arguments"

    def run(*fakes: Any, **keywords: Any) -> Any:
        ctx = new_context(fakes)
        forward, guards = _forward(tracer, cls, ctx, fakes, keywords), None
        forward.is_plain &= not any(isinstance(each, Scalar) for each in leaves((args, kwargs)))
        if forward.is_plain or (not kwargs and _is_attachable(tracer, forward, args, fakes)):
            guards = _backward_guards(tracer, cls, ctx, forward.outputs)
        if guards is None and forward.obstacle:
            raise Untraceable(f"{cls.__name__}.forward {forward.obstacle}")
        seen.append((forward, guards))
        unchanged = {
            id(recorder.stand_in(each) if recorder.knows(each) else each) for each in torch_autograd.marked_outputs(ctx)
        }

        def output(each: Any) -> Any:
            if not kinds.is_tensor(each) or id(each) in unchanged:
                return each
            if any(ctx.needs_input_grad) and (each.is_floating_point() or each.is_complex()):
                return non_leaf(each.detach().requires_grad_(), obstacle)
            return each.detach()

        return map_leaves(output, forward.outputs)

    with tracer.if_it_branches(functions_in_line=tracer.approach.functions_in_line | {cls}):
        result = operators.record(tracer, cls.apply, args, kwargs, run)
    forward, guards = seen[-1]
    if guards is None:
        return result
    recorder.body.pop()
    reads_state = _rely_on(tracer, guards, cls, forward)
    if forward.is_plain:
        return operators.record(tracer, _as_library_code(cls, reads_state), args, kwargs)
    recorder.keep(forward.scratch)
    return attached.attach(tracer, cls, forward.ctx, args, forward.outputs, reads_state)


def _has_new_object(tracer: "Tracer", args: Any) -> bool:
    """Whether the trace has made one of them, such as a lambda, which a recorded call could not be given."""
    others = (each for each in leaves(args) if not (kinds.is_tensor(each) or kinds.is_constant(each)))
    return any(not isinstance(each, Scalar) and tracer.reads.source_of(each) is None for each in others)


def _apply_in_line(tracer: "Tracer", cls: Any, args: tuple[Any, ...]) -> Any:
    """Record the calls of the forward like any others, and attach the backward. There is no other way to fall to."""
    recorder = tracer.recorder
    with torch_tensors.DisableTorchFunction():
        fakes = [recorder.stand_in(each) if kinds.is_tensor(each) else each for each in args]
        ctx = new_context(fakes)
    forward = _forward(tracer, cls, ctx, args, {}, is_in_line=True)
    recorder.keep(forward.scratch)
    with torch_tensors.DisableTorchFunction(), recorder.fake_mode:
        guards = _backward_guards(tracer, cls, ctx, forward.outputs) if _can_attach(tracer, forward, fakes) else None
    if guards is None:
        raise Untraceable(f"{cls.__name__} branches on data or takes a new object, and its backward is not plain")
    return attached.attach(tracer, cls, ctx, args, forward.outputs, _rely_on(tracer, guards, cls, forward))


def new_context(fakes: Any) -> Any:
    ctx: Any = torch.autograd.function.FunctionCtx()
    has_grad = torch.is_grad_enabled()
    ctx.needs_input_grad = tuple(kinds.is_tensor(each) and each.requires_grad and has_grad for each in fakes)
    return ctx


def _rely_on(tracer: "Tracer", guards: list[records.Guard], cls: Any, forward: _Forward) -> bool:
    """Add the guards of a backward to the trace. Returns whether it reads state, which might change before it runs."""
    for guard in guards:
        tracer.reads.add(guard)
    if all(map(_is_about_code, guards)):
        return False
    effects = len(tracer.writes.effects)

    def require_same_state() -> None:
        """Other values than now would be at odds with the guards that have just been added."""
        if len(tracer.writes.effects) > effects:
            with torch_tensors.DisableTorchFunction(), tracer.recorder.fake_mode:
                if _backward_guards(tracer, cls, forward.ctx, forward.outputs) is None:
                    raise Untraceable(f"it changes what the backward of {cls.__name__} reads")

    tracer.gradients.before_passes.append(require_same_state)
    return True


def _is_attachable(tracer: "Tracer", forward: _Forward, args: Any, fakes: Any) -> bool:
    # A forward has got just an example of a number that changes, and a copy of a container.
    are_fixed = all(kinds.is_tensor(each) or attached.is_fixed(tracer, each) for each in args)
    return are_fixed and _can_attach(tracer, forward, fakes)


def _can_attach(tracer: "Tracer", forward: _Forward, fakes: Any) -> bool:
    is_ours = all(isinstance(each.sym, TorchCall) for each in forward.scratch.calls)
    return is_ours and attached.can_attach(tracer, forward.ctx, fakes, forward.outputs, forward.effects)


def _forward(tracer: "Tracer", cls: Any, ctx: Any, fakes: Any, keywords: Any, is_in_line: bool = False) -> _Forward:
    recorder, reads = tracer.recorder, tracer.reads
    forward, start = tracer.call(getattr, cls, "forward"), len(tracer.writes.effects)
    reads_of_writes, given = reads.reads_of_writes, map_leaves(id, (fakes, keywords))
    passed = [recorder.proxy(each) for each in leaves((fakes, keywords)) if kinds.is_tensor(each)]
    with recorder.scratch(will_be_kept=is_in_line) as scratch, torch.no_grad():
        if torch_autograd.has_separate_context_setup(cls):
            outputs = tracer.call(forward, *fakes, **keywords)
            tracer.call(tracer.call(getattr, cls, "setup_context"), ctx, fakes, outputs)
        else:
            outputs = tracer.call(forward, ctx, *fakes, **keywords)
        is_plain = holds_only_own_values(tracer, (outputs, vars(ctx)))
        is_plain &= all(kinds.is_constant(each) or kinds.is_tensor(each) for each in leaves((fakes, keywords)))
        outputs = map_leaves(recorder.stand_in, outputs)
        for name, value in vars(ctx).items():
            if any(map(kinds.is_tensor, leaves(value))):
                setattr(ctx, name, map_leaves(recorder.stand_in, value))
    effects, obstacle = tracer.writes.effects[start:], ""
    if effects or map_leaves(id, (fakes, keywords)) != given:
        obstacle = "changes Python state"
    elif reads.reads_of_writes > reads_of_writes:
        obstacle = "reads Python state that the function changed before"
    is_plain &= not obstacle and _is_closed(scratch.calls, passed)
    return _Forward(ctx, outputs, scratch, effects, obstacle, is_plain)


def holds_only_own_values(tracer: "Tracer", tree: Any) -> bool:
    """Whether it has just constants, and tensors that are not from outside."""
    return all(
        kinds.is_constant(each) or (kinds.is_tensor(each) and not tracer.reads.source_of(each)) for each in leaves(tree)
    )


def rely_on_stateless_backward(tracer: "Tracer", cls: Any, ctx: Any, outputs: Any) -> bool:
    """Whether the backward only calls torch, and reads no state. If so, its guards are added to the trace."""
    with torch_tensors.DisableTorchFunction(), tracer.recorder.fake_mode:
        guards = _backward_guards(tracer, cls, ctx, outputs)
    if guards is None or not all(map(_is_about_code, guards)):
        return False
    for guard in guards:
        tracer.reads.add(guard)
    return True


def _is_closed(body: list[Any], given: list[Any]) -> bool:
    """Whether these calls are all torch's own, take no other tensors than `given`, and write to none of those."""
    known, own = {each.name for each in given}, set[Buffer]()
    for bsym in body:
        facts = facts_of(bsym)
        if facts.nodes is None:
            return False
        if any(each.name not in known for each in bsym.flat_proxy_args):
            return False
        if any(buffer not in own for buffer, _ in facts.writes) or not all(
            type(each) is AtenCall for each in facts.nodes
        ):
            return False
        known.update(each.name for each in bsym.flat_proxy_outs)
        own.update(each.buffer for node in facts.nodes for each in node.writes)
    return True


def _backward_guards(tracer: "Tracer", cls: Any, ctx: Any, outputs: Any) -> list[records.Guard] | None:
    """What its backward depends on, on any branch that it can take, or None if that does more than to call torch.

    Besides Python state, it can branch on which gradients are None, on their layout, and on grad mode.
    """
    if not any(ctx.needs_input_grad):
        return []
    outputs = list(leaves(outputs))
    for_tensors = (True,) if torch_autograd.materializes_grads(ctx) else (True, False)
    choices = [for_tensors if kinds.is_tensor(each) else (False,) for each in outputs]  # whether it has a gradient
    if math.prod(map(len, choices)) > _MOST_PATTERNS:
        return None
    ctx.saved_tensors = getattr(ctx, "to_save", ())
    guards: dict[Any, records.Guard] = {}
    for present, is_usual in itertools.product(itertools.product(*choices), (True, False)):
        grads = [_gradient(each, is_usual) if has else None for each, has in zip(outputs, present, strict=True)]
        with torch.set_grad_enabled(not (is_usual or torch_autograd.is_once_differentiable(cls))):
            found = _probe_backward(tracer, cls, ctx, grads)
        if found is None:
            return None
        guards |= {each.question: each for each in found}
    # Another answer in a guard of the trace's means that the trace has changed that state.
    known = tracer.reads.guards
    is_changed = any(known.get(question, each).expected != each.expected for question, each in guards.items())
    return None if is_changed else list(guards.values())


def _gradient(output: torch.Tensor, is_usual: bool) -> torch.Tensor:
    """A fake gradient: either as most are, or expanded and with a graph, as that of a sum under `create_graph=True`."""
    if is_usual:
        return torch.empty_like(output)
    expanded = output.new_empty_strided(output.shape, (0,) * output.dim())
    return expanded.requires_grad_(output.is_floating_point() or output.is_complex())


def _probe_backward(tracer: "Tracer", cls: Any, ctx: Any, grads: list[Any]) -> list[records.Guard] | None:
    """Eager does not run backward now, so a tracer of its own looks into it, whose failure is not the trace's."""
    other = type(tracer)(lambda source: False, tracer.recorder.default_device, tracer.language)
    other.recorder.fake_mode, other.contents.copies = (
        tracer.recorder.fake_mode,
        tracer.contents.copies.fork(),
    )
    given = [other.recorder.adopt(each) for each in leaves((grads, vars(ctx))) if kinds.is_tensor(each)]
    for name, value in vars(ctx).items():
        if attached.is_fixed(tracer, value) and not kinds.is_constant(value):
            other.reads.adopt(value, f"ctx.{name}")
    other.reads.adopt(_run_backward, "backward")
    other.is_in_backward = True
    try:
        found = other.run(_run_backward, (cls, ctx, grads), {}, None)
    except (TypeError, AttributeError):
        if all(each is not None for each in grads):
            return None
        found = None  # it does not expect this None, and a pass that gives it one raises as in eager
    except (interpreter.Abort, Exception):  # the Function then runs as it is, and raises what it must
        return None
    finally:
        other.writes.close()
    is_plain = not (other.writes.effects or other.recorder.failure) and _is_closed(other.recorder.body, given)
    is_plain &= all(
        each is None or (kinds.is_tensor(each) and not other.reads.source_of(each)) for each in leaves(found)
    )
    return list(other.reads.guards.values()) if is_plain else None


def _run_backward(cls: Any, ctx: Any, grads: list[Any]) -> Any:
    return cls.backward(ctx, *grads)


def _is_about_code(guard: records.Guard) -> bool:
    """Whether it only says which functions are called, which nobody changes between a forward and a backward pass."""
    if type(guard) is records.Is:
        return (
            callable(guard.expected)
            or isinstance(guard.expected, (types.ModuleType, types.CodeType))
            or hasattr(type(guard.expected), "__get__")
            or getattr(guard.source, "function", None) is ops.definition_of
            or guard.source.label.endswith(("__defaults__", "__mro__"))
        )
    return type(guard) in (records.Has, records.TypeIs) or isinstance(guard, records.Premise)


def _as_library_code(cls: Any, reads_state: bool) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        return cls.apply(*args, **kwargs)

    apply.__name__ = apply.__qualname__ = f"apply_{cls.__name__}"
    vars(apply)["backward_reads_state"] = reads_state
    return apply
