"""`fastexec.export` and `fastexec.load`. Importing this imports nothing else."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastexec.standalone.program import Program


def export(
    fn: Callable[..., Any], examples: Sequence[tuple[Any, ...]], *, strict: bool = False, threads: int = 1
) -> "Program":
    """Make a program of `fn` that owns a copy of its weights, and can be saved to one file.

    Args:
        fn: a function or a module. It runs without gradients, and is left as it was.
        examples: tuples of arguments. Sizes that differ between them stay free.
        strict: raise `ExportError` instead of giving an `ExportWarning`.
        threads: how many the program may use for large operations.
    """
    from fastexec.compat import thunder_import

    return thunder_import.after_thunder("exporter.assembly").export(fn, examples, strict, threads)


def load(path: str | os.PathLike[str], *, threads: int = 1, memory_limit: int | None = None) -> "Program":
    """Read a file that `program.save` has written. Raises `LoadError` if it is cut, damaged, too large or too new.

    Args:
        path: the file.
        threads: how many the program may use for large operations.
        memory_limit: the most bytes for the file and the tensors of a call. By default, the machine's memory.
    """
    from fastexec.standalone.program import Program

    name = os.fsdecode(path)
    os.stat(name)  # for Python's own error if it is missing
    return Program(name, None, threads, memory_limit)
