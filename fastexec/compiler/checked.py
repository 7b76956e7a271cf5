"""The checks around compiled code, in Python and for any device. runtime.cpp makes the same ones in C++."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fastexec.compiler.region import Spec

Body = Callable[..., Sequence[torch.Tensor]]
_Repair = tuple[int, Callable[[torch.Tensor], torch.Tensor]]  # the position of an output, and what mends it

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
# Inductor's kernels for accelerators load whole vectors from their inputs.
_ACCELERATOR_ALIGNMENT = 16


def bind_in_python(
    body: Body,
    inputs: Sequence[Spec],
    bumps: Mapping[int, int],
    threads: int,
    devices: Sequence[str],
    otherwise: Callable[..., Any],
    single: bool,
) -> Callable[..., Any]:
    """Return a function that runs `body` on the tensors that it was compiled for, and `otherwise` on any others."""
    spans = [spec.span for spec in inputs]

    def region(*tensors: Any) -> Any:
        if (
            len(tensors) != len(inputs)
            or torch.get_num_threads() != threads
            or not all(map(_matches, tensors, inputs, spans))
            or not all(_can_mutate(position, tensors, spans) for position in bumps)
        ):
            return otherwise(*tensors)
        # `data` has its own version counter, so library calls in the body add nothing to the bumps below.
        arguments = [tensor.data if position in bumps else tensor for position, tensor in enumerate(tensors)]
        try:
            with contextlib.ExitStack() as modes:
                modes.enter_context(torch.no_grad())
                for device in filter(torch.is_autocast_enabled, devices):
                    modes.enter_context(torch.autocast(device, enabled=False))
                outputs = body(*arguments)
        except Exception:
            if bumps:
                raise
        else:
            for position, count in bumps.items():
                torch.autograd.graph.increment_version([tensors[position]] * count)
            return outputs[0] if single else outputs
        return otherwise(*tensors)

    return region


def _matches(tensor: Any, spec: Spec, span: int) -> bool:
    if (
        type(tensor) not in _PLAIN_TYPES
        or tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor.dtype is not spec.dtype
        or tensor.device != spec.device
        or tensor.shape != spec.sizes
        or not (tensor.stride() == spec.strides or spec.addresses_like(tensor.stride()))
        or tensor.is_neg()
        or tensor.is_conj()
    ):
        return False
    try:
        address, available = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except RuntimeError:  # functorch's wrappers have no storage
        return False
    itemsize = spec.dtype.itemsize
    alignment = itemsize if spec.device.type == "cpu" else _ACCELERATOR_ALIGNMENT
    within_storage = tensor.storage_offset() * itemsize + span <= available
    # Zero tensors and functional wrappers have a storage, but no address.
    return span == 0 or (address != 0 and address % alignment == 0 and within_storage)


def _can_mutate(position: int, tensors: Sequence[torch.Tensor], spans: Sequence[int]) -> bool:
    target = tensors[position]
    if target.is_inference() and not torch.is_inference_mode_enabled():
        return False
    start = target.data_ptr()
    return not any(
        max(start, other.data_ptr()) < min(start + spans[position], other.data_ptr() + spans[index])
        for index, other in enumerate(tensors)
        if index != position
    )


def with_fresh_outputs(body: Body, outputs: Sequence[Spec], constants: Sequence[torch.Tensor]) -> Body:
    """Wrap `body` so that its outputs share no memory and have eager's strides, which Inductor does not promise."""
    # Which outputs fall short is a property of the code, so the first call finds out for all.
    repairs: list[_Repair] | None = None

    def call(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        nonlocal repairs
        results = body(*tensors)
        if repairs is None:
            repairs = _find_repairs(results, outputs, [*tensors, *constants])
        if repairs:
            results = list(results)
            for position, repair in repairs:
                results[position] = repair(results[position])
        return tuple(results)

    return call


def _find_repairs(
    results: Sequence[torch.Tensor], outputs: Sequence[Spec], others: Sequence[torch.Tensor]
) -> list[_Repair]:
    taken = {tensor.untyped_storage().data_ptr() for tensor in others}
    repairs: list[_Repair] = []
    for position, (result, spec) in enumerate(zip(results, outputs, strict=True)):
        address = result.untyped_storage().data_ptr()
        if address in taken or not spec.span or not spec.addresses_like(result.stride()):
            repairs.append((position, spec.copy_of))
        elif result.stride() != spec.strides:
            repairs.append((position, spec.restride))
        taken.add(address)
    return repairs
