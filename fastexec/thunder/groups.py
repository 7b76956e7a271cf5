"""Decides which results of a pass may share an autograd node, from the graph of their fakes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastexec.compat import torch_autograd
from fastexec.graph.differentiation import history, leaves_behind


def needs_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def sources_of(outputs: Sequence[torch.Tensor], candidates: Sequence[Any]) -> list[int]:
    """The positions of the candidates, which are leaves, in the history of `outputs`."""
    reached = set(map(id, leaves_behind(outputs)))
    return [at for at, each in enumerate(candidates) if id(each) in reached]


@dataclass
class _Output:
    position: int
    sources: set[int]
    reached: set[int]  # its sources, and those that every backward pass through it visits anyway
    saving: set[Any]  # the nodes behind it that save tensors

    def can_join(self, other: "_Output") -> bool:
        # A backward pass follows all edges of a node. It would run the hooks of a source that it has no gradient for.
        adds_no_edge = self.sources <= other.reached and other.sources <= self.reached
        # A node frees all that it has saved, so eager too must allow only one backward pass for the two.
        return adds_no_edge and not self.saving.isdisjoint(other.saving)


def group_outputs(
    outputs: Sequence[Any], candidates: Sequence[Any], also_reached: Mapping[int, set[int]] | None = None
) -> list[list[int]]:
    """The positions of the outputs that need a gradient, with one group for each node, in the order to make them.

    `also_reached` has, for the position of an output, candidates that no backward pass through it can miss.
    """
    groups: list[list[_Output]] = []
    for at, fake in enumerate(outputs):
        if not needs_grad(fake):
            continue
        sources = set(sources_of([fake], candidates))
        saving = set(filter(torch_autograd.saves_tensors, history([fake.grad_fn])))
        output = _Output(at, sources, sources | (also_reached or {}).get(at, set()), saving)
        group = next((each for each in groups if all(map(output.can_join, each))), None)
        if group is None:
            groups.append([output])
        else:
            group.append(output)
    positions = [[each.position for each in group] for group in groups]
    return sorted(positions, key=lambda group: max(torch_autograd.age_of(outputs[at].grad_fn) for at in group))


def inexactness(outputs: Sequence[Any], groups: Sequence[Sequence[int]]) -> str | None:
    """Name what would round otherwise than in eager, with one backward pass for each of these groups."""
    histories = [list(history(outputs[at].grad_fn for at in group)) for group in groups]
    #: For each node, the age and the group of every node that hands it a gradient.
    givers: dict[Any, list[tuple[int, int]]] = defaultdict(list)
    for number, nodes in enumerate(histories):
        for node in nodes:
            for parent, _ in node.next_functions:
                if parent is not None:
                    givers[parent].append((torch_autograd.age_of(node), number))
    for node, given in givers.items():
        # Eager adds the parts from the youngest on. We run the last group first, and a group adds up its own.
        order = [number for _, number in sorted(given, reverse=True)]
        if len(set(order)) == 1:
            continue
        later = [number for number in order if number != order[0]]
        if torch_autograd.is_accumulator(node):
            is_exact = len(order) == 2 or (order == sorted(order, reverse=True) and len(set(later)) == len(later))
        else:  # each group applies it to its own part
            is_exact = len(order) == 2 and torch_autograd.only_moves_elements(node)
        if not is_exact:
            return "a gradient that separate graphs add to"
    return torch_autograd.inexact_among(node for nodes in histories for node in nodes)
