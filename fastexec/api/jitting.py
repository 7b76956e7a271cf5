"""`fastexec.jit`. It leaves Thunder unimported until something needs it, which a restart may never do."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fastexec import interrupts
from fastexec.artifact.keys import FunctionKeys
from fastexec.compat import dynamo_marks, thunder_marks, torch_state
from fastexec.compat.dispatcher import never_compile_alone
from fastexec.compat.thunder_import import after_thunder
from fastexec.entry import native
from fastexec.entry.function import JittedFunction
from fastexec.entry.module import JittedModule
from fastexec.entry.reasons import name_of
from fastexec.entry.stored import StoredTraces
from fastexec.entry.warm_start import WarmStart
from fastexec.options import COMPILING, LEAN, PREFIX, Policy, parse_options, policy_among
from fastexec.progress import AMPLE_STACK, collecting_once, compiling, stack_bytes
from fastexec.source import define
from fastexec.thunder.settings import Settings

_CALL_ORIGINAL = "def call_original(*args, **kwargs):\n    return original(*args, **kwargs)\n"


@dynamo_marks.never_traced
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
    if policy_among(executors) is None:
        executors.append((COMPILING if compile else LEAN).name)
    elif compile and policy_among(executors) is not COMPILING:
        raise ValueError("compile=True means compile_executor, but executors= lists fastexec.executor. Drop one.")
    shorthands = {name: value for name, value in (("fastexec_strict", strict), ("fastexec_dynamic", dynamic)) if value}
    return make_jitted(fn, executors=executors, **shorthands | options)


@dynamo_marks.never_traced
def make_jitted(fn: Any, /, **options: Any) -> Any:
    if not callable(fn):
        raise TypeError(f"Expected a function or a module to jit; got {type(fn).__name__}.")
    policy = policy_among(options.get("executors") or options.get("executors_list"))
    assert policy is not None
    if isinstance(fn, JittedModule) and not thunder_marks.has_transforms(fn):
        fn = thunder_marks.original_of(fn)
    rebuild = functools.partial(make_jitted, **options)
    has_thunders_options = any(not name.startswith(PREFIX) for name in options.keys() - {"executors"})
    if not (has_thunders_options or len(options["executors"]) > 1 or thunder_marks.imported_core()):
        return _starting_warm(fn, policy, options, rebuild)
    with_thunder = after_thunder("api.with_thunder")
    jitted = with_thunder.make_cache(fn, options)
    front = _front_of(fn, with_thunder.entry_of(jitted), rebuild, has_transforms=bool(jitted.pipeline.transforms))
    with_thunder.attach(front, jitted)
    return front


make_jitted.__module__ = "fastexec.jitting"  # for pickles


def _front_of(fn: Any, entry: Callable[..., Any], rebuild: Callable[..., Any], has_transforms: bool) -> Any:
    """The function or module that users call."""
    # What another tracer traces when it meets this function: as in Thunder, the outer settings hold.
    inlined = define("call_original", _CALL_ORIGINAL, {"original": fn})
    setattr(entry, thunder_marks.INTERPRET_AS, inlined)
    if has_transforms:
        dynamo_marks.never_traced(entry)
    else:
        setattr(entry, dynamo_marks.INLINE_AS, inlined)
        never_compile_alone(entry)  # Dynamo may give up the caller, and would then start at this frame
    if isinstance(fn, torch.nn.Module):
        dynamo_marks.pass_for_method(entry)
        return JittedModule(fn, entry, rebuild)
    function = JittedFunction(entry)
    functools.update_wrapper(function, fn)
    function.__call__, function.fastexec_rebuild = entry, rebuild  # type: ignore[method-assign]
    setattr(function, thunder_marks.INTERPRET_AS, inlined)
    return function


def _starting_warm(fn: Any, policy: Policy, options: dict[str, Any], rebuild: Callable[..., Any]) -> Any:
    settings = Settings(policy, parse_options(options))
    stored = StoredTraces(settings, fn, FunctionKeys(fn, policy, settings.options))

    def add_thunder(warm_start: WarmStart) -> Any:
        with_thunder = _import_during_call("api.with_thunder")
        with compiling(warm_start.name), interrupts.held():
            if warm_start.jitted is None:  # or another thread has been here meanwhile
                jitted = with_thunder.make_cache(fn, options, warm_start)
                if (alive := weak_front()) is not None:
                    with_thunder.attach(alive, jitted)
                jitted.front, warm_start.jitted = warm_start.front, jitted
        return warm_start.jitted

    cache = WarmStart(name_of(fn), fn, stored, add_thunder)
    front = _front_of(fn, cache.hot_function(), rebuild, has_transforms=False)
    weak_front = cache.front = weakref.ref(front)
    front.fastexec_add_thunder = cache.with_thunder
    stored.store.roots = fn, *(thunder_marks.module_parts(front)[1:] if isinstance(front, JittedModule) else ())
    return front


def _import_during_call(name: str) -> Any:
    """The caller's modes must not see the import, nor Ctrl-C cut it short. It needs a large stack too."""
    import_now = functools.partial(after_thunder, name)
    with (
        interrupts.held(),
        collecting_once(),
        torch_state.without_function_modes(),
        torch_state.without_dispatch_modes(),
    ):
        lender = native.extension() if stack_bytes() < AMPLE_STACK else None
        return lender.on_large_stack(import_now) if lender else import_now()
