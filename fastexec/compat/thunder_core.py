"""Thunder's traces, proxies and passes, none of which it promises to keep stable."""

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fastexec.compat.thunder_marks import JITTED_CLASSES, is_jitted_object

import thunder
from thunder.common import CompileData, CompileStats
from thunder.core import devices, dtypes, prims
from thunder.core.codeutils import SigInfo
from thunder.core.compile_data import compile_data_and_stats
from thunder.core.module import ThunderModule
from thunder.core.options import CACHE_OPTIONS
from thunder.core.proxies import Proxy, ProxyTag, TensorProxy, variableify
from thunder.core.symbol import BoundSymbol, Symbol, default_python_printer, has_tags
from thunder.core.trace import TraceCtx, TraceProvenance, from_trace, is_tracing, tracectx
from thunder.core.transform_common import dce
from thunder.executors.passes import del_last_used
from thunder.extend import FusionExecutor, register_executor

__all__ = [
    "CACHE_OPTIONS",
    "BoundSymbol",
    "CompileData",
    "CompileStats",
    "FusionExecutor",
    "Proxy",
    "ProxyTag",
    "Symbol",
    "TensorProxy",
    "ThunderModule",
    "TraceCtx",
    "compile_data_and_stats",
    "dce",
    "has_tags",
    "is_jitted_object",
    "is_tracing",
    "prims",
    "register_executor",
    "thunder",
    "tracectx",
]

JITTED_CLASSES.append(ThunderModule)
stock_jit = thunder.jit  # which is wrapped as soon as this module is imported
KEEP = prims.OpTags.DONT_DCE
_FRAME = (prims.PrimIDs.UNPACK_TRIVIAL, prims.PrimIDs.RETURN, prims.PrimIDs.DEL, prims.PrimIDs.COMMENT)


_OtherType = enum.Enum("_OtherType", "OTHER")


class _OtherDevice(devices.Device):
    """A device that Thunder's table lacks. No executor of Thunder's takes it for the CPU or for CUDA."""

    _torchs: torch.device
    devicetype = _OtherType.OTHER
    type = property(lambda self: self._torchs.type)
    index = property(lambda self: self._torchs.index)

    def device_str(self) -> str:
        return str(self._torchs)

    def __repr__(self) -> str:
        return f"thunder.devices.Device(type='{self.type}', index={self.index})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _thunders_device, (self._torchs,)


@functools.cache
def _thunders_device(device: torch.device) -> devices.Device:
    """Thunder compares devices by identity, so there is one object for each."""
    if device.type in ("cpu", "cuda", "meta"):
        return devices.to_device(device)
    other = object.__new__(_OtherDevice)
    other._torchs = device
    return other


def tensor_proxy(trace: TraceCtx, like: torch.Tensor, name: str | None = None) -> TensorProxy:
    """A size that depends on data has no number yet, and is shown as 0."""
    shape = tuple(size if type(size) is int else 0 for size in like.shape)
    return tensor_proxy_of(trace, name, shape, like.dtype, like.device, like.requires_grad)


def tensor_proxy_of(
    trace: TraceCtx, name: str | None, shape: Any, dtype: torch.dtype, device: torch.device, requires_grad: bool
) -> TensorProxy:
    place, kind = _thunders_device(device), dtypes.to_dtype(dtype)
    with tracectx(trace):
        return TensorProxy(name, shape=shape, device=place, dtype=kind, requires_grad=requires_grad)


def value_proxy(trace: TraceCtx, name: str | None = None) -> Proxy:
    with tracectx(trace):
        return Proxy(name, prefix="v")


def describe_proxy(proxy: TensorProxy) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
    return tuple(proxy.shape), dtypes.to_torch_dtype(proxy.dtype), devices.to_torch_device(proxy.device)


def to_torch_value(value: Any) -> Any:
    if isinstance(value, dtypes.dtype):
        return dtypes.to_torch_dtype(value)
    return devices.to_torch_device(value) if isinstance(value, devices.Device) else value


def traced_device(tensor: torch.Tensor) -> torch.device:
    """Thunder's FSDP leaves meta parameters in a model, marked with the device of the real ones."""
    return getattr(tensor, "_thunder_device", None) or tensor.device


def body_of(trace: TraceCtx) -> list[BoundSymbol]:
    """The operations of a trace, without its unpacking, frees and return."""
    return [bsym for bsym in trace.bound_symbols if bsym.sym.id not in _FRAME]


