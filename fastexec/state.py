"""torch's thread-local modes, and precomputed switches between them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from fastexec.compat.autocast_flags import AUTOCAST_DEVICES, AUTOCAST_MASK, devices_in, flags
from fastexec.compat.torch_state import set_grad_enabled

P = ParamSpec("P")
R = TypeVar("R")
#: A function and the arguments to call it with.
Invocation = tuple[Callable[..., Any], tuple[Any, ...]]


def autocast_devices() -> tuple[str, ...]:
    return devices_in(flags.word.value & AUTOCAST_MASK)


def no_autocast(fn: Callable[P, R]) -> Callable[P, R]:
    """Wrap `fn` so that it runs with autocast off for every device type.

    The caller's state is read on each call and is back when the call returns or raises.
    """

    @functools.wraps(fn)
    def without_autocast(*args: "P.args", **kwargs: "P.kwargs") -> R:  # Dynamo cannot guard `P.args`
        if flags.word.value & AUTOCAST_MASK:
            return _switch_off_and_call(fn, args, kwargs)
        return fn(*args, **kwargs) if kwargs else fn(*args)  # type: ignore[call-arg]

    return without_autocast


def _switch_off_and_call(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    devices = autocast_devices()
    try:
        for device in devices:
            torch.set_autocast_enabled(device, False)
        return fn(*args, **kwargs)
    finally:
        for device in devices:
            torch.set_autocast_enabled(device, True)


class Modes(NamedTuple):
    """The thread's grad mode, inference mode and autocast."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]  # the device types that have it on
    autocast_cache: bool

    @staticmethod
    def current() -> "Modes":
        return Modes(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            tuple((device, torch.get_autocast_dtype(device)) for device in autocast_devices()),
            torch.is_autocast_cache_enabled(),
        )


def autocast_dtypes() -> dict[str, torch.dtype]:
    return {device: torch.get_autocast_dtype(device) for device in AUTOCAST_DEVICES}


def setters(old: Modes, new: Modes, dtypes: dict[str, torch.dtype]) -> list[Invocation]:
    """The calls that lead from `old` to `new`, inference mode aside. `dtypes` holds where autocast is off."""
    steps: list[Invocation] = []
    if old.grad != new.grad:
        steps.append((set_grad_enabled, (new.grad,)))
    before, after = dict(old.autocast), dict(new.autocast)
    for device in before | after:
        if (device in before) != (device in after):
            steps.append((torch.set_autocast_enabled, (device, device in after)))
        if before.get(device, dtypes[device]) != after.get(device, dtypes[device]):
            steps.append((torch.set_autocast_dtype, (device, after.get(device, dtypes[device]))))
    if old.autocast_cache != new.autocast_cache:
        steps.append((torch.set_autocast_cache_enabled, (new.autocast_cache,)))
    return steps


def leave_autocast() -> None:
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()


def switch(outer: Modes, inner: Modes) -> tuple[list[Invocation], list[Invocation]]:
    """The calls that enter `inner` from `outer`, which must be the modes now, and those that undo it."""
    dtypes = autocast_dtypes()
    enter, undo = setters(outer, inner, dtypes), setters(inner, outer, dtypes)
    if inner.autocast and inner.autocast != outer.autocast:
        # Cached casts of the weights must not outlive the outermost block.
        enter.append((torch.autocast_increment_nesting, ()))
        undo.insert(0, (leave_autocast, ()))
    return enter, undo


@contextlib.contextmanager
def entered(modes: Modes) -> Iterator[None]:
    """For compile time. Generated code has the same steps written out."""
    enter, undo = switch(Modes.current(), modes)
    for function, args in enter:
        function(*args)
    try:
        yield
    finally:
        for function, args in undo:
            function(*args)


class Snapshot:
    """The modes as they are now, to compare with or to go back to."""

    def __init__(self) -> None:
        self.modes, self.dtypes = Modes.current(), autocast_dtypes()
        self.nesting = torch.autocast_increment_nesting() - 1
        torch.autocast_decrement_nesting()

    def steps_to(self, other: "Snapshot") -> list[Invocation]:
        flag_steps = setters(self.modes, other.modes, self.dtypes)
        steps = [step for step in flag_steps if step[0] is not torch.set_autocast_dtype]
        steps += [(torch.set_autocast_dtype, item) for item in other.dtypes.items() if item not in self.dtypes.items()]
        deeper = other.nesting - self.nesting
        nest = torch.autocast_increment_nesting if deeper > 0 else torch.autocast_decrement_nesting
        return steps + [(nest, ())] * abs(deeper)

    def restore(self) -> None:
        for function, args in Snapshot().steps_to(self):
            function(*args)
