"""From a graph to a native program, by way of the passes or the cache."""

import contextlib
import json
import logging
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.cache import disk, keys, memory
from fastexec.codegen.encoding import Data, Encoder
from fastexec.codegen.listing import listing
from fastexec.errors import CompileError
from fastexec.graph.nodes import Graph
from fastexec.passes import rules  # noqa: F401  (fills the table)
from fastexec.passes.dead_code import without_dead_code
from fastexec.passes.fuse import fuse
from fastexec.passes.journal import with_journals
from fastexec.passes.select import select_kernels
from fastexec.runtime import library

logger = logging.getLogger("fastexec")


class Program:
    """`origin` is "built", "memory" or "disk". Its data is kept packed, since only `explain` reads it again."""

    def __init__(self, packed: bytes, origin: str, generators: list[torch.Generator]) -> None:
        self.packed, self.origin = packed, origin
        runtime, kernels = library.runtime()
        try:
            self._loaded = runtime.Program(self.data, kernels, generators)
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, zlib.error) as error:
            raise CompileError(f"its program is refused: {str(error).partition(chr(10))[0]}") from error

    @property
    def data(self) -> Data:
        return json.loads(zlib.decompress(self.packed))

    @property
    def calls(self) -> int:
        return self._loaded.calls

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

    def listing(self, name: str, input_names: Sequence[str]) -> str:
        return listing(name, self.data, input_names)


def optimised(graph: Graph, exact: bool) -> Graph:
    return fuse(without_dead_code(select_kernels(with_journals(graph), exact)))


def program_of(graph: Graph, *, exact: bool, disk_cache: bool = True) -> Program:
    """With `exact`, it gives eager's very bits. Raises CompileError."""
    recorded = Encoder(graph)
    key = keys.key_of(recorded.data, exact, library.instruction_set())
    # The passes may drop or reorder the uses of generators, which the data only numbers.
    is_cached = not recorded.generators
    if is_cached and (packed := memory.read(key)):
        return Program(packed, "memory", [])
    if is_cached and disk_cache and (packed := disk.read(key.digest)):
        with contextlib.suppress(CompileError):
            program = Program(packed, "disk", [])
            memory.write(key, packed)
            return program
        logger.info("the entry %s of the disk cache is no valid program, and is built again", key.digest[:12])
    encoded = Encoder(optimised(graph, exact))
    program = Program(zlib.compress(json.dumps(encoded.data).encode(), 1), "built", encoded.generators)
    if is_cached:
        memory.write(key, program.packed)
    if is_cached and disk_cache:
        disk.write(key.digest, program.packed)
    return program
