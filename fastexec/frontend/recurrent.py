"""Records a recurrent layer: cell by cell if a program can hold them all, else as one call for any length."""

import contextlib
from typing import Any

import torch

from fastexec.compat import torch_tensors
from fastexec.graph.calls import leaves
from fastexec.graph.fakes import size_of
from fastexec.graph.sized_calls import has_symbols
from fastexec.graph.sizes import SizedRecorder

_MOST_CELLS = 128


def record(recorder: SizedRecorder, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], exact: bool) -> Any:
    """With `exact`, the result must have eager's very bits, which cells in turn do not give."""
    if len(args) != 9 or type(args[3]) is not bool:  # a packed sequence has its weights there
        return recorder.call(layer, args, kwargs)
    sequence, _, _, _, layers, dropout, is_training, is_bidirectional, batch_first = args
    with torch_tensors.DisableTorchFunction():
        fake = recorder.stand_in(sequence)
        steps, varies = size_of(fake.size(int(batch_first))), has_symbols(fake)
    is_short = type(steps) is int and steps * layers * (1 + is_bidirectional) <= _MOST_CELLS
    draws = dropout and is_training
    # With symbols, torch's Python runs the cells, and its dropout draws other numbers than eager's.
    is_faithful = not (draws and recorder.varying_inputs)
    if is_short and is_faithful and not exact and (varies or layer is torch.lstm):
        return recorder.call(cell_by_cell, (*args, layer), kwargs)
    is_plain = not (draws or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return recorder.call(layer, args, kwargs, _results_alone if varies and is_plain else None)


def cell_by_cell(sequence: torch.Tensor, *args: Any) -> Any:
    """The layer comes last. On fakes it avoids oneDNN, which keeps a workspace that only autograd can carry."""
    is_fake = isinstance(sequence, torch_tensors.FakeTensor)
    with torch.backends.mkldnn.flags(False, None, None, None) if is_fake else contextlib.nullcontext():
        return args[-1](sequence, *args[:-1])


def _results_alone(sequence: torch.Tensor, state: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    *_, is_bidirectional, batch_first = rest
    states = list(leaves(state))
    steps, batch = sequence.size(int(batch_first)), sequence.size(1 - batch_first)
    output = sequence.new_empty((steps, batch, states[0].size(2) * (1 + is_bidirectional)))
    return output.transpose(0, 1) if batch_first else output, *(each.new_empty(each.shape) for each in states)
