"""How to build the callables of one jitted function, and where to note what that cost."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fastexec import interrupts
from fastexec.errors import CompileError, FallbackError, SlowPathWarning
from fastexec.options import Options
from fastexec.progress import compiling, timed
from fastexec.runtime import library

#: The attribute of Thunder's compile data that holds our settings.
SETTINGS = "fastexec_settings"
_reported_causes: set[str] = set()


@dataclass
class Settings:
    """The executor and options of one jitted function or backend, with its compile times and warnings."""

    executor: Any  # one of ours, or its Policy
    options: Options
    seconds: dict[str, float] = field(default_factory=dict)
    post_optimise: Callable[[Any], list[Any]] = lambda trace: []
    #: What runs slower than it could, each with its remedy.
    slow_paths: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def has_library(self) -> bool:
        try:
            library.runtime()
        except CompileError as error:
            self.report_uncompiled(str(error))
            return False
        return True

    def report_uncompiled(self, cause: str) -> None:
        """`executor` promises no more than the lean callable, so it only notes this for `explain`."""
        self.slow_paths[f"a region runs lean, because {cause}"] = ""
        if self.executor.compiles and cause not in _reported_causes:
            _reported_causes.add(cause)
            warnings.warn(f"fastexec could not compile a region, and runs it uncompiled: {cause}", stacklevel=2)

    def report_slow_path(self, cause: str, remedy: str) -> None:
        """Under `compile_executor` this warns once, or raises if it is strict."""
        message = f"fastexec takes a slow path: {cause}. To avoid this, {remedy}."
        if self.executor.compiles and self.options.strict:
            raise FallbackError(message)
        if cause not in self.slow_paths:
            self.slow_paths[cause] = remedy
            if self.executor.compiles:
                warnings.warn(message, SlowPathWarning, stacklevel=2)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        # torch.compile is slow, and ready for a KeyboardInterrupt.
        signals = interrupts.allowed() if name == "torch.compile" else interrupts.held()
        with compiling(name), signals, timed(self.seconds, name):
            yield
