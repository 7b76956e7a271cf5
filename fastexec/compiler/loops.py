"""Edits to the C++ of Inductor's loop kernels."""

import re

from fastexec.compiler.region import CompileError

_KERNEL = re.compile(r"(?<=''')\n#include .*?(?='''\))", re.DOTALL)
# This flag is one global pointer into the running kernel's stack, so it is unsafe once the GIL is released.
# No loop needs it: a division that could fail is a library call.
_DIVISION_FLAG = re.compile(r"^.*inductor_cpu_integer_div_error.*\n", re.MULTILINE)
_CAN_THROW = re.compile(r"TORCH_CHECK\(|\bthrow\b")
_WORK_SHARE = re.compile(r"#pragma omp (for|single)\b")
_COLLAPSE = re.compile(r"collapse\((\d+)\)")


def harden_wrapper(source: str) -> str:
    """Apply `harden` to each C++ kernel in the source of a wrapper."""
    hardened, count = _KERNEL.subn(lambda match: harden(match.group()), source)
    if count != source.count("async_compile.cpp_pybinding("):
        raise CompileError("this version of Inductor writes its C++ kernels in a form that fastexec does not know")
    return hardened


def harden(kernel: str) -> str:
    """Make a kernel safe to run from several threads, and make its failed checks raise instead of abort."""
    kernel = _DIVISION_FLAG.sub("", kernel)
    if "#pragma omp parallel" not in kernel or not _CAN_THROW.search(kernel):
        return kernel
    # An exception may not leave an OpenMP construct. A kernel of an unforeseen shape runs on one thread.
    return _catch_inside_threads(kernel) or re.sub(r"#pragma omp .*", "", kernel)


def hoistable(definition: str, *, exclusive_writes: bool) -> str:
    """Let the compiler take a row's invariants out of the inner loop of a kernel that follows region.h."""
    parameters, parenthesis, body = definition.partition(")")
    if exclusive_writes:
        parameters = parameters.replace("* ", "* __restrict__ ")
    return parameters + parenthesis + body.replace("std::sqrt(", "square_root(")


def _catch_inside_threads(kernel: str) -> str | None:
    """Catch in the body of each shared loop and raise at the end. Return None if a check is anywhere else."""
    lines = kernel.splitlines()
    threaded: set[int] = set()
    caught: set[int] = set()
    bodies = []
    for number, line in enumerate(lines):
        if "#pragma omp parallel" in line:
            first, last = _block_after(lines, number)
            threaded.update(range(first, last))
        elif _WORK_SHARE.search(line):
            collapse = _COLLAPSE.search(line)
            first = number
            for _ in range(int(collapse.group(1)) if collapse else 1):
                first, last = _block_after(lines, first)
            caught.update(range(first, last))
            bodies.append((first, last))
    if "simd" in kernel or any(_CAN_THROW.search(lines[number]) for number in threaded - caught):
        return None
    opening, closing = _block_after(lines, 0)
    for first, last in bodies:
        # Later loops must not use what a failed one left unwritten as an index.
        lines[first] += " if (!failed.load(std::memory_order_relaxed)) try {"
        lines[last] += " catch (...) { failed = true; } }"
    lines[opening] += "\n    std::atomic<bool> failed{false};"
    lines[closing] = '    TORCH_CHECK(!failed, "index out of bounds");\n}'
    return "\n".join(lines) + "\n"


def _block_after(lines: list[str], start: int) -> tuple[int, int]:
    """Return the lines of the next block's braces, which Inductor writes alone and equally indented."""
    first = next(number for number in range(start + 1, len(lines)) if lines[number].strip() == "{")
    return first, lines.index(lines[first].replace("{", "}"), first)
