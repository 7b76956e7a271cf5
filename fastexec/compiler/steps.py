"""A region as the linker sees it: buffers, views of them, and steps that use the views."""

from dataclasses import dataclass
from typing import NamedTuple

from fastexec.compiler.region import Spec


class Unlinkable(Exception):
    """The wrapper holds something that the linker cannot place. The message says what."""


@dataclass(eq=False)
class Buffer:
    """A block of memory, or for a library call that returns several, the tuple of them."""

    name: str
    spec: Spec | None  # of the tensor that `name` stands for in Python, if it is one
    origin: str  # "input", "constant", "library" (a Python statement made it) or "planned" (the linker provides it)

    @property
    def bytes(self) -> int:
        return self.spec.span if self.spec else 0


class View(NamedTuple):
    """A tensor within a buffer."""

    buffer: Buffer
    spec: Spec | None
    offset: int = 0  # in elements, from the buffer's first

    @classmethod
    def whole(cls, buffer: Buffer) -> "View":
        return cls(buffer, buffer.spec)

    def python(self) -> str:
        """Return an expression for this tensor."""
        if self.spec is None or (self.spec == self.buffer.spec and not self.offset):
            return self.buffer.name
        return f"reinterpret_tensor({self.buffer.name}, {self.spec.sizes}, {self.spec.strides}, {self.offset})"


@dataclass(frozen=True)
class NativeStep:
    """A call of a C++ function on pointers."""

    label: str
    definition: str  # from the parameter list on; steps with equal definitions share a function
    arguments: list[tuple[str, View]]  # each with its pointer type
    work: int  # roughly, in operations on single elements

    @property
    def buffers(self) -> list[Buffer]:
        return [view.buffer for _, view in self.arguments]


@dataclass(frozen=True)
class PythonStep:
    """A statement that needs real tensors."""

    statement: str
    buffers: list[Buffer]  # those that it uses or makes


Step = NativeStep | PythonStep
