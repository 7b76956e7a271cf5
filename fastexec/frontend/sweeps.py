"""Runs a recurrent layer as a loop over its cell, so that a Repeat serves all lengths, with or without gradients."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fastexec.progress import is_compiling

#: Up to this many multiply-adds a step, the loop is faster than ATen.
_MOST_WORK = 2**23


def _lstm(x: Any, recurrent: Any, hidden: Any, memory: Any) -> tuple[Any, Any]:
    keep_new, keep_old, new, show = (x + recurrent).chunk(4, 1)
    memory = keep_old.sigmoid() * memory + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _gru(x: Any, recurrent: Any, hidden: Any, memory: None) -> tuple[Any, None]:
    (reset, keep, new), (old_reset, old_keep, old_new) = x.chunk(3, 1), recurrent.chunk(3, 1)
    new = (new + (reset + old_reset).sigmoid() * old_new).tanh()
    return (hidden - new) * (keep + old_keep).sigmoid() + new, None


def _tanh(x: Any, recurrent: Any, hidden: Any, memory: None) -> tuple[Any, None]:
    return (x + recurrent).tanh(), None


def _relu(x: Any, recurrent: Any, hidden: Any, memory: None) -> tuple[Any, None]:
    return (x + recurrent).relu(), None


#: For each layer its cell, and how many gates that has.
_CELLS: dict[Any, tuple[Callable[..., Any], int]] = {
    torch.lstm: (_lstm, 4),
    torch.gru: (_gru, 3),
    torch.rnn_tanh: (_tanh, 1),
    torch.rnn_relu: (_relu, 1),
}


def sweep(cell: Callable[..., Any], steps: Iterator[Any], hidden: Any, memory: Any, weight: Any, bias: Any) -> Any:
    """One direction of one layer. `steps` are its inputs times their weight. An iterator is never unrolled."""
    outputs = []
    for x in steps:
        hidden, memory = cell(x, F.linear(hidden, weight, bias), hidden, memory)
        # With these copies no result of a trip feeds another. So it is one program, and all trips share a node.
        outputs.append(hidden.clone())
        hidden, memory = hidden.clone(), None if memory is None else memory.clone()
    return outputs, memory


class LayerInLoops:
    """Takes the arguments of `layer`, which is `torch.lstm` or the like. `traced_sweep` is `sweep` with a cache."""

    def __init__(self, layer: Any, traced_sweep: Callable[..., Any]) -> None:
        self._layer, self._sweep, self.__name__ = layer, traced_sweep, layer.__name__

    def __call__(self, sequence: torch.Tensor, state: Any, weights: Sequence[torch.Tensor], *settings: Any) -> Any:
        has_biases, layers, dropout, is_training, is_bidirectional, batch_first = settings
        states = list(state) if self._layer is torch.lstm else [state]
        x, directions = sequence.transpose(0, 1) if batch_first else sequence, 1 + is_bidirectional
        # A trace that runs ahead to decide a branch must not start another.
        if is_compiling() or not self._suits(x, states, weights, has_biases, layers, directions):
            return self._layer(sequence, state, weights, *settings)
        count, last_states = 4 if has_biases else 2, list[tuple[Any, Any]]()
        for level in range(layers):
            x = torch.dropout(x, dropout, True) if level and dropout and is_training else x
            halves = []
            for at in range(level * directions, (level + 1) * directions):
                of_input, of_hidden, *biases = weights[at * count : (at + 1) * count]
                input_bias, hidden_bias = biases if biases else (None, None)
                order, first = -1 if at % directions else 1, [*(each[at].contiguous() for each in states), None]
                steps = iter(F.linear(x, of_input, input_bias).contiguous().unbind()[::order])
                outputs, memory = self._sweep(_CELLS[self._layer][0], steps, *first[:2], of_hidden, hidden_bias)
                halves.append(torch.stack(outputs[::order]))
                last_states.append((outputs[-1], memory))
            x = torch.cat(halves, 2) if is_bidirectional else halves[0]
        final = [torch.stack(each) for each in list(zip(*last_states, strict=True))[: len(states)]]
        return x.transpose(0, 1) if batch_first else x, *final

    def _suits(
        self, x: Any, states: list[Any], weights: Sequence[Any], has_biases: bool, layers: int, directions: int
    ) -> bool:
        """Whether the call is small, and right. ATen raises the errors, and has the LSTMs with projections."""
        if x.dim() != 3 or 0 in x.shape or states[0].dim() != 3:
            return False
        batch, width = x.size(1), states[0].size(2)
        gates = _CELLS[self._layer][1] * width
        shapes: list[tuple[int, ...]] = [(layers * directions, batch, width)] * len(states)
        for at in range(layers * directions):
            shapes += [(gates, x.size(2) if at < directions else width * directions), (gates, width)]
            shapes += [(gates,), (gates,)] if has_biases else []
        tensors = (*states, *weights)
        is_right = [each.shape for each in tensors] == shapes and all(each.dtype is x.dtype for each in tensors)
        is_plain = x.dtype in (torch.float32, torch.float64) and all(each.is_cpu for each in (x, *tensors))
        is_fused = self._layer is torch.lstm and x.dtype is torch.float32  # by oneDNN, which is as fast as the loop
        return is_right and is_plain and not is_fused and 0 < batch * width * gates <= _MOST_WORK
