"""torch.func. A transform runs as it is, on fakes, and is one call of the trace; only its function is interpreted."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from fastexec.codegen.lean import write_function
from fastexec.compat import thunder_core as core
from fastexec.compat import torch_func, torch_state
from fastexec.errors import Untraceable
from fastexec.frontend.python import attributes, kinds, operators
from fastexec.frontend.python.contents import MISSING
from fastexec.graph.calls import Facts, facts_of, joined, known_layout, leaves, tensors_in
from fastexec.graph.observer import Observer
from fastexec.graph.scalars import Scalar, concrete
from fastexec.state import Modes

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

#: Applies a transform to a function, and calls the result with the other arguments.
Apply = Callable[..., Any]
_HOLE = object()


class _Tree:
    """A tree of torch's, without its tensors. What is no constant is left out: the recorded calls do not need it."""

    def __init__(self, tree: Any) -> None:
        items, self._spec = torch_func.flatten(tree)
        self._items = [_HOLE if kinds.is_tensor(each) else each if kinds.is_constant(each) else None for each in items]

    def filled(self, tensors: Any) -> Any:
        remaining = iter(tensors)
        return torch_func.unflatten([next(remaining) if each is _HOLE else each for each in self._items], self._spec)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [each for each in torch_func.flatten(tree)[0] if isinstance(each, torch.Tensor)]


@dataclass
class _Body:
    """One call of the transformed function."""

    calls: list[core.BoundSymbol]
    parameters: list[core.Proxy]
    outputs: list[core.Proxy]
    result: _Tree
    modes: Modes

    def captured(self) -> dict[str, core.Proxy]:
        own = {each.name for each in (*self.parameters, *(out for bsym in self.calls for out in bsym.flat_proxy_outs))}
        used = (*(each for bsym in self.calls for each in bsym.flat_proxy_args), *self.outputs)
        return {each.name: each for each in used if each.name not in own}


def _lean(apply: Apply, name: str, arguments: _Tree, bodies: list[Callable[[], Any]], trees: list[_Tree]) -> Any:
    def transformed(given: list[torch.Tensor], captured: list[Any]) -> list[torch.Tensor]:
        remaining = zip(bodies, trees, strict=True)

        def function(*args: Any, **kwargs: Any) -> Any:
            body, tree = next(remaining)
            return tree.filled(body(*_tensors_in((args, kwargs)), *captured))

        args, kwargs = arguments.filled(given)
        return _tensors_in(apply(function, *args, **kwargs))

    transformed.__name__ = name
    return transformed


class _Recording:
    """Collects what a transform does to fakes, and what the function inside it does, in order."""

    def __init__(self, tracer: "Tracer", function: Any) -> None:
        self._tracer, self._recorder, self._function = tracer, tracer.recorder, function
        self.seen = Observer(tracer.recorder.memory, ())
        self.bodies: list[_Body] = []
        self._parts: list[Facts] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder, start = self._recorder, len(self._recorder.body)
        self._cut()
        with torch_func.without_dispatch_modes(), recorder.scratch():
            parameters = [recorder.adopt(each, anew=True) for each in _tensors_in((args, kwargs))]
            with operators.RecordingMode(self._tracer):
                result = self._tracer.call(self._function, *args, **kwargs)
            result = with_stand_ins(self._tracer, result)
            outputs, calls = [recorder.proxy_of_fake(each) for each in _tensors_in(result)], recorder.body[start:]
        self.bodies.append(_Body(calls, parameters, outputs, _Tree(result), Modes.current()))
        self._parts += map(facts_of, calls)
        if obstacle := recorder.inexactness(_tensors_in(result)):
            self.seen.refuse(obstacle)
        return result

    def _cut(self) -> None:
        seen = self.seen
        nodes = None if seen.obstacle or seen.irregular else tuple(seen.nodes)
        flags: Any = {"random": seen.random, "opaque": seen.opaque, "may_fail": seen.may_fail}
        self._parts.append(Facts(**flags, nodes=nodes, obstacle=seen.obstacle or "does more than fake tensors show"))
        seen.nodes = []

    def facts(self) -> Facts:
        self._cut()
        return joined(self._parts, Modes.current())


def with_stand_ins(tracer: "Tracer", tree: Any, taker: str = "a torch.func transform") -> Any:
    tree = tracer.contents.up_to_date(tree)
    innermost = {id(each) for each in tracer.contents.read_deep(tree)}
    items, spec = torch_func.flatten(tree)
    if not all(id(each) in innermost or kinds.container_base(each) for each in items):
        raise Untraceable(f"{taker} takes apart an object of a registered class", "use dicts and tuples")
    return torch_func.unflatten(
        [tracer.recorder.stand_in(each) if kinds.is_tensor(each) else each for each in items], spec
    )


