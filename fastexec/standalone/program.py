"""An exported program, as Python calls it. It imports torch only if the program has operators that need it."""

import ctypes
import json
import operator
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy

from fastexec.errors import LoadError
from fastexec.standalone import native, structures, writing

_BFLOAT16 = native.DTYPES.index("bfloat16")
#: By `fastexec_dtype`. NumPy has no bfloat16, so its bits stand for it.
_NUMPY_DTYPES = [numpy.dtype("int16" if name == "bfloat16" else name) for name in native.DTYPES]
_NUMPY_CODES = {dtype: code for code, dtype in enumerate(_NUMPY_DTYPES) if code != _BFLOAT16}
_TORCH_CODES = {f"torch.{name}": code for code, name in enumerate(native.DTYPES)}
_UNKNOWN_DTYPE = -1
_MOST_VIEWS = 64


class _TorchCalls:
    """What the C library calls for an operator that has no kernel. It must not keep the Program alive."""

    def __init__(self) -> None:
        self.operators: Any = None  # an Operators, if the program needs torch
        self.error: BaseException | None = None

    def __call__(self, *call: Any) -> int:
        try:
            self.operators.call(*call)
        except BaseException as error:  # it cannot pass through C, so the Program raises it
            self.error = error
            return 1
        return 0


class Program:
    """What `fastexec.export` and `fastexec.load` return. Call it as you would the function.

    It owns its weights and its state. Threads may share it, and their calls take turns.
    """

    #: The operators for which it needs torch. Without any, it also runs from C.
    torch_operators: tuple[str, ...]

    def __init__(
        self, name: str, data: bytearray | None = None, threads: int = 1, memory_limit: int | None = None
    ) -> None:
        """Loads `data`, or else the file `name`."""
        if type(threads) is not int or not 1 <= threads <= 1024:
            raise ValueError(f"threads must be an int from 1 to 1024; got {threads!r}.")
        if memory_limit is not None and not (type(memory_limit) is int and 0 < memory_limit < 2**63):
            raise ValueError(f"memory_limit must be a positive number of bytes, or None; got {memory_limit!r}.")
        self._library = library = native.library()
        self._settings, self._lock, self._torch_calls = (threads, memory_limit), threading.Lock(), _TorchCalls()
        self._callback = native.CallTorch(self._torch_calls)
        source = (native.address_of(data), len(data)) if data else (None, 0)
        options, kernels = native.Options(threads, memory_limit or 0), native.kernels(native.instruction_set())
        self._handle = library.fastexec_internal_load(os.fsencode(name), *source, options, kernels, self._callback)
        if not self._handle:
            raise LoadError(native.last_error())
        # At exit another thread may still be running it.
        weakref.finalize(self, library.fastexec_free, self._handle).atexit = False
        self._input_count = library.fastexec_input_count(self._handle)
        self._output_count = library.fastexec_output_count(self._handle)
        self._written = [at for at in range(self._input_count) if library.fastexec_writes_input(self._handle, at)]
        self._inputs = ctypes.create_string_buffer(self._input_count * native.TENSOR_BYTES)
        self._outputs = ctypes.create_string_buffer(self._output_count * native.TENSOR_BYTES)
        self._views: dict[bytes, list[tuple[numpy.ndarray, bool]]] = {}
        try:
            self._read_interface(json.loads(self._bytes(writing.INTERFACE).raw))
            if self.torch_operators:
                self._torch_calls.operators = self._operators(name)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise LoadError(f"{name} is damaged: {error}. Copy or export it again.") from error

    def _bytes(self, tensor: str | None) -> Any:
        size = ctypes.c_size_t()
        address = self._library.fastexec_internal_bytes(self._handle, tensor and tensor.encode(), size)
        if not address:
            raise LookupError(native.last_error())
        return native.memory_at(address, size.value)

    def _read_interface(self, interface: Any) -> None:
        self._arguments = [(str(name), structure) for name, structure in interface["arguments"]]
        positions = list(range(self._input_count))
        arguments = ["tuple", [structure for _, structure in self._arguments]]
        nested, found = structures.builder_of(arguments, self._input_count), list[int]()
        structures.leaves_of(arguments, nested(list(numpy.array(positions))), "", found)
        if found != positions:
            raise ValueError("its arguments are not its inputs")
        self._is_flat = all(kind == "tensor" for _, (kind, _) in self._arguments)
        self._result_of = structures.builder_of(interface["result"], self._output_count)
        self.torch_operators = tuple(map(str, interface["torch_operators"]))

    def _operators(self, name: str) -> Any:
        try:
            from fastexec.standalone.operators import Operators
        except ImportError as error:
            raise LoadError(f"{name} needs torch for {', '.join(self.torch_operators)}: {error}") from error
        return Operators(json.loads(self._bytes(writing.PROGRAMS).raw), self.torch_operators)

    def __call__(self, *args: Any) -> Any:
        """Takes tensors or NumPy arrays. The results are new: tensors if any argument is one, and else arrays."""
        leaves = args if self._is_flat and len(args) == self._input_count else self._leaves_of(args)
        with self._lock:
            dense, has_tensors = self._enter_inputs(leaves)
            if self._written and any(map(operator.is_not, leaves, dense)):  # the library sees only the copies
                self._require_apart(leaves)
            status = self._library.fastexec_run(
                self._handle, self._inputs, self._input_count, self._outputs, self._output_count
            )
            for at in self._written:
                _write_back(leaves[at], dense[at])
            if status:
                error, self._torch_calls.error = self._torch_calls.error, None
                raise error or native.ERRORS[status](native.last_error())
            views = self._views.get(self._outputs.raw) or self._new_views()
            if has_tensors:
                return self._result_of([_tensor_of(*each) for each in views])
            return self._result_of([_widened(view) if is_bfloat16 else view.copy() for view, is_bfloat16 in views])

    def _leaves_of(self, args: tuple[Any, ...]) -> list[Any]:
        if len(args) != len(self._arguments):
            names = ", ".join(name for name, _ in self._arguments)
            raise TypeError(f"expected {len(self._arguments)} arguments ({names}), and got {len(args)}.")
        leaves: list[Any] = []
        for (name, structure), value in zip(self._arguments, args, strict=True):
            structures.leaves_of(structure, value, name, leaves)
        return leaves

    def _enter_inputs(self, leaves: Sequence[Any]) -> tuple[list[Any], bool]:
        """Describe them to the C library. Returns their contiguous forms, and whether any is a tensor."""
        dense, has_tensors = [], False
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, (numpy.ndarray, numpy.generic)):
                if self._written and at in self._written and not leaf.flags.writeable:
                    raise ValueError(f"the program writes to input {at} of {self._signature}, which is read-only.")
                leaf = numpy.asarray(leaf, order="C")
                address, code = leaf.ctypes.data, _NUMPY_CODES.get(leaf.dtype, _UNKNOWN_DTYPE)
            else:
                leaf, has_tensors = self._dense_tensor(leaf, at), True
                address, code = leaf.data_ptr(), _TORCH_CODES.get(str(leaf.dtype), _UNKNOWN_DTYPE)
            shape = leaf.shape
            sizes = shape if len(shape) <= native.MOST_DIMENSIONS else ()
            native.TENSORS[len(sizes)].pack_into(
                self._inputs, at * native.TENSOR_BYTES, address, code, len(shape), *sizes
            )
            dense.append(leaf)
        return dense, has_tensors

    def _require_apart(self, leaves: Sequence[Any]) -> None:
        spans = list(map(_span, leaves))
        for written in self._written:
            (start, end), name = spans[written], f"input {written} of {self._signature}"
            if any(max(start, a) < min(end, b) for at, (a, b) in enumerate(spans) if at != written):
                raise ValueError(f"the program writes to {name}, which shares memory with another. Pass a copy.")

    def _dense_tensor(self, given: Any, at: int) -> Any:
        torch: Any = sys.modules.get("torch")
        is_tensor = torch is not None and type(given) in (torch.Tensor, torch.nn.Parameter)
        if not (is_tensor and given.is_cpu and given.layout is torch.strided and not given.is_nested):
            what = f"a tensor on {given.device} with the layout {given.layout}" if is_tensor else type(given).__name__
            expected = "a NumPy array or a dense tensor on the CPU"
            raise TypeError(f"expected input {at} of {self._signature} to be {expected}, and got {what}.")
        return given if given.is_contiguous() and not given.is_neg() else given.detach().resolve_neg().contiguous()

    def _new_views(self) -> list[tuple[numpy.ndarray, bool]]:
        """Arrays on the latest outputs, and whether each is bfloat16. They serve whenever outputs lie there again."""
        views = []
        for address, code, rank, *sizes in native.TENSORS[-1].iter_unpack(self._outputs.raw):
            interface = {"data": (address, True), "shape": tuple(sizes[:rank]), "typestr": _NUMPY_DTYPES[code].str}
            views.append((numpy.asarray(_Memory(interface)), code == _BFLOAT16))
        if len(self._views) >= _MOST_VIEWS:
            self._views.clear()
        return self._views.setdefault(self._outputs.raw, views)

    def reset(self) -> None:
        """Put the state that it keeps between calls back to what it was at the export."""
        with self._lock:
            self._library.fastexec_reset(self._handle)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to one file, atomically. The file has the state as it was at the export."""
        writing.write_atomically(path, self._bytes(None))

    @property
    def operators_called(self) -> set[str]:
        """Those of `torch_operators` that have run so far."""
        return set(self._torch_calls.operators.called) if self.torch_operators else set()

    @property
    def _signature(self) -> str:
        return self._library.fastexec_describe(self._handle).decode(errors="replace")

    def __repr__(self) -> str:
        needs = f", with torch's {', '.join(self.torch_operators)}" if self.torch_operators else ""
        return f"<exported program {self._signature}{needs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts from the state at the export."""
        return Program, ("the pickled program", bytearray(self._bytes(None)), *self._settings)


