"""Runs calls of torch on fake tensors and notes each as an operation of a trace.

A trace calls the very functions that the user called, in the same order, so it has eager's semantics.
"""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fastexec.compat import symbols, torch_func, torch_ops, torch_tensors
from fastexec.compat import thunder_core as core
from fastexec.errors import DATA_DEPENDENT_REMEDY, Untraceable
from fastexec.graph import equivalents, items
from fastexec.graph.calls import (
    FROM_NUMPY,
    Facts,
    known_layout,
    layout_of,
    leaves,
    map_leaves,
    name_of,
)
from fastexec.graph.composites import arriving_whole, checking_later
from fastexec.graph.data_aliases import DataAliases
from fastexec.graph.draft import Draft, is_array
from fastexec.graph.facts import describe
from fastexec.graph.observer import Observer
from fastexec.graph.scalars import Scalar, TracedNumber, concrete, example_of, fix_shaping_scalars
from fastexec.state import Modes

SIZE_QUERIES = frozenset(
    ("size", "shape", "numel", "nelement", "__len__", "len", "stride", "is_contiguous", "nbytes", "is_same_size")
)
_QUERIES = SIZE_QUERIES | {
    *("dim", "ndim", "ndimension", "dtype", "device", "layout", "requires_grad", "element_size", "itemsize"),
    *("is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_inference", "get_device"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_sparse", "is_sparse_csr", "is_mkldnn"),
    *("is_quantized", "is_nested", "result_type", "promote_types", "can_cast", "type", "broadcast_shapes"),
}
#: Calls that can be dropped when they hand back their argument.
_CONVERSIONS: tuple[str, ...] = (
    "to",
    "type",
    "float",
    "double",
    "half",
    "bfloat16",
    "long",
    "int",
    "bool",
    "cpu",
    "cuda",
    "as_tensor",
)
_CONVERSIONS += ("type_as", "asarray", "flatten", "real", "conj", "resolve_conj", "resolve_neg", "positive", "__pos__")
_CONVERSIONS += ("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "sum_to_size")
_SCALED, _FACTORS = ("add", "sub", "addcmul", "addcdiv"), ("alpha", "value")
_TAKES_NUMBER = "takes a number that changes"
_FROM_NUMPY = (torch.from_numpy, torch.as_tensor, torch.tensor, torch.asarray)


class Recorder(Draft):
    """Records the calls of torch that a front end hands it, by running each on fakes."""

    def __init__(self, default_device: torch.device | None = None) -> None:
        super().__init__()
        self.default_device = default_device
        #: Whether `x[i]` may be a copy if `i` changes, so that a program can do it. `finish` raises if that would show.
        self.copies_items = False
        #: The positions of the calls that must take a view all the same.
        self.viewed_items: Collection[int] = ()
        #: Whether a custom op may become a node. An exported file, for one, could not call it.
        self.takes_custom_ops = False
        self._copied_items: list[items.CopiedItem] = []
        self._unversioned: set[int] = set()  # views, such as `.data`, whose writes their base does not count
        self._data_aliases = DataAliases()

    def is_unversioned(self, fake: Any) -> bool:
        return id(fake) in self._unversioned

    def finish(self, outputs: Sequence[Any], by: str) -> core.TraceCtx:
        items.require_copies_unseen(self._copied_items, self.body, self.memory.inputs, list(map(self.proxy, outputs)))
        return super().finish(outputs, by)

    def shares_version_with_base(self, fake: torch.Tensor) -> bool:
        """False for a view such as `.data`, which has a version counter of its own."""
        return id(fake) not in self._unversioned

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[..., Any] | None = None
    ) -> Any:
        """Record `function(*args, **kwargs)` and return its result, with fakes for new tensors.

        `run` makes the call opaque, and is what computes the fake result.
        """
        with torch_tensors.DisableTorchFunction():
            if function is torch.Tensor.new and args[1:] and type(args[1]) is torch.Size:  # a tuple would be data
                function = torch.Tensor.new_empty
            name = name_of(function)
            if self.default_device and kwargs.get("device") is None and torch_ops.takes_default_device(function):
                kwargs = kwargs | {"device": self.default_device}
            if name.strip("_") in _SCALED:
                kwargs = {key: self._factor(each) if key in _FACTORS else each for key, each in kwargs.items()}
            subscripted = (self.stand_in(args[0]), *args[1:]) if name in (items.GET, items.SET) else ()
            if not (subscripted and self._may_copy_item(name, subscripted[0]) and items.slides(name, subscripted)):
                args, kwargs = _fix_scalars(name, args, kwargs)
            args = equivalents.with_floats(function, args, kwargs)
            args, kwargs = map_leaves(self.stand_in, equivalents.without_numpy(function, args, kwargs))
            if name == "item":
                return self._item(args[0])
            given = list(leaves((args, kwargs)))
            if any(map(is_array, given)):
                return self._from_numpy(function, args, kwargs)
            operands = [each for each in given if isinstance(each, torch.Tensor)]
            counted = [(each, torch_tensors.version_of(each)) for each in operands if id(each) not in self._unversioned]
            numbers = [each for each in given if isinstance(each, Scalar)]
            if run is None:
                result, seen = self._observe_torch(function, args, kwargs, operands, numbers)
            else:
                result, seen = self._observe(run, (args, kwargs), operands, numbers, is_torchs=False)
            tensors = [each for each in leaves(result) if isinstance(each, torch.Tensor)]
            if result is NotImplemented:
                return result
            if run is None and (name in _QUERIES and not tensors):
                return self._answer(name, result)
            if any(not isinstance(each, torch.Tensor | None) for each in leaves(result)):
                raise self.fail(Untraceable(f"{name}() turns a tensor into a Python value", DATA_DEPENDENT_REMEDY))
            returns_operand = bool(tensors) and not seen.ops and set(map(id, tensors)) <= set(map(id, operands))
            if not (returns_operand and run is None and self._is_no_op(name, result)):
                facts = describe(function, operands, counted, tensors, seen, run is not None)
                self._data_aliases.note(name, facts, operands, tensors, self.memory)
                if facts.is_view and (name == "data" or name.startswith("unsafe_") or not counted):
                    self._unversioned.update(map(id, tensors))
                self._record(function, facts, args, kwargs, result, renames=returns_operand and name == "contiguous")
            return map_result(self.original, result)

    def _observe_torch(
        self, function: Any, args: Any, kwargs: Any, operands: list[torch.Tensor], numbers: list[Scalar]
    ) -> tuple[Any, Observer]:
        name, equivalent = name_of(function), equivalents.literal(function, args, kwargs)
        selects, reads = items.selects(name, args), name.strip("_") == "getitem"
        if selects and self._may_copy_item(name, args[0]):
            with self.fake_mode:
                equivalent = items.equivalent(name, args)
            numbers = [each for each in numbers if all(each is not end for end in items.ends_of_slices(args[1]))]
        shapes = [each.shape for each in leaves(kwargs.get("out")) if each is not None]
        run = equivalent or (items.some_item(args[1]) if selects and reads else self._on_fakes(function, args, kwargs))
        run = checking_later(name, arriving_whole(name, run, operands))
        result, seen = self._observe(run, (args, kwargs), operands, numbers, is_torchs=bool(equivalent) or not selects)
        seen.irregular |= shapes != [each.shape for each in leaves(kwargs.get("out")) if each is not None]
        if equivalent and reads:
            item, whole = map(self.memory.buffer_of, (result, args[0]))
            self._copied_items.append(items.CopiedItem(item, whole, len(self.body)))
        elif equivalent is None:
            seen.may_fail |= selects  # the fakes have taken item 0, where the real index may be out of range
            # Eager reads a 0-dim index and takes a view, where fakes take a copy.
            seen.irregular |= reads and any(not each.dim() for each in operands[1:])
            is_listed = operands and not any(each is operands[0] for each in args)
            if is_listed and name in ("tensor", "as_tensor", "asarray"):
                seen.refuse("reads tensors one by one")
            if numbers and seen.obstacle == _TAKES_NUMBER:
                args, kwargs = map_leaves(self._stored, (args, kwargs))
                if node := equivalents.with_numbers(name, seen, args, kwargs, len(numbers)):
                    seen.nodes, seen.obstacle = [node], ""
        return result, seen

    def _on_fakes(self, function: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
        return applier(function)

    def _may_copy_item(self, name: str, tensor: torch.Tensor) -> bool:
        copies = self.copies_items and not self.scratch_depth and len(self.body) not in self.viewed_items
        return (name == items.SET or copies) and items.can_copy(tensor)

    def _stored(self, value: Any) -> Any:
        return known_layout(self.proxy(value)) if isinstance(value, Scalar) else value

    def _observe(
        self, function: Any, arguments: Any, operands: list[torch.Tensor], numbers: list[Scalar], is_torchs: bool
    ) -> tuple[Any, Observer]:
        takes_custom_ops = self.takes_custom_ops and not torch_func.is_transforming()

        def run(convert: Callable[[Any], Any]) -> tuple[Any, Observer]:
            args, kwargs = map_leaves(convert, arguments) if numbers else arguments
            with self.fake_mode, Observer(self.memory, operands, takes_custom_ops) as seen:
                return function(*args, **kwargs), seen

        def symbolic(each: Any) -> Any:
            return symbols.stand_in(each.example, layout_of(self.proxy(each))) if isinstance(each, Scalar) else each

        if not numbers:
            return run(example_of)
        if is_torchs and all(type(each.example) in (int, float) and known_layout(self.proxy(each)) for each in numbers):
            # Any error of the call's own comes again below.
            with contextlib.suppress(symbols.NeedsValue, TypeError, IndexError, RuntimeError):
                result, seen = run(symbolic)
                if seen.numbers >= {layout_of(self.proxy(each)) for each in numbers}:
                    return result, seen
                seen.refuse(_TAKES_NUMBER)
                if result is not NotImplemented:
                    return result, seen
        result, seen = run(example_of)
        seen.refuse(_TAKES_NUMBER)
        return result, seen

    def _is_no_op(self, name: str, operand: torch.Tensor) -> bool:
        # Guards fix the strides of inputs; those of other tensors are only predicted.
        return "dropout" in name or name in _CONVERSIONS or (name == "contiguous" and id(operand) in self._originals)

    def _record(self, function: Any, facts: Facts, args: Any, kwargs: Any, result: Any, renames: bool) -> None:
        traced_args, traced_kwargs = map_leaves(self.proxy, (args, kwargs))
        if renames:
            facts = dataclasses.replace(facts, is_view=True, irregular=False, nodes=())

        def output(each: Any) -> Any:
            return None if each is None or (self.knows(each) and not renames) else self._new_proxy(each)

        outputs = map_leaves(output, result)
        self.append(
            function, facts, traced_args, traced_kwargs, outputs if any(map(_is_some, leaves(outputs))) else None
        )

    def _answer(self, name: str, result: Any) -> Any:
        if any(isinstance(each, (torch.SymInt, torch.SymBool)) for each in leaves(result)):
            raise self.fail(Untraceable("Python code reads a size that depends on data", DATA_DEPENDENT_REMEDY))
        return result

    def _item(self, fake: torch.Tensor) -> TracedNumber:
        kind = bool if fake.dtype is torch.bool else float if fake.is_floating_point() else int
        return self.number(torch.Tensor.item, (fake,), complex if fake.is_complex() else kind)

    def _factor(self, given: Any) -> Any:
        """torch reads a 0-dim tensor that is given for a number, as optimizers do with a learning rate."""
        fake = self.stand_in(given) if isinstance(given, torch.Tensor) else None
        return given if fake is None or fake.dim() or fake.requires_grad else self._item(fake)

    def _from_numpy(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        if function not in _FROM_NUMPY or not args or not is_array(args[0]):
            raise self.fail(Untraceable(f"{name_of(function)}() is given a NumPy array", "pass a tensor"))
        fake = self._fake_like(function(*args, **kwargs))
        self._record(
            function,
            Facts(Modes.current(), irregular=True, obstacle=FROM_NUMPY),
            args,
            kwargs,
            fake,
            renames=False,
        )
        return fake


def applier(function: Any) -> Callable[..., Any]:
    """A property, such as `Tensor.T`, is recorded as its descriptor."""
    if isinstance(function, types.GetSetDescriptorType):
        return lambda tensor: getattr(tensor, function.__name__)
    return function


def _is_some(value: Any) -> bool:
    return value is not None


def map_result(function: Callable[[Any], Any], result: Any) -> Any:
    if type(result) in (tuple, list) or hasattr(type(result), "n_fields"):
        return type(result)([map_result(function, each) for each in result])
    return function(result)


def _fix_scalars(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    sizes = {"size": map_leaves(concrete, kwargs["size"])} if "size" in kwargs else {}
    kept = fix_shaping_scalars(name, args, lambda value: map_leaves(concrete, value))
    return map_leaves(concrete, (args, kwargs)) if kept is None else (kept, kwargs | sizes)
