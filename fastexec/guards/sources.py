"""Where a value is found at the time of a call."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from types import MappingProxyType
from typing import Any

from fastexec.compat import torch_modules

#: What a path that no longer exists, or a number that can no longer be computed, raises.
BROKEN_PATH = (LookupError, AttributeError, TypeError, ValueError, ArithmeticError)
#: Containers whose items can be read without running any other code.
PLAIN_CONTAINERS = frozenset((dict, list, tuple, OrderedDict, deque, MappingProxyType))


class Source:
    """A path from the arguments, or from a fixed object, to a value. Equal paths are equal sources."""

    def __init__(self, label: str, identity: Hashable, *parents: "Source") -> None:
        self.label = label  # how the user would spell it
        self.parents = parents
        self.from_arguments = False
        for parent in parents:  # a large model has tens of thousands of sources, and a generator costs twice this
            self.from_arguments |= parent.from_arguments
        self._key = (type(self), identity, len(parents))
        self._hash = hash((self._key, parents))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        pairs = [(self, other)]
        for one, two in pairs:  # a path can be longer than Python's stack
            if one is not two:
                if not isinstance(two, Source) or one._hash != two._hash or one._key != two._key:
                    return False
                pairs += zip(one.parents, two.parents, strict=True)
        return True

    def __repr__(self) -> str:
        return self.label

    def step(self, *parents: Any) -> Any:
        raise NotImplementedError

    def fetch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return Fetch(args, kwargs)(self)

    def lineage(self, is_known: Callable[["Source"], bool]) -> Iterator["Source"]:
        """The sources that lead here and are not known, parents first. The caller must come to know each."""
        pending = [self]
        while pending:
            if is_known(pending[-1]):
                pending.pop()
            elif unknown := [parent for parent in reversed(pending[-1].parents) if not is_known(parent)]:
                pending += unknown
            else:
                yield pending.pop()


class Arguments(Source):
    def __init__(self, name: str) -> None:
        super().__init__(name, name)
        self.from_arguments = True


ARGS, KWARGS = Arguments("args"), Arguments("kwargs")


class Fetch:
    """Gives the values at sources in one call, and walks no path twice."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._found: dict[int, tuple[Source, Any]] = {id(ARGS): (ARGS, args), id(KWARGS): (KWARGS, kwargs)}

    def __call__(self, source: Source) -> Any:
        found = self._found
        for each in source.lineage(lambda each: id(each) in found):
            found[id(each)] = each, each.step(*[found[id(parent)][1] for parent in each.parents])
        return found[id(source)][1]


class Fixed(Source):
    """One particular object."""

    def __init__(self, value: Any, label: str = "constant", view_of: Any = None) -> None:
        """A class hands out a new view of its `__dict__` each time, and all of them are one source."""
        super().__init__(label, id(value) if view_of is None else ("view", id(view_of)))
        self.value, self.view_of = value, view_of

    def step(self, *parents: Any) -> Any:
        return self.value


class Attribute(Source):
    """An attribute whose look-up runs no Python code."""

    def __init__(self, owner: Source, name: str, label: str | None = None) -> None:
        super().__init__(label or f"{owner.label}.{name}", name, owner)
        self.name = name

    def step(self, *parents: Any) -> Any:
        return getattr(parents[0], self.name)


class Item(Source):
    """An item of a built-in container."""

    def __init__(self, container: Source, key: Hashable, label: str | None = None) -> None:
        super().__init__(label or _item_label(container.label, key), (type(key), key), container)
        self.key = key

    def step(self, *parents: Any) -> Any:
        return parents[0][self.key]


class Call(Source):
    """The result of a function without side effects."""

    def __init__(self, function: Callable[..., Any], *arguments: Source, label: str | None = None) -> None:
        self.name = getattr(function, "__name__", "call")
        shown = ", ".join(argument.label for argument in arguments)
        super().__init__(label or f"{self.name}({shown[:80]})", id(function), *arguments)
        self.function = function

    def step(self, *parents: Any) -> Any:
        return self.function(*parents)


def _item_label(container: str, key: Hashable) -> str:
    owner, _, attribute = container.rpartition(".")
    if attribute in ("__dict__", *torch_modules.MEMBERS):
        return f"{owner}.{key}"
    return str(key) if container == "globals" else f"{container}[{key!r}]"


def stored_item(mapping: dict[Any, Any], key: Hashable) -> Any:
    """Unlike `dict.__getitem__`, this never calls `__missing__`."""
    if not dict.__contains__(mapping, key):
        raise KeyError(key)
    return dict.__getitem__(mapping, key)


def item_source(container: Any, source: Source, key: Hashable, label: str | None = None) -> Source:
    """The source of `container[key]`, past any method that a subclass puts in the way."""
    if type(container) in PLAIN_CONTAINERS:
        return Item(source, key, label)
    bases: tuple[Any, ...] = (tuple, list, deque)
    getter = next((base.__getitem__ for base in bases if isinstance(container, base)), stored_item)
    return Call(getter, source, Fixed(key), label=label or _item_label(source.label, key))
