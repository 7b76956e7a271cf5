"""Writes a trace as one flat Python function: everything bound ahead, early frees, only the switches it needs."""

import itertools
import operator
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fastexec.compat import thunder_core as core
from fastexec.compat.torch_ops import known_to_dynamo
from fastexec.compat.torch_tensors import TensorBase
from fastexec.errors import Mismatch, Restart
from fastexec.graph.branches import calls_in, is_commit
from fastexec.graph.calls import TorchCall, facts_of, name_of
from fastexec.source import Namespace, define, indent, is_plain_name, tuple_of
from fastexec.state import Invocation, Modes, switch

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "matmul": "@"}
_OPERATORS = {getattr(operator, name): sign for name, sign in _SIGNS.items()}
_OPERATORS |= {getattr(torch.Tensor, f"__{name}__"): sign for name, sign in _SIGNS.items()}
# Entries that differ only in shapes share one function, which then stays in the processor's caches.
_written: weakref.WeakValueDictionary[tuple[str, tuple[int, ...]], types.FunctionType] = weakref.WeakValueDictionary()


class TraceWriter:
    """Writes the operations of one trace. With `for_dynamo`, it calls torch by the names that Dynamo knows."""

    def __init__(self, for_dynamo: bool = False) -> None:
        self.names = Namespace(reserved=("inputs", "is_committed"))
        self.has_commit = False
        self._variables: dict[str, str] = {}
        self._for_dynamo = for_dynamo

    def value(self, value: Any) -> str:
        if isinstance(value, core.Proxy):
            if value.name not in self._variables:
                self._variables[value.name] = self.names.fresh(value.name)
            return self._variables[value.name]
        if isinstance(value, tuple):
            return tuple_of(map(self.value, value))
        if isinstance(value, list):
            return f"[{', '.join(map(self.value, value))}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in value.items()) + "}"
        if isinstance(value, slice):
            return "slice" + self.value((value.start, value.stop, value.step))
        value = core.to_torch_value(value)
        return self.names.constant(value, str(value) if isinstance(value, torch.dtype) else "constant")

    def _target(self, output: Any) -> str:
        if isinstance(output, (tuple, list)):
            return tuple_of(map(self._target, output))
        return self.value(output) if isinstance(output, core.Proxy) else "_"

    def _index(self, index: Any) -> str:
        if isinstance(index, slice):
            start, stop, step = (
                "" if each is None else self.value(each) for each in (index.start, index.stop, index.step)
            )
            return f"{start}:{stop}:{step}".removesuffix(":")
        return self.value(index)

    def expression(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], hint: str = "") -> str:
        name = name_of(function)
        if isinstance(function, types.GetSetDescriptorType):
            return self.names.attribute(self.value(args[0]), name)
        if isinstance(function, types.BuiltinFunctionType | types.MethodDescriptorType | types.WrapperDescriptorType):
            on_proxy = bool(args) and isinstance(args[0], core.Proxy) and not _is_patched(function)
            if function in _OPERATORS and on_proxy:
                return f"{self.value(args[0])} {_OPERATORS[function]} {self.value(args[1])}"
            if function in (operator.getitem, TensorBase.__getitem__) and on_proxy:
                return self._subscript(args[0], args[1])
        listed = [self.value(each) for each in args]
        listed += [
            f"{key}={self.value(each)}" if is_plain_name(key) else f"**{self.value({key: each})}"
            for key, each in kwargs.items()
        ]
        # Dynamo knows a tensor's methods only by name.
        if self._for_dynamo and getattr(torch.Tensor, name, None) is function and is_plain_name(name):
            return f"{listed[0]}.{name}({', '.join(listed[1:])})"
        function = known_to_dynamo(function) if self._for_dynamo else function
        return f"{self.names.bind(function, hint or name)}({', '.join(listed)})"

    def _subscript(self, container: Any, index: Any) -> str:
        several = isinstance(index, tuple) and len(index) > 1
        return f"{self.value(container)}[{', '.join(map(self._index, index)) if several else self._index(index)}]"

    def statement(self, bsym: core.BoundSymbol, function: Any = None) -> str:
        if bsym.sym.id is core.prims.PrimIDs.DEL:
            return f"del {', '.join(map(self.value, bsym.args))}"
        function = function or (bsym.sym.function if isinstance(bsym.sym, TorchCall) else core.implementation_of(bsym))
        if function is None:
            function, inputs = core.standalone(bsym)
            return f"{self._target(bsym.flat_proxy_outs)} = {self.expression(function, inputs, {}, bsym.sym.name)}"
        if (function is TensorBase.__setitem__ and not _is_patched(function)) or function is operator.setitem:
            return f"{self._subscript(*bsym.args[:2])} = {self.value(bsym.args[2])}"
        call = self.expression(
            function, bsym.args, bsym.kwargs, "" if isinstance(bsym.sym, TorchCall) else bsym.sym.name
        )
        return f"{self._target(bsym.output)} = {call}" if bsym.flat_proxy_outs else call

    def lines_of(self, bsym: core.BoundSymbol, function: Any) -> list[str]:
        """An operation that has the commit inside it asks for a restart by itself."""
        statement = self.statement(bsym, function)
        if not any(map(is_commit, calls_in([bsym]))):
            return [statement]
        self.has_commit = True
        return ["is_committed = True", statement]

    def restarting(self, lines: list[str]) -> list[str]:
        """`lines`, with any error before their commit turned into a Restart."""
        mismatch, restart = self.names.bind(Mismatch, "Mismatch"), self.names.bind(Restart, "Restart")
        handlers = [f"except {mismatch}:", "    raise", "except Exception:", "    if is_committed:", "        raise"]
        return ["is_committed = False", "try:", *indent(lines), *handlers, f"    raise {restart}"]

    def steps(self, steps: Sequence[Invocation]) -> list[str]:
        return [self.expression(function, args, {}) for function, args in steps]

    def switched(self, lines: list[str], outer: Modes, inner: Modes) -> list[str]:
        if inner.inference != outer.inference:
            # Entering it sets grad mode too.
            lines = self.switched(lines, outer._replace(grad=not inner.inference, inference=inner.inference), inner)
            return [f"with {self.expression(torch.inference_mode, (inner.inference,), {})}:", *indent(lines)]
        enter, undo = switch(outer, inner)
        return [*self.steps(enter), "try:", *indent(lines), "finally:", *indent(self.steps(undo))] if enter else lines