class _Memory:
    """Memory of the C library, as NumPy takes it."""

    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


def _span(given: Any) -> tuple[int, int]:
    """The first address of an array or a tensor, and the one after its last."""
    if isinstance(given, (numpy.ndarray, numpy.generic)):
        address, strides = numpy.asarray(given).ctypes.data, given.strides
    else:
        address, strides = given.data_ptr(), tuple(stride * given.itemsize for stride in given.stride())
    reaches = [(size - 1) * stride for size, stride in zip(given.shape, strides, strict=True)]
    start = address + sum(min(reach, 0) for reach in reaches)
    return start, start + (0 if 0 in given.shape else sum(map(abs, reaches)) + given.itemsize)


def _write_back(given: Any, dense: Any) -> None:
    """For an input that the program has written to."""
    if isinstance(given, numpy.ndarray):
        if not given.flags.c_contiguous:
            given[...] = dense
    elif given is not dense:
        given.detach().copy_(dense)
    elif not given.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(given)


def _tensor_of(view: numpy.ndarray, is_bfloat16: bool) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(view.copy())
    return tensor.view(torch.bfloat16) if is_bfloat16 else tensor


def _widened(bits: numpy.ndarray) -> numpy.ndarray:
    """The float32 of the same value as a bfloat16."""
    wide = bits.astype(numpy.int32)
    wide <<= 16
    return wide.view(numpy.float32)
