"""The operations of our traces: calls of torch's own functions, with what is known about each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
from fastexec.graph.nodes import Bump, Node
from fastexec.graph.values import Buffer, Value
from fastexec.state import Modes

_NESTING = (tuple, list, dict, slice)


def set_layout(proxy: Proxy, layout: Value) -> None:
    vars(proxy)["fastexec_layout"] = layout


def known_layout(proxy: Proxy) -> Value | None:
    return vars(proxy).get("fastexec_layout")


def layout_of(proxy: Proxy) -> Value:
    """A tensor made by another executor is taken to be contiguous; a program checks before it runs."""
    if "fastexec_layout" not in vars(proxy):
        set_layout(proxy, Value.fresh(*describe_proxy(proxy)))
    return vars(proxy)["fastexec_layout"]


@dataclass(frozen=True)
class Facts:
    """What the passes need to know of one call in a trace."""

    modes: Modes | None = None  # None: whatever the caller's are
    writes: tuple[tuple[Buffer, int], ...] = ()  # with the version bumps
    is_view: bool = False
    random: bool = False
    opaque: bool = False  # it runs code that we cannot see, such as a custom op
    irregular: bool = False  # its effect on memory or autograd is more than `writes` and `is_view` say
    may_fail: bool = False  # for some data
    uses_grad: bool = False
    #: All that the call does, as a part of a graph. None if only the call itself can do it, and `obstacle` says why.
    nodes: tuple[Node, ...] | None = None
    obstacle: str = "is not a call of torch"
    #: The layouts of its proxies, arguments first, for which `nodes` hold. A transform may swap a proxy for another.
    layouts: tuple[Value | None, ...] = ()
    location: tuple[str, int] | None = None  # the user's file and line, of a branch or an obstacle
    custom_op: str = ""  # the name of an operator that it reaches, and that is not ATen's
    is_alias: bool = False  # a view that autograd takes for a tensor of its own, as that of `detach()`

    @property
    def must_run(self) -> bool:
        return bool(self.writes) or self.random or self.opaque or self.irregular or self.may_fail


#: The obstacles of calls that are fastexec's own, and nothing for a user to change.
LINKED, HANDS_OVER = "is linked to autograd", "tells autograd of a result"
#: The obstacles of calls that hand a tensor to NumPy or compute with it, and of those that make a tensor of an array.
WITH_NUMPY, FROM_NUMPY = "computes with NumPy", "takes a NumPy array"
UNKNOWN = Facts(opaque=True, irregular=True)


def joined(parts: Sequence[Facts], modes: Modes) -> Facts:
    """The facts of one call that makes these in turn, and whose results have no graph."""
    nodes: list[Node] = []
    for part in parts:
        written = {each.buffer: each for node in part.nodes or () for each in node.writes} if part.writes else {}
        nodes += [*(part.nodes or ()), *(Bump(written[key], times) for key, times in part.writes if times and written)]
    obstacle = next((part.obstacle for part in parts if part.nodes is None), "")
    writes = tuple({buffer: 0 for part in parts for buffer, _ in part.writes}.items())  # the nodes have the bumps
    names = ("random", "opaque", "irregular", "may_fail")
    flags: Any = {name: any(getattr(part, name) for part in parts) for name in names}
    flags["custom_op"] = max((part.custom_op for part in parts), default="")
    return Facts(modes, writes, nodes=None if obstacle else tuple(nodes), obstacle=obstacle, **flags)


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


def layouts_in(*parts: Any) -> tuple[Value | None, ...]:
    return tuple([known_layout(each) for each in leaves(parts) if isinstance(each, Proxy)])


def nodes_of(bsym: BoundSymbol) -> tuple[Node, ...] | None:
    facts = facts_of(bsym)
    if facts.nodes is None or facts.layouts != layouts_in(bsym.args, bsym.kwargs, bsym.output):
        return None
    return facts.nodes


def tensors_in(proxies: Any) -> list[TensorProxy]:
    return [proxy for proxy in proxies if isinstance(proxy, TensorProxy)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Copy the lists, tuples, dicts and slices that torch accepts as arguments, as their plain types."""
    if not isinstance(value, _NESTING):
        return function(value)
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    items = [map_leaves(function, item) if isinstance(item, _NESTING) else function(item) for item in value]
    return items if isinstance(value, list) else tuple(items)


def leaves(value: Any) -> Iterator[Any]:
    """What `map_leaves` would visit, in the same order."""
    found: list[Any] = []
    _collect_leaves((value,), found)
    return iter(found)


def _collect_leaves(items: Iterable[Any], found: list[Any]) -> None:
    for item in items:
        if not isinstance(item, _NESTING):
            found.append(item)
        elif isinstance(item, slice):
            _collect_leaves((item.start, item.stop, item.step), found)
        elif item:
            _collect_leaves(item.values() if isinstance(item, dict) else item, found)
