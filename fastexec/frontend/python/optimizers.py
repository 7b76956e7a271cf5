"""torch's optimizers are interpreted like any other code. These are the few calls in them that cannot be."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import optimizers, torch_tensors
from fastexec.frontend.python.lookasides import query
from fastexec.graph.calls import map_leaves

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer


def _grouping(group: Callable[..., Any]) -> Callable[..., Any]:
    def run(tracer: "Tracer", lists: Any, with_indices: bool = False) -> Any:
        tracer.contents.read_deep(lists := tracer.contents.up_to_date(lists))
        with torch_tensors.DisableTorchFunction():
            groups = group(map_leaves(tracer.recorder.stand_in, lists), with_indices)
        return map_leaves(tracer.recorder.original, groups)

    return run


def _capture_test(test: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tracer, optimizer: query(test)(tracer, optimizer) if torch.accelerator.is_available() else None


_LABEL = torch.profiler.record_function

LOOKASIDES: dict[Any, Callable[..., Any]] = {
    **{each: _grouping(each) for each in optimizers.GROUPERS},
    **{each: _capture_test(each) for each in optimizers.CAPTURE_TESTS},
    # Under the profiler a call shows its regions, and not the labels that were inside it.
    _LABEL.__enter__: lambda tracer, label: label,
    _LABEL.__exit__: lambda tracer, label, *error: None,
}