def assemble(
    like: TraceCtx, name: str, inputs: Sequence[Proxy], body: Iterable[BoundSymbol], output: Any, by: str
) -> TraceCtx:
    """Make a trace that shares the proxy names of `like`; `by` says which step made it."""
    trace = from_trace(like)
    trace.args = tuple(inputs)
    trace._siginfo = SigInfo(name)
    trace._siginfo.args = [(proxy.name, None) for proxy in inputs]
    unpacks = [prims.unpack_trivial.bind(proxy, output=proxy, name=proxy.name) for proxy in inputs]
    trace.bound_symbols = [*unpacks, *body, prims.python_return.bind(output, output=None)]
    trace.set_provenance(TraceProvenance(by))
    return trace


def with_body(trace: TraceCtx, body: Iterable[BoundSymbol], by: str) -> TraceCtx:
    return assemble(trace, trace.siginfo().name, trace.args, body, trace.output, by)


def replace_operations(trace: TraceCtx, bound_symbols: list[BoundSymbol], by: str) -> TraceCtx:
    """Unlike `with_body`, this takes the unpacking and the return too."""
    new = from_trace(trace)
    new.bound_symbols = bound_symbols
    new.set_provenance(TraceProvenance(by))
    return new


def swap_proxies(bsym: BoundSymbol, pairs: Iterable[tuple[Proxy, Proxy]]) -> BoundSymbol:
    return bsym.from_bsym_swap_proxies({variableify(old): new for old, new in pairs if old.name != new.name})


def callable_hook(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """Arguments for `Symbol` that make its calls print as `name` and run `function`."""

    def attach(bsym: BoundSymbol) -> None:
        bsym._call_ctx = {name: function}

    return {"_bind_postprocess": attach}


def implementation_of(bsym: BoundSymbol) -> Callable[..., Any] | None:
    """The function that Thunder's own source for `bsym` would call, if that source is a plain call."""
    if bsym.sym.python_printer is not default_python_printer:
        return None
    if bsym._call_ctx is not None:
        return bsym._call_ctx.get(bsym.sym.name)
    if bsym.sym.executor is not None and bsym.sym._module is not None:
        return getattr(bsym.sym._module, bsym.sym.name, None)
    return None


def standalone(bsym: BoundSymbol) -> tuple[Callable[..., Any], Sequence[Proxy]]:
    """For a `bsym` that only Thunder can print: a function from its proxy inputs to its proxy outputs."""
    inputs = list({proxy.name: proxy for proxy in bsym.flat_proxy_args}.values())
    trace = assemble(TraceCtx(), "operation", inputs, [bsym], tuple(bsym.flat_proxy_outs), "fastexec")
    return trace.python_callable(include_decorators=False), inputs


def with_frees(trace: TraceCtx, also_inputs: bool) -> list[BoundSymbol]:
    """The operations of `trace`, with a `del` after each last use. The caller holds the inputs, as a rule."""
    held = set() if also_inputs else {proxy.name for proxy in trace.args}
    body = []
    for bsym in del_last_used(trace).bound_symbols:
        if bsym.sym.id not in _FRAME:
            body.append(bsym)
        elif bsym.sym.id is prims.PrimIDs.DEL and (freed := [each for each in bsym.args if each.name not in held]):
            body.append(bsym.from_bsym(args=tuple(freed)))
    while body and body[-1].sym.id is prims.PrimIDs.DEL:  # the return frees these
        body.pop()
    return body


def is_jitted(function: Any) -> bool:
    """`functools.wraps` copies the marks of a jitted function to a wrapper, which is not jitted itself."""
    made_by_jit = function.__globals__ is vars(thunder) or function.__code__.co_filename.startswith("<fastexec call")
    return made_by_jit and "_lc_cd" in vars(function)


def is_thunder_language(function: Any) -> bool:
    """Whether `function` is a part of Thunder that expects proxies."""
    return function.__globals__.get("__name__", "").startswith("thunder.")


def trace_symbol(trace: TraceCtx, symbol: Symbol, args: Any, kwargs: Any) -> tuple[Any, list[BoundSymbol]]:
    """Call `symbol` on proxies. Returns its result and the operations, which are not added to `trace`."""
    body: list[BoundSymbol] = []
    depth = len(trace.scopes)
    trace.push_scope(body)
    try:
        with tracectx(trace):
            return symbol(*args, **kwargs), body
    finally:
        del trace.scopes[depth:]


def set_requires_grad(proxy: TensorProxy, requires_grad: bool) -> None:
    proxy._requires_grad = requires_grad


def is_detached(proxy: TensorProxy) -> bool:
    return ProxyTag.DETACHED_AUTOGRAD_GRAPH in proxy.tags


def copy_proxy(trace: TraceCtx, proxy: TensorProxy) -> TensorProxy:
    with tracectx(trace):
        return TensorProxy(like=proxy, requires_grad=proxy.requires_grad)
