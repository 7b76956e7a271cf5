"""Dynamo's wrappers, and what it knows of why it recompiled."""

import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

from fastexec.compat.probe import probe

_LESS = "fastexec.explain tells less about a backend"
_translator = probe("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", without=_LESS)
_guard_failures = probe("torch._dynamo.utils:guard_failures", without=_LESS)
_config = probe("torch._dynamo:config", without=_LESS)
_WRAPPED = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "compiler_fn", "_inner_convert")

#: Once it has run, Dynamo has every new module call this. It matters to Dynamo alone.
tag_module = probe("torch._dynamo.mutation_guard:GenerationTracker.tag", without="making a module falls back")


def code_being_compiled() -> CodeType | None:
    try:
        return _translator().f_code
    except (AttributeError, TypeError):  # the backend was called by hand
        return None


def decides_arguments(graph: torch.fx.GraphModule) -> bool:
    """Whether Dynamo will pass just the inputs that this graph has once the backend returns."""
    try:
        output = _translator().output
        return output.graph is graph.graph and not output.export and not output.shape_env.specializations
    except (AttributeError, TypeError):
        return False


def calling_wrapper() -> Any:
    """The object by which one `torch.compile` call reaches the backend that is running now."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_qualname != "_TorchCompileWrapper.__call__":
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def backends_of(compiled: Any) -> Iterator[Any]:
    """The chain of objects between what `torch.compile` or `thunderfx` returned and the backend."""
    held = getattr(compiled, "__dict__", {})  # by `thunderfx`, or by `Module.compile`
    compiled = held.get("_func") or held.get("_compiled_call_impl") or compiled
    cells = (cell.cell_contents for cell in getattr(compiled, "__closure__", None) or ())
    context = getattr(compiled, "dynamo_ctx", None) or next((each for each in cells if hasattr(each, "callback")), None)
    return links_from(getattr(context, "callback", None))


def links_from(link: Any) -> Iterator[Any]:
    for _ in range(16):
        if link is None:
            return
        yield link
        link = next((getattr(link, name) for name in _WRAPPED if hasattr(link, name)), None)


def code_of(compiled: Any) -> CodeType | None:
    module = getattr(compiled, "_orig_mod", None)
    function = module.forward if module is not None else getattr(compiled, "_torchdynamo_orig_callable", None)
    return getattr(function, "__code__", None)


def recompile_reasons(code: CodeType | None) -> list[str]:
    reasons = (str(getattr(failure, "reason", failure)) for failure in (_guard_failures or {}).get(code, ()))
    return [each.partition("User stack trace:")[0] for each in reasons]


def break_after(graph: torch.fx.GraphModule) -> str:
    """Where and why Dynamo has ended this graph before the end of the function, if it has."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    if not (reason and reason.graph_break):
        return ""
    place = f", at {reason.user_stack[-1].filename}:{reason.user_stack[-1].lineno}" if reason.user_stack else ""
    return reason.reason.strip().partition("\n")[0] + place


def recompile_limit() -> int | None:
    return getattr(_config, "recompile_limit", None)


def wrapped_by_dynamo(function: Any) -> Any:
    """The function that torch.compile or torch.compiler.disable made `function` from, or None."""
    is_dynamos = function.__code__.co_filename.endswith(("eval_frame.py", "_compile.py"))
    return (
        (vars(function).get("_torchdynamo_orig_callable") or vars(function).get("__wrapped__")) if is_dynamos else None
    )


def forward_of(graph: torch.fx.GraphModule) -> Callable[..., Any]:
    """Dynamo's graph modules generate their code on the first call, which a trace must not have to follow."""
    getattr(graph, "real_recompile", graph.recompile)()
    return graph.forward


def jitted_parts(backends: list[Any]) -> list[Any]:
    """What `thunderfx` made of each graph."""
    infos = (info for backend in backends for info in vars(backend).get("subgraph_infos", ()))
    return [function for info in infos for function in info.thunder_compiled_fns or ()]
