"""Records the calls that seed, save and restore a random generator, in their place among the draws."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds
from fastexec.graph.calls import Facts
from fastexec.graph.scalars import example_of
from fastexec.state import Modes

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer


def _record(tracer: "Tracer", function: Any, generator: torch.Generator, *args: Any, result: Any = None) -> None:
    """It counts as a draw from `generator`, so a call that starts again on another path first rewinds that."""
    if generator.device.type != "cpu":
        raise Untraceable(f"it calls {function.__name__}() for a generator on {generator.device}")
    recorder = tracer.recorder
    tracer.reads.pin(generator)
    tracer.stakes.note()
    facts = Facts(Modes.current(), random=True, may_fail=True, obstacle="handles a generator's state")
    output = None if result is None else recorder.adopt(result)
    recorder.append(function, facts, (generator, *map(recorder.proxy, args)), {}, output)


def manual_seed(default_generator: torch.Generator, seed: int) -> None:
    """`torch.manual_seed`, with the generator that it changes among its arguments."""
    torch.random.manual_seed(seed)


def _seed_all(tracer: "Tracer", seed: Any) -> torch.Generator:
    if torch.accelerator.is_available():
        raise Untraceable("it calls torch.manual_seed(), which also seeds the accelerator")
    tracer.reads.adopt(torch.default_generator, "torch.default_generator")
    _record(tracer, manual_seed, torch.default_generator, tracer.call(int, seed))
    return torch.default_generator


def _seed_one(tracer: "Tracer", generator: torch.Generator, seed: Any, /) -> torch.Generator:
    if type(example_of(seed)) is not int:
        raise Untraceable(f"it seeds a generator with a {tracer.type_of(seed).__name__}", "pass an int")
    _record(tracer, torch.Generator.manual_seed, generator, seed)
    return generator


def _get_state(tracer: "Tracer", generator: torch.Generator, /) -> torch.Tensor:
    with torch_tensors.DisableTorchFunction():
        size = generator.get_state().shape
        with tracer.recorder.fake_mode:
            state = torch.empty(size, dtype=torch.uint8, device="cpu")
    _record(tracer, torch.Generator.get_state, generator, result=state)
    return state


def _set_state(tracer: "Tracer", generator: torch.Generator, state: Any, /) -> torch.Generator:
    if not kinds.is_tensor(state):
        raise Untraceable(f"it gives set_state() a {tracer.type_of(state).__name__}", "pass a tensor")
    # This is as a rule in a `finally` block, as in `fork_rng`. After an error, only the original function runs that.
    tracer.stakes.catches_errors = True
    _record(tracer, torch.Generator.set_state, generator, state)
    return generator


LOOKASIDES: dict[Any, Callable[..., Any]] = {
    torch.random.manual_seed: _seed_all,
    torch.Generator.manual_seed: _seed_one,
    torch.Generator.get_state: _get_state,
    torch.Generator.set_state: _set_state,
}
