"""Backward passes inside the function, and the attributes of tensors that go with them.

`.grad`, `.data` and `requires_grad` are Python state: the trace keeps track of them, and the entry assigns them last.
"""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import torch_autograd, torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds, leaf_guards, operators
from fastexec.frontend.python.hooks import HookedPass, Hooks
from fastexec.graph import differentiation
from fastexec.graph.calls import HANDS_OVER, Facts
from fastexec.graph.differentiation import history, leaves_behind
from fastexec.graph.fakes import origin_of
from fastexec.graph.scalars import concrete
from fastexec.guards.sources import Attribute, Call
from fastexec.state import Invocation, Modes

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer

_OUTSIDE = "pass a leaf tensor, or compute it inside the function"


class Gradients:
    """Keeps a trace's `.grad`, `.data` and `requires_grad`, and records its backward passes.

    Its methods take tensors as the traced code sees them: real ones from outside, and fakes.
    """

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer, self._recorder = tracer, tracer.recorder
        self._grads: dict[int, torch.Tensor | None] = {}  # those that the trace has set
        self._assignments: dict[tuple[int, str], Invocation] = {}
        self.hooks = Hooks(tracer)
        self._has_run = False
        self._flagged: set[int] = set()  # the fakes whose `requires_grad` the trace has set
        self._retained: dict[int, torch.Tensor] = {}
        self._swapped: dict[int, list[torch.Tensor]] = {}  # the fakes that have stood for a tensor, in turn
        #: Each raises if the state that an autograd Function's backward reads has changed since its forward.
        self.before_passes: list[Callable[[], None]] = []

    def _assign(self, tensor: torch.Tensor, name: str, value: Any) -> None:
        """Only the last assignment is replayed."""
        effects, step = self._tracer.writes.effects, (setattr, (tensor, name, value))
        if self._tracer.reads.source_of(tensor) is not None:
            earlier, self._assignments[id(tensor), name] = self._assignments.get((id(tensor), name)), step
            place = next((at for at, each in enumerate(effects) if each is earlier), len(effects))
            effects[place : place + 1] = [step]

    def has_other_data(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._swapped

    def require_unwatched(self) -> None:
        """Before a backward pass."""
        for question, name in torch_autograd.WATCHERS.items():
            if self._tracer.reads.read(question(), Call(question, label=name)):
                raise Untraceable(f"it takes derivatives under {name}", "switch that off")
        for check in self.before_passes:
            check()

    def grad_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        reads = self._tracer.reads
        if id(tensor) in self._grads or (source := reads.source_of(tensor)) is None:
            return self._grads.get(id(tensor))
        self._recorder.stand_in(tensor)  # as an input, it is none of the others
        with torch_tensors.DisableTorchFunction():
            return reads.read(tensor.grad, Attribute(source, "grad"))

    def set_grad(self, tensor: torch.Tensor, grad: Any = None) -> None:
        fake, given = self._recorder.stand_in(tensor), self._recorder.stand_in(grad)
        with torch_tensors.DisableTorchFunction():
            fake.grad = given  # for torch's errors
            fake.grad = None
        self._grads[id(tensor)] = grad
        self._assign(tensor, "grad", grad)

    def set_requires_grad(self, tensor: torch.Tensor, requires_grad: Any = True) -> torch.Tensor:
        fake, flag = self._recorder.stand_in(tensor), concrete(requires_grad)
        if self._inherits_requires_grad(fake) or leaf_guards.inherits_requires_grad(self._tracer.reads, tensor):
            raise Untraceable("it sets requires_grad of a view taken under no_grad", leaf_guards.VIEW_REMEDY)
        with torch_tensors.DisableTorchFunction():
            changes = fake.requires_grad is not flag
        if changes:
            self._flagged.add(id(fake))
            if not flag:
                operators.ask_outside(self._tracer, torch.Tensor.is_leaf, "is_leaf", tensor)
            operators.record(self._tracer, differentiation.set_requires_grad, (tensor, flag), {})
            self._assign(tensor, "requires_grad", flag)
        return tensor

    def _inherits_requires_grad(self, fake: torch.Tensor) -> bool:
        """Whether it is a view taken under `no_grad`, which reports its base's `requires_grad` but gets no `.grad`."""
        with torch_tensors.DisableTorchFunction():
            if not fake.is_leaf or id(fake) in self._flagged:
                return False
            base = self._recorder.base_of(fake)
            return base is not None and base is not fake and base.requires_grad

    def retain_grad(self, tensor: torch.Tensor) -> None:
        is_leaf = operators.ask_outside(self._tracer, torch.Tensor.is_leaf, "is_leaf", tensor)
        if not is_leaf and self._tracer.reads.source_of(tensor) is not None:
            raise Untraceable("it calls retain_grad() on a tensor that was computed outside", _OUTSIDE)
        with torch_tensors.DisableTorchFunction():
            self._recorder.stand_in(tensor).retain_grad()
        if not is_leaf:
            self._retained[id(tensor)] = tensor

    def set_data(self, tensor: torch.Tensor, data: Any = None) -> None:
        """From here on another fake, on the new memory, stands for the tensor."""
        recorder, old, new = self._recorder, self._recorder.stand_in(tensor), self._recorder.stand_in(data)
        is_leaf = operators.ask_outside(self._tracer, torch.Tensor.is_leaf, "is_leaf", tensor)
        with torch_tensors.DisableTorchFunction():
            if not kinds.is_tensor(new) or any(map(operator.ne, *map(_kind_of, (old, new)))):
                raise Untraceable("it assigns .data of another shape, dtype or device")
            if recorder.memory.value_of(old) == recorder.memory.value_of(new):  # as `p.data -= step` does
                return
            needs_grad = old.requires_grad
        if not is_leaf:
            raise Untraceable("it assigns .data of a tensor that is no leaf")
        successor = self.set_requires_grad(operators.tensor_property(self._tracer, data, torch.Tensor.data), needs_grad)
        self._keep_on_old_memory(tensor)
        self._swapped.setdefault(id(tensor), [old]).append(successor)
        recorder.rebind(tensor, successor)
        # Assigning `data` itself spares the trace a view. That is right only if `data` keeps one memory throughout.
        self._assign(tensor, "data", successor if self.has_other_data(data) else data)

    def _keep_on_old_memory(self, tensor: torch.Tensor) -> None:
        """Before `tensor` gets other data: what is replayed later, and has taken its memory, gets an alias instead."""

        def alias() -> torch.Tensor:
            return operators.tensor_property(self._tracer, tensor, torch.Tensor.data)

        for taker, data in self._data_assignments():
            if data is tensor and taker is not tensor:
                self._assign(taker, "data", alias())
        self._tracer.arrays.replace_waiting(tensor, alias)

    def _data_assignments(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(tensor, value) for _, (tensor, name, value) in self._assignments.values() if name == "data"]

    def _tensors(self, given: Any) -> list[Any]:
        if kinds.is_tensor(given):
            return [given]
        return self._tracer.items(self._tracer.special(given, "values") if type(given) is dict else given)

    def _sources(self, outputs: Sequence[Any], wanted: Sequence[Any] | None, accumulates: bool) -> list[torch.Tensor]:
        """The tensors at which the history of `outputs` ends. All that a pass over it depends on is guarded."""
        recorder, reads = self._recorder, self._tracer.reads
        if not all(map(kinds.is_tensor, (*outputs, *(wanted or ())))):
            raise Untraceable("a backward pass is given something other than tensors")
        self.require_unwatched()
        sources, outside = self._ends(outputs), [each for each in wanted or () if reads.source_of(each)]
        for tensor in sources:
            if (source := reads.source_of(tensor)) is None:
                continue
            is_leaf = reads.read(tensor.is_leaf, Attribute(source, "is_leaf"))
            if not is_leaf and (accumulates or any(each is not tensor for each in outside)):
                raise Untraceable(f"a backward pass runs into {source.label}, which was computed outside", _OUTSIDE)
        leaf_guards.require_plain(
            reads, [each for each in sources if reads.source_of(each)], self._tracer.language.native
        )
        return [each for each in sources if recorder.stand_in(each).requires_grad]

    def _ends(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        recorder = self._recorder
        ends = [origin_of(each) for each in leaves_behind(map(recorder.stand_in, outputs))]
        if obstacle := next((each for each in ends if isinstance(each, str)), None):
            raise Untraceable(f"a backward pass runs through {obstacle}", "call backward() outside the function")
        return [recorder.original(each) for each in ends]

    def _run(self, function: Callable[..., Any], outputs: Sequence[Any], args: tuple[Any, ...], options: Any) -> Any:
        self._refuse_swapped(outputs, "a backward pass", also_latest=False)
        options = {name: concrete(value) for name, value in options.items()}
        self._has_run = True
        with torch.autograd.set_multithreading_enabled(False):
            return operators.record(self._tracer, function, (outputs, *args), options)

    def _run_with_hooks(self, hooked: HookedPass, outputs: Any, sources: Any, given: Any, options: Any) -> list[Any]:
        if concrete(options.get("create_graph")) or concrete(options.get("is_grads_batched")):
            raise Untraceable("a backward pass with hooks makes a graph, or is batched", leaf_guards.HOOK_REMEDY)
        return hooked.run(lambda hooks: self._run(differentiation.gradients, outputs, (sources, given, hooks), options))

    def _refuse_swapped(self, tensors: Sequence[Any], what: str, also_latest: bool) -> None:
        barred = {id(each) for fakes in self._swapped.values() for each in (fakes if also_latest else fakes[:-1])}
        with torch_tensors.DisableTorchFunction():
            if barred and any(id(each) in barred for each in leaves_behind(map(self._recorder.stand_in, tensors))):
                raise Untraceable(f"{what} needs a tensor whose .data is assigned", "write to it with .data.copy_()")

    def _retained_behind(self, outputs: Sequence[Any]) -> list[torch.Tensor]:
        nodes = set(history(self._recorder.stand_in(each).grad_fn for each in outputs)) if self._retained else ()
        return [each for each in self._retained.values() if each.grad_fn in nodes]

    def backward(self, tensors: Any, grad_tensors: Any = None, *flags: Any, inputs: Any = None, **options: Any) -> None:
        options |= dict(zip(("retain_graph", "create_graph"), flags, strict=False))
        outputs, wanted = self._tensors(tensors), None if inputs is None else self._tensors(inputs)
        with torch_tensors.DisableTorchFunction():
            holders = self._sources(outputs, wanted, accumulates=True)
            if wanted is not None:
                options["inputs"] = wanted
                holders = [each for each in holders if any(each is other for other in wanted)]
                self._retained |= {id(each): each for each in wanted if not self._recorder.stand_in(each).is_leaf}
            retained = self._retained_behind(outputs)
        if (hooked := HookedPass(self._tracer, outputs, holders, accumulates=True)).is_needed:
            if retained or not holders:
                raise Untraceable("a backward pass with hooks passes a tensor that retains its gradient")
            options = {name: value for name, value in options.items() if name != "inputs"}
            self._run_with_hooks(hooked, outputs, holders, grad_tensors, options | {"allow_unused": True})
            return
        holders += retained
        old = [self.grad_of(each) for each in holders]
        new = self._run(differentiation.backward, outputs, (grad_tensors, holders, old), options)
        for holder, before, grad in zip(holders, old, new, strict=True):
            if grad is not before:
                self.set_grad(holder, grad)

    def grad(self, outputs: Any, inputs: Any, grad_outputs: Any = None, *flags: Any, **options: Any) -> Any:
        names = ("retain_graph", "create_graph", "only_inputs", "allow_unused", "is_grads_batched", "materialize_grads")
        options |= dict(zip(names, flags, strict=False))
        outputs, wanted = self._tensors(outputs), self._tensors(inputs)
        with torch_tensors.DisableTorchFunction():
            self._sources(outputs, wanted, accumulates=False)
            if self._retained_behind(outputs):
                raise Untraceable("torch.autograd.grad() passes a tensor that retains its gradient", "use backward()")
        if (hooked := HookedPass(self._tracer, outputs, wanted, accumulates=False)).is_needed:
            if concrete(options.get("materialize_grads")) or len(set(map(id, wanted))) < len(wanted):
                raise Untraceable("torch.autograd.grad() with hooks makes up gradients, or has an input twice")
            found = tuple(self._run_with_hooks(hooked, outputs, wanted, grad_outputs, options))
        else:
            found = self._run(differentiation.gradients, outputs, (wanted, grad_outputs), options)
        return dict(zip(inputs, found, strict=True)) if type(inputs) is dict else found

    def finish_results(self, outputs: Sequence[Any]) -> list[Any]:
        """Record what makes the results look like eager's, and return them.

        A result that needs no graph is cut off from its own, so that the calls before it can do without autograd.
        """
        recorder, inputs = self._recorder, [value for _, value in self._recorder.inputs if kinds.is_tensor(value)]
        for tensor, data in self._data_assignments():
            if recorder.memory.value_of(recorder.stand_in(tensor)) != recorder.memory.value_of(recorder.stand_in(data)):
                raise Untraceable("it reshapes a tensor in place after assigning .data", "use a view")
        for _, (tensor, name, value) in self._assignments.values():
            if name == "requires_grad" and recorder.stand_in(tensor).requires_grad is not value:
                raise Untraceable("it sets requires_grad, and then changes that by an operation in place")
        fakes = {id(each): recorder.peek(each) for each in (*outputs, *inputs) if kinds.is_tensor(each)}
        complaints = {id(each): self._complaint(fakes.get(id(each))) for each in outputs}
        live = [fake for key, fake in fakes.items() if not (fake.is_leaf or complaints.get(key))]
        self._refuse_swapped(live, "the graph of a result", also_latest=True)
        self.hooks.require_none_left(live)
        needed = {id(each) for each in leaves_behind(live)}
        for tensor in (each for each in inputs if id(each) in self._swapped):
            for _ in range(sum(map(torch_tensors.version_of, self._swapped[id(tensor)][1:]))):
                first = recorder.proxy_of_fake(self._swapped[id(tensor)][0])
                recorder.append(
                    torch.autograd.graph.increment_version,
                    Facts(may_fail=True, obstacle=HANDS_OVER),
                    (first,),
                    {},
                    None,
                )
        finished = []
        for output in outputs:
            result = fake = fakes.get(id(output), output)
            if complaint := complaints[id(output)]:
                sources = [each for each in self._ends([output]) if self._tracer.reads.source_of(each)]
                sources = [each for each in sources if recorder.stand_in(each).requires_grad]
                result = recorder.call(torch.Tensor.detach, (fake,), {})
                if sources:
                    self._append(differentiation.spent, result, complaint, *sources)
                else:
                    self._append(_spent_alone, result, complaint)
            elif kinds.is_tensor(fake) and fake.is_leaf and fake.requires_grad and id(fake) not in needed:
                result = recorder.call(torch.Tensor.detach, (fake,), {})
                self._append(torch.Tensor.requires_grad_, result)
                if self._inherits_requires_grad(fake):
                    with torch.no_grad():
                        result = recorder.call(torch.Tensor.__getitem__, (result, ...), {})
            if id(output) in self._retained:
                self._append(torch.Tensor.retain_grad, result)
            if (grad := self._grads.get(id(output))) is not None:
                self._append(setattr, result, "grad", grad)
            finished.append(result)
        return finished

    def _complaint(self, fake: torch.Tensor | None) -> str | None:
        return differentiation.why_spent(fake) if self._has_run and fake is not None and not fake.is_leaf else None

    def _append(self, function: Callable[..., Any], *args: Any) -> None:
        """A call that changes what autograd knows of its first argument."""
        modes, uses_grad = Modes.current()._replace(grad=True), function is setattr and args[-1].requires_grad
        facts = Facts(modes, irregular=True, uses_grad=uses_grad, obstacle=HANDS_OVER)
        self._recorder.append(function, facts, tuple(map(self._recorder.proxy, args)), {}, None)


def _spent_alone(tensor: torch.Tensor, message: str) -> None:
    differentiation.spent(tensor, message, torch.empty(0, requires_grad=True))


def _kind_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _backward_of(
    tracer: "Tracer",
    tensor: Any,
    gradient: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    inputs: Any = None,
) -> None:
    tracer.gradients.backward(tensor, gradient, retain_graph, create_graph, inputs=inputs)


def _variable(tracer: "Tracer", data: Any, requires_grad: Any = False) -> torch.Tensor:
    return tracer.gradients.set_requires_grad(tracer.call(torch.Tensor.detach, data), requires_grad)


def _register_hook(tracer: "Tracer", tensor: torch.Tensor, hook: Any) -> Any:
    return tracer.gradients.hooks.register(tracer.recorder.original(tensor), hook)


def _method(name: str) -> Callable[..., Any]:
    def call(tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
        return getattr(tracer.gradients, name)(*map(tracer.recorder.original, args), **kwargs)

    return call


LOOKASIDES: dict[Any, Callable[..., Any]] = {
    torch.Tensor.backward: _backward_of,
    torch.autograd.Variable: _variable,
    torch.autograd.backward: _method("backward"),
    torch.autograd.grad: _method("grad"),
    torch.Tensor.requires_grad_: _method("set_requires_grad"),
    torch.Tensor.retain_grad: _method("retain_grad"),
    torch.Tensor.register_hook: _register_hook,
}
