"""Joins the steps of a region in one C++ file and, where some of them need Python, one Python function."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from fastexec.compiler.program import Linked, Result, Run
from fastexec.compiler.region import Spec
from fastexec.compiler.steps import Buffer, NativeStep, PythonStep, Step, View
from fastexec.compiler.workspace import ALIGNMENT, last_uses, plan_workspace
from fastexec.source import tuple_of

# A workspace up to the first size lies on the stack. Up to the second, each thread keeps it between calls.
STACK_BYTES = 16 << 10
KEPT_BYTES = 2 << 20
# In a run that would need more, buffers from this size on are tensors, each freed after its last use.
_LARGE_BYTES = 128 << 10
# About ten microseconds, against the tenth of one that it takes to release the GIL and get it back.
_LONG_WORK = 100_000


def link(
    steps: Sequence[Step],
    inputs: Sequence[Buffer],
    constants: Sequence[Buffer],
    results: Sequence[View],
    outputs: Sequence[Spec],
    vector_bits: int,
) -> Linked:
    """Link `steps`, which compute `results` from `inputs` and `constants`. `outputs` are eager's layouts for them."""
    groups = list(_groups(steps, {view.buffer for view in results}))
    unit = _TranslationUnit(vector_bits)
    if len(groups) <= 1 and all(isinstance(group, list) for group in groups) and _are_fresh(results, outputs):
        natives = [step for step in steps if isinstance(step, NativeStep)]
        made = {view.buffer: _result(view, spec) for view, spec in zip(results, outputs, strict=True)}
        run = unit.add_run(natives, inputs, constants, made)
        return Linked(cpp=unit.text(), runs=[run], python=None)
    runs, python = _link_with_python(groups, inputs, results, unit)
    return Linked(cpp=unit.text() if runs else None, runs=runs, python=python)


def _are_fresh(results: Sequence[View], outputs: Sequence[Spec]) -> bool:
    """Whether each result has a buffer of its own and the layout that it has in eager."""
    return len({view.buffer for view in results}) == len(results) and all(
        view.buffer.origin == "planned"
        and view.spec is not None
        and (view.spec.sizes, view.spec.dtype) == (spec.sizes, spec.dtype)
        and spec.addresses_like(view.spec.strides)
        for view, spec in zip(results, outputs, strict=True)
    )


def _result(view: View, spec: Spec) -> Result:
    return Result(spec=spec.to_data(), offset=view.offset, bytes=view.buffer.bytes)


def _groups(steps: Sequence[Step], returned: set[Buffer]) -> Iterator[list[NativeStep] | PythonStep]:
    """Yield Python steps, and the runs of native steps between them."""
    for is_native, stretch in itertools.groupby(steps, lambda step: isinstance(step, NativeStep)):
        if not is_native:
            yield from stretch  # type: ignore[misc]
            continue
        natives: list[NativeStep] = list(stretch)  # type: ignore[arg-type]
        scratch = {buffer for buffer in last_uses(natives) if buffer.origin == "planned"} - returned
        large = {buffer for buffer in last_uses(natives) if buffer.bytes >= _LARGE_BYTES}
        large -= {buffer for buffer in large if buffer.origin in ("input", "constant")}
        # A run allocates its results first and frees its arguments last, which large tensors cannot afford.
        borrowed = sum(buffer.bytes for buffer in large if buffer.origin == "library")
        if plan_workspace(natives, scratch)[1] + borrowed <= KEPT_BYTES:
            yield natives
            continue
        start = 0
        for end, step in enumerate(natives, 1):
            if end == len(natives) or not large.isdisjoint(step.buffers):
                yield natives[start:end]
                start = end


