"""Guards what a tensor subclass's own Python code can read, and notices what it changes.

torch's dispatcher calls that code, so it runs as plain Python and not in the interpreter. A profile function sees each
piece of code that starts to run. The names that this code mentions are then followed from its globals, its closure and
the wrappers, through modules, classes, objects and containers, and all that they lead to is guarded. That is more than
the code has read, which is harmless.

A program repeats only what the code did to tensors. So if it calls something with effects, or changes an object that
was there before, the change is taken back and the trace fails.
"""

import contextlib
import dis
import functools
import importlib.util
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch

from fastexec.compat import torch_tensors
from fastexec.compat.wrapper_tensors import is_wrapper
from fastexec.errors import Pervasive
from fastexec.frontend.python import kinds
from fastexec.frontend.python.contents import MISSING, concrete_key
from fastexec.frontend.python.copies import contents_of
from fastexec.frontend.python.reads import Reads
from fastexec.graph.scalars import concrete
from fastexec.guards import records
from fastexec.guards.sources import Attribute

#: Packages that are not looked into. What torch reads of its own state is guarded for every trace.
_TRUSTED = frozenset(("torch", "fastexec", "sympy", "mpmath", "typing_extensions"))
#: The modules of the standard library that the code may call, and the built-in functions that it may not.
_HARMLESS_MODULES = frozenset(
    (
        *("abc", "builtins", "cmath", "collections", "collections_abc", "contextlib", "copy", "dataclasses", "enum"),
        *("functools", "itertools", "math", "numbers", "operator", "re", "types", "typing", "warnings"),
        *("weakref", "weakrefset"),  # whose callbacks run wherever an object dies
    )
)
_HARMFUL_BUILTINS = ("print", "input", "open", "breakpoint", "eval", "exec")
#: Built-in objects that hold others under these attributes, which cannot be assigned.
_HOLDERS: dict[type, tuple[str, ...]] = {
    **{staticmethod: ("__func__",), classmethod: ("__func__",), property: ("fget",)},
    **{types.MethodType: ("__func__", "__self__"), functools.partial: ("func", "args", "keywords")},
}
_REMEDY = "keep what it needs in the subclass's attributes, or pass a plain tensor"


def _package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def _is_looked_into(module: Any) -> bool:
    return _package_of(module) not in _TRUSTED and _package_of(module) not in sys.stdlib_module_names


def _is_harmless(module: Any) -> bool:
    return _package_of(module) in _TRUSTED or _package_of(module).lstrip("_") in _HARMLESS_MODULES


