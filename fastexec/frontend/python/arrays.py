"""NumPy at the edges of a trace.

What NumPy computes from outside values is a source, which the entry evaluates before the program. `Tensor.numpy()`
waits until after it. Only NumPy between torch's calls is a call of the trace, with a dummy array for its result.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy
import torch

from fastexec.compat import torch_tensors
from fastexec.errors import Untraceable
from fastexec.frontend.python import kinds, operators
from fastexec.frontend.python.varying import VaryingNumber
from fastexec.graph.branches import written_by
from fastexec.graph.calls import leaves, map_leaves, name_of
from fastexec.graph.draft import is_array
from fastexec.graph.fakes import has_known_sizes
from fastexec.graph.scalars import NUMBER_TYPES, Scalar, TracedNumber, concrete, example_of
from fastexec.guards.arrays import (
    ON_FIRST,
    ON_KNOWN_DATA,
    PLAIN_NUMBERS,
    PURE_FUNCTIONS,
    numbers_in,
    tensor_of,
    with_keywords,
)
from fastexec.guards.epilogue import build_list, build_tuple
from fastexec.guards.sources import Call, Fixed, Source

if TYPE_CHECKING:
    from fastexec.frontend.python.tracer import Tracer


_ASK_OF_SHAPE = (numpy.shape, numpy.ndim, numpy.size, numpy.ndarray.__len__)
_REMEDY = "use torch for this, or move it out of the jitted function"


def _read_only(value: Any) -> Any:
    if not is_array(value):
        return example_of(value)
    view = value.view()
    view.flags.writeable = False
    return view


class Arrays:
    """Traces the calls of NumPy, and the conversions between its arrays and tensors."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer, self._recorder, self._reads = tracer, tracer.recorder, tracer.reads
        self._inference = torch.is_inference_mode_enabled()
        #: The results of `Tensor.numpy()` that the trace has not computed with, and their tensors.
        self._waiting: dict[int, tuple[Any, torch.Tensor]] = {}

    def to_array(self, tensor: torch.Tensor, *, force: Any = False) -> Any:
        call = self._tracer.call
        if concrete(force):
            tensor = call(torch.Tensor.cpu, call(torch.Tensor.detach, tensor))
        fake = self._recorder.stand_in(tensor)
        with torch_tensors.DisableTorchFunction():
            if torch_tensors.is_lazy(fake) or not fake.is_cpu or not has_known_sizes(fake):
                raise Untraceable("it calls numpy() on a tensor that is not plain CPU memory of a fixed size")
            like = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype).fill_(1)
            needs_grad = fake.requires_grad
            array = self._attempt(torch.Tensor.numpy, (like.requires_grad_(needs_grad),), {})
        self._waiting[id(array)] = array, call(torch.Tensor.detach, tensor) if needs_grad else tensor
        return array

    def waiting_tensor(self, array: Any) -> torch.Tensor | None:
        if id(array) not in self._waiting:
            return None
        tensor = self._waiting[id(array)][1]
        fake = self._recorder.stand_in(tensor)
        with torch_tensors.DisableTorchFunction():
            if fake.shape != array.shape or fake.requires_grad:
                raise Untraceable("it changes the shape or requires_grad of a tensor after numpy()")
        return tensor

    def replace_waiting(self, tensor: torch.Tensor, alias: Callable[[], torch.Tensor]) -> None:
        """The arrays that `numpy()` has made of `tensor` are to be made of `alias()`."""
        for key, (array, owner) in list(self._waiting.items()):
            if owner is tensor:
                self._waiting[key] = array, alias()

    def _record_waiting(self, value: Any) -> Any:
        if (tensor := self.waiting_tensor(value)) is not None:
            self._recorder.call_python(torch.Tensor.numpy, (tensor,), {}, value)
            del self._waiting[id(value)]
        return value

    def _attempt(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with torch_tensors.DisableTorchFunction(), numpy.errstate(all="ignore"):
                return function(*args, **kwargs)
        except Exception as error:
            cause = Untraceable(f"{name_of(function)}() fails on what stands for its arguments ({error})", _REMEDY)
            self._tracer.give_up(cause, may_be_users_error=True)

    def _is_list_of_numbers(self, value: Any) -> bool:
        """One from outside, which a source can convert whatever numbers it holds."""
        if type(value) is not list or self._reads.source_of(value) is None:
            return False
        written = [each for each, _ in self._reads.contents.originals.values() if type(each) is list]
        if any(each is value for each in written) or (written and list in map(type, value)):
            return False
        self._reads.compared_by_identity(value)
        return all(type(each) in PLAIN_NUMBERS for each in leaves(value)) and tuple not in map(type, value)

    def _source(self, value: Any) -> Source:
        if isinstance(value, VaryingNumber):
            return value.source
        if kinds.is_constant(value):
            return Fixed(value, repr(value))
        source = self._reads.source_of(value)
        if source is not None and self._is_list_of_numbers(value):
            return Call(numbers_in, source, label=source.label)
        if type(value) is slice:
            return Call(slice, *map(self._source, (value.start, value.stop, value.step)))
        if type(value) in (list, tuple):
            self._reads.contents.read_unchanged(value)
            return Call(build_list if type(value) is list else build_tuple, *map(self._source, value))
        if source is None or not is_array(value):
            raise Untraceable(f"NumPy is given a {self._tracer.type_of(value).__name__}", _REMEDY)
        return source

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function of NumPy that changes nothing."""
        if function in (numpy.array, numpy.asarray) and args and kinds.is_tensor(args[0]):
            args = (self.to_array(args[0]), *args[1:])
        args, kwargs = self._reads.contents.up_to_date((args, kwargs))
        given = list(leaves((args, kwargs)))
        for each in given:
            if not (is_array(each) or isinstance(each, Scalar) or kinds.is_constant(each)):
                raise Untraceable(
                    f"numpy.{name_of(function)}() is given a {self._tracer.type_of(each).__name__}", _REMEDY
                )
        if "out" in kwargs or len(args) > getattr(function, "nin", len(args)):
            raise Untraceable("it changes a NumPy array in place", _REMEDY)
        arrays = [each for each in given if is_array(each)]
        if any(each.dtype.hasobject for each in arrays):
            raise Untraceable("it computes with a NumPy array of objects", _REMEDY)
        result = self._attempt(function, *map_leaves(_read_only, (args, kwargs)))
        is_inside = any(isinstance(each, TracedNumber) for each in given) or not all(map(self._reads.source_of, arrays))
        if is_inside and function in _ASK_OF_SHAPE:
            return result
        # An array may share memory with a tensor that the trace has written to.
        reads_memory = arrays and function not in _ASK_OF_SHAPE
        may_be_stale = reads_memory and written_by(self._recorder.body) & self._recorder.memory.inputs
        return (self._record if is_inside or may_be_stale else self._ahead)(function, args, kwargs, result)

    def _ahead(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        sources = list(map(self._source, args))
        if function in _ASK_OF_SHAPE and not kwargs:
            source = Call(function, *sources)
        elif all(map(kinds.is_constant, kwargs.values())):
            # No two of these are the same source, as no two calls return the same array.
            source = Call(functools.partial(function, **kwargs), *sources)
        else:
            named = functools.partial(with_keywords, function, tuple(kwargs))
            sources = [Call(build_tuple, *sources), *map(self._source, kwargs.values())]
            source = Call(named, *sources)
        source.label = f"{name_of(function).strip('_')}({', '.join(each.label for each in sources)[:80]})"
        if kinds.is_constant(result) and all(map(_is_fixed, sources)):
            return result
        if not (is_array(result) or kinds.is_constant(result)):
            raise Untraceable(f"numpy.{name_of(function)}() returns a {type(result).__name__}", _REMEDY)
        if type(result) in NUMBER_TYPES and function not in _ASK_OF_SHAPE:
            return self._reads.varying(source, result)
        return self._reads.read(self._attempt(function, *map_leaves(example_of, (args, kwargs))), source)

    def _record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        self._reads.contents.read_deep((args, tuple(kwargs.values())))
        if function is numpy.ndarray.__getitem__:
            is_known = not any(is_array(each) and each.dtype.kind == "b" for each in leaves(args[1]))
            args = (args[0], args[1] if isinstance(args[1], Scalar) else map_leaves(concrete, args[1]))
        elif function in ON_FIRST:
            args, kwargs = (*args[:1], *map_leaves(concrete, args[1:])), map_leaves(concrete, kwargs)
            is_known = not any(map(is_array, leaves((args[1:], kwargs))))
        else:
            is_known = function not in ON_KNOWN_DATA or (function is numpy.where and len(args) == 3)
        if not is_known or not (is_array(result) or isinstance(result, numpy.number | numpy.bool_ | int | float)):
            raise Untraceable(f"numpy.{name_of(function)}() is given what torch has computed", _REMEDY)
        self._tracer.stakes.note()
        map_leaves(self._record_waiting, (args, kwargs))
        if not is_array(result):
            result = TracedNumber(self._recorder, result)
        elif not result.flags.writeable:  # it is a view
            result = self._attempt(function, *map_leaves(example_of, (args, kwargs))).view()
        self._recorder.call_python(function, args, kwargs, result)
        return result

    def items(self, array: Any) -> Iterator[Any]:
        count = self.call(numpy.ndarray.__len__, array)
        return (self.call(numpy.ndarray.__getitem__, array, at) for at in range(count))

    def to_list(self, array: Any) -> Any:
        shape = self.call(numpy.shape, array)
        if math.prod(shape) > 256:
            raise Untraceable("it calls tolist() on a large NumPy array", _REMEDY)
        flat = [self.call(numpy.ndarray.item, array, at) for at in range(math.prod(shape))]
        return map_leaves(flat.__getitem__, numpy.arange(len(flat)).reshape(shape).tolist())

    def _input(self, make: Callable[..., Any], data: Any, **options: Any) -> torch.Tensor:
        """A tensor that the entry makes of `data`, before the program."""
        source = self._reads.source_of(data)
        assert source is not None
        if torch.is_inference_mode_enabled() != self._inference:
            make = torch.inference_mode(not self._inference)(make)
        tensor = self._attempt(make, (data,), options)
        self._reads.track(tensor, Call(functools.partial(make, **options), source, label=source.label))
        return tensor

    def shared(self, value: Any) -> Any:
        """The tensor on the memory of an array from outside. Any other value stays as it is."""
        is_outside = is_array(value) and self._reads.source_of(value) is not None
        return self._input(torch.from_numpy, value) if is_outside else self._record_waiting(value)

    def to_tensor(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracer, data = self._tracer, args[0] if args else None
        is_plain = all(map(kinds.is_constant, kwargs.values())) and kwargs.keys() <= {
            "dtype",
            "device",
            "requires_grad",
        }
        is_plain &= len(args) == 1
        device = kwargs.get("device") or self._recorder.default_device
        if is_plain and function in (torch.tensor, torch.as_tensor) and self._is_list_of_numbers(data):
            return self._input(tensor_of, data, **kwargs | {"device": device or "cpu"})
        is_plain_scalar = is_plain and issubclass(type(data), numpy.generic)
        if function is torch.as_tensor and is_plain_scalar and "requires_grad" not in kwargs:
            function = torch.tensor  # both copy a scalar, but in torch 2.16 `as_tensor` makes no fake of it
        # Only a tensor that shares a read-only array's memory brings a warning.
        if function is torch.tensor and not (is_plain and is_array(data) and args[0].flags.writeable):
            return operators.record(
                tracer, function, map_leaves(self._record_waiting, args) if is_array(data) else args, kwargs
            )
        if (tensor := self.shared(data)) is data:
            return operators.record(tracer, function, args, kwargs)
        if function is torch.from_numpy:
            return tensor
        if function is not torch.tensor:
            return operators.record(tracer, function, (tensor, *args[1:]), kwargs)
        copy = tracer.call(torch.Tensor.to, tensor, device=device, dtype=kwargs.get("dtype"), copy=True)
        return tracer.call(torch.Tensor.requires_grad_, copy) if kwargs.get("requires_grad") else copy


def _is_fixed(source: Source) -> bool:
    is_packed = isinstance(source, Call) and source.function in (build_list, build_tuple, slice)
    return (
        all(map(_is_fixed, source.parents))
        if is_packed
        else isinstance(source, Fixed) and kinds.is_constant(source.value)
    )


def _subscript(method: Any, tracer: "Tracer", tensor: torch.Tensor, index: Any, *value: Any) -> Any:
    def part(each: Any) -> Any:
        return tracer.arrays.shared(each) if is_array(each) and each.ndim and each.dtype.char in "l?" else each

    index = tuple(map(part, index)) if type(index) is tuple else part(index)
    return operators.record(tracer, method, (tensor, index, *value), {})


def _construct(dtype: torch.dtype | None, tracer: "Tracer", *args: Any, **kwargs: Any) -> Any:
    """`torch.FloatTensor` and its like take data as `as_tensor` does, and sizes too."""
    if kwargs or len(args) != 1 or not (type(args[0]) is list or (is_array(args[0]) and args[0].ndim)):
        raise Untraceable("it constructs a Tensor", "use a factory function, such as torch.tensor")
    return tracer.call(torch.as_tensor, args[0], dtype=dtype or torch.get_default_dtype(), device="cpu")


def _method(method: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    return lambda tracer, *args, **kwargs: method(tracer.arrays, *first, *args, **kwargs)


_CLASSES = {torch.FloatTensor: torch.float32, torch.DoubleTensor: torch.float64, torch.LongTensor: torch.int64}
_CONVERSIONS = (torch.from_numpy, torch.as_tensor, torch.tensor, torch.asarray)

LOOKASIDES: dict[Any, Callable[..., Any]] = {
    **{each: _method(Arrays.call, each) for each in PURE_FUNCTIONS},
    **{each: _method(Arrays.to_tensor, each) for each in _CONVERSIONS},
    **{each: functools.partial(_subscript, each) for each in (torch.Tensor.__getitem__, torch.Tensor.__setitem__)},
    **{cls: functools.partial(_construct, dtype) for cls, dtype in (*_CLASSES.items(), (torch.Tensor, None))},
    numpy.ndarray.__iter__: _method(Arrays.items),
    numpy.ndarray.tolist: _method(Arrays.to_list),
    torch.Tensor.numpy: _method(Arrays.to_array),
}
