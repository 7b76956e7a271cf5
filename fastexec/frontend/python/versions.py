"""Answers a read of a tensor's version counter."""

from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds
from fastexec.graph import branches
from fastexec.guards import records
from fastexec.guards.sources import Attribute, Call

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer


def version_of(tracer: "Tracer", tensor: torch.Tensor) -> Any:
    recorder = tracer.recorder
    with torch_tensors.DisableTorchFunction():
        fake = recorder.stand_in(tensor)
        if fake.is_inference():
            tracer.give_up(Untraceable("it reads the version of an inference tensor"), may_be_users_error=True)
        inputs = [value for _, value in recorder.inputs if kinds.is_tensor(value)]
        if recorder.scratch_depth or any(map(tracer.gradients.has_other_data, (recorder.original(tensor), *inputs))):
            raise Untraceable("it reads a version inside an autograd Function or a transform, or after assigning .data")
        buffer = recorder.memory.buffer_of(fake)
        if buffer in recorder.memory.inputs and recorder.shares_version_with_base(fake):
            base = next(value for proxy, value in recorder.inputs if branches.buffer_of(proxy) is buffer)
            return _version_of_input(tracer, base)
        # Some of torch's functions finish a result in place, which they do not do on fakes.
        return torch_tensors.version_of(recorder.path.run_ahead(recorder.proxy(fake), "reads a tensor's version"))


def _version_of_input(tracer: "Tracer", tensor: torch.Tensor) -> Any:
    """The version that it has when a call begins, which is an input of the trace, plus the writes since."""
    recorder, reads = tracer.recorder, tracer.reads
    source, written = reads.source_of(tensor), branches.written_by(recorder.body)
    assert source is not None
    others = {
        at: value
        for at, (proxy, value) in enumerate(recorder.inputs)
        if value is not tensor and branches.buffer_of(proxy) in written
    }
    if others:
        question = Call(_shares_memory, source, *(recorder.sources[at] for at in others))
        reads.add(records.Is(question, is_shared := _shares_memory(tensor, *others.values())))
        if is_shared:
            raise Untraceable(f"it reads the version of {source.label}, after writing to a tensor with the same memory")
    at_start = reads.read(torch_tensors.version_of(tensor), Attribute(source, torch_tensors.VERSION), will_vary=True)
    writes = torch_tensors.version_of(recorder.stand_in(tensor))
    return at_start + writes if writes else at_start


def _shares_memory(tensor: Any, *others: Any) -> bool:
    """A guard may ask this before the guards that say that all are dense tensors."""
    if not all(isinstance(each, torch.Tensor) and each.layout is torch.strided for each in (tensor, *others)):
        return True
    return torch_tensors.storage_id(tensor) in map(torch_tensors.storage_id, others)
