"""Reads Inductor's Python wrapper into steps, by running it on views in place of tensors."""

import ast
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fastexec.compiler import library_calls
from fastexec.compiler.loops import hoistable
from fastexec.compiler.program import STATEMENT_GLOBALS
from fastexec.compiler.region import Spec
from fastexec.compiler.steps import Buffer, NativeStep, PythonStep, Step, Unlinkable, View

_LOOP_KERNEL = re.compile(r'\s*#include <torch/csrc/inductor/cpp_prefix\.h>\s*extern "C"\s+void\s+kernel(\(.*)', re.S)
_LOOP_BOUND = re.compile(r"for\(int64_t (x\d+)=[^;]*; \1<static_cast<int64_t>\((\d+)L+\)")
_ASSERTIONS = ("assert_size_stride", "assert_size_stride_grouped", "assert_tensor_metadata", "assert_alignment")
# The members of Inductor's `extern_kernels` that are torch's functions of the same name.
_EXTERN_KERNELS = ("_int_mm", "addmm", "baddbmm", "bmm", "convolution", "mm")
# These move a tensor to other memory, or need an op that only Inductor's import registers.
_UNSUPPORTED = re.compile(r"\.(set_|resize_\w*|as_strided_)[.(]|torch\.ops\.(?!aten\.|prims\.)")
_CPU = torch.device("cpu")


def read_wrapper(
    source: str, arguments: Sequence[View], constants: Mapping[str, View], layouts: Mapping[str, Spec], threads: int
) -> tuple[list[Step], list[View]]:
    """Return the steps and the results of a wrapper that is called on `arguments`."""
    module = ast.parse(source)
    calls = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "call"]
    if len(calls) != 1:
        raise Unlinkable("the wrapper has no plain call function")
    *statements, last = calls[0].body
    if not (isinstance(last, ast.Return) and isinstance(last.value, ast.Tuple)):
        raise Unlinkable("the wrapper does not end by returning a tuple")
    reader = _Reader(_loop_kernels(module), arguments, constants, _with_results(layouts, statements), threads)
    for statement in statements:
        reader.read(statement)
    results = [reader.view(result) for result in last.value.elts]
    return reader.steps, results


def _loop_kernels(module: ast.Module) -> dict[str, tuple[list[str], str]]:
    """Return the parameter types and the definition of each C++ kernel."""
    kernels = {}
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"), method), args)):
                text = method == "cpp_pybinding" and _LOOP_KERNEL.fullmatch(ast.literal_eval(args[1]))
                if not text:
                    raise Unlinkable(f"{name} is not a plain C++ kernel")
                kernels[name] = (ast.literal_eval(args[0]), text.group(1))
    return kernels


def _with_results(layouts: Mapping[str, Spec], statements: Sequence[ast.stmt]) -> dict[str, Spec]:
    """Add the layouts of library calls' results, as "buf1" or "buf1[0]". Inductor has them under a later name."""
    known = dict(layouts)
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Name() | ast.Subscript() as result) if name in layouts:
                known.setdefault(ast.unparse(result), layouts[name])
    return known


def _writes_are_exclusive(arguments: Sequence[tuple[str, View]]) -> bool:
    """Whether only one argument reaches each buffer that is written. A library's result may be a view of any."""
    uses = Counter(view.buffer for _, view in arguments)
    written = [view.buffer for kind, view in arguments if not kind.startswith("const ")]
    return all(uses[buffer] == 1 for buffer in written) and all(buffer.origin != "library" for buffer in uses)


