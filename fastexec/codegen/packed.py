"""A native program, loaded from its packed data. This needs neither the passes nor Thunder."""

import importlib
import json
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fastexec.errors import CompileError
from fastexec.runtime import library

if TYPE_CHECKING:
    from fastexec.codegen.encoding import Data

#: The operator by which a program calls torch.compile.
SUBGRAPH = "fastexec::subgraph"


class Program:
    """`origin` is "built", "memory" or "disk". Its data is kept packed, since only `explain` reads it again."""

    def __init__(self, packed: bytes, origin: str, generators: list[torch.Generator]) -> None:
        self.packed, self.origin, self.generators = packed, origin, generators
        runtime, kernels = library.runtime()
        try:
            data = self.data
            if any(row[:2] == ["aten", SUBGRAPH] for row in data["instructions"]):
                importlib.import_module("fastexec.codegen.compiled_subgraphs")  # which defines that operator
            self._loaded = runtime.Program(data, kernels, generators)
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, zlib.error) as error:
            raise CompileError(f"its program is refused: {str(error).partition(chr(10))[0]}") from error

    @property
    def data(self) -> "Data":
        return json.loads(zlib.decompress(self.packed))

    @property
    def loaded(self) -> Any:
        """The runtime's own object."""
        return self._loaded

    @property
    def calls(self) -> int:
        return self._loaded.calls

    @property
    def seconds(self) -> float:
        """What all of its calls have taken, going by those that were timed."""
        count, nanoseconds = self._loaded.samples
        return float(1e-9 * nanoseconds * self.calls / max(count, 1))

    @property
    def dispatched(self) -> list[str]:
        """The operators that the dispatcher runs, at the latest sizes."""
        rows = self.data["instructions"]
        return [(rows[at] if rows[at][0] == "aten" else rows[at][6])[1] for at in self._loaded.dispatched()]

    @property
    def kernels(self) -> list[str]:
        declined = set(self._loaded.dispatched())
        return [row[1] for at, row in enumerate(self.data["instructions"]) if row[0] == "kernel" and at not in declined]

    def bind(self, otherwise: Callable[[str, tuple[Any, ...]], Any], single: bool) -> Sequence[Callable[..., Any]]:
        """Three ways to call it: with checks; trusting the inputs' layouts; on a list, which it empties to free them.

        Each returns the outputs, or with `single` the only one, or else `otherwise(reason, inputs)`.
        """
        return self._loaded.bind(otherwise, single)
