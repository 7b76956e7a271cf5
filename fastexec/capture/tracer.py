"""Decides, for each call that the interpreter meets, whether to record it, interpret it, run it or give up."""

import sysconfig
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from fastexec.capture import attributes, containers, kinds, native, operators, protocols
from fastexec.capture.lookasides import LOOKASIDES
from fastexec.capture.opcodes import HANDLERS
from fastexec.capture.reads import MISSING, Reads
from fastexec.capture.writes import Writes
from fastexec.compat import interpreter
from fastexec.compat import thunder_core as core
from fastexec.compat import torch_tracing as tracing
from fastexec.errors import NeedsThunder, Untraceable
from fastexec.guards import records
from fastexec.guards.sources import Attribute, Item, Source
from fastexec.recording.scalars import example_of

MOST_INSTRUCTIONS = 3_000_000
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(core.thunder.__file__).parent))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_ATTRIBUTE_METHODS = {"__getattribute__": object.__getattribute__, "__setattr__": object.__setattr__}


@dataclass(frozen=True)
class Language:
    """What the other executors and the transforms of a jitted function add to tracing."""

    lookasides: dict[Any, Any]
    #: Functions of torch that are recorded whole, because Thunder has a symbol for them that someone may want.
    keeps_whole: Callable[[Any], bool]


