"""How to build the callables of one jitted function, and where to note what that cost."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fastexec.compat import thunder_core as core
from fastexec.options import Options
from fastexec.progress import compiling, timed


@dataclass
class Settings:
    executor: Any
    options: Options
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    post_optimise: Callable[[core.TraceCtx], list[core.TraceCtx]] = lambda trace: []

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        with compiling(name), timed(self.seconds, name):
            yield
