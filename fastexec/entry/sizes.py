"""Decides which sizes of a function's tensors are traced as symbols, so that one entry serves them all."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fastexec.artifact.schema import SizeTest
from fastexec.codegen.packed import Program
from fastexec.errors import Untraceable
from fastexec.graph.devices import has_programs
from fastexec.guards import records
from fastexec.guards.records import Guard
from fastexec.guards.sources import Call, Fetch, Source

if TYPE_CHECKING:
    from fastexec.frontend.python.call import SizeConditions

#: A size or a stride varies once it has had this many values.
SIZES_BEFORE_VARYING = 2
#: A size stops varying once this many traces have needed its very value.
_MOST_PINS = 2
#: A short trace spends much of a call on working out its sizes, so those that come often get an entry of their own.
LONGEST_TO_SPECIALISE, MOST_SPECIALISED = 64, 128
_SAMPLES_TO_SPECIALISE, _HITS_BETWEEN_SAMPLES, _MOST_COUNTED = 3, 24, 1024
#: A tensor, its rank, and a dimension or ("stride", dimension).
Dimension = tuple[Hashable, int, Hashable]


def _tensor_at(source: Source) -> Hashable:
    """What names a tensor in all traces. Each has a source of its own for a tensor that it makes of an array."""
    return source.label if type(source) is Call else source


def _numbers(shape: Iterable[int], strides: Iterable[int]) -> dict[Hashable, int]:
    return {**dict(enumerate(shape)), **{("stride", dim): stride for dim, stride in enumerate(strides)}}


class Sizes:
    """The sizes that the traces of one function have seen."""

    def __init__(self, at_once: bool) -> None:
        self._at_once = at_once  # for all sizes of the arguments
        self._first: dict[tuple[Hashable, int], records.TensorFacts] = {}
        self._seen: dict[Dimension, dict[int, None]] = defaultdict(dict)  # in order, where there was more than one
        self._pins: Counter[Dimension] = Counter()
        #: By grad mode, why the function is traced for each set of sizes after all.
        self.obstacles: dict[bool, str] = {}

    @property
    def may_vary(self) -> bool:
        has_varied = any(len(each) >= SIZES_BEFORE_VARYING for each in self._seen.values())
        return (self._at_once or has_varied) and torch.is_grad_enabled() not in self.obstacles

    def note(self, guards: Iterable[Guard]) -> None:
        for guard in guards:
            if type(guard) is records.TensorIs:
                self._note_facts(guard.source, guard.expected)

    def note_tensor(self, source: Source, value: Any) -> None:
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested:
            self._note_facts(source, records.TensorFacts.of(value))

    def _note_facts(self, source: Source, facts: records.TensorFacts) -> None:
        tensor = _tensor_at(source), len(facts.shape)
        if (first := self._first.setdefault(tensor, facts)) != facts:
            before = _numbers(first.shape, first.strides)
            for dim, number in _numbers(facts.shape, facts.strides).items():
                self._seen[*tensor, dim] |= dict.fromkeys((before[dim], number))

    def varying(self, source: Source, tensor: torch.Tensor) -> dict[Hashable, Hashable]:
        """As `SizedRecorder.add_input` takes them. Sizes that have had the same values share a symbol."""
        if not has_programs(tensor.device) or tensor.layout is not torch.strided or tensor.is_nested:
            return {}
        keys: dict[Hashable, Hashable] = {}
        for dim, number in _numbers(tensor.shape, tensor.stride()).items():
            place = _tensor_at(source), tensor.dim(), dim
            if number < 2 or self._pins[place] >= _MOST_PINS:  # torch treats the sizes 0 and 1 apart
                continue
            if len(self._seen.get(place, ())) >= SIZES_BEFORE_VARYING:
                keys[dim] = tuple(self._seen[place])
            elif self._at_once and source.from_arguments and type(dim) is int and type(tensor) is torch.Tensor:
                keys[dim] = place
            elif type(dim) is int and self._follows_another(source, tensor, number):
                keys[dim] = "follows", number
        return keys

    def _follows_another(self, source: Source, tensor: torch.Tensor, size: int) -> bool:
        """Whether a new argument has a size that another has had while varying, as a cache has its prompt's length."""
        is_new = (_tensor_at(source), tensor.dim()) not in self._first
        if not (is_new and source.from_arguments and type(tensor) is torch.Tensor):
            return False
        return any(type(place[2]) is int and size in seen and len(seen) > 1 for place, seen in self._seen.items())

    def with_size_test(
        self, guards: Iterable[Guard], size_conditions: "SizeConditions", program: Program, fetch: Fetch
    ) -> list[Guard]:
        """`guards`, with a test by `program` in place of the sizes and strides of the tensors of `size_conditions`."""
        self._pins.update((_tensor_at(source), rank, dim) for source, rank, dim in size_conditions.pinned)
        tested = set(size_conditions.sources)
        kept = [records.for_any_size(each) if each.source in tested else each for each in guards]
        test = records.Is(SizeTest(program, *size_conditions.sources), ())
        if test.failure(fetch):
            raise Untraceable("a native program does not take these tensors")
        return [*kept, test]


class Specialiser:
    """Watches the entries of one function whose sizes are symbols, for sizes that come often."""

    def __init__(self) -> None:
        self._count = 0

    def sampler(
        self, guards: Sequence[Guard], specialise: Callable[[list[Guard], Fetch], None]
    ) -> Callable[[tuple[Any, ...], dict[str, Any]], int]:
        """It calls `specialise` with the guards for such sizes. `guards` are from `Sizes.with_size_test`."""
        (test,) = (each for each in guards if isinstance(each.source, SizeTest))
        others, counts, turns = [each for each in guards if each is not test], Counter[Hashable](), itertools.count()

        def sample(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
            fetch = Fetch(args, kwargs)
            facts = {source: records.TensorFacts.of(fetch(source)) for source in test.source.parents}
            if len(counts) >= _MOST_COUNTED:
                counts.clear()
            counts[key := tuple(facts.values())] += 1
            if counts[key] == _SAMPLES_TO_SPECIALISE and self._count < MOST_SPECIALISED and not test.failure(fetch):
                self._count += 1
                exact = {source: records.TensorIs(source, each) for source, each in facts.items()}
                specialise(
                    [exact.get(each.source, each) if type(each) is records.TensorIs else each for each in others], fetch
                )
            # Uneven, so that it sees all of a cycle of sizes, and ever longer, so that sizes that never repeat pay
            # little.
            turn = next(turns)
            return _HITS_BETWEEN_SAMPLES + turn % 17 + turn // 16 if self._count < MOST_SPECIALISED else 0

        return sample


def is_worth_specialising(guards: Sequence[Guard], operations: int) -> bool:
    has_symbols = any(type(each) is records.TensorIs and each.any_size for each in guards)
    return has_symbols and operations <= LONGEST_TO_SPECIALISE
