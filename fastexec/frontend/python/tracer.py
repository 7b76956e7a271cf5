"""Decides, for each call that the interpreter meets, whether to record it, interpret it, run it or give up."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy
import torch

from fastexec import interrupts
from fastexec.compat import dynamo, interpreter, thunder_marks, torch_func, torch_ops, torch_tensors
from fastexec.compat import thunder_core as core
from fastexec.errors import BranchOutOfPlace, NeedsThunder, Untraceable
from fastexec.frontend.python import (
    arrays,
    attributes,
    containers,
    control,
    custom_ops,
    functions,
    gradients,
    kinds,
    lookasides,
    native,
    operators,
    optimizers,
    protocols,
    standard_library,
    transforms,
)
from fastexec.frontend.python.approach import Approach
from fastexec.frontend.python.authors import blame, is_users
from fastexec.frontend.python.contents import MISSING
from fastexec.frontend.python.exits import CodePoint, OuterFrame
from fastexec.frontend.python.layers import Layers
from fastexec.frontend.python.loops import LOOP_OPCODES, LoopWatch
from fastexec.frontend.python.opcodes import HANDLERS
from fastexec.frontend.python.portability import Portability
from fastexec.frontend.python.reads import Reads
from fastexec.frontend.python.stakes import Stakes
from fastexec.frontend.python.writes import Writes
from fastexec.frontend.recurrent import Sequences
from fastexec.graph.scalars import Scalar, example_of
from fastexec.guards import records
from fastexec.guards.sources import Attribute, Source

MOST_INSTRUCTIONS = 3_000_000
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_REPLACEMENTS = protocols.BUILTINS | standard_library.LOOKASIDES | lookasides.LOOKASIDES | optimizers.LOOKASIDES
_REPLACEMENTS |= arrays.LOOKASIDES | control.LOOKASIDES
_REPEATABLE = frozenset((*protocols.BUILTINS, *lookasides.REPEATABLE))
#: The replacements that have nothing left to do once they have called the function that they are given.
_TAIL_CALLERS = frozenset((operator.call, functools.partial.__call__, torch.nn.Module.__call__))
_ATTRIBUTE_METHODS = {"__getattribute__": object.__getattribute__, "__setattr__": object.__setattr__}

Location = tuple[str, int] | None


@dataclass(frozen=True)
class Language:
    """What the other executors and the transforms of a jitted function add to tracing."""

    lookasides: dict[Any, Any]
    #: Functions of torch that are recorded whole, because Thunder has a symbol for them that someone may want.
    keeps_whole: Callable[[Any], bool]
    #: Whether the executor promises eager's very bits, and whether it may use the native library.
    exact: bool = True
    native: bool = False
    #: Whether a size that depends on data may be part of a graph. An exported file cannot have one.
    measures_sizes: bool = True
    takes_custom_ops: bool = False


class Tracer:
    """Owns one trace: its guards, its writes and its recorder. The interpreter hands it each opcode and each call."""

    def __init__(
        self, varies: Callable[[Source], bool], default_device: torch.device | None, language: Language
    ) -> None:
        self.reads = Reads(varies)
        self.contents = self.reads.contents
        self.writes, self.portability = Writes(self.reads), Portability(self.reads)
        self.recorder = self.reads.recorder = operators.GuardingRecorder(self, default_device)
        self.recorder.memory.measured = set() if language.measures_sizes else None
        self.recorder.takes_custom_ops = language.takes_custom_ops
        self.recorder.locate = lambda: self.location
        self.arrays = arrays.Arrays(self)
        self.gradients = gradients.Gradients(self)
        #: By id, each tensor that the trace has made and whose `__dict__` it has used, with that dict.
        self.tensor_attributes: dict[int, tuple[torch.Tensor, dict[str, Any]]] = {}
        #: For each lookaside that is running, how many frames lie outside it. Eager may have more frames there.
        self.lookaside_depths: list[int] = []
        self.stakes = Stakes(self)
        self.may_be_users_error = False
        #: The latest line of the user's that ran, and the one that ran at each write.
        self.location: Location = None
        self.effect_locations: list[Location] = []
        #: The generators that have handlers and wait at a `yield`.
        self.suspended: dict[int, interpreter.Frame] = {}
        #: What the call has set context variables to, and the default devices that its open blocks replaced.
        self.context_values: dict[Any, Any] = {}
        self.outer_devices: list[torch.device | None] = []
        #: The function of a library that the user's line was calling when the trace failed.
        self.culprit: str | None = None
        self._has_given_up = False
        self.language = language
        #: If the trace fails having changed this, the call is traced again with the new one.
        self.approach = Approach()
        self.instructions = 0
        #: Set if the trace may end before the function does.
        self.outer_frame: OuterFrame | None = None
        self.makes_host_calls = False
        self.is_in_backward = False  # whether it only looks into the backward of a Function or an op
        #: Whether the outermost frame is a callback, as that of a jitted `checkpoint` is. No exit can be made from it.
        self._is_in_callback = False
        self.loops: LoopWatch | None = None
        self.layers: Layers | None = None
        self.sequences: Sequences | None = None
        self._inference_at_start = torch.is_inference_mode_enabled()

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], log: list[Any] | None) -> Any:
        with self._interpreting(log):
            return self.call(function, *args, **kwargs)

    def resume(self, place: CodePoint, args: tuple[Any, ...], log: list[Any] | None) -> Any:
        assert self.outer_frame is not None
        with self._interpreting(log):
            return self.outer_frame.resume(place, args)

    @contextlib.contextmanager
    def _interpreting(self, log: list[Any] | None) -> Iterator[None]:
        self.layers = Layers(self) if log is None else None  # a log is to show every instruction
        with operators.RecordingMode(self), interpreter.interpreting(self.call, self._on_opcode, log):
            yield

    def has_open_state(self) -> bool:
        """Whether the traced code is inside something that only the trace knows of, so that it cannot be left now."""
        is_switched = torch.is_inference_mode_enabled() != self._inference_at_start
        return is_switched or bool(self.context_values or self.outer_devices)

    def give_up(self, failure: Untraceable, may_be_users_error: bool = False) -> NoReturn:
        if not self._has_given_up:
            self._has_given_up, frames = True, interpreter.frames()
            # What an exception's message is made of need not be traceable.
            self.may_be_users_error = may_be_users_error or any(map(interpreter.is_about_to_raise, frames))
            if blamed := blame(frames):
                self._note_location(blamed.frame)
                self.culprit = blamed.callee
        self.recorder.fail(failure)
        raise interpreter.Abort

    @contextlib.contextmanager
    def if_it_branches(self, **other_approach: Any) -> Iterator[None]:
        """If this block fails at a branch on data, the next attempt is to have these fields in its Approach."""
        try:
            yield
        except (interpreter.Abort, Untraceable):
            if isinstance(self.recorder.failure, BranchOutOfPlace):
                self.approach = self.approach._replace(**other_approach)
            raise

    def _note_location(self, frame: interpreter.Frame) -> None:
        filename = frame.code.co_filename
        is_generated = filename == "<string>" and self.location is not None and self.location[0] != filename
        if is_users(filename) and not is_generated and frame.positions and frame.positions.lineno:
            self.location = filename, frame.positions.lineno

    def is_inside(self, package: str) -> bool:
        return (
            str(interpreter.frames()[-1].globals.get("__name__")).startswith(package) if interpreter.frames() else False
        )

    def _on_opcode(self, instruction: Any, frame: interpreter.Frame) -> Any:
        if unplaced := len(self.writes.effects) - len(self.effect_locations):
            self.effect_locations += [self.location] * unplaced
        if self.recorder.failure is None and is_users(frame.code.co_filename):
            self._note_location(frame)
        interrupts.stop_if_urgent()
        self.instructions += 1
        if self.instructions > MOST_INSTRUCTIONS:
            self.give_up(Untraceable("it runs too much Python to unroll", "jit the body of the loop instead"))
        if self.recorder.failure is not None:
            self.give_up(self.recorder.failure)
        handler = HANDLERS.get(instruction.opname)
        try:
            outer = None if self._is_in_callback else self.outer_frame
            if outer and interpreter.is_outermost(frame) and (leaving := outer.before(instruction.offset, frame)):
                return interpreter.return_now(frame, leaving)
            if self.loops and instruction.opname in LOOP_OPCODES and is_users(frame.code.co_filename):
                self.loops.before(instruction, frame)
            return interpreter.PROCEED if handler is None else handler(self, instruction, frame)
        except Untraceable as failure:
            self.give_up(failure)

    def type_of(self, value: Any) -> type:
        if issubclass(type(value), kinds.StandIn):
            return value.imitates
        return torch.Tensor if type(value) is torch_tensors.FakeTensor else type(example_of(value))

    def class_attribute(self, cls: type, name: str) -> Any:
        return attributes.class_attribute(self, cls, name)

    def special(self, receiver: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a special method, which Python looks up on the class alone."""
        cls = self.type_of(receiver)
        method = self.class_attribute(cls, name)
        if method is MISSING or method is None:
            raise TypeError(f"{cls.__name__!r} object has no {name}")
        if isinstance(method, (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)):
            return self.call(method, receiver, *args, **kwargs)
        return self.call(attributes.bind(self, method, receiver, cls, name), *args, **kwargs)

    def iterate(self, value: Any) -> Iterator[Any]:
        return protocols.iterate(self, value)

    def items(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple) and self.reads.source_of(value) is None:
            return list(value)
        return self.native(list, (self.iterate(value),), {})

    def check_key(self, key: Any) -> None:
        """Before `key` is hashed and compared, which must not run the user's code unseen."""
        for each in self.contents.read_deep(key, compare=True):
            if not (kinds.is_constant(each) or kinds.is_tensor(each) or isinstance(each, Scalar)):
                methods = (self.class_attribute(type(each), name) for name in ("__hash__", "__eq__"))
                is_python = any(isinstance(method, types.FunctionType) for method in methods)
                if is_python and (each is not key or containers.frozen_copy(self, key) is None):
                    raise Untraceable(f"it uses a {type(each).__name__}, which has its own __hash__, as a key")
                native.guard_argument(self, each, "hash")

    def native(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return native.call_native(self, function, args, kwargs)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(function, args, kwargs)
        except Untraceable as failure:
            self.give_up(failure)

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = type(function)
        if kind is types.MethodType:
            return self._call(function.__func__, (function.__self__, *args), kwargs)
        if issubclass(kind, (types.BuiltinMethodType, types.MethodWrapperType)) and not kinds.is_atom(function):
            return self._call(unbound(function), (function.__self__, *args), kwargs)
        if self.portability.addresses and issubclass(kind, (*_BUILT_IN, type)):
            self.portability.note_operands(function.__name__, args)
        if kind is types.FunctionType or kinds.is_atom(function):
            if function in self.language.lookasides:
                self.reads.pin(function)
                self.reads.adopt(self.language.lookasides[function], "lookaside")
                return self._call(self.language.lookasides[function], args, kwargs)
            if kind is types.WrapperDescriptorType:
                function = _ATTRIBUTE_METHODS.get(function.__name__, function)
            if replacement := _REPLACEMENTS.get(function):
                self.reads.pin(function)
                self.reads.unlogged += function not in _REPEATABLE
                self.lookaside_depths.append(len(interpreter.frames()))
                try:
                    if function in _TAIL_CALLERS:
                        return replacement(self, *args, **kwargs)
                    return self._with_callbacks(replacement, self, *args, **kwargs)
                finally:
                    self.lookaside_depths.pop()
            if torch_ops.is_operator(function) or torch_ops.is_masked(function) or self.language.keeps_whole(function):
                self.reads.pin(function)
                start, result = len(self.recorder.body), operators.record(self, function, args, kwargs)
                if torch_ops.is_op_object(function) and len(self.recorder.body) == start + 1:
                    custom_ops.check_derivative(self, args, kwargs, result)
                return result
        if kind is types.FunctionType:
            return self.run_function(function, args, kwargs)
        if issubclass(kind, core.Symbol):
            return operators.call_symbol(self, function, args, kwargs)
        if issubclass(kind, type):
            return self._construct(function, args, kwargs)
        if kind is numpy.ufunc:
            self.reads.unlogged += 1
            return self.arrays.call(function, *args, **kwargs)
        if issubclass(kind, _BUILT_IN) or kind is kinds.NUMPY_FUNCTION or kind.__name__.startswith("cython_"):
            return self._with_callbacks(self._call_built_in, function, args, kwargs)
        if core.is_jitted_object(function):
            self.reads.pin(function)
            return self._call_jitted(function, args, kwargs)
        return self.special(function, "__call__", *args, **kwargs)

    def _with_callbacks(self, imitation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run code of ours that may call the user's, and then has more to do. An exit would skip that."""
        before = self._is_in_callback
        self._is_in_callback = before or not interpreter.frames()
        try:
            return imitation(*args, **kwargs)
        finally:
            self._is_in_callback = before

    def _call_built_in(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owner = getattr(function, "__self__", None)
        if function.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            self.reads.unlogged += 1
            return functions.apply_function(self, owner, *args, **kwargs)
        if function is type.__call__:
            return self._instantiate(args[0], args[1:], kwargs)
        if getattr(function, "__objclass__", None) in kinds.CONTAINERS and args and kinds.container_base(args[0]):
            result = containers.call_method(self, function, args[0], args[1:], kwargs)
            if result is not containers.UNHANDLED:
                return result
        if function is object.__new__ and hasattr(args[0], "__del__"):
            raise Untraceable(f"it makes a {args[0].__name__}, which has a __del__")
        if function in (object.__new__, object.__init__, object.__init_subclass__):
            return function(*args, **kwargs)
        return self.native(function, args, kwargs)

    def _construct(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(self.class_attribute(type(cls), "__call__"), types.WrapperDescriptorType):
            return self.special(cls, "__call__", *args, **kwargs)
        return self._with_callbacks(self._instantiate, cls, args, kwargs)

    def _instantiate(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if issubclass(cls, torch.Tensor):
            raise Untraceable(f"it constructs a {cls.__name__}", "use a factory function, such as torch.tensor")
        if not kinds.can_change(cls) and cls not in kinds.MAPPINGS[:1]:
            return self.native(cls, args, kwargs)
        instance = self.call(attributes.default_get(self, cls, "__new__"), cls, *args, **kwargs)
        if issubclass(type(instance), cls):
            self.special(instance, "__init__", *args, **kwargs)
        return instance

    def _call_jitted(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As in Thunder, the outer function's settings hold for one that is jitted inside it."""
        if thunder_marks.has_transforms(jitted):
            raise Untraceable("it calls a jitted function that has transforms")
        inner = thunder_marks.original_of(jitted)
        self.reads.adopt(inner, "jitted")
        return self._call(inner, args, kwargs)

    def run_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function.__globals__ is interpreter.INTERNAL_GLOBALS:
            return interpreter.run_function(function, args, kwargs)
        if core.is_thunder_language(function):
            raise NeedsThunder(f"it calls {function.__module__}.{function.__name__}()")
        if core.is_jitted(function):
            self.reads.pin(function)
            return self._call_jitted(function, args, kwargs)
        if function.__code__ in torch_func.CLOSURES:
            self.reads.unlogged += 1
            return self._with_callbacks(transforms.call_closure, self, function, args, kwargs)
        source = self.reads.source_of(function)
        if source is not None:
            if function.__code__ in standard_library.QUERY_CLOSURES:
                self.reads.pin(function)
                return lookasides.query(function)(self, *args, **kwargs)
            if (inner := dynamo.wrapped_by_dynamo(function)) is not None:
                self.reads.pin(function)
                self.reads.adopt(inner, source.label)
                return self._call(inner, args, kwargs)
            self._guard_function(function, source)
            if self.layers is not None and interpreter.frames():
                return self.layers.call(
                    function, args, kwargs, lambda: interpreter.run_function(function, args, kwargs)
                )
        return interpreter.run_function(function, args, kwargs)

    def _guard_function(self, function: Any, source: Source) -> None:
        reads = self.reads
        reads.add(records.Is(Attribute(source, "__code__"), function.__code__))
        if source.from_arguments:
            reads.add(records.Is(Attribute(source, "__globals__"), function.__globals__))
        defaults = function.__defaults__
        if defaults is not None and not source.from_arguments and kinds.is_constant(defaults):
            reads.add(records.Is(Attribute(source, "__defaults__"), defaults))
        elif defaults is not None:
            reads.track(defaults, Attribute(source, "__defaults__"))
        if function.__kwdefaults__ is not None:
            reads.track(function.__kwdefaults__, Attribute(source, "__kwdefaults__"))
            reads.contents.read_unchanged(function.__kwdefaults__)


def unbound(method: Any) -> Any:
    """The descriptor that a bound built-in method came from."""
    receiver = method.__self__
    for base in type(receiver).__mro__:
        found = vars(base).get(method.__name__)
        if isinstance(found, _BUILT_IN[1:]) and found.__get__(receiver, base) == method:
            return found
    raise Untraceable(f"it calls {method.__qualname__}(), whose effects a trace cannot repeat")