class _Reader:
    def __init__(
        self,
        loops: Mapping[str, tuple[list[str], str]],
        arguments: Sequence[View],
        constants: Mapping[str, View],
        layouts: Mapping[str, Spec],
        threads: int,
    ) -> None:
        self.steps: list[Step] = []
        self._loops = loops
        self._arguments = arguments
        self._layouts = layouts
        self._threads = threads
        self._values = dict(constants)  # by name, or by "name[position]" for a kernel with several results
        self._buffer_names: set[str] = set()

    def read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Delete() | ast.Expr(ast.Call(ast.Attribute(ast.Name("args"), "clear"))):
                pass  # the linker works out lifetimes itself
            case ast.Assign([ast.Tuple(targets)], ast.Name("args")):
                self._values.update(zip(map(ast.unparse, targets), self._arguments, strict=True))
            case ast.Expr(ast.Call(ast.Name(function), [subject, *_])) if function in _ASSERTIONS:
                for tensor in subject.elts if isinstance(subject, ast.Tuple) else [subject]:
                    self._assert_layout(self.view(tensor))
            case ast.Expr(ast.Call(ast.Name(function), args, [])) if function in self._loops:
                self._call_loop(function, args)
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("empty_strided_cpu"), args, [])):
                sizes, strides, dtype = map(self._value, args)
                self._values[name] = self._new_buffer(name, Spec(sizes, strides, dtype, _CPU), "planned")
            case ast.Assign([ast.Name(name)], value) if self._is_view(value):
                self._values[name] = self.view(value)
            case ast.Assign([ast.Name(name)], value):
                if not self._call_kernel(value, name):
                    self._values[name] = self._keep_in_python(value, name)
            case ast.Expr(value):
                if not self._call_kernel(value, None):
                    text, buffers = self._to_python(value)
                    self.steps.append(PythonStep(text, buffers))
            case _:
                raise Unlinkable(f"unknown statement: {ast.unparse(statement)[:80]}")

    def view(self, node: ast.expr) -> View:
        """Return the tensor that `node` evaluates to."""
        match node:
            case ast.Name() | ast.Subscript() if self._is_view(node):
                return self._values[ast.unparse(node)]
            case ast.Call(ast.Name("reinterpret_tensor"), [base, *layout], []):
                buffer, spec, offset = self.view(base)
                sizes, strides, more = map(self._value, layout)
                if spec is None:
                    raise Unlinkable(f"the type of {ast.unparse(base)} is unknown")
                return View(buffer, spec._replace(sizes=sizes, strides=strides), offset + more)
            case ast.Call(ast.Attribute(ast.Attribute(ast.Name("aten"), "view"), "dtype"), [base, dtype], []):
                spec, dtype = self.view(base).spec, self._value(dtype)
                if spec and spec.dtype.itemsize == dtype.itemsize:
                    return self._keep_in_python(node, f"view{len(self.steps)}", spec._replace(dtype=dtype))
        raise Unlinkable(f"not a known tensor: {ast.unparse(node)[:80]}")

    def _is_view(self, node: ast.expr) -> bool:
        match node:
            case ast.Name() | ast.Subscript():
                return ast.unparse(node) in self._values
            case ast.Call(ast.Name("reinterpret_tensor"), [base, *_]):
                return self._is_view(base)
        return False

    def _value(self, node: ast.expr) -> Any:
        """Return the tensor, dtype or literal that `node` evaluates to."""
        match node:
            case ast.Attribute(ast.Name("torch"), name) if isinstance(getattr(torch, name, None), torch.dtype):
                return getattr(torch, name)
            case ast.Name() | ast.Subscript() | ast.Call():
                return self.view(node)
        try:
            return ast.literal_eval(node)
        except ValueError:
            raise Unlinkable(f"not a constant: {ast.unparse(node)[:80]}") from None

    def _new_buffer(self, name: str, spec: Spec | None, origin: str) -> View:
        if name in self._buffer_names:
            raise Unlinkable(f"{name} is assigned twice")
        self._buffer_names.add(name)
        return View.whole(Buffer(name, spec, origin))

    def _assert_layout(self, view: View) -> None:
        """Inputs are checked on entry and planned buffers are right by construction. A library's result may differ."""
        if view.buffer.origin == "library" and view.spec:
            check = f"assert_size_stride({view.python()}, {view.spec.sizes}, {view.spec.strides})"
            self.steps.append(PythonStep(check, [view.buffer]))

    def _call_loop(self, name: str, args: Sequence[ast.expr]) -> None:
        types, definition = self._loops[name]
        if not all(kind.endswith("*") for kind in types):
            raise Unlinkable(f"{name} takes a size that depends on data")
        extents: dict[str, int] = {}
        for variable, bound in _LOOP_BOUND.findall(definition):
            extents[variable] = max(extents.get(variable, 0), int(bound))
        arguments = list(zip(types, map(self.view, args), strict=True))
        definition = hoistable(definition, exclusive_writes=_writes_are_exclusive(arguments))
        label = re.sub(r"^cpp_(fused_*)?|_*\d+$", "", name)[:48].strip("_")
        self.steps.append(NativeStep(f"loop_{label}".strip("_"), definition, arguments, math.prod(extents.values())))

    def _call_kernel(self, call: ast.expr, target: str | None) -> bool:
        """Replace a library call with one of fastexec's kernels, if one takes it."""
        if not isinstance(call, ast.Call) or ast.unparse(call.func) not in library_calls.REPLACEMENTS:
            return False
        results: dict[str, View] = {}

        def result(position: int | None) -> View | None:
            key = f"{target}" if position is None else f"{target}[{position}]"
            if key in self._layouts:
                results[key] = View.whole(Buffer(re.sub(r"\[(\d+)]", r"_\1", key), self._layouts[key], "planned"))
            return results.get(key)

        try:
            args = [self._value(argument) for argument in call.args]
            kwargs = {str(keyword.arg): self._value(keyword.value) for keyword in call.keywords}
        except Unlinkable:
            return False
        step = library_calls.replace(ast.unparse(call.func), args, kwargs, result, self._threads)
        if step:
            self.steps.append(step)
            self._values.update(results)
        return step is not None

    def _keep_in_python(self, value: ast.expr, name: str, spec: Spec | None = None) -> View:
        text, buffers = self._to_python(value)
        result = self._new_buffer(name, spec or self._layouts.get(name), "library")
        self.steps.append(PythonStep(f"{name} = {text}", [*buffers, result.buffer]))
        return result

    def _to_python(self, expression: ast.expr) -> tuple[str, list[Buffer]]:
        """Return the source of `expression` in terms of buffers, and those buffers."""
        buffers = []
        reader = self

        class Substitution(ast.NodeTransformer):
            def visit(self, node: Any) -> Any:
                if reader._is_view(node):
                    view = reader.view(node)
                    buffers.append(view.buffer)
                    return ast.Name(view.python())
                match node:
                    case ast.Attribute(ast.Name("extern_kernels"), name) if name in _EXTERN_KERNELS:
                        return ast.Name(f"torch.{name}")
                    case ast.Name(name) if name not in STATEMENT_GLOBALS:
                        raise Unlinkable(f"unknown name: {name}")
                return self.generic_visit(node)

        text = ast.unparse(Substitution().visit(ast.parse(ast.unparse(expression), mode="eval")))
        if _UNSUPPORTED.search(text):
            raise Unlinkable(f"unsupported call: {text[:80]}")
        return text, buffers
