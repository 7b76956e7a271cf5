"""Compiles a region."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.compiler.checked import bind_in_python, with_fresh_outputs
from fastexec.compiler.region import CompileError, Region, Spec, summarize


@dataclass(frozen=True)
class Compiled:
    """A compiled region."""

    origin: str
    source: str
    seconds: dict[str, float]
    _bind: Callable[..., Any]

    def bind(self, otherwise: Callable[..., Any], *, single: bool = False) -> Callable[..., Any]:
        """Return a function that runs the region, or `otherwise` where it cannot."""
        return self._bind(otherwise, single)


def compile_region(
    region: Region, inputs: Sequence[torch.Tensor], *, native: bool = True, disk_cache: bool = True
) -> Compiled:
    """Compile `region` for tensors like `inputs`."""
    from fastexec.compat import inductor
    from fastexec.compiler.capture import capture
    from fastexec.compiler.lowering import lower

    threads = torch.get_num_threads()
    seconds: dict[str, float] = {}
    captured = capture(region, inputs, lambda module, examples: lower(module, examples, threads, seconds))
    if captured is None:
        raise CompileError("the region has no ops")
    try:
        call = inductor.load_wrapper(captured.result.source, captured.result.constants)
    except Exception as error:
        raise CompileError(summarize(error)) from error

    def body(*tensors: torch.Tensor) -> list[torch.Tensor]:
        results = call([tensors[item] if isinstance(item, int) else item for item in captured.arguments])
        return [results[position] for position in captured.order]

    fresh = with_fresh_outputs(body, captured.outputs, list(captured.result.constants.values()))
    specs = [Spec.of(tensor) for tensor in inputs]
    return Compiled(
        "compiled",
        captured.result.source,
        seconds,
        lambda otherwise, single: bind_in_python(fresh, specs, dict(region.bumps), threads, ["cpu"], otherwise, single),
    )
