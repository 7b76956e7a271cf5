"""Records a recurrent layer: cell by cell if a program can hold them all, else as one call for any length."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.compat import torch_func, torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.sweeps import LayerInLoops
from fastexec.graph.calls import leaves
from fastexec.graph.fakes import non_leaf, size_of
from fastexec.graph.sized_calls import has_symbols
from fastexec.graph.sizes import SizedRecorder

_MOST_CELLS = 128


@dataclass
class Sequences:
    """What the traces of one jitted function have in common for its recurrent layers."""

    #: Gives the cache of `sweeps.sweep`.
    traced_sweep: Callable[[], Callable[..., Any]]
    #: Once lengths have varied, no trace holds cells. So a `backward()` behind a layer becomes a host call, and the
    #: next trace can have a symbol for the length.
    have_varied: bool = False


def record(
    recorder: SizedRecorder,
    layer: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    exact: bool,
    sequences: Sequences | None = None,
) -> Any:
    """With `exact`, the result must have eager's very bits, which cells in turn do not give.

    There are `sequences` if the function may have host calls.
    """
    if len(args) != 9 or type(args[3]) is not bool:  # a packed sequence has its weights there
        return recorder.call(layer, args, kwargs)
    sequence, _, _, _, layers, dropout, is_training, is_bidirectional, batch_first = args
    with torch_tensors.DisableTorchFunction():
        fake = recorder.stand_in(sequence)
        steps, varies = size_of(fake.size(int(batch_first))), has_symbols(fake)
    is_short = type(steps) is int and steps * layers * (1 + is_bidirectional) <= _MOST_CELLS
    draws, has_autocast = dropout and is_training, torch.is_autocast_enabled(fake.device.type)
    if sequences and not has_autocast and not recorder.scratch_depth and not torch_func.is_transforming():
        sequences.have_varied |= type(steps) is not int
        if sequences.have_varied or not is_short:
            function = layer if exact else LayerInLoops(layer, sequences.traced_sweep())
            return recorder.call(function, args, kwargs, _results_alone)
    # With symbols, torch's Python runs the cells, and its dropout draws other numbers than eager's.
    is_faithful = not (draws and recorder.varying_inputs)
    if is_short and is_faithful and not exact and (varies or layer is torch.lstm):
        return _with_true_states(recorder.call(cell_by_cell, (*args, layer), kwargs))
    is_plain = not (draws or has_autocast or (torch.is_grad_enabled() and type(steps) is int))
    return _with_true_states(recorder.call(layer, args, kwargs, _results_alone if varies and is_plain else None))


def _with_true_states(results: Any) -> Any:
    """With a symbol for the batch, torch 2.9 gives the last states of an LSTM one dimension too many."""
    with torch_tensors.DisableTorchFunction():
        if results[-1].ndim != 3:
            raise Untraceable("this torch cannot trace an LSTM for any size of batch", "upgrade torch")
    return results


def cell_by_cell(sequence: torch.Tensor, *args: Any) -> Any:
    """The layer comes last. On fakes it avoids oneDNN, which keeps a workspace that only autograd can carry."""
    is_fake = isinstance(sequence, torch_tensors.FakeTensor)
    with torch.backends.mkldnn.flags(False, None, None, None) if is_fake else contextlib.nullcontext():
        return args[-1](sequence, *args[:-1])


def _results_alone(sequence: torch.Tensor, state: Any, weights: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    """Fakes for the results of a layer that runs as it is."""
    _, layers, dropout, is_training, is_bidirectional, batch_first = settings
    states = list(leaves(state))
    if dropout and is_training and layers > 1:
        torch.rand((), device=sequence.device)  # so that the call is known to draw
    steps, batch = sequence.size(int(batch_first)), sequence.size(1 - batch_first)
    results = [sequence.new_empty((steps, batch, states[0].size(2) * (1 + is_bidirectional)))]
    results += [each.new_empty(each.shape) for each in states]
    if torch.is_grad_enabled() and any(each.requires_grad for each in (sequence, *states, *weights)):
        results = [non_leaf(each.requires_grad_(), "a recurrent layer") for each in results]
    return results[0].transpose(0, 1) if batch_first else results[0], *results[1:]