def _record(tracer: "Tracer", apply: Apply, name: str, function: Any, args: Any, kwargs: Any) -> Any:
    if not torch_func.TRANSFORMS.met:
        raise Untraceable(f"it calls torch.func.{name}()", "use a supported torch")
    recorder, recording = tracer.recorder, _Recording(tracer, function)
    tracer.gradients.require_unwatched()
    tracer.stakes.note()
    with torch_state.without_function_modes():
        args, kwargs = with_stand_ins(tracer, (args, kwargs))
        given = _tensors_in((args, kwargs))
        with operators.failing_on_fakes(tracer, name), recorder.fake_mode, recording.seen:
            result = apply(recording, *args, **kwargs)
        facts, results = recording.facts(), _tensors_in(result)
        if any(isinstance(each, Scalar) for each in torch_func.flatten(result)[0]):
            raise Untraceable(f"torch.func.{name}() returns a Python number that is computed")
        captured = list({key: each for body in recording.bodies for key, each in body.captured().items()}.values())
        bodies = [_callable_of(recorder.trace, body, captured) for body in recording.bodies]
        lean = _lean(apply, name, _Tree((args, kwargs)), bodies, [body.result for body in recording.bodies])
        operands = ([recorder.proxy_of_fake(each) for each in given], captured)
        outputs = [None if recorder.knows(each) else recorder.adopt(each) for each in results]
        facts = replace(facts, uses_grad=any(each.requires_grad for each in results))
        outside = {layout.buffer for each in leaves(operands) if (layout := known_layout(each))}
        made = {layout.buffer for each in outputs if each is not None and (layout := known_layout(each))}
        if outside & (made | {buffer for buffer, _ in facts.writes}):
            facts = replace(facts, opaque=True, nodes=None, obstacle="returns a view of an argument, or writes to one")
        facts = replace(
            facts,
            uses_grad=facts.uses_grad
            or (
                facts.opaque
                and torch.is_grad_enabled()
                and any(each.requires_grad for each in tensors_in(leaves(operands)))
            ),
        )
        recorder.append(lean, facts, operands, {}, outputs)
        inner = tuple(bsym for body in recording.bodies for bsym in body.calls)
        recorder.body.append(recorder.body.pop().from_bsym(subsymbols=inner))
        items, spec = torch_func.flatten(result)
        return torch_func.unflatten(list(map(recorder.original, items)), spec)


def _callable_of(like: core.TraceCtx, body: _Body, captured: list[core.Proxy]) -> Callable[..., Any]:
    trace = core.assemble(like, "transformed", (*body.parameters, *captured), body.calls, body.outputs, "fastexec")
    return write_function(trace, body.modes)


def call_closure(tracer: "Tracer", closure: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call what one of the factories has made, here or outside."""
    cells = zip(closure.__code__.co_freevars, attributes.get_attribute(tracer, closure, "__closure__"), strict=True)
    held = {name: concrete(attributes.get_attribute(tracer, cell, "cell_contents")) for name, cell in cells}
    function = held.pop("func")
    tracer.reads.pin(tuple(tracer.contents.read_deep(tuple(held.values()))))
    held = {name: each if kinds.is_constant(each) else _settings(each) for name, each in held.items()}
    like = torch_func.closure_with(closure, held | {"func": None})

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return torch_func.closure_with(like, held | {"func": function})(*args, **kwargs)

    return _record(tracer, apply, torch_func.CLOSURES[closure.__code__].__name__, function, args, kwargs)


def _settings(tree: Any) -> Any:
    items, spec = torch_func.flatten(tree)
    return torch_func.unflatten([copy.copy(concrete(each)) for each in items], spec)


def _make_closure(factory: Any, tracer: "Tracer", func: Any, *args: Any, **kwargs: Any) -> Any:
    """The factory copies attributes from its function, which would take many guards and serve nothing."""
    made = factory(abs, *map(concrete, args), **{name: concrete(each) for name, each in kwargs.items()})
    made.__closure__[made.__code__.co_freevars.index("func")].cell_contents = func
    return made


def _jvp(tracer: "Tracer", func: Any, *args: Any, **kwargs: Any) -> Any:
    return _record(tracer, torch.func.jvp, "jvp", func, args, kwargs)


@contextlib.contextmanager
def _without_writes_that_cancel(tracer: "Tracer") -> Iterator[None]:
    effects, start = tracer.writes.effects, len(tracer.writes.effects)
    earlier = {id(args[0]) for _, args in effects if args}
    yield

    def cancels(function: Any, args: tuple[Any, ...]) -> bool:
        if function.__name__ != "__setitem__" or not isinstance(args[0], dict) or id(args[0]) in earlier:
            return False
        before = dict(tracer.contents.originals[id(args[0])][1])
        return before.get(args[1], MISSING) is tracer.contents.copies.now(args[0]).get(args[1])

    kept = [at for at in range(start, len(effects)) if not cancels(*effects[at])]
    tracer.effect_locations[start:] = [tracer.effect_locations[at] for at in kept if at < len(tracer.effect_locations)]
    effects[start:] = [effects[at] for at in kept]


def _functional_call(tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
    """It puts tensors into a module and takes them out again, and a call need not replay that."""
    with _without_writes_that_cancel(tracer):
        return tracer.run_function(torch.func.functional_call, args, kwargs)


LOOKASIDES: dict[Any, Callable[..., Any]] = {
    **{
        each: functools.partial(_make_closure, each)
        for each in torch_func.CLOSURES.values()
        if torch_func.TRANSFORMS.met
    },
    torch.func.jvp: _jvp,
    torch.func.functional_call: _functional_call,
}
