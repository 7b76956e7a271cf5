"""The graph: operations on values, in the order in which they must appear to run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from fastexec.graph.values import Size, Value


def values_in(items: Any) -> Iterator[Value]:
    for item in items:
        if isinstance(item, Value):
            yield item
        elif isinstance(item, (list, tuple)):
            yield from values_in(item)


@dataclass(eq=False, slots=True)
class AtenCall:
    """An operator of the dispatcher that is no view. Recording gives these, and passes replace what they can."""

    op: Any
    #: Every argument, in the schema's order, with defaults filled in. A tensor may be given as a Python number.
    args: tuple[Any, ...]
    #: The tensors that it returns, with lists flattened. An in-place operator returns an argument.
    results: tuple[Value | None, ...]
    written: tuple[Value, ...] = ()  # among the arguments

    @property
    def reads(self) -> tuple[Value, ...]:
        return tuple(values_in(self.args))

    @property
    def writes(self) -> tuple[Value, ...]:
        return (*self.written, *(each for each in self.results if each is not None and each not in self.written))

    @property
    def is_on_host(self) -> bool:
        """Whether all of its tensors are on the CPU, so that a kernel of ours could take its place."""
        return all(each.device.type == "cpu" for each in (*self.reads, *self.writes))


@dataclass(eq=False, slots=True)
class Primitive:
    """One elementwise primitive of the chain kernel. It cannot fail. Each tensor operand has the sizes of `out`."""

    name: str
    out: Value
    operands: tuple[Value | float | int | bool, ...]

    @property
    def reads(self) -> tuple[Value, ...]:
        return tuple(values_in(self.operands))

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.out,)


@dataclass(eq=False, slots=True)
class Kernel:
    """A call of the kernel library. Its operands are `writes`, then `reads`."""

    name: str
    writes: tuple[Value, ...]
    reads: tuple[Value, ...]
    ints: tuple[Size, ...] = ()
    floats: tuple[float, ...] = ()
    #: What runs if the kernel declines the sizes or the data, and so what raises eager's error.
    otherwise: AtenCall | None = None
    may_fail: bool = False  # for some data, so that it must run even if nothing reads its results
    draws: bool = False  # random numbers, so that it too must run even if nothing reads its results
    remark: str = ""  # for the reader of a printed program


@dataclass(eq=False, slots=True)
class Arithmetic:
    """Python's arithmetic on numbers, with its errors. A 0-dim tensor counts as its `item()`."""

    name: str
    out: Value
    operands: tuple[Any, ...]  # values, Python numbers and sizes

    @property
    def reads(self) -> tuple[Value, ...]:
        return tuple(values_in(self.operands))

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.out,)


@dataclass(eq=False, slots=True)
class Check:
    """The rest of the graph holds only if `value` is `expected`. If not, all writes and random draws are undone."""

    value: Value
    expected: int  # or a bool
    label: int  # by which `Mismatch` names it

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.value,)

    writes = ()


@dataclass(eq=False, slots=True)
class Commit:
    """An error before this undoes all writes and random draws, and becomes a Restart."""

    reads = writes = ()


@dataclass(eq=False, slots=True)
class Undo:
    """A call to make if the nodes so far are undone. The runtime saves the inputs that no such call writes to."""

    call: AtenCall

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.call.reads

    writes = ()


@dataclass(eq=False, slots=True)
class Bump:
    """Advances the version of the tensor that owns this value's buffer."""

    value: Value
    times: int

    reads = writes = ()


@dataclass(eq=False, slots=True)
class Measure:
    """Gives a symbol, which stands for a size that depends on data, the value of a 0-dim tensor."""

    count: Value
    symbol: Size

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.count,)

    writes = ()


@dataclass(eq=False, slots=True)
class Assume:
    """Marks a call whose sizes depend on data. It has all such symbols so far, and what torch has assumed of them."""

    symbols: tuple[Size, ...]
    conditions: tuple[Size, ...]

    reads = writes = ()


Node = AtenCall | Primitive | Kernel | Arithmetic | Check | Commit | Undo | Bump | Measure | Assume


def may_fail(node: Node) -> bool:
    """Whether some data makes it raise."""
    if isinstance(node, Kernel):
        return node.may_fail
    if isinstance(node, Arithmetic):  # int() refuses NaN
        is_rounded = not node.out.dtype.is_floating_point and any(each.dtype.is_floating_point for each in node.reads)
        return node.name != "item" or is_rounded
    return isinstance(node, AtenCall)


def map_values(change: Callable[[Value], Value], part: Any) -> Any:
    """A copy of a node, or of a list or tuple, in which each value is replaced by what `change` gives for it."""
    if isinstance(part, Value):
        return change(part)
    if isinstance(part, (list, tuple)):
        return type(part)(map_values(change, each) for each in part)
    if isinstance(part, Node):
        return type(part)(*[map_values(change, getattr(part, each.name)) for each in fields(part)])
    return part


@dataclass
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]  # each on a buffer of its own, which the graph makes
    conditions: list[Size] = field(default_factory=list)  # on the sizes, under which it was recorded