def _link_with_python(
    groups: Sequence[list[NativeStep] | PythonStep],
    inputs: Sequence[Buffer],
    results: Sequence[View],
    unit: "_TranslationUnit",
) -> tuple[list[Run], str]:
    uses = [list(last_uses(group if isinstance(group, list) else [group])) for group in groups]
    last_use = {buffer: position for position, used in enumerate(uses) for buffer in used}
    last_use.update((view.buffer, len(groups)) for view in results)
    allocated: set[Buffer] = set()
    runs, lines = [], []
    for position, (group, used) in enumerate(zip(groups, uses, strict=True)):
        new = dict.fromkeys(buffer for buffer in used if buffer.origin == "planned" and buffer not in allocated)
        if isinstance(group, PythonStep):
            lines += [*map(_allocation, new), group.statement]
            tensors = used
        else:
            tensors = [buffer for buffer in used if buffer not in new]
            made = {b: _result(View.whole(b), b.spec) for b in new if b.spec and last_use[b] > position}
            runs.append(unit.add_run(group, tensors, [], made))
            targets = f"{tuple_of(buffer.name for buffer in made)} = " if made else ""
            lines.append(f"{targets}{runs[-1]['symbol']}({', '.join(buffer.name for buffer in tensors)})")
        allocated.update(new)
        dead = [b.name for b in tensors if last_use[b] == position and b.origin in ("planned", "library")]
        if dead:
            lines.append(f"del {', '.join(dead)}")
    # An output without elements is never written.
    unwritten = dict.fromkeys(view.buffer for view in results if view.buffer.origin == "planned")
    lines += [_allocation(buffer) for buffer in unwritten if buffer not in allocated]
    lines.append(f"return {tuple_of(view.python() for view in results)}")
    body = "".join(f"    {line}\n" for line in lines)
    return runs, f"def region({', '.join(buffer.name for buffer in inputs)}):\n{body}"


def _allocation(buffer: Buffer) -> str:
    assert buffer.spec is not None
    return f"{buffer.name} = empty_strided_cpu({buffer.spec.sizes}, {buffer.spec.strides}, {buffer.spec.dtype})"


class _TranslationUnit:
    """The C++ of a region, without the headers that `program.load` puts before it."""

    def __init__(self, vector_bits: int) -> None:
        self._vector_bits = vector_bits
        self._functions: dict[str, str] = {}  # names, by definition
        self._runs: list[str] = []

    def add_run(
        self,
        steps: Sequence[NativeStep],
        arguments: Sequence[Buffer],
        constants: Sequence[Buffer],
        results: Mapping[Buffer, Result],
    ) -> Run:
        """Add a function that calls `steps`. Any buffer that is not among the others goes in its workspace."""
        slots = {buffer: slot for slot, buffer in enumerate([*arguments, *constants, *results])}
        offsets, workspace = plan_workspace(steps, last_uses(steps).keys() - slots.keys())

        def pointer(kind: str, view: View) -> str:
            offset = view.offset * view.spec.dtype.itemsize if view.spec else 0
            if view.buffer in offsets:
                return f"({kind})(workspace + {offsets[view.buffer] + offset})"
            tensor = f"tensors[{slots[view.buffer]}]"
            return f"({kind})({tensor} + {offset})" if offset else f"({kind}){tensor}"

        symbol = f"run_{len(self._runs)}"
        on_stack = 0 < workspace <= STACK_BYTES
        lines = [f"alignas({ALIGNMENT}) char workspace[{workspace}];"] if on_stack else []
        for step in steps:
            name = self._functions.setdefault(step.definition, f"{step.label}_{len(self._functions)}")
            lines.append(f"{name}({', '.join(itertools.starmap(pointer, step.arguments))});")
        body = "".join(f"    {line}\n" for line in lines)
        parameters = f"char* const* tensors, char*{'' if on_stack else ' workspace'}"
        self._runs.append(f'extern "C" void {symbol}({parameters})\n{{\n{body}}}\n')
        return Run(
            symbol=symbol,
            arguments=len(arguments),
            constants=[buffer.name for buffer in constants],
            results=list(results.values()),
            workspace=0 if on_stack else workspace,
            keep_workspace=workspace <= KEPT_BYTES,
            release_gil=sum(step.work for step in steps) >= _LONG_WORK,
        )

    def text(self) -> str:
        parts = []
        if self._vector_bits:
            # Inductor's loops step by a literal number of lanes, and cached text may be built by another process.
            parts.append(f"static_assert(at::vec::Vectorized<float>::size() == {self._vector_bits // 32});\n")
        parts += [f"STEP void {name}{definition}" for definition, name in self._functions.items()]
        return "\n".join([*parts, *self._runs])
