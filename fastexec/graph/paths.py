"""The path that a trace takes through its branches on data."""

import math
from typing import TYPE_CHECKING, Any

import torch

from fastexec.compat import torch_func, torch_ops, torch_tensors
from fastexec.errors import DATA_DEPENDENT_REMEDY, BranchOutOfPlace, Untraceable
from fastexec.graph import branches
from fastexec.graph.calls import Facts, TorchCall, layout_of
from fastexec.graph.evaluation import Evaluation
from fastexec.graph.nodes import Check
from fastexec.graph.scalars import TracedNumber

if TYPE_CHECKING:
    from fastexec.graph.draft import Draft


class Path:
    """Decides each branch on data of one trace, and records the check of its outcome."""

    def __init__(self, recorder: "Draft") -> None:
        self.decisions: list[int] = []
        #: The outcomes of the first branches, whatever the data. None if no caller would handle a Mismatch.
        self.assumed: tuple[int, ...] | None = None
        #: How many branches may be checked, not counting those whose outcome is as good as certain.
        self.most_branches: float = math.inf
        self._branches = 0
        self._recorder, self._evaluation = recorder, Evaluation()

    def obstacle(self, is_guessed: bool = False) -> str | None:
        """Why the trace so far could not be run ahead of time, or be undone."""
        recorder = self._recorder
        if recorder.scratch_depth and not (is_guessed and torch_func.is_transforming()):
            return "inside an autograd Function, a hook or a torch.func transform"
        for bsym in recorder.body:
            if not isinstance(bsym.sym, TorchCall):
                return f"after another executor's operator {bsym.sym.name}"
            if bsym.sym.facts.opaque and torch_ops.is_op_object(bsym.sym.function):
                return f"after the op {bsym.sym.function}, whose effects cannot be undone"
        written = branches.written_by(recorder.body)
        for proxy, value in (each for each in recorder.inputs if isinstance(each[1], torch.Tensor)):
            with torch_tensors.DisableTorchFunction():
                if not value.is_leaf and recorder.stand_in(value).is_leaf:
                    return f"after cutting {proxy.name} off from its autograd history"
                if branches.buffer_of(proxy) not in written:
                    continue
                fake, before = recorder.stand_in(value), layout_of(proxy)
                now = recorder.memory.value_of(fake)
                if not fake.is_leaf or now is None or (now.sizes, now.strides) != (before.sizes, before.strides):
                    return f"after changing the shape or the autograd history of {proxy.name}"
        return None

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
        if guess is None:
            recorder.before_branch()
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
