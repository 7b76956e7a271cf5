"""Finds a region in memory or on disk, or else has it compiled."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.compiler.region import CompileError, Region, Spec

logger = logging.getLogger("fastexec")

#: How many regions stay in memory after their last user is gone.
MEMORY_ENTRIES = 256

# The key and the loaded code, by digest, least recently used first.
_memory: OrderedDict[str, tuple[Any, Any]] = OrderedDict()


class Compiled:
    """A compiled region."""

    def __init__(self, loaded: Any, origin: str, seconds: dict[str, float]) -> None:
        self.origin = origin  # "compiled", "memory" or "disk"
        self.source: str = loaded.source  # the generated code
        self.seconds = seconds  # by stage
        self._loaded = loaded

    def bind(self, otherwise: Callable[..., Any], *, single: bool = False) -> Callable[..., Any]:
        """Return a function from the region's inputs to the tuple of its outputs, or with `single` to the only one.

        It returns `otherwise(*inputs)` for inputs that the code was not compiled for, and if the code raises without
        having mutated anything.
        """
        if single and self._loaded.outputs != 1:
            raise ValueError(f"single=True needs a region with one output, not {self._loaded.outputs}")
        return self._loaded.bind(otherwise, single)


def compile_region(
    region: Region, inputs: Sequence[torch.Tensor], *, native: bool = True, disk_cache: bool = True
) -> Compiled:
    """Compile `region` for tensors like `inputs`, without running it. Calls must not overlap in time.

    With `native`, a region on the CPU is linked into native calls. Raises CompileError with the cause.
    """
    # These import Inductor's config, which a process that compiles nothing need not pay for.
    from fastexec.compiler import disk, program
    from fastexec.compiler.key import key_of, log_miss

    started = time.perf_counter()
    specs, threads = _specs_of(region, inputs), torch.get_num_threads()
    key = key_of(region, specs, native, threads)
    seconds = {"key": time.perf_counter() - started}
    if key and key.digest in _memory:
        _memory.move_to_end(key.digest)
        return Compiled(_memory[key.digest][1], "memory", seconds)

    loaded, origin = None, "disk"
    if key and disk_cache and (stored := disk.read(key.digest)):
        try:
            loaded = program.load(stored, specs, threads)
        except CompileError as cause:
            logger.info("a region from the disk cache is compiled again: %s", cause)
        seconds["load"] = time.perf_counter() - started - sum(seconds.values())
    if loaded is None:
        if key:
            log_miss(key, (cached for cached, _ in _memory.values()))
        from fastexec.compiler.afresh import compile_afresh

        seconds["import"] = time.perf_counter() - started - sum(seconds.values())
        (loaded, stored), origin = compile_afresh(region, inputs, native, threads, seconds), "compiled"
        if key and disk_cache and stored:
            disk.write(key.digest, stored)
    if key:
        _memory[key.digest] = (key, loaded)
        while len(_memory) > MEMORY_ENTRIES:
            _memory.popitem(last=False)
    return Compiled(loaded, origin, seconds)


def clear_memory_cache() -> None:
    """Forget the regions in memory. Those that are bound keep working."""
    _memory.clear()


def _specs_of(region: Region, inputs: Sequence[torch.Tensor]) -> list[Spec]:
    for position, tensor in enumerate(inputs):
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            raise CompileError(f"input {position} is not a dense tensor with data")
    specs = [Spec.of(tensor) for tensor in inputs]
    for position, _ in region.bumps:
        spec = specs[position]
        if spec.span < inputs[position].nbytes or any(n > 1 and not step for n, step in zip(*spec[:2], strict=True)):
            raise CompileError(f"input {position} is mutated, but some of its elements share memory")
    return specs