class Tracer:
    def __init__(
        self, varies: Callable[[Source], bool], default_device: torch.device | None, language: Language
    ) -> None:
        self.reads = Reads(varies)
        self.writes = Writes(self.reads)
        self.recorder = operators.GuardingRecorder(self, default_device)
        self.written_slots: set[tuple[int, str]] = set()
        self.catches_errors = False
        self.may_be_users_error = False
        self.location: tuple[str, int] | None = None
        self._language = language
        self._instructions = 0
        self._handled_places: set[tuple[types.CodeType, int]] = set()

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], log: list[Any] | None) -> Any:
        with operators.RecordingMode(self):
            return interpreter.interpret(function, args, kwargs, on_call=self.call, on_opcode=self._on_opcode, log=log)

    def give_up(self, failure: Untraceable, may_be_users_error: bool = False) -> NoReturn:
        if self.recorder.failure is None:
            self.may_be_users_error = may_be_users_error
        self.recorder.fail(failure)
        self.note_location()
        raise interpreter.Abort

    def note_location(self) -> None:
        for frame in interpreter.frames():
            if _is_users(frame.code.co_filename) and frame.positions and frame.positions.lineno:
                self.location = frame.code.co_filename, frame.positions.lineno

    def note_exception_handlers(self) -> None:
        for frame in interpreter.frames():
            place = frame.code, frame.inst.offset
            if place not in self._handled_places and not frame.code.co_filename.startswith(_LIBRARIES):
                self._handled_places.add(place)
                self.catches_errors |= interpreter.is_inside_except_scope(frame)

    def _on_opcode(self, instruction: Any, frame: interpreter.Frame) -> Any:
        self._instructions += 1
        if self._instructions > MOST_INSTRUCTIONS:
            self.give_up(Untraceable("it runs too much Python to unroll", "jit the body of the loop instead"))
        if self.recorder.failure is not None:
            self.give_up(self.recorder.failure)
        handler = HANDLERS.get(instruction.opname)
        try:
            return interpreter.PROCEED if handler is None else handler(self, instruction, frame)
        except Untraceable as failure:
            self.give_up(failure)

    def type_of(self, value: Any) -> type:
        return torch.Tensor if type(value) is tracing.FakeTensor else type(example_of(value))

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
        if kind in (types.BuiltinMethodType, types.MethodWrapperType) and not kinds.is_atom(function):
            return self._call(_unbound(function), (function.__self__, *args), kwargs)
        if kind is types.FunctionType or kinds.is_atom(function):
            if function in self._language.lookasides:
                self.reads.adopt(self._language.lookasides[function], "lookaside")
                return self._call(self._language.lookasides[function], args, kwargs)
            if kind is types.WrapperDescriptorType:
                function = _ATTRIBUTE_METHODS.get(function.__name__, function)
            if replacement := protocols.BUILTINS.get(function) or LOOKASIDES.get(function):
                return replacement(self, *args, **kwargs)
            if tracing.is_operator(function) or self._language.keeps_whole(function):
                return operators.record(self, function, args, kwargs)
        if kind is types.FunctionType:
            return self.run_function(function, args, kwargs)
        if issubclass(kind, core.Symbol):
            return operators.call_symbol(self, function, args, kwargs)
        if issubclass(kind, type):
            return self._construct(function, args, kwargs)
        if issubclass(kind, _BUILT_IN) or kind.__name__ == "ufunc":
            return self._call_built_in(function, args, kwargs)
        if issubclass(kind, core.ThunderModule):
            self.reads.pin(function)
            return self._call_jitted(function, args, kwargs)
        return self.special(function, "__call__", *args, **kwargs)

    def _call_built_in(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owner = getattr(function, "__self__", None)
        if function.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            return operators.apply_function(self, owner, *args, **kwargs)
        if function is type.__call__:
            return self._instantiate(args[0], args[1:], kwargs)
        if getattr(function, "__objclass__", None) in kinds.CONTAINERS and args and kinds.container_base(args[0]):
            result = containers.call_method(self, function, args[0], args[1:], kwargs)
            if result is not containers.UNHANDLED:
                return result
        if function in (object.__new__, object.__init__, object.__init_subclass__):
            return function(*args, **kwargs)
        return self.native(function, args, kwargs)

    def _construct(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(self.class_attribute(type(cls), "__call__"), types.FunctionType):
            return self.special(cls, "__call__", *args, **kwargs)
        return self._instantiate(cls, args, kwargs)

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
        if core.thunder.list_transforms(jitted):
            raise Untraceable("it calls a jitted function that has transforms")
        inner = core.thunder.compile_data(jitted).fn
        self.reads.adopt(inner, "jitted")
        return self._call(inner, args, kwargs)

    def run_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function.__globals__ is interpreter.INTERNAL_GLOBALS:
            return interpreter.run_function(function, args, kwargs)
        if core.is_thunder_language(function):
            raise NeedsThunder(f"it calls {function.__module__}.{function.__name__}()")
        source = self.reads.source_of(function)
        if source is not None:
            if core.is_jitted(function):
                self.reads.pin(function)
                return self._call_jitted(function, args, kwargs)
            if (inner := tracing.wrapped_by_dynamo(function)) is not None:
                self.reads.pin(function)
                self.reads.adopt(inner, source.label)
                return self._call(inner, args, kwargs)
            self._guard_function(function, source)
        return interpreter.run_function(function, args, kwargs)

    def _guard_function(self, function: Any, source: Source) -> None:
        reads = self.reads
        reads.add(records.Is(Attribute(source, "__code__"), function.__code__))
        if source.from_arguments:
            reads.add(records.Is(Attribute(source, "__globals__"), function.__globals__))
        if function.__defaults__ is not None:
            reads.track(function.__defaults__, Attribute(source, "__defaults__"))
        if function.__kwdefaults__ is not None:
            reads.track(function.__kwdefaults__, Attribute(source, "__kwdefaults__"))
            reads.read_whole(function.__kwdefaults__)
        for index, (name, cell) in enumerate(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        ):
            if source.from_arguments:
                reads.register(cell, Item(Attribute(source, "__closure__"), index, label=name))
            else:
                reads.adopt(cell, name)


def _unbound(method: Any) -> Any:
    """The descriptor that a bound built-in method came from."""
    receiver = method.__self__
    for base in type(receiver).__mro__:
        found = vars(base).get(method.__name__)
        if isinstance(found, _BUILT_IN[1:]) and found.__get__(receiver) == method:
            return found
    raise Untraceable(f"it calls {method.__qualname__}(), whose effects a trace cannot repeat")


def _is_users(filename: str) -> bool:
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return not (is_standard or filename.startswith(_LIBRARIES) or filename.startswith("<frozen"))
