"""`fastexec.jit`, and what `thunder.jit` and `thunderfx` do when they are given one of our executors."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fastexec.api.graphs import Graph, callable_of
from fastexec.compat import dynamo, thunder_jit
from fastexec.compat import thunder_passes as passes
from fastexec.compat.dispatcher import never_compile_alone
from fastexec.compat.thunder_core import thunder
from fastexec.entry.function import JittedFunction
from fastexec.entry.jitted import Jitted
from fastexec.entry.module import JittedModule
from fastexec.entry.pipeline import Pipeline
from fastexec.entry.reasons import definition_of
from fastexec.entry.split import Splits
from fastexec.entry.stats import Stats
from fastexec.options import parse_options
from fastexec.source import define
from fastexec.thunder.executors import compile_executor, executor, ours_among
from fastexec.thunder.settings import Settings
from fastexec.thunder.sharing import other_executors_in

_CALL_ORIGINAL = "def call_original(*args, **kwargs):\n    return original(*args, **kwargs)\n"


@dynamo.never_traced
def jit(fn: Any = None, /, compile: bool = False, strict: bool = False, dynamic: bool = False, **options: Any) -> Any:
    """Shorthand for `thunder.jit(fn, executors=[fastexec.executor])`; also a decorator, with or without arguments.

    Args:
        fn: a function or a module.
        compile: use `compile_executor`.
        strict: raise `FallbackError` where a call would otherwise run the original function.
        dynamic: make the sizes and numbers in the arguments inputs of the trace from the first call on.
        options: those of `thunder.jit`. Ours is added after any `executors`.
    """
    if fn is None:
        return functools.partial(jit, compile=compile, strict=strict, dynamic=dynamic, **options)
    executors = list(options.pop("executors", None) or ())
    if ours_among(executors) is None:
        executors.append(compile_executor if compile else executor)
    elif compile and ours_among(executors) is not compile_executor:
        raise ValueError("compile=True means compile_executor, but executors= lists fastexec.executor. Drop one.")
    shorthands = {name: value for name, value in (("fastexec_strict", strict), ("fastexec_dynamic", dynamic)) if value}
    return make_jitted(fn, executors=executors, **shorthands | options)


@dynamo.never_traced
def make_jitted(fn: Any, /, **options: Any) -> Any:
    if not callable(fn):
        raise TypeError(f"Expected a function or a module to jit; got {type(fn).__name__}.")
    ours = ours_among(options.get("executors") or options.get("executors_list"))
    assert ours is not None
    if isinstance(fn, JittedModule) and not thunder.list_transforms(fn):
        fn = thunder.compile_data(fn).fn
    thunders_entry, data, stats = thunder_jit.prepare(fn, options)
    pipeline, stats = Pipeline(data, ours, thunders_entry), Stats.take_over(stats)
    jitted = Jitted(
        pipeline,
        stats,
        Splits(pipeline),
        start=pipeline.traced_function,
        slow_path=data.fn,
        name=getattr(fn, "__qualname__", type(fn).__qualname__),
        definition=definition_of(fn),
    )
    entry: Callable[..., Any] = thunders_entry if thunder_jit.needs_thunders_tracer(data) else jitted.hot_function()
    stats.jitted, rebuild = weakref.ref(jitted), functools.partial(make_jitted, **options)
    # What another tracer traces when it meets this function: as in Thunder, the outer settings hold.
    inlined = define("call_original", _CALL_ORIGINAL, {"original": fn})
    thunder_jit.mark(inlined, data, stats)
    setattr(entry, thunder_jit.INTERPRET_AS, inlined)
    if pipeline.transforms:
        dynamo.never_traced(entry)
    else:
        setattr(entry, dynamo.INLINE_AS, inlined)
        never_compile_alone(entry)  # Dynamo may give up the caller, and would then start at this frame
    if not isinstance(fn, torch.nn.Module):
        function = JittedFunction(entry)
        functools.update_wrapper(function, fn)
        function.__call__, function.fastexec_rebuild = entry, rebuild  # type: ignore[method-assign]
        setattr(function, thunder_jit.INTERPRET_AS, inlined)
        jitted.front = weakref.ref(function)
        thunder_jit.mark(function, data, stats)
        return function
    dynamo.pass_for_method(entry)
    module = JittedModule(fn, entry, rebuild)
    thunder_jit.mark(module, data, stats)
    jitted.front = weakref.ref(module)
    pipeline.overrides = thunder_jit.module_parts(module)[1:]
    for transform in data.transforms:
        with module.all_members_listed():
            transform.transform_module(module)
    return module


make_jitted.__module__ = "fastexec.jitting"  # for pickles


def for_thunderfx(graph: torch.fx.GraphModule, owner: Any, options: dict[str, Any]) -> Callable[..., Any]:
    ours = ours_among(options["executors"])
    assert ours is not None
    transforms = [each for each in options.get("transforms") or () if not isinstance(each, passes.GUARD_PRUNING)]
    if not transforms and not other_executors_in(thunder.resolve_executors(options["executors"]), ours):
        compiled = callable_of(graph, Settings(ours, parse_options(options)), owner)
        if isinstance(compiled, Graph):
            thunder_jit.mark(compiled, None, weakref.proxy(compiled))
        return compiled
    # Transforms and other executors work on a jitted function.
    return make_jitted(dynamo.forward_of(graph), **options)
