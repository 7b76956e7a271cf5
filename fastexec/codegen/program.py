"""From a graph to a native program, by way of the passes or the cache."""

import contextlib
import json
import logging
import zlib

from fastexec.cache import disk, keys, memory
from fastexec.codegen.encoding import Encoder
from fastexec.codegen.packed import Program
from fastexec.errors import CompileError
from fastexec.graph.nodes import Graph
from fastexec.passes import rules  # noqa: F401  (fills the table)
from fastexec.passes.columns import with_columns_apart
from fastexec.passes.commit import with_earliest_commit
from fastexec.passes.dead_code import without_dead_code
from fastexec.passes.fuse import fuse
from fastexec.passes.in_place import with_operands_reused
from fastexec.passes.journal import with_journals
from fastexec.passes.layers import with_layers
from fastexec.passes.redundancy import without_redundancy
from fastexec.passes.select import select_kernels
from fastexec.runtime import library

logger = logging.getLogger("fastexec")


def optimised(graph: Graph, exact: bool) -> Graph:
    if not exact:
        graph = with_layers(graph)
    graph = with_operands_reused(with_journals(graph))
    graph = without_dead_code(without_redundancy(select_kernels(graph, exact)))
    return fuse(with_earliest_commit(with_columns_apart(graph)))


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
