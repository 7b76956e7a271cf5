"""The compile options whose names start with `fastexec_`, and what sets the two executors apart."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any, NamedTuple

PREFIX = "fastexec_"


class Policy(NamedTuple):
    """What building needs to know of an executor. The backends have it before Thunder is imported."""

    name: str
    compiles: bool


LEAN, COMPILING = Policy("fastexec", compiles=False), Policy("fastexec_compile", compiles=True)


def policy_among(executors: Any) -> Policy | None:
    """That of the first of our executors in a list of executors and names, or None."""
    names = (getattr(each, "name", each) for each in (executors if isinstance(executors, (list, tuple)) else ()))
    return next((policy for name in names for policy in (LEAN, COMPILING) if name == policy.name), None)


@dataclasses.dataclass(frozen=True)
class Options:
    strict: bool = False
    dynamic: bool = False
    recompile_limit: int = 256
    trace_backward: bool = True
    native: bool = True
    disk_cache: bool = True


def parse_options(given: Mapping[str, Any]) -> Options:
    """Pick our options out of Thunder's compile options, which may hold anyone's."""
    defaults = {PREFIX + field.name: field.default for field in dataclasses.fields(Options)}
    ours = {name: value for name, value in given.items() if name.startswith(PREFIX)}
    for name, value in ours.items():
        if name not in defaults:
            guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, defaults, n=1))
            raise TypeError(f"Unknown option {name}.{guess} The valid ones are {', '.join(defaults)}.")
        expected = type(defaults[name])
        if type(value) is not expected:
            raise TypeError(f"{name} must be of type {expected.__name__}, such as {defaults[name]}; got {value!r}.")
        if isinstance(value, int) and expected is int and value < 1:
            raise ValueError(f"{name} must be at least 1; got {value}.")
    return Options(**{name.removeprefix(PREFIX): value for name, value in ours.items()})
