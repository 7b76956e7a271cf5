"""Writes guards as Python, one check a line, for use without the native library.

Asking each guard's record in turn would make such a call several times slower than eager.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.compat.torch_state import DISPATCH_SETTINGS, global_state_check, tensor_check
from fastexec.guards import records
from fastexec.guards.records import Guard, TensorIs
from fastexec.guards.sources import BROKEN_PATH, Arguments, Attribute, Call, Fetch, Fixed, Item, Source
from fastexec.source import Namespace, define, indent, tuple_of

Evaluator = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...] | None]


def evaluator(guards: Sequence[Guard], results: Sequence[Source], fetch: Fetch) -> Evaluator:
    """A function of `args` and `kwargs` that gives the values at `results`, or None unless `guards` hold as now."""
    writer = _GuardWriter()
    writer.write(guards, fetch)
    returned = f"return {tuple_of(map(writer.variable, results))}"
    body = ["try:", *indent([*writer.lines, returned]), "except BROKEN_PATH:", "    return None"]
    text = "\n".join(["def guards(args, kwargs):", *indent(body), ""])
    return define("guards", text, writer.names.bindings | {"BROKEN_PATH": BROKEN_PATH})


class _GuardWriter:
    """Collects the lines of a function of `args` and `kwargs` that returns None at the first guard that fails."""

    def __init__(self) -> None:
        self.names, self.lines = Namespace(reserved=("args", "kwargs", "guards", "BROKEN_PATH")), list[str]()
        self.variables: dict[Source, str] = {}
        self._fetched: set[Source] = set()

    def name_for(self, source: Source) -> str:
        """The name that will hold the value at `source`."""
        if isinstance(source, Arguments):
            return source.label
        if isinstance(source, Fixed):
            return self.names.constant(source.value, source.label.replace("__dict__", "attributes"))
        if source not in self.variables:
            self.variables[source] = self.names.fresh(source.label.replace("__dict__", "attributes")[-40:])
        return self.variables[source]

    def variable(self, source: Source) -> str:
        """The name that holds the value at `source`, fetched on first use."""
        for each in source.lineage(lambda each: each in self._fetched or isinstance(each, (Arguments, Fixed))):
            self._fetched.add(each)
            self.lines.append(f"{self.name_for(each)} = {self._expression(each)}")
        return self.name_for(source)

    def _expression(self, source: Source) -> str:
        parents = [self.name_for(parent) for parent in source.parents]
        if isinstance(source, Item):
            return f"{parents[0]}[{self.names.constant(source.key, 'key')}]"
        if isinstance(source, Attribute):
            return self.names.attribute(parents[0], source.name)
        assert isinstance(source, Call)
        return f"{self.names.bind(source.function, source.name)}({', '.join(parents)})"

    def fail_if(self, test: str) -> None:
        self.lines.append(f"if {test}: return None")

    def write(self, guards: Sequence[Guard], fetch: Fetch) -> None:
        """Write `guards`, which all hold now."""
        tensors = [guard for guard in guards if isinstance(guard, TensorIs)]
        examples = [fetch(guard.source) for guard in tensors]
        is_unusual = any(guard.any_size or guard.expected.own_methods for guard in tensors)
        check = tensor_check(examples) if tensors and not is_unusual else None
        for guard in guards:
            if isinstance(guard, records.StateIs):
                self._write_state(guard)
            elif not (check and isinstance(guard, TensorIs)):
                self.fail_if(self._failing(guard))
        if check:
            variables = [self.variable(guard.source) for guard in tensors]
            # torch's check aborts the process on a nested tensor.
            self.fail_if(" or ".join(f"{variable}.is_nested" for variable in variables))
            listed = ", ".join(variables)
            self.fail_if(f"not {self.names.bind(check, 'tensors_match')}({listed})")
            self.fail_if(f"{self.names.bind(records.own_methods, 'own_methods')}({listed})")
        elif len(tensors) > 1:
            self.fail_if(self._failing(records.distinct([guard.source for guard in tensors])))

    def _write_state(self, guard: Guard) -> None:
        check = global_state_check()
        if check is None:
            self.fail_if(self._failing(guard))
            return
        self.fail_if(f"not {self.names.bind(check, 'state_matches')}()")
        inference = self.names.bind(torch.is_inference_mode_enabled, "inference_mode")
        self.fail_if(f"{'not ' if guard.expected.inference_mode else ''}{inference}()")
        dtype_of = self.names.bind(torch.get_autocast_dtype, "autocast_dtype")
        for device in ("cpu", "cuda"):  # torch's check leaves them out while autocast is off
            self.fail_if(f'{dtype_of}("{device}") is not {self.names.bind(torch.get_autocast_dtype(device), "dtype")}')
        for name, read in DISPATCH_SETTINGS.items():
            self.fail_if(f"{self.names.bind(read, name)}() != {self.names.constant(read())}")

    def _failing(self, guard: Guard) -> str:
        value, expected, names = self.variable(guard.source), guard.expected, self.names
        hint = getattr(expected, "__name__", "expected") if callable(expected) else "expected"
        kind = type(guard)
        if kind is records.TypeIs:
            return f"type({value}) is not {names.bind(expected, hint)}"
        if kind is records.Is:
            singleton = expected is None or isinstance(expected, bool)
            return f"{value} is not {expected if singleton else names.bind(expected, str(hint))}"
        if kind is records.Same:
            return f"{value} is not {self.variable(expected)}"
        if kind is records.Length:
            return f"len({value}) != {expected:d}" if expected else value
        if isinstance(guard, records.Has):
            return f"{names.constant(guard.key, 'key')} {'not in' if expected else 'in'} {value}"
        if kind is records.Equals and records.compares_plainly(expected):
            return f"type({value}) is not {names.bind(type(expected), type(expected).__name__)} or {value} != " + (
                names.constant(expected, "expected")
            )
        if kind is records.Equals:
            return f"not {names.bind(guard.matches, 'is_unchanged')}({value})"
        return f"{names.bind(guard.observe, 'describe')}({value}) != {names.bind(expected, 'expected')}"
