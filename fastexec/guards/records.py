"""The kinds of guard. Each can observe a value, so that it can be checked, compared and explained."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from fastexec.compat import torch_state
from fastexec.graph.devices import current_index
from fastexec.guards.sources import BROKEN_PATH, Call, Fetch, Fixed, Source
from fastexec.state import Modes, autocast_dtypes


def exactly(value: Any) -> Any:
    """A form of an immutable value in which 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals NaN."""
    if isinstance(value, float):
        return type(value), value.hex(), math.copysign(1, value)
    if isinstance(value, complex):
        return type(value), exactly(value.real), exactly(value.imag)
    if isinstance(value, (tuple, frozenset)):
        return type(value), *map(exactly, value)
    if isinstance(value, range):
        return range, value.start, value.stop, value.step
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        return type(value), value.tobytes()
    return type(value), value


def compares_plainly(value: Any) -> bool:
    """Whether another value of the same type is the same value just when it is `==`."""
    if type(value) is float:
        return value == value and value != 0
    if type(value) is tuple:
        return all(type(item) is str for item in value)
    return type(value) in (int, str, bytes, torch.device, torch.Size)


def keys_of(container: Any) -> tuple[Any, ...]:
    """The keys of a dict or the members of a set, in order, past any `__iter__` of a subclass."""
    base: Any = next((base for base in (OrderedDict, dict, set) if isinstance(container, base)), type(container))
    return tuple(base.__iter__(container))


def all_distinct(*objects: Any) -> bool:
    return len(set(map(id, objects))) == len(objects)


def own_methods(*tensors: torch.Tensor) -> tuple[str, ...]:
    """The attributes of these tensors that hide one of their class, as after `x.sum = x.max`."""
    return tuple([name for each in tensors for name in vars(each) if type(name) is str and hasattr(type(each), name)])


class TensorFacts(NamedTuple):
    """All that a trace assumes of a tensor, which is everything but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    layout: torch.layout
    requires_grad: bool
    conjugated: bool
    negated: bool
    inference: bool
    type: type
    own_methods: tuple[str, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "TensorFacts":
        dense = tensor.layout is torch.strided and not tensor.is_nested
        return TensorFacts(
            tuple(tensor.shape) if dense else (),
            tensor.stride() if dense else (),
            tensor.dtype,
            tensor.device,
            torch.jagged if tensor.is_nested else tensor.layout,
            tensor.requires_grad,
            tensor.is_conj(),
            tensor.is_neg(),
            tensor.is_inference(),
            type(tensor),
            own_methods(tensor),
        )

    def sizeless(self) -> "TensorFacts":
        """The same, with only the number of its sizes."""
        return self._replace(shape=(-1,) * len(self.shape), strides=())


class GlobalState(NamedTuple):
    """The modes and settings of torch that a trace assumes."""

    grad_enabled: bool
    inference_mode: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    autocast_cache: bool
    autocast_dtypes: tuple[torch.dtype, ...]
    default_dtype: torch.dtype
    threads: int
    settings: tuple[tuple[str, Any], ...]

    @staticmethod
    def current() -> "GlobalState":
        return GlobalState(
            *Modes.current(),
            tuple(autocast_dtypes().values()),
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch_state.settings(),
        )


STATE = Call(GlobalState.current, label="torch's state")


@dataclass(eq=False)
class Guard:
    """Holds while what `observe` sees of the value at `source` matches `expected`."""

    source: Source
    expected: Any
    subject: ClassVar[str] = "{}"

    @property
    def question(self) -> Any:
        """Guards with the same question differ in `expected` alone."""
        return type(self), self.source

    def observe(self, value: Any) -> Any:
        return value

    def matches(self, observed: Any) -> bool:
        return bool(observed == self.expected)

    def failure(self, fetch: Fetch) -> str | None:
        """Say how the guard fails for this call, or return None if it holds."""
        subject = self.subject.format(self.source.label, self)
        try:
            observed = self.observe(fetch(self.source))
        except BROKEN_PATH:
            return f"{subject} was {_show(self.expected)}, and is gone"
        if self.matches(observed):
            return None
        if isinstance(observed, (TensorFacts, GlobalState)):
            old, new = _fields(self.expected), _fields(observed)
            return f"{subject}: " + "; ".join(
                f"{key} was {old[key]}, is {new[key]}" for key in old if old[key] != new[key]
            )
        return f"{subject} was {_show(self.expected)}, is {_show(observed)}"

    def describe(self) -> str:
        return f"{self.subject.format(self.source.label, self)} is {_show(self.expected)}"


class Is(Guard):
    def matches(self, observed: Any) -> bool:
        return observed is self.expected


class TypeIs(Is):
    subject = "the type of {}"

    def observe(self, value: Any) -> Any:
        return type(value)


class Equals(Guard):
    def matches(self, observed: Any) -> bool:
        return type(observed) is type(self.expected) and exactly(observed) == exactly(self.expected)


class Length(Guard):
    """For built-in containers whose `__len__` is their own."""

    subject = "the length of {}"

    def observe(self, value: Any) -> Any:
        return len(value)


@dataclass(eq=False)
class Has(Guard):
    """For built-in containers whose `__contains__` is their own."""

    key: Hashable = None
    subject = "'{1.key!r} in {0}'"

    @property
    def question(self) -> Hashable:
        return Has, self.source, self.key

    def observe(self, value: Any) -> Any:
        return self.key in value


@dataclass(eq=False)
class Same(Guard):
    """The value at `source` is the object at `expected`, which is a source too."""

    def failure(self, fetch: Fetch) -> str | None:
        with contextlib.suppress(*BROKEN_PATH):
            if fetch(self.source) is fetch(self.expected):
                return None
        return f"{self.source.label} was the same object as {self.expected.label}, and is not"


@dataclass(eq=False)
class TensorIs(Guard):
    """The tensors of all such guards must also be distinct objects."""

    any_size: bool = False

    def observe(self, value: Any) -> Any:
        facts = TensorFacts.of(value)
        return facts.sizeless() if self.any_size else facts


def for_any_size(guard: Guard) -> Guard:
    """The same guard, except that a tensor may have any sizes and strides."""
    return TensorIs(guard.source, guard.expected.sizeless(), any_size=True) if type(guard) is TensorIs else guard


class StateIs(Guard):
    """On `STATE`."""


class Premise(Is):
    """Cannot fail in the process that made the trace, so only one that loads the trace from disk checks it."""


class OnlyInThisProcess(Premise):
    """The trace depends on a hash or the like, so it cannot be stored. The label of its source says on what."""


class HasAddress(Premise):
    """`id()` has given the trace the number `expected`. It can be stored only if that number is nowhere in it."""


def on_current_device(device_type: str) -> Guard:
    """A trace reads a device without an index, as in `x.to("cuda")`, as the one that is current when it is made."""
    current = Call(current_index, Fixed(device_type, device_type), label=f"the current device of {device_type}")
    return Equals(current, current_index(device_type))


def distinct(sources: Sequence[Source]) -> Guard:
    names = ", ".join(source.label for source in sources)
    return Is(Call(all_distinct, *sources, label=f"'{names[:120]} are distinct objects'"), True)


def first_failure(guards: Iterable[Guard], fetch: Fetch) -> tuple[int, str]:
    """How many of `guards` hold before one fails, and how that one fails."""
    ordered = list(guards)
    ordered.append(distinct([guard.source for guard in ordered if isinstance(guard, TensorIs)]))
    for held, guard in enumerate(ordered):
        if reason := guard.failure(fetch):
            return held, reason
    return len(ordered), "a global setting of torch changed"


def _fields(facts: TensorFacts | GlobalState) -> dict[str, Any]:
    fields = facts._asdict()
    settings = fields.pop("settings", ())
    return fields | dict(settings)


def _show(value: Any) -> str:
    if isinstance(value, TensorFacts):
        return f"{value.dtype} on {value.device}, of shape {value.shape} and strides {value.strides}"
    if isinstance(value, GlobalState):
        return f"unchanged (grad_enabled is {value.grad_enabled}, autocast is {dict(value.autocast) or 'off'})"
    if isinstance(value, Source):
        return value.label
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    plain = value is None or type(value).__module__ in ("builtins", "torch", "enum") or isinstance(value, type)
    text = repr(value) if plain else f"<{type(value).__name__} {getattr(value, 'name', '')}>".replace(" >", ">")
    return text if len(text) <= 100 else text[:97] + "..."
