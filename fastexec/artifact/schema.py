"""The artifact: all that is needed to serve a call, whichever front end has traced it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastexec.codegen.packed import Program
from fastexec.guards.epilogue import Epilogue
from fastexec.guards.records import Guard, Premise, TensorIs, TypeIs
from fastexec.guards.sources import Call, Source


@dataclass(frozen=True)
class Computation:
    """The tensor work of a trace."""

    function: Callable[..., Any]
    inputs: Sequence[Source]
    returns_one: bool = False  # instead of a tuple
    #: Set if `function` runs just this program. Only then can the artifact be stored.
    program: Program | None = None


@dataclass(frozen=True)
class Artifact:
    """If the guards hold, the computation runs, and the epilogue makes the call's result of its outputs."""

    guards: Sequence[Guard]
    computation: Computation
    epilogue: Epilogue
    premises: Sequence[Premise] = ()
    decisions: tuple[Any, ...] = ()  # the outcomes of the branches on data that it assumes
    reruns_on_error: bool = False  # if the computation raises, only the original function knows what happens next
    holds_signals: bool = False  # whether Ctrl-C between its lean calls would lose Python writes
    counters: Sequence[Source] = ()  # the numbers that it reads and then changes, so that the next call has others
    operations: int = 0  # how many torch calls it was traced from


class SizeTest(Call):
    """Gives `()` if tensors have the layouts and sizes for which a trace with symbols holds, and else None."""

    def __init__(self, program: Program, *tensors: Source) -> None:
        label = f"the test of the sizes of {', '.join(each.label for each in tensors)[:100]}"
        super().__init__(program.bind(lambda reason, inputs: None, single=False)[0], *tensors, label=label)
        self.program = program


def fix_layouts(guards: Sequence[Guard], inputs: Sequence[Source]) -> bool:
    """Whether these guards leave a program nothing to check of the types and layouts of its inputs."""
    if any(type(each) is TensorIs and each.any_size for each in guards):
        return False
    return {each.source for each in guards if type(each) in (TensorIs, TypeIs)}.issuperset(inputs)
