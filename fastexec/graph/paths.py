"""The path that a trace takes through its branches on data."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fastexec.compat import torch_func, torch_ops, torch_tensors
from fastexec.errors import DATA_DEPENDENT_REMEDY, BranchOutOfPlace, Untraceable
from fastexec.graph import branches
from fastexec.graph.calls import Facts, TorchCall, facts_of, layout_of
from fastexec.graph.evaluation import Evaluation
from fastexec.graph.nodes import Check
from fastexec.graph.scalars import TracedNumber

if TYPE_CHECKING:
    from fastexec.graph.draft import Draft


class Obstacle(NamedTuple):
    """A call that cannot be undone."""

    position: int
    where: str  # such as "after the op ..."


class Path:
    """Decides each branch on data of one trace, and records the check of its outcome."""

    def __init__(self, recorder: "Draft") -> None:
        self.decisions: list[int] = []
        #: The outcomes of the first branches, whatever the data. None if no caller would handle a Mismatch.
        self.assumed: tuple[int, ...] | None = None
        #: How many branches may be checked, not counting those whose outcome is as good as certain.
        self.most_branches: float = math.inf
        #: Whether another thread may draw from the generators, so that they must not be rewound.
        self.shares_generators = False
        self._branches = 0
        self._recorder, self._evaluation = recorder, Evaluation()

    def obstacle(self, is_guessed: bool = False) -> str | None:
        """Why the trace so far could not be run ahead of time, or be undone."""
        if self._recorder.scratch_depth and not (is_guessed and torch_func.is_transforming()):
            return "inside an autograd Function, a hook or a torch.func transform"
        first = self.first_obstacle()
        return None if first is None else first.where

    def first_obstacle(self) -> Obstacle | None:
        return min(self._obstacles(), default=None)

    def _obstacles(self) -> Iterator[Obstacle]:
        recorder = self._recorder
        for at, bsym in enumerate(recorder.body):
            if not isinstance(bsym.sym, TorchCall):
                yield Obstacle(at, f"after another executor's operator {bsym.sym.name}")
            elif bsym.sym.facts.custom_op or (bsym.sym.facts.opaque and torch_ops.is_op_object(bsym.sym.function)):
                yield Obstacle(
                    at, f"after the op {bsym.sym.facts.custom_op or bsym.sym.function}, whose effects cannot be undone"
                )
            elif self.shares_generators and bsym.sym.facts.random:
                yield Obstacle(at, "after a random draw, while other threads may draw too")
        written = branches.written_by(recorder.body)
        for proxy, value in (each for each in recorder.inputs if isinstance(each[1], torch.Tensor)):
            with torch_tensors.DisableTorchFunction():
                where = self._lasting_change(proxy, value, is_written=branches.buffer_of(proxy) in written)
            if where:
                yield Obstacle(self._first_change(proxy), where)

    def _lasting_change(self, proxy: Any, value: torch.Tensor, is_written: bool) -> str | None:
        fake = self._recorder.stand_in(value)
        if not value.is_leaf and fake.is_leaf:
            return f"after cutting {proxy.name} off from its autograd history"
        if is_written:
            now, before = self._recorder.memory.value_of(fake), layout_of(proxy)
            if not fake.is_leaf or now is None or (now.sizes, now.strides) != (before.sizes, before.strides):
                return f"after changing the shape or the autograd history of {proxy.name}"
        return None

    def _first_change(self, proxy: Any) -> int:
        for at, bsym in enumerate(self._recorder.body):
            is_handled = facts_of(bsym).irregular and any(each is proxy for each in bsym.flat_proxy_args)
            if is_handled or branches.buffer_of(proxy) in branches.written_by([bsym]):
                return at
        return 0

    def undoes_a_draw(self, commit: int) -> bool:
        """Whether a check may do so, or an error in the first `commit` calls."""
        body = self._recorder.body
        end = max((commit, *(at for at, bsym in enumerate(body) if branches.is_check(bsym))))
        return any(facts_of(bsym).random for bsym in body[:end])

    def run_ahead(self, proxy: Any, purpose: str) -> Any:
        """The value that `proxy` has by now, on copies of this call's inputs. `purpose` is for the error."""
        recorder = self._recorder
        if where := self.obstacle():
            raise Untraceable(f"it {purpose} {where}")
        return self._evaluation.value_of(proxy, recorder.inputs, recorder.body)

    def decide(self, number: TracedNumber, guess: int | None = None) -> Any:
        """Commit the trace to the value that `number` has in this call, or to `guess`, and record the check of it."""
        recorder, kind = self._recorder, type(number.example)
        if self.assumed is None:
            raise recorder.fail(Untraceable("Python code depends on the value of a tensor", DATA_DEPENDENT_REMEDY))
        if kind not in (bool, int):
            cause = "Python code needs the very value of a float that torch computes"
            raise recorder.fail(Untraceable(cause, DATA_DEPENDENT_REMEDY))
        if where := self.obstacle(is_guessed=guess is not None):
            failure = BranchOutOfPlace if recorder.scratch_depth else Untraceable
            raise recorder.fail(failure(f"it branches on the value of a tensor {where}", DATA_DEPENDENT_REMEDY))
        self._branches += guess is None
        if self._branches > self.most_branches:
            raise recorder.fail(Untraceable("it branches on data in too many ways to trace each"))
        label, proxy = len(self.decisions), recorder.proxy(number)
        outcome = self.assumed[label] if label < len(self.assumed) else guess
        try:
            outcome = kind(
                self._evaluation.value_of(proxy, recorder.inputs, recorder.body) if outcome is None else outcome
            )
        except Untraceable as failure:
            raise recorder.fail(failure) from None
        nodes = (Check(layout_of(proxy), outcome, label),) if abs(outcome) < 2**63 else None
        facts = Facts(may_fail=True, nodes=nodes, location=recorder.locate())
        recorder.append(branches.expect, facts, (proxy, outcome, label), {}, None)
        self.decisions.append(outcome)
        return outcome