def _is_patched(function: Any) -> bool:
    """Whether this is a tensor's method that its sign would not reach, since someone has replaced it."""
    name = name_of(function)
    found = (getattr(cls, name, function) for cls in (torch.Tensor, torch.nn.Parameter))
    return name.startswith("__") and any(each is not function for each in found)


def _needed_modes(body: Sequence[core.BoundSymbol], ambient: Modes) -> Iterator[Modes]:
    """The modes to run each operation in. Grad mode is moot where no tensor requires grad."""
    tensors = (proxy for bsym in body for proxy in (*bsym.flat_proxy_args, *bsym.flat_proxy_outs))
    grad_matters = any(isinstance(proxy, core.TensorProxy) and proxy.requires_grad for proxy in tensors)
    current = ambient
    for bsym in body:
        facts = facts_of(bsym)
        if facts.modes is not None:
            moot = not (grad_matters or facts.opaque or facts.irregular or facts.modes.inference != ambient.inference)
            current = facts.modes._replace(grad=ambient.grad) if moot else facts.modes
        elif isinstance(bsym.sym, TorchCall) or bsym.sym.is_fusion:
            current = ambient
        elif bsym.sym.id is not core.prims.PrimIDs.DEL:
            current = ambient._replace(grad=False, autocast=())  # as Thunder runs other executors' operations
        yield current


def write_function(
    trace: core.TraceCtx,
    ambient: Modes | None,
    *,
    writer: TraceWriter | None = None,
    callee: Callable[[core.BoundSymbol], Any] = lambda bsym: None,
    consumes_list: bool = False,
) -> types.FunctionType:
    """Make the callable of `trace`, to be called in the modes `ambient`; None means that it switches nothing.

    With `consumes_list` its one argument is a list of the inputs, which it empties so that it can free them.
    """
    writer = writer or TraceWriter()
    name = writer.names.fresh(trace.siginfo().name)
    parameters = ", ".join(map(writer.value, trace.args))
    lines = [f"[{parameters}] = inputs", "inputs.clear()"] if consumes_list else []
    body = core.with_frees(trace, also_inputs=consumes_list)
    modes = _needed_modes(body, ambient) if ambient else itertools.repeat(None)
    for inner, group in itertools.groupby(zip(modes, body, strict=False), key=operator.itemgetter(0)):
        statements = [line for _, bsym in group for line in writer.lines_of(bsym, callee(bsym))]
        lines += writer.switched(statements, ambient, inner) if ambient and inner else statements
    if writer.has_commit:
        lines = writer.restarting(lines)
    lines.append(f"return {writer.value(trace.output)}")
    header = f"def {name}({'inputs' if consumes_list else parameters}):"
    source, bindings = "\n".join([header, *indent(lines), ""]), writer.names.bindings
    key = source, tuple(map(id, bindings.values()))
    return _written.get(key) or _written.setdefault(key, define(name, source, bindings))
