"""Looks into the cache of a `functools.cache` function, which has no public way to ask whether it holds a result."""

import gc
from typing import Any, NamedTuple


class Cache(NamedTuple):
    """The parts of CPython's `lru_cache_object` that a look-up needs."""

    table: dict[Any, Any]
    keyword_mark: object
    is_typed: bool

    def holds(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """The key is that of `lru_cache_make_key`."""
        key = (*args, self.keyword_mark, *(each for pair in kwargs.items() for each in pair)) if kwargs else args
        if self.is_typed:
            key += tuple(map(type, (*args, *kwargs.values())))
        return (key[0] if len(key) == 1 and type(key[0]) in (str, int) else key) in self.table


def cache_of(cached: Any) -> Cache | None:
    """None if it keeps nothing, or is not built as expected."""
    parts, info = gc.get_referents(cached)[-6:], cached.cache_info()  # its own fields come after its results
    tables = [each for each in parts if type(each) is dict and each is not vars(cached)]
    marks = [each for each in parts if type(each) is object]
    if info.maxsize == 0 or len(tables) != 1 or len(marks) != 1 or len(tables[0]) != info.currsize:
        return None
    return Cache(tables[0], marks[0], cached.cache_parameters()["typed"])
