"""How a program's flat inputs and outputs are nested in the function's arguments and result.

A structure is plain data: ["tensor", position], ["number", position], ["constant", value], ["tuple", structures],
["list", structures] or ["dict", pairs of a key and a structure].
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Structure = list[Any]
CONSTANTS = (type(None), bool, int, float, str)


def structure_of(value: Any, name: str, leaf: Callable[[Any, str], Structure]) -> Structure:
    """`leaf` is given all that is no container, with its name. Subclasses of containers count as plain ones."""
    if isinstance(value, (tuple, list)):
        items = [structure_of(item, f"{name}[{at}]", leaf) for at, item in enumerate(value)]
        return ["tuple" if isinstance(value, tuple) else "list", items]
    if isinstance(value, dict) and all(type(key) in (str, int) for key in value):
        return ["dict", [[key, structure_of(item, f"{name}[{key!r}]", leaf)] for key, item in value.items()]]
    return leaf(value, name)


def leaves_of(structure: Structure, value: Any, name: str, found: list[Any]) -> None:
    """Add the tensors of an argument to `found`. Raises unless the argument has that structure and its constants."""
    kind, content = structure
    if kind == "tensor":
        found.append(value)
    elif kind == "constant":
        if type(value) is not type(content) or repr(value) != repr(content):  # by which NaN equals NaN
            raise ValueError(f"expected {name} to be {content!r}, as in the examples, and got {_show(value)}.")
    elif kind == "dict":
        keys = [key for key, _ in content]
        if not isinstance(value, Mapping) or value.keys() != set(keys):
            raise TypeError(f"expected {name} to be a dict with the keys {keys}, and got {_show(value)}.")
        for key, item in content:
            leaves_of(item, value[key], f"{name}[{key!r}]", found)
    elif isinstance(value, (tuple, list)) and len(value) == len(content):
        for at, item in enumerate(content):
            leaves_of(item, value[at], f"{name}[{at}]", found)
    else:
        raise TypeError(f"expected {name} to be a {kind} of {len(content)} items, and got {_show(value)}.")


def _show(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"the keys {list(value)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value) if isinstance(value, CONSTANTS) else f"a {type(value).__name__}"


def builder_of(structure: Structure, count: int) -> Callable[[Sequence[Any]], Any]:
    """A function that nests so many leaves. Raises ValueError or TypeError if this is no structure of them."""
    kind, content = structure
    if kind in ("tensor", "number") and type(content) is int and 0 <= content < count:
        return operator.itemgetter(content) if kind == "tensor" else lambda leaves: leaves[content].item()
    if kind == "constant" and isinstance(content, CONSTANTS):
        return lambda leaves: content
    if kind == "dict":
        by_key = {key: builder_of(item, count) for key, item in content}
        return lambda leaves: {key: build(leaves) for key, build in by_key.items()}
    if kind in ("tuple", "list"):
        container, builders = tuple if kind == "tuple" else list, [builder_of(item, count) for item in content]
        return lambda leaves: container([build(leaves) for build in builders])
    raise ValueError("a structure is unknown")