@functools.lru_cache(maxsize=1024)
def _imports_in(code: types.CodeType) -> list[str]:
    """The modules that it imports as it runs, with the dots of a relative import."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    return ["." * steps[at - 2].argval + each.argval for at, each in enumerate(steps) if each.opname == "IMPORT_NAME"]


class Surveyor:
    """Watches one torch call on wrappers. It is the `Watch` of frontend/wrappers.py."""

    def __init__(self, reads: Reads) -> None:
        self._reads, self._reads_of_writes = reads, reads.reads_of_writes
        self._names = {"__torch_function__", "__torch_dispatch__", "__get__", "__getattr__"}
        self._visited: dict[int, Any] = {}
        #: The attributes of modules, classes and objects, each with its owner. Only those in `_names` are followed.
        self._namespaces: list[tuple[Any, Any]] = []
        self._functions: dict[types.CodeType, list[types.FunctionType]] = {}
        self._entered: set[types.CodeType] = set()
        self._inner_codes: set[types.CodeType] = set()
        #: Each takes back any change to one thing that was visited, and says whether there was one.
        self._restorers: list[tuple[str, Callable[[], bool]]] = []
        self._importing: types.FrameType | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if previous is not None and not callable(previous):  # cProfile, before Python 3.12
                previous.enable()
            changed = [label for label, restore in self._restorers if restore()]
            if changed:
                self._refuse(f"changes {changed[0]}")
        if self._reads.reads_of_writes != self._reads_of_writes:  # lean code would run before that write is made
            self._refuse("may read what the function has written to a Python object")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        watching = sys.getprofile()
        sys.setprofile(None)
        try:
            yield
        finally:
            sys.setprofile(watching)

    def _refuse(self, what: str) -> NoReturn:
        raise self._reads.recorder.fail(Pervasive(f"the code of a tensor subclass {what}", _REMEDY))

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._importing is not None:
            self._importing = None if event == "return" and frame is self._importing else self._importing
        elif event == "c_call" and frame.f_code in self._entered:
            self._check_built_in(argument)
        elif event == "call" and frame.f_code not in self._entered:
            module = frame.f_globals.get("__name__")
            if _package_of(module) in ("importlib", "_frozen_importlib"):
                self._importing = frame
            elif _is_looked_into(module):
                self._enter(frame.f_code, frame.f_globals)
            elif frame.f_back and frame.f_back.f_code in self._entered and not _is_harmless(module):
                self._refuse(f"calls {module}.{frame.f_code.co_name}()")

    def _check_built_in(self, function: Any) -> None:
        owner = function.__self__
        if kinds.is_tensor(owner) or kinds.container_base(owner) or isinstance(owner, type):
            return
        module = function.__module__ or type(owner).__module__
        is_file = type(owner).__module__ == "_io"
        if is_file or not _is_harmless(module) or function.__name__ in _HARMFUL_BUILTINS:
            self._refuse(f"calls {function.__qualname__}()")

    def _enter(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Before a piece of code runs for the first time."""
        self._entered.add(code)
        self._inner_codes.update(each for each in code.co_consts if type(each) is types.CodeType)
        self._reads.adopt(scope, "globals")
        for name in code.co_names:
            self._follow(None, scope, name)
        for name in _imports_in(code):
            name = importlib.util.resolve_name(name, scope.get("__package__"))
            self.visit(sys.modules.get(name))
            self.visit(sys.modules.get(_package_of(name)))
        self._mention([code.co_name, *code.co_names, *(each for each in code.co_consts if type(each) is str)])
        for function in self._functions.get(code, ()):
            self._open(function)
        if code.co_freevars and code not in self._functions and code not in self._inner_codes:
            self._refuse(f"runs {code.co_qualname}(), whose closure cannot be found")

    def _mention(self, names: Iterable[str]) -> None:
        new = [name for name in names if name not in self._names]
        self._names.update(new)
        for owner, attributes in self._namespaces[:] if new else ():
            for name in filter(self._reads.contents.copies.now(attributes).__contains__, new):
                self._follow(owner, attributes, name)

    def _read(self, mapping: Any, key: Any) -> None:
        """The code gets the very value of a number, even of one that the trace would let vary."""
        concrete_key(self._reads.contents.read_key(mapping, key))

    def _follow(self, owner: Any, attributes: Any, name: str) -> None:
        before = attributes.get(name, MISSING)
        self._read(attributes, name)
        self._restorers.append((name, functools.partial(_restore_name, owner, attributes, name, before)))
        if before is not MISSING:
            self.visit(before, name)

    def _add_namespace(self, owner: Any, attributes: Any) -> None:
        self._namespaces.append((owner, attributes))
        for name in [name for name in self._reads.contents.copies.now(attributes) if name in self._names]:
            self._follow(owner, attributes, name)

    def _attributes_of(self, instance: Any) -> dict[str, Any]:
        """Its dict, with a guard on the keys."""
        attributes = vars(instance)
        if (source := self._reads.source_of(instance)) is not None:
            self._reads.register(attributes, Attribute(source, "__dict__"))
            self._reads.contents.read_outline(attributes)
        self._keep_contents(attributes, f"an attribute of a {type(instance).__name__}")
        return attributes

    def _keep_contents(self, container: Any, label: str) -> None:
        self._restorers.append((label, functools.partial(_restore_contents, container, contents_of(container))))

    def visit_wrapper(self, wrapper: torch.Tensor) -> None:
        self.visit(type(wrapper))
        attributes = self._attributes_of(wrapper)
        self._reads.reads_of_writes += id(attributes) in self._reads.contents.originals
        for name, value in attributes.items():
            if not kinds.is_tensor(value):
                self._follow(wrapper, attributes, name)
            elif is_wrapper(self._reads.contents.read_key(attributes, name)):
                self.visit_wrapper(value)

    def visit(self, value: Any, label: str = "a value") -> None:
        """Guard what can be reached from `value`, whose own identity, type or value is guarded already."""
        kind = type(value)
        if kind is str and value.isidentifier():  # it may be given to getattr
            return self._mention([value])
        if id(value) in self._visited:
            return None
        self._visited[id(value)] = value
        if kind is types.FunctionType:
            self._functions.setdefault(value.__code__, []).append(value)
            if value.__code__ in self._entered:
                self._open(value)
            if vars(value) and _is_looked_into(value.__module__):
                self._add_namespace(value, self._attributes_of(value))
        elif kind in _HOLDERS:
            for name in _HOLDERS[kind]:
                self._reads.adopt(value, label)
                self._visit_attribute(value, name)
        elif issubclass(kind, types.ModuleType):
            if _is_looked_into(value.__name__):
                self._reads.adopt(vars(value), f"{value.__name__}.__dict__")
                self._add_namespace(value, vars(value))
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind is tuple or (kinds.container_base(value) and not kinds.is_constant(value)):
            self._visit_container(value, label)
        elif not (kinds.is_constant(value) or kind.__name__ == "_lru_cache_wrapper"):
            self._visit_instance(value, label)
        return None

    def _visit_attribute(self, owner: Any, name: str) -> None:
        value, source = getattr(owner, name), self._reads.source_of(owner)
        if source is not None:
            self._reads.track(value, Attribute(source, name))
        self.visit(value, name)

    def _open(self, function: types.FunctionType) -> None:
        """For a function whose code runs."""
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self._visit_attribute(function, name)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():  # the empty one
                self._reads.adopt(cell, name)
                self._reads.reads_of_writes += (id(cell), "cell_contents") in self._reads.contents.copies.slots
                self._restorers.append((name, functools.partial(_restore_cell, cell, cell.cell_contents)))
                self._visit_attribute(cell, "cell_contents")

    def _visit_class(self, cls: type) -> None:
        for base in self._reads.mro_of(cls) if _is_looked_into(cls.__module__) else ():
            if base is not cls:
                self.visit(base)
                continue
            attributes = self._reads.class_dict(cls)
            if (source := self._reads.source_of(attributes)) is not None:  # a new attribute may hide a base's
                self._reads.add(records.Length(source, len(attributes)))
            self._restorers.append((cls.__name__, functools.partial(_remove_new_names, cls, set(attributes))))
            self._add_namespace(cls, attributes)

    def _visit_container(self, container: Any, label: str) -> None:
        base, contents = kinds.container_base(container), contents_of(container)
        if base not in (tuple, frozenset, types.MappingProxyType):
            self._keep_contents(container, label)
        self.visit(type(container))
        if base not in kinds.MAPPINGS:
            self._reads.contents.read_whole(container)
        else:  # a table of handlers has functions as its keys, which `read_whole` refuses
            concrete(self._reads.contents.read_length(container))
            for key, _ in contents:
                self._read(container, key)
        for each in contents:
            self.visit(each[1] if base in kinds.MAPPINGS else each, label)

    def _visit_instance(self, instance: Any, label: str) -> None:
        kind = type(instance)
        is_plain = kinds.built_in_base(kind) in (object, types.SimpleNamespace)
        if not is_plain or any(vars(base).get("__slots__") for base in kind.__mro__):
            shown = "tensor" if issubclass(kind, torch_tensors.TensorBase) else kind.__name__
            self._refuse(f"may read {label}, a {shown}, whose state cannot be guarded")
        self.visit(kind)
        if hasattr(instance, "__dict__"):
            self._add_namespace(instance, self._attributes_of(instance))


def _restore_name(owner: Any, attributes: Any, name: str, before: Any) -> bool:
    if attributes.get(name, MISSING) is before:
        return False
    if isinstance(owner, type):
        type.__setattr__(owner, name, before)
    elif before is MISSING:
        del attributes[name]
    else:
        attributes[name] = before
    return True


def _remove_new_names(cls: type, before: set[str]) -> bool:
    new = vars(cls).keys() - before
    for name in new:
        type.__delattr__(cls, name)
    return bool(new)


def _restore_cell(cell: types.CellType, before: Any) -> bool:
    is_changed = cell.cell_contents is not before
    cell.cell_contents = before
    return is_changed


def _restore_contents(container: Any, before: list[Any]) -> bool:
    base = kinds.container_base(container)

    def identities(contents: list[Any]) -> list[Any]:
        return [(id(key), id(each)) for key, each in contents] if base in kinds.MAPPINGS else list(map(id, contents))

    if identities(contents_of(container)) == identities(before):
        return False
    base.clear(container)
    (base.extend if base in kinds.SEQUENCES else base.update)(container, before)
    return True
