"""Changes how Dynamo compiles a frame for our backends, in three ways that it offers no backend a means to ask for.

Recurrent layers become part of the graph, a call that fails on fake tensors raises eager's error, and the new guards
are not timed.
"""

import contextlib
import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

from fastexec.compat.probe import Needs

logger = logging.getLogger("fastexec")


@functools.cache  # once for each function
def _report(name: str, file: str, line: int) -> None:
    logger.warning(
        "Dynamo could not trace %s() at %s:%d for these inputs, so such calls run eagerly, after a partial trace. "
        "Unless eager raises too, pass options={'strict': True} to torch.compile to see why.",
        *(name, file, line),
    )


def _is_strict(link: Any) -> bool:
    options = getattr(link, "kwargs", {}).get("options", {})
    return any(options.get(name) for name in ("strict", "fastexec_strict"))


@contextlib.contextmanager
def _untimed_guards() -> Iterator[None]:
    """Dynamo times a new graph's guards for its logs, and first fills 32 MB to flush the processor's caches.

    That is the peak of a small model's memory. The guards are still built, tried on this call, and checked on each.
    Dynamo holds its lock, so no other backend's frame is compiled meanwhile.
    """
    names = vars(sys.modules["torch._dynamo.guards"])
    stock = names.get("profile_guard_manager")  # a torch without it has nothing to skip
    if stock is None or logging.getLogger("torch._dynamo.guards.__guards").isEnabledFor(logging.DEBUG):
        yield
        return
    names["profile_guard_manager"] = lambda *args: 0.0
    try:
        yield
    finally:
        names["profile_guard_manager"] = stock


def adapt_tracing_for(
    backends: Sequence[Callable[..., Any]], may_trace_recurrent_layers: Callable[[CodeType, Any], bool]
) -> None:
    """Dynamo traces before it calls any backend, so this wraps its `_compile`. Other backends pass through.

    A wrapper further out would break `disable(recursive=False)`, which Dynamo detects by the frames of its callers.
    """
    needs = Needs("recurrent layers run eagerly, and a call with wrong sizes raises Dynamo's error")
    stock = needs("torch._dynamo.convert_frame:_compile")
    failure = needs("torch._dynamo.exc:TorchRuntimeError")
    answer, strategy, action = (
        needs(f"torch._dynamo.types:{name}") for name in ("ConvertFrameReturn", "FrameExecStrategy", "FrameAction")
    )
    config = needs("torch._dynamo:config")
    if not needs.met:
        return
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        from fastexec.compat.dynamo import links_from

        given = signature.bind(*args, **kwargs).arguments
        ours = [link for link in links_from(given["compiler_fn"]) if getattr(link, "compiler_fn", None) in backends]
        if not ours:
            return stock(*args, **kwargs)
        allow_rnn = config.allow_rnn or given["one_graph"] or may_trace_recurrent_layers(given["code"], ours[-1])
        try:
            with config.patch(allow_rnn=allow_rnn), _untimed_guards():
                return stock(*args, **kwargs)
        except failure:
            if given["one_graph"] or all(map(_is_strict, ours)):
                raise
        _report(given["code"].co_name, given["code"].co_filename, given["code"].co_firstlineno)
        return answer(strategy(action.SKIP, action.SKIP), apply_to_code=False)

    vars(sys.modules["torch._dynamo.convert_frame"])["_compile"] = compile_frame
