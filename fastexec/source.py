"""The one place where text becomes a function."""

import builtins
import itertools
import keyword
import linecache
import re
import weakref
from collections.abc import Iterable
from types import FunctionType
from typing import Any

_serials = itertools.count()
_RESERVED = frozenset((*keyword.kwlist, *dir(builtins)))


class Namespace:
    """The names of one generated function. Users' values and text enter it only through here."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.bindings: dict[str, Any] = {}
        self._taken = set(reserved)
        self._bound: dict[int, str] = {}
        self._suffixes: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        """Return an unused ASCII identifier that resembles `hint`."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")[:48] or "value"
        name = stem = f"v{stem}" if stem[0].isdigit() else stem
        while name in self._taken or name in _RESERVED:
            self._suffixes[stem] = self._suffixes.get(stem, 0) + 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name

    def bind(self, value: Any, hint: str) -> str:
        """Make `value` a global of the function and return its name."""
        if getattr(builtins, hint, self) is value:
            return hint
        if id(value) not in self._bound:
            name = self._bound[id(value)] = self.fresh(hint)
            self.bindings[name] = value
        return self._bound[id(value)]

    def constant(self, value: Any, hint: str = "constant") -> str:
        """Return a literal for `value` where one is exact and harmless, else a bound name."""
        kind = type(value)
        if value is Ellipsis:
            return "..."
        if value is None or kind is bool or (kind is int and abs(value) < 2**64):
            return repr(value)
        if kind is float and value - value == 0:
            return repr(value)
        if kind is str and value.isascii() and value.isidentifier():
            return f'"{value}"'
        return self.bind(value, hint)

    def attribute(self, owner: str, name: str) -> str:
        """Return the source that reads the attribute `name` of the expression `owner`."""
        return f"{owner}.{name}" if is_plain_name(name) else f"getattr({owner}, {self.bind(name, 'name')})"


def is_plain_name(text: str) -> bool:
    return type(text) is str and text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def tuple_of(items: Iterable[str]) -> str:
    """Return the source of a tuple of the expressions `items`."""
    parts = list(items)
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


def indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def define(name: str, source: str, bindings: dict[str, Any]) -> FunctionType:
    """Run `source`, which defines the function `name`, with a copy of `bindings` as its globals.

    The text shows in tracebacks and debuggers for as long as the function's code lives.
    """
    filename = f"<fastexec {name} {next(_serials)}>"
    scope = dict(bindings)  # with no `__name__`, which Dynamo would try to import
    exec(compile(source, filename, "exec"), scope)
    # Left in its own globals, the function would be a cycle that keeps the user's model alive.
    function: FunctionType = scope.pop(name)
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    weakref.finalize(function.__code__, linecache.cache.pop, filename, None).atexit = False
    return function


def source_of(function: FunctionType) -> str:
    """Return the text that `define` made `function` from, or nothing if it did not."""
    filename = function.__code__.co_filename
    return "".join(linecache.getlines(filename)) if filename.startswith("<fastexec ") else ""
