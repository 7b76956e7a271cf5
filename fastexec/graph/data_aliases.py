"""Follows the results of `tensor.data`, each of which has a version counter of its own.

A program counts writes by buffer, so it cannot advance that counter. Nothing can tell, unless autograd has saved the
alias: then eager's backward pass raises after a write, and ours would compute with the new values.
"""

from collections.abc import Sequence

import torch

from fastexec.errors import Untraceable
from fastexec.graph.calls import Facts
from fastexec.graph.fakes import Memory


class DataAliases:
    """Is shown the calls of one trace in their order. The Recorder owns it."""

    def __init__(self) -> None:
        self._alias_of: dict[int, int] = {}  # by ids, for each alias and each view of one
        self._in_graph: set[int] = set()

    def note(
        self, name: str, facts: Facts, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor], memory: Memory
    ) -> None:
        """Raises Untraceable for a write through an alias that autograd may have saved."""
        given = [(each, self._alias_of[id(each)]) for each in operands if id(each) in self._alias_of]
        if name == "data":
            self._alias_of |= {id(each): id(each) for each in results}
        elif facts.is_view:
            self._alias_of |= {id(each): alias for _, alias in given[:1] for each in results}
        elif given:
            written = {buffer for buffer, _ in facts.writes}
            if any(alias in self._in_graph and memory.buffer_of(each) in written for each, alias in given):
                raise Untraceable("it writes to a result of .data that autograd has used", "use detach() or clone()")
            if facts.uses_grad:
                self._in_graph.update(alias for _, alias in given)
