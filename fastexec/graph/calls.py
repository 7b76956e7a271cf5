"""The operations of our traces: calls of torch's own functions, with what is known about each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastexec.compat.thunder_core import (
    KEEP,
    BoundSymbol,
    Proxy,
    Symbol,
    TensorProxy,
    callable_hook,
    describe_proxy,
)
from fastexec.compat.torch_ops import OpOverload
from fastexec.compat.torch_tensors import storage_id
from fastexec.state import Modes


class Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    storage: int  # equal for tensors that the trace itself made share memory; inputs may overlap unseen
    whole: bool = True  # it covers its storage exactly once

    @staticmethod
    def of(fake: torch.Tensor) -> "Layout":
        whole = fake.numel() * fake.element_size() == fake.untyped_storage().nbytes() and 0 not in fake.stride()
        return Layout(tuple(fake.shape), fake.stride(), fake.dtype, fake.device, storage_id(fake), whole)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device=self.device)


def set_layout(proxy: Proxy, layout: Layout) -> None:
    vars(proxy)["fastexec_layout"] = layout


def layout_of(proxy: Proxy) -> Layout:
    """A tensor made by another executor is taken to be contiguous; a compiled region checks before it runs."""
    if "fastexec_layout" not in vars(proxy):
        sizes, dtype, device = describe_proxy(proxy)
        return Layout(sizes, torch.empty(sizes, device="meta").stride(), dtype, device, hash(proxy.name))
    return vars(proxy)["fastexec_layout"]


@dataclass(frozen=True)
class Facts:
    modes: Modes | None = None  # None: whatever the caller's are
    writes: tuple[tuple[int, int], ...] = ()  # the storage written, and the version bumps
    is_view: bool = False
    random: bool = False
    opaque: bool = False  # it runs code that we cannot see, such as a custom op
    irregular: bool = False  # its effect on memory or autograd is more than `writes` and `is_view` say
    may_fail: bool = False  # for some data
    uses_grad: bool = False
    compilable: bool = False
    schemas: tuple[str, ...] = ()

    @property
    def must_run(self) -> bool:
        return bool(self.writes) or self.random or self.opaque or self.irregular or self.may_fail


UNKNOWN = Facts(opaque=True, irregular=True)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TorchCall(Symbol):
    function: Callable[..., Any]
    facts: Facts


def name_of(function: Any) -> str:
    if isinstance(function, OpOverload):
        return function.name().removeprefix("aten::").replace("::", "_").split(".")[0]
    return str(getattr(function, "__name__", type(function).__name__))


def make_call(
    name: str, function: Callable[..., Any], facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> BoundSymbol:
    """`name` is an identifier that no other function has in the same trace."""

    def meta(*args: Any, **kwargs: Any) -> Any:
        return map_leaves(lambda each: TensorProxy(like=each) if isinstance(each, TensorProxy) else each, output)

    symbol = TorchCall(
        name=name,
        id=f"fastexec.{name}",
        meta=meta,
        is_prim=True,
        tags=[KEEP] if facts.must_run else [],
        function=function,
        facts=facts,
        **callable_hook(name, function),
    )
    return BoundSymbol(symbol, args, kwargs, output, _call_ctx={name: function})


def facts_of(bsym: BoundSymbol) -> Facts:
    return bsym.sym.facts if isinstance(bsym.sym, TorchCall) else UNKNOWN


def tensors_in(proxies: Any) -> list[TensorProxy]:
    return [proxy for proxy in proxies if isinstance(proxy, TensorProxy)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Copy the lists, tuples, dicts and slices that torch accepts as arguments, as their plain types."""
    if isinstance(value, list):
        return [map_leaves(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_leaves(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return iter(found)
