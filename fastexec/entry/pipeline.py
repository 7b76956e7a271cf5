"""Takes a recorded trace past a function's transforms and other executors, to its callable."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastexec.compat import symbols, thunder_jit
from fastexec.compat import thunder_core as core
from fastexec.compat import thunder_passes as passes
from fastexec.entry import methods
from fastexec.entry.executors import FastExecutor
from fastexec.frontend.python.tracer import Language
from fastexec.graph.calls import TorchCall, layout_of, set_layout
from fastexec.options import PREFIX, parse_options
from fastexec.state import Modes
from fastexec.thunder import sharing
from fastexec.thunder.build import Built, build
from fastexec.thunder.settings import SETTINGS, Settings


class Pipeline:
    """What the user has asked of `thunder.jit`: the function, its options, its transforms and its other executors."""

    def __init__(self, data: core.CompileData, executor: FastExecutor, thunders_entry: Callable[..., Any]) -> None:
        self.data, self.thunders_entry = data, thunders_entry
        self.traced_function = _without_grad(data.fn) if data.disable_torch_autograd_support else data.fn
        self.transforms = thunder_jit.transforms_without(data, passes.GUARD_PRUNING)
        self.other_executors = sharing.other_executors_in(data.executors_list, executor)
        post_optimise = functools.partial(_post_optimise, self.transforms, data.executors_list)
        self.settings = Settings(executor, parse_options(data.compile_options), post_optimise=post_optimise)
        setattr(data, SETTINGS, self.settings)
        self.is_shared = bool(self.transforms or self.other_executors)
        #: The parameters and buffers that transforms have put in the place of the model's own.
        self.overrides: tuple[dict[str, Any], ...] = ()

    @property
    def language(self) -> Language:
        is_shared = self.is_shared
        return Language(
            self.data.executor_lookasides | methods.LOOKASIDES,
            lambda each: is_shared and _is_wrapper_with_symbol(each),
            exact=not self.settings.executor.compiles,
            native=self.settings.options.native,
            takes_custom_ops=self.settings.options.native and not is_shared,
        )

    @property
    def may_stop_early(self) -> bool:
        """Whether tracing may end before its limit because it does not pay."""
        has_own_limit = f"{PREFIX}recompile_limit" in self.data.compile_options
        return thunder_jit.caches(self.data) and not (has_own_limit or self.settings.options.strict)

    @property
    def changes_meaning(self) -> bool:
        """Whether the original function computes something other than the jitted one."""
        return bool(self.transforms or any(self.overrides))

    @property
    def is_dynamic(self) -> bool:
        return self.settings.options.dynamic or thunder_jit.is_symbolic(self.data)

    @property
    def obstacle_to_storing(self) -> str:
        """Why its traces do not belong in the disk cache, if so."""
        if self.is_shared or self.changes_meaning:
            return "it has transforms or other executors"
        keeps_log = self.data.debug_options.record_interpreter_history
        is_plain = thunder_jit.caches(self.data) and self.traced_function is self.data.fn and not keeps_log
        return "" if is_plain else "one of Thunder's options changes how it is traced"

    @property
    def takes_symbols(self) -> bool:
        """Only our native programs take sizes at run time."""
        is_ours = not (self.is_shared or self.changes_meaning)
        return is_ours and self.settings.options.native and symbols.VARYING.met and self.settings.has_library

    def obstacle_to_symbols(self, trace: core.TraceCtx) -> str:
        return "" if self._is_ours_alone(trace) else "another executor's operator needs them"

    def run(self, trace: core.TraceCtx, values: Sequence[Any], is_part: bool) -> tuple[Built, bool]:
        """Returns what is built, and whether its callable returns the final result instead of the trace's outputs.

        `is_part` says that other traces or Python make the rest of the user's call.
        """
        ambient, settings, traces = Modes.current(), self.settings, [trace]
        prologue, twins = self._prologue(trace, values)
        if self._is_ours_alone(trace):
            built = build(trace, ambient, settings, values, is_part)
            built.prologue_traces.append(prologue)
            return built, False
        trace, lifted = sharing.lift(
            core.assemble(trace, "computation", (*trace.args, *twins), core.body_of(trace), trace.output, "fastexec")
        )
        untouched, executors = (
            str(prologue),
            [each for each in self.data.executors_list if each is not settings.executor],
        )
        prologue, transformed, epilogue = passes.apply_transforms(
            self.transforms, prologue, trace, self.data.executors_list
        )
        traces = transformed
        trace, backward_traces = sharing.hand_out(
            traces[-1], lifted, self.other_executors, executors, settings.post_optimise, ambient.grad
        )
        built = build(trace, ambient, settings, is_part=is_part)
        before = None
        if twins or any(self.overrides) or str(prologue) != untouched:
            before = passes.prologue_callable(prologue, self.data)
        after = epilogue and epilogue.python_callable()
        whole = Built(
            _between(before, built.function, after),
            traces + built.traces,
            backward_traces + built.backward_traces,
            lambda: _between(before, built.profiled, after),
            built.note,
            inner_functions=[built.function, *built.inner_functions] if before or after else built.inner_functions,
            prologue_traces=[prologue],
        )
        return whole, after is not None

    def _is_ours_alone(self, trace: core.TraceCtx) -> bool:
        only_our_calls = all(isinstance(bsym.sym, TorchCall) for bsym in core.body_of(trace))
        return only_our_calls and not (self.is_shared or self.changes_meaning)

    def _prologue(self, trace: core.TraceCtx, values: Sequence[Any]) -> tuple[core.TraceCtx, list[core.Proxy]]:
        """Transforms expect a shared parameter to be an input under each of its names, so it gets twins."""
        model, members, twins = self.data.fn, dict[str, tuple[str, bool]](), []
        proxies = {id(value): proxy for proxy, value in zip(trace.args, values, strict=True)}
        for is_parameter in (True, False) if isinstance(model, torch.nn.Module) else ():
            for name, value in (model.named_parameters if is_parameter else model.named_buffers)(
                remove_duplicate=False
            ):
                proxy = proxies.get(id(value))
                if proxy is not None and proxy.name in members and self.transforms:
                    twins.append(core.copy_proxy(trace, proxy))
                    set_layout(twins[-1], layout_of(proxy))
                    proxy = twins[-1]
                if proxy is not None:
                    members.setdefault(proxy.name, (name, is_parameter))
        return passes.make_prologue(model, (*trace.args, *twins), members), twins


def _without_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def without_grad(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return function(*args, **kwargs)

    return without_grad


def _is_wrapper_with_symbol(function: Any) -> bool:
    return getattr(function, "__module__", None) == "torch.nn.functional" and passes.symbol_for(function) is not None


def _post_optimise(transforms: Sequence[Any], executors: Sequence[Any], trace: core.TraceCtx) -> list[core.TraceCtx]:
    traces = [trace]
    for transform in transforms:
        new = transform.transform_trace_post_optimization(traces[-1], executors_list=executors)
        if new is not traces[-1]:
            traces.append(new)
    return traces[1:]


def _between(before: Any, function: Callable[..., Any], after: Any) -> Callable[..., Any]:
    if before is None and after is None:
        return function

    def computation(*inputs: Any) -> Any:
        outputs = function(*(before(*inputs) if before else inputs))
        return (after(*outputs),) if after else outputs

    return computation
